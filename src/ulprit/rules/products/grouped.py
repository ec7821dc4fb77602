"""Products of several pairs of matrices in one call, as in a mixture of experts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.ball import Ball, ball, concatenate, stack
from ulprit.numerics.formats import Array
from ulprit.numerics.sums import matmul
from ulprit.rules.products.dense import PRODUCT
from ulprit.rules.products.float8 import float8_product, refuse_other_axes, refuse_result_scale
from ulprit.rules.products.scales import Recipe
from ulprit.rules.rule import rule

ALL = slice(None)
LINES_AT_ONCE = 512  # chosen: of one group, so that little of a flat factor is widened at a time


def groups_of_lines(ends: Array, lines: int) -> Array:
    """A column with each line's group, which unlike `ends` can be cut. Beyond the last group it has their count."""
    return np.searchsorted(ends, np.arange(lines), "right")[:, None]


def _runs(groups: Array) -> Iterator[tuple[int, slice]]:
    starts = np.union1d(np.flatnonzero(np.diff(groups)) + 1, np.arange(0, len(groups), LINES_AT_ONCE))
    return ((int(groups[start]), slice(start, stop)) for start, stop in pairwise([*starts.tolist(), len(groups)]))


def _by_group(multiply: Callable[[int, Any, Any], Ball], a: Array, b: Array, ends: Array | None) -> Ball:
    """`multiply` takes a group's number and its indices into both factors.

    `ends` divide the rows of a flat first factor, the columns of a flat second one, or the terms if both are flat.
    Rows or columns beyond the last group are never written. A part of a large call gets `groups_of_lines` instead.
    """
    if ends is None:
        return stack([multiply(group, (group, ALL), (group, ALL, ALL)) for group in range(a.shape[0])])
    if not ends.size:
        raise NoJudgement("it has no groups")
    if a.ndim == b.ndim:
        spans = enumerate(slice(*pair) for pair in pairwise([0, *ends.tolist()]))
        return stack([multiply(group, (ALL, span), (span, ALL)) for group, span in spans])
    axis, shape = int(b.ndim == 2), (a.shape[-2], b.shape[-1])

    def product(group: int, span: slice) -> Ball:
        if group == len(a if axis else b):
            return Ball(np.zeros(shape), np.inf)[(ALL, span) if axis else span]
        return multiply(group, *(((group, ALL), (ALL, span)) if axis else (span, (group, ALL, ALL))))

    groups = ends if ends.ndim == 2 else groups_of_lines(ends, shape[axis])
    return concatenate([product(*run) for run in _runs(groups[:, 0])], axis) if groups.size else Ball(np.zeros(shape))


def _refuse_bias(bias: object) -> None:
    if bias is not None:
        raise NoJudgement("a bias on grouped products is not supported")


@rule("_grouped_mm", witness=PRODUCT)
def grouped_product(a: Array, b: Array, ends: Array | None, bias: object, out_dtype: object) -> Ball:
    _refuse_bias(bias)
    return _by_group(lambda _, in_a, in_b: matmul(a[in_a], b[in_b]), a, b, ends)


def refuse_block_scales(*scales: Array) -> None:
    if any(each.dtype != np.float32 for each in scales):
        raise NoJudgement("block scales of grouped products are padded in a layout of the vendor's")


@rule("_scaled_grouped_mm", witness=PRODUCT)
def scaled_grouped_product(
    a: Array, b: Array, row_scales: Array, column_scales: Array, ends: Array | None, *rest: Any
) -> Ball:
    bias, result_scale, *_ = rest
    _refuse_bias(bias)
    refuse_result_scale(result_scale)
    refuse_block_scales(row_scales, column_scales)

    def multiply(group: int, in_a: Any, in_b: Any) -> Ball:
        rows = row_scales[in_a] if a.ndim < b.ndim else row_scales.reshape(-1, a.shape[-2])[group]
        columns = column_scales[in_b[-1]] if b.ndim < a.ndim else column_scales.reshape(-1, b.shape[-1])[group]
        return float8_product(ball(a[in_a]), ball(b[in_b]), rows.reshape(-1, 1), columns.reshape(-1, 1))

    return _by_group(multiply, a, b, ends)


@rule("_scaled_grouped_mm_v2", witness=PRODUCT)
def scaled_grouped_product_by_recipe(a: Array, b: Array, *rest: Any) -> Ball:
    a_scales, a_recipes, _, b_scales, b_recipes, _, ends, bias, _, contracted, _ = rest
    refuse_other_axes(contracted)
    refuse_block_scales(*a_scales, *b_scales)
    if [*a_recipes, *b_recipes] != [Recipe.EACH_LINE] * 2:
        raise NoJudgement("only scales for rows and columns are supported in grouped products")
    return scaled_grouped_product(a, b, a_scales[0], b_scales[0], ends, bias, None)
