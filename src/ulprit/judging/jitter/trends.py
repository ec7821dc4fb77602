"""Small faults that show in many elements. Rounding is nearly unbiased, and a mistake has a direction."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from scipy.special import stdtrit

from ulprit.errors import NoJudgement
from ulprit.judging.jitter.band import Band
from ulprit.judging.jitter.directions import MOST_PROBES, Derivatives, Errors, Sensitivity, dot, errors_of, itself
from ulprit.judging.jitter.fit import ONE_DIRECTION
from ulprit.judging.jitter.runs import REALLY_ROUNDED, Biased, Ranked, Scattered
from ulprit.numerics.arithmetic import Drift
from ulprit.numerics.ball import distance
from ulprit.numerics.comparison import Comparison, Measure
from ulprit.numerics.error_shape import ENOUGH_ELEMENTS, ENOUGH_FOR_A_FACTOR
from ulprit.numerics.formats import Array, format_of, widen
from ulprit.numerics.noise import finite
from ulprit.numerics.spread import FALSE_ALARMS, MOST_RUNS

# Chosen. An error below this many deviations in each element may be what a rounding swallows, however many elements
# have it.
LEAST_DEVIATIONS = 0.75
# Chosen. Derivatives take a run each, so the errors first have to be this large, in deviations. Hand-written code gets
# them wherever they could show anything. A compiler's, of which every call is judged, only where it errs beyond the
# jitter.
PROBED_FROM, COMPILED_PROBED_FROM = LEAST_DEVIATIONS / 2, 1.25
# Chosen: of the allowance, or about half of `LEAST_DEVIATIONS`: below it a compiler's code is not tested.
LEAST_EXCESS = 0.04
BIASED_RUNS, SCATTERED_RUNS, FEWEST_RUNS = 20, 96, 8  # chosen: time against the width of a direction's limit
LINES = 3  # chosen: rows, and as many columns: those that look worst are tested
NO_EFFECT = 2.0**-40  # chosen: deviations: a probe that moves the elements less gives no direction
ROUGH = 2 / 3  # chosen: by the band's first few runs, a statistic may seem only this share of what it is
MASKING = 64  # chosen: a float that changes by this factor has been masked or kept

Index: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True)
class Trend:
    """An error that no element shows by itself. The measure's allowance is each element's share of the limit."""

    measure: Measure
    summary: str


class _Test:
    """The projection |Σd·z| / Σ|d| of some elements' errors z on a direction d, both in deviations."""

    def __init__(self, errors: Errors, direction: Sensitivity, index: Index) -> None:
        self.errors, self.index, self._parameter = errors, index, direction.parameter
        pattern = finite(direction.change[index] / errors.deviation[index])
        self._weight = float(np.sum(np.abs(pattern)))
        self._pattern = pattern / (self._weight if self._weight > NO_EFFECT else np.inf)
        self.found = abs(dot(self._pattern, errors.scores[index]))
        # Storing may round every element the same way.
        self.bias = self.storing = dot(np.abs(self._pattern), errors.ulp[index] / errors.deviation[index]) / 2
        self.jumps, self.scatter = 0.0, list[float]()

    def of(self, results: Sequence[Array]) -> float:
        """The same projection of another run's errors."""
        errors = self.errors
        if results[errors.position].shape != errors.true.shape:
            raise NoJudgement("its shape depends on rounding")
        change = (results[errors.position][self.index] - errors.true[self.index]) / errors.deviation[self.index]
        return abs(dot(self._pattern, finite(change)))

    def limit(self, directions: int) -> float:
        """Half of the false alarms are allowed to the whole, and half to its lines."""
        lines = 1 if self.index == (...,) else 2 * self.errors.true.size / ENOUGH_ELEMENTS
        quantile = -float(stdtrit(SCATTERED_RUNS, FALSE_ALARMS / 4 / directions / lines))
        return max(
            LEAST_DEVIATIONS, self.bias + quantile * math.sqrt(np.mean(np.square(self.scatter))) + 2 * self.jumps
        )

    @property
    def change(self) -> str:
        scores = self.errors.scores[self.index]
        return self._parameter.changed_by(dot(self._pattern, scores) / dot(self._pattern, self._pattern) / self._weight)

    def trend(self, directions: int) -> Trend:
        errors, measure, limit = self.errors, self.errors.measure, self.limit(directions)
        allowance = np.array(measure.allowance)
        allowance[self.index] = np.minimum(allowance, limit * errors.deviation)[self.index]
        place = ", ".join(":" if isinstance(each, slice) else str(each) for each in self.index)
        subject = measure.name + ("" if self.index == (...,) else f"[{place}]")
        summary = f"{subject} errs as if {self.change}, which is more than rounding can add up to"
        return Trend(replace(measure, allowance=allowance), summary)


def _axes(errors: Errors) -> list[int]:
    """Those along which rows and columns run, where there are several of them and they are long enough."""
    shape = errors.true.shape
    return [axis for axis in range(len(shape))[-2:] if ENOUGH_ELEMENTS <= shape[axis] < errors.true.size]


def _worst_lines(figures: Array, axis: int) -> Iterator[Index]:
    for flat in np.argpartition(figures, -min(LINES, figures.size), None)[-LINES:]:
        place = [int(each) for each in np.unravel_index(flat, figures.shape)]
        yield (*place[:axis], slice(None), *place[axis:])


def _tests(band: Band, outputs: list[Errors], derivatives: Derivatives) -> Iterator[_Test]:
    least = COMPILED_PROBED_FROM if band.model.is_compiled else PROBED_FROM
    probed = derivatives.of(band, outputs) if any(each.size > least for each in outputs) else []
    for errors in outputs:
        if np.max(np.abs(errors.scores)) <= ROUGH * LEAST_DEVIATIONS:
            continue
        for direction in (itself(errors), *(each for each in probed if each.position == errors.position)):
            yield _Test(errors, direction, (...,))
            pattern = errors.in_deviations(direction.change)
            products, sizes = (np.conj(pattern) * errors.scores).real, np.abs(pattern)
            for axis in _axes(errors):
                leanings = np.nan_to_num(np.abs(products.sum(axis)) / sizes.sum(axis))
                yield from (_Test(errors, direction, index) for index in _worst_lines(leanings, axis))


def _beyond_bias(band: Band, tests: list[_Test], share: float) -> list[_Test]:
    for run in range(1, BIASED_RUNS + 2):
        tests = [each for each in tests if each.found > share * max(LEAST_DEVIATIONS, each.bias)]
        if not tests or run > BIASED_RUNS:
            break
        results = band.run(Biased(band.model, run))
        for test in tests:
            test.bias = max(test.bias, test.of(results))
    return tests


def _beyond_chance(band: Band, tests: list[_Test], directions: int) -> list[_Test]:
    """Few runs may misjudge a limit by about 1.5/√runs of it, so more are made only for what is that close to it."""
    for run in range(1, SCATTERED_RUNS + 1):
        if not tests:
            break
        results = band.run(Scattered(band.model, run))
        for test in tests:
            test.scatter.append(test.of(results))
        if run % FEWEST_RUNS == 0:
            share = 1 if run == SCATTERED_RUNS else 1 - 1.5 / math.sqrt(run)
            tests = [each for each in tests if each.found > share * each.limit(directions)]
            if clear := [each for each in tests if share**2 * each.found > each.limit(directions)]:
                return clear
    return tests


def _may_lean(measure: Measure) -> bool:
    """A quick look: whether some row or column errs beyond its last rounding, on average over its elements."""
    if measure.is_identical or (own := format_of(measure.got.dtype)) is None:
        return False
    excess = finite((measure.error - own.ulp(measure.expected) / 2) / measure.allowance)
    axes = [axis for axis in range(excess.ndim)[-2:] if excess.shape[axis] >= ENOUGH_ELEMENTS]
    if excess.size <= 1:
        return False
    return any(np.max(mean) > LEAST_EXCESS for mean in [excess.mean(axis) for axis in axes] or [excess.mean()])


def trend(band: Band, comparison: Comparison, derivatives: Derivatives) -> Trend | None:
    """Where, if anywhere, errors that each fit the band add up to more than rounding can.

    The error is projected on the result itself and on its derivatives, as a whole and in single rows and columns.
    A projection's limit is the largest that runs with lawful bias give, plus t times the root mean square of those
    that runs without bias give, plus twice the largest that jumps give. t is Student's quantile for a chance of 10⁻⁶
    over all projections. Over N elements that have no error in common, the second term falls as 1/√N.

    It does not hold for code with far more biased steps than its reference, nor where the band does not.
    """

    def suspects(share: float) -> list[_Test]:
        return _beyond_bias(band, list(_tests(band, errors_of(band, comparison.measures), derivatives)), share)

    if band.model.drift is Drift.OF_ALL:  # that has a direction itself
        return None
    if band.model.is_compiled and not any(map(_may_lean, comparison.measures)):
        return None
    directions = min(MOST_PROBES, 4 * band.steps) + len(comparison.measures)
    try:
        if band.runs < MOST_RUNS and not suspects(ROUGH):
            return None
        band.grow(MOST_RUNS)
        tests = _beyond_chance(band, suspects(1), directions)
        for results in band.jumping() if tests else ():
            for test in tests:
                test.jumps = max(test.jumps, test.of(results))
    except NoJudgement:  # lawful errors take a step out of its domain, so there is no limit
        return None
    beyond = [each for each in tests if each.found > each.limit(directions)]
    # A fault of the whole shows in its lines too, and is told as what it is.
    worst = max(
        beyond, key=lambda each: (each.index == (...,), round(each.found / each.limit(directions), 2)), default=None
    )
    return None if worst is None else worst.trend(directions)


def leaning(band: Band, measure: Measure, derivatives: Derivatives) -> str | None:
    """The one changed number that accounts for nearly all of the error, by more than lawful bias and storing do.

    Chance may add the rest, so it accuses nobody. But chance would also show beside that one direction, unless it is
    a factor of only a few rows, each of which may share one rounding.
    """
    errors = next(iter(errors_of(band, [measure])), None)
    if errors is None or errors.size <= LEAST_DEVIATIONS or np.unique(errors.true).size < ENOUGH_ELEMENTS:
        return None
    own = [itself(errors), *(each for each in derivatives.of(band, [errors]) if each.position == errors.position)]
    alike = [each for each in own if abs(errors.likeness(errors.in_deviations(each.change))) > ONE_DIRECTION]
    if math.prod(errors.true.shape[:-1]) < ENOUGH_FOR_A_FACTOR and any(each is own[0] for each in alike):
        return None
    with suppress(NoJudgement):
        tests = _beyond_bias(band, [_Test(errors, each, (...,)) for each in alike], 1)
        return next((each.change for each in tests if each.found > each.bias + each.storing), None)
    return None


def jumps_together(band: Band, measure: Measure) -> bool:
    """Whether a result's jumps are in all over twice those of any lawful run.

    Each element may jump to the end of its band, but rounding takes few that far. The runs truncate, round, jitter,
    or let others win ties. An integer's jump is its distance, and a float's counts once where it is masked or kept.
    It needs enough of them for their sum to be steady, and does not hold where one rounding moves them all.
    """
    own_format, model, true = format_of(measure.got.dtype), band.model, measure.expected
    usual = np.median(np.abs(true[true != 0])) if own_format and np.any(true) else 0.0  # a tail may vanish far below it

    def jumps(values: Array) -> Array:
        own, other = np.abs(values), np.abs(true)
        if own_format is None:
            return distance(values, true)
        return np.asarray(np.maximum(own, other) > MASKING * np.minimum(own, other) + own_format.u * usual)

    found = jumps(widen(measure.got))
    if not (own_format is None or band.may_jump) or np.count_nonzero(found) < ENOUGH_ELEMENTS:
        return False
    runs = (kind(model, run) for run in range(1, REALLY_ROUNDED + 1) for kind in (Biased, Scattered))
    with suppress(NoJudgement):
        results = (band.run(each)[band.position_of(measure)] for each in (*runs, Ranked(model, 1), Ranked(model, -1)))
        return all(np.sum(found) > 2 * np.sum(jumps(each)) for each in results)
    return False
