"""Distances between all pairs of rows, and their derivatives."""

from __future__ import annotations

import math

import numpy as np
from scipy.spatial.distance import cdist as pairwise

from ulprit.numerics.arithmetic import Arithmetic, arithmetic, shortcut
from ulprit.numerics.ball import Ball, rounded, where
from ulprit.numerics.formats import Array, widen
from ulprit.numerics.functions import sqrt
from ulprit.numerics.sums import accumulation_error
from ulprit.rules.reductions.blocks import total_of
from ulprit.rules.reductions.norms import norm_of, size_to_the
from ulprit.rules.rule import Outputs, Witness, rule

NEVER_BY_PRODUCT = 2  # the compute_mode "donot_use_mm_for_euclid_dist"
DISTANCES = Witness(factors=(0, 1), matrix_unit=True)


def _pairs(a: Array, b: Array) -> list[Array]:
    return [a[..., :, np.newaxis, :], b[..., np.newaxis, :, :]]


def _is_moderate(x: Array) -> bool:
    """Whether every square, and any sum of squares, stays well inside the working range."""
    work, sizes = Arithmetic.sound(arithmetic().storage).steps, np.abs(widen(x))
    # chosen: fourth roots, so that squares use only half of the exponents' range.
    return bool(np.all((sizes == 0) | ((sizes > work.smallest_normal**0.25) & (sizes < work.largest**0.25))))


def _squared_distances(a: Array, b: Array) -> Ball:
    """Each term is a rounded difference, squared: three roundings. All are positive, so Σt² ≤ (Σt)²."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (np.broadcast_to(widen(each), batch + each.shape[-2:]) for each in (a, b))
    value = np.empty((*batch, a.shape[-2], b.shape[-2]))
    for index in np.ndindex(batch):
        value[index] = pairwise(a[index], b[index], "sqeuclidean")
    current, terms = arithmetic(), a.shape[-1]
    own = accumulation_error(terms, value, lambda power: value**power)
    return rounded(value, own + 3 * current.step * value + terms * current.underflow * (value > 0), [])


def _expansion_error(a: Array, b: Array) -> Array:
    """|a|² − 2a·b + |b|² is a sum of terms whose sizes add up to at most (|a| + |b|)², whatever its value."""
    current, length = arithmetic(), a.shape[-1]
    first, second = (np.linalg.norm(widen(each), axis=-1) for each in _pairs(a, b))
    size = np.square(first + second)
    error = np.zeros(size.shape)
    if current.operands is not None:
        error = 4 * current.operands.u * size  # two truncated factors, 2u each
    if shortcut("it expands |a − b|² into |a|² − 2a·b + |b|², which cancels for points that are close"):
        error = error + accumulation_error(2 * length + 2, size, lambda power: size**power) + 2 * current.step * size
        return np.where(size < current.steps.largest, error + length * current.underflow, np.inf)
    return error


def _distances(a: Array, b: Array, p: float, by_product: bool) -> Ball:
    is_quick = p == 2 and a.size > 0 and b.size > 0 and _is_moderate(a) and _is_moderate(b)
    result = sqrt(_squared_distances(a, b)) if is_quick else norm_of(Ball.__sub__, _pairs(a, b), p, -1)[..., 0]
    if p != 2 or not by_product:
        return result
    error = _expansion_error(a, b)
    # |√(d² ± e) − d| is at most √e, and at most e/d.
    result = result.widened(np.fmin(np.sqrt(error), error / result.value))
    return result.unbounded(np.isinf(error) & ~np.isnan(result.value))


@rule("_cdist_forward", witness=DISTANCES)
def cdist(a: Array, b: Array, p: float, compute_mode: int | None) -> Ball:
    return _distances(a, b, p, by_product=compute_mode != NEVER_BY_PRODUCT)


@rule("_euclidean_dist", witness=DISTANCES)
def euclidean_dist(a: Array, b: Array) -> Ball:
    return _distances(a, b, 2, by_product=True)


@rule("_pdist_forward", witness=Witness(factors=(0,)))
def pdist(x: Array, p: float) -> Ball:
    return _distances(x, x, p, by_product=False)[np.triu_indices(len(x), 1)]


@rule("_cdist_backward")
def cdist_backward(g: Array, a: Array, b: Array, p: float, distances: Array, *, got: Outputs) -> Ball:
    """Σ g·sign(d)·(|d|/distance)ᵖ⁻¹ over the rows of b, where d = a − b. At a kink, a term is zero.

    For p = ∞ each coordinate that attains the distance counts in full. Infinite and NaN distances have no slope.
    """

    def term(g: Ball, a: Ball, b: Ball, distance: Ball) -> Ball:
        d = a - b
        signed = g * Ball(np.sign(d.value))
        if p in (0, 1):
            slope = signed * float(p)
        elif math.isinf(p):
            slope = where(np.abs(d.value).astype(distances.dtype) == distance.value, signed, 0.0)
        else:
            slope = signed * size_to_the(d, p - 1) / size_to_the(distance, p - 1)
            slope = where((d.value == 0) | (distance.value == 0), g * 0.0, slope)
        return slope.unbounded(~np.isfinite(distance.value) | ~np.isfinite(g.value))

    if g.size == 0:  # the batch axes are then not broadcast
        return Ball(np.zeros(got[0].shape))
    result = total_of(term, [g[..., np.newaxis], *_pairs(a, b), distances[..., np.newaxis]], -2)[..., 0, :]
    return result.reshape(got[0].shape) if result.size == got[0].size else result


@rule("_pdist_backward")
def pdist_backward(g: Array, x: Array, p: float, distances: Array, *, got: Outputs) -> Ball:
    def square(condensed: Array) -> Array:
        matrix = np.zeros((len(x), len(x)), condensed.dtype)
        above = np.triu_indices(len(x), 1)
        matrix[above] = matrix[above[::-1]] = condensed
        return matrix

    return cdist_backward(square(g), x, x, p, square(distances), got=got)
