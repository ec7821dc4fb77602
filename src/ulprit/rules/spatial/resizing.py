"""Resizing by nearest neighbours or by a filter, with gradients.

Source positions are computed in floating point, in float32 even for 16-bit data. Their error grows with the
position and moves the weights, which makes it the largest term of the allowance on all but small images.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import numpy as np

from ulprit.numerics.arithmetic import Arithmetic, arithmetic
from ulprit.numerics.ball import DIVISION_ULPS, Ball, distance, floating, where
from ulprit.numerics.formats import FLOAT32, Array, Format, widen
from ulprit.numerics.sums import total
from ulprit.rules.rule import Outputs, rule
from ulprit.rules.spatial import filters
from ulprit.rules.spatial.filters import Filter
from ulprit.rules.spatial.padding import replicated
from ulprit.rules.spatial.taps import Taps, weighted_sum
from ulprit.rules.spatial.windows import SUMMED, Sizes

# Kernels for bytes keep weights as 16-bit integers, scaled so that the largest has at least this many bits.
FIXED_POINT_BITS = 14


@dataclass(frozen=True)
class _Axis:
    """`size` pixels become `count`, which lie `spacing` of the old pixels apart."""

    size: int
    count: int
    spacing: Fraction

    def positions(self, offset: float, precision: Format) -> Ball:
        """(i + offset)·spacing. It errs by a division and a product, unless both are exact."""
        spacing = np.asarray(float(self.spacing))
        value = (np.arange(self.count) + offset) * spacing
        exact = (Fraction(float(spacing)) == self.spacing) & precision.holds(spacing) & precision.holds(value)
        work = Arithmetic.sound(precision)
        return Ball(value, np.where(exact, 0.0, (work.ulps(DIVISION_ULPS) + work.step) * value))


def _readings(
    sizes: Sizes, counts: Sizes, scales: Sequence[float | None], corners: bool = False, doubles: bool = False
) -> Iterable[Sequence[_Axis]]:
    """Every lawful reading of the arguments.

    A given scale factor sets the spacing. But kernels may copy an axis whose size does not change, whatever
    the factor, and those for `nearest` may repeat each pixel of one that `doubles`.
    """
    choices = []
    for size, count, scale in zip(sizes, counts, scales, strict=True):
        spacings = [Fraction(size, count)]
        if corners:
            spacings = [Fraction(size - 1, count - 1) if count > 1 else Fraction(0)]
        elif scale is not None and scale > 0:
            spacings = [1 / Fraction(scale), *spacings * (count == size or (doubles and count == 2 * size))]
        choices.append([_Axis(size, count, spacing) for spacing in dict.fromkeys(spacings)])
    return itertools.product(*choices)


def _closest(answers: Iterable[Ball], got: Array) -> Ball:
    first, *others = answers
    if not others or first.shape != got.shape:
        return first
    return min(first, *others, key=lambda each: np.nansum(np.minimum(distance(widen(got), each.value), 1e300)))


def _nearest_pixels(axis: _Axis, offset: float) -> tuple[Array, Array]:
    """Kernels find them in float32 for every type of data."""
    position = axis.positions(offset, FLOAT32)
    if not FLOAT32.holds(np.asarray(float(1 / axis.spacing))):  # gradient kernels count with the reciprocal
        position = position.widened(FLOAT32.u * position.value)
    low, high = filters.floors(position)
    return replicated(low, axis.size), replicated(high, axis.size)


def _register_nearest(name: str, offset: float) -> None:
    @rule(*(f"{name}{axes}d" for axes in (1, 2, 3)))
    def forward(x: Array, counts: Sizes, *scales: float | None, got: Outputs) -> Array:
        def resized(axes: Sequence[_Axis]) -> Ball:
            ends = [_nearest_pixels(axis, offset) for axis in axes]
            return Ball(filters.any_choice(partial(_taken, x), ends, got[0]))

        return _closest(map(resized, _readings(x.shape[2:], counts, scales, doubles=not offset)), got[0]).value

    @rule(*(f"{name}{axes}d_backward" for axes in (1, 2, 3)), witness=SUMMED)
    def backward(g: Ball, counts: Sizes, shape: Sizes, *scales: float | None, got: Outputs) -> Ball:
        def transposed(axis: _Axis) -> Taps:
            pixels, used, weights = filters.either_pixel(*_nearest_pixels(axis, offset))
            return Taps.from_table(pixels, used, axis.size, weights).transposed

        readings = _readings(shape[2:], counts, scales, doubles=not offset)
        return _closest((weighted_sum([*map(transposed, axes)], g, in_place=True) for axes in readings), got[0])


def _taken(x: Array, pixels: Sequence[Array]) -> Array:
    for axis, chosen in enumerate(pixels, 2):
        x = np.take(x, chosen, axis)
    return x


def _interpolating(kind: Filter, axis: _Axis, corners: bool) -> Taps:
    """The filter keeps its width, and the image's edge is repeated."""
    work = Arithmetic.sound(arithmetic().storage)
    with work.applied():
        position = axis.positions(0, work.steps) if corners else axis.positions(0.5, work.steps) - 0.5
        pixels = kind.pixels(position)
        offset = position[:, None] - pixels
        # A weight may be formed as 1 − another, so it errs by a rounding of 1 however small it is.
        weights = kind.weights(offset).widened(work.step)
    taps = Taps.from_table(replicated(pixels, axis.size), kind.reaches(offset), axis.size, filters.stored(weights))
    # A kernel that clamps the position, and not the pixel, reads the second pixel with the weight 0. That spreads NaN.
    return taps.with_idle_taps(np.flatnonzero(position.value < 0), min(1, axis.size - 1))


def _antialiasing(kind: Filter, axis: _Axis, corners: bool) -> Taps:
    """As in Pillow, the filter widens with the spacing, and its weights inside the image are scaled to add up to 1.

    Aligned corners change only the spacing.
    """
    work, stretch = Arithmetic.sound(arithmetic().storage), max(float(axis.spacing), 1.0)
    with work.applied():
        position = axis.positions(0.5, work.steps) - 0.5
        pixels = kind.pixels(position, stretch)
        offset = (position[:, None] - pixels) / Ball(np.asarray(stretch), work.step * stretch)
        used = kind.reaches(offset) & (pixels >= 0) & (pixels < axis.size)
        weights = where(used, kind.weights(offset), 0.0)
        weights = weights / total(weights, 1, keepdims=True)
    return Taps.from_table(pixels, used, axis.size, filters.stored(weights))


def _resized_bytes(maps: Sequence[Taps], x: Ball) -> Ball:
    """Either in floating point, or in fixed point with a result in bytes after each axis, the last axis first.

    Each conversion to bytes saturates, and errs by less than 1, since it may truncate.
    """

    def as_bytes(result: Ball) -> Ball:
        return Ball(np.clip(result.value, 0, 255), result.radius + 1)

    stepwise = x = floating(x)
    for axis, taps in reversed(list(enumerate(maps, 2))):
        fixed_point = replace(taps, weights=taps.weights.widened(2.0**-FIXED_POINT_BITS * taps.weights.magnitude.max()))
        stepwise = as_bytes(weighted_sum([fixed_point], stepwise.swapaxes(axis, -1))).swapaxes(axis, -1)
    return as_bytes(weighted_sum(maps, x)).or_else(stepwise)


def _register_filter(name: str, taps: Callable[[_Axis, bool], Taps]) -> None:
    @rule(name)
    def forward(x: Ball, counts: Sizes, corners: bool, *scales: float | None, got: Outputs) -> Ball:
        resize = _resized_bytes if x.is_integer else weighted_sum
        readings = _readings(x.shape[2:], counts, scales, corners)
        return _closest((resize([taps(axis, corners) for axis in axes], x) for axes in readings), got[0])

    @rule(f"{name}_backward", witness=SUMMED)
    def backward(g: Ball, counts: Sizes, shape: Sizes, corners: bool, *scales: float | None, got: Outputs) -> Ball:
        readings = _readings(shape[2:], counts, scales, corners)
        maps = ([taps(axis, corners).transposed for axis in axes] for axes in readings)
        return _closest((weighted_sum(each, g, in_place=True) for each in maps), got[0])


_register_nearest("upsample_nearest", 0.0)
_register_nearest("_upsample_nearest_exact", 0.5)
_register_filter("upsample_linear1d", partial(_interpolating, filters.LINEAR))
_register_filter("upsample_bilinear2d", partial(_interpolating, filters.LINEAR))
_register_filter("upsample_trilinear3d", partial(_interpolating, filters.LINEAR))
_register_filter("upsample_bicubic2d", partial(_interpolating, filters.CUBIC))
_register_filter("_upsample_bilinear2d_aa", partial(_antialiasing, filters.LINEAR))
_register_filter("_upsample_bicubic2d_aa", partial(_antialiasing, filters.PILLOW_CUBIC))
_register_filter("_upsample_lanczos2d_aa", partial(_antialiasing, filters.LANCZOS))
