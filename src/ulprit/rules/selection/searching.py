"""Finding elements: those that are not zero, those in a set, and their places in a sorted sequence."""

from __future__ import annotations

import numpy as np

from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import Array
from ulprit.rules.elementwise.answers import readings
from ulprit.rules.movement.conversion import Scalar, native, require_shape
from ulprit.rules.rule import Outputs, rule


@rule("nonzero")
def nonzero(x: Array) -> Array:
    return np.argwhere(native(x))


@rule("nonzero_static")
def nonzero_static(x: Array, *, size: int, fill_value: int) -> Array:
    found = nonzero(x)[:size]
    return np.concatenate([found, np.full((size - len(found), x.ndim), fill_value)])


@rule("isin")
def isin(x: Scalar, members: Scalar, *, assume_unique: bool, invert: bool, got: Outputs) -> Ball | Array:
    require_shape(got[0], np.shape(x))
    answers = [np.isin(native(a), native(b), invert=invert) for a, b in readings(x, members)]
    result = np.where(np.any([answer == got[0] for answer in answers], axis=0), got[0], answers[0])
    if not assume_unique:
        return result
    # Repeats break the caller's promise. An element that is repeated may then be found in itself.
    _, labels, counts = np.unique(native(np.ravel(x)), return_inverse=True, return_counts=True)
    return Ball(result).unbounded((counts[labels] > 1).reshape(result.shape) & (result != got[0]))


def _comes_before(edges: Array, values: Array, right: bool) -> Array:
    return np.asarray(~(edges > values) if right else ~(edges >= values))


def _is_between_neighbours(edges: Array, values: Array, places: Array, right: bool) -> Array:
    """The definition: edge[i − 1] < v ≤ edge[i], or edge[i − 1] ≤ v < edge[i] from the right. NaN goes last."""
    length = edges.shape[-1]
    before, after = (np.take_along_axis(edges, np.clip(places + step, 0, length - 1), -1) for step in (-1, 0))
    fits_before = (places == 0) | _comes_before(before, values, right)
    fits_after = (places == length) | ~_comes_before(after, values, right)
    return np.asarray((places >= 0) & (places <= length) & fits_before & fits_after)


@rule("searchsorted")
def searchsorted(
    sequence: Array,
    x: Scalar,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Array | None = None,
    got: Outputs,
) -> Ball | Array:
    """A sequence that is not ascending, or that holds NaN, leaves the result unspecified."""
    shape, right = np.shape(x), right or side == "right"
    require_shape(got[0], shape)
    if not (sequence.size and got[0].size):
        return np.zeros(shape, np.int64)
    sequence = sequence if sorter is None else np.take_along_axis(sequence, sorter, -1)
    lanes = sequence.size // sequence.shape[-1]
    forms = [[native(each).reshape(lanes, -1) for each in pair] for pair in readings(sequence, x)]
    places = got[0].reshape(lanes, -1).astype(np.int64)
    valid = np.any([_is_between_neighbours(edges, values, places, right) for edges, values in forms], axis=0)
    if valid.all():
        return got[0]
    edges, values = forms[0]
    usual = [np.searchsorted(row, each, "right" if right else "left") for row, each in zip(edges, values, strict=True)]
    ascends = np.all(edges[:, 1:] >= edges[:, :-1], axis=1, keepdims=True) & (edges[:, :1] == edges[:, :1])
    return Ball(np.where(valid, places, usual)).unbounded(~valid & ~ascends).reshape(shape)


@rule("bucketize")
def bucketize(x: Scalar, boundaries: Array, *, out_int32: bool, right: bool, got: Outputs) -> Ball | Array:
    return searchsorted(boundaries, x, out_int32=out_int32, right=right, got=got)
