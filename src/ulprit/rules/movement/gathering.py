"""Reading elements by index or by mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ulprit.numerics.formats import Array
from ulprit.rules.movement.conversion import Scalar, filled
from ulprit.rules.rule import Outputs, rule

Indices: TypeAlias = "Sequence[Array | None]"


def is_mask(index: Array) -> bool:
    return index.itemsize == 1


@rule("index", "_unsafe_index")
def index(x: Array, indices: Indices) -> Array:
    key = (slice(None) if each is None else each != 0 if is_mask(each) else each for each in indices)
    return np.asarray(x[tuple(key)])


def clamped(indices: Indices, shape: Sequence[int]) -> Indices:
    pairs = zip(indices, shape, strict=False)
    return [None if each is None else np.asarray(np.clip(each, -size, size - 1)) for each, size in pairs]


@rule("_unsafe_masked_index")
def masked_index(x: Array, mask: Array, indices: Indices, fill: Scalar, *, got: Outputs) -> Array:
    """Indices may be out of range where the mask is off."""
    values = index(x, clamped(indices, x.shape)) if x.size else np.zeros(got[0].shape, x.dtype)
    return filled(values, np.asarray(~mask | (x.size == 0)), fill, got[0])


@rule("index_select")
def index_select(x: Array, dim: int, index: Array) -> Array:
    return x[(slice(None),) * (dim % x.ndim) + (index.ravel(),)] if x.ndim else x


def along(dim: int, index: Array) -> tuple[Array, ...]:
    """The coordinates that gather reads and scatter writes: each element's own, but the index along `dim`."""
    index = np.atleast_1d(index)
    coordinates: list[Array] = list(np.indices(index.shape, sparse=True))
    coordinates[dim] = index
    return tuple(coordinates)


@rule("gather")
def gather(x: Array, dim: int, index: Array, *, sparse_grad: bool) -> Array:
    if not index.size:
        return np.zeros(index.shape, x.dtype)
    return np.atleast_1d(x)[along(dim, index)].reshape(index.shape)


@rule("take")
def take(x: Array, index: Array) -> Array:
    return np.asarray(x.reshape(-1)[index])


@rule("masked_select")
def masked_select(x: Array, mask: Array) -> Array:
    x, mask = np.broadcast_arrays(x, mask != 0)
    return np.asarray(x[mask])


@rule("masked_scatter")
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = np.broadcast_arrays(x, mask != 0)
    result = x.copy()
    result[mask] = source.reshape(-1)[: np.count_nonzero(mask)]
    return result


@rule("masked_scatter_backward")
def masked_scatter_backward(grad: Array, mask: Array, size: Sequence[int]) -> Array:
    used = masked_select(grad, mask)
    return np.concatenate([used, np.zeros(math.prod(size) - used.size, grad.dtype)]).reshape(size)


@rule("repeat_interleave.Tensor")
def repeat_interleave(repeats: Array, *, output_size: int | None) -> Array:
    return np.repeat(np.arange(repeats.size), repeats)
