"""Softmax, and logarithms of sums of exponentials.

The shift by the maximum cancels whatever its value, so it is taken as exact. An online softmax rescales its
sum whenever the running maximum grows: the shifts' errors add up to that of the one whole shift, and each
rescaling counts as one of the sum's roundings.
"""

from __future__ import annotations

import math

import numpy as np

from ulprit.numerics.arithmetic import arithmetic, shortcut
from ulprit.numerics.ball import Ball, floating, overflowed, rounded, where
from ulprit.numerics.formats import Array
from ulprit.numerics.functions import exp, log
from ulprit.numerics.sums import Axes, accumulation_error, axes_of, total
from ulprit.rules.reductions.blocks import Source, blockwise, squeezed, total_of
from ulprit.rules.reductions.totals import positions
from ulprit.rules.rule import Outputs, Witness, rule


def _peak(x: Ball, axes: Axes) -> Array:
    return np.asarray(np.max(x.value.real, axes_of(x.ndim, axes), keepdims=True, initial=-np.inf))


def softmax(x: Source, axis: int) -> Ball:
    """A row that holds NaN or +∞, or nothing but −∞, is NaN."""

    def of_rows(rows: Ball) -> Ball:
        weights = exp(rows - Ball(_peak(rows, axis)))
        return weights * (1 / total(weights, axis, keepdims=True))

    return blockwise(of_rows, [x], axes_of(x.ndim, axis))


def safe_softmax(x: Ball, axis: int) -> Ball:
    """A row of nothing but −∞ is zero."""
    return where(_peak(x, axis) == -np.inf, 0.0, softmax(x, axis))


def log_softmax(x: Source, axis: int) -> Ball:
    adds_peak_back = shortcut("it adds the row's maximum to the logarithm before subtracting both, which cancels")

    def of_rows(rows: Ball) -> Ball:
        peak = _peak(rows, axis)
        shifted = rows - Ball(peak)
        normaliser = log(total(exp(shifted), axis, keepdims=True))
        return shifted - (normaliser.widened(arithmetic().step * np.abs(peak)) if adds_peak_back else normaliser)

    return blockwise(of_rows, [x], axes_of(x.ndim, axis))


def logsumexp(x: Ball, axes: Axes, keepdims: bool = False) -> Ball:
    x = floating(x)
    peak = _peak(x, axes)
    shift = Ball(np.where(np.isfinite(peak), peak, 0.0))
    result = log(total_of(lambda x, shift: exp(x - shift), [x, shift], axes)) + shift
    return squeezed(where(np.isinf(peak) & (not x.is_complex), Ball(peak), result), axes, keepdims)


rule("logsumexp")(logsumexp)


@rule("_softmax")
def softmax_op(x: Array, dim: int, half_to_float: bool) -> Ball:
    return softmax(x, dim)


@rule("_log_softmax")
def log_softmax_op(x: Array, dim: int, half_to_float: bool) -> Ball:
    return log_softmax(x, dim)


@rule("_safe_softmax")
def safe_softmax_op(x: Ball, dim: int, dtype: object) -> Ball:
    return safe_softmax(floating(x), dim)


@rule("_softmax_backward_data", witness=Witness(factors=(0,), addends=(1,)))
def softmax_backward(g: Array, y: Array, dim: int, input_dtype: object = None) -> Ball:
    """y·(g − Σg·y), multiplied out as on CUDA: that form has the larger error."""

    def of_rows(g: Ball, y: Ball) -> Ball:
        weighted = g * y
        centre = total(weighted, dim, keepdims=True)
        result = weighted - y * centre
        return result.unbounded(overflowed([g - centre])) if arithmetic().overflows else result

    return blockwise(of_rows, [g, y], axes_of(g.ndim, dim))


@rule("_log_softmax_backward_data", witness=Witness(factors=(0,), zeros=(1,)))
def log_softmax_backward(g: Array, y: Array, dim: int, input_dtype: object) -> Ball:
    return blockwise(lambda g, y: g - exp(y) * total(g, dim, keepdims=True), [g, y], axes_of(g.ndim, dim))


def _full_mask(mask: Array, shape: tuple[int, ...], is_padding: bool) -> Array:
    """A mask has the scores' shape, or is one of (query, key) and, for padding, (batch, key)."""
    if is_padding and mask.ndim == 2 and len(shape) == 4:
        mask = mask[:, None, None, :]
    return np.broadcast_to(mask, shape)


@rule("_masked_softmax")
def masked_softmax(x: Ball, mask: Array, dim: int | None, mask_type: int | None) -> Ball:
    """Masked places are zero. What they hold in a row that has no softmax is unspecified."""
    mask = _full_mask(mask, x.shape, is_padding=mask_type == 1)
    result = softmax(where(mask, -np.inf, x), -1 if dim is None else dim)
    return result.unbounded(mask & np.isnan(result.value))


@rule("_masked_softmax_backward")
def masked_softmax_backward(g: Array, y: Array, mask: Array, dim: int | None) -> Ball:
    g_kept, y_kept = (np.where(mask, np.zeros((), each.dtype), each) for each in (g, y))
    result = softmax_backward(g_kept, y_kept, -1 if dim is None else dim)
    return result.unbounded(mask & ~(np.isfinite(result.value) & np.isfinite(g) & np.isfinite(y)))


def _running_logsumexp(x: Array, axis: int) -> Array:
    if not np.iscomplexobj(x):
        return np.asarray(np.logaddexp.accumulate(x, axis))
    sums = np.moveaxis(x, axis, 0).copy()
    for at in range(1, len(sums)):
        shift = np.nan_to_num(np.maximum(sums[at - 1].real, sums[at].real), posinf=0, neginf=0)
        sums[at] = np.log(np.exp(sums[at - 1] - shift) + np.exp(sums[at] - shift)) + shift
    return np.moveaxis(sums, 0, axis)


@rule("logcumsumexp", "_logcumsumexp")
def logcumsumexp(x: Ball, dim: int, *, got: Outputs) -> Ball:
    """A scan with logaddexp. Each step errs by a rounding of its result, and by exp's and log1p's errors.

    A partial result p reaches the output y with weight eᵖ⁻ʸ, so |p|·eᵖ⁻ʸ ≤ |y| + 1, and n steps err as a sum of
    n terms and size |y| + 1 + the functions' ULPs. Complex terms can cancel, which magnifies that by Σ|eˣ|/|Σeˣ|;
    their logarithm may be on any branch, and is unspecified once a term is not finite.
    """
    rows = x.moved(np.atleast_1d)
    value = _running_logsumexp(rows.value, dim)
    envelope = _running_logsumexp(rows.value.real, dim) if x.is_complex else value
    size = np.abs(envelope) + 1 + exp.ulps + log.ulps
    if x.is_complex:
        size = (size + np.maximum.accumulate(np.abs(rows.value.imag), dim)) * np.exp(envelope - value.real)
        if got[0].shape == x.shape:
            turns = np.nan_to_num(np.rint((got[0].imag - value.imag) / math.tau), posinf=0, neginf=0)
            value = value + 1j * math.tau * turns
    unit = np.ones((), value.dtype)
    steps = accumulation_error(positions(rows, dim), unit, lambda power: np.asarray(float(power == 1)), in_place=True)
    result = rounded(value, steps * size + np.maximum.accumulate(rows.radii, dim), [])
    return result.unbounded(x.is_complex & np.logical_or.accumulate(~np.isfinite(rows.value), dim)).reshape(x.shape)
