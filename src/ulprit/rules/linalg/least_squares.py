"""Least squares and pseudo-inverses, compared along the reference's singular vectors.

A change δ in A moves the result far along small singular values and little along large ones (Wedin),
so one bound for the whole result would hide most faults behind the condition number.
"""

from __future__ import annotations

import math

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.formats import Array, widen
from ulprit.rules.linalg.audit import Audit, Test, holds, shaped, small_columns
from ulprit.rules.linalg.bounds import QR_SWEEPS, chain_error, iteration_error, reflection_error, underflow_level
from ulprit.rules.linalg.lu import is_vector_case
from ulprit.rules.linalg.matrices import MATRIX, adjoint, divisor, is_finite, mirrored, norm, peak, transposed
from ulprit.rules.linalg.spectra import perturbation
from ulprit.rules.rule import Outputs, Property, rule

# chosen: pivoted QR only estimates singular values, and is taken to be within this factor times √n.
RANK_ESTIMATE = 10


def _default_tolerance(a: Array) -> float:
    return 2 * arithmetic().storage.u * int(max(a.shape[-2:]))  # PyTorch's documented default, eps·max(m, n)


def _sensitivities(values: Array, kept: Array, change: Array) -> Array:
    """1/gap for each kept singular value, where the gap is to the dropped ones or to zero, less the change."""
    return np.where(kept, 1 / np.maximum(values - peak(values * ~kept, -1) - change, 0.0), 0.0)


@rule("linalg_pinv")
def pinv(a: Array, *, atol: Array | None, rtol: Array | None, hermitian: bool, got: Outputs) -> list[Property]:
    """Element (i, j) of Vᴴ·X·U may move by 2δ/(gapᵢ·gapⱼ), where a dropped direction takes the smallest gap."""
    audit = Audit(mirrored(a) if hermitian else a)
    (a,), x = audit.inputs, shaped("the result", got[0], *transposed(a).shape)
    u, values, vh = np.linalg.svd(a, full_matrices=False)
    absolute = widen(np.asarray(0.0 if atol is None else atol))[..., None]
    relative = (
        np.where(absolute > 0, 0.0, _default_tolerance(a)) if rtol is None else widen(np.asarray(rtol))[..., None]
    )
    threshold, change = np.maximum(absolute, relative * peak(values, -1)), perturbation(a, values)
    kept = values > threshold
    inverted, gains = np.where(kept, 1 / values, 0.0), _sensitivities(values, kept, change)

    borderline = np.abs(values - threshold) <= change
    rank = np.sum(a * transposed(x), MATRIX).real
    keeps_noise = ~(norm(x, MATRIX)[..., 0] * change < 1)[..., 0]
    differs = ~(np.abs(rank - kept.sum(-1)) < 0.5) | (keeps_noise & ~kept.all(-1))
    audit.excuse(
        borderline.any(-1) & differs, "a singular value is within rounding of the cut-off, so the rank is open"
    )
    audit.excuse(peak(inverted, -1)[..., 0] > arithmetic().storage.largest / 2)

    error = x - adjoint(vh) * inverted[..., None, :] @ adjoint(u)
    delta, worst = change[..., None], peak(gains, -1)[..., None]
    down = np.where(kept, gains, worst[..., 0])[..., None]
    noise = chain_error(values.shape[-1], np.iscomplexobj(a)) * (peak(norm(x)) + underflow_level())
    audit.add(Test("Vᴴ·X·U = Σ⁺", np.abs(vh @ error @ u), 0.0, 2 * delta * down * transposed(down) + noise))
    whole = 2 * delta * worst * worst + noise
    audit.add(small_columns("the distance from the pseudo-inverse", error, whole))
    return audit.properties()


def _audit_rank(audit: Audit, values: Array, rank: Array, rcond: float, change: Array, estimated: bool) -> Array:
    """Test the rank that the op reports, and return which singular values it keeps."""
    threshold, slack = rcond * peak(values, -1), RANK_ESTIMATE * math.sqrt(values.shape[-1]) if estimated else 1
    least, most = np.sum(values > slack * (threshold + change), -1), np.sum(values >= threshold / slack - change, -1)
    audit.add(holds("the rank", (least <= rank) & (rank <= most), axes=0))
    return np.asarray(np.arange(values.shape[-1]) < rank[..., None])


@rule("linalg_lstsq")
def lstsq(a: Array, b: Array, rcond: float | None, *, driver: str | None, got: Outputs) -> list[Property]:
    """With r = A·x − b, |uᵢᴴ·r| ≤ δ·‖x‖ + ε·‖b‖ + δ·‖r‖/gapᵢ, and x may leave the row space by 2δ·‖x‖/gap.

    The first bound holds for the norm over i too, and neither needs A to be well-conditioned.
    The outputs say which driver ran: only `gels` reports no rank, and `gelsy` no singular values.
    """
    if rcond is not None and rcond >= 1:
        raise NoJudgement("LAPACK's drivers disagree on what an rcond of one or more means")
    x, b = (got[0][..., None], b[..., None]) if is_vector_case(a, b) else (got[0], b)
    audit = Audit(a, b)
    (a, b), (rows, columns) = audit.inputs, a.shape[-2:]
    x = shaped("the solution", x, *audit.batch, columns, b.shape[-1])
    if audit.is_empty:
        return [Property("a zero solution of an empty system", x, np.zeros_like(x))]
    squares, rank, spectrum = (widen(each) for each in got[1:])
    # Plain QR is blind to the columns' scales.
    scales = divisor(norm(a)) if rank.size == 0 and rows >= columns else np.ones((1, 1))
    a, x = a / scales, x * transposed(scales)
    u, values, vh = np.linalg.svd(a, full_matrices=False)
    error = (
        iteration_error(a, QR_SWEEPS) if spectrum.size else reflection_error(a if rows >= columns else transposed(a))
    )
    change, kept = error * (peak(values, -1) + underflow_level()), np.ones(values.shape, bool)
    if rank.size:
        rcond = _default_tolerance(a) if rcond is None else arithmetic().storage.u if rcond < 0 else rcond
        kept = _audit_rank(audit, values, rank, rcond, change, estimated=spectrum.size == 0)
    if spectrum.size:
        audit.add(Test("the singular values", spectrum, values, change, axes=1))
    else:  # pivoted QR drops a block that is only about as small as the dropped singular values
        change = change + math.sqrt(columns) * norm(values * ~kept, -1)

    gains, delta = _sensitivities(values, kept, change)[..., None], change[..., None]
    may_overflow = ~(peak(gains) * peak(1 / scales) * np.maximum(peak(b), 1) < arithmetic().storage.largest / columns)
    audit.excuse(~is_finite(x) & may_overflow[..., 0, 0])
    residual = a @ x - b
    size, length = norm(x) + underflow_level(), norm(residual) + underflow_level()
    moved = delta * size + error * (norm(b) + underflow_level())
    within_range = np.where(kept[..., None], adjoint(u) @ residual, 0.0) / divisor(moved + delta * (gains * length))
    audit.add(small_columns("a residual orthogonal to A's range", within_range, 1.0))
    if rows < columns or not kept.all():
        beside = x - adjoint(vh) @ np.where(kept[..., None], vh @ x, 0.0)
        # chosen: twice the first-order turn of the null space, as a margin.
        audit.add(small_columns("having the least norm", beside, 2 * (delta * peak(gains) + error) * size))
    if squares.size:
        squares = shaped("the residuals", squares, *audit.batch, b.shape[-1])[..., None, :]
        undefined = ((length + moved) ** 2 > arithmetic().storage.largest) | np.isinf(
            peak(gains)
        )  # they assume full rank
        squares, true = (np.where(undefined, 0.0, each) for each in (squares, length**2))
        audit.add(Test("the squared residuals", squares, true, moved * (2 * length + moved) + underflow_level()))
    return audit.properties()
