"""Which results of two whole programs stand for each other. Nothing says so but their values and their order."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ulprit.judging.shadow.catalogue import BySums
from ulprit.judging.shadow.causes import name_of
from ulprit.judging.shadow.likeness import PLAIN, Alignment, Sums, agree, aligned
from ulprit.judging.shadow.program import Program, Term
from ulprit.judging.shadow.recording import Result
from ulprit.judging.shadow.results import CLOSE_ROWS
from ulprit.judging.shadow.search import RELATED
from ulprit.judging.shadow.values import Pass
from ulprit.numerics.formats import FLOAT32, Array

MOST_TRIED = 64  # chosen: partners for one end


@dataclass(eq=False)
class End:
    """What the program reads has a `result`. The others are computed and then left, or saved in an unseen way."""

    term: Term
    values: Array
    result: Result | None
    is_last: bool = False

    @property
    def name(self) -> str:
        return self.result.name if self.result else name_of(self.term)

    @property
    def kind(self) -> tuple[int, bool]:
        return self.term.size, self.term.format is None


@dataclass
class Ends:
    pairs: list[tuple[End, End, Alignment]] = field(default_factory=list)
    left: tuple[list[End], list[End]] = field(default_factory=lambda: ([], []))

    def crossed(self) -> tuple[End, End] | None:
        """Two of one size that the programs read in opposite orders, and so may have swapped."""
        latest: dict[object, tuple[End, End]] = {}
        read = [(own, other) for own, other, way in self.pairs if own.result and other.result and not way.rows]
        for own, other in sorted(read, key=lambda pair: pair[0].term.number):
            before = latest.get(own.kind)
            if before and before[1].term.number > other.term.number:
                return before[0], own
            latest[own.kind] = own, other
        return None

    def add(self, own: End, other: End, way: Alignment) -> None:
        self.pairs.append((own, other, way))
        for side, end in zip(self.left, (own, other), strict=True):
            side[:] = [each for each in side if each is not end]


def _ends_of(program: Program, lifted: Pass) -> list[End]:
    results = [(program.results[each.name], each) for each in program.recording.results]
    read = [End(term, lifted.kept[term], each) for term, each in results if term.size and not term.is_given]
    whole = {each.term.origin for each in read if each.term.size == each.term.origin.size}
    left = (each for each in program.ends if each.size and not each.is_given and each.origin not in whole)
    unread = [End(each, lifted.kept[each], None) for each in left]
    in_part = {each.term.origin for each in read}
    ends = [*read, *(each for each in unread if not each.term.is_a_table or each.term.origin in in_part)] or unread
    for each in sorted(ends, key=lambda each: each.term.origin.number)[-1:]:
        each.is_last = True
    return ends


def _way(own: End, other: End) -> Alignment | None:
    """What both programs read in one shape is compared element by element."""
    if own.result and other.result and own.values.shape == other.values.shape:
        return PLAIN
    way = aligned(other.values, own.values)
    return None if way is None or (way.rows and (way.gap > CLOSE_ROWS or np.any(np.diff(way.rows) <= 0))) else way


def paired(programs: Sequence[Program], passes: Sequence[Pass]) -> Ends:
    """Equal ones first, then those that are read in the same turn, then related ones, and then the two last."""
    mine, theirs = (_ends_of(*each) for each in zip(programs, passes, strict=True))
    found = Ends(left=(list(mine), list(theirs)))
    _pair_equal_ones(found, mine, theirs)
    for own, other in list(_in_turn(*found.left)):
        found.add(own, other, _way(own, other) or PLAIN)
    for side, lifted in zip(found.left, passes[::-1], strict=True):  # the other side may go on from there
        inner = BySums(lifted.sums)
        side[:] = [each for each in side if each.result or each.is_last or not inner.like(Sums.of(each.values))]
    _pair_related_ones(found, mine, theirs)
    last = [each for side in found.left for each in side if each.is_last]
    if len(last) == 2 and last[0].kind == last[1].kind and not all(each.result for each in last):
        found.add(last[0], last[1], _way(*last) or PLAIN)
    return found


def _pair_equal_ones(found: Ends, mine: list[End], theirs: list[End]) -> None:
    """One to one. A repeat is dropped only if the other side has none left that it might stand for."""
    by_term, taken = {each.term: each for each in theirs}, set[End]()
    catalogue = BySums({term: Sums.of(each.values) for term, each in by_term.items()})
    equal: list[tuple[End, End, Alignment]] = []
    for own in mine:
        alike = sorted(
            map(by_term.__getitem__, catalogue.like(Sums.of(own.values))), key=lambda e: (e in taken, not e.result)
        )
        ways = ((other, _way(own, other)) for other in alike[:MOST_TRIED])
        for other, way in ways:
            if way and agree(own.values, way.of(other.values, own.values)):
                equal.append((own, other, way))
                if taken.isdisjoint((own, other)):
                    found.pairs.append(equal[-1])
                    taken.update((own, other))
    have_a_twin = {each for pair in equal for each in pair[:2]}
    open_kinds = [{each.kind for each in side if each.result and each not in have_a_twin} for side in (theirs, mine)]
    for side, kinds in zip(found.left, open_kinds, strict=True):
        side[:] = [each for each in side if each not in taken and (each not in have_a_twin or each.kind in kinds)]


def _related_up_to(end: End) -> float:
    """Two single numbers are often close by chance, like the losses of two batches."""
    return RELATED if end.term.size > 1 else math.sqrt(FLOAT32.u)


def _in_turn(mine: list[End], theirs: list[End]) -> Iterator[tuple[End, End]]:
    """Where both read equally many of a size."""
    groups = defaultdict[object, tuple[list[End], list[End]]](lambda: ([], []))
    for at, side in enumerate((mine, theirs)):
        for each in (each for each in side if each.result):
            groups[each.kind][at].append(each)
    return (pair for own, other in groups.values() if len(own) == len(other) for pair in zip(own, other, strict=True))


def _pair_related_ones(found: Ends, mine: list[End], theirs: list[End]) -> None:
    """The closest first. One result may have the rows of several, as a full pass has those of each decoded token."""
    candidates = [(a, b) for a in found.left[0] for b in [e for e in found.left[1] if e.kind == a.kind][:MOST_TRIED]]
    for at, (left, others) in enumerate(zip(found.left, (theirs, mine), strict=True)):
        for small in (each for each in left if each.term.format and (each.result or each.is_last)):
            larger = [e for e in others if e.term.size > small.term.size and e.term.shape[-1:] == small.term.shape[-1:]]
            candidates += [(each, small) if at else (small, each) for each in larger[-MOST_TRIED:]]
    ways = ((own, other, aligned(other.values, own.values)) for own, other in candidates if own.term.format)
    related = [(own, other, way.gap) for own, other, way in ways if way and way.gap < _related_up_to(own)]
    for own, other, _ in sorted(related, key=lambda each: each[2]):
        is_free = [
            end in side or end.term.size > partner.term.size
            for end, partner, side in ((own, other, found.left[0]), (other, own, found.left[1]))
        ]
        if all(is_free) and (way := _way(own, other)):
            found.add(own, other, way)
