"""Ops that draw noise and apply it. The result has to agree with the noise that they return."""

from __future__ import annotations

import numpy as np

from ulprit.numerics.ball import Ball, ball, where
from ulprit.numerics.formats import Array, widen
from ulprit.rules.movement.conversion import require_shape
from ulprit.rules.random.discrete import coin_flips
from ulprit.rules.random.statistics import blur, follows, within
from ulprit.rules.rule import Expected, Outputs, rule


@rule("native_dropout_backward", "_masked_scale", elementwise=True)
def masked_scale(x: Ball, mask: Array, scale: Ball, *, got: Outputs) -> Ball:
    """A dropped NaN or infinity gives NaN where the mask multiplies, and zero where it selects."""
    result = x * mask.astype(np.float64) * scale
    require_shape(got[0], result.shape)
    if np.isfinite(np.sum(result.value)):
        return result
    return where((mask == 0) & (got[0] == 0), 0.0, result)


def _dropout(x: Ball, keep: Ball, got: Outputs) -> list[Expected]:
    require_shape(got[1], x.shape)
    scale = 1 / keep if keep.value else ball(0.0)
    return [masked_scale(x, got[1], scale, got=got), *coin_flips(got[1], float(keep.value))]


@rule("native_dropout", elementwise=True)
def dropout(x: Array, chance: Ball, train: bool | None, *, got: Outputs) -> list[Expected]:
    return [x, np.ones(x.shape, bool)] if train is False else _dropout(ball(x), 1 - chance, got)


@rule("_fused_dropout", elementwise=True)
def fused_dropout(x: Ball, keep: Ball, generator: object, *, got: Outputs) -> list[Expected]:
    return _dropout(x, keep, got)


def _slopes(noise: Array, lower: float, upper: float) -> Array:
    reach = blur(noise, max(abs(lower), abs(upper)))
    return widen(within(noise, lower - reach, upper + reach))


@rule("rrelu_with_noise", "rrelu_with_noise_functional")
def rrelu(
    x: Ball, buffer: Array, lower: float, upper: float, training: bool, generator: object, *, got: Outputs
) -> list[Expected]:
    """The slope may be applied before it is rounded for the noise. At zero and NaN, either branch may be taken."""
    if not training:
        return [where(x.value > 0, x, x * ((ball(lower) + upper) / 2)), None]
    noise = got[1]
    require_shape(noise, x.shape)
    is_leaky = (x.value < 0) | (~(x.value > 0) & (noise != 1))
    slope = Ball(widen(noise), blur(noise, np.abs(widen(noise))))
    test = follows(noise[x.value < 0], lambda x: np.clip((x - lower) / (upper - lower), 0, 1), offset=lower)
    return [where(is_leaky, x * slope, x), np.where(is_leaky, _slopes(noise, lower, upper), 1.0), *test]
