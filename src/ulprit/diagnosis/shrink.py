"""Makes a failing trial simpler while the same failure persists.

Simpler means, in this order: fewer arrays in a list; synthetic values before the program's, and among those
ones, signs, small integers, then normal values; no shared memory and no unusual layout; fewer elements.
Every step is kept only if the result has been seen to fail, so the best trial fails at any time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ulprit.containment import clock
from ulprit.diagnosis import values
from ulprit.diagnosis.dimensions import Dimension, find_dimensions
from ulprit.diagnosis.experiments import CHEAP_ELEMENTS, Experiments
from ulprit.diagnosis.sizes import TRIVIAL, Scan
from ulprit.diagnosis.trial import Operand, Trial

Item = TypeVar("Item")
SMALL = 8  # chosen: the size to which dimensions are cut in the first, coarse step
MOST_RESTARTS = 3  # chosen: of a scan, on values that fail at a smaller size
COARSE_FROM = 2**14  # chosen: elements


@dataclass
class Shrinker:
    experiments: Experiments
    best: Trial
    scans: list[Scan] = field(default_factory=list)
    merged: dict[Dimension, list[Dimension]] = field(default_factory=dict)  # one that stands for others too
    shortest_list: int | None = None  # where the number of tensors is a trigger

    def shrink(self) -> None:
        subject = self.experiments.subject
        if subject.may_resize:
            self._shorten_lists()
        # A statistical test loses its power with size, so a smaller trial would only hide the fault.
        with self.experiments.share(0.3):
            dimensions = (
                []
                if subject.is_random or not subject.may_resize
                else find_dimensions(self.best, self.experiments.is_valid)
            )
        originals = {each: each.size_in(self.best) for each in dimensions}
        if self.best.elements > COARSE_FROM:
            with self.experiments.share(0.4 if self.experiments.rate else 0.7):
                cuts = sorted(self._coarse_cuts(dimensions), key=lambda trial: _volume(trial, dimensions))
                if not self._first_of(cuts) and self.experiments.rate is None:  # it may be intermittent
                    self._first_of(cuts, self.experiments.repeats)
        if self.best.elements > 4 * CHEAP_ELEMENTS:  # each other fill would cost as much as all smaller sizes together
            with self.experiments.share(0.4):
                self._scan(originals, final=False)
        if self.experiments.rate is None:
            with self.experiments.share(0.5):
                self.experiments.measure_rate(self.best)
        with self.experiments.share(0.4):
            self._simplify_values(revealing=True)
            self._simplify_memory()
        with self.experiments.share(0.4):
            self._scan(originals, final=False)
            self._merge_sizes(dimensions)
        with self.experiments.share(0.8):  # what has stayed large is now scanned beside small others
            self._scan(originals, final=True)
        self._simplify_values(revealing=False)
        self._simplify_memory()

    def _first_of(self, trials: Iterable[Trial], runs: int | None = None) -> bool:
        found = next((trial for trial in trials if trial != self.best and self.experiments.shows(trial, runs)), None)
        if found is not None:
            self._adopt(found)
        return found is not None

    def _adopt(self, trial: Trial) -> None:
        """A simpler trial may fail more rarely, and later repeats have to allow for that."""
        earlier, rate, outcome = self.best, self.experiments.rate, self.experiments.outcome(trial)
        self.best = trial
        if trial != earlier and (rate is None or outcome.runs * rate.low > 3):
            with self.experiments.share(0.2):
                repeated = self.experiments.measure_rate(trial)
                if repeated.runs and not repeated.failures:
                    self.best, self.experiments.rate = earlier, rate

    def _shorten_lists(self) -> None:
        while self._first_of(_shorter_lists(self.best)):
            pass
        length = _list_length(self.best)
        if length <= TRIVIAL:
            return

        def is_item(each: Operand) -> bool:
            return each.name.endswith("]") and each.is_float and bool(each.shape)

        alike = self.best.changed(is_item, shape=(SMALL,), pattern=None, offset=0)
        if self._first_of(alike.changed(is_item, fill=fill) for fill in (values.ONES, values.NORMAL)):
            while self._first_of(_shorter_lists(self.best)):
                pass
            # All items are alike now, so it is their number that counts.
            shorter = list(_shorter_lists(self.best))
            if shorter and all(self.experiments.outcome(trial).is_right for trial in shorter):
                self.shortest_list = _list_length(self.best)

    def _coarse_cuts(self, dimensions: list[Dimension]) -> Iterator[Trial]:
        """All dimensions cut, or all but one or two, since most faults need few of them large; or all cut less."""
        large = [each for each in dimensions if each.size_in(self.best) > SMALL]
        for count in range(min(len(large), 3)):
            for kept in itertools.combinations(large, count):
                trial = self.best
                for each in large:
                    if not any(set(each.slots) & set(other.slots) for other in kept):
                        trial = each.resized(trial, min(SMALL, each.size_in(trial)))
                yield trial
        for exponent in range(4, max((each.size_in(self.best) for each in large), default=0).bit_length()):
            trial = self.best
            for each in large:
                trial = each.resized(trial, min(2**exponent, each.size_in(trial)))
            yield trial

    def _simplify_values(self, revealing: bool) -> None:
        """Equal values hide a fault at some sizes by luck, so sizes are scanned on `revealing` ones."""
        options = {memory: self._fills(members[0], revealing) for memory, members in self.best.memories.items()}
        # Sums need all factors at once to be whole numbers, and one pass is quicker than one for each operand.
        floats = [memory for memory in options if self.best.memories[memory][0].is_float]
        if len(floats) > 1:
            shared = [fill for fill in options[floats[0]] if all(fill in options[each] for each in floats)]
            self._first_of(self.best.changed(lambda each: each.memory in floats, fill=fill) for fill in shared)
        for memory in options:
            fills = self._fills(self.best.memories[memory][0], revealing)
            self._first_of(self._filled(memory, fill) for fill in fills)

    def _filled(self, memory: str, fill: str) -> Trial:
        """The tensors of a long list are filled alike, so that a script can make them in one line."""
        first = self.best.memories[memory][0]
        argument, bracket, _ = first.name.partition("[")
        if not bracket or not first.is_float or _list_length(self.best) <= TRIVIAL:
            return self.best.with_fill(memory, fill)
        return self.best.changed(lambda each: each.name.startswith(f"{argument}[") and each.is_float, fill=fill)

    def _fills(self, operand: Operand, revealing: bool) -> list[str]:
        """Those that come before its present one."""
        subject = self.experiments.subject
        # Whole numbers show a lost term best, and ones an error that piles up or a wrong scale.
        is_plain_best = subject.factors or subject.is_imprecise or subject.is_random
        distinct = not is_plain_best and (revealing or subject.dislikes_ties)
        fills = values.candidates(operand, subject.values[operand.name], distinct)
        at_kinks = (*values.WHOLE_NUMBERS, values.ZEROS) if subject.is_derivative else ()
        return [fill for fill in itertools.takewhile(lambda fill: fill != operand.fill, fills) if fill not in at_kinks]

    def _simplify_memory(self) -> None:
        for name in [each.name for each in self.best.operands]:
            if self.best.memories[self.best.operand(name).memory][0].name != name:
                self._first_of([self.best.unshared(self.best.operand(name))])
            operand = self.best.operand(name)
            if not self.best.is_one_view(operand.memory):
                continue
            if not operand.is_contiguous:
                self._first_of([self.best.with_view(operand, pattern=None)])
            operand = self.best.operand(name)
            self._first_of(self.best.with_view(operand, offset=offset) for offset in range(min(2, operand.offset)))

    def _scan(self, originals: dict[Dimension, int], final: bool) -> None:
        self.scans = []
        for position, (dimension, original) in enumerate(originals.items()):
            with self.experiments.share(1 if position == len(originals) - 1 else 0.6):
                for _ in range(MOST_RESTARTS):
                    scan = Scan(self.experiments, dimension, self.best, original)
                    self._adopt(scan.search(thorough=final))
                    # Other values that fail at a smaller size are a better start.
                    if not final or not self._first_of(scan.confirm()):
                        break
            self.scans.append(scan)

    def _merge_sizes(self, dimensions: list[Dimension]) -> None:
        """Where only the number of elements matters, one long dimension gives its exact threshold."""
        for first, second in itertools.combinations(dimensions, 2):
            one, other = first.size_in(self.best), second.size_in(self.best)
            if min(one, other) > 1 and one * other > TRIVIAL * SMALL and not set(first.slots) & set(second.slots):
                alone = second.resized(self.best, 1)
                if self.experiments.outcome(alone).is_right and self._first_of([first.resized(alone, one * other)]):
                    self.merged.setdefault(first, []).append(second)


def _volume(trial: Trial, dimensions: list[Dimension]) -> float:
    """About what it costs to run and judge: a multiply-add is far cheaper than an element's way through memory."""
    sizes = sorted(each.size_in(trial) for each in dimensions)
    return trial.elements + math.prod(sizes[-2:]) + math.prod(sizes) / 1000  # the second stands for the result


def _list_length(trial: Trial) -> int:
    lists = [value for _, value in trial.arguments if isinstance(value, tuple)]
    return max((len(each) for each in lists if each and all(isinstance(item, Operand) for item in each)), default=0)


def _shorter_lists(trial: Trial) -> Iterator[Trial]:
    """Lists of one length go together, as in an optimizer's parameters, gradients and states."""
    length = _list_length(trial)
    for cut in (length >> shift for shift in range(1, length.bit_length())):
        for part in (slice(-cut), slice(cut, None)):
            arguments = [
                (name, value[part] if isinstance(value, tuple) and len(value) == length else value)
                for name, value in trial.arguments
            ]
            yield replace(trial, arguments=tuple(arguments))


def fewest(ops: list[Item], fails: Callable[[list[Item]], bool], deadline: float) -> tuple[list[Item], bool]:
    """Drops ever shorter stretches of ops. Also says whether it got to the end."""
    length = len(ops)
    while length > 1 and len(ops) > 1:
        length, start = -(-length // 2), 0
        while start < len(ops):
            rest = ops[:start] + ops[start + length :]
            if clock.monotonic() > deadline:
                return ops, False
            ops, start = (rest, start) if rest and fails(rest) else (ops, start + length)
    return ops, True
