"""A radius around a reference's true run, from its jittered ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, reduce
from itertools import takewhile

import numpy as np
from scipy.special import stdtrit

from ulprit.errors import NoJudgement
from ulprit.judging.jitter.runs import (
    REALLY_ROUNDED,
    Biased,
    Drifted,
    Edges,
    Flipped,
    Pushed,
    Ranked,
    Repicked,
    Sized,
    Tainted,
    Tamed,
    Watching,
)
from ulprit.numerics.arithmetic import Arithmetic, Drift
from ulprit.numerics.ball import Ball, distance
from ulprit.numerics.comparison import Comparison, Measure, measure
from ulprit.numerics.error_shape import usual_size
from ulprit.numerics.formats import FLOAT32, Array, format_of, is_float, widen
from ulprit.numerics.noise import Evaluation, Model, Noise, finite
from ulprit.numerics.spread import FALSE_ALARMS, FEWEST_RUNS, MOST_RUNS, UNKNOWN, Spread
from ulprit.rules.call import Output

MIRRORED_PAIRS, GAIN = 8, 4.0  # chosen: pairs of runs, and how many times the usual noise they have
WATCHED_RUNS, PUSHED_PAIRS, REPICKED_RUNS = 16, 8, 8  # chosen: time against the chance to miss a jump


class Band(Spread):
    """A `Spread` that also covers jumps. Runs are added until a result fits, or misfits by their own quantile.

    Comparisons, argmax and floor jump. The input of each such step gets a band of its own, and in further runs every
    element is pushed to both of its ends, so each jump within reach is taken. Twice the largest change is added to
    the radius. Jumps inside other steps are found by pairs of runs with four times the noise, in opposite directions:
    a smooth function's deviations cancel, and what is left counts likewise. An input does not jump, nor does
    what `Tainted` finds to be computed exactly.

    A loop that adds one constant rounds the same way in every turn. So the error of a run that really rounds each step
    is added too.

    An integer lies between the lowest and the highest answer of all these runs. Ties can have more winners than there
    are runs, so one that depends on a pick, and has been seen to change, may be any index.

    The band does not hold where a kernel uses another formula than its reference, with
    cancellation that the reference lacks, or where all roundings of a long sum go one way.
    """

    def __init__(self, evaluate: Evaluation, model: Model) -> None:
        super().__init__(evaluate, model)
        self._nearest: list[Array] = [np.asarray(np.inf) for _ in self.values]  # the least of the deviations
        self._jumps: list[Array] | None = None
        self._outputs: Sequence[Output] = ()
        self._answers = {
            at: (each, each) for at, each in enumerate(self.values) if each is not None and not is_float(each)
        }
        self._seen: dict[int, list[Array]] = {at: [] for at in self._answers}
        if self._true_run.edges and self.steps:
            with np.errstate(all="ignore"):
                self.model = replace(model, exact=self._exact_operands())

    def _exact_operands(self) -> dict[int, Array]:
        tainted, edges = Tainted(self.model), Edges()
        with suppress(NoJudgement, ValueError):  # NaN is outside some steps' domains
            self._evaluate(tainted)
        if not tainted.clean:
            return {}
        with suppress(NoJudgement):
            self._evaluate(Watching(self.model, 0, edges))
        # A step like nan_to_num removes the NaN, but does not restore the value.
        pairs = takewhile(lambda pair: np.array_equal(*pair), zip(tainted.clean, edges.true, strict=False))
        return {at: true for at, (_, true) in enumerate(pairs)}

    def _add(self, results: list[Array]) -> list[Array]:
        gaps = super()._add(self._noted(results))
        self._nearest = list(map(np.minimum, self._nearest, gaps))
        return gaps

    def _noted(self, results: list[Array]) -> list[Array]:
        for at, (low, high) in self._answers.items():
            ends = (-np.inf, np.inf) if results[at] is UNKNOWN else (results[at], results[at])
            self._seen[at].append(results[at].copy())
            self._answers[at] = np.minimum(low, ends[0]), np.maximum(high, ends[1])
        return results

    @cached_property
    def _edges(self) -> Edges:
        edges = Edges()
        for run in range(WATCHED_RUNS + 1):
            with suppress(NoJudgement):
                self.run(Watching(self.model, run, edges))
            if not edges.true:
                break
        unmoved = frozenset(at for at, each in enumerate(edges.squares) if not np.any(each))
        self.model = replace(self.model, unmoved=unmoved)
        return edges

    @property
    def may_jump(self) -> bool:
        """Whether a rounded value enters a comparison or a pick."""
        return bool(self.steps) and self._true_run.edges > len(self.model.exact)

    def depends_on_signs(self, measure: Measure) -> bool:
        """Whether an output is finite, and other signs of a factorisation's vectors change it beyond its allowance.

        Its sizes need not fit either, since the vectors of a null space are free too.
        """
        for period in (1, 2) if np.isfinite(measure.error[measure.wrong]).all() else ():
            with suppress(NoJudgement):
                gaps = self.gaps(self.run(flipped := Flipped(self.model, period)))
                if not flipped.has_flipped or np.any(gaps[self.position_of(measure)] > measure.allowance):
                    return flipped.has_flipped
        return False

    @property
    def has_edges(self) -> bool:
        """Whether any value, rounded or not, enters a comparison or a pick."""
        return bool(self._edges.true)

    def tamed(self) -> list[Array]:
        """Results of tamed arithmetic, with the true masks, picks and turns of loops."""
        return self.run(Tamed(replace(self.model, exact=dict(enumerate(self._edges.true)))))

    def jumping(self) -> Iterator[list[Array]]:
        """Results that differ from the true ones by jumps, and by little else."""
        elements = sum(each.size for each in self._edges.true)
        reach = -float(stdtrit(WATCHED_RUNS, FALSE_ALARMS / 2 / max(elements, 1)))
        for run in range(1, PUSHED_PAIRS + 1) if elements else ():
            for sign in (1, -1):
                with suppress(NoJudgement):
                    yield self.run(Pushed(self.model, run, self._edges, sign * reach))
        for way in (1, -1) if elements else ():
            with suppress(NoJudgement):
                yield self.run(Ranked(self.model, way))
        for way in (1, -1) if self.model.drift is Drift.OF_ALL else ():  # too far for a linear estimate, as in 1/x
            with suppress(NoJudgement):
                yield self.run(Drifted(self.model, way))
        for run in range(MOST_RUNS + 1, MOST_RUNS + 1 + MIRRORED_PAIRS):
            with suppress(NoJudgement):  # so much noise can take a step out of its domain
                one = [each.copy() for each in self.run(Noise(self.model, run, GAIN))]
                other = self._noted(self.run(Noise(self.model, -run, GAIN)))
                yield [
                    UNKNOWN if true is None or a.shape != b.shape else _uncancelled(a, b, true)
                    for a, b, true in zip(one, other, self.values, strict=True)
                ]

    def _look_for_jumps(self) -> None:
        self._jumps = [np.zeros(()) for _ in self.values]
        with suppress(NoJudgement):  # half, since jumps count twice
            self._jumps = [gap / 2 for gap in self.gaps(self._noted(self.run(Biased(self.model, REALLY_ROUNDED))))]
        for results in map(self._noted, self.jumping()):
            self._jumps = [np.maximum(jump, gap) for jump, gap in zip(self._jumps, self.gaps(results), strict=True)]

    @cached_property
    def _indices(self) -> dict[int, tuple[float, float]]:
        """The range of each integer output that depends on a pick."""
        found = {}
        for run in range(1, REPICKED_RUNS + 1):
            with suppress(NoJudgement):
                gaps = self.gaps(self.run(noise := Repicked(self.model, run)))
                if not noise.shapes:
                    break
                longest = max(max(shape, default=1) for shape in noise.shapes)
                for at, (low, high) in self._answers.items():
                    if np.any(gaps[at]):
                        count = longest if np.max(high) < longest else max(map(math.prod, noise.shapes))
                        found[at] = min(float(np.min(low)), 0), max(float(np.max(high)), count - 1)
        return found

    def _beyond_the_answers(self, position: int, got: Array) -> Array:
        """Elements that have changed in some run, though never as far as this."""
        low, high = self._answers[position]
        return np.asarray((low < high) & ((got < low) | (got > high)))

    def _integers(self, position: int, got: Array, value: Array) -> Ball:
        """The radius is that on the result's side."""
        low, high = self._answers[position]
        if got.shape != value.shape or np.array_equal(low, high):
            return Ball(value)
        beyond = self._beyond_the_answers(position, got)
        if self._jumps is not None and beyond.any() and position in self._indices:
            low, high = (np.where(beyond, *pair) for pair in zip(self._indices[position], (low, high), strict=True))
        return Ball(value, np.where(got > value, distance(high, value), distance(low, value)))

    def _picks_other_indices(self, position: int, measure: Measure) -> bool:
        """Whether most indices that differ from the true ones have won in no run."""
        if position not in self._indices:
            return False
        if self._jumps is None:
            self._look_for_jumps()
        is_seen = reduce(np.logical_or, (each == measure.got for each in self._seen[position]), np.False_)
        differs = measure.error > 0
        return bool(np.count_nonzero(differs & ~is_seen) > np.count_nonzero(differs) / 2)

    def is_blind(self, measure: Measure) -> bool:
        """Whether it means nothing that an output fits: zeros would too, or most of its elements have no bound.

        The same goes if any element without a bound has fewer than half of its digits right.
        A bound as large as the usual element is none, unless the output is in fact near the truth: its errors are below
        half of that size. An output that equals the true one needs no bound. Nor does a true result that is nearly
        zero: below its format's normal range, or so small that half of the digits have cancelled. That is below √u
        times both the size of the inputs, and its own size in a run where nothing cancels.
        """
        if measure.matches:
            return False
        position, own = self.position_of(measure), format_of(measure.got.dtype)
        if position in self._answers:
            low, high = self._answers[position]
            if np.mean(low < high) > 1 / 2 and self._beyond_the_answers(position, widen(measure.got)).any():
                return True
            if self._picks_other_indices(position, measure):
                return True
            return bool(np.any(measure.expected) and np.all((low <= 0) & (high >= 0)))
        if np.mean(np.isinf(measure.allowance)) > 1 / 2:
            return True
        size = usual_size(measure)
        if own is None or size < own.smallest_normal:
            return False
        is_far = np.sqrt(np.mean(np.square(finite(measure.error) / size))) > 1 / 2
        is_loose = could_be_zeros(measure) or (is_far and np.mean(measure.allowance >= size) > 1 / 2)
        if not (is_loose or self._strays_unbounded(measure, own.u, size)):
            return False
        sized, uncancelled = Sized(self.model), 0.0
        with suppress(NoJudgement, ValueError):  # so much noise can take a step out of its domain
            uncancelled = usual_size(replace(measure, expected=self.run(sized)[position]))
        return size > math.sqrt(max(own.u, sized.u)) * min(sized.size, uncancelled)

    def _strays_unbounded(self, measure: Measure, u: float, usual: float) -> bool:
        """An element has no bound either if every run loses most of it, as after an overflow."""
        sizes = np.maximum(np.abs(finite(measure.expected)), usual)
        position, strays = self.position_of(measure), measure.error > math.sqrt(u) * sizes
        while self.steps and np.any(strays & (self._nearest[position] > sizes / 2)):
            if self.runs >= MOST_RUNS:
                return True
            self.grow(2 * self.runs)
        return bool(np.any(strays & np.isinf(measure.allowance)))

    def fits_each(self, measure: Measure) -> bool:
        """Whether an output also fits where each element has only its own deviation, and not its row's."""
        self.grow(MOST_RUNS)
        own = format_of(measure.got.dtype)
        radius = self._quantile(MOST_RUNS) * self._spreads[self.position_of(measure)] / np.sqrt(self.runs)
        return not np.any(measure.error > radius + (own.ulp(np.abs(measure.expected)) if own else 0.0))

    def position_of(self, measure: Measure) -> int:
        """Among the outputs that it was last settled with."""
        return [each.name for each in self._outputs].index(measure.name)

    def is_gradient(self, measure: Measure) -> bool:
        return self._outputs[self.position_of(measure)].is_gradient

    def expected(self, position: int, got: Array) -> Ball:
        value = self.values[position]
        assert value is not None
        radius = self.radius(position)
        if self._jumps is not None:
            radius = radius + 2 * self._jumps[position]
        if self.model.flushes and (own := format_of(got.dtype)):
            radius = radius + own.smallest_normal
        if not (self.steps or np.any(radius)):  # only then is a float64 reference known to be the truth
            return Ball(value)
        return Ball(value, radius) if is_float(value) else self._integers(position, widen(got), value)

    def _as_moved(self, position: int, got: Array) -> Array | None:
        """Compiled code that only moves or picks elements has no last rounding either, though it may flush."""
        value, own = self.values[position], format_of(got.dtype)
        if not self.model.is_compiled or self.steps or (self._jumps and np.any(self._jumps[position])):
            return None
        if own is None or value is None or value.shape != got.shape or not own.holds(value).all():
            return None
        is_tiny = np.maximum(np.abs(value), np.abs(widen(got))) < own.smallest_normal * self.model.flushes
        return np.where(is_tiny, widen(got), value)

    def _compare(self, outputs: Sequence[Output]) -> Comparison:
        measures = []
        for position, (output, value) in enumerate(zip(outputs, self.values, strict=True)):
            if value is not None and (got := output.value) is not None:
                moved = self._as_moved(position, got)
                with Arithmetic.sound(format_of(got.dtype) or FLOAT32).applied():
                    expected = self.expected(position, got) if moved is None else moved
                    measures.append(measure(output.name, got, expected, output.before))
        return Comparison(measures)

    def settle(self, outputs: Sequence[Output], with_jumps: bool = True) -> Comparison:
        """The outputs against the band, with as many runs as it takes to be sure."""
        self._outputs = outputs
        with np.errstate(all="ignore"):
            self.grow(FEWEST_RUNS)
            while not (comparison := self._compare(outputs)).fits:
                worst = float(np.max(comparison.worst.ratio))
                if self.runs < MOST_RUNS and worst <= self._quantile(self.runs) / self._quantile(MOST_RUNS):
                    self.grow(2 * self.runs)
                elif with_jumps and self._jumps is None:
                    self._look_for_jumps()
                else:
                    break
        return comparison


def could_be_zeros(measure: Measure) -> bool:
    return bool(measure.got.size and np.all(np.abs(widen(measure.expected)) <= measure.allowance))


def misfits_only_at_poles(measure: Measure) -> bool:
    """Whether each misfit is infinite, where the truth is far above the median and rounding could flip its sign."""
    sizes = np.abs(widen(measure.expected))
    is_pole = np.isinf(widen(measure.got)) & (measure.allowance > 2 * sizes) & np.isfinite(sizes)
    return not np.any(measure.wrong) or not np.any(measure.wrong & ~(is_pole & (sizes > 4 * np.median(finite(sizes)))))


def _uncancelled(one: Array, other: Array, true: Array) -> Array:
    """The true result plus the deviations of two mirrored runs."""
    if not is_float(one):
        return np.asarray(np.where(one == true, other, one))
    return np.asarray(np.where(np.isfinite(true), one + (other - true), (one + other) / 2))
