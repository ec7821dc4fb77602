"""Ops that address a tensor's memory directly, by strides and an offset."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.formats import Array
from ulprit.rules.call import Call
from ulprit.rules.movement.conversion import nearest, require_shape
from ulprit.rules.movement.groups import Targets
from ulprit.rules.movement.view_copies import regions, spans
from ulprit.rules.parts import EVERYWHERE, Region, Split
from ulprit.rules.rule import Outputs, rule
from ulprit.rules.splits import splits
from ulprit.verdicts import Kind

Layout: TypeAlias = "tuple[Sequence[int], int]"  # strides and offset, in elements


def _addresses(shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    steps = (index * stride for index, stride in zip(np.indices(shape, sparse=True), strides, strict=True))
    return np.asarray(sum(steps, offset)).ravel()


def _nested_axes(x: Array, layout: Layout) -> list[int] | None:
    """Its long axes, outermost first, if each steps over all of the next. An address then tells its index."""
    strides = layout[0]
    axes = sorted((axis for axis, length in enumerate(x.shape) if length > 1), key=lambda axis: -strides[axis])
    extents = [*(strides[axis] * x.shape[axis] for axis in axes[1:]), 1]
    return axes if all(strides[axis] >= extent for axis, extent in zip(axes, extents, strict=False)) else None


def _elements_at(
    x: Array, layout: Layout | None, size: Sequence[int], strides: Sequence[int], offset: int | None
) -> Array:
    """For each element of the view, which of `x` lies there; −1 for memory that is not part of `x`."""
    if layout is None:
        raise NoJudgement("where its input lies in memory is not known")
    wanted = _addresses(size, strides, layout[1] if offset is None else offset)
    if not x.size:
        return np.full(wanted.shape, -1)
    if (axes := _nested_axes(x, layout)) is not None:
        rest, found, is_inside = wanted - layout[1], np.zeros_like(wanted), wanted >= layout[1]
        for axis in axes:
            index, rest = np.divmod(rest, layout[0][axis])
            found += index * math.prod(x.shape[axis + 1 :])
            is_inside &= index < x.shape[axis]
        return np.where(is_inside & (rest == 0), found, -1)
    own = _addresses(x.shape, *layout)
    order = np.argsort(own)
    found = order[np.minimum(np.searchsorted(own, wanted, sorter=order), own.size - 1)]
    return np.where(own[found] == wanted, found, -1)


@rule("as_strided_copy")
def as_strided(
    x: Array,
    size: Sequence[int],
    strides: Sequence[int],
    offset: int | None,
    *,
    self_layout: Layout | None = None,
    region: Region = EVERYWHERE,
) -> Array:
    if region.cuts and self_layout is not None:
        part = spans(region, size)
        start = sum(span.start * stride for span, stride in zip(part, strides, strict=True))
        size, offset = list(map(len, part)), start + (self_layout[1] if offset is None else offset)
    elements = _elements_at(x, self_layout, size, strides, offset)
    if np.any(elements < 0):
        raise NoJudgement("it reads memory that is not part of its input", Kind.INCONCLUSIVE)
    return np.asarray(x.flat[elements].reshape(size))


@splits("as_strided_copy")
def _regions(call: Call) -> list[Split]:
    """Otherwise each part would sort all addresses."""
    layout = call.options.get("self_layout")
    return regions(call, call.args[1]) if layout and _nested_axes(call.args[0], layout) is not None else []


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
