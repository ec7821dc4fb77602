"""Whether two recordings are the same function, and if not, every place where they part."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.shadow import results
from ulprit.judging.shadow.casts import Cast, moved_casts
from ulprit.judging.shadow.catalogue import BySums
from ulprit.judging.shadow.ends import End, paired
from ulprit.judging.shadow.given import unify
from ulprit.judging.shadow.likeness import PLAIN, agree, aligned
from ulprit.judging.shadow.literals import restore_literals
from ulprit.judging.shadow.program import Program, Step, Term
from ulprit.judging.shadow.recording import Recording
from ulprit.judging.shadow.results import Pair
from ulprit.judging.shadow.search import Partner, Search
from ulprit.judging.shadow.values import Pass, Values, one_pass
from ulprit.judging.shadow.verdict import Difference, examined
from ulprit.numerics.formats import Array
from ulprit.verdicts import Verdict

MOST_MISTAKES = 200  # chosen: places, after which the search ends, as for two unrelated models


@dataclass
class Side:
    program: Program
    lifted: Pass

    def true(self, name: str) -> Array:
        return self.lifted.kept[self.program.results[name]]


@dataclass
class Comparison:
    """`matches` pairs the terms. `mended` samples the `walked` side's as they are once every difference is mended."""

    own: Side
    other: Side
    pairs: list[Pair]
    inner: Sequence[tuple[Term, Term]]  # further terms that have to agree
    unpaired_results: Sequence[str] = ()
    unpaired_gradients: Sequence[str] = ()
    widened: Collection[Term] = ()
    differences: list[Difference] = field(default_factory=list)
    casts: list[Cast] = field(default_factory=list)
    matches: dict[Term, Term] = field(default_factory=dict)
    mended: dict[Term, Array] = field(default_factory=dict)
    walked: Side | None = None
    is_cut_short: bool = False
    follows: bool = True  # the real runs' decisions
    unread: Sequence[tuple[Term, Partner]] = ()  # ends of two programs, of which the real values are not both known
    unpaired_ends: tuple[Sequence[End], Sequence[End]] = (), ()
    crossed: tuple[End, End] | None = None

    def unmatched_ends(self) -> tuple[list[End], list[End]]:
        """Those that are none of the other side's tensors either."""
        own, other = self.unpaired_ends
        matched = {each.origin for pair in self.matches.items() for each in pair if each.size == each.origin.size}
        mine, theirs = ([each for each in side if each.term.origin not in matched] for side in (own, other))
        return mine, theirs


@np.errstate(all="ignore")
def compare(candidate: Recording, reference: Recording, led: Callable[[], Recording] | None) -> Comparison:
    """`led` records the candidate anew with the reference's decisions, where its own were others."""
    with candidate.graph.around(), reference.graph.around():
        found = _first_look(candidate, reference)
    if led is not None and not _agree(found):
        candidate = led()
    with candidate.graph.around(), reference.graph.around():
        found = found if found.own.program.recording is candidate else _first_look(candidate, reference)
        with closing(Values(found.own.program)) as own, closing(Values(found.other.program)) as other:
            if _agree(found):
                found.matches, found.mended = _by_sums(found), found.own.lifted.samples
            else:
                _search(found, own, other)
            mistaken = {each.ends[0] for each in found.differences if each.verdict is not Verdict.ROUNDING}
            ends = [(a, b.term) for a, b in _goals(found) if a.origin in found.matches]
            found.casts = moved_casts(own, other, found.matches, found.widened, ends, mistaken)
    return found


def _first_look(candidate: Recording, reference: Recording) -> Comparison:
    programs = Program(candidate), Program(reference)
    pairs, unpaired = results.of_results(*programs) if candidate.ends is None else ([], [])
    gradients, without = results.of_gradients(*programs)
    widened, inner = unify(*programs), list(_inner_goals(*programs))
    restore_literals(*programs)
    restore_literals(*programs[::-1])
    found = _lifted(programs, [*pairs, *gradients], inner, follows=True)
    if not _agree(found) and (found.own.lifted.flipped or found.other.lifted.flipped):
        with suppress(NoJudgement):  # the shapes of later ops may follow the real decisions
            free = _lifted(programs, [*pairs, *gradients], inner, follows=False)
            found = free if _agree(free) else found
    return replace(found, unpaired_results=unpaired, unpaired_gradients=without, widened=widened)


def _inner_goals(candidate: Program, reference: Program) -> Iterator[tuple[Term, Term]]:
    """Where a real result takes the place of a lifted one, equal results say nothing of what came before."""
    gives_floats = any(each.format for each in candidate.results.values())
    for own, other in results.twin_steps(candidate, reference):
        if own.note.refusal is not None or (not gives_floats and own.note.has_scores_like(other.note.scores)):
            yield from ((a, b) for a, b in zip(own.inputs, other.inputs, strict=False) if a.shape == b.shape)
        if own.note.is_led and own.free is not None and other.free is not None:
            yield own.free, other.free


def _lifted(
    programs: tuple[Program, Program], pairs: Sequence[Pair], inner: Sequence[tuple[Term, Term]], follows: bool
) -> Comparison:
    own, other = (
        Side(each, one_pass(each, {*_ends(each), *(pair[at] for pair in inner), *_scores(each)}, follows))
        for at, each in enumerate(programs)
    )
    if programs[0].recording.ends is not None:
        ends = paired(programs, (own.lifted, other.lifted))
        read = [Pair(a.result, b.result, way) for a, b, way in ends.pairs if a.result and b.result]
        unread = [(a.term, Partner(b.term, way)) for a, b, way in ends.pairs if not (a.result and b.result)]
        return Comparison(
            own, other, read, inner, follows=follows, unread=unread, unpaired_ends=ends.left, crossed=ends.crossed()
        )
    settled = [
        Pair(each.own, each.other, results.alignment_of(each, own.true(each.own.name), other.true(each.other.name)))
        for each in pairs
    ]
    return Comparison(own, other, settled, inner, follows=follows)


def _ends(program: Program) -> list[Term]:
    return [*program.results.values(), *program.ends]


def _scores(program: Program) -> list[Term]:
    return [each.inputs[0] for each in program.decisions if each.note.turn is not None and "pool" not in each.name]


def _goals(found: Comparison) -> list[tuple[Term, Partner]]:
    own, other = found.own.program.results, found.other.program.results
    outer = [(own[each.own.name], Partner(other[each.other.name], each.alignment or PLAIN)) for each in found.pairs]
    return [*outer, *found.unread, *((a, Partner(b, PLAIN)) for a, b in found.inner)]


def _missed(found: Comparison) -> Iterator[tuple[Term, Term]]:
    own, other = found.own.lifted.kept, found.other.lifted.kept
    return ((a, b.term) for a, b in _goals(found) if not agree(own[a], b.alignment.of(other[b.term], own[a])))


def _agree(found: Comparison) -> bool:
    return next(_missed(found), None) is None


def _by_sums(found: Comparison) -> dict[Term, Term]:
    catalogue = BySums(found.other.lifted.sums)
    return {term: other for term, sums in found.own.lifted.sums.items() for other in catalogue.like(sums)[:1]}


def _astray(found: Comparison, is_after_a_mistake: bool) -> set[Step]:
    """Real picks that the other side does not share, by rounding or by that mistake, and the steps that take them."""
    steps = set[Step]()
    for own, other in ((found.own, found.other), (found.other, found.own)):
        places, theirs = set[Term](), other.program.recording.decisions
        for step in own.program.steps:
            twin = theirs.get(step.note.turn) if step.free else None
            is_shared = twin is not None and twin.decides_as(step.note)
            is_off = not is_shared and (step in own.lifted.flipped or (is_after_a_mistake and twin is not None))
            if is_off or not places.isdisjoint(step.inputs):
                steps.add(step)
                places.update(each for each in step.results if each.format is None)
    return steps


def _search(found: Comparison, own: Values, other: Values) -> None:
    own.require_room()
    other.require_room()
    goals = _goals(found)
    is_turned = other.program.rows < own.program.rows and not any(each.own.of for each in found.pairs)
    if is_turned:  # the side with fewer rows is walked through, since the other has all of those
        mine, theirs = found.own.lifted.kept, found.other.lifted.kept
        ways = (PLAIN if b.alignment is PLAIN else aligned(mine[a], theirs[b.term]) or PLAIN for a, b in goals)
        turned = [(b.term, Partner(a, way)) for (a, b), way in zip(goals, ways, strict=True)]
        search = Search(other, own, found.own.lifted.sums, turned, [b for _, b in _missed(found)])
    else:
        search = Search(own, other, found.other.lifted.sums, goals, [a for a, _ in _missed(found)])
    by_rounding, by_anything = (_astray(found, is_mistaken) for is_mistaken in (False, True))
    mistakes = itertools.count(1)
    for each in search.partings():
        parting = each.turned() if is_turned else each
        astray = by_anything if any(each.verdict is Verdict.BUG for each in found.differences) else by_rounding
        difference = examined(parting, astray, found.own.lifted, found.other.lifted)
        names = [f"they differ in {name}" for name, term in own.program.results.items() if term is parting.own.end]
        found.differences.append(replace(difference, evidence=[*names[:1], *difference.evidence]))
        if difference.verdict is Verdict.BUG and next(mistakes) >= MOST_MISTAKES:
            found.is_cut_short = True
            break
    found.matches = {b: a for a, b in reversed(search.matches.items())} if is_turned else search.matches
    found.walked, found.mended = (found.other if is_turned else found.own), search.samples
