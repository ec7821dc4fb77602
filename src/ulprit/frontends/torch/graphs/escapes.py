"""A tape that also knows which values have left PyTorch, where no op shows it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ulprit.frontends.torch.graphs.tape import Tape
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.tensors import Layout, read, read_run, storage_length, tensors_in
from ulprit.judging.graph import values_in
from ulprit.numerics.formats import Array

SHARING = frozenset({"numpy", "__array__", "__dlpack__"})
COPYING = frozenset({"tolist", "item", "__float__", "__int__"})


class _Exits(TorchFunctionMode):
    def __init__(self, tell: Callable[[str, torch.Tensor], None]) -> None:
        super().__init__()
        self._tell = tell

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in SHARING or name in COPYING:
            self._tell(name, args[0])
        return func(*args, **(kwargs or {}))


class GuardedTape(Tape):
    """It has a gap where floating-point numbers have left, or where memory that was handed out has been written.

    A count, like an optimiser's step, may leave, since nothing in it is rounded.
    """

    def __init__(self) -> None:
        super().__init__()
        self.escaped: list[torch.Tensor] = []
        self.has_a_gap = self._has_imports = False
        self._shared: dict[int, tuple[torch.Tensor, Array]] = {}  # by storage, with what the ops have left in it

    @contextmanager
    def recording(self) -> Iterator[None]:
        with super().recording(), _Exits(self._leave):
            yield
        with hooks.unobserved():
            if self.has_a_gap or any(_differ(_whole(tensor), known) for tensor, known in self._shared.values()):
                self._note_a_gap()

    def _note_a_gap(self) -> None:
        self.has_a_gap = True

    def _leave(self, way: str, tensor: torch.Tensor) -> None:
        if not (tensor.is_floating_point() and self.may_be_a_count(tensor) and float(tensor.item()).is_integer()):
            self.escaped.append(tensor)
            if tensor.is_floating_point() and way != "__int__":
                self._note_a_gap()
        if way in SHARING:
            self._share(tensor)

    def _share(self, tensor: torch.Tensor) -> None:
        if tensor.is_cpu and not self.has_a_gap and hooks.storage_key(tensor) not in self._shared:
            self._shared[hooks.storage_key(tensor)] = tensor, np.array(_whole(tensor))

    def _call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = describe_op(op)
        if schema.base == "lift_fresh":
            self._has_imports |= bool(self.escaped) and _may_be_rounded(args[0])
            if args[0].ndim and not args[0].untyped_storage().resizable():  # as from `from_numpy`
                self._share(args[0])
        is_watched = bool(self._shared) and schema.computes and not self.has_a_gap
        known = list(self._known(tensors_in([args, kwargs]))) if is_watched else []
        if any(_differ(read(each, keep=False), own) for each, own in known):
            self._note_a_gap()
        result = self._run(op, args, kwargs)
        for tensor, own in known if schema.written else ():
            own[...] = read(tensor, keep=False)
        return result

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def _known(self, tensors: Iterator[torch.Tensor]) -> Iterator[tuple[torch.Tensor, Array]]:
        """Each whose memory is shared, with what it should hold."""
        for each in (each for each in tensors if each.numel() and hooks.storage_key(each) in self._shared):
            (first, known), layout = self._shared[hooks.storage_key(each)], Layout.of(each)
            if first.dtype == each.dtype and layout.end <= known.size:
                yield each, layout.view(known, 0)

    def may_hide_roundings(self, arguments: Sequence[torch.Tensor]) -> bool:
        """What has left comes from floating-point numbers, new ones have come back, or a gap hides the steps."""
        rounded = set[int]()
        for entry in self.entries:
            if any(each.format or each.buffer in rounded for each in values_in([entry.args, entry.kwargs])):
                rounded.update(each.buffer for each in values_in(entry.result))
        with hooks.unobserved():
            was_rounded = any(each.format or each.buffer in rounded for each in map(self.value, self.escaped))
        return was_rounded or self._has_imports or (self.has_a_gap and any(e.is_floating_point() for e in arguments))


class GaplessTape(GuardedTape):
    def _note_a_gap(self) -> None:
        super()._note_a_gap()  # since `==` swallows the error
        raise TypeError("the reference takes values out of PyTorch")


def _may_be_rounded(new: torch.Tensor) -> bool:
    """A number that is assigned is a new tensor too, and a zero or an infinity is as it was written."""
    return new.is_floating_point() and bool(new.ndim or np.floor(number := read(new).astype(float)) != number)


def _differ(first: Array, second: Array) -> bool:
    return first.tobytes() != second.tobytes()


def _whole(tensor: torch.Tensor) -> Array:
    return read_run(tensor, 0, storage_length(tensor), keep=False)
