"""A program's lifted values: in one pass that keeps nothing, or kept for experiments."""

from __future__ import annotations

import shutil
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.shadow.lifting import lifted
from ulprit.judging.shadow.likeness import Sums, sampled
from ulprit.judging.shadow.program import Program, Step, Term, ancestry
from ulprit.numerics.formats import Array
from ulprit.verdicts import Kind

IN_MEMORY = 2**28  # chosen: bytes for each side. What is older goes into a temporary file


def given(term: Term) -> Array:
    assert term.read is not None
    return term.read()


@dataclass
class Pass:
    """`flipped` are the decisions that lifted values would have made otherwise than the real run."""

    kept: dict[Term, Array] = field(default_factory=dict)
    samples: dict[Term, Array] = field(default_factory=dict)
    sums: dict[Term, Sums] = field(default_factory=dict)
    flipped: set[Step] = field(default_factory=set)


def one_pass(
    program: Program,
    wanted: Collection[Term],
    follows: bool = True,
    change: Callable[[Term, Array], Array] | None = None,
) -> Pass:
    found, alive = Pass(), dict[Term, Array]()
    last_use = {term: step for step in program.steps for term in (*step.results, *step.inputs)}

    def read(term: Term) -> Array:
        if term.step is not None:
            return alive[term]
        return given(term) if change is None else change(term, given(term))

    for step in program.steps:
        made = lifted(step, read, follows)
        alive |= made if change is None else {term: change(term, each) for term, each in made.items()}
        if is_flipped(step, made):
            found.flipped.add(step)
        for term in (each for each in step.results if not each.is_given):
            found.samples[term] = sampled(alive[term])
            if term.is_new and change is None:
                found.sums[term] = Sums.of(alive[term])
        for term in (*step.inputs, *step.results):
            if last_use[term] is step and term not in wanted:
                alive.pop(term, None)
    found.kept = {term: read(term) for term in wanted}
    return found


def is_flipped(step: Step, made: Mapping[Term, Array]) -> bool:
    if step.free is None:
        return False
    return not np.array_equal(made[step.free], [each for each in step.note.kept if each is not None][-1])


class Values:
    """Each is computed when it is first needed. A rearranged term is made anew each time, and takes no room."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._recent: OrderedDict[Term, Array] = OrderedDict()
        self._on_disk: dict[Term, int] = {}
        self._bytes = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def require_room(self) -> None:
        needed = 8 * sum(term.size for step in self.program.steps if not step.rearranges for term in step.results)
        if needed > IN_MEMORY + shutil.disk_usage(tempfile.gettempdir()).free // 4:
            reason = f"its float64 values take {needed / 2**30:.0f} GiB, too much for the folder of temporary files"
            raise NoJudgement(f"{reason}. Give it a smaller input", Kind.TOO_LARGE)

    def has(self, term: Term) -> bool:
        return term.step is None or term in self._recent or term in self._on_disk

    def __getitem__(self, term: Term) -> Array:
        if term in self._recent:
            self._recent.move_to_end(term)
            return self._recent[term]
        if term in self._on_disk:
            self._file.seek(self._on_disk[term])
            return self._keep(term, np.load(self._file))
        if term.step is None:
            return given(term)
        if term.step.rearranges:
            return lifted(term.step, self.__getitem__)[term]
        for step in ancestry([term], self.has):
            self.run(step)
        return self[term]

    def run(self, step: Step) -> None:
        if step.rearranges:
            self._forget(step.results)
            return
        for term, array in lifted(step, self.__getitem__).items():
            self[term] = array

    def __setitem__(self, term: Term, array: Array) -> None:
        self._forget([term])
        self._keep(term, array)

    def _forget(self, terms: Iterable[Term]) -> None:
        for term in terms:
            self._on_disk.pop(term, None)
            self._bytes -= self._recent.pop(term).nbytes if term in self._recent else 0

    def _keep(self, term: Term, array: Array) -> Array:
        self._recent[term] = array
        self._bytes += array.nbytes
        while self._bytes > IN_MEMORY and len(self._recent) > 1:
            oldest, values = self._recent.popitem(last=False)
            self._bytes -= values.nbytes
            if oldest not in self._on_disk:
                self._on_disk[oldest] = self._file.seek(0, 2)
                np.save(self._file, values)
        return array


@dataclass
class Stretch:
    """The steps that lead to `end` from terms that the other side has too."""

    values: Values
    steps: Sequence[Step]
    end: Term
    shaped: Callable[[Array], Array] = np.asarray  # its end, as it is compared

    @property
    def computing(self) -> list[Step]:
        return [each for each in self.steps if not each.rearranges and each.node is not None]

    @property
    def inputs(self) -> list[Term]:
        """What comes from outside it."""
        inside = set(self.steps)
        used = [each for step in self.steps for each in step.inputs] if self.steps else [self.end]
        return list(dict.fromkeys(each for each in used if each.step not in inside))

    def replayed(
        self,
        change: Callable[[Term, Array], Array] = lambda term, array: array,
        instead: Callable[[Step], Step] = lambda step: step,
    ) -> Array:
        """Its end, with a `change` of each input and result, and other steps `instead` of its own."""
        known = {each: change(each, self.values[each]) for each in self.inputs}
        last_use = {term: step for step in self.steps for term in step.inputs}
        for step in self.steps:
            known |= {term: change(term, each) for term, each in lifted(instead(step), known.__getitem__).items()}
            for term in step.inputs:
                if last_use[term] is step and term is not self.end:
                    known.pop(term, None)
        return self.shaped(known[self.end])


@dataclass(frozen=True)
class Parting:
    """Two stretches whose ends stand for each other, and differ. `got` and `wanted` are those, in one shape."""

    own: Stretch
    other: Stretch
    got: Array
    wanted: Array

    def turned(self) -> Parting:
        return Parting(self.other, self.own, self.wanted, self.got)
