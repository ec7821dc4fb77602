"""An output's errors as one vector, and the directions in which a mistake would move it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.jitter.band import Band
from ulprit.judging.jitter.runs import Parameter, ParameterKind, Probe
from ulprit.numerics.comparison import Measure
from ulprit.numerics.formats import Array, format_of, widen
from ulprit.numerics.noise import finite

MOST_PROBES, PROBED_ELEMENTS, FEWEST_PROBES = 512, 2**28, 16  # chosen: the second counts all steps of all probes
KEPT = 3  # chosen: for each output


class Errors:
    """One output's errors beside their deviations. Elements without a bound, and exact ones, count as zero."""

    def __init__(self, band: Band, position: int, measure: Measure) -> None:
        own = format_of(measure.got.dtype)
        assert own is not None
        self.position, self.measure, self.true = position, measure, measure.expected
        self.ulp, error = own.ulp(np.abs(self.true)), widen(measure.got) - self.true
        deviation = np.hypot(band.deviation(position), self.ulp / math.sqrt(12))
        self.usable = np.isfinite(error) & np.isfinite(deviation) & (deviation > 0) & np.isfinite(measure.allowance)
        self.deviation = np.where(self.usable, deviation, np.inf)
        self.scores = self.in_deviations(error)
        self.count = int(np.count_nonzero(self.usable & ((self.true != 0) | (error != 0))))

    def in_deviations(self, values: Array) -> Array:
        return finite(np.where(self.usable, values / self.deviation, 0))

    def change(self, results: Sequence[Array]) -> Array:
        """Another run's distance from the true one, in deviations."""
        return self.in_deviations(results[self.position] - self.true)

    @cached_property
    def size(self) -> float:
        """The root mean square of the errors, in deviations."""
        return math.sqrt(dot(self.scores, self.scores) / max(self.count, 1))

    def likeness(self, pattern: Array) -> float:
        """The cosine between the errors and a pattern, both in deviations."""
        lengths = math.sqrt(dot(pattern, pattern) * dot(self.scores, self.scores))
        return dot(pattern, self.scores) / lengths if 0 < lengths < math.inf else 0.0


def dot(first: Array, second: Array) -> float:
    return float(np.vdot(first, second).real)


def errors_of(band: Band, measures: Sequence[Measure]) -> list[Errors]:
    """`measures` are the band's own. Integers have no direction, and neither has a single element."""
    chosen = (each for each in measures if format_of(each.got.dtype) and each.got.size > 1 and not each.is_identical)
    return [Errors(band, band.position_of(each), each) for each in chosen]


@dataclass(frozen=True)
class Sensitivity:
    """A change of one output, and what would bring it about."""

    position: int
    change: Array
    parameter: Parameter


class Derivatives:
    """The reference's derivatives in its parameters, which take a run each. Only those most like the error are kept."""

    def __init__(self) -> None:
        self._kept: list[Sensitivity] | None = None

    @property
    def are_known(self) -> bool:
        return self._kept is not None

    def of(self, band: Band, outputs: Sequence[Errors]) -> list[Sensitivity]:
        if self._kept is None:
            best: dict[int, list[tuple[float, Sensitivity]]] = {each.position: [] for each in outputs}
            for parameter, results in _probed(band):
                for errors in outputs:
                    change = finite(results[errors.position] - errors.true)
                    if np.any(np.abs(change) > 2.0**-44 * np.abs(errors.true)):
                        likeness = abs(errors.likeness(errors.in_deviations(change)))
                        own = [
                            *best[errors.position],
                            (round(likeness, 6), Sensitivity(errors.position, change, parameter)),
                        ]
                        best[errors.position] = sorted(own, key=lambda pair: -pair[0])[:KEPT]
            self._kept = [direction for own in best.values() for _, direction in own]
        return self._kept


def _probed(band: Band) -> Iterator[tuple[Parameter, list[Array]]]:
    """Where there are too many parameters, constants come first, and the rest are spread evenly."""
    census = Probe(band.model)
    band.run(census)
    room = min(MOST_PROBES, max(FEWEST_PROBES, PROBED_ELEMENTS // max(band.elements + 2**12 * band.steps, 1)))
    for kind in ParameterKind:
        parameters = [at for at, each in enumerate(census.kinds) if each == kind]
        chosen = parameters[:: math.ceil(len(parameters) / room)] if parameters and room else []
        room -= len(chosen)
        for probe in (Probe(band.model, at) for at in chosen):
            with suppress(NoJudgement):  # the change can take a step out of its domain
                results = band.run(probe)
                if probe.parameter is not None:
                    yield probe.parameter, results


def itself(errors: Errors) -> Sensitivity:
    return Sensitivity(errors.position, np.where(errors.usable, errors.true, 0), Parameter("it were {}", 1.0))
