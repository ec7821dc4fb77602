"""Values that leave PyTorch where no op shows it, while a tape records."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ulprit.frontends.torch.graphs.tape import Tape
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.tensors import is_dense, read, storage_length, tensors_in
from ulprit.judging.graph import values_in
from ulprit.numerics.formats import Array

SHARING = frozenset({"numpy", "__array__", "__dlpack__"})
COPYING = frozenset({"tolist", "item", "__float__", "__int__"})
WRITING = re.compile(r"\w*[^_]_|__setitem__|__i(?!nt_|ndex_|ter_|nvert_)\w+__")


class Escapes(TorchFunctionMode):
    """A count, like an optimiser's step, is not noted, since nothing in it is rounded."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []
        self._tape, self._constants_before, self._has_a_gap = tape, set[int](), False
        self._shared: dict[int, tuple[torch.Tensor, Array]] = {}  # by storage, with what the last op has left in it

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in SHARING | COPYING and not self._is_a_count(args[0]):
            self._constants_before = self._constants_before if self.tensors else set(self._tape.constants)
            self.tensors.append(args[0])
            self._has_a_gap |= args[0].is_floating_point() and name != "__int__"
        may_write = bool(self._shared) and (WRITING.fullmatch(name) or "out" in (kwargs or {}))
        if self._has_a_gap or not (may_write or name in SHARING):
            return func(*args, **(kwargs or {}))
        touched = {hooks.storage_key(each): each for each in tensors_in([args, kwargs]) if is_dense(each)}
        self._compare(touched if may_write else ())
        result = func(*args, **(kwargs or {}))
        with hooks.unobserved():
            for key in (each for each in touched if (each in self._shared) != (name in SHARING)):
                whole = touched[key].as_strided((storage_length(touched[key]),), (1,), 0)
                self._shared[key] = whole, read(whole)
        return result

    def _is_a_count(self, tensor: torch.Tensor) -> bool:
        return tensor.is_floating_point() and self._tape.may_be_a_count(tensor) and float(tensor.item()).is_integer()

    def _compare(self, storages: Iterable[int]) -> None:
        with hooks.unobserved():
            for tensor, before in (self._shared[each] for each in storages if each in self._shared):
                self._has_a_gap |= not np.array_equal(read(tensor, keep=False), before)

    def leave_a_gap(self) -> bool:
        """Whether the tape lacks work: on floating-point numbers, or a write into memory that was handed out."""
        self._compare(self._shared)
        return self._has_a_gap

    def may_hide_roundings(self, arguments: list[torch.Tensor]) -> bool:
        """What has left comes from floating-point numbers, new ones have come back, or a gap hides the steps."""
        if self.leave_a_gap() and any(each.is_floating_point() for each in arguments):
            return True
        with hooks.unobserved():
            left = [self._tape.value(each) for each in self.tensors]
            known = self._constants_before | {self._tape.value(each).buffer for each in arguments}
        rounded = set[int]()
        for entry in self._tape.entries:
            if any(each.format or each.buffer in rounded for each in values_in([entry.args, entry.kwargs])):
                rounded.update(each.buffer for each in values_in(entry.result))
        entered = (each for number, each in self._tape.constants.items() if number not in known)
        have_come_back = any(each.is_floating_point() and each.numel() > 1 for each in entered)
        return any(have_come_back or e.buffer in rounded or e.format for e in left)
