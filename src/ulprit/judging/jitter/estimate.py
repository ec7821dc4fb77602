"""A rule for an op that has none, from the band of a graph that computes the same."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.jitter.band import Band
from ulprit.numerics.arithmetic import Arithmetic, Sums, arithmetic
from ulprit.numerics.ball import Ball, distance
from ulprit.numerics.formats import FLOAT64, Array, Format, widen
from ulprit.numerics.noise import Evaluation, Model, Noise
from ulprit.rules.call import Output
from ulprit.rules.rule import Reference, Rule
from ulprit.verdicts import Kind

DOUBTFUL_BANDS = 8  # chosen: a sum whose roundings all go one way can be this far outside the band


@dataclass
class Estimate:
    """`stated` gives the reference, and `replayed` the op's own kernel in float64."""

    reference: Reference
    outputs: Sequence[Output]
    stated: Callable[[], Evaluation]
    replayed: Callable[[], Evaluation]
    _bands: dict[Format, list[Ball | None]] = field(default_factory=dict)

    @property
    def rule(self) -> Rule:
        return Rule(self._expect, reference=self.reference)

    @cached_property
    def _evaluation(self) -> Evaluation:
        return self.stated()

    def _expect(self, *args: Any) -> list[Ball | None]:
        current = arithmetic()
        if current.steps not in self._bands:
            self._bands[current.steps] = self._band(current.steps)
        bands = self._bands[current.steps]
        return (
            [None if each is None else self._beyond_doubt(each, current) for each in bands]
            if current.sums is Sums.WORST
            else bands
        )

    def _beyond_doubt(self, band: Ball, current: Arithmetic) -> Ball:
        """A registered reference states the intended formula, so its own spread says more than a decomposition's."""
        gross = _gross(band, current)
        if self.reference is Reference.REGISTERED:
            return Ball(band.value, np.minimum(gross.radius, DOUBTFUL_BANDS * band.radii))
        return gross

    def _band(self, steps: Format) -> list[Ball | None]:
        band = Band(self._evaluation, Model(steps))
        judged = band.values
        if self.reference is Reference.REPLAY:
            judged = judged[:1]  # further outputs are often scratch, or differ by device
        elif self.reference is Reference.DECOMPOSITION:
            judged = list(map(_confirmed, judged, self.replayed()(Noise(Model(), 0))))
        outputs = [Output("", None)] * len(band.values)
        for at, (output, value) in enumerate(zip(self.outputs, judged, strict=False)):
            outputs[at] = (
                outputs[at] if value is None or output.value is None else Output(output.name, np.asarray(output.value))
            )
        band.settle(outputs)
        return [None if each.value is None else band.expected(at, each.value) for at, each in enumerate(outputs)]


def _confirmed(value: Array | None, replayed: Array | None) -> Array | None:
    """Decompositions have bugs too, so the float64 kernel has to agree."""
    if value is None or replayed is None or value.shape != replayed.shape:
        return None
    if np.any(distance(value, widen(replayed)) > _gross(Ball(value), Arithmetic.sound(FLOAT64)).radius):
        raise NoJudgement("its decomposition and its float64 kernel disagree", Kind.INCONCLUSIVE)
    return value


def _gross(band: Ball, current: Arithmetic) -> Ball:
    """The band plus half of the format's digits, normwise: an error that no sound algorithm makes."""
    return band if band.is_integer else band.widened(math.sqrt(current.storage.u) * _size(band.value))


def _size(value: Array) -> Array:
    size = np.abs(value)
    finite = size[np.isfinite(size)]
    return np.asarray(size + (finite.mean() if finite.size else 0.0))
