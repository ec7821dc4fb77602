"""Records the ops of a function as it runs on its own device, in its own dtypes."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.graphs.registered import registered_reference
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.schema import ALLOCATIONS, describe_op
from ulprit.frontends.torch.runtime.tensors import (
    is_dense,
    map_tensors,
    numpy_dtype,
    require_plain,
    storage_length,
    tensors_in,
    wide_type,
)
from ulprit.judging.graph import Value, View, values_in
from ulprit.verdicts import Kind

COUNTING = frozenset({"add", "sub", "clone", "_foreach_add", "_foreach_sub"})


class WritesBorrowedError(Exception):
    """The function is about to write a tensor of the program's."""


@dataclass
class Entry:
    """One op of the tape, with a value in place of each tensor."""

    op: Op
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any
    drawn: dict[str, torch.Tensor]  # random numbers, which every evaluation reuses


class Tape:
    """`borrowed` are the storages that the function must not write. With `stays_wide`, its casts go to float64."""

    def __init__(self, borrowed: Collection[int] = (), stays_wide: bool = False, may_draw: bool = True) -> None:
        self.entries: list[Entry] = []
        self.constants: dict[int, torch.Tensor] = {}  # storages from outside, as they were
        self.sizes: dict[int, tuple[int, torch.dtype]] = {}  # in bytes, with the dtype that each was first seen in
        self.draws: list[torch.Tensor] = []
        self._numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._borrowed, self._stays_wide, self._may_draw = borrowed, stays_wide, may_draw
        self._copied: set[int] = set()
        self._computed: set[int] = set()  # storages that come from more than counting
        self._mode = hooks.Mode(self._record)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with hooks.observed_only_by(self._mode):
            yield

    def value(self, tensor: torch.Tensor, is_new: bool = False) -> Value:
        """A view into a numbered storage. Views then need no entry of their own."""
        require_plain(tensor)
        storage = tensor.untyped_storage()
        if (number := self._numbers.get(storage)) is None:
            number = self._numbers[storage] = len(self.sizes)
            if not is_new and not hooks.has_no_memory(tensor):
                self.constants[number] = tensor.detach().as_strided((storage_length(tensor),), (1,), 0)
        self.sizes[number] = storage.nbytes(), self.sizes.get(number, (0, tensor.dtype))[1]
        view = View(tensor.stride(), int(tensor.storage_offset()), tensor.is_conj(), tensor.is_neg())
        return Value(number, tuple(tensor.shape), numpy_dtype(tensor.dtype), view)

    def _record(self, op: Any, types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not hooks.is_operator(op):
            raise NoJudgement(f"it uses the higher-order operator {op.name()}", Kind.NOT_OBSERVABLE)
        if types and hooks.handles_dispatch(types):
            return NotImplemented
        if self._stays_wide and isinstance(kwargs.get("dtype"), torch.dtype):
            kwargs = {**kwargs, "dtype": wide_type(kwargs["dtype"])}
        schema, tensors = describe_op(op), list(tensors_in([args, kwargs]))
        if hooks.is_composite(op, tensors[0].device.type if tensors else "cpu"):
            with self._mode.pushed():
                return hooks.call_composite(op, args, kwargs)
        if schema.is_collective:
            raise NoJudgement("it has a collective, which cannot be run a second time", Kind.NOT_OBSERVABLE)
        if schema.namespace not in ("aten", "prims", "prim", "profiler"):
            if (reference := registered_reference(schema)) is None:
                raise NoJudgement(f"it calls {schema.name}, which needs a reference: see ulprit.register_reference")
            with self._mode.pushed():
                return reference(*args, **kwargs)
        arguments = schema.bind(args, kwargs)
        written = list(tensors_in([arguments[name] for name in schema.written]))
        if any(hooks.storage_key(each) in self._borrowed for each in written):
            raise WritesBorrowedError
        self._before(tensors, written)
        draws = schema.draws(arguments)
        if draws and not self._may_draw:
            raise NoJudgement("it draws random numbers, which the CPU cannot draw again", Kind.NOT_OBSERVABLE)
        result = self._call(op, args, kwargs)
        if draws and "dropout_p" in arguments:
            raise NoJudgement("its fused attention draws a dropout mask that cannot be seen", Kind.NOT_OBSERVABLE)
        self.draws += [each.clone() for each in list(tensors_in(result))[-1:]] if draws else []
        placed = map_tensors(lambda each: self.value(each, is_new=True), result)
        if schema.computes:
            named = schema.output_tensors(arguments, result)
            drawn = {name: each.clone() for name, each in named.items()} if draws else {}
            placed_args, placed_kwargs = map_tensors(self.value, [args, kwargs])
            self.entries.append(Entry(op, placed_args, placed_kwargs, placed, drawn))
            if tensors and not (schema.base in COUNTING and all(map(self.may_be_a_count, tensors))):
                self._computed.update(self.value(each).buffer for each in named.values())
        return result

    def _call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def may_be_a_count(self, tensor: torch.Tensor) -> bool:
        """Whether it is one number, that was given, or added up from such numbers."""
        return storage_length(tensor) == 1 and self._numbers.get(tensor.untyped_storage()) not in self._computed

    def _before(self, tensors: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        for tensor in tensors:
            self.value(tensor)
        for number in {self.value(each).buffer for each in written} & self.constants.keys() - self._copied:
            self.constants[number] = self.constants[number].clone()
            self._copied.add(number)

    def has_met(self, tensor: torch.Tensor) -> bool:
        """Whether an op has read or written its storage. Taking a view is neither."""
        used = {each.buffer for entry in self.entries for each in values_in([entry.args, [*entry.kwargs.values()]])}
        return self._numbers.get(tensor.untyped_storage()) in used

    def is_written(self, tensor: torch.Tensor) -> bool:
        return self._numbers.get(tensor.untyped_storage()) in self._copied

    def as_it_was(self, tensor: torch.Tensor) -> torch.Tensor:
        """An input, before the function wrote it."""
        if not self.is_written(tensor):
            return tensor
        flat = self.constants[self._numbers[tensor.untyped_storage()]]
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    @property
    def elements(self) -> int:
        return sum(size // dtype.itemsize for size, dtype in self.sizes.values())


def marking_allocations(op: Any, types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the op. What it allocates without writing holds NaN."""
    result = op(*args, **kwargs)
    allocates = hooks.is_operator(op) and describe_op(op).base in ALLOCATIONS and not hooks.is_tracing()
    if allocates and is_dense(result) and result.is_floating_point():
        result.fill_(torch.nan)
    return result
