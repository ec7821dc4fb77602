"""Sampling an image at the positions in a grid, with gradients, and the grids of affine maps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, reduce
from math import prod

import numpy as np

from ulprit.numerics.arithmetic import Arithmetic, arithmetic, shortcut
from ulprit.numerics.ball import Ball, floating, maximum, minimum, stack
from ulprit.numerics.formats import FLOAT32, TF32, Array, widen
from ulprit.numerics.sums import accumulate, matmul
from ulprit.rules.rule import Outputs, rule
from ulprit.rules.spatial import filters
from ulprit.rules.spatial.padding import reflected, replicated
from ulprit.rules.spatial.taps import Taps, weighted_sum
from ulprit.rules.spatial.windows import Sizes
from ulprit.verdicts import Cause

Mode = IntEnum("Mode", ["LINEAR", "NEAREST", "CUBIC"], start=0)
Padding = IntEnum("Padding", ["ZEROS", "BORDER", "REFLECTION"], start=0)

POSITION_ROUNDINGS = 3  # a shift, a product and another shift; as many again for a reflection
OUT_OF_REACH = 3  # pixels outside the image, from where on no filter touches it: the cubic's support of 2, and one more
LINSPACE_ROUNDINGS = 4  # the step, its multiple, the start, and the scale of unaligned corners


@dataclass(frozen=True)
class _Table:
    """For each point of the grid, a row of pixels, which of them are used, and their weights."""

    pixels: Array
    used: Array
    weights: Ball


@dataclass(frozen=True)
class _Sampler:
    """Images are handled as [channels, batch · pixels], and samples as [channels, batch · points]."""

    shape: Sizes
    grid: Array
    mode: int
    padding: int
    corners: bool

    @property
    def size(self) -> Sizes:
        return self.shape[2:]

    @cached_property
    def work(self) -> Arithmetic:
        """The arithmetic of positions and weights. In 16 bits its errors are uneven, since whole pixels are missed."""
        current = arithmetic()
        description = f"pixel positions and weights are computed in {current.storage.name}"
        narrow = current.storage.bits < FLOAT32.bits and shortcut(description)
        return current if narrow else Arithmetic.sound(current.storage)

    def half_width(self, axis: int) -> float:
        return (self.size[axis] - self.corners) / 2

    @cached_property
    def positions(self) -> list[Ball]:
        """In pixels, on each axis. Every rounding is of a number no larger than (|coordinate| + 1)·size / 2."""
        roundings = POSITION_ROUNDINGS * (2 if self.padding == Padding.REFLECTION else 1)
        result = []
        for axis, size in enumerate(self.size):
            coordinate = widen(self.grid[..., -1 - axis]).ravel()
            value = coordinate * self.half_width(axis) + (size - 1) / 2
            position = Ball(value, roundings * self.work.step * (np.abs(coordinate) + 1) * size / 2)
            if self.padding != Padding.REFLECTION:
                position = minimum(maximum(position, -OUT_OF_REACH), size - 1 + OUT_OF_REACH)
            known = (position.radii < 0.5) & (np.abs(value) < self.work.steps.largest)
            result.append(Ball(np.where(known, position.value, 0.0), np.where(known, position.radius, np.inf)))
        return result

    @cached_property
    def lost(self) -> Array:
        """Points whose position is not finite or is half a pixel in doubt. Backends disagree on those."""
        return np.asarray(np.any([np.isinf(position.radius) for position in self.positions], 0))

    def _position(self, axis: int) -> Ball:
        position = self.positions[axis]
        return Ball(position.value, np.where(self.lost, 0.0, position.radius))

    def _padded(self, axis: int, pixels: Array) -> tuple[Array, Array]:
        """Padding each pixel gives the same as padding the position. Returns them, and which are not zeros."""
        size = self.size[axis]
        is_reflected = self.padding == Padding.REFLECTION
        moved = reflected(pixels, size, repeat_edge=not self.corners) if is_reflected else replicated(pixels, size)
        return moved, (moved == pixels) | (self.padding != Padding.ZEROS)

    def _nearest(self, axis: int) -> tuple[Array, Array]:
        position = self._position(axis)
        return filters.floors(Ball(position.value + 0.5, position.radius))

    def _table(self, axis: int, slope: bool) -> _Table:
        if self.mode == Mode.NEAREST:
            pixels, used, weights = filters.either_pixel(*self._nearest(axis))
        else:
            kind, position = filters.CUBIC if self.mode == Mode.CUBIC else filters.LINEAR, self._position(axis)
            pixels = kind.pixels(position)
            with self.work.applied():
                offset = position[:, None] - pixels
                weights = self._slopes(offset) if slope else kind.weights(offset)
            used, weights = kind.reaches(offset), filters.stored(weights)
        pixels, inside = self._padded(axis, pixels)
        return _Table(pixels, used & inside, weights)

    def _slopes(self, offset: Ball) -> Ball:
        """The weights' derivatives. At a kink of the linear filter, anything between its two slopes is right."""
        if self.mode == Mode.CUBIC:
            slopes = filters.CUBIC_SLOPE.weights(offset)
            return Ball(slopes.value * np.sign(offset.value), slopes.radius)
        ends = (offset.value - offset.radius, offset.value + offset.radius)
        left, right = (-np.sign(end) * (np.abs(end) < 1) for end in ends)
        return Ball((left + right) / 2, np.abs(left - right) / 2 + self.work.step)

    @property
    def _images(self) -> Array:
        """The image of the batch that each point belongs to."""
        return np.repeat(np.arange(self.shape[0]), prod(self.grid.shape[1:-1]))

    def taps(self, slope_along: int | None = None) -> Taps:
        """From pixels to samples, or to the samples' derivatives along one axis."""
        points = np.flatnonzero(~self.lost)
        sources, weights = self._images[points], Ball(np.ones(points.size))
        for axis, size in enumerate(self.size):
            table = self._table(axis, axis == slope_along)
            earlier, column = np.nonzero(table.used[points])
            points = points[earlier]
            sources = sources[earlier] * size + table.pixels[points, column]
            weights = weights[earlier] * table.weights[points, column]
        return Taps(points, sources, weights, (self.lost.size, self.shape[0] * prod(self.size)))

    def nearest_samples(self, image: Array, got: Array) -> Array:
        def pick(pixels: Sequence[Array]) -> Array:
            moved, inside = zip(*(self._padded(axis, each) for axis, each in enumerate(pixels)), strict=True)
            sources = np.ravel_multi_index((self._images, *moved), (self.shape[0], *self.size))
            return np.where(reduce(np.logical_and, inside), image[:, sources], 0)

        return filters.any_choice(pick, [self._nearest(axis) for axis in range(len(self.size))], got)


def _by_channel(array: Array) -> Array:
    return array.swapaxes(0, 1).reshape(array.shape[1], len(array) * prod(array.shape[2:]))


def _by_image(x: Ball, batch: int, size: Sizes) -> Ball:
    return x.reshape((x.shape[0], batch, *size)).swapaxes(0, 1)


@rule("grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback", "cudnn_grid_sampler")
def sample(x: Ball, grid: Array, mode: int = 0, padding: int = 0, corners: bool = True, *, got: Outputs) -> Ball:
    sampler, image = _Sampler(x.shape, grid, mode, padding, corners), x.moved(_by_channel)
    if mode == Mode.NEAREST:
        samples = Ball(sampler.nearest_samples(image.value, _by_channel(got[0])))
    else:
        samples = weighted_sum([sampler.taps()], image)
    return _by_image(samples.unbounded(sampler.lost), len(grid), grid.shape[1:-1])


@rule("grid_sampler_2d_backward", "grid_sampler_3d_backward", "_grid_sampler_2d_cpu_fallback_backward")
def sample_backward(
    g: Ball, x: Ball, grid: Array, mode: int, padding: int, corners: bool, wanted: Sequence[bool] = (True, True)
) -> tuple[Ball | None, Ball | None]:
    sampler, g = _Sampler(x.shape, grid, mode, padding, corners), g.moved(_by_channel)
    of_image = of_grid = None
    if wanted[0]:
        spoiled = sampler.lost.reshape(len(grid), prod(grid.shape[1:-1])).any(1).repeat(prod(sampler.size))
        of_image = weighted_sum([sampler.taps().transposed], g, in_place=True).unbounded(spoiled)
        of_image = _by_image(of_image, len(grid), sampler.size)
    if wanted[1] and mode == Mode.NEAREST:
        of_grid = Ball(np.zeros(grid.shape))
    elif wanted[1]:
        image = x.moved(_by_channel)
        parts = [_along_the_grid(sampler, axis, g, image) for axis in reversed(range(len(sampler.size)))]
        of_grid = stack(parts, -1).reshape(grid.shape)
    return of_image, of_grid


def _along_the_grid(sampler: _Sampler, axis: int, g: Ball, image: Ball) -> Ball:
    """Σ over channels and taps of gradient·slope·pixel, where a kernel may add each tap's product to the total.

    Clamped taps cancel exactly in some kernels and meet a zero factor in others, so infinities leave no bound.
    """
    taps = sampler.taps(slope_along=axis)
    terms = g * weighted_sum([taps], image)
    result = accumulate(lambda array: array.sum(0), terms, g.shape[0] * taps.counts, in_place=True)
    return (result * sampler.half_width(axis)).unbounded(sampler.lost | ~np.isfinite(result.value))


@rule("cudnn_grid_sampler_backward")
def cudnn_sample_backward(x: Ball, grid: Array, g: Ball) -> tuple[Ball | None, Ball | None]:
    return sample_backward(g, x, grid, Mode.LINEAR, Padding.ZEROS, corners=True)


def _base_grid(size: Sizes, corners: bool) -> Ball:
    """[points, axes + 1]: the pixels' centres in [−1, 1], the last axis first, and a 1.

    Kernels build them like linspace, so their errors are absolute. They meet the map in a matrix product.
    """
    centres = [(2 * np.arange(count) + 1 - count) / max(count - corners, 1) for count in size]
    columns = [*np.meshgrid(*centres, indexing="ij")[::-1], np.ones(size)]
    error, current = LINSPACE_ROUNDINGS * arithmetic().step, arithmetic()
    if current.storage == FLOAT32 and shortcut("its matrix product cuts the factors to TF32", Cause.OPERANDS):
        error += 4 * TF32.u  # both factors, truncated
    return Ball(np.stack(columns, -1).reshape(prod(size), len(columns)), error)


@rule("affine_grid_generator")
def affine_grid(theta: Ball, shape: Sizes, corners: bool) -> Ball:
    grid = matmul(_base_grid(shape[2:], corners), floating(theta).swapaxes())
    return grid.reshape((shape[0], *shape[2:], len(shape) - 2))


@rule("cudnn_affine_grid_generator")
def cudnn_affine_grid(theta: Ball, *shape: int) -> Ball:
    return affine_grid(theta, shape, corners=True)


@rule("cudnn_affine_grid_generator_backward")
def cudnn_affine_grid_backward(g: Ball, batch: int, channels: int, *size: int) -> Ball:
    return matmul(g.reshape((batch, prod(size), 2)).swapaxes(), _base_grid(size, corners=True))
