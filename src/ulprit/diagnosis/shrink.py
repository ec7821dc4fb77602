"""Makes a failing trial simpler while the same failure persists.

Simpler means, in this order: fewer arrays in a list; synthetic values before the program's, and among those
ones, signs, small integers, then normal values; no shared memory and no unusual layout; fewer elements.
Every step is kept only if the result has been seen to fail, so the best trial fails at any time.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from ulprit.diagnosis import values
from ulprit.diagnosis.dimensions import Dimension, find_dimensions
from ulprit.diagnosis.lab import Lab
from ulprit.diagnosis.sizes import TRIVIAL, Scan
from ulprit.diagnosis.trial import Operand, Trial

SMALL = 8  # the size to which dimensions are cut in the first, coarse step
COARSE_FROM = 2**14  # elements


@dataclass
class Shrinker:
    lab: Lab
    best: Trial
    scans: list[Scan] = field(default_factory=list)
    merged: list[Dimension] = field(default_factory=list)  # these stand for a product of sizes

    def shrink(self) -> None:
        subject = self.lab.subject
        if subject.may_resize:
            self._shorten_lists()
        # A statistical test loses its power with size, so a smaller trial would only hide the fault.
        with self.lab.share(0.3):
            dimensions = (
                [] if subject.is_random or not subject.may_resize else find_dimensions(self.best, self.lab.is_valid)
            )
        originals = {each: each.size_in(self.best) for each in dimensions}
        with self.lab.share(0.4):
            if self.best.elements > COARSE_FROM:
                self._first_of(self._coarse_cuts(dimensions))
        with self.lab.share(0.4):
            self._simplify_values()
            self._simplify_memory()
        self._scan(originals)
        self._simplify_values()
        self._simplify_memory()

    def _first_of(self, trials: Iterable[Trial]) -> bool:
        found = next((trial for trial in trials if trial != self.best and self.lab.shows(trial)), None)
        if found is not None:
            self._adopt(found)
        return found is not None

    def _adopt(self, trial: Trial) -> None:
        """A simpler trial may fail more rarely, and later repeats have to allow for that."""
        earlier, rate, outcome = self.best, self.lab.rate, self.lab.outcome(trial)
        self.best = trial
        if trial != earlier and (rate is None or outcome.runs * rate.low > 3):
            with self.lab.share(0.2):
                if not self.lab.measure_rate(trial).failures:
                    self.best, self.lab.rate = earlier, rate

    def _shorten_lists(self) -> None:
        while self._first_of(_shorter_lists(self.best)):
            pass

    def _coarse_cuts(self, dimensions: list[Dimension]) -> Iterator[Trial]:
        """All dimensions cut at once, then all but one, and so on: most faults need few of them large."""
        large = [each for each in dimensions if each.size_in(self.best) > SMALL]
        for count in range(min(len(large), 3)):
            for kept in itertools.combinations(large, count):
                trial = self.best
                for each in large:
                    if not any(set(each.slots) & set(other.slots) for other in kept):
                        trial = each.resized(trial, min(SMALL, each.size_in(trial)))
                yield trial

    def _simplify_values(self) -> None:
        options = {
            memory: self._fills(members[0]) for memory, members in self.best.memories.items() if members[0].fill is None
        }
        # Sums need all factors at once to be whole numbers, and one pass is quicker than one for each operand.
        floats = [memory for memory in options if self.best.memories[memory][0].is_float]
        shared = (
            [fill for fill in options[floats[0]] if all(fill in options[each] for each in floats)] if floats else []
        )
        if len(floats) > 1:
            self._first_of(self.best.changed(lambda each: each.memory in floats, fill=fill) for fill in shared)
        for memory, fills in options.items():
            if self.best.memories[memory][0].fill is None:
                self._first_of(self.best.with_fill(memory, fill) for fill in fills)

    def _fills(self, operand: Operand) -> list[str]:
        subject = self.lab.subject
        fills = values.candidates(operand, subject.values[operand.name], subject.dislikes_ties)
        return [fill for fill in fills if not (subject.is_derivative and fill in (*values.WHOLE_NUMBERS, values.ZEROS))]

    def _simplify_memory(self) -> None:
        for name in [each.name for each in self.best.operands]:
            if self.best.memories[self.best.operand(name).memory][0].name != name:
                self._first_of([self.best.unshared(self.best.operand(name))])
            operand = self.best.operand(name)
            if not all(each.is_twin_of(operand) for each in self.best.memories[operand.memory]):
                continue
            if not operand.is_contiguous:
                self._first_of([self.best.with_view(operand, pattern=None)])
            operand = self.best.operand(name)
            self._first_of(self.best.with_view(operand, offset=offset) for offset in range(min(2, operand.offset)))

    def _scan(self, originals: dict[Dimension, int]) -> None:
        """One round makes all dimensions small. Those that stay large are then scanned beside the small others."""
        for final in (False, True):
            self.scans = []
            for position, (dimension, original) in enumerate(originals.items()):
                scan = Scan(self.lab, dimension, self.best, original)
                with self.lab.share(max(0.5, 1 / (len(originals) - position)) * (1 if final else 0.7)):
                    self._adopt(scan.search(thorough=final))
                    if final:
                        scan.confirm()
                self.scans.append(scan)
            if not final:
                self._merge_sizes(list(originals))

    def _merge_sizes(self, dimensions: list[Dimension]) -> None:
        """Where only the number of elements matters, one long dimension gives its exact threshold."""
        for first, second in itertools.combinations(dimensions, 2):
            one, other = first.size_in(self.best), second.size_in(self.best)
            if min(one, other) > 1 and one * other > TRIVIAL * SMALL and not set(first.slots) & set(second.slots):
                merged = second.resized(first.resized(self.best, one * other), 1)
                self.merged += [first] * self._first_of([merged])


def _shorter_lists(trial: Trial) -> Iterator[Trial]:
    """Lists of one length go together, as in an optimizer's parameters, gradients and states."""
    lists = [value for _, value in trial.arguments if isinstance(value, tuple)]
    length = max((len(each) for each in lists if each and all(isinstance(item, Operand) for item in each)), default=0)
    parts = [slice(length // 2), slice(length // 2, None), slice(1, None), slice(-1)] if length > 1 else []
    for part in parts:
        arguments = [
            (name, value[part] if isinstance(value, tuple) and len(value) == length else value)
            for name, value in trial.arguments
        ]
        yield replace(trial, arguments=tuple(arguments))
