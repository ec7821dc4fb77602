"""How far the jittered runs of a formula spread around its true run."""

from __future__ import annotations

import numpy as np
from scipy.special import stdtrit

from ulprit.numerics.ball import distance
from ulprit.numerics.formats import Array, is_float, widen
from ulprit.numerics.noise import Evaluation, Model, Noise

FALSE_ALARMS = 1e-6  # chosen: for each judged call
FEWEST_RUNS, MOST_RUNS = 4, 32  # chosen: time against width; the quantile follows their number
MASKING = -1e4  # the smallest of the usual stand-ins for −∞
UNKNOWN = np.asarray(np.nan)


class Spread:
    """Radius t·s, where s is an element's root mean square deviation over the runs.

    If real errors are normal and no larger than the jitter, error/s has Student's distribution with one degree of
    freedom for each run. t is its quantile for a chance of 10⁻⁶ over all elements, at 32 runs: 7 for ten elements,
    11 for a million.
    """

    def __init__(self, evaluate: Evaluation, model: Model) -> None:
        self._evaluate, self.model, self.runs, self._true_run = evaluate, model, 0, Noise(model, 0)
        with np.errstate(all="ignore"):
            self.values = [None if each is None else np.array(widen(each)) for each in evaluate(self._true_run)]
        self.steps, self.elements = self._true_run.steps, self._true_run.elements
        self._spreads: list[Array] = [np.zeros(()) for _ in self.values]  # root sums of squares

    def grow(self, runs: int) -> None:
        while self.runs < runs:
            self.runs += 1
            if self.steps:
                self._add(self.run(Noise(self.model, self.runs, last_step=self.steps)))

    def _add(self, results: list[Array]) -> list[Array]:
        gaps = self.gaps(results)
        self._spreads = [np.hypot(spread, gap) for spread, gap in zip(self._spreads, gaps, strict=True)]
        return gaps

    def radius(self, position: int) -> Array:
        return np.asarray(self._quantile(MOST_RUNS) * self.deviation(position))

    def run(self, noise: Noise) -> list[Array]:
        """A result whose shape has changed has no bound."""
        pairs = zip(self.values, self._evaluate(noise), strict=True)
        return [
            UNKNOWN if own is None or true is None or true.shape != own.shape else widen(own) for true, own in pairs
        ]

    def gaps(self, results: list[Array]) -> list[Array]:
        pairs = zip(self.values, results, strict=True)
        return [np.asarray(np.inf) if true is None or own is UNKNOWN else distance(own, true) for true, own in pairs]

    def deviation(self, position: int) -> Array:
        """A few runs underestimate some elements, so none counts as less than its row's median.

        The rounding of what a mask has hidden says nothing of the rest.
        """
        value = self.values[position]
        assert value is not None
        deviation = np.broadcast_to(self._spreads[position] / np.sqrt(self.runs), value.shape)
        if value.ndim and value.size and is_float(value):
            taken = ..., slice(None, None, 1 + value.shape[-1] // 64)
            row = np.where(np.isinf(deviation[taken]), 0, deviation[taken])
            floor = np.median(row, -1, keepdims=True)
            if (is_masked := _masked(value)) is not None:
                live = np.ma.array(row, mask=is_masked[taken])
                of_the_rest = np.ma.median(live, -1, keepdims=True)  # type: ignore[no-untyped-call]
                floor = np.where(is_masked, floor, np.ma.filled(of_the_rest, 0))
            return np.asarray(np.maximum(deviation, floor))
        return deviation

    def _quantile(self, runs: int) -> float:
        elements = sum(each.size for each in self.values if each is not None)
        return -float(stdtrit(runs, FALSE_ALARMS / 2 / max(elements, 1)))


def _masked(value: Array) -> Array | None:
    """Finite elements that lie far below all others of their row, if there are any."""
    is_low = np.isfinite(value) & (value.real <= 0.9 * MASKING)
    if not is_low.any():
        return None
    is_low &= np.all(is_low | np.isinf(value) | (np.abs(value) < -MASKING / 10), -1, keepdims=True)
    return is_low if is_low.any() else None
