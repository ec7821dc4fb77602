"""Records the ops of a function as it runs on its own device, in its own dtypes."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.graphs.fallback import registered_reference
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.tensors import Layout, map_tensors, require_plain, storage_length, tensors_in
from ulprit.verdicts import Kind

COUNTING = frozenset({"add", "sub", "clone", "_foreach_add", "_foreach_sub"})


class WritesBorrowedError(Exception):
    """The function is about to write a tensor of the program's."""


@dataclass(frozen=True)
class Place:
    """A tensor, as a view into a numbered storage. Views then need no step of their own."""

    storage: int
    layout: Layout
    dtype: torch.dtype
    is_conj: bool
    is_neg: bool


@dataclass
class Step:
    op: Op
    args: Any
    kwargs: dict[str, Any]
    result: Any
    outputs: dict[str, Place]
    drawn: dict[str, torch.Tensor] = field(default_factory=dict)  # random numbers, which every playback reuses


class Tape:
    """`borrowed` are the storages that the function must not write."""

    def __init__(self, borrowed: Collection[int] = ()) -> None:
        self.steps: list[Step] = []
        self.constants: dict[int, torch.Tensor] = {}  # storages from outside, as they were
        self.sizes: dict[int, tuple[int, torch.dtype]] = {}  # in bytes, with the dtype that each was first seen in
        self.draws: list[torch.Tensor] = []
        self._numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._borrowed = borrowed
        self._copied: set[int] = set()
        self._computed: set[int] = set()  # storages that come from more than counting
        self._mode = hooks.Mode(self._record)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with hooks.observed_only_by(self._mode):
            yield

    def place(self, tensor: torch.Tensor, is_new: bool = False) -> Place:
        require_plain(tensor)
        storage = tensor.untyped_storage()
        if (number := self._numbers.get(storage)) is None:
            number = self._numbers[storage] = len(self.sizes)
            if not is_new and not hooks.has_no_memory(tensor):
                self.constants[number] = tensor.detach().as_strided((storage_length(tensor),), (1,), 0)
        self.sizes[number] = storage.nbytes(), self.sizes.get(number, (0, tensor.dtype))[1]
        return Place(number, Layout.of(tensor), tensor.dtype, tensor.is_conj(), tensor.is_neg())

    def _record(self, op: Any, types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not hooks.is_operator(op):
            raise NoJudgement(f"it uses the higher-order operator {op.name()}", Kind.NOT_OBSERVABLE)
        if types and hooks.handles_dispatch(types):
            return NotImplemented
        schema, tensors = describe_op(op), list(tensors_in([args, kwargs]))
        if hooks.is_composite(op, tensors[0].device.type if tensors else "cpu"):
            with self._mode.pushed():
                return hooks.call_composite(op, args, kwargs)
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
        result = op(*args, **kwargs)
        draws = schema.is_random and arguments.get("dropout_p", 1) != 0
        if draws and "dropout_p" in arguments:
            raise NoJudgement("its fused attention draws a dropout mask that cannot be seen", Kind.NOT_OBSERVABLE)
        self.draws += [each.clone() for each in list(tensors_in(result))[-1:]] if draws else []
        placed = map_tensors(lambda each: self.place(each, is_new=True), result)
        if schema.computes:
            named = schema.output_tensors(arguments, result)
            outputs = {name: self.place(each) for name, each in named.items()}
            drawn = {name: each.clone() for name, each in named.items()} if draws else {}
            placed_args, placed_kwargs = map_tensors(self.place, [args, kwargs])
            self.steps.append(Step(op, placed_args, placed_kwargs, placed, outputs, drawn))
            if tensors and not (schema.base in COUNTING and all(map(self.may_be_a_count, tensors))):
                self._computed.update(each.storage for each in outputs.values())
        return result

    def may_be_a_count(self, tensor: torch.Tensor) -> bool:
        """Whether it is one number, that was given, or added up from such numbers."""
        return storage_length(tensor) == 1 and self._numbers.get(tensor.untyped_storage()) not in self._computed

    def _before(self, tensors: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        for tensor in tensors:
            self.place(tensor)
        for number in {self.place(each).storage for each in written} & self.constants.keys() - self._copied:
            self.constants[number] = self.constants[number].clone()
            self._copied.add(number)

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
