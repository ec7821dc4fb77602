"""Values that leave PyTorch where no op shows it, while a tape records."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ulprit.frontends.torch.graphs.tape import Tape
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.tensors import read
from ulprit.judging.graph import values_in
from ulprit.numerics.formats import Array

SHARING = frozenset({"numpy", "__array__", "__dlpack__"})
COPYING = frozenset({"tolist", "item", "__float__", "__int__"})


class Escapes(TorchFunctionMode):
    """A count, like an optimiser's step, is not noted, since nothing in it is rounded."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []
        self._tape, self._constants_before, self._gives_floats = tape, set[int](), False
        self._shared: list[tuple[torch.Tensor, Array]] = []  # with its values back then

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in SHARING | COPYING and not self._is_a_count(args[0]):
            self._constants_before = self._constants_before if self.tensors else set(self._tape.constants)
            self.tensors.append(args[0])
            self._gives_floats |= args[0].is_floating_point() and name != "__int__"
            with hooks.unobserved():
                self._shared += [(args[0], read(args[0]))] if name in SHARING else []
        return func(*args, **(kwargs or {}))

    def _is_a_count(self, tensor: torch.Tensor) -> bool:
        return tensor.is_floating_point() and self._tape.may_be_a_count(tensor) and float(tensor.item()).is_integer()

    @property
    def leave_a_gap(self) -> bool:
        """Whether the tape lacks work: on floating-point numbers, or a write into memory that was handed out."""
        with hooks.unobserved():
            return self._gives_floats or not all(np.array_equal(read(each), before) for each, before in self._shared)

    def may_hide_roundings(self, arguments: list[torch.Tensor]) -> bool:
        """What has left comes from floating-point numbers, or new ones have come back."""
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
