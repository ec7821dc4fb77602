"""Products of several pairs of matrices in one call, as in a mixture of experts."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.ball import Ball, concatenate, stack
from ulprit.numerics.formats import Array
from ulprit.numerics.sums import matmul
from ulprit.rules.products.dense import PRODUCT
from ulprit.rules.products.quantised import float8_product, refuse_result_scale
from ulprit.rules.rule import rule

ALL = slice(None)


def _by_group(multiply: Callable[[int, Any, Any], Ball], a: Ball, b: Ball, ends: Array | None) -> Ball:
    """`multiply` takes a group's number and its indices into both factors.

    `ends` divide the rows of a flat first factor, the columns of a flat second one, or the terms if both are flat.
    Rows or columns beyond the last group are never written.
    """
    if ends is None:
        return stack([multiply(group, (group, ALL), (group, ALL, ALL)) for group in range(a.shape[0])])
    spans = list(enumerate(slice(*pair) for pair in pairwise([0, *ends.tolist()])))
    if not spans:
        raise NoJudgement("it has no groups")
    if a.ndim == b.ndim:
        return stack([multiply(group, (ALL, span), (span, ALL)) for group, span in spans])
    axis, shape = int(b.ndim == 2), [a.shape[-2], b.shape[-1]]
    parts = [
        multiply(group, *(((group, ALL), (ALL, span)) if axis else (span, (group, ALL, ALL)))) for group, span in spans
    ]
    shape[axis] -= sum(part.shape[axis] for part in parts)
    return concatenate([*parts, Ball(np.zeros(shape), np.inf)], axis)


def _refuse_bias(bias: object) -> None:
    if bias is not None:
        raise NoJudgement("a bias on grouped products is not supported")


@rule("_grouped_mm", witness=PRODUCT)
def grouped_product(a: Ball, b: Ball, ends: Array | None, bias: object, out_dtype: object) -> Ball:
    _refuse_bias(bias)
    return _by_group(lambda _, in_a, in_b: matmul(a[in_a], b[in_b]), a, b, ends)


@rule("_scaled_grouped_mm", witness=PRODUCT)
def scaled_grouped_product(
    a: Ball, b: Ball, row_scales: Array, column_scales: Array, ends: Array | None, *rest: Any
) -> Ball:
    bias, result_scale, *_ = rest
    _refuse_bias(bias)
    refuse_result_scale(result_scale)
    if row_scales.dtype != np.float32:
        raise NoJudgement("block scales in a vendor's own layout are not supported")

    def multiply(group: int, in_a: Any, in_b: Any) -> Ball:
        rows = row_scales[in_a] if a.ndim < b.ndim else row_scales.reshape(-1, a.shape[-2])[group]
        columns = column_scales[in_b[-1]] if b.ndim < a.ndim else column_scales.reshape(-1, b.shape[-1])[group]
        return float8_product(a[in_a], b[in_b], rows[:, None], columns[None])

    return _by_group(multiply, a, b, ends)
