"""Products whose factors are stored in 8 or 4 bits, with scales."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import Sums, arithmetic, shortcut
from ulprit.numerics.ball import Ball, ball, distance, floating, stack
from ulprit.numerics.formats import FLOAT32, Array, format_of, widen
from ulprit.numerics.sums import BAND_WIDTH, matmul, total
from ulprit.rules.products.dense import scaled_sum
from ulprit.rules.rule import Outputs, Witness, rule
from ulprit.verdicts import Cause

# What Ada's and Hopper's tensor cores keep of a term, relative to the running sum (MMA-Sim, arXiv 2511.10909).
FLOAT8_ALIGNMENT = 2.0**-13
FLOAT8_BLOCK = 16  # products that Ada adds at once; Hopper's 32 err less (arXiv 2512.07004)
SCALE_BLOCK = 128  # of PyTorch's scaling recipes BlockWise1x128 and BlockWise128x128
WHOLE_TENSOR, EACH_ROW = 0, 1  # scaling recipes
SCALED_PRODUCT = Witness(factors=(0, 1), addends=(4,))


def _float8_sums(a: Ball, b: Ball) -> Ball:
    """A tensor core cuts each of n terms, and the running sum once a block, toward zero at 2⁻¹³ of that sum.

    With running sums of about √Σt² + |S|, the cuts come to that times 2⁻¹³·(4·√n + n/16 + n·|S|/Σ|t|). The last part
    is the surplus of terms of one sign, whose cuts do not cancel.
    """
    result, terms = matmul(a, b), a.shape[-1]
    if not shortcut("float8 tensor cores add with about 13 bits", Cause.ACCUMULATOR):
        return result
    sizes, running = a.magnitude @ b.magnitude, np.sqrt(a.magnitude**2 @ b.magnitude**2) + result.magnitude
    cuts = BAND_WIDTH * math.sqrt(terms) + terms / FLOAT8_BLOCK + terms * result.magnitude / sizes
    return result.widened(FLOAT8_ALIGNMENT * running * cuts)


def float8_product(a: Ball, b: Ball, a_scales: Array, b_scales: Array) -> Ball:
    """Scales belong to a whole factor, to its rows or columns, or to blocks of 128 terms in 1 or 128 of those."""
    if a_scales.dtype != np.float32 or b_scales.dtype != np.float32:
        raise NoJudgement("block scales in a vendor's own layout are not supported")
    (rows, terms), columns = a.shape, b.shape[1]
    a_scales = a_scales if a_scales.ndim == 2 else a_scales.reshape(-1, 1)
    b_scales = b_scales if b_scales.ndim == 2 else b_scales.reshape(1, -1)
    blocks = a_scales.shape[1]
    if b_scales.shape[0] != blocks or blocks not in (1, math.ceil(terms / SCALE_BLOCK)):
        raise NoJudgement("scales of this shape are not supported")
    if len(a_scales) not in (1, rows):
        a_scales = np.repeat(a_scales, SCALE_BLOCK, 0)[:rows]
    if b_scales.shape[1] not in (1, columns):
        b_scales = np.repeat(b_scales, SCALE_BLOCK, 1)[:, :columns]

    def scaled(block: int, span: slice) -> Ball:
        return _float8_sums(a[:, span], b[span]) * ball(a_scales[:, block, None]) * ball(b_scales[block])

    current = arithmetic()
    current.notes.longest_sum = max(current.notes.longest_sum, terms)
    # Scales are applied in float32, and the witness's terms are no longer integers once they are scaled.
    wide = replace(current, steps=FLOAT32)
    with wide.applied():
        if blocks == 1:
            return scaled(0, slice(None))
        parts = stack([scaled(at, slice(at * SCALE_BLOCK, (at + 1) * SCALE_BLOCK)) for at in range(blocks)])
    with replace(wide, sums=Sums.ONE_SIDED if wide.sums is Sums.WITNESS else wide.sums).applied():
        return total(parts, 0)


def refuse_result_scale(scale: Array | None) -> None:
    if scale is not None and np.any(scale != 1):
        raise NoJudgement("backends disagree on how scale_result is applied")


def _finished(product: Ball, bias: Ball | None, output: Array) -> Ball:
    """A float8 result beyond its range saturates on some devices, and is NaN on others."""
    own = format_of(output.dtype) or FLOAT32
    is_float8 = output.itemsize == 1
    if bias is not None:
        with replace(arithmetic(), steps=FLOAT32 if is_float8 else arithmetic().steps).applied():
            product = scaled_sum(bias.reshape((-1,)), product)
    return product.unbounded(is_float8 & (product.magnitude + product.radius > own.largest))


@rule("_scaled_mm", witness=SCALED_PRODUCT)
def scaled_product(a: Ball, b: Ball, a_scales: Array, b_scales: Array, *rest: Any, got: Outputs) -> Ball:
    bias, result_scale, *_ = rest
    refuse_result_scale(result_scale)
    return _finished(float8_product(a, b, a_scales, b_scales), None if bias is None else Ball(widen(bias)), got[0])


@rule("_scaled_mm_v2", witness=replace(SCALED_PRODUCT, addends=(8,)))
def scaled_product_by_recipe(a: Ball, b: Ball, *rest: Any, got: Outputs) -> Ball:
    a_scales, a_recipes, _, b_scales, b_recipes, _, bias, _, contracted, _ = rest
    if not {*a_recipes, *b_recipes} <= {WHOLE_TENSOR, EACH_ROW} or len(a_scales) > 1 or contracted:
        raise NoJudgement("only scales for whole tensors or for rows are supported")
    product = float8_product(a, b, a_scales[0].reshape(-1, 1), b_scales[0].reshape(1, -1))
    return _finished(product, None if bias is None else Ball(widen(bias)), got[0])


@rule("_weight_int8pack_mm", witness=Witness(factors=(0, 2)))
def int8_weights(x: Ball, weights: Ball, scales: Ball) -> Ball:
    """The scales may be applied to the weights or to the sums."""
    return matmul(x, (floating(weights) * scales[:, None]).swapaxes())


def _unpacked(packed: Array, block: int, halves_together: bool) -> Array:
    """The CPU's layouts: for each block of outputs, a row of bytes for each term.

    A byte holds two neighbouring outputs or, in the full blocks of vectorised kernels, one from each half.
    """
    parts = []
    for start in range(0, len(packed), block):
        chunk = packed[start : start + block]
        rows = chunk.reshape(-1, len(chunk) // 2)
        axis = 1 if halves_together and len(chunk) == block else 2
        parts.append(np.stack([rows & 15, rows >> 4], axis).reshape(-1, len(chunk)))
    return np.concatenate(parts, 1)


INT4_LAYOUTS: Sequence[tuple[int, bool]] = ((64, True), (32, True), (32, False), (16, False))


@rule("_weight_int4pack_mm_for_cpu", witness=Witness(factors=(0, 3)))
def int4_weights(x: Ball, packed: Array, group: int, scales_and_zeros: Ball, *, got: Outputs) -> Ball:
    """A weight is (q − 8)·scale + zero. The layout depends on the instruction set, so the one that fits is taken."""
    scales, zeros = (scales_and_zeros[..., at].moved(lambda array: np.repeat(array, group, 0)) for at in (0, 1))
    layouts = (_unpacked(packed, *layout) - 8.0 for layout in INT4_LAYOUTS)
    steps = min(layouts, key=lambda q: np.median(distance(x.value @ (q * scales.value + zeros.value), widen(got[0]))))
    return matmul(x, Ball(steps) * scales + zeros)


@rule("_weight_int4pack_mm", "_weight_int4pack_mm_with_scales_and_zeros", "_dyn_quant_matmul_4bit")
def opaque_weights(*_: object) -> Ball:
    raise NoJudgement("its weights are packed in a layout that only the kernel knows")
