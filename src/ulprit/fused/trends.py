"""Small faults that show in many elements. Rounding is nearly unbiased, and a mistake has a direction."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from scipy.special import stdtrit

from ulprit.core.comparison import Comparison, Measure
from ulprit.core.error_shape import ENOUGH_ELEMENTS
from ulprit.core.formats import Array
from ulprit.core.rule import NoJudgement
from ulprit.fused.band import FALSE_ALARMS, MOST_RUNS, Band
from ulprit.fused.directions import MOST_PROBES, Derivatives, Direction, Errors, dot, errors_of, itself
from ulprit.fused.runs import Biased, Scattered

# An error below this many deviations in each element may be what a rounding swallows, however many elements have it.
LEAST_DEVIATIONS = 0.75
# Derivatives take a run each, so the errors first have to be this large, in deviations. Hand-written code gets them
# wherever they could show anything. A compiler's, of which every call is judged, only where it errs beyond the jitter.
PROBED_FROM, COMPILED_PROBED_FROM = LEAST_DEVIATIONS / 2, 1.25
BIASED_RUNS, SCATTERED_RUNS, FEWEST_RUNS = 20, 96, 8
LINES = 3  # rows, and as many columns: those that look worst are tested
ROUGH = 2 / 3  # by the band's first few runs, a statistic may seem only this share of what it is

Index: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True)
class Trend:
    """An error that no element shows by itself. The measure's allowance is each element's share of the limit."""

    measure: Measure
    summary: str


class _Test:
    """One statistic of some elements' errors, in deviations. Its limit grows as runs are added."""

    found: float
    least: float

    def __init__(self, errors: Errors, index: Index) -> None:
        self.errors, self.index = errors, index
        self.bias, self.jumps, self.scatter = 0.0, 0.0, list[Array]()

    def part(self, results: Sequence[Array]) -> Array:
        errors = self.errors
        if results[errors.position].shape != errors.true.shape:
            raise NoJudgement("its shape depends on rounding")
        change = (results[errors.position][self.index] - errors.true[self.index]) / errors.deviation[self.index]
        return self.reduced(np.nan_to_num(change, posinf=0, neginf=0))

    def reduced(self, scores: Array) -> Array:
        """To the vector whose length is the statistic."""
        raise NotImplementedError

    def by_chance(self, chance: float) -> float:
        raise NotImplementedError

    def words(self) -> str:
        raise NotImplementedError

    def limit(self, directions: int) -> float:
        """Half of the false alarms are allowed to the whole, and half to its lines."""
        lines = 1 if self.index == (...,) else 2 * self.errors.true.size / ENOUGH_ELEMENTS
        return max(self.least, self.bias + self.by_chance(FALSE_ALARMS / 2 / directions / lines) + 2 * self.jumps)

    @property
    def subject(self) -> str:
        place = ", ".join(":" if isinstance(each, slice) else str(each) for each in self.index)
        return self.errors.measure.name + ("" if self.index == (...,) else f"[{place}]")

    def trend(self, directions: int) -> Trend:
        measure, limit = self.errors.measure, self.limit(directions)
        allowance = np.array(measure.allowance)
        allowance[self.index] = np.minimum(allowance, limit * self.errors.deviation)[self.index]
        summary = f"{self.subject} {self.words()}: {self.found / limit:.2g} times what rounding can add up to"
        return Trend(replace(measure, allowance=allowance), summary)


class _Projection(_Test):
    """|Σd·z| / Σ|d|, for the error z and a direction d. By chance it is at most t times its root mean square over the
    runs, with Student's t, which falls as 1/√N over N elements that have nothing in common.

    Storing may round every element the same way, so the bias is at least half an ULP.
    """

    def __init__(self, errors: Errors, direction: Direction, index: Index) -> None:
        super().__init__(errors, index)
        pattern = np.nan_to_num(direction.change[index] / errors.deviation[index], posinf=0, neginf=0)
        self._site, self._weight = direction.site, float(np.sum(np.abs(pattern))) or 1.0
        self._pattern = pattern / self._weight
        self.found, self.least = abs(dot(self._pattern, errors.scores[index])), LEAST_DEVIATIONS
        self.bias = dot(np.abs(self._pattern), errors.ulp[index] / errors.deviation[index]) / 2

    def reduced(self, scores: Array) -> Array:
        return np.array([dot(self._pattern, scores)])

    def by_chance(self, chance: float) -> float:
        return -float(stdtrit(SCATTERED_RUNS, chance / 2)) * math.sqrt(np.mean(np.square(self.scatter)))

    def words(self) -> str:
        fitted = dot(self._pattern, self.errors.scores[self.index]) / dot(self._pattern, self._pattern) / self._weight
        return f"errs as if {self._site.changed_by(fitted)}"


class _Size(_Test):
    """The root mean square of one line's errors, whatever their direction.

    Its square is at most tr C + 2·√(x·tr C²) + 2·x·λ but for a chance of e⁻ˣ (Laurent and Massart), where C is the
    covariance over the runs and λ its largest eigenvalue. Code with more steps than its reference errs more in every
    line, so the line also has to stand out among the others.
    """

    def __init__(self, errors: Errors, index: Index, usual: float) -> None:
        super().__init__(errors, index)
        self.found, self.least = _length(self.reduced(errors.scores[index])), max(2.0, 6 * usual)

    def reduced(self, scores: Array) -> Array:
        return np.asarray(scores / math.sqrt(scores.size))

    def by_chance(self, chance: float) -> float:
        runs, x = np.array(self.scatter), -math.log(chance)
        products = (runs @ runs.conj().T).real
        count, trace = len(runs), np.trace(products) / len(runs)
        squares = (np.sum(products**2) - np.sum(np.diag(products) ** 2)) / max(count * (count - 1), 1)
        largest = min(math.sqrt(max(squares, 0.0)), np.linalg.eigvalsh(products)[-1] / count)
        return math.sqrt(trace + 2 * math.sqrt(x * max(squares, 0.0)) + 2 * x * largest)

    def words(self) -> str:
        return "errs far more than the rest"


def _length(vector: Array) -> float:
    return float(np.linalg.norm(vector))


def _axes(errors: Errors) -> list[int]:
    """Those along which rows and columns run, where there are several of them and they are long enough."""
    shape = errors.true.shape
    return [axis for axis in range(len(shape))[-2:] if ENOUGH_ELEMENTS <= shape[axis] < errors.true.size]


def _worst_lines(figures: Array, axis: int) -> Iterator[Index]:
    for flat in np.argpartition(figures, -min(LINES, figures.size), None)[-LINES:]:
        place = [int(each) for each in np.unravel_index(flat, figures.shape)]
        yield (*place[:axis], slice(None), *place[axis:])


def _tests(band: Band, outputs: list[Errors], derivatives: Derivatives) -> Iterator[_Test]:
    least = COMPILED_PROBED_FROM if band.model.floor is None else PROBED_FROM
    probed = derivatives.of(band, outputs) if any(each.size > least for each in outputs) else []
    for errors in outputs:
        if np.max(np.abs(errors.scores)) <= ROUGH * LEAST_DEVIATIONS:
            continue
        for direction in (itself(errors), *(each for each in probed if each.position == errors.position)):
            yield _Projection(errors, direction, (...,))
            pattern = errors.in_deviations(direction.change)
            products, sizes = (np.conj(pattern) * errors.scores).real, np.abs(pattern)
            for axis in _axes(errors):
                leanings = np.nan_to_num(np.abs(products.sum(axis)) / sizes.sum(axis))
                yield from (_Projection(errors, direction, index) for index in _worst_lines(leanings, axis))
        for axis in _axes(errors):
            sizes = np.sqrt(np.mean(np.square(np.abs(errors.scores)), axis))
            usual = float(np.quantile(sizes, 0.75, method="lower"))
            yield from (_Size(errors, index, usual) for index in _worst_lines(sizes, axis))


def _beyond_bias(band: Band, tests: list[_Test], share: float) -> list[_Test]:
    for run in range(1, BIASED_RUNS + 2):
        tests = [each for each in tests if each.found > share * max(each.least, each.bias)]
        if not tests or run > BIASED_RUNS:
            break
        results = band.run(Biased(band.model, run))
        for test in tests:
            test.bias = max(test.bias, _length(test.part(results)))
    return tests


def _beyond_chance(band: Band, tests: list[_Test], directions: int) -> list[_Test]:
    for run in range(1, SCATTERED_RUNS + 1):
        if not tests:
            break
        results = band.run(Scattered(band.model, run))
        for test in tests:
            test.scatter.append(test.part(results))
        if run % FEWEST_RUNS == 0:  # few runs may overestimate the limit, so only what is well inside it is dropped
            share = 1 if run == SCATTERED_RUNS else 1 - 1.5 / math.sqrt(run)
            tests = [each for each in tests if each.found > share * each.limit(directions)]
    return tests


def trend(band: Band, comparison: Comparison, derivatives: Derivatives) -> Trend | None:
    """Where, if anywhere, errors that each fit the band add up to more than rounding can.

    The error is projected on the result itself and on its derivatives, as a whole and in single rows and columns, and
    the size of single rows and columns is taken. A statistic's limit is the largest value that runs with lawful bias
    give it, plus what runs without bias give it by a chance of 10⁻⁶ over all statistics, plus twice what jumps do.

    It does not hold for code with far more biased steps than its reference, nor where the band does not.
    """

    def suspects(share: float) -> list[_Test]:
        return _beyond_bias(band, list(_tests(band, errors_of(band, comparison.measures), derivatives)), share)

    directions = min(MOST_PROBES, 4 * band.steps) + len(comparison.measures)
    try:
        if band.runs < MOST_RUNS and not suspects(ROUGH):
            return None
        band.grow(MOST_RUNS)
        tests = _beyond_chance(band, suspects(1), directions)
        for results in band.jumping() if tests else ():
            for test in tests:
                test.jumps = max(test.jumps, _length(test.part(results)))
    except NoJudgement:  # lawful errors take a step out of its domain, so there is no limit
        return None
    beyond = [each for each in tests if each.found > each.limit(directions)]
    # A fault of the whole shows in its lines too, and is told as what it is.
    worst = max(
        beyond, key=lambda each: (each.index == (...,), round(each.found / each.limit(directions), 2)), default=None
    )
    return None if worst is None else worst.trend(directions)
