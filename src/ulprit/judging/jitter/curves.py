"""Errors that are a smooth function of an activation's argument, as where a kernel has another activation."""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.jitter.band import Band
from ulprit.judging.jitter.directions import errors_of, itself
from ulprit.judging.jitter.runs import NUDGE, Biased, Quiet
from ulprit.numerics.ball import Radius
from ulprit.numerics.comparison import Measure
from ulprit.numerics.formats import Array
from ulprit.numerics.noise import Model, Sharing, finite

# Chosen: a curve with few enough knots that noise does not fit it.
KNOTS, ELEMENTS_PER_KNOT, FITTED_ELEMENTS = 15, 8, 2**16
MOST = 1 / 2  # chosen: of the squared error, that a curve has to account for


class _Bent(Quiet):
    """Adds a small tent around one knot to every activation of this name. With no name it only finds the knots."""

    def __init__(self, model: Model, knots: dict[str, Array], name: str = "", knot: int = 0) -> None:
        super().__init__(model)
        self._knots, self._name, self._heights = knots, name, NUDGE * np.eye(KNOTS)[knot]
        self._argument: Array | None = None

    def activating(self, argument: Array) -> None:
        if self.name == self._name:
            self._argument = argument.copy()
        elif self.name not in self._knots and (knots := _knots(argument)) is not None:
            self._knots[self.name] = knots

    def changed(self, value: Array, radius: Radius, sharing: Sharing) -> Array:
        argument, self._argument = self._argument, None
        if argument is None or argument.shape != value.shape:
            return value
        return np.asarray(value + np.interp(argument, self._knots[self._name], self._heights))


def _knots(argument: Array) -> Array | None:
    """Close together below 1, where activations bend, and ever farther apart beyond."""
    sizes = np.abs(finite(argument))
    if not np.any(sizes):
        return None
    unit = min(1.0, float(np.mean(sizes[sizes > 0])))
    return np.asarray(unit * np.sinh(np.linspace(-1, 1, KNOTS) * math.asinh(sizes.max() / unit)))


def other_activation(band: Band, measure: Measure, least: float = 0.0) -> str | None:
    """A guess that names the activation whose change accounts for most of the error, if there is one.

    The errors are fitted by one factor, and then by a tent around each knot of the activation's argument. The tents
    have to explain over half of the squared error. What they explain has to be above `least` deviations, and twice
    what they explain of a reference that really truncates or rounds each step, as where arguments take few values.
    An approximation that errs smoothly looks the same, so this is no proof of a mistake.
    """
    errors = next(iter(errors_of(band, [measure])), None)
    if errors is None or errors.count < KNOTS * ELEMENTS_PER_KNOT or errors.size <= least:
        return None
    knots, scores = dict[str, Array](), _sampled(errors.scores)
    band.run(_Bent(band.model, knots))
    factor, shares = _sampled(errors.in_deviations(itself(errors).change)), {}
    for name in list(knots):
        with suppress(NoJudgement):  # a change can take a step out of its domain
            runs = [
                *(_Bent(band.model, knots, name, at) for at in range(KNOTS)),
                *(Biased(band.model, run) for run in (2, 3)),
            ]
            *tents, truncated, rounded = (_sampled(errors.change(band.run(each))) for each in runs)
            found, *lawful = _explained(np.stack([scores, truncated, rounded], 1), factor, tents)
            share = found / (float(scores @ scores) or 1)
            if share > MOST and errors.size * math.sqrt(share) > least and found > 2**2 * max(lawful):
                shares[name] = share
    if not shares:
        return None
    name = max(shares, key=shares.__getitem__)
    return (
        f"{math.floor(100 * shares[name])}% of the squared error is as if the reference's {name} were another function"
    )


def _sampled(values: Array) -> Array:
    return np.real(values).ravel()[:: 1 + values.size // FITTED_ELEMENTS]


def _explained(errors: Array, factor: Array, tents: list[Array]) -> list[float]:
    """By how much the tents lessen each column's sum of squares."""

    def rest(*patterns: Array) -> Array:
        columns = np.stack([each / (np.linalg.norm(each) or 1) for each in patterns], 1)
        return np.asarray(np.square(errors - columns @ np.linalg.lstsq(columns, errors, 1e-6)[0]).sum(0))

    return [float(each) for each in rest(factor) - rest(factor, *tents)]
