"""How far a convolution may err, whether it is computed directly, by Winograd's method or by FFT."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy.ndimage import maximum_filter

from ulprit.numerics.arithmetic import REFERENCE_U, arithmetic, shortcut
from ulprit.numerics.ball import Ball
from ulprit.numerics.error_shape import EVEN_SPREAD
from ulprit.numerics.formats import BFLOAT16, FLOAT32, FLOAT64, TF32, Array, widen
from ulprit.numerics.sums import BAND_WIDTH, contract
from ulprit.rules.spatial.windows import Windows
from ulprit.verdicts import Cause

Kernel: TypeAlias = Callable[[Windows, int, Array, Array], Array]

# By how much Winograd's three transforms magnify one rounding, in the root mean square, at the worst place of
# a tile. It follows from the norms of their rows: 5.6 an axis for F(4, 3), and 1.3 for F(2, 3). An FFT has 1.
LARGE_TILE_GROWTH, SMALL_TILE_GROWTH = 32, 2
CORNER_OVER_BULK = 4  # chosen: to cover that worst place against the upper quartile of a large tile's places
TILE_REACH = 3  # how far beyond an output's own window its 4 by 4 tile reads
TRANSFORM_ROUNDINGS = 4  # both factors, their product, and the way back
SIZE_SAMPLES = 4096  # chosen: enough for a median, and quick on any result


@dataclass(frozen=True)
class Convolution:
    """One of the bilinear maps in `convolution_kernels`, with its geometry."""

    kernel: Kernel
    windows: Windows
    groups: int

    def __call__(self, data: Ball, filters: Ball, terms: int, got: Array | None, in_place: bool = False) -> Ball:
        """`filters` is the factor that is slid over the other: the weight, or for its gradient the features."""
        result = contract(self._product, data, filters, terms, in_place)
        if result.is_integer or not result.size or not terms or arithmetic().is_reference:
            return result
        if self._may_be_transformed:
            spread = self._transform_error(data, filters, terms, result)
            result = result.widened(spread + self._narrow_tile_error(data, filters, result, got))
        if np.isfinite(np.sum(data.value) + np.sum(filters.value)):
            return result
        return result.unbounded(self._unspecified(~np.isfinite(data.value), ~np.isfinite(filters.value), got))

    def _product(self, data: Array, filters: Array) -> Array:
        return self.kernel(self.windows, self.groups, data, filters)

    def _by_plane(self, data: Array, filters: Array) -> Array:
        """For each plane of the result, Σ over the planes that feed it of max(data)·Σ filters."""
        axes = tuple(range(2, data.ndim))
        points = Windows.over([1] * len(axes))
        return self.kernel(points, self.groups, data.max(axes, keepdims=True), filters.sum(axes, keepdims=True))

    @property
    def _may_be_transformed(self) -> bool:
        """Libraries transform undilated kernels of several taps, at stride 1 and (MIOpen) at stride 2."""
        windows = self.windows
        return windows.overlap > 1 and bool((windows.dilation == 1).all() and (windows.stride <= 2).all())

    def _transform_error(self, data: Ball, filters: Ball, terms: int, result: Ball) -> Array:
        """4·growth·u·√(m + 4)·s, where m planes are added and s² = Σ over them of max|data|²·Σ|filters|².

        A transform mixes a tile or a whole plane, so an element's error follows s and not its own terms. Like
        the typical band of a sum this is statistical, and it covers tiles of up to 4 by 4 outputs by derivation.
        It is rounding up to √u of the result's median size, where half of the digits survive, and a named
        shortcut beyond.
        """
        current = arithmetic()
        scale = BAND_WIDTH * np.sqrt(self._by_plane(_finite_squares(data), _finite_squares(filters)))
        u = max(current.storage, FLOAT32, key=lambda each: each.bits).u + REFERENCE_U
        error = LARGE_TILE_GROWTH * u * math.sqrt(terms / self.windows.taps + TRANSFORM_ROUNDINGS) * scale
        if not shortcut("a Winograd or FFT kernel spreads the rounding errors of large values over their neighbours"):
            error = np.minimum(error, math.sqrt(u) * _median_size(result.value))
        return np.asarray(error)

    def _narrow_tile_error(self, data: Ball, filters: Ball, result: Ball, got: Array | None) -> Array | float:
        """4·growth·v·s for tiles kept with roundoff v, where s takes the largest data within a tile's reach.

        A matrix unit may cut float32 tiles to TF32. In bfloat16 only small tiles leave any digits. This bound is
        wide, so it is lowered to what the bulk of the errors bears out, and does not excuse a few large ones.
        The judge's own test of evenness would refuse it, because growth varies tenfold within a tile.
        A step of a longer reference has no errors to look at, so there the shortcut has to show as a narrow step does.
        """
        storage, is_a_step = arithmetic().storage, arithmetic().has_exact_inputs
        cause = Cause.INTERMEDIATES if is_a_step else Cause.FORMULA
        description = "it keeps partial sums or Winograd transforms in a short format (16 bits or TF32)"
        arithmetic().notes.loose.add(description)
        if storage == FLOAT64 or not shortcut(description, cause) or got is None or got.shape != result.shape:
            return 0.0
        nearby = maximum_filter(_finite_squares(data), (1, 1, *[2 * TILE_REACH + 1] * self.windows.axes))
        scale = np.sqrt(self._product(nearby, _finite_squares(filters)))
        narrow = TF32 if storage == FLOAT32 else storage
        growth, spread = (SMALL_TILE_GROWTH, 1) if narrow == BFLOAT16 else (LARGE_TILE_GROWTH, CORNER_OVER_BULK)
        if is_a_step:
            return np.asarray(BAND_WIDTH * growth * narrow.u * scale)
        seen = np.abs(widen(got) - result.value) / scale
        # chosen: the upper quartile stands for the bulk, which a few wrong elements cannot move.
        bulk = np.quantile(seen[np.isfinite(seen)], 0.75) if np.isfinite(seen).any() else 0.0
        return np.asarray(min(BAND_WIDTH * growth * narrow.u, EVEN_SPREAD * spread * float(bulk)) * scale)

    def _unspecified(self, bad_data: Array, bad_filters: Array, got: Array | None) -> Array:
        """Where NaN or infinity may or may not arrive.

        Kernels either skip the padding or multiply by its zeros. A transform may spread NaN over a plane,
        but never loses it.
        """
        ones = np.ones(bad_data.shape)
        in_filters = self._by_plane(ones, bad_filters.astype(float))
        meets_padding = self._product(ones, bad_filters.astype(float)) < in_filters
        if not self._may_be_transformed or got is None or got.shape != meets_padding.shape:
            return np.asarray(meets_padding)
        reached = in_filters + self._by_plane(bad_data.astype(float), np.ones(bad_filters.shape)) > 0
        return np.asarray(meets_padding | (reached & ~np.isfinite(got)))


def _finite_squares(x: Ball) -> Array:
    squares = np.square(x.magnitude)
    return squares if np.isfinite(squares.sum()) else np.where(np.isfinite(squares), squares, 0.0)


def _median_size(values: Array) -> float:
    sizes = np.abs(values.flat[np.linspace(0, values.size - 1, min(values.size, SIZE_SAMPLES)).astype(int)])
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes)) if sizes.size else 0.0
