"""Products of ordinary matrices and vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from string import ascii_letters
from typing import Any

import numpy as np

from ulprit.numerics.arithmetic import Sums, arithmetic
from ulprit.numerics.ball import Ball, ball, stack
from ulprit.numerics.formats import Array
from ulprit.numerics.sums import BAND_WIDTH, FEW_TERMS, accumulation_error, contract, finite_sizes, matmul, total
from ulprit.rules.rule import Outputs, Witness, rule

PRODUCT = Witness(factors=(0, 1), matrix_unit=True)
PRODUCT_WITH_ADDEND = Witness(factors=(1, 2), addends=(0,), matrix_unit=True)
ONE = Ball(np.asarray(1))


@rule("mm", "bmm", "mv", "dot", "matmul", "_int_mm", witness=PRODUCT)
def product(a: Ball, b: Ball, out_dtype: object = None) -> Ball:
    return matmul(a, b)


@rule("vdot", witness=PRODUCT)
def conjugate_product(a: Ball, b: Ball) -> Ball:
    return matmul(a.conj(), b)


def scaled_sum(addend: Ball, term: Ball, beta: Ball = ONE, alpha: Ball = ONE, terms: int = 0) -> Ball:
    """beta·addend + alpha·term, where the term is a sum of `terms` products.

    As in BLAS, beta = 0 means that the addend is not read, NaN included, and alpha = 0 that the factors need
    not be. The accumulator may start from the addend, which then takes part in every rounding of the sum.
    """
    if term.is_integer and addend.is_integer:
        alpha, beta = (Ball(factor.value.real.astype(np.int64)) for factor in (alpha, beta))
    if alpha.value == 0:
        term = Ball(np.zeros_like(term.value)).unbounded(~np.isfinite(term.value))
    elif alpha.value != 1:
        term = alpha * term
    if beta.value == 0:
        return term
    start = addend if beta.value == 1 else beta * addend
    if terms > 1 and not start.is_integer and not arithmetic().is_reference:
        return term + start.widened(accumulation_error(terms, 0 * start.value, lambda power: start.magnitude**power))
    return term + start


@rule("addmm", "baddbmm", "addmv", witness=PRODUCT_WITH_ADDEND)
def product_with_addend(addend: Ball, a: Ball, b: Ball, out_dtype: object = None, *, beta: Ball, alpha: Ball) -> Ball:
    """BLAS may scale a factor by alpha first, and start from the addend. Either may overflow."""
    result = scaled_sum(addend, matmul(a, b), beta, alpha, a.shape[-1])
    if result.is_integer or not arithmetic().overflows:
        return result
    scale, left, right = max(1.0, float(alpha.magnitude)), finite_sizes(a.value), finite_sizes(b.value)
    factors = np.matmul(left, np.ones(right.shape)) + np.matmul(np.ones(left.shape), right) if scale > 1 else 0.0
    sizes = scale * np.maximum(np.matmul(left, right), factors) + beta.magnitude * finite_sizes(addend.value)
    return result.unbounded((sizes > arithmetic().accumulator.largest) & ~np.isnan(result.value))


@rule("addbmm", witness=PRODUCT_WITH_ADDEND)
def summed_products(addend: Ball, a: Ball, b: Ball, *, beta: Ball, alpha: Ball) -> Ball:
    """Kernels add one batch at a time into the output, so in 16 bits each of the r running sums is rounded.

    That adds 2·√r·u·(√Σp² + |addend| + |result|) for the batches' products p, taking the roundings as independent.
    """
    batches, terms, current = a.shape[0], a.shape[0] * a.shape[2], arithmetic()
    term = contract(lambda left, right: np.tensordot(left, right, ((0, 2), (0, 1))), a, b, terms)
    result = scaled_sum(addend, term, beta, alpha, terms)
    if result.is_integer or not current.is_narrow:
        return result
    parts = np.sqrt(sum(np.abs(left @ right) ** 2 for left, right in zip(a.value, b.value, strict=True)))
    start = beta.magnitude * addend.magnitude if beta.value != 0 else 0.0
    roundings = batches if current.sums is Sums.WITNESS else min(batches, FEW_TERMS)
    return result.widened(
        2 * math.sqrt(roundings) * current.step * (alpha.magnitude * parts + start + result.magnitude)
    )


@rule("addr")
def outer_product_with_addend(addend: Ball, column: Ball, row: Ball, *, beta: Ball, alpha: Ball, got: Outputs) -> Ball:
    if got[0].dtype == bool:
        beta, alpha = ball(beta.value != 0), ball(alpha.value != 0)
    return scaled_sum(addend, column[:, None] * row, beta, alpha)


@rule("linear", witness=Witness(factors=(0, 1), addends=(2,), matrix_unit=True))
def linear(x: Ball, weight: Ball, bias: Ball | None = None) -> Ball:
    result = matmul(x, weight.moved(np.transpose))
    return result if bias is None else scaled_sum(bias, result, terms=x.shape[-1])


@rule("linear_backward", witness=Witness(factors=(1, 0, 2), matrix_unit=True))
def linear_backward(x: Ball, g: Ball, weight: Ball, wanted: list[bool]) -> list[Ball | None]:
    rows = math.prod(x.shape[:-1])
    g_rows, x_rows = g.reshape((rows, g.shape[-1])), x.reshape((rows, x.shape[-1]))
    return [
        matmul(g, weight) if wanted[0] else None,
        matmul(g_rows.swapaxes(), x_rows) if wanted[1] else None,
        total(g_rows, 0) if wanted[2] else None,
    ]


@rule("linalg_cross")
def cross(a: Ball, b: Ball, *, dim: int) -> Ball:
    a, b = (factor.moved(lambda array: np.moveaxis(array, dim, 0)) for factor in (a, b))
    return stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], dim)


@rule("_trilinear", witness=Witness(factors=(0, 1, 2), matrix_unit=True))
def trilinear(
    a: Ball, b: Ball, c: Ball, new_a: list[int], new_b: list[int], new_c: list[int], summed: list[int], unrolled: int
) -> Ball:
    """Σ a·b·c over the axes `summed`, after each factor has been given its new axes of size one.

    Kernels contract two factors first and store that product. Those roundings are taken as independent, which
    adds 4·step·(√Σt² + |S|) to the error of the sum, where step also covers factors cut by a matrix unit.
    """
    ndim, current = a.ndim + len(new_a), arithmetic()
    factors = [np.expand_dims(each.value, tuple(new)) for each, new in ((a, new_a), (b, new_b), (c, new_c))]
    axes, shape = {axis % ndim for axis in summed}, np.broadcast_shapes(*(each.shape for each in factors))
    kept = "".join(ascii_letters[axis] for axis in range(ndim) if axis not in axes)

    def add_up(arrays: Sequence[Array]) -> Array:
        operands: list[Any] = [np.squeeze(array) for array in arrays]
        names = ["".join(ascii_letters[axis] for axis in range(ndim) if array.shape[axis] != 1) for array in arrays]
        present = "".join(name for name in kept if name in "".join(names))
        result = np.einsum(f"{','.join(names)}->{present}", *operands, optimize=True)
        return np.reshape(result, [shape[axis] for axis in range(ndim) if axis not in axes])

    def power_sum(power: int) -> Array:
        return add_up([np.abs(each) ** power for each in factors])

    value = Ball(add_up(factors))
    if value.is_integer:
        return value
    terms = math.prod(shape[axis] for axis in axes)
    # Two truncated factors, 2u each.
    step = current.step + (0.0 if current.operands is None else 4 * current.operands.u)
    stored = BAND_WIDTH * step * (np.sqrt(power_sum(2)) + value.magnitude)
    underflow = current.underflow * terms * (1 + np.max(c.magnitude, initial=0.0, where=np.isfinite(c.value)))
    own = accumulation_error(terms, value.value, power_sum, in_place=unrolled % ndim in axes)
    # Whether an infinite factor gives infinity or NaN depends on which two are contracted first.
    undecided = add_up([np.where(np.isnan(each), np.nan, 1.0) for each in factors])
    return value.widened(own + stored + underflow).unbounded(~np.isfinite(value.value) & ~np.isnan(undecided))
