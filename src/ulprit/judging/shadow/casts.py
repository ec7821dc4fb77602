"""Where one side rounds and the other does not. Lifting hides that, so each such rounding is made again, alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ulprit.judging.shadow.likeness import as_numbers, gap, sampled
from ulprit.judging.shadow.program import Step, Term, ancestry
from ulprit.judging.shadow.values import Stretch, Values
from ulprit.numerics.formats import FLOAT32, Array, Format


@dataclass(frozen=True)
class Cast:
    """`term` is the first that is rounded. `cost` is the gap that this makes at the first of two matched `ends`."""

    is_the_candidates: bool
    term: Term
    step: Step
    other: Format
    cost: float
    ends: tuple[Term, Term]


def in_its_dtype(term: Term, array: Array) -> Array:
    return (
        array
        if term.format is None or term.dtype.itemsize >= array.dtype.itemsize
        else as_numbers(array.astype(term.dtype))
    )


class _Side:
    def __init__(self, values: Values, matched: Collection[Term], widened: Collection[Term]) -> None:
        self.values, self._matched, self._widened = values, matched, widened

    def stretch(self, end: Term) -> Stretch:
        """Back to the matches before it. A table is taken whole, since a rounded angle hurts only in its cosine."""
        steps = ancestry([end], lambda each: each in self._matched and not end.is_a_table)
        return Stretch(self.values, steps, end)

    def narrowest(self, stretch: Stretch) -> list[tuple[int, list[Term]]]:
        """Of the given values that it casts, of what else enters it, and of what it makes on the way."""
        origins = {each.origin for each in stretch.inputs}
        made = [each for step in stretch.steps for each in step.results[:1] if each is not stretch.end]
        terms = [each for each in (*stretch.inputs, *made) if each.format]
        given = [
            each
            for each in terms
            if each.origin in self._widened or (each.is_given and _bits(each) < _bits(each.origin))
        ]
        terms = [each for each in terms if not each.is_given and each.is_a_table == stretch.end.is_a_table]
        groups = given, *([each for each in terms if (each.origin in origins) == enters] for enters in (True, False))
        return [(min(map(_bits, own), default=FLOAT32.bits), own) for own in groups]


def _bits(term: Term) -> int:
    return min(term.format.bits, FLOAT32.bits) if term.format else FLOAT32.bits


def moved_casts(
    own: Values,
    other: Values,
    matches: Mapping[Term, Term],
    widened: Collection[Term],
    results: Collection[tuple[Term, Term]],
    mistaken: Collection[Term | None],
) -> list[Cast]:
    """The costliest for each line. A side in a narrower dtype rounds everywhere, which counts only in its tables."""
    pairs = [(a, b) for a, b in matches.items() if a.is_new and b.is_new and a.format and b.format]
    sides = _Side(own, {a for a, _ in pairs}, widened), _Side(other, {b for _, b in pairs}, widened)
    found: dict[object, Cast] = {}
    seen: Counter[object] = Counter()
    for pair in [*pairs, *((a, b) for a, b in results if a.format and b.format and a.step and b.step)]:
        for cast in _casts(sides, pair, seen) if pair[0] not in mistaken else ():
            key = cast.is_the_candidates, cast.step.place.line, cast.term.dtype
            found[key] = max(cast, found.get(key, cast), key=lambda each: each.cost)
    return [each for each in found.values() if each.cost]


def _casts(sides: tuple[_Side, _Side], pair: tuple[Term, Term], seen: Counter[object]) -> Iterator[Cast]:
    """The same roundings before the same op, as in every layer, are measured once."""
    stretches = [side.stretch(end) for side, end in zip(sides, pair, strict=True)]
    groups = [side.narrowest(each) for side, each in zip(sides, stretches, strict=True)]
    working = [each.values.program.working.bits for each in sides]
    for at, stretch in enumerate(stretches):
        limit = FLOAT32.bits if pair[at].is_a_table or working[at] >= working[1 - at] else working[at]
        both = zip(groups[at], groups[1 - at], strict=True)
        narrow = {each for (_, own), (bits, _) in both for each in own if _bits(each) < min(bits, limit)}
        lines = frozenset((e.dtype, e.step and (e.step.name, e.step.place.line)) for e in (*narrow, pair[at]))
        seen[at, lines] += 1
        if not narrow or seen[at, lines] > 1:
            continue

        def rounding(term: Term, array: Array, narrow: set[Term] = narrow) -> Array:
            return in_its_dtype(term, array) if term in narrow else array

        def is_changed(term: Term, values: Values = stretch.values) -> bool:
            return not np.array_equal(own := sampled(values[term]), in_its_dtype(term, own))

        if changed := sorted(filter(is_changed, narrow), key=lambda each: each.number):
            first = changed[0]
            while first.source is not None and first.source.dtype == first.dtype:
                first = first.source
            step = first.step or next(each for each in stretch.steps if first in each.inputs)
            theirs = [
                each.format for _, own in groups[1 - at] for each in own if each.format and _bits(each) > _bits(first)
            ]
            cost = gap(stretch.replayed(rounding), stretch.replayed())
            yield Cast(
                not at, first, step, min(theirs, key=lambda e: e.bits, default=FLOAT32), cost, (pair[at], pair[1 - at])
            )
