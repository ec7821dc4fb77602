"""Most views are copies on torchax, so a write through one never reaches its base."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.tensors import tensors_in

# No accusation, since torchax keeps no strides: `x.t().contiguous()` looks like a view too.
MISSED_WRITE = (
    "it takes a tensor whose view has been written, and torchax has not passed that write on. PyTorch does, "
    "unless the view went through `contiguous` or a `reshape` that copies"
)


class Views:
    def __init__(self) -> None:
        self._bases: Any = WeakIdKeyDictionary()  # of each view, the nearest last
        self._left_behind: Any = WeakIdKeyDictionary()

    def follow(self, function: Any, args: Sequence[Any], result: Any, written: Mapping[str, torch.Tensor]) -> None:
        if hooks.is_operator(function) and function.is_view:
            source = _holder(args[0])
            bases = [*(each for each in self._bases.get(source, ()) if each() is not None), weakref.ref(source)]
            for view in (each for each in tensors_in(result) if _holder(each) is not source):
                self._bases[view] = bases
        for view in map(_holder, written.values()):
            for base in (each() for each in self._bases.get(view, ())):
                if base is not None:
                    self._left_behind[base] = True

    def has_missed_a_write(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Once for each."""
        return sum(self._left_behind.pop(_holder(each), False) for each in tensors) > 0


def _holder(tensor: Any) -> torch.Tensor:
    """Its few real views, like slices, read and write the values of their parent."""
    while hasattr(tensor, "source_jax"):
        tensor = tensor.parent
    return cast("torch.Tensor", tensor)
