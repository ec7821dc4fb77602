"""Sorting and order statistics. NaN is the largest value, and of tied elements any may be named."""

from __future__ import annotations

import numpy as np

from ulprit.numerics.formats import Array, is_float
from ulprit.rules.movement.conversion import native, nearest, require_shape, same
from ulprit.rules.rule import Outputs, rule

Pair = tuple[Array, Array]


def _lanes(x: Array, dim: int) -> Array:
    """With the axis in question last."""
    return np.moveaxis(np.atleast_1d(native(x)), dim, -1)


def _sorted(lanes: Array, descending: bool) -> Array:
    return np.sort(lanes)[..., :: -1 if descending else 1]


def _stable_order(lanes: Array, descending: bool) -> Array:
    if descending:
        return np.asarray(lanes.shape[-1] - 1 - _stable_order(lanes[..., ::-1], False)[..., ::-1])
    return np.argsort(lanes, kind="stable")


def _are_valid(lanes: Array, values: Array, indices: Array) -> Array:
    """Which indices name an element that has their value, and that no other index names."""
    length = lanes.shape[-1]
    inside = np.clip(indices, 0, length - 1)
    valid = (inside == indices) & same(np.take_along_axis(lanes, inside, -1), values)
    if np.any(np.diff(np.sort(inside)) == 0):
        places = inside + length * np.arange(lanes.size // length).reshape(*lanes.shape[:-1], 1)
        valid &= np.bincount(places.ravel())[places] == 1
    return np.asarray(valid)


def _outputs(x: Array, dim: int, shape: tuple[int, ...], values: Array, indices: Array) -> Pair:
    return np.moveaxis(nearest(values, x.dtype), -1, dim).reshape(shape), np.moveaxis(indices, -1, dim).reshape(shape)


def _shape(x: Array, dim: int, length: int | None, got: Outputs) -> tuple[int, ...]:
    """Of both outputs, in which the axis has this length or is gone."""
    axis = dim % max(x.ndim, 1)
    shape = (*x.shape[:axis], *([length] if x.ndim and length is not None else []), *x.shape[axis + 1 :])
    for output in got:
        require_shape(output, shape)
    return shape


@rule("topk")
def topk(x: Array, k: int, dim: int, largest: bool, in_order: bool, *, got: Outputs) -> Pair:
    lanes, shape = _lanes(x, dim), _shape(x, dim, k, got)
    if not got[0].size or not k:
        return got[0], got[1]
    ranks: Array = np.broadcast_to(np.arange(k), (*lanes.shape[:-1], k))
    values = _sorted(lanes, largest)[..., :k]
    if not in_order:
        ranks = np.argsort(_stable_order(_lanes(got[0], dim), largest))
        values = np.take_along_axis(values, ranks, -1)
    indices = _lanes(got[1], dim)
    valid = _are_valid(lanes, values, indices)
    if not valid.all():
        indices = np.where(valid, indices, np.take_along_axis(_stable_order(lanes, largest), ranks, -1))
    return _outputs(x, dim, shape, values, indices)


@rule("sort.default")
def sort(x: Array, dim: int, descending: bool, *, got: Outputs) -> Pair:
    return topk(x, x.shape[dim] if x.ndim else 1, dim, descending, True, got=got)


@rule("sort.stable")
def stable_sort(x: Array, *, stable: bool | None, dim: int, descending: bool, got: Outputs) -> Pair:
    if not stable:
        return sort(x, dim, descending, got=got)
    lanes = _lanes(x, dim)
    order = _stable_order(lanes, descending)
    return _outputs(x, dim, x.shape, np.take_along_axis(lanes, order, -1), order)


def _one_of_each_lane(x: Array, dim: int, keepdim: bool, values: Array, got: Outputs) -> Pair:
    lanes, shape = _lanes(x, dim), _shape(x, dim, 1 if keepdim else None, got)
    if not x.size:
        return got[0], got[1]
    indices = got[1].reshape(values.shape)
    first = np.argmax(same(lanes, values), -1, keepdims=True)
    return nearest(values, x.dtype).reshape(shape), np.where(
        _are_valid(lanes, values, indices), indices, first
    ).reshape(shape)


@rule("kthvalue")
def kthvalue(x: Array, k: int, dim: int, keepdim: bool, *, got: Outputs) -> Pair:
    return _one_of_each_lane(x, dim, keepdim, np.sort(_lanes(x, dim))[..., k - 1 : k], got)


def _lower_medians(lanes: Array, skips_nan: bool) -> Array:
    length, nans = lanes.shape[-1], np.count_nonzero(lanes != lanes, axis=-1, keepdims=True)
    ranks = np.maximum(length - nans - 1, 0) // 2
    return np.take_along_axis(np.sort(lanes), ranks if skips_nan else np.where(nans, length - 1, ranks), -1)


def _median_rule(op: str, skips_nan: bool) -> None:
    @rule(op)
    def median(x: Array, dim: int | None = None, keepdim: bool = False, *, got: Outputs) -> Pair | Array:
        if dim is not None:
            return _one_of_each_lane(x, dim, keepdim, _lower_medians(_lanes(x, dim), skips_nan), got)
        if not x.size:
            return nearest(np.nan, x.dtype) if is_float(x) else got[0]
        return nearest(_lower_medians(native(x).ravel(), skips_nan), x.dtype).reshape(())


_median_rule("median", skips_nan=False)
_median_rule("nanmedian", skips_nan=True)


@rule("mode")
def mode(x: Array, dim: int, keepdim: bool, *, got: Outputs) -> Pair:
    """Any of the most frequent values. NaNs may count as one value, or each as its own."""
    _shape(x, dim, 1 if keepdim else None, got)
    if not x.size:
        return got[0], got[1]
    ordered = np.sort(_lanes(x, dim))
    places = np.arange(ordered.shape[-1])
    starts = np.maximum.accumulate(np.where(ordered != np.roll(ordered, 1, -1), places, 0), -1)
    runs = places - starts + 1
    usual = np.take_along_axis(ordered, np.argmax(runs, -1, keepdims=True), -1)
    answer = native(got[0]).reshape(usual.shape)
    is_as_frequent = same(ordered, answer).sum(-1, keepdims=True) >= runs.max(-1, keepdims=True)
    return _one_of_each_lane(x, dim, keepdim, np.where(is_as_frequent, answer, usual), got)
