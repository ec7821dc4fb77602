"""Products whose factors are stored in 8-bit floating-point formats, with scales."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import Sums, arithmetic, shortcut
from ulprit.numerics.ball import Ball, ball, stack
from ulprit.numerics.formats import FLOAT32, Array, format_of, widen
from ulprit.numerics.sums import FLOAT8_ALIGNMENT, float8_cuts, matmul, total
from ulprit.rules.products.dense import scaled_sum
from ulprit.rules.products.scales import BLOCK, MICRO_BLOCK, Recipe, by_recipe, by_shape, recipe_of
from ulprit.rules.rule import Outputs, Witness, rule
from ulprit.verdicts import Cause

STRETCHES = 4  # chosen: few, since the surplus of each counts as if all had one sign
SHORT_SUM = 256  # chosen: terms, up to which the bound stays within a few percent of the running sum
STALLING = 0.5  # chosen: of the running sum. Cuts that may come to this much can leave fewer than two bits
SCALED_PRODUCT = Witness(factors=(0, 1), addends=(4,))


def _cuts(a: Array, b: Array) -> tuple[Array, Array]:
    """How far n terms move if each, and the running sum once a block, is cut toward zero at that sum's size.

    It is R times (4·√n + n/16 + m) steps. R = √Σt² + the largest partial sum stands for the running sum, and m is the
    surplus of terms of one sign, whose cuts do not cancel: by count, |Σ sign t|, or if larger by size, n·|Σt|/Σ|t|.
    Partial sums and m are taken over a few stretches of terms. This is a band like that of any sum: it holds for a
    kernel that takes the terms roughly in order, and not for runs of one sign that cancel within a stretch.
    """
    terms, shape = a.shape[-1], (len(a), b.shape[1])
    partial, peak, surplus = np.zeros((3, *shape))
    for left, right in zip(np.array_split(a, STRETCHES, 1), np.array_split(b, STRETCHES), strict=True):
        own, sizes = left @ right, np.abs(left) @ np.abs(right)
        partial += own
        peak = np.maximum(peak, np.abs(partial))
        by_size = len(right) * np.abs(own) / np.where(sizes > 0, sizes, 1)
        surplus += np.maximum(np.abs(np.sign(left) @ np.sign(right)), by_size)
    running = np.sqrt(np.square(a) @ np.square(b)) + peak
    return running, float8_cuts(terms, surplus)


def _float8_sums(a: Ball, b: Ball) -> Ball:
    """Ada and Hopper cut at 2⁻¹³ of the running sum, and other units at no more than one ULP of float32.

    The latter replaces the usual bound on roundings that all go one way, which in a long sum has room for 13 bits too.
    A narrow accumulator has to err evenly and to leave some digits. This one does not in a short sum, where most
    results are exact, nor where a long run of one sign stalls. So those two have a shortcut without that demand.
    """
    current = arithmetic()
    is_even = shortcut("float8 tensor cores add with about 13 bits", Cause.ACCUMULATOR)
    is_uneven = shortcut("float8 tensor cores cut each term to about 13 bits of the running sum", Cause.LONG_SUM)
    if not (current.sums is Sums.ONE_SIDED or is_even or is_uneven):
        return matmul(a, b)
    with replace(current, sums=Sums.TYPICAL if current.sums is Sums.ONE_SIDED else current.sums).applied():
        result = matmul(a, b)
    running, cuts = _cuts(a.value, b.value)
    may_stall = bool(np.any(FLOAT8_ALIGNMENT * cuts > STALLING))
    is_coarse = (is_even and not may_stall) or (is_uneven and (may_stall or len(b.value) <= SHORT_SUM))
    return result.widened((FLOAT8_ALIGNMENT if is_coarse else 2 * current.accumulator.u) * running * cuts)


def float8_product(a: Ball, b: Ball, a_scales: Array, b_scales: Array) -> Ball:
    """The scales are in the layout of `scales.py`, and are applied in float32.

    A block of 128 terms is added up alone and then scaled. Blocks of 32 have powers of two, which scale each term
    exactly, and the units that take those keep float32's digits.
    """
    current, terms, blocks = arithmetic(), a.shape[1], a_scales.shape[1]
    if b_scales.shape[1] != blocks:
        raise NoJudgement("its two factors are scaled in blocks of different lengths")
    current.notes.longest_sum = max(current.notes.longest_sum, terms)

    def scaled(block: int, span: slice) -> Ball:
        return _float8_sums(a[:, span], b[span]) * ball(a_scales[:, block, None]) * ball(b_scales[:, block])

    wide = replace(current, steps=FLOAT32)
    # The witness's terms are no longer integers once they are scaled.
    after_scaling = replace(wide, sums=Sums.ONE_SIDED if wide.sums is Sums.WITNESS else wide.sums)
    if recipe_of(a_scales, terms) is Recipe.MICRO_BLOCKS:
        left, right = (np.repeat(widen(each), MICRO_BLOCK, 1)[:, :terms] for each in (a_scales, b_scales))
        with after_scaling.applied():
            return matmul(Ball(a.value * left, a.radius * left), Ball(b.value * right.T, b.radius * right.T))
    with wide.applied():
        if blocks == 1:
            return scaled(0, slice(None))
        parts = stack([scaled(at, slice(at * BLOCK, (at + 1) * BLOCK)) for at in range(blocks)])
    with after_scaling.applied():
        return total(parts, 0)


def refuse_result_scale(scale: Array | None) -> None:
    if scale is not None and np.any(scale != 1):
        raise NoJudgement("backends disagree on how scale_result is applied")


def refuse_other_axes(contracted: Sequence[int]) -> None:
    if list(contracted) not in ([], [1, 0], [-1, -2]):
        raise NoJudgement("only a product of rows by columns is supported")


def _finished(product: Ball, bias: Array | None, output: Array) -> Ball:
    """A float8 result beyond its range saturates on some devices, and is NaN on others."""
    own = format_of(output.dtype) or FLOAT32
    is_float8 = output.itemsize == 1
    if bias is not None:
        with replace(arithmetic(), steps=FLOAT32 if is_float8 else arithmetic().steps).applied():
            product = scaled_sum(Ball(widen(bias).reshape(-1)), product)
    return product.unbounded(is_float8 & (product.magnitude + product.radius > own.largest))


def plain_scales(a: Ball | Array, b: Ball | Array, a_scales: Array, b_scales: Array) -> tuple[Array, Array]:
    return by_shape(a_scales, *a.shape), by_shape(b_scales.T, *b.shape[::-1])


@rule("_scaled_mm", witness=SCALED_PRODUCT)
def scaled_product(a: Ball, b: Ball, a_scales: Array, b_scales: Array, *rest: Any, got: Outputs) -> Ball:
    bias, result_scale, *_ = rest
    refuse_result_scale(result_scale)
    return _finished(float8_product(a, b, *plain_scales(a, b, a_scales, b_scales)), bias, got[0])


def plain_scales_by_recipe(a: Ball | Array, b: Ball | Array, *rest: Any) -> tuple[Array, Array]:
    (rows, terms), columns = a.shape, b.shape[1]
    return by_recipe(rest[0], rest[1], rest[2], rows, terms), by_recipe(rest[3], rest[4], rest[5], columns, terms)


@rule("_scaled_mm_v2", witness=replace(SCALED_PRODUCT, addends=(8,)))
def scaled_product_by_recipe(a: Ball, b: Ball, *rest: Any, got: Outputs) -> Ball:
    bias, _, contracted, _ = rest[6:]
    refuse_other_axes(contracted)
    return _finished(float8_product(a, b, *plain_scales_by_recipe(a, b, *rest)), bias, got[0])
