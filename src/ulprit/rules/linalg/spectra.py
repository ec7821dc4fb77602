"""Eigenvalues and singular values. Errors are relative to the matrix's 2-norm."""

from __future__ import annotations

import numpy as np
from scipy import linalg

from ulprit.errors import NoJudgement
from ulprit.numerics.formats import Array
from ulprit.rules.linalg.audit import Audit, Test, holds, is_orthonormal, shaped, small_columns
from ulprit.rules.linalg.bounds import QR_SWEEPS, iteration_error, underflow_level
from ulprit.rules.linalg.matrices import (
    adjoint,
    diagonal,
    divisor,
    each_matrix,
    mirrored,
    norm,
    peak,
    singular_values,
    transposed,
)
from ulprit.rules.rule import Outputs, Property, rule

PROBED_EIGENVALUES = 8  # chosen: trades detection for time, since each probe is an SVD


def perturbation(a: Array, spectrum: Array) -> Array:
    """The norm of the change to A for which a sound iteration is exact. No value moves further (Weyl)."""
    return np.asarray(iteration_error(a) * (peak(spectrum, -1) + underflow_level()))


@rule("_linalg_eigh")
def eigh(a: Array, triangle: str, compute_v: bool, *, got: Outputs) -> list[Property]:
    audit = Audit(mirrored(a, upper=triangle.upper() == "U"))
    (a,), values = audit.inputs, shaped("the eigenvalues", got[0], *a.shape[:-1])
    true = np.linalg.eigvalsh(a)
    change = perturbation(a, true)
    audit.add(Test("the eigenvalues", values, true, change, axes=1))
    audit.add(holds("ascending order", np.diff(values) >= 0, axes=1))
    if compute_v:
        vectors = shaped("the eigenvectors", got[1], *a.shape)
        audit.add(is_orthonormal("eigenvectors", vectors, iteration_error(a)))
        audit.add(small_columns("A·v = λ·v", a @ vectors - vectors * values[..., None, :], change[..., None]))
    return audit.properties()


@rule("_linalg_svd")
def svd(a: Array, full_matrices: bool, compute_uv: bool, *, driver: str | None, got: Outputs) -> list[Property]:
    if driver == "gesvda":
        raise NoJudgement("the driver gesvda is approximate, and documents no bound")
    audit = Audit(a)
    (a,), (*batch, rows, columns) = audit.inputs, a.shape
    rank, true = min(rows, columns), singular_values(a)
    values, change = shaped("S", got[1], *batch, rank), perturbation(a, true)
    audit.add(Test("the singular values", values, true, change, axes=1))
    audit.add(holds("descending order, down to zero", np.diff(values, append=0.0) <= 0, axes=1))
    if compute_uv:
        u = shaped("U", got[0], *batch, rows, rows if full_matrices else rank)
        v = adjoint(shaped("Vh", got[2], *batch, columns if full_matrices else rank, columns))
        audit.add(is_orthonormal("columns of U", u, iteration_error(a)))
        audit.add(is_orthonormal("rows of Vh", v, iteration_error(a)))
        # The side with a square factor leaves nothing of A out.
        a, u, v = (a, u, v) if rows >= columns else (adjoint(a), v, u)
        audit.add(small_columns("A·v = σ·u", a @ v - u[..., :rank] * values[..., None, :], change[..., None]))
    return audit.properties()


def _balancing(a: Array) -> Array:
    """The column d for which A·dᵀ/d has rows and columns of like norms. LAPACK iterates on that matrix."""
    _, (scales, order) = linalg.matrix_balance(a, separate=True)
    return np.asarray(scales[np.argsort(order)][:, None])


def _eigenvalue_misfits(a: Array, scales: Array, changes: Array, values: Array) -> Array:
    """How far each eigenvalue is from its partner in the reference, over how far it may be.

    A change δ in A, or in its balanced form, moves an eigenvalue by δ/|yᴴx| to first order. Where such
    discs overlap, that says little. There the worst few must instead make A − λI singular within δ.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import, and rarely needed

    if not np.isfinite(values).all():
        return np.full(values.shape, np.inf)
    size = divisor(peak(a))[0]
    a, values, changes = a / size, values / size, changes[0] / size
    true, left, right = linalg.eig(a, left=True)
    overlap = divisor(np.abs(np.sum(np.conj(left) * right, 0)))
    radii = np.maximum(changes[0], changes[1] * (norm(left * scales) * norm(right / scales))[0]) / overlap
    radii = np.minimum(radii, 2 * len(a) + changes[0])
    touching = np.abs(true - true[:, None]) <= 2 * (radii + radii[:, None])
    crowded = touching.sum(1) > 1
    radii = np.where(crowded, 2 * touching.sum(1) * np.max(touching * radii, 1), radii)
    distances = np.abs(values[:, None] - true)
    # Capped distances add up to 2n² at most, so one pair beyond its radius costs more than all of them.
    _, partners = linear_sum_assignment(np.minimum(distances, 2 * len(a)) + 4 * len(a) ** 2 * (distances > radii))
    distances = distances[np.arange(len(a)), partners]
    misfits, doubtful = distances / radii[partners], crowded[partners] * distances
    for index in np.argsort(doubtful)[-PROBED_EIGENVALUES:]:
        if doubtful[index] > changes[0]:
            shifted = a - values[index] * np.eye(len(a))
            nearest = singular_values(np.stack([shifted, shifted * scales.T / scales]))[:, -1]
            misfits[index] = max(misfits[index], np.min(nearest / changes))
    return np.asarray(misfits)


@rule("linalg_eig", "_linalg_eigvals", "linalg_eigvals")
def eig(a: Array, *, got: Outputs) -> list[Property]:
    """Eigenvalues come in any order, and are exact for a matrix near A or near its balanced form."""
    audit = Audit(a)
    (a,), values = audit.inputs, shaped("the eigenvalues", got[0], *a.shape[:-1])
    if audit.is_empty:
        return [Property("the eigenvalues", values, values)]
    error, scales = iteration_error(a, QR_SWEEPS), each_matrix(_balancing, a)
    plain, balanced = (
        error * (singular_values(each)[..., None, :1] + underflow_level())
        for each in (a, a * transposed(scales) / scales)
    )
    misfits = each_matrix(_eigenvalue_misfits, a, scales, np.concatenate([plain, balanced], -1), values)
    audit.add(Test("the eigenvalues, in units of their conditioning", misfits, 0.0, 1.0, axes=1))
    on_the_trace = a.shape[-1] * np.maximum(plain, balanced)[..., 0, 0]
    audit.add(Test("the trace", np.sum(values, -1), np.sum(diagonal(a), -1), on_the_trace, axes=0))
    if len(got) > 1:
        vectors = shaped("the eigenvectors", got[1], *a.shape)
        allowance = np.maximum(plain, balanced * peak(scales) * norm(vectors / scales))
        audit.add(Test("eigenvectors of norm one", norm(vectors), 1.0, error))
        audit.add(small_columns("A·v = λ·v", a @ vectors - vectors * values[..., None, :], allowance))
    return audit.properties()
