"""Fake quantization: rounding to an integer grid and back, for quantization-aware training."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulprit.numerics.ball import Ball, ball, floating, maximum, minimum, where
from ulprit.numerics.formats import Array
from ulprit.numerics.sums import total
from ulprit.rules.elementwise.answers import stepped
from ulprit.rules.rule import Expected, rule


@dataclass(frozen=True)
class Grid:
    scale: Ball
    zero: Ball
    low: int
    high: int

    def level(self, x: Ball) -> Ball:
        """Kernels multiply by a rounded 1/scale, and add the zero point before or after rounding."""
        level = stepped(np.rint, x * (1 / self.scale) + self.zero)
        return level.unbounded(np.isnan(x.value))

    def clamped(self, level: Ball) -> Ball:
        inside = minimum(maximum(level, self.low), self.high)
        return inside.unbounded(np.isnan(level.value))

    def holds(self, level: Ball) -> Ball:
        """A level that is exactly at an end, or beyond it by its radius, is not in doubt."""
        return (level > self.low - 0.5) & (level < self.high + 0.5)

    def quantize(self, x: Ball) -> tuple[Ball, Ball]:
        """The values, and the mask of those that were not clamped. NaN has no level, and any result passes."""
        level = self.level(x)
        return (self.clamped(level) - self.zero) * self.scale, self.holds(level).unbounded(np.isnan(x.value))

    def gradients(self, g: Ball, x: Ball) -> tuple[Ball, Ball, Ball]:
        """For x, the scale and the zero point, with rounding taken to have slope 1."""
        level = self.level(x)
        inside, steps = self.holds(level), self.clamped(level) - self.zero
        for_scale = g * where(inside, (steps * self.scale - x) / self.scale, steps)
        return g * where(inside, 1.0, 0.0), for_scale, where(inside, 0.0, -g * self.scale)


def _along(parameter: Ball, x: Ball, axis: int | None) -> Ball:
    if axis is None:
        return floating(parameter.reshape([-1])[0])
    return floating(parameter.reshape([-1 if each == axis % x.ndim else 1 for each in range(x.ndim)]))


def _grid(x: Ball, scale: Ball, zero: Ball, axis: int | None, low: int, high: int) -> Grid:
    return Grid(_along(scale, x, axis), _along(zero, x, axis), low, high)


def _learned_grid(x: Ball, scale: Ball, zero: Ball, axis: int | None, low: int, high: int) -> Grid:
    """A learned zero point is rounded and clamped before use."""
    return _grid(x, scale, minimum(maximum(stepped(np.rint, zero), low), high), axis, low, high)


@rule("fake_quantize_per_tensor_affine_cachemask", elementwise=True)
def per_tensor(x: Ball, scale: Ball, zero: Ball, low: int, high: int) -> tuple[Ball, Ball]:
    return _grid(x, scale, zero, None, low, high).quantize(x)


@rule("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def switchable(x: Ball, scale: Ball, zero: Ball, enabled: Array, low: int, high: int) -> tuple[Ball, Ball]:
    return per_tensor(x, scale, zero, low, high) if enabled.any() else (x, Ball(np.ones(x.shape, bool)))


@rule("fake_quantize_per_channel_affine_cachemask")
def per_channel(x: Ball, scale: Ball, zero: Ball, axis: int, low: int, high: int) -> tuple[Ball, Ball]:
    return _grid(x, scale, zero, axis, low, high).quantize(x)


@rule("_fake_quantize_learnable_per_channel_affine")
def learnable(x: Ball, scale: Ball, zero: Ball, axis: int | None, low: int, high: int, factor: float) -> Ball:
    return _learned_grid(x, scale, zero, axis, low, high).quantize(x)[0]


@rule("_fake_quantize_learnable_per_tensor_affine")
def learnable_per_tensor(x: Ball, scale: Ball, zero: Ball, low: int, high: int, factor: float) -> Ball:
    return learnable(x, scale, zero, None, low, high, factor)


@rule("_fake_quantize_learnable_per_channel_affine_backward")
def learnable_backward(
    g: Ball, x: Ball, scale: Ball, zero: Ball, axis: int | None, low: int, high: int, factor: float
) -> list[Expected]:
    if x.size == 0:
        return [x, None, None]
    for_x, *for_grid = _learned_grid(x, scale, zero, axis, low, high).gradients(g, x)
    channels = 1 if axis is None else x.shape[axis]
    rows = ((each * factor if axis is None else (each * factor).swapaxes(0, axis)) for each in for_grid)
    return [for_x, *(total(each.reshape([channels, -1]), 1) for each in rows)]


@rule("_fake_quantize_learnable_per_tensor_affine_backward")
def learnable_per_tensor_backward(
    g: Ball, x: Ball, scale: Ball, zero: Ball, low: int, high: int, factor: float
) -> list[Expected]:
    return learnable_backward(g, x, scale, zero, None, low, high, factor)


def _running(old: Ball, seen: Array, rate: float) -> Ball:
    """An observer that has seen nothing holds an infinity, or is empty."""
    if old.size == 0:
        return ball(seen)
    current = ball(seen.reshape(old.shape))
    return where(np.isinf(old.value), current, old + rate * (current - old))


@rule("_fused_moving_avg_obs_fq_helper", "_fused_moving_avg_obs_fq_helper_functional")
def observe_and_quantize(
    x: Ball,
    observes: Array,
    quantizes: Array,
    least: Ball,
    most: Ball,
    old_scale: Array,
    old_zero: Array,
    rate: float,
    low: int,
    high: int,
    axis: int,
    per_row: bool,
    symmetric: bool,
    *,
    got: list[Array],
) -> list[Expected]:
    """Backends nudge the scale and zero point in their own ways, so the values are judged on the grid they chose."""
    running: list[Expected] = [least if least.size else None, most if most.size else None]
    if observes.any() and x.size:
        rows = np.moveaxis(x.value, axis, 0).reshape(x.shape[axis], -1) if per_row else x.value.reshape(1, -1)
        running = [_running(least, rows.min(1), rate), _running(most, rows.max(1), rate)]
    if not quantizes.any():
        return [x, np.ones(x.shape, bool), *running]
    grid = _grid(x, ball(got[4]), ball(got[5]), axis if per_row else None, low, high)
    return [*grid.quantize(x), *running]
