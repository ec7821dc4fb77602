"""Flags on single elements of storages, for as long as those live and nothing unseen writes to them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ulprit.frontends.torch.calls.snapshots import Snapshot
from ulprit.frontends.torch.runtime.tensors import Layout, is_addressable, is_dense, storage_length
from ulprit.numerics.bits import bits_of
from ulprit.numerics.formats import Array

# What unwritten memory might have held instead, in turn. Large values of both signs pass thresholds, and unequal ones
# change a ranking. They are finite, so that a zero weight or an additive mask still discards them.
_CONTENTS = np.array([768, -0.75, 24, -640, 0.625, -20, 5])
OTHER_CONTENTS = (_CONTENTS, -_CONTENTS)


def has_memory(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not tensor.is_meta and is_addressable(tensor)


@dataclass(eq=False)
class Shadow:
    """`held` is what the flagged elements hold, and `others` what they might have held.

    Unwritten elements all hold one value, and have no `others` of their own.
    """

    dtype: torch.dtype
    flags: Array
    held: Array
    others: list[Array]
    origin: str = ""  # a sentence on the kernel that has left them unwritten

    def flags_of(self, tensor: torch.Tensor) -> Array:
        return Layout.of(tensor).view(self.flags, 0)

    def is_intact(self, layout: Layout, values: Array) -> bool:
        """Whether the flagged ones among these elements all still hold what they did."""
        held = layout.view(self.held, 0) if self.held.ndim else self.held
        return not np.any(layout.view(self.flags, 0) & (bits_of(values) != bits_of(held)))


class Shadows:
    def __init__(self, losing: Callable[[Shadow], None] = lambda shadow: None) -> None:
        self._losing = losing
        self._shadows: weakref.WeakKeyDictionary[torch.UntypedStorage, Shadow] = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._shadows)

    def of(self, tensor: torch.Tensor) -> Shadow | None:
        shadow = self._shadows.get(tensor.untyped_storage()) if self._shadows and has_memory(tensor) else None
        if shadow is not None and (shadow.dtype != tensor.dtype or shadow.flags.size != storage_length(tensor)):
            self._losing(shadow)  # reinterpreted or resized
            self.forget(tensor)
            return None
        return shadow

    def forget(self, tensor: torch.Tensor) -> None:
        if has_memory(tensor) and (shadow := self._shadows.pop(tensor.untyped_storage(), None)) is not None:
            shadow.flags = np.zeros(0, bool)

    def clear(self, tensor: torch.Tensor) -> None:
        if (shadow := self.of(tensor)) is not None:
            shadow.flags_of(tensor)[...] = False
            if not shadow.flags.any():
                self.forget(tensor)

    def mark(self, tensor: torch.Tensor, flags: Array | np.bool_, held: Array, others: Sequence[Array] = ()) -> Shadow:
        if (shadow := self.of(tensor)) is None:
            length = storage_length(tensor)
            first, *rest = (np.zeros(length, each.dtype) if each.ndim else each for each in (held, *others))
            shadow = self._shadows[tensor.untyped_storage()] = Shadow(tensor.dtype, np.zeros(length, bool), first, rest)
        shadow.flags_of(tensor)[...] = flags
        for kept, given in zip((shadow.held, *shadow.others), (held, *others), strict=True):
            if kept.ndim:
                Layout.of(tensor).view(kept, 0)[...] = given.reshape(tensor.shape)
        return shadow

    def other_contents(self, seen: Snapshot, values: Array, which: int) -> Array | None:
        """`values` with the flagged elements as they might have been, or None if none is flagged."""
        if (shadow := self.of(seen.tensor)) is None or not (flags := seen.layout.view(shadow.flags, 0)).any():
            return None
        if not shadow.is_intact(seen.layout, seen.values):
            self.forget(seen.tensor)  # NumPy, Triton and collectives write unseen
            return None
        if shadow.others:
            return np.where(flags, seen.layout.view(shadow.others[which], 0), values)
        return np.where(flags, np.resize(OTHER_CONTENTS[which].astype(values.dtype), values.shape), values)
