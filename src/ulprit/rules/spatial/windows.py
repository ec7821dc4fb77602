"""Sliding windows over the last axes of an array, and the two ops that are nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import Array
from ulprit.numerics.sums import accumulate
from ulprit.rules.rule import Witness, rule

Sizes: TypeAlias = "Sequence[int]"

SUMMED = Witness(factors=(0,))


def per_axis(values: Sizes | int, axes: int) -> Array:
    """One number stands for every axis."""
    return np.broadcast_to(np.asarray(values, np.int64), axes)


@dataclass(frozen=True)
class Windows:
    """Along each axis, tap k of window i lies at i·stride + k·dilation − padding. Every field has one entry an axis."""

    size: Array
    kernel: Array
    stride: Array
    padding: Array
    dilation: Array
    count: Array

    @staticmethod
    def over(
        size: Sizes,
        kernel: Sizes | int = 1,
        stride: Sizes | int = 1,
        padding: Sizes | int = 0,
        dilation: Sizes | int = 1,
        ceil_mode: bool = False,
    ) -> Windows:
        """As many as fit. In ceil mode the last may overhang, provided that it starts before the array ends."""
        length, taps, step, pad, gap = (per_axis(each, len(size)) for each in (size, kernel, stride, padding, dilation))
        count = (length + 2 * pad - gap * (taps - 1) - 1 + ceil_mode * (step - 1)) // step + 1
        if ceil_mode:
            count = count - ((count - 1) * step >= length + pad)
        return Windows(length, taps, step, pad, gap, count)

    @property
    def axes(self) -> int:
        return len(self.size)

    @property
    def taps(self) -> int:
        return int(prod(self.kernel))

    @property
    def overlap(self) -> int:
        """The most windows that share one element."""
        return int(prod(np.minimum(-(-self.kernel * np.gcd(self.stride, self.dilation) // self.stride), self.count)))

    @property
    def _padded_size(self) -> Array:
        reach = (self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        return np.asarray(np.maximum(reach, self.size + self.padding))

    def _interior(self, padded: Array) -> Array:
        index: tuple[Any, ...] = (..., *map(slice, self.padding, self.padding + self.size))
        return np.asarray(padded[index])

    def _view(self, padded: Array) -> Array:
        lead, steps = padded.ndim - self.axes, np.array(padded.strides[-self.axes :])
        strides = (*padded.strides[:lead], *(steps * self.dilation), *(steps * self.stride))
        return as_strided(padded, (*padded.shape[:lead], *self.kernel, *self.count), strides)

    def unfold(self, x: Array, fill: float = 0) -> Array:
        """[..., *size] as a view of shape [..., *kernel, *count]."""
        if self.padding.any() or (self._padded_size > self.size).any():
            padded = np.full((*x.shape[: -self.axes], *self._padded_size), fill, x.dtype)
            self._interior(padded)[...] = x
            x = padded
        return self._view(x)

    def fold(self, columns: Array) -> Array:
        """The transpose of `unfold`: every tap is added to the element on which it lies."""
        padded = np.zeros((*columns.shape[: -2 * self.axes], *self._padded_size), columns.dtype)
        view, whole = self._view(padded), (slice(None),) * self.axes
        # One tap of all windows never hits an element twice, nor do all taps of one window.
        if self.taps <= prod(self.count):
            parts = [(..., *tap, *whole) for tap in np.ndindex(*self.kernel)]
        else:
            parts = [(..., *window) for window in np.ndindex(*self.count)]
        for part in parts:
            view[part] += columns[part]
        return self._interior(padded)


@rule("im2col")
def im2col(x: Array, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Array:
    windows = Windows.over(x.shape[-2:], kernel, stride, padding, dilation)
    return windows.unfold(x).reshape(*x.shape[:-3], x.shape[-3] * windows.taps, prod(windows.count))


@rule("col2im", witness=SUMMED)
def col2im(x: Ball, size: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Ball:
    windows = Windows.over(per_axis(size, 2).tolist(), kernel, stride, padding, dilation)
    columns = x.reshape((*x.shape[:-2], x.shape[-2] // windows.taps, *windows.kernel, *windows.count))
    return accumulate(windows.fold, columns, windows.overlap, in_place=True)
