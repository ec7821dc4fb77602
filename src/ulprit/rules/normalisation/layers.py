"""Layer, RMS and weight normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulprit.numerics.arithmetic import Arithmetic, arithmetic
from ulprit.numerics.ball import Ball, ball, floating
from ulprit.numerics.formats import Array
from ulprit.rules.normalisation.standardise import (
    ZERO,
    Backward,
    gradients,
    inverse_deviation,
    saved,
    shaped,
    standardised,
)
from ulprit.rules.reductions.blocks import Source, mean_of, total_of
from ulprit.rules.reductions.moments import moments, squared_size
from ulprit.rules.reductions.norms import norm_of, other_axes
from ulprit.rules.rule import Expected, Outputs, Witness, rule


def _rows(shape: Sequence[int], normalized_shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[: len(shape) - len(normalized_shape)]), math.prod(normalized_shape)


def _layer_norm(
    x: Source, normalized_shape: Sequence[int], weight: Ball | None, bias: Ball | None, eps: float
) -> tuple[Ball, Ball, Ball]:
    found = moments(x, range(-len(normalized_shape), 0))
    rstd = inverse_deviation(found.variance(), eps)
    return standardised(x, found.mean, rstd, weight, bias), found.mean, rstd


def layer_norm(x: Source, normalized_shape: Sequence[int], weight: Ball | None, bias: Ball | None, eps: float) -> Ball:
    return _layer_norm(x, normalized_shape, weight, bias, eps)[0]


@rule("native_layer_norm")
def layer_norm_op(
    x: Array, normalized_shape: Sequence[int], weight: Ball | None, bias: Ball | None, eps: float, *, got: Outputs
) -> list[Expected]:
    y, mean, rstd = _layer_norm(x, normalized_shape, weight, bias, eps)
    return [y, saved(mean, got[1], x.size), saved(rstd, got[2], x.size)]


@rule("native_layer_norm_backward", witness=Witness(factors=(0,), addends=(1, 4, 5), zeros=(3,)))
def layer_norm_backward(
    g: Array,
    x: Array,
    normalized_shape: Sequence[int],
    mean: Ball,
    rstd: Ball,
    weight: Ball | None,
    bias: object,
    wanted: Sequence[bool],
    *,
    got: Outputs,
) -> list[Expected]:
    rows, width = shape = _rows(x.shape, normalized_shape)
    if mean is not ZERO:
        mean = mean.reshape((rows, 1))
    backward = Backward(g.reshape(shape), x.reshape(shape), mean, rstd.reshape((rows, 1)))
    expected = [
        backward.of_input(1, shaped(weight, (width,))).reshape(x.shape) if wanted[0] else None,
        backward.projection(0).reshape(normalized_shape) if wanted[1] else None,
        backward.total(0).reshape(normalized_shape) if wanted[2] else None,
    ]
    return gradients(expected, got)


@rule("_fused_rms_norm")
def rms_norm(
    x: Array, normalized_shape: Sequence[int], weight: Ball | None, eps: float | None, *, got: Outputs
) -> list[Expected]:
    """The default eps is the machine epsilon of the format in which the op computes."""
    eps = 2 * Arithmetic.sound(arithmetic().storage).steps.u if eps is None else eps
    rstd = inverse_deviation(mean_of(squared_size, [x], range(-len(normalized_shape), 0)), eps)
    return [standardised(x, ZERO, rstd, weight, None), saved(rstd, got[1], x.size)]


@rule("_fused_rms_norm_backward", witness=Witness(factors=(0,), addends=(1, 3, 4)))
def rms_norm_backward(
    g: Array,
    x: Array,
    normalized_shape: Sequence[int],
    rstd: Ball,
    weight: Ball | None,
    wanted: Sequence[bool],
    *,
    got: Outputs,
) -> list[Expected]:
    return layer_norm_backward(g, x, normalized_shape, ZERO, rstd, weight, None, [*wanted, False], got=got)[:2]


def _per_slice(array: Array, v: Array, dim: int) -> Ball:
    return ball(array.reshape([length if axis == dim % v.ndim else 1 for axis, length in enumerate(v.shape)]))


@rule("_weight_norm_interface")
def weight_norm(v: Array, g: Array, dim: int, *, got: Outputs) -> list[Expected]:
    slices, dim = v[..., np.newaxis], dim % v.ndim  # a vector has no other axis to reduce
    norms = norm_of(floating, [slices], 2, other_axes(slices, dim))
    return [(ball(slices) * (_per_slice(g, slices, dim) / norms))[..., 0], saved(norms, got[1])]


@rule("_weight_norm_interface_backward", witness=Witness(factors=(0,), addends=(1, 2)))
def weight_norm_backward(grad: Array, v: Array, g: Array, saved_norms: Array, dim: int) -> list[Expected]:
    grad, slices, dim = grad[..., np.newaxis], v[..., np.newaxis], dim % v.ndim
    norms = _per_slice(saved_norms, slices, dim)
    along = total_of(lambda a, b: a * b, [grad, slices], other_axes(slices, dim)) / norms
    scale = _per_slice(g, slices, dim) / norms
    return [(scale * grad - scale * along / norms * slices)[..., 0], along.reshape(g.shape)]
