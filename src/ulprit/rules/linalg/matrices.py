"""Small tools for stacks of matrices. None of them overflows unless its result does."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ulprit.numerics.formats import FLOAT64, Array

MATRIX = (-2, -1)  # its axes


def transposed(a: Array, conjugate: bool = False) -> Array:
    return np.swapaxes(np.conj(a) if conjugate else a, -1, -2)


def adjoint(a: Array) -> Array:
    return transposed(a, np.iscomplexobj(a))


def diagonal(a: Array) -> Array:
    return np.diagonal(a, axis1=-2, axis2=-1)


def identity_like(a: Array) -> Array:
    return np.eye(a.shape[-2], a.shape[-1])


def triangle(a: Array, upper: bool, unit: bool = False) -> Array:
    """The part of a matrix that a triangular routine reads."""
    part = np.triu(a, int(unit)) if upper else np.tril(a, -int(unit))
    return part + identity_like(a) if unit else part


def mirrored(a: Array, upper: bool = False, conjugate: bool = True) -> Array:
    """The Hermitian or symmetric matrix that one triangle stands for."""
    strict = np.triu(a, 1) if upper else np.tril(a, -1)
    middle = np.where(identity_like(a) == 1, a.real if conjugate else a, 0)
    return np.asarray(strict + transposed(strict, conjugate) + middle)


def peak(a: Array, axis: int | tuple[int, ...] = MATRIX) -> Array:
    """The largest magnitude along some axes, which are kept."""
    return np.asarray(np.max(np.abs(a), axis, keepdims=True, initial=0.0))


def divisor(scale: Array) -> Array:
    """A scale that is safe to divide by, in complex arithmetic too."""
    return np.asarray(np.maximum(scale, FLOAT64.smallest_normal))


def norm(a: Array, axis: int | tuple[int, ...] = -2) -> Array:
    """Euclidean norms along some axes, which are kept: by default, of the columns."""
    scale = divisor(peak(a, axis))
    return np.asarray(scale * np.sqrt(np.sum(np.square(np.abs(a) / scale), axis, keepdims=True)))


def singular_values(a: Array) -> Array:
    return np.asarray(np.linalg.svd(a, compute_uv=False))


def is_finite(a: Array) -> Array:
    """For each matrix, whether all of it is finite."""
    return np.asarray(np.isfinite(a).all(MATRIX))


def each_matrix(function: Callable[..., Any], *stacks: Array) -> Array:
    """Apply a function of single matrices across stacks, which must not be empty."""
    batch = stacks[0].shape[:-2]
    results = np.array([function(*(stack[index] for stack in stacks)) for index in np.ndindex(batch)])
    return results.reshape(batch + results.shape[1:])


def row_order(pivots: Array, rows: int) -> Array:
    """Which row of A each row of L·U is, from LAPACK's row swaps, which count from one."""
    swaps = np.clip(pivots.reshape(math.prod(pivots.shape[:-1]), pivots.shape[-1]) - 1, 0, rows - 1)
    order, each = np.tile(np.arange(rows), (len(swaps), 1)), np.arange(len(swaps))
    for step, other in enumerate(swaps.T):
        order[each, step], order[each, other] = order[each, other], order[each, step]
    return order.reshape(*pivots.shape[:-1], rows)


def rows_of(a: Array, order: Array) -> Array:
    batch = np.broadcast_shapes(a.shape[:-2], order.shape[:-1])
    order = np.broadcast_to(order, (*batch, order.shape[-1]))
    return np.take_along_axis(np.broadcast_to(a, batch + a.shape[-2:]), order[..., None], -2)


def permutation(pivots: Array, rows: int) -> Array:
    """The matrix P with A = P·L·U."""
    return np.asarray(np.arange(rows)[:, None] == row_order(pivots, rows)[..., None, :])
