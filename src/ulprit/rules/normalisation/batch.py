"""Batch normalisation under all its names, and the pieces from which the synchronised kind is built.

Arrays are viewed as (batch, channel, rest). Outputs follow each schema, and the running statistics come last.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import Ball, ball, distance, floating, where
from ulprit.numerics.formats import BFLOAT16, Array, widen
from ulprit.numerics.sums import total
from ulprit.rules.normalisation.standardise import (
    ONE,
    Backward,
    gradients,
    inverse_deviation,
    saved,
    shaped,
    standardised,
)
from ulprit.rules.reductions.blocks import blockwise
from ulprit.rules.reductions.moments import Moments, moments
from ulprit.rules.rule import Expected, Outputs, Witness, rule

ACROSS = (0, 2)  # the axes of the batch and the positions
SAMPLED_CHANNELS = 4  # chosen: enough to tell a saved variance from its inverse root, without a pass over all of x


def _planes(x: Array) -> Array:
    return x.reshape(x.shape[0], x.shape[1], math.prod(x.shape[2:]))


def _per_channel(parameter: Array | None) -> Ball | None:
    return shaped(parameter, (-1, 1))


def _column(statistic: Ball | Array) -> Ball:
    return ball(statistic).reshape((statistic.size, 1))


def _blended(running: Array | None, new: Ball, momentum: float) -> Expected:
    """(1 − momentum)·running + momentum·new. As running + momentum·(new − running), it rounds the old value too."""
    if running is None or running.size == 0:
        return None
    old, new = ball(running), new.unbounded(np.isinf(new.value)).reshape(running.shape)
    return ((1 - ball(momentum)) * old + ball(momentum) * new).widened(arithmetic().step * old.magnitude)


def _updated(found: Moments, running_mean: Array | None, running_var: Array | None, momentum: float) -> list[Expected]:
    unbiased = found.variance(correction=1).unbounded(found.count < 2)
    return [_blended(running_mean, found.mean, momentum), _blended(running_var, unbiased, momentum)]


def _is_variance(spread: Array, variance: Array, rstd: Array) -> bool:
    """Whether a saved spread is the variance, as on MPS, and not 1/√(variance + eps). The schema leaves it open."""
    if spread.size != variance.size:
        return False
    from_variance, from_rstd = (distance(widen(spread).ravel(), each.ravel()) for each in (variance, rstd))
    # chosen: 8u covers a variance that went through a few roundings to bfloat16.
    close = from_variance <= 8 * BFLOAT16.u * np.abs(np.nan_to_num(variance.ravel())) + arithmetic().storage.smallest
    return bool(close.all() and from_variance.sum() < from_rstd.sum())


@rule("native_batch_norm", "miopen_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_functional")
def batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: float,
    eps: float,
    *,
    got: Outputs,
) -> list[Expected]:
    """What is saved outside training is unspecified: empty on the CPU, the running statistics on CUDA."""
    rest: list[Expected]
    if training or running_mean is None or running_var is None:
        found = moments(_planes(x), ACROSS)
        mean, variance = found.mean, found.variance()
        rstd = inverse_deviation(variance, eps)
        spread = variance if _is_variance(got[2], variance.value, rstd.value) else rstd
        rest = [saved(mean, got[1], x.size), saved(spread, got[2], x.size)]
        rest += _updated(found, running_mean, running_var, momentum) if x.size else []
    else:
        mean, rstd = _column(running_mean), inverse_deviation(_column(running_var), eps)
        rest = [None, None, running_mean, running_var]
    return [standardised(_planes(x), mean, rstd, _per_channel(weight), _per_channel(bias)).reshape(x.shape), *rest]


def _variant(*ops: str, arguments: Callable[..., Any], has_reserve: bool = False) -> None:
    """Register batch norm under another schema. The reserve, a fourth result, is the library's scratch space."""

    def define(*args: object, got: Outputs) -> list[Expected]:
        expected = batch_norm(*arguments(*args), got=got)
        return [*expected[:3], None, *expected[3:]] if has_reserve else expected

    rule(*ops)(define)


_variant("cudnn_batch_norm", arguments=lambda *args: args, has_reserve=True)
_variant("_native_batch_norm_legit.no_stats", arguments=lambda *args: (*args[:3], None, None, *args[3:]))
_variant("_native_batch_norm_legit_no_training", arguments=lambda *args: (*args[:5], False, *args[5:]))
_variant("_batch_norm_no_update", arguments=lambda *args: (*args[:5], False, *args[5:]), has_reserve=True)
_variant(
    "_batch_norm_with_update",
    "_batch_norm_with_update_functional",
    arguments=lambda *args: (*args[:5], True, *args[5:]),
    has_reserve=True,
)


def _saved_statistics(x: Array, mean: Array | None, spread: Array | None, eps: float) -> tuple[Ball, Ball]:
    if mean is None or spread is None or spread.size != x.shape[1]:
        found = moments(x, ACROSS)
        return found.mean, inverse_deviation(found.variance(), eps)
    variance = np.var(widen(x[:, :SAMPLED_CHANNELS]), ACROSS) if x.size else np.zeros(0)
    if _is_variance(spread.ravel()[:SAMPLED_CHANNELS], variance, 1 / np.sqrt(variance + eps)):
        rstd = inverse_deviation(_column(spread), eps)
        # A variance of one is its own inverse root, to the precision of a 16-bit type.
        is_ambiguous = np.all(widen(spread).ravel()[:SAMPLED_CHANNELS] == 1)
        return _column(mean), rstd.or_else(_column(spread)) if is_ambiguous else rstd
    return _column(mean), _column(spread)


@rule("native_batch_norm_backward", "batch_norm_backward")
def batch_norm_backward(
    g: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    saved_mean: Array | None,
    saved_spread: Array | None,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
    reserve: object = None,
    *,
    got: Outputs,
) -> list[Expected]:
    if training or running_mean is None or running_var is None:
        mean, rstd = _saved_statistics(_planes(x), saved_mean, saved_spread, eps)
    else:
        mean, rstd = _column(running_mean), inverse_deviation(_column(running_var), eps)
    backward, scale = Backward(_planes(g), _planes(x), mean, rstd), _per_channel(weight)
    shift, projection, count = backward.total(ACROSS), backward.projection(ACROSS), x.size // max(x.shape[1], 1)
    of_input = None
    if wanted[0] and training:
        of_input = _input_gradient(backward, shift, projection, count, scale).reshape(x.shape)
    elif wanted[0]:
        factor = rstd if scale is None else rstd * scale
        of_input = blockwise(lambda g, factor: g * factor, [backward.g, factor]).reshape(x.shape)
    of_weight, of_bias = saved(projection, got[1]) if wanted[1] else None, saved(shift, got[2]) if wanted[2] else None
    return gradients([of_input, of_weight, of_bias], got)


def _input_gradient(backward: Backward, shift: Ball, projection: Ball, count: int, weight: Ball | None) -> Ball:
    """The weight is constant over each sum, so it comes out as a factor."""
    scale = (ONE if weight is None else weight) / count
    return backward.without(shift * scale, projection * scale, weight)


@rule("cudnn_batch_norm_backward", "miopen_batch_norm_backward")
def library_batch_norm_backward(
    x: Array,
    g: Array,
    weight: Array,
    running_mean: object,
    running_var: object,
    saved_mean: Array | None,
    saved_spread: Array | None,
    eps: float,
    reserve: object = None,
    *,
    got: Outputs,
) -> list[Expected]:
    return batch_norm_backward(g, x, weight, None, None, saved_mean, saved_spread, True, eps, [True] * 3, got=got)


@rule("batch_norm_update_stats")
def update_stats(
    x: Array, running_mean: Array | None, running_var: Array | None, momentum: float, *, got: Outputs
) -> list[Expected]:
    found = moments(_planes(x), ACROSS)
    running = _updated(found, running_mean, running_var, momentum)
    return [saved(found.mean, got[0], x.size), saved(found.variance(), got[1], x.size), *running]


@rule("batch_norm_stats")
def stats(x: Array, eps: float, *, got: Outputs) -> list[Expected]:
    found = moments(_planes(x), ACROSS)
    return [saved(found.mean, got[0], x.size), saved(inverse_deviation(found.variance(), eps), got[1], x.size)]


@rule("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts")
def gather_stats(
    x: object,
    means: Ball,
    rstds: Ball,
    running_mean: Array | None,
    running_var: Array | None,
    momentum: float,
    eps: float,
    counts: Array | int,
) -> list[Expected]:
    """Merges the statistics of several processes. Each process's variance is recovered as 1/rstd² − eps."""
    sizes = floating(np.broadcast_to(np.reshape(counts, (-1, 1)), (means.shape[0], 1)))
    count, present = round(float(np.sum(sizes.value))), sizes.value > 0
    mean = total(where(present, sizes * means, 0.0), 0) / count
    deviation, offset = 1 / rstds, means - mean
    scatter = total(where(present, sizes * (deviation * deviation - eps + offset * offset), 0.0), 0)
    found = Moments(count, mean, scatter)
    return [mean, inverse_deviation(found.variance(), eps), *_updated(found, running_mean, running_var, momentum)]


@rule("batch_norm_elemt")
def elementwise_part(x: Array, weight: Array | None, bias: Array | None, mean: Array, rstd: Array, eps: float) -> Ball:
    y = standardised(_planes(x), _column(mean), _column(rstd), _per_channel(weight), _per_channel(bias))
    return y.reshape(x.shape)


@rule("batch_norm_backward_reduce", witness=Witness(factors=(0,), addends=(1, 3), zeros=(2,)))
def backward_reduce(
    g: Array,
    x: Array,
    mean: Array,
    rstd: Array,
    weight: object,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
    *,
    got: Outputs,
) -> list[Expected]:
    backward = Backward(_planes(g), _planes(x), _column(mean), ONE)
    shift, projection = backward.total(ACROSS), backward.projection(ACROSS)
    sums, wanted = (shift, projection, projection * _column(rstd), shift), (for_input, for_input, for_weight, for_bias)
    return [saved(each, output) if asked else None for each, output, asked in zip(sums, got, wanted, strict=True)]


@rule("batch_norm_backward_elemt")
def backward_elementwise_part(
    g: Array, x: Array, mean: Array, rstd: Array, weight: Array | None, shift: Array, projection: Array, counts: Array
) -> Ball:
    backward, count = Backward(_planes(g), _planes(x), _column(mean), _column(rstd)), int(np.sum(widen(counts)))
    scaled = _column(projection) * backward.rstd
    return _input_gradient(backward, _column(shift), scaled, count, _per_channel(weight)).reshape(x.shape)
