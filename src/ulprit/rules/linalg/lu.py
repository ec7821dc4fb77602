"""LU factorisation, and what rests on it: general solves, inverses and determinants."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from scipy import linalg

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import COMPLEX_PRODUCT_STEPS, Ball, rounded
from ulprit.numerics.formats import Array
from ulprit.numerics.functions import log
from ulprit.numerics.sums import total
from ulprit.rules.linalg.audit import Audit, Test, holds, is_triangular, shaped
from ulprit.rules.linalg.bounds import may_break_down, scatter, spread
from ulprit.rules.linalg.matrices import (
    adjoint,
    diagonal,
    divisor,
    each_matrix,
    identity_like,
    is_finite,
    norm,
    peak,
    permutation,
    row_order,
    rows_of,
    transposed,
    triangle,
)
from ulprit.rules.linalg.residuals import factorises, residual_tests, solves
from ulprit.rules.linalg.substitution import excuse_breakdown
from ulprit.rules.rule import Expected, Outputs, Property, rule
from ulprit.verdicts import Kind


def unpacked(packed: Array) -> tuple[Array, Array]:
    rank = min(packed.shape[-2:])
    return triangle(packed[..., :rank], upper=False, unit=True), np.triu(packed[..., :rank, :])


def _checked_pivots(pivots: Array, rows: int) -> Array:
    if np.any((pivots < 1) | (pivots > rows)):
        raise NoJudgement("its pivots are out of range", Kind.INCONCLUSIVE)
    return pivots


@rule("lu_unpack")
def lu_unpack(packed: Array, pivots: Array, unpack_data: bool, unpack_pivots: bool) -> list[Expected]:
    rows = packed.shape[-2]
    p = permutation(_checked_pivots(pivots, rows), rows).astype(packed.dtype) if unpack_pivots else None
    return [p, *(unpacked(packed) if unpack_data else (None, None))]


def _elimination_size(a: Array) -> Array:
    """√Σ|l·u|² for each element, when the reference eliminates with partial pivoting."""
    return each_matrix(lambda matrix: spread(*linalg.lu(matrix, permute_l=True, check_finite=False)), a)


def _excuse_failed_elimination(audit: Audit, a: Array, failed: Array, pivot: bool) -> None:
    if not pivot:
        audit.excuse(failed, "without pivoting, an LU factorisation need not exist")
    elif np.any(failed & ~audit.excused):
        outgrows = ~(peak(_elimination_size(a))[..., 0, 0] < arithmetic().storage.largest / 2)
        audit.excuse(failed & (may_break_down(a) | outgrows))


def _small_multipliers(lower: Array) -> Test:
    """Complex pivots are chosen by |re| + |im|, which lets a multiplier reach √2."""
    limit = math.sqrt(2) if np.iscomplexobj(lower) else 1.0
    return holds("partial pivoting, |L| ≤ 1", np.abs(lower) <= limit * (1 + scatter(1, np.iscomplexobj(lower))))


def _audit_packed(audit: Audit, matrices: list[Array], got: Outputs, pivot: bool = True) -> tuple[Array, Array, int]:
    """Test packed factors, pivots and any `info` against one of `matrices`. Returns the first two, and which."""
    *batch, rows, columns = matrices[0].shape
    packed, pivots = shaped("LU", got[0], *batch, rows, columns), shaped("pivots", got[1], *batch, min(rows, columns))
    lower, upper = unpacked(packed)
    steps, is_zero = np.arange(1, pivots.shape[-1] + 1), diagonal(upper) == 0
    _excuse_failed_elimination(audit, matrices[0], ~is_finite(packed) | (is_zero.any(-1) & (not pivot)), pivot)
    audit.add(holds("valid pivots", (pivots >= steps) & (pivots <= (rows if pivot else steps)), axes=1))
    if pivot:
        audit.add(_small_multipliers(lower))
    if len(got) > 2:
        first_zero = np.where(is_zero.any(-1), np.sum(np.cumsum(is_zero, -1) == 0, -1) + 1, 0)
        audit.add(Test("info naming the first zero pivot", shaped("info", got[2], *batch), first_zero, axes=0))
    order = row_order(pivots, rows)
    which = audit.add_any([factorises("P·L·U = A", [lower, upper], rows_of(a, order))] for a in matrices)
    return packed, pivots, which


@rule("linalg_lu_factor_ex")
def lu_factor(a: Array, *, pivot: bool, check_errors: bool, got: Outputs) -> list[Property]:
    audit = Audit(a)
    _audit_packed(audit, audit.inputs, got, pivot)
    return audit.properties()


@rule("linalg_lu")
def lu(a: Array, *, pivot: bool, got: Outputs) -> list[Property]:
    audit = Audit(a)
    (a,), (*batch, rows, columns) = audit.inputs, a.shape
    rank = min(rows, columns)
    lower, upper = shaped("L", got[1], *batch, rows, rank), shaped("U", got[2], *batch, rank, columns)
    failed = ~(is_finite(lower) & is_finite(upper)) | ((diagonal(upper) == 0).any(-1) & (not pivot))
    _excuse_failed_elimination(audit, a, failed, pivot)
    if pivot:
        p = shaped("P", got[0], *batch, rows, rows)
        single = (np.sum(p, -1, keepdims=True) == 1) & (np.sum(p, -2, keepdims=True) == 1)
        audit.add(holds("P being a permutation", ((p == 0) | (p == 1)) & single), _small_multipliers(lower))
        a = transposed(p) @ a
    audit.add(is_triangular("L", lower, upper=False), is_triangular("U", upper, upper=True))
    audit.add(Test("ones on L's diagonal", diagonal(lower), 1.0, axes=1), factorises("P·L·U = A", [lower, upper], a))
    return audit.properties()


def _lu_solves(packed: Array, pivots: Array, x: Array, b: Array, flipped: bool, a: Array | None = None) -> list[Test]:
    """Tests of P·L·U·x = b, or with `flipped` of (P·L·U)ᴴ·x = b. `a` is the matrix that was factorised."""
    (lower, upper), order = unpacked(packed), row_order(pivots, packed.shape[-2])
    a = None if a is None else rows_of(a, order)
    if flipped:
        return solves([adjoint(upper), adjoint(lower)], rows_of(x, order), b, None if a is None else adjoint(a))
    return solves([lower, upper], x, rows_of(b, order), a)


@rule("linalg_lu_solve")
def lu_solve(packed: Array, pivots: Array, b: Array, *, left: bool, adjoint: bool, got: Outputs) -> list[Property]:
    audit = Audit(packed, b)
    packed, b = audit.inputs
    x = shaped("the solution", got[0], *audit.batch, *b.shape[-2:])
    excuse_breakdown(audit, unpacked(packed), x, b)
    if not left:
        x, b = transposed(x, conjugate=True), transposed(b, conjugate=True)
    audit.add(*_lu_solves(packed, _checked_pivots(pivots, packed.shape[-1]), x, b, flipped=adjoint == left))
    return audit.properties()


def is_vector_case(a: Array, b: Array) -> bool:
    return b.ndim == 1 or b.shape == a.shape[:-1]


def _and_transpose(a: Array) -> list[Array]:
    """To save a copy, some versions of PyTorch factorise the transpose of a real matrix."""
    return [a] if np.iscomplexobj(a) else [a, transposed(a)]


@rule("_linalg_solve_ex")
def solve(a: Array, b: Array, *, left: bool, check_errors: bool, got: Outputs) -> list[Property]:
    x, b = (got[0][..., None], b[..., None]) if is_vector_case(a, b) else (got[0], b)
    audit = Audit(a, b)
    a, b = audit.inputs
    x, matrices = shaped("the solution", x, *audit.batch, *b.shape[-2:]), _and_transpose(a)
    packed, pivots, which = _audit_packed(audit, matrices, got[1:])
    excuse_breakdown(audit, unpacked(packed), x, b)
    if not left:
        x, b = adjoint(x), adjoint(b)
    audit.add(*_lu_solves(packed, pivots, x, b, bool(which) == left, matrices[which]))
    return audit.properties()


def _inverse_conventions(a: Array, x: Array) -> Iterator[list[Test]]:
    """A sound inverse has a small right or left residual, but not both (Du Croz and Higham).

    The device's pivots are unknown, so the reference's |L|·|U| is replaced by its envelope.
    """
    for matrix, inverse in ((a, x), (transposed(a), transposed(x))):
        size, unit = _elimination_size(matrix), identity_like(a)
        columns = peak(size, -2)
        right = norm(transposed(columns) * inverse) + unit
        yield residual_tests(matrix, inverse, matrix @ inverse, unit, right)
        left = transposed(columns) * norm(peak(size / divisor(columns), -1) * transposed(inverse)) + unit
        yield residual_tests(transposed(matrix), transposed(inverse), transposed(inverse @ matrix), unit, left)


@rule("linalg_inv_ex")
def inverse(a: Array, *, check_errors: bool, got: Outputs) -> list[Property]:
    audit = Audit(a)
    (a,), x, info = audit.inputs, shaped("the inverse", got[0], *a.shape), shaped("info", got[1], *audit.batch)
    audit.add(Test("info being zero for an invertible matrix", info, np.asarray(0), axes=0))
    if not audit.is_empty:
        _excuse_failed_elimination(audit, a, (info != 0) | ~is_finite(x), pivot=True)
        audit.add_any(_inverse_conventions(a, x))
    return audit.properties()


def _pivot_values(audit: Audit, got: Outputs) -> tuple[Array, Array]:
    """U's diagonal and P's determinant. Once the factors pass, they give the determinant of a nearby matrix."""
    packed, pivots, _ = _audit_packed(audit, _and_transpose(audit.inputs[0]), got)
    swaps = np.sum(pivots != np.arange(1, pivots.shape[-1] + 1), -1)
    return diagonal(packed), np.asarray(1.0 - 2 * (swaps % 2))


def _product(factors: Array) -> Ball:
    """The product along the last axis, with one rounding for each factor. Exponents are carried apart."""
    value, exponent = np.ones(factors.shape[:-1], factors.dtype), np.zeros(factors.shape[:-1], np.int32)
    for factor in np.moveaxis(factors, -1, 0):
        value = value * factor
        shift = np.frexp(np.abs(value))[1]
        value, exponent = _times_power_of_two(value, -shift), exponent + shift
    current, sizes = arithmetic(), np.abs(factors)
    steps = factors.shape[-1] * (COMPLEX_PRODUCT_STEPS if np.iscomplexobj(factors) else 1)
    leaves_range = np.prod(np.maximum(sizes, 1), -1) > current.storage.largest
    leaves_range |= np.prod(np.minimum(sizes, 1), -1) < current.storage.smallest_normal
    product = rounded(_times_power_of_two(value, exponent), 0.0, [], steps * current.step)
    return product.widened(steps * current.underflow).unbounded(leaves_range & current.overflows)


def _times_power_of_two(value: Array, exponent: Array) -> Array:
    real = np.ldexp(value.real, exponent)
    return np.asarray(real + 1j * np.ldexp(value.imag, exponent) if np.iscomplexobj(value) else real)


@rule("_linalg_det")
def determinant(a: Array, *, got: Outputs) -> list[Expected]:
    audit = Audit(a)
    values, sign = _pivot_values(audit, got[1:])
    product = _product(values)
    return [audit.output(Ball(np.asarray(sign * product.value), product.radius), axes=0), *audit.properties()]


@rule("_linalg_slogdet")
def log_determinant(a: Array, *, got: Outputs) -> list[Expected]:
    audit = Audit(a)
    values, sign = _pivot_values(audit, got[2:])
    phase = np.asarray(sign * np.prod(np.where(values == 0, 0, values / np.abs(values)), -1))
    error = values.shape[-1] * scatter(COMPLEX_PRODUCT_STEPS, True) if np.iscomplexobj(values) else 0.0
    logarithm = total(log(abs(Ball(values))), -1)
    return [audit.output(Ball(phase, error), axes=0), audit.output(logarithm, axes=0), *audit.properties()]
