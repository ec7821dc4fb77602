"""Solves with a triangular matrix, or with a Cholesky factor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from ulprit.numerics.formats import Array
from ulprit.rules.linalg.audit import Audit, shaped
from ulprit.rules.linalg.bounds import may_break_down
from ulprit.rules.linalg.matrices import adjoint, diagonal, identity_like, is_finite, peak, transposed, triangle
from ulprit.rules.linalg.residuals import solves
from ulprit.rules.rule import Expected, Outputs, Property, rule


def excuse_breakdown(audit: Audit, factors: Sequence[Array], x: Array, b: Array) -> None:
    """A solution may be non-finite only where a factor is singular, or a substitution can overflow."""
    if audit.is_empty:
        return
    for factor in factors:  # BLAS skips zeros in b, so a singular factor may also leave finite values
        audit.excuse((peak(factor, -1) == 0).any((-2, -1)) | _is_singular_triangle(factor))
    failed = ~is_finite(x) & ~audit.excused
    if failed.any():
        factors = [np.where(is_finite(each)[..., None, None], each, identity_like(each)) for each in factors]
        for matrix in (*factors, _product_if_finite(factors)):
            audit.excuse(failed & may_break_down(matrix, peak(b)[..., 0, 0]))


def _is_singular_triangle(a: Array) -> Array:
    is_triangle = ~np.tril(a, -1).any((-2, -1)) | ~np.triu(a, 1).any((-2, -1))
    return np.asarray(is_triangle & (diagonal(a) == 0).any(-1))


def _product_if_finite(factors: Sequence[Array]) -> Array:
    product = reduce(np.matmul, factors)
    return np.where(is_finite(product)[..., None, None], product, 0.0)


def audit_solve(audit: Audit, factors: Sequence[Array], output: Array, left: bool = True) -> list[Property]:
    """The properties of F₁·…·Fₖ·x = b or x·F₁·…·Fₖ = b, where b is the audit's last input."""
    b = audit.inputs[-1]
    x = shaped("the solution", output, *audit.batch, *b.shape[-2:])
    if not left:
        factors, x, b = [transposed(each) for each in reversed(factors)], transposed(x), transposed(b)
    excuse_breakdown(audit, factors, x, b)
    audit.add(*solves(factors, x, b))
    return audit.properties()


@rule("linalg_solve_triangular")
def solve_triangular(
    a: Array, b: Array, *, upper: bool, left: bool, unitriangular: bool, got: Outputs
) -> list[Property]:
    audit = Audit(triangle(a, upper, unitriangular), b)
    return audit_solve(audit, audit.inputs[:1], got[0], left)


@rule("triangular_solve")
def triangular_solve(
    b: Array, a: Array, upper: bool, transpose: bool, unitriangular: bool, *, got: Outputs
) -> list[Expected]:
    read = triangle(a, upper, unitriangular)
    audit = Audit(transposed(read) if transpose else read, b)
    return [None, np.broadcast_to(a, audit.batch + a.shape[-2:]), *audit_solve(audit, audit.inputs[:1], got[0])]


def cholesky_audit(factor: Array, upper: bool, *others: Array) -> Audit:
    """An audit whose first input is the lower factor."""
    audit = Audit(np.tril(adjoint(factor) if upper else factor), *others)
    is_complex = np.asarray(diagonal(audit.inputs[0]).imag.any(-1))
    audit.excuse(is_complex, "a Cholesky factor has a real diagonal, and this one does not")
    return audit


@rule("cholesky_solve", "_cholesky_solve_helper")
def cholesky_solve(b: Array, factor: Array, upper: bool, *, got: Outputs) -> list[Property]:
    audit = cholesky_audit(factor, upper, b)
    return audit_solve(audit, [audit.inputs[0], adjoint(audit.inputs[0])], got[0])
