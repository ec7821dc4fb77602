"""Flags on single elements of storages, for as long as those live and nothing unseen writes to them."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import numpy as np
import torch

from ulprit.core.comparison import bits_of
from ulprit.core.formats import Array
from ulprit.pytorch.snapshots import Snapshot
from ulprit.pytorch.tensors import Layout, is_addressable, is_dense, storage_length


def has_memory(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not tensor.is_meta and is_addressable(tensor)


@dataclass(eq=False)
class Shadow:
    """`held` is what the flagged elements hold, and `other` what they might have held: one value, or one for each."""

    dtype: torch.dtype
    flags: Array
    held: Array
    other: Array

    def flags_of(self, tensor: torch.Tensor) -> Array:
        return Layout.of(tensor).view(self.flags, 0)


class Shadows:
    def __init__(self) -> None:
        self._shadows: weakref.WeakKeyDictionary[torch.UntypedStorage, Shadow] = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._shadows)

    def of(self, tensor: torch.Tensor) -> Shadow | None:
        shadow = self._shadows.get(tensor.untyped_storage()) if self._shadows and has_memory(tensor) else None
        if shadow is not None and (shadow.dtype != tensor.dtype or shadow.flags.size != storage_length(tensor)):
            self.forget(tensor)  # reinterpreted or resized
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

    def mark(self, tensor: torch.Tensor, flags: Array | np.bool_, held: Array, other: Array) -> Shadow:
        if (shadow := self.of(tensor)) is None:
            length = storage_length(tensor)
            values = [np.zeros(length, each.dtype) if each.ndim else each for each in (held, other)]
            shadow = self._shadows[tensor.untyped_storage()] = Shadow(tensor.dtype, np.zeros(length, bool), *values)
        shadow.flags_of(tensor)[...] = flags
        for kept, given in (shadow.held, held), (shadow.other, other):
            if kept.ndim:
                Layout.of(tensor).view(kept, 0)[...] = given.reshape(tensor.shape)
        return shadow

    def other_contents(self, seen: Snapshot, values: Array) -> Array | None:
        """`values` with the flagged elements as they might have been, or None if none is flagged."""
        if (shadow := self.of(seen.tensor)) is None or not (flags := seen.layout.view(shadow.flags, 0)).any():
            return None
        held, other = (seen.layout.view(each, 0) if each.ndim else each for each in (shadow.held, shadow.other))
        if np.any(flags & (bits_of(seen.values) != bits_of(held))):
            self.forget(seen.tensor)  # NumPy, Triton and collectives write unseen
            return None
        return np.where(flags, other, values)
