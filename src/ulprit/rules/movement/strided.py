"""Ops that address a tensor's memory directly, by strides and an offset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.formats import Array
from ulprit.rules.movement.conversion import nearest, require_shape
from ulprit.rules.movement.groups import Targets
from ulprit.rules.rule import Outputs, rule
from ulprit.verdicts import Kind

Layout: TypeAlias = "tuple[Sequence[int], int]"  # strides and offset, in elements


def _addresses(shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    steps = (index * stride for index, stride in zip(np.indices(shape, sparse=True), strides, strict=True))
    return np.asarray(sum(steps, offset)).ravel()


def _elements_at(
    x: Array, layout: Layout | None, size: Sequence[int], strides: Sequence[int], offset: int | None
) -> Array:
    """For each element of the view, which of `x` lies there; −1 for memory that is not part of `x`."""
    if layout is None:
        raise NoJudgement("where its input lies in memory is not known")
    own, wanted = _addresses(x.shape, *layout), _addresses(size, strides, layout[1] if offset is None else offset)
    if not own.size:
        return np.full(wanted.shape, -1)
    order = np.argsort(own)
    found = order[np.minimum(np.searchsorted(own, wanted, sorter=order), own.size - 1)]
    return np.where(own[found] == wanted, found, -1)


@rule("as_strided_copy")
def as_strided(
    x: Array, size: Sequence[int], strides: Sequence[int], offset: int | None, *, self_layout: Layout | None = None
) -> Array:
    elements = _elements_at(x, self_layout, size, strides, offset)
    if np.any(elements < 0):
        raise NoJudgement("it reads memory that is not part of its input", Kind.INCONCLUSIVE)
    return np.asarray(x.ravel()[elements].reshape(size))


@rule("as_strided_scatter")
def as_strided_scatter(
    x: Array,
    source: Array,
    size: Sequence[int],
    strides: Sequence[int],
    offset: int | None,
    *,
    self_layout: Layout | None = None,
    got: Outputs,
) -> Array:
    require_shape(got[0], x.shape)
    elements = _elements_at(x, self_layout, size, strides, offset)
    if self_layout and np.unique(_addresses(x.shape, *self_layout)).size < x.size:
        raise NoJudgement("writing to a tensor whose elements overlap is unspecified", Kind.INCONCLUSIVE)
    inside = elements >= 0
    rows = nearest(source, x.dtype).ravel()[inside]
    return Targets((x.size,), (0,), (elements[inside],)).overwritten(x.ravel(), rows, got[0].ravel()).reshape(x.shape)
