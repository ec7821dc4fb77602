"""The spread of a reference's jittered runs, as a radius around its true run."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from scipy.special import stdtrit

from ulprit.core.arithmetic import Arithmetic
from ulprit.core.ball import Ball, distance
from ulprit.core.call import Output
from ulprit.core.comparison import Comparison, measure
from ulprit.core.formats import FLOAT32, Array, format_of, is_float, widen
from ulprit.core.rule import NoJudgement
from ulprit.fused.noise import Evaluation, Model, Noise

FALSE_ALARMS = 1e-6  # for each judged call
FEWEST_RUNS, MOST_RUNS = 4, 32
MIRRORED_PAIRS, GAIN = 8, 4.0
_UNKNOWN = np.asarray(np.nan)


class Band:
    """Radius t·s, where s is an element's root mean square deviation over the runs.

    If real errors are normal and no larger than the jitter, error/s has Student's distribution with one degree of
    freedom for each run. t is its quantile for a chance of 10⁻⁶ over all elements, at 32 runs: 7 for ten elements,
    11 for a million. Runs are added until a result fits, or misfits even by the quantile for the runs so far.

    Comparisons, argmax and floor jump. Pairs of runs with four times the noise, in opposite directions, find the
    elements that may: a smooth function's deviations cancel, and twice what is left is added to the radius.

    The band does not hold where a kernel uses another formula than its reference, with
    cancellation that the reference lacks, or where all roundings of a long sum go one way.
    """

    def __init__(self, evaluate: Evaluation, model: Model) -> None:
        self._evaluate, self.model, self.runs = evaluate, model, 0
        true_run = Noise(model, 0)
        with np.errstate(all="ignore"):
            self.values = [None if each is None else np.array(widen(each)) for each in evaluate(true_run)]
        self._steps = true_run.steps
        self._spreads: list[Array] = [np.zeros(()) for _ in self.values]  # root sums of squares
        self._jumps: list[Array] | None = None

    def _run(self, noise: Noise) -> list[Array]:
        """A result whose shape has changed has no bound."""
        pairs = zip(self.values, self._evaluate(noise), strict=True)
        return [
            _UNKNOWN if own is None or true is None or true.shape != own.shape else widen(own) for true, own in pairs
        ]

    def _gaps(self, results: list[Array]) -> list[Array]:
        pairs = zip(self.values, results, strict=True)
        return [np.asarray(np.inf) if true is None or own is _UNKNOWN else distance(own, true) for true, own in pairs]

    def _grow(self, runs: int) -> None:
        while self.runs < runs:
            self.runs += 1
            if self._steps:
                gaps = self._gaps(self._run(Noise(self.model, self.runs, last_step=self._steps)))
                self._spreads = [np.hypot(spread, gap) for spread, gap in zip(self._spreads, gaps, strict=True)]

    def _look_for_jumps(self) -> None:
        self._jumps = [np.zeros(()) for _ in self.values]
        for run in range(MOST_RUNS + 1, MOST_RUNS + 1 + MIRRORED_PAIRS):
            with suppress(NoJudgement):  # so much noise can take a step out of its domain
                one = [each.copy() for each in self._run(Noise(self.model, run, GAIN))]
                other = self._run(Noise(self.model, -run, GAIN))
                means = [
                    (a + b) / 2 if is_float(a) else np.where(a == true, b, a)
                    for a, b, true in zip(one, other, self.values, strict=True)
                ]
                self._jumps = [
                    np.maximum(jump, 2 * gap) for jump, gap in zip(self._jumps, self._gaps(means), strict=True)
                ]

    def deviation(self, position: int) -> Array:
        """A few runs underestimate some elements, so none counts as less than its row's median."""
        value = self.values[position]
        assert value is not None
        deviation = np.broadcast_to(self._spreads[position] / np.sqrt(self.runs), value.shape)
        if value.ndim and value.size and is_float(value):
            row = deviation[..., :: 1 + value.shape[-1] // 64]
            return np.asarray(np.maximum(deviation, np.median(np.where(np.isinf(row), 0, row), -1, keepdims=True)))
        return deviation

    def _quantile(self, runs: int) -> float:
        elements = sum(each.size for each in self.values if each is not None)
        return -float(stdtrit(runs, FALSE_ALARMS / 2 / max(elements, 1)))

    def _compare(self, outputs: Sequence[Output]) -> Comparison:
        measures = []
        for position, (output, value) in enumerate(zip(outputs, self.values, strict=True)):
            if value is None or output.value is None:
                continue
            deviation = self.deviation(position)
            radius = self._quantile(MOST_RUNS) * deviation
            if self._jumps is not None:
                radius = radius + 2 * self._jumps[position]
            if self.model.flushes and (own := format_of(output.value.dtype)):
                radius = radius + own.smallest_normal
            expected = Ball(value, radius) if is_float(value) else Ball(value).unbounded(radius > 0)
            if not (self._steps or np.any(radius)):  # only then is a float64 reference known to be the truth
                expected = Ball(value)
            with Arithmetic.sound(format_of(output.value.dtype) or FLOAT32).applied():
                measures.append(measure(output.name, output.value, expected, output.before))
        return Comparison(measures)

    def settle(self, outputs: Sequence[Output], with_jumps: bool = True) -> Comparison:
        """The outputs against the band, with as many runs as it takes to be sure."""
        with np.errstate(all="ignore"):
            self._grow(FEWEST_RUNS)
            while not (comparison := self._compare(outputs)).fits:
                worst = float(np.max(comparison.worst.ratio))
                if self.runs < MOST_RUNS and worst <= self._quantile(self.runs) / self._quantile(MOST_RUNS):
                    self._grow(2 * self.runs)
                elif with_jumps and self._jumps is None:
                    self._look_for_jumps()
                else:
                    break
        return comparison
