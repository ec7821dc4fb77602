"""Writing, adding and reducing by index. Each op only says where its source rows go."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulprit.numerics.ball import Ball, ball, concatenate
from ulprit.numerics.formats import Array, is_float
from ulprit.rules.movement.conversion import Scalar, filled, native, nearest
from ulprit.rules.movement.gathering import Indices, along, clamped, is_mask
from ulprit.rules.movement.groups import Groups, Targets, Updated
from ulprit.rules.movement.rearranging import unfolded
from ulprit.rules.rule import Outputs, Witness, rule

SOURCE_THIRD = Witness(factors=(2,), addends=(0,))
SOURCE_FOURTH = Witness(factors=(3,), addends=(0,))


def _reduced(x: Array, targets: Targets, rows: Ball, how: str, got: Array, include_self: bool = True) -> Updated:
    if not rows.size:
        return x
    groups = targets.groups
    if include_self:
        rows = concatenate([ball(targets.touched(x)), rows])
        groups = Groups(np.concatenate([np.arange(groups.count), groups.labels]), groups.count)
    result: Ball | Array
    if how in ("amax", "amin", "max", "min"):
        values = rows.value if is_float(x) else rows.value.astype(x.dtype)
        result = groups.fold(np.maximum if how.endswith("max") else np.minimum, values, 0)
    elif how in ("prod", "multiply"):
        result = groups.product(rows)
    else:
        result = groups.total(rows)
        if how == "mean":
            sizes = groups.sizes(rows.ndim)
            result = result / sizes if is_float(x) else result.value.astype(x.dtype) // sizes
    return targets.updated(x, result, got)


def _written(x: Array, targets: Targets, rows: Array, accumulate: bool, got: Array) -> Updated:
    if accumulate:
        return _reduced(x, targets, ball(rows), "sum", got)
    return targets.overwritten(x, nearest(rows, x.dtype), got) if rows.size else x


def _elements(x: Array, dim: int, index: Array, source: Scalar) -> tuple[Targets, Array]:
    """For scatter, whose source may be a constant, or larger than the index."""
    coordinates = np.broadcast_arrays(*along(dim, index)) if index.size else [index]
    targets = Targets(x.shape, tuple(range(len(coordinates))), tuple(each.ravel() for each in coordinates))
    if not index.size or np.ndim(source) == 0:
        return targets, np.full(index.size, source if index.size else 0)
    return targets, np.asarray(source)[tuple(map(slice, coordinates[0].shape))].ravel()


@rule("scatter.src")
def scatter(x: Array, dim: int, index: Array, source: Array, *, got: Outputs) -> Updated:
    return _written(x, *_elements(x, dim, index, source), False, got[0])


@rule("scatter.value")
def scatter_value(x: Array, dim: int, index: Array, value: Scalar, *, got: Outputs) -> Array:
    return filled(x, _elements(x, dim, index, value)[0].mask(), value, got[0]) if index.size else x


@rule("scatter.reduce", "scatter.value_reduce", "scatter_add", witness=SOURCE_FOURTH)
def scatter_add(x: Array, dim: int, index: Array, source: Scalar, *, reduce: str = "sum", got: Outputs) -> Updated:
    return scatter_reduce(x, dim, index, nearest(source, x.dtype), reduce, include_self=True, got=got)


@rule("scatter_reduce", witness=SOURCE_FOURTH)
def scatter_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool, got: Outputs
) -> Updated:
    targets, rows = _elements(x, dim, index, source)
    return _reduced(x, targets, ball(rows), reduce, got[0], include_self)


def _slices(x: Array, dim: int, index: Array) -> Targets:
    return Targets(x.shape, (dim,), (index.ravel(),))


def _as_rows(source: Array, dim: int) -> Array:
    return np.moveaxis(np.atleast_1d(source), dim, 0)


@rule("index_copy")
def index_copy(x: Array, dim: int, index: Array, source: Array, *, got: Outputs) -> Updated:
    return _written(x, _slices(x, dim, index), _as_rows(source, dim), False, got[0])


@rule("index_fill")
def index_fill(x: Array, dim: int, index: Array, value: Scalar, *, got: Outputs) -> Array:
    return filled(x, _slices(x, dim, index).mask(), value, got[0])


@rule("index_add", witness=SOURCE_FOURTH)
def index_add(x: Array, dim: int, index: Array, source: Array, *, alpha: complex, got: Outputs) -> Updated:
    rows = ball(_as_rows(source, dim)) * (alpha if is_float(x) else nearest(alpha, x.dtype))
    return _reduced(x, _slices(x, dim, index), rows, "sum", got[0])


@rule("index_reduce", witness=SOURCE_FOURTH)
def index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool, got: Outputs
) -> Updated:
    return _reduced(x, _slices(x, dim, index), ball(_as_rows(source, dim)), reduce, got[0], include_self)


@rule("index_put", "_index_put_impl", "_unsafe_index_put", witness=SOURCE_THIRD)
def index_put(
    x: Array, indices: Indices, values: Array, accumulate: bool, unsafe: bool = False, *, got: Outputs
) -> Updated:
    by_axis: list[Array | None] = []
    for each in indices:
        by_axis.extend(np.nonzero(each) if each is not None and is_mask(each) else [each])
    axes = tuple(axis for axis, each in enumerate(by_axis) if each is not None)
    coordinates = np.broadcast_arrays(*(each for each in by_axis if each is not None))
    listed, rest = coordinates[0].shape, [size for axis, size in enumerate(x.shape) if axis not in axes]
    # The indices' own axes stand where the indexed ones were if those are adjacent, and else in front.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    values = np.broadcast_to(values, (*rest[:first], *listed, *rest[first:]))
    rows = np.moveaxis(values.reshape(*rest[:first], math.prod(listed), *rest[first:]), first, 0)
    return _written(x, Targets(x.shape, axes, tuple(each.ravel() for each in coordinates)), rows, accumulate, got[0])


@rule("_unsafe_masked_index_put_accumulate", witness=SOURCE_FOURTH)
def masked_index_put(x: Array, mask: Array, indices: Indices, values: Array, *, got: Outputs) -> Updated:
    if not x.size:
        return x
    return index_put(x, clamped(indices, x.shape), np.where(mask, native(values), 0), True, got=got)


@rule("put", witness=SOURCE_THIRD)
def put(x: Array, index: Array, source: Array, accumulate: bool, *, got: Outputs) -> Updated:
    if not index.size:
        return x
    coordinates = np.unravel_index(index.ravel() % x.size, x.shape or (1,))
    return _written(
        x, Targets(x.shape, tuple(range(len(coordinates))), coordinates), source.ravel(), accumulate, got[0]
    )


@rule("unfold_backward", witness=Witness(factors=(0,)))
def unfold_backward(grad: Ball, shape: Sequence[int], dim: int, size: int, step: int) -> Ball:
    count = math.prod(shape)
    sources = unfolded(np.arange(count).reshape(shape), dim, size, step)
    return Groups(sources.ravel(), count).total(grad.reshape([grad.size])).reshape(shape)
