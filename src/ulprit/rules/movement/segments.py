"""Reductions over consecutive runs of an axis, and their gradients."""

from __future__ import annotations

import math

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.ball import Ball, ball, concatenate, where
from ulprit.numerics.formats import Array
from ulprit.rules.movement.conversion import same
from ulprit.rules.movement.groups import Groups
from ulprit.rules.rule import Witness, rule
from ulprit.verdicts import Kind

EMPTY = {"sum": 0.0, "mean": math.nan, "prod": 1.0, "max": -math.inf, "min": math.inf}


def _segments(length: int, lengths: Array | None, offsets: Array | None) -> tuple[Array, Groups, tuple[int, ...]]:
    """The rows that lie in a segment, with the leading axes flattened; their segments; and the segments' shape."""
    if offsets is not None:
        starts, lengths = offsets[..., :-1], np.diff(offsets)
    elif lengths is not None:
        starts = np.cumsum(lengths, -1) - lengths
    else:
        raise NoJudgement("its rule covers only lengths and offsets")
    if np.any(lengths < 0) or np.any(starts + lengths > length):
        raise NoJudgement("segments that leave the data are unspecified", Kind.INCONCLUSIVE)
    firsts = starts + length * np.arange(math.prod(starts.shape[:-1])).reshape(*starts.shape[:-1], 1)
    labels = np.repeat(np.arange(lengths.size), lengths.ravel())
    rows = np.arange(labels.size) + (firsts.ravel() - np.cumsum(lengths) + lengths.ravel())[labels]
    return rows, Groups(labels, lengths.size), lengths.shape


def _as_rows(x: Ball, axis: int) -> Ball:
    return x.reshape([math.prod(x.shape[: axis + 1]), *x.shape[axis + 1 :]])


def _with_initial(rows: Ball, groups: Groups, initial: Ball | None) -> tuple[Ball, Groups]:
    if initial is None:
        return rows, groups
    first = Ball(initial.value.astype(np.float64), initial.radius).broadcast_to([groups.count, *rows.shape[1:]])
    return concatenate([rows, first]), Groups(np.concatenate([groups.labels, np.arange(groups.count)]), groups.count)


@rule("segment_reduce", witness=Witness(factors=(0,)))
def segment_reduce(
    data: Ball,
    how: str,
    *,
    lengths: Array | None,
    indices: Array | None,
    offsets: Array | None,
    axis: int,
    unsafe: bool,
    initial: Ball | None,
) -> Ball:
    axis, how = axis % data.ndim, how.removeprefix("a")
    used, segments, shape = _segments(data.shape[axis], lengths, offsets)
    rows, groups = _with_initial(_as_rows(data, axis)[used], segments, initial)
    if how in ("max", "min"):
        result = ball(groups.fold(np.maximum if how == "max" else np.minimum, rows.value, EMPTY[how]))
    else:
        result = groups.product(rows) if how == "prod" else groups.total(rows)
    if how == "mean":
        result = result / np.maximum(segments.sizes(rows.ndim), initial is not None)
    return result.reshape([*shape, *rows.shape[1:]])


@rule("_segment_reduce_backward")
def segment_reduce_backward(
    grad: Ball,
    output: Ball,
    data: Ball,
    how: str,
    *,
    lengths: Array | None,
    offsets: Array | None,
    axis: int,
    initial: Ball | None,
) -> Ball:
    """Tied extremes share the gradient. A factor gets the output divided by it, or else the others' product."""
    axis, how = axis % data.ndim, how.removeprefix("a")
    used, groups, _ = _segments(data.shape[axis], lengths, offsets)
    everything, labels = _as_rows(data, axis), groups.labels
    rows, share, result = everything[used], _as_rows(grad, axis)[labels], _as_rows(output, axis)[labels]
    if how == "mean":
        share = share / groups.sizes(rows.ndim)[labels]
    elif how in ("max", "min"):
        is_extreme = same(rows.value, result.value)
        share = where(is_extreme, share / groups.add_up(is_extreme)[labels], 0.0)
    elif how == "prod":
        no_divisor = (rows.value == 0) | np.isnan(rows.value)
        factors, with_initial = _with_initial(where(no_divisor, 1.0, rows), groups, initial)
        other_zeros, other_nans = (
            groups.add_up(each)[labels] > each for each in (rows.value == 0, np.isnan(rows.value))
        )
        others = with_initial.product(factors)[labels] * np.where(other_nans, np.nan, ~other_zeros)
        share = where(no_divisor, share * others, share * result / rows)
    return share.moved(Groups(used, everything.shape[0]).add_up).reshape(data.shape)
