"""Scalars that a reference works out in Python's float64, and a kernel in float32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.jitter.band import Band
from ulprit.judging.jitter.directions import Errors, errors_of
from ulprit.judging.jitter.evidence import JitteredShortcut
from ulprit.judging.jitter.fit import Fit
from ulprit.judging.jitter.other_formulas import is_within
from ulprit.judging.jitter.runs import Quiet
from ulprit.judging.ladder import Rung, Shortcut
from ulprit.numerics.comparison import Measure
from ulprit.numerics.formats import BFLOAT16, FLOAT32, FLOAT64, Array, format_of
from ulprit.numerics.noise import Use
from ulprit.rules.call import Output
from ulprit.verdicts import Cause

MOST_USES, FITTED_ELEMENTS = 32, 2**14  # chosen: each constant takes a run, and the fit a row for each element
U = FLOAT32.u


def rounded_constants(band: Band, results: Sequence[Output], suspect: Measure) -> list[JitteredShortcut]:
    """The reference with the constants that fit the errors best, of those that float32 may give.

    A constant is off by u of itself, which only a float64 result shows. In float32, 1 − β is off by u itself. So what
    is made of it, like Adam's 1 − βᵗ, is off by u/(1 − β) of itself. Which constants are made of it cannot be seen, so
    each may be, up to √u. At a distance d ≈ βᵗ from 1 it is only d·|ln d| times that, which spares a weight decay's
    1 − lr·wd. It does not hold for over 32 constants, nor where the reference has only 1 − βᵗ.
    """
    own = format_of(suspect.got.dtype)
    if band.model.is_compiled or own not in (FLOAT32, FLOAT64):
        return []
    with suppress(NoJudgement):  # another constant can take a step out of its domain
        uses = _uses(band)
        outputs = errors_of(band, band.settle(results).measures) if 0 < len(uses) <= MOST_USES else []
        if not outputs:
            return []
        complements = [each for each in uses if own == FLOAT32 and _is_a_complement(each, uses)]
        complements = [each for each in complements if _pattern(band, outputs, each, U).any()]
        if not complements and own == FLOAT32:
            return []
        least = min((abs(value) for value, _ in complements), default=1.0)
        limits = {each: U if each in complements else _limit(abs(each[0]), least) for each in uses}
        description = "its constants are rounded to float32"
        if complements:
            description += f", and 1 − {1 - least:.7g} magnifies that {1 / least:,.0f} times"
        model = replace(band.model, scalars=_fitted(band, outputs, limits))
        return [JitteredShortcut(Shortcut(Rung.CONSTANTS, Cause.INTERMEDIATES, description), model, lambda _: True)]
    return []


def may_come_from_many_constants(fit: Fit) -> bool:
    """Where there are too many to fit, as after several steps of an optimiser, only the errors' size is known."""
    own = format_of(fit.misfit.got.dtype)
    if fit.code.is_compiled or own not in (FLOAT32, FLOAT64) or len(uses := _uses(fit.band)) <= MOST_USES:
        return False
    if own == FLOAT64:  # each is off by u of itself, and their errors are unrelated
        return is_within(fit.misfit, U * math.sqrt(len(uses)))
    least = min((abs(each[0]) for each in uses if _is_a_complement(each, uses)), default=None)
    return least is not None and is_within(fit.misfit, min(U / least, math.sqrt(U)))


def _uses(band: Band) -> list[Use]:
    band.run(census := Quiet(band.model))
    return sorted({each for each in census.uses if math.isfinite(each[0]) and not _is_short(each[0])})


def _limit(size: float, complement: float) -> float:
    distance = abs(1 - size)
    exposed = min(size, distance * max(1, -math.log(distance)))
    return max(U * size, min(U / complement, math.sqrt(U)) * exposed)


def _is_short(value: float) -> bool:
    return bool(BFLOAT16.holds(np.asarray(value)))


def _is_a_complement(use: Use, uses: list[Use]) -> bool:
    """Whether it is 1 − β: that β is a constant too, or it has no bits below those of a float64 near 1."""
    size = abs(use[0])
    has_cancelled = 1 - (1 - size) == size and not FLOAT32.holds(np.asarray(size))
    return 4 * U < size < 1 / 4 and (has_cancelled or any(abs(value + size - 1) <= U for value, _ in uses))


def _fitted(band: Band, outputs: list[Errors], limits: dict[Use, float]) -> tuple[tuple[Use, float], ...]:
    from scipy.optimize import lsq_linear  # slow to load, and seldom needed

    patterns = np.stack([_pattern(band, outputs, *pair) for pair in limits.items()], 1)
    shares = lsq_linear(patterns, _sampled([each.scores for each in outputs]), (-1, 1), "bvls").x.tolist()
    return tuple((use, use[0] + share * limit) for (use, limit), share in zip(limits.items(), shares, strict=True))


def _pattern(band: Band, outputs: list[Errors], use: Use, change: float) -> Array:
    run = Quiet(band.model)
    run.scalars[use] = use[0] + change
    results = band.run(run)
    return _sampled([each.change(results) for each in outputs])


def _sampled(arrays: list[Array]) -> Array:
    return np.concatenate([np.real(each).ravel()[:: 1 + each.size // FITTED_ELEMENTS] for each in arrays])
