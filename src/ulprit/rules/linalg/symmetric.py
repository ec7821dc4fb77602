"""Cholesky and LDL factorisations."""

from __future__ import annotations

import numpy as np

from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import Array
from ulprit.rules.linalg.audit import Audit, Test, holds, is_triangular, shaped
from ulprit.rules.linalg.bounds import chain_error, may_break_down, spread, underflow_level
from ulprit.rules.linalg.matrices import adjoint, diagonal, is_finite, mirrored, peak, transposed
from ulprit.rules.linalg.residuals import factorises, triangular_inverse
from ulprit.rules.linalg.substitution import audit_solve, cholesky_audit
from ulprit.rules.rule import Expected, Outputs, Property, rule


def _definiteness(a: Array, order: int) -> float:
    """The smallest eigenvalue of a leading minor with its diagonal scaled to one, in units of its uncertainty."""
    if order == 0:
        return np.inf
    minor = a[:order, :order]
    scale = np.sqrt(diagonal(minor).real)
    minor = minor / scale / scale[:, None]
    if not np.isfinite(minor).all():
        return -np.inf
    values = np.linalg.eigvalsh(minor)
    error = chain_error(order, np.iscomplexobj(a)) * (values[-1] + underflow_level() / scale.min() ** 2)
    return float(values[0] / (2 * error))  # chosen: twice the error, as a margin


def _fails_where_it_may(a: Array, info: Array) -> Test:
    """A non-zero `info` is the order of the first leading minor that is not positive definite, within rounding."""
    plausible = np.asarray((info >= 0) & (info <= a.shape[-1]))
    for index in map(tuple, np.argwhere(plausible & (info > 0))):
        order = int(info[index])
        plausible[index] = _definiteness(a[index], order) <= 1 and _definiteness(a[index], order - 1) >= -1
    return holds("info naming the first minor that is not positive definite", plausible, axes=0)


@rule("linalg_cholesky_ex", "cholesky")
def cholesky(a: Array, upper: bool, *, check_errors: bool = False, got: Outputs) -> list[Property]:
    """The input is promised to be Hermitian, so either of its triangles may be read."""
    audit = Audit(a)
    (a,), factor = audit.inputs, shaped("the factor", got[0], *a.shape)
    info = shaped("info", got[1], *audit.batch) if len(got) > 1 else np.zeros(audit.batch, np.int64)
    done = (info == 0)[..., None, None]
    factor = np.where(done, factor, np.eye(a.shape[-1]))  # after a failure it is scratch
    lower = adjoint(factor) if upper else factor
    audit.add(is_triangular("the factor", factor, upper))
    audit.add(holds("a positive diagonal", (diagonal(factor).real > 0) & (diagonal(factor).imag == 0), axes=1))
    audit.add_any(
        [factorises("L·Lᴴ = A", [lower, adjoint(lower)], np.where(done, read, factor)), _fails_where_it_may(read, info)]
        for read in (mirrored(a, side) for side in (upper, not upper))
    )
    return audit.properties()


@rule("cholesky_inverse")
def cholesky_inverse(factor: Array, upper: bool) -> list[Expected]:
    """With W = L⁻¹, a change E in L moves WᴴW by WᴴW·E·W and its adjoint.

    That covers both inverting L and solving with it. It is first order, so it needs ε·|L|·|W| ≪ 1.
    """
    audit = cholesky_audit(factor, upper)
    (lower,), error = audit.inputs, chain_error(factor.shape[-1], np.iscomplexobj(factor))
    if audit.is_empty:
        return [factor]
    inverse = triangular_inverse(lower, upper=False)
    value, condition = adjoint(inverse) @ inverse, spread(lower, inverse)
    size = spread(spread(adjoint(inverse), inverse) + np.abs(value), condition)
    rows = peak(lower, -1)
    # chosen: below 1/2, higher orders at most double the first.
    is_sound = peak(condition / rows * transposed(rows)) * error < 0.5
    audit.excuse(~(is_sound & (peak(size) < arithmetic().storage.largest))[..., 0, 0])
    return [audit.output(Ball(value, error * (size + transposed(size)))), *audit.properties()]


def _ldl_factors(packed: Array, pivots: Array, hermitian: bool) -> tuple[Array, Array] | None:
    """L with its rows permuted, and D, from the format of LAPACK's sytrf. None if the pivots are invalid."""
    n = len(pivots)
    lower, blocks, order = np.tril(packed, -1), np.diag(diagonal(packed.real if hermitian else packed)), np.arange(n)
    blocks, start = blocks.astype(packed.dtype), 0
    while start < n:
        last, other = start + int(pivots[start] < 0), abs(int(pivots[start])) - 1
        if not (last < n and 0 <= other < n and pivots[last] == pivots[start]):
            return None
        if last > start:
            blocks[last, start], lower[last, start] = packed[last, start], 0
        lower[[last, other], :start] = lower[[other, last], :start]
        order[[last, other]] = order[[other, last]]
        start = last + 1
    return (lower + np.eye(n))[np.argsort(order)], mirrored(blocks, conjugate=hermitian)


def _ldl_stack(packed: Array, pivots: Array, hermitian: bool) -> tuple[list[Array], Array]:
    """The three factors of each matrix, and whether its pivots are valid."""
    lower, blocks, valid = np.zeros_like(packed), np.zeros_like(packed), np.zeros(packed.shape[:-2], bool)
    for index in np.ndindex(valid.shape):
        factors = _ldl_factors(packed[index], pivots[index], hermitian)
        if factors is not None:
            (lower[index], blocks[index]), valid[index] = factors, True
    return [lower, blocks, transposed(lower, hermitian)], valid


@rule("linalg_ldl_factor_ex")
def ldl_factor(a: Array, *, hermitian: bool, check_errors: bool, got: Outputs) -> list[Property]:
    audit = Audit(mirrored(a, conjugate=hermitian))
    (a,), packed = audit.inputs, shaped("LD", got[0], *a.shape)
    pivots, info = shaped("pivots", got[1], *a.shape[:-1]), shaped("info", got[2], *audit.batch)
    factors, valid = _ldl_stack(packed, pivots, hermitian)
    failed = (info != 0) | ~is_finite(np.tril(packed))
    if failed.any() and not audit.is_empty:
        audit.excuse(failed & may_break_down(a))
    audit.add(holds("valid pivots", valid, axes=0), factorises("L·D·Lᵀ = A", factors, a))
    audit.add(Test("info being zero for an invertible matrix", info, np.asarray(0), axes=0))
    return audit.properties()


@rule("linalg_ldl_solve")
def ldl_solve(packed: Array, pivots: Array, b: Array, *, hermitian: bool, got: Outputs) -> list[Property]:
    audit = Audit(np.tril(packed), b)
    factors, valid = _ldl_stack(audit.inputs[0], pivots, hermitian)
    audit.excuse(~valid, "its pivots are not those of an LDL factorisation")
    return audit_solve(audit, factors, got[0])
