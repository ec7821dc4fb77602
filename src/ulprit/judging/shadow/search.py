"""Finds each place where the candidate parts from the reference, and goes on with the reference's values.

Terms without a match are usual, since two sides take other steps. They have parted only if no match follows. A term
then stands for one of the reference's if, given that one's values, the steps after it match again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.shadow.catalogue import ByRows, BySums, has_rows
from ulprit.judging.shadow.floor import Floor
from ulprit.judging.shadow.lifting import lifted
from ulprit.judging.shadow.likeness import PLAIN, Alignment, Sums, agree, aligned, hold_the_same, sampled
from ulprit.judging.shadow.program import Step, Term, ancestry
from ulprit.judging.shadow.values import Parting, Stretch, Values
from ulprit.numerics.formats import Array

HORIZON = 48  # chosen: steps in a row without a match: about two layers of a transformer
NEAR_HORIZON = 8  # chosen: the same, after a line at which they have parted before
MOST_TRIED = 400  # chosen: steps, in one search for the place where they match again
MOST_GUESSES, MOST_COMPARED = 4, 48  # chosen: for one term: values that it might have, and partners
PATIENCE = 6  # chosen: further steps in which an earlier guess may still be confirmed, as when a bias is added late
CONVERGED, MOST_CONVERGING = 0.03, 16  # chosen: a gap of a few roundings in 16 bits, and floors that are measured
RELATED = 0.7  # chosen: a gap. That of unrelated values is √2


@dataclass(frozen=True)
class Partner:
    term: Term
    alignment: Alignment


class _Guess(NamedTuple):
    """What a term would hold if those `behind` it had their partners' values."""

    values: Array
    behind: frozenset[Term]


class Search:
    """`goals` have to agree, and some have `missed`. Its `own` side may have only some of the other's rows."""

    def __init__(
        self,
        own: Values,
        other: Values,
        sums: Mapping[Term, Sums],
        goals: Sequence[tuple[Term, Partner]],
        missed: Collection[Term],
    ) -> None:
        self._behind_a_miss = set(ancestry(missed))
        self._own, self._other, self._goals = own, other, dict[Term, list[Partner]]()
        for term, goal in goals:
            self._goals.setdefault(term, []).append(goal)
        self._by_sums, self._by_rows = BySums(sums), ByRows(other, list(sums))
        self.matches: dict[Term, Term] = {}
        self.samples: dict[Term, Array] = {}
        self._whole, self._in_part = set[Term](), set[Term]()  # of the reference's, that have been matched
        self._depths: dict[Term, int] = {}
        self._known_lines, self._adopted = set[object](), set[Term]()

    def partings(self) -> Iterator[Parting]:
        """Each has to be examined before the next is asked for."""
        steps, at, visited, changed = self._own.program.steps, 0, set[Step](), set[Step]()
        position = {step: number for number, step in enumerate(steps)}
        users: dict[Term, list[Step]] = {}
        for step in steps:
            for term in step.inputs:
                users.setdefault(term, []).append(step)
        for term in (each for each in self._goals if each.step is None):
            yield from (self._parting(term, goal) for goal in self._missed(term, self._own[term]))
        while at < len(steps):
            step, at = steps[at], at + 1
            if step in changed or not all(map(self._own.has, step.results)):
                self._own.run(step)
            if step not in visited or step in changed:
                self._visit(step)
                visited.add(step)
            if step in changed:
                changed.remove(step)
                changed.update(each for term in step.results for each in users.get(term, ()))
            if not (cut := self._cut_at(step)):
                continue
            if any(Floor(self._parting(*each)).may_cancel_later for each in cut.items()):
                cut = self._converging_after(cut, step) or cut
            for parting in [self._parting(term, partner) for term, partner in cut.items()]:
                if not agree(parting.got, parting.wanted):
                    yield parting
            for term, partner in cut.items():
                assert term.step is not None
                self._adopt(term, partner)
                changed.update(users.get(term, ()))
                at = min(at, position[term.step])

    def _is_settled(self, term: Term) -> bool:
        return term.is_given or term in self.matches or not term.size

    def _visit(self, step: Step) -> None:
        depth = max((self._depths.get(each, 0) for each in step.inputs), default=0) + (not step.rearranges)
        depth = max(depth, HORIZON - NEAR_HORIZON) if _line_of(step) in self._known_lines else depth
        for term in (each for each in step.results if not each.is_given):
            self.matches.pop(term, None)
            self._adopted.discard(term)
            if term.source in self.matches:
                self.matches[term] = self.matches[term.source]
            elif term.is_new:
                self.samples[term] = sampled(array := self._own[term])
                whole, in_part = self._found(term, array)
                self._whole.update(whole)
                self._in_part.update(in_part)
                if whole or in_part:
                    self.matches[term] = (whole or in_part)[0]
            self._depths[term] = 0 if term in self.matches else depth

    def _found(self, term: Term, array: Array) -> tuple[list[Term], list[Term]]:
        """The terms that hold the same values, or else all of its rows."""
        alike = self._by_sums.like(Sums.of(array))
        if (first := next((each for each in alike if hold_the_same(array, self._other[each])), None)) is not None:
            return alike[alike.index(first) :], []
        return [], self._by_rows.holding(array) if has_rows(term) else []

    def _missed(self, term: Term, array: Array) -> list[Partner]:
        return [
            each for each in self._goals[term] if not agree(array, each.alignment.of(self._other[each.term], array))
        ]

    def _cut_at(self, step: Step) -> dict[Term, Partner]:
        for term in step.results:
            if term in self._goals and term not in self._adopted and (missed := self._missed(term, self._own[term])):
                return self._cut_before(term) or {term: missed[0]}
            if self._depths.get(term, 0) >= HORIZON and step in self._behind_a_miss:
                if cut := self._cut_before(term):
                    return cut
                self._depths[term] = 0
        return {}

    def _cut_before(self, lost: Term) -> dict[Term, Partner]:
        """The earliest terms with whose partners' values a later step matches again.

        A partner may be only a neighbour, like a product without its bias. So the guesses before it are kept too.
        """
        steps = ancestry([lost], self._is_settled)
        window = self._window(steps)
        partners: dict[Term, Partner] = {}
        guesses: dict[Term, list[_Guess]] = {}  # those that rest on the latest partners first
        last_use = {term: step for step in steps for term in step.inputs}
        cuts, patience = list[frozenset[Term]](), PATIENCE
        for step in steps[:MOST_TRIED]:
            if not (patience := patience - (bool(cuts) and not step.rearranges)):
                break
            for made, behind in reversed(list(self._guessed(step, guesses))):
                for term, array in made.items():
                    if not step.rearranges and self._confirms(term, array, window, [partners[e].term for e in behind]):
                        cuts.append(behind)
                    guesses.setdefault(term, []).insert(0, _Guess(array, behind))
            for term in (each for each in step.results if each.is_new and each.format and not self._is_settled(each)):
                own, earlier = self._own[term], guesses.get(term, [])
                if partner := self._partner(term, [own, *(each.values for each in earlier[:1])], window, partners):
                    partners[term] = partner
                    guess = _Guess(partner.alignment.of(self._other[partner.term], own), frozenset([term]))
                    guesses[term] = [guess, *earlier][:MOST_GUESSES]
            for term in (each for each in step.inputs if last_use[each] is step):
                guesses.pop(term, None)
        earliest = min(cuts, key=lambda cut: max(each.number for each in cut), default=())
        return {each: partners[each] for each in sorted(earliest, key=lambda each: each.number)}

    def _converging_after(self, cut: Collection[Term], last: Step) -> dict[Term, Partner]:
        """A scale or a bias may have been moved from one layer into the next, where the two come together again."""
        steps = ancestry(last.results, self._is_settled)
        window, later, tries = self._window(steps), set(cut), itertools.count()
        for step in (each for each in steps if not later.isdisjoint(each.inputs)):
            later.update(step.results)
            for term in (each for each in step.results if each.is_new and each.format and not self._is_settled(each)):
                partner = (
                    self._goals[term][0] if term in self._goals else self._partner(term, [self._own[term]], window, {})
                )
                is_close = partner is not None and partner.alignment.gap <= CONVERGED and next(tries) < MOST_CONVERGING
                if partner is not None and is_close and Floor(self._parting(term, partner)).covers_it:
                    return {term: partner}
        return {}

    def _guessed(
        self, step: Step, guesses: Mapping[Term, list[_Guess]]
    ) -> Iterator[tuple[dict[Term, Array], frozenset[Term]]]:
        own = {each: guesses[each] for each in step.inputs if each in guesses}
        for at in range(max(map(len, own.values()), default=0)):
            chosen = {term: each[min(at, len(each) - 1)] for term, each in own.items()}
            with suppress(NoJudgement):
                made = lifted(step, lambda term, known=chosen: known[term].values if term in known else self._own[term])  # type: ignore[misc]
                yield made, frozenset().union(*(each.behind for each in chosen.values()))

    def _confirms(self, term: Term, array: Array, window: Sequence[Term], guessed: Sequence[Term]) -> bool:
        """A mere copy of a partner confirms nothing, and nor does a constant."""
        if term.format is None or self._is_settled(term) or (array.size > 1 and not np.ptp(sampled(array).real)):
            return False
        if term in self._goals:
            return not self._missed(term, array)
        whole, in_part = self._found(term, array)
        return any(each in window for each in whole or in_part) and set(guessed).isdisjoint(whole or in_part)

    def _reached(self, steps: Sequence[Step]) -> int:
        """Where in the reference these steps begin. What later ones take may lie further on, as a cache does."""
        anchors = ([self.matches[e] for e in step.inputs if e in self.matches and not e.is_a_table] for step in steps)
        return max((each.number for each in next(filter(None, anchors), [])), default=0)

    def _reference_is_settled(self, steps: Sequence[Step]) -> Callable[[Term], bool]:
        """A term of which some rows have matched is behind us only up to where these steps begin."""
        reached, anchors = self._reached(steps), {self.matches.get(each) for step in steps for each in step.inputs}

        def is_settled(term: Term) -> bool:
            if term.is_given or not term.size or term in self._whole:
                return True
            if term in self._in_part and (term.number <= reached or term.is_a_table or term in anchors):
                return True
            return term.source is not None and is_settled(term.source)

        return is_settled

    def _window(self, steps: Sequence[Step]) -> list[Term]:
        """The reference's terms that lie just past its matches, the nearest first."""
        is_settled, depths = self._reference_is_settled(steps), dict[Term, int]()
        for step in self._other.program.steps:
            depth = max((depths.get(each, 0) for each in step.inputs), default=0) + (not step.rearranges)
            depths |= {each: depth for each in step.results if not is_settled(each)}
        near = [each for each, depth in depths.items() if each.is_new and each.format and depth <= 2 * HORIZON]
        reached = self._reached(steps)
        return sorted(near, key=lambda each: abs(each.number - reached))

    def _partner(
        self, term: Term, arrays: Sequence[Array], window: Sequence[Term], partners: Mapping[Term, Partner]
    ) -> Partner | None:
        """The closest term to any of these, or if none is related, one that the same op makes of the same inputs."""
        window = [each for each in window if (each.dtype.kind == "c") == (term.dtype.kind == "c")]
        alike = [each for each in window if each.size == term.size]
        if self._in_part and has_rows(term):
            alike += [each for each in window if each.size > term.size and each.shape[-1:] == term.shape[-1:]]
        ways = ((each, aligned(self._other[each], array)) for each in alike[:MOST_COMPARED] for array in arrays)
        found = sorted((Partner(each, way) for each, way in ways if way), key=lambda each: each.alignment.gap)
        twin = next((each for each in found if self._is_a_twin(term, partners, each.term)), None)
        if found and found[0].alignment.gap < RELATED and not (twin and twin.alignment.gap <= found[0].alignment.gap):
            return found[0]
        if twin is not None and twin.alignment.gap >= RELATED and twin.term.shape == term.shape:
            return Partner(twin.term, PLAIN)
        return twin

    def _is_a_twin(self, term: Term, partners: Mapping[Term, Partner], other: Term) -> bool:
        """Whether it is made of the same inputs, or of one of them by the same op."""
        assert term.step is not None and other.step is not None
        if term.step.rearranges or other.step.rearranges or term.size != other.size:
            return False
        inputs = (each for each in term.step.inputs if not (each.is_given or each.is_a_table))
        found = (partners[each.origin].term if each.origin in partners else self.matches.get(each) for each in inputs)
        own = {each and each.origin for each in found}
        theirs = {each.origin for each in other.step.inputs if not (each.is_given or each.is_a_table)}
        return bool(own & theirs) if term.step.name == other.step.name else bool(own) and own == theirs

    def _parting(self, term: Term, partner: Partner) -> Parting:
        steps = ancestry([term], self._is_settled)
        is_settled = self._reference_is_settled(steps)
        others = [] if is_settled(partner.term) else ancestry([partner.term], is_settled)
        got = self._own[term]
        other = Stretch(self._other, others, partner.term, lambda array: partner.alignment.of(array, got))
        return Parting(Stretch(self._own, steps, term), other, got, other.shaped(self._other[partner.term]))

    def _adopt(self, term: Term, partner: Partner) -> None:
        assert term.step is not None
        own = self._own[term]
        self._own[term] = array = np.array(partner.alignment.of(self._other[partner.term], own))
        self.matches[term], self._depths[term], self.samples[term] = partner.term, 0, sampled(array)
        (self._in_part if partner.alignment.rows else self._whole).add(partner.term)
        self._adopted.add(term)
        self._known_lines.add(_line_of(term.step))


def _line_of(step: Step) -> object:
    return step.name, step.place.line, step.place.backward_of
