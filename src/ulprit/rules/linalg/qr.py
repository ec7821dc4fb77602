"""QR factorisation and Householder reflectors. Errors are relative to each column's own norm."""

from __future__ import annotations

import numpy as np

from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.formats import Array
from ulprit.rules.linalg.audit import Audit, Test, holds, is_orthonormal, is_triangular, shaped, small_columns
from ulprit.rules.linalg.bounds import reflection_error, underflow_level
from ulprit.rules.linalg.matrices import adjoint, diagonal, divisor, norm, peak, triangle
from ulprit.rules.rule import Outputs, Property, rule

REFLECTORS_AT_ONCE = 32  # chosen: for the reference's speed only; larger blocks cost more to form


def _reproduces(product: Array, a: Array) -> Test:
    return small_columns("Q·R = A", product - a, reflection_error(a) * (norm(a) + underflow_level()))


@rule("linalg_qr")
def qr(a: Array, mode: str, *, got: Outputs) -> list[Property]:
    audit = Audit(a)
    (a,), (*batch, rows, columns) = audit.inputs, a.shape
    inner, error = rows if mode == "complete" else min(rows, columns), reflection_error(a)
    r = shaped("R", got[1], *batch, inner, columns)
    audit.add(is_triangular("R", r, upper=True), holds("R's real diagonal", diagonal(r).imag == 0, axes=1))
    if mode == "r":
        scale = divisor(norm(a) + underflow_level())
        a, r = a / scale, r / scale
        audit.add(Test("Rᴴ·R = Aᴴ·A", adjoint(r) @ r, adjoint(a) @ a, 2 * error))  # each factor errs
    else:
        q = shaped("Q", got[0], *batch, rows, inner)
        audit.add(is_orthonormal("columns of Q", q, error), _reproduces(q @ r, a))
    return audit.properties()


def _reflectors(packed: Array, count: int) -> Array:
    return triangle(packed[..., :count], upper=False, unit=True)


def _reflected(vectors: Array, tau: Array, c: Array, conjugate: bool = False) -> Array:
    """H₁·…·Hₖ·c or (H₁·…·Hₖ)ᴴ·c, where H = I − τ·v·vᴴ and `tau` is a row. A few at a time are I − V·T·Vᴴ."""
    starts = range(0, vectors.shape[-1], REFLECTORS_AT_ONCE)
    for start in starts if conjugate else reversed(starts):
        v, scales = (each[..., start : start + REFLECTORS_AT_ONCE] for each in (vectors, tau))
        overlaps, t = adjoint(v) @ v, np.eye(v.shape[-1]) * scales.astype(v.dtype)
        for k in range(1, v.shape[-1]):
            t[..., :k, k : k + 1] = -scales[..., k : k + 1] * (t[..., :k, :k] @ overlaps[..., :k, k : k + 1])
        c = c - v @ ((adjoint(t) if conjugate else t) @ (adjoint(v) @ c))
    return c


def _stretch(vectors: Array, tau: Array) -> Array:
    """The factor by which each reflector stretches its own vector, which is 1 if it is unitary."""
    return np.asarray(np.abs(1 - tau * norm(vectors) ** 2))


@rule("geqrf")
def geqrf(a: Array, *, got: Outputs) -> list[Property]:
    audit = Audit(a)
    (a,), count = audit.inputs, min(a.shape[-2:])
    packed, tau = shaped("a", got[0], *a.shape), shaped("tau", got[1], *audit.batch, count)[..., None, :]
    vectors = _reflectors(packed, count)
    audit.add(Test("unitary reflectors", _stretch(vectors, tau), 1.0, 2 * reflection_error(a)))  # ‖v‖ is squared
    audit.add(_reproduces(_reflected(vectors, tau, np.triu(packed)), a))
    return audit.properties()


def _audit_reflection(audit: Audit, c: Array, result: Array, conjugate: bool) -> list[Property]:
    """The bound of QR, times Π‖H‖ for reflectors that are not unitary."""
    vectors, tau = audit.inputs[:2]
    expected = _reflected(vectors, tau, c, conjugate)
    size = np.prod(np.maximum(_stretch(vectors, tau), 1), -1, keepdims=True) * (norm(c) + underflow_level())
    allowance = reflection_error(vectors) * size
    says_little = (peak(allowance) > peak(norm(expected)) + peak(norm(c))) & c.any((-2, -1), keepdims=True)
    hopeless = says_little | ~(peak(size) < arithmetic().storage.largest / 4)  # chosen: room for c − 2·v·vᴴ·c
    audit.excuse(hopeless[..., 0, 0], "its reflectors are too far from unitary for a useful bound")
    audit.add(small_columns("being the product of the reflectors", result - expected, allowance))
    return audit.properties()


@rule("linalg_householder_product")
def householder_product(packed: Array, tau: Array, *, got: Outputs) -> list[Property]:
    audit = Audit(_reflectors(packed, tau.shape[-1]), tau[..., None, :])
    return _audit_reflection(audit, np.eye(*packed.shape[-2:]), shaped("Q", got[0], *packed.shape), conjugate=False)


@rule("ormqr")
def ormqr(packed: Array, tau: Array, c: Array, left: bool, transpose: bool, *, got: Outputs) -> list[Property]:
    audit = Audit(_reflectors(packed, tau.shape[-1]), tau[..., None, :], c)
    c, result = audit.inputs[2], shaped("the result", got[0], *c.shape)
    if not left:
        c, result = adjoint(c), adjoint(result)
    return _audit_reflection(audit, c, result, conjugate=transpose == left)
