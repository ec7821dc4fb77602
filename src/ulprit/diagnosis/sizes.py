"""Failure against the size of one dimension, with all else held fixed."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from ulprit.diagnosis.dimensions import Dimension
from ulprit.diagnosis.lab import CHEAP_ELEMENTS, Lab, Outcome
from ulprit.diagnosis.trial import Trial
from ulprit.report.diagnosis import SizePoint, SizeScan

OTHER_VALUES = 6  # sets of values on which a threshold has to hold
TRIVIAL = 2  # most faults need a second element, a second row or a second term
NEIGHBOURS = 8  # sizes tried in place of one that the op does not take


def ladder(largest: int) -> list[int]:
    """Kernels change their path at powers of two, and have tails just beside them."""
    powers = (2**exponent for exponent in range(3, largest.bit_length() + 1))
    rungs = {*range(1, 8), *(rung for power in powers for rung in (power - 1, power, power + 1, power * 3 // 2))}
    return sorted(rung for rung in rungs if rung <= largest)


@dataclass
class Scan:
    lab: Lab
    dimension: Dimension
    trial: Trial
    original: int  # the size in the program's call
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    depends_on_values: bool = False

    def at(self, size: int) -> Trial:
        return self.dimension.resized(self.trial, size)

    def _test(self, size: int) -> Outcome:
        self.outcomes[size] = self.lab.outcome(self.at(size))
        return self.outcomes[size]

    @property
    def wrong(self) -> list[int]:
        return sorted(size for size, outcome in self.outcomes.items() if outcome.is_wrong)

    @property
    def right(self) -> list[int]:
        return sorted(size for size, outcome in self.outcomes.items() if outcome.is_right)

    def search(self, thorough: bool) -> Trial:
        """Returns the smallest trial that shows the failure clearly. Failure need not be monotonic in size."""
        start = self.dimension.size_in(self.trial)
        if not self._test(start).is_wrong:
            return self.trial
        self._test(1)
        self._bisect()
        if thorough:
            ran_out = self.lab.ran_out
            with self.lab.share(0.3):
                self._survey(start)
            self.lab.ran_out = ran_out  # the survey takes whatever time there is
            self._bisect()
        showing = (size for size in self.wrong if self.lab.shows(self.at(size)))
        return self.at(next(showing, start))

    def _bisect(self) -> None:
        """Between the smallest wrong size and the right one below it, first on the ladder and then exactly."""
        while True:
            high = self.wrong[0]
            low = max((size for size in self.right if size < high), default=0)
            untried = [size for size in ladder(high) if low < size and size not in self.outcomes]
            middle = untried[len(untried) // 2] if untried else (low + high) // 2
            nearby = (middle + side * step for step in range(NEIGHBOURS) for side in (1, -1))
            sizes = [size for size in dict.fromkeys(nearby) if low < size < high and size not in self.outcomes]
            if not any(each.is_right or each.is_wrong for each in map(self._test, sizes)) and not untried:
                return

    def _survey(self, start: int) -> None:
        largest = max(start, self.original)
        for size in sorted({*ladder(2 * largest + 1), self.original} - set(self.outcomes)):
            if self.at(size).elements <= max(CHEAP_ELEMENTS, self.trial.elements) or size == self.original:
                self._test(size)

    def confirm(self) -> None:
        """A threshold is one only if other values have it too: one rare value also needs a long array to occur."""
        first = self.wrong[0] if self.wrong else 0
        below = max((size for size in self.right if size < first), default=0)
        if first <= TRIVIAL or not below:
            return
        seeds = range(self.trial.seed + 1, self.trial.seed + 1 + OTHER_VALUES)
        runs = math.ceil(self.lab.repeats / OTHER_VALUES)
        spared = sum(self.lab.outcome(replace(self.at(first), seed=seed)).is_right for seed in seeds)
        struck = any(self.lab.outcome(replace(self.at(below), seed=seed), runs).is_wrong for seed in seeds)
        self.depends_on_values = struck or spared > OTHER_VALUES // 2

    @property
    def threshold(self) -> int | None:
        """The smallest wrong size, if smaller ones are right whatever the values."""
        first = self.wrong[0] if self.wrong else 0
        return (
            first
            if first > TRIVIAL and any(size < first for size in self.right) and not self.depends_on_values
            else None
        )

    def triggers(self) -> list[str]:
        first = self.threshold
        spared = [size for size in self.right if self.wrong and size > self.wrong[0]]
        if self.depends_on_values or not (first or spared):
            return []
        parts = []
        if first:
            below = max(size for size in self.right if size < first)
            gap = "" if below == first - 1 else " (the sizes between were not run)"
            parts.append(f"right up to {below}, wrong {'at' if spared else 'from'} {first}{gap}")
        if spared:
            parts.append(self._irregularity(spared))
        return [f"the size of {self.dimension}: {'; '.join(parts)}"]

    def _irregularity(self, spared: list[int]) -> str:
        wrong, step = self.wrong, math.gcd(*spared)
        if step > 1 and len(spared) > 1 and all(size % step for size in wrong):
            return f"right at multiples of {step}, and wrong at the other sizes tried"
        if len(wrong) > 1 and (step := math.gcd(*wrong)) > 1 and all(size % step for size in spared):
            return f"wrong only at multiples of {step}"
        if spared[0] > wrong[-1]:
            return f"wrong at every size tried up to {wrong[-1]}, and right again from {spared[0]}"
        return f"not monotonic, wrong at {_some(wrong)} but right at {_some(spared)}"

    def result(self) -> SizeScan:
        points = [
            SizePoint(size, outcome.failures or int(outcome.is_hidden), outcome.runs)
            for size, outcome in sorted(self.outcomes.items())
            if outcome.is_wrong or outcome.is_right
        ]
        return SizeScan(str(self.dimension), self.original, points, self.threshold)


def _some(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes[:5])) + (" and more" if len(sizes) > 5 else "")
