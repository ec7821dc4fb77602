"""The terms of each element, for the ops that are plain sums. Each takes the op's arguments, then the index."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ulprit.numerics.formats import Array, widen
from ulprit.rules.call import Terms

Index = tuple[int, ...]


def _line(x: Array, axis: int, index: Index) -> Array:
    return widen(np.moveaxis(x, axis, -1)[index])


def _mean(x: Array, axis: int, keepdim: bool, index: Index) -> Terms:
    return Terms(_line(x, axis, index), lambda total: total / x.shape[axis])


def _running(x: Array, axis: int, index: Index) -> Terms:
    return Terms(_line(x, axis, index[:axis] + index[axis + 1 :])[: index[axis] + 1])


def _product(a: Array, b: Array, index: Index) -> Terms:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (np.broadcast_to(each, batch + each.shape[-2:])[index[:-2]] for each in (a, b))
    return Terms(widen(a[index[-2]]) * widen(b[:, index[-1]]))


SUMMANDS: dict[str, Callable[..., Any]] = {
    "sum": lambda x, axis, keepdim, index: Terms(_line(x, axis, index)),
    "mean": _mean,
    "norm": lambda x, power, axis, keepdim, index: Terms(np.abs(_line(x, axis, index)) ** 2, np.sqrt),
    "cumsum": _running,
    "dot": lambda a, b, index: Terms(widen(a) * widen(b)),
    "vdot": lambda a, b, index: Terms(np.conj(widen(a)) * widen(b)),
    "mm": _product,
    "matmul": _product,
}
