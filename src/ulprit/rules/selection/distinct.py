"""The distinct elements or slices of a tensor. NaN equals nothing, so each one is distinct."""

from __future__ import annotations

import math

import numpy as np

from ulprit.numerics.formats import Array
from ulprit.rules.movement.conversion import native, nearest, require_shape, same
from ulprit.rules.rule import Expected, Outputs, rule


def _as_rows(x: Array, dim: int | None) -> Array:
    slices = native(x).ravel() if dim is None else np.moveaxis(native(x), dim, 0)
    return slices.reshape(len(slices), math.prod(slices.shape[1:]))


def _order(rows: Array) -> Array:
    return np.lexsort(rows.T[::-1]) if rows.size else np.arange(len(rows))


def _distinct(
    x: Array, dim: int | None, merges: bool, in_order: bool, wants_inverse: bool, wants_counts: bool, got: Outputs
) -> list[Expected]:
    """`merges` brings equal rows together first. Outputs that were not asked for are scratch."""
    rows = _as_rows(x, dim)
    order = _order(rows) if merges else np.arange(len(rows))
    ordered, is_first = rows[order], np.ones(len(rows), bool)
    is_first[1:] = np.any(ordered[1:] != ordered[:-1], axis=1)
    firsts = np.flatnonzero(is_first)
    if dim is None:
        require_shape(got[0], firsts.shape)
    else:
        require_shape(got[0], [firsts.size if axis == dim % x.ndim else size for axis, size in enumerate(x.shape)])
    answer, places = _as_rows(got[0], dim), np.arange(firsts.size)
    has_nan = np.any(rows != rows, axis=1)
    if merges and (not in_order or (has_nan.any() and rows.shape[1] > 1)):  # slices with NaN have no order
        places = _order(answer)
    values, inverse = np.empty_like(rows, shape=answer.shape), np.empty(len(rows), np.int64)
    values[places], inverse[order] = ordered[firsts], places[np.cumsum(is_first) - 1]
    counts = np.bincount(inverse, minlength=firsts.size)
    inverse_shape = x.shape if dim is None else inverse.shape
    if merges and wants_inverse and has_nan.any():
        require_shape(got[1], inverse_shape)
        named = got[1].ravel()[has_nan]
        if np.array_equal(np.sort(named), np.sort(inverse[has_nan])) and same(values[named], rows[has_nan]).all():
            inverse[has_nan] = named
    moved = np.moveaxis(got[0], dim or 0, 0).shape
    return [
        np.moveaxis(nearest(values, x.dtype).reshape(moved), 0, dim or 0),
        inverse.reshape(inverse_shape) if wants_inverse else None,
        counts if wants_counts else None,
    ]


@rule("_unique", "_unique2")
def unique(x: Array, in_order: bool, inverse: bool, counts: bool = False, *, got: Outputs) -> list[Expected]:
    return _distinct(x, None, True, in_order, inverse, counts, got)


@rule("unique_dim")
def unique_slices(x: Array, dim: int, in_order: bool, inverse: bool, counts: bool, *, got: Outputs) -> list[Expected]:
    return _distinct(x, dim, True, in_order, inverse, counts, got)


@rule("unique_consecutive")
def runs(x: Array, inverse: bool, counts: bool, dim: int | None, *, got: Outputs) -> list[Expected]:
    return _distinct(x, dim if x.ndim else None, False, True, inverse, counts, got)


@rule("unique_dim_consecutive")
def runs_of_slices(x: Array, dim: int, inverse: bool, counts: bool, *, got: Outputs) -> list[Expected]:
    return runs(x, inverse, counts, dim, got=got)
