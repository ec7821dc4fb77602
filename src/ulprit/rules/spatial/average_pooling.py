"""Average pooling over fixed and adaptive windows, with gradients."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import truediv
from typing import Any

import numpy as np

from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import Array
from ulprit.rules.rule import rule
from ulprit.rules.spatial.taps import Taps, outer_product, plain_sum
from ulprit.rules.spatial.windows import SUMMED, Sizes, Windows, per_axis


@dataclass(frozen=True)
class _Averages:
    """Sums over windows, divided by each of `divisors` in turn."""

    maps: list[Taps]
    divisors: list[Array]

    def forward(self, x: Ball) -> Ball:
        sums = plain_sum(self.maps, x)
        if sums.is_integer:  # the quotient is cut toward zero
            divisor = reduce(np.multiply, self.divisors)
            return Ball((sums.value - np.fmod(sums.value, divisor)) // divisor)
        return reduce(truediv, self.divisors, sums)

    def backward(self, g: Ball) -> Ball:
        return plain_sum([taps.transposed for taps in self.maps], reduce(truediv, self.divisors, g), in_place=True)


def _fixed(
    size: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool, count_padding: bool, divisor: int | None
) -> _Averages:
    """Padding counts as zeros if asked, but what a window overhangs beyond the padding never counts."""
    windows = Windows.over(size, kernel, stride or kernel, padding, ceil_mode=ceil_mode)
    maps, counts = [], []
    for axis, length in enumerate(size):
        starts = np.arange(windows.count[axis]) * windows.stride[axis] - windows.padding[axis]
        stops = np.minimum(starts + windows.kernel[axis], length + windows.padding[axis])
        maps.append(Taps.from_ranges(starts, stops, length))
        counts.append(stops - starts if count_padding else maps[-1].counts)
    return _Averages(maps, [outer_product(counts) if divisor is None else np.asarray(divisor)])


def adaptive_ranges(size: int, count: int) -> tuple[Array, Array]:
    """Window i covers every element that overlaps the i-th of `count` equal parts."""
    edges = np.arange(count + 1) * size
    return edges[:-1] // max(count, 1), -(-edges[1:] // max(count, 1))


def _adaptive(size: Sizes, counts: Sizes) -> _Averages:
    maps = [Taps.from_ranges(*adaptive_ranges(*each), each[0]) for each in zip(size, counts, strict=True)]
    return _Averages(maps, list(np.ix_(*(taps.counts for taps in maps))))


def _register(axes: int) -> None:
    @rule(f"avg_pool{axes}d", witness=SUMMED)
    def average(x: Ball, *settings: Any) -> Ball:
        return _fixed(x.shape[-axes:], *settings).forward(x)

    @rule(f"avg_pool{axes}d_backward", witness=SUMMED)
    def average_backward(g: Ball, x: Array, *settings: Any) -> Ball:
        return _fixed(x.shape[-axes:], *settings).backward(g)

    @rule(f"_adaptive_avg_pool{axes}d", f"adaptive_avg_pool{axes}d", witness=SUMMED)
    def adaptive_average(x: Ball, counts: Sizes) -> Ball:
        return _adaptive(x.shape[-axes:], per_axis(counts, axes).tolist()).forward(x)

    @rule(f"_adaptive_avg_pool{axes}d_backward", f"adaptive_avg_pool{axes}d_backward", witness=SUMMED)
    def adaptive_average_backward(g: Ball, x: Array) -> Ball:
        return _adaptive(x.shape[-axes:], g.shape[-axes:]).backward(g)


_register(2)
_register(3)
