"""Failure against the size of one dimension, with all else held fixed."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from ulprit.diagnosis.dimensions import Dimension
from ulprit.diagnosis.experiments import CHEAP_ELEMENTS, CLEAR, Experiments, TrialOutcome
from ulprit.diagnosis.trial import Trial
from ulprit.diagnosis.values import NORMAL
from ulprit.report.diagnosis import SizePoint, SizeScan

OTHER_SEEDS = 5  # chosen: an odd number, of which most must fail at a threshold
CONFIRMED_SIZES = 6  # chosen: right sizes beyond a wrong one that are tried on other values
GRADUAL = 1.2  # chosen: error over allowance at a threshold that is none of the kernel's
TRIVIAL = 2  # chosen: most faults need a second element, a second row or a second term
NEIGHBOURS = 8  # chosen: sizes tried in place of one that the op does not take


def ladder(largest: int) -> list[int]:
    """Kernels change their path at powers of two, and have tails just beside them."""
    powers = (2**exponent for exponent in range(3, largest.bit_length() + 1))
    rungs = {*range(1, 8), *(rung for power in powers for rung in (power - 1, power, power + 1, power * 3 // 2))}
    return sorted(rung for rung in rungs if rung <= largest)


@dataclass
class Scan:
    experiments: Experiments
    dimension: Dimension
    trial: Trial
    original: int  # the size in the program's call
    outcomes: dict[int, TrialOutcome] = field(default_factory=dict)
    threshold: int | None = None  # the smallest wrong size, if smaller ones are right whatever the values
    is_confirmed: bool = False  # there was time for other values
    is_swept: bool = False  # and for the sizes around each power of two
    spared: list[int] = field(default_factory=list)  # larger sizes that are right whatever the values

    def at(self, size: int) -> Trial:
        return self.dimension.resized(self.trial, size)

    def _test(self, size: int) -> TrialOutcome:
        self.outcomes[size] = self.experiments.outcome(self.at(size))
        return self.outcomes[size]

    @property
    def wrong(self) -> list[int]:
        return sorted(size for size, outcome in self.outcomes.items() if outcome.is_wrong)

    @property
    def right(self) -> list[int]:
        return sorted(size for size, outcome in self.outcomes.items() if outcome.is_right)

    @property
    def _below(self) -> int:
        """The largest right size below all wrong ones, or 0."""
        return max((size for size in self.right if self.wrong and size < self.wrong[0]), default=0)

    def search(self, thorough: bool) -> Trial:
        """Returns the smallest trial that shows the failure clearly. Failure need not be monotonic in size."""
        start = self.dimension.size_in(self.trial)
        if not self._test(start).is_wrong:
            return self.trial
        self._test(1)
        self._bisect()
        if thorough:
            with self.experiments.share(0.5):
                self._on_other_values(self._below)  # for `confirm`, ahead of the sweep, which is worth less
            ran_out, self.experiments.ran_out = self.experiments.ran_out, False
            with self.experiments.share(0.3):
                self._sweep(start)
            self.is_swept = not self.experiments.ran_out
            self.experiments.ran_out = ran_out  # the sweep takes whatever time there is
            self._bisect()
            self._try_periods()
            self._find_upper_edge()
        smallest = next((size for size in self.wrong if self.experiments.shows(self.at(size))), start)
        ratios = [each.misfit.ratio for size, each in self.outcomes.items() if each.misfit and size < start]
        if smallest == start and ratios and self.experiments.rate is None:
            self.experiments.clarity = (
                max(ratios) / 2
            )  # a faint failure that can be repeated beats one too large to repeat
            smallest = next(size for size in self.wrong if self.experiments.shows(self.at(size)))
        return self.at(smallest)

    def _bisect(self) -> None:
        """Between the smallest wrong size and the right one below it, first on the ladder and then exactly."""
        while True:
            high = self.wrong[0]
            low = max((size for size in self.right if size < high), default=0)
            if self.experiments.subject.is_imprecise and high - low <= high // 8:
                return  # such an error has no edge to find
            untried = [size for size in ladder(high) if low < size and size not in self.outcomes]
            middle = untried[len(untried) // 2] if untried else (low + high) // 2
            nearby = (middle + side * step for step in range(NEIGHBOURS) for side in (1, -1))
            sizes = [size for size in dict.fromkeys(nearby) if low < size < high and size not in self.outcomes]
            if not any(each.is_right or each.is_wrong for each in map(self._test, sizes)) and not untried:
                return

    def _try_periods(self) -> None:
        """A few sizes may share a factor by chance, as 33, 48 and 63 do. So a period has to predict more."""
        while True:
            groups = self.wrong, [size for size in self.right if size > self.wrong[0]]
            steps = [(sizes[0], math.gcd(*sizes)) for sizes in groups if len(sizes) > 1]
            predicted = {first + each for first, step in steps if step > 1 for each in (1, step // 2, step)}
            if not (untried := sorted(predicted - set(self.outcomes))):
                return
            for size in untried:
                self._test(size)

    def _find_upper_edge(self) -> None:
        while later := [size for size in self.right if size > self.wrong[-1]]:
            middle = (self.wrong[-1] + later[0]) // 2
            if middle in self.outcomes:
                return
            self._test(middle)

    def _sweep(self, start: int) -> None:
        largest = max(start, self.original)
        for size in sorted({*ladder(2 * largest + 1), self.original} - set(self.outcomes)):
            if self.at(size).elements <= max(CHEAP_ELEMENTS, self.trial.elements) or size == self.original:
                self._test(size)

    def confirm(self) -> list[Trial]:
        """Luck with the values can pass for an effect of size: one rare value also needs a long array to occur.

        Returns trials with other values that fail below the supposed threshold.
        """
        first, below = self.wrong[0] if self.wrong else 0, self._below
        if self.experiments.subject.is_imprecise:  # such an error has no edge, and is reported as one that grows
            self.threshold = first if first > TRIVIAL and below else None
            return []
        if first > TRIVIAL and below:
            is_lucky = self._is_wrong_by_luck(first)
            if struck := [trial for trial, outcome in self._on_other_values(below) if outcome.failures]:
                return struck
            others = [outcome for _, outcome in self._on_other_values(below)]
            self.is_confirmed = any(outcome.is_right for outcome in others)
            holds = not is_lucky and not any(outcome.is_wrong for outcome in others)
            self.threshold = first if holds and (self.is_confirmed or self.experiments.ran_out) else None
        later = [size for size in self.right if first and size > first]
        # A faint error may be there at those sizes too, within a wider allowance.
        is_clear = self.experiments.clarity >= CLEAR or self.experiments.subject.misfit is None
        if (
            is_clear
            and self.wrong[-1:] > [TRIVIAL]
            and all(map(self._is_right_on_other_values, later[:CONFIRMED_SIZES]))
            and not (later and any(map(self._is_wrong_by_luck, {first, self.wrong[-1]})))
        ):
            self.spared = later
        return []

    def _is_wrong_by_luck(self, size: int) -> bool:
        """Then the sizes that were right may be so by luck as well."""
        reseeded = (replace(self.at(size), seed=self.trial.seed + step) for step in range(1, 1 + OTHER_SEEDS))
        return sum(self.experiments.outcome(trial).is_right for trial in reseeded) > OTHER_SEEDS // 2

    def _on_other_values(self, size: int) -> list[tuple[Trial, TrialOutcome]]:
        if size < TRIVIAL or self.experiments.subject.is_imprecise:
            return []
        trial = self.at(size)
        own, normal = trial.changed(lambda _: True, fill=None), trial.changed(lambda each: each.is_float, fill=NORMAL)
        others = [
            replace(each, seed=seed) for each in (trial, normal, own) for seed in (trial.seed + 1, trial.seed + 2)
        ]
        return [(each, self.experiments.outcome(each, math.ceil(self.experiments.repeats / 2))) for each in others]

    def _is_right_on_other_values(self, size: int) -> bool:
        outcomes = [outcome for _, outcome in self._on_other_values(size)]
        return any(each.is_right for each in outcomes) and not any(each.is_wrong for each in outcomes)

    @property
    def is_clear(self) -> bool:
        """Whether every right size has been accounted for, so that a plot of them would not mislead."""
        unexplained = (size for size in self.right if size >= TRIVIAL and size not in self.spared)
        return len(self.outcomes) > 1 and all(size < (self.threshold or 0) for size in unexplained)

    @property
    def is_always_wrong(self) -> bool:
        """Small sizes are where a fault is most often absent, so those have to have been run."""
        return self.is_clear and len(self.wrong) > 2 and self.wrong[0] <= TRIVIAL

    def triggers(self, merged: list[Dimension]) -> list[str]:
        """`merged` are the dimensions that were cut to one while this one grew."""
        parts, subject = [], f"the size of {self.dimension}"
        if merged and not all(map(self._trades_with, merged)):
            subject += f", with {' and '.join(map(str, merged))} at 1"
        elif merged:
            names = (f"({each})" if len(each.slots) > 1 else str(each) for each in [self.dimension, *merged])
            least = f"at least {self.threshold}" if self._below + 1 == self.threshold else "enough"
            subject = f"{least} elements, in {' times '.join(names)}"
        if self.threshold is not None:
            first, below, misfit = self.threshold, self._below, self.outcomes[self.threshold].misfit
            text = f"right up to {below}, wrong {'at' if self.spared else 'from'} {first}"
            if self.experiments.subject.is_imprecise or (misfit is not None and misfit.ratio < GRADUAL):
                return [f"{subject}: on the repro's values, the error passes the allowance near {first}"]
            if not self.is_confirmed:
                subject, text = f"perhaps {subject}", f"{text} (tried on one set of values, which may be the cause)"
            parts.append(text + " (nothing is known of the sizes between)" * (below < first - 1))
            parts += ["larger sizes were not swept, and some may be right"] * (not self.is_swept and not self.spared)
        if self.spared:
            parts.append(self._irregularity(self.spared))
        return [f"{subject}: {'; '.join(parts)}"] if parts else []

    def _trades_with(self, other: Dimension) -> bool:
        """Whether the threshold halves where the other size is 2."""
        if self.threshold is None or self._below < TRIVIAL:
            return False
        low, high = (other.resized(self.at(size), 2) for size in (self._below // 2, -(-self.threshold // 2)))
        return self.experiments.outcome(low).is_right and self.experiments.outcome(high).is_wrong

    def doubts(self) -> list[str]:
        if self.threshold is not None or self._below < TRIVIAL or self._below != self.wrong[0] - 1:
            return []
        if self.original <= self._below:  # then it has grown while others shrank
            return []
        edge = f"right up to {self._below} and wrong at {self.wrong[0]}"
        return [f"in {self.dimension} it was {edge}, but other values did not confirm that as a threshold"]

    def _irregularity(self, spared: list[int]) -> str:
        wrong = self.wrong
        if step := _period(spared, wrong):
            return f"right at multiples of {step}, and wrong at the other sizes tried"
        if step := _period(wrong, spared):
            return f"wrong only at multiples of {step}"
        if spared[0] > wrong[-1]:
            span = (
                f"every size tried from {wrong[0]} to {wrong[-1]}"
                if len(wrong) > 1
                else f"no size tried but {wrong[0]}"
            )
            return f"wrong at {span}, and right again from {spared[0]}"
        return f"not monotonic, wrong at {_some(wrong)} but right at {_some(spared)}"

    def result(self) -> SizeScan:
        points = [
            SizePoint(size, outcome.failures or int(outcome.is_hidden), outcome.runs)
            for size, outcome in sorted(self.outcomes.items())
            if outcome.is_wrong or outcome.is_right
        ]
        is_known = self.is_confirmed or self.experiments.subject.is_imprecise  # which is not tried on other values
        return SizeScan(str(self.dimension), self.original, points, self.threshold if is_known else None)


def _period(sizes: list[int], others: list[int]) -> int | None:
    """Of which all these sizes are multiples, the next one too, and none of the others."""
    step = math.gcd(*sizes)
    has_predicted = sizes[0] + step in sizes and sizes[0] + 1 in others
    return step if step > 1 and has_predicted and all(size % step for size in others) else None


def _some(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes[:5])) + (" and more" if len(sizes) > 5 else "")
