"""What one parting amounts to."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ulprit.judging.shadow.causes import Cause, Causes, name_of
from ulprit.judging.shadow.floor import Floor, is_short, scalars_of
from ulprit.judging.shadow.likeness import as_numbers, differing, gap
from ulprit.judging.shadow.numbers import number
from ulprit.judging.shadow.program import Step, Term
from ulprit.judging.shadow.recording import Place
from ulprit.judging.shadow.values import Parting, Pass, Stretch
from ulprit.numerics.formats import FLOAT32, FLOAT64, Format
from ulprit.verdicts import Example, Kind, Verdict

CARRIED = 32  # chosen: roundings: the error of a real value that has left the framework and come back


@dataclass(frozen=True)
class Span:
    """On one side: where they last agree, where the difference arises, and the ops up to where it was seen."""

    agreed: Place | None
    at: Place | None
    ops: list[Place] = field(default_factory=list)


@dataclass(frozen=True)
class Difference:
    """One that is `rounding` comes from what was rounded beforehand. `gap` is its size at the `ends`."""

    verdict: Verdict
    kind: Kind
    summary: str
    own: Span
    other: Span
    gap: float = 0.0
    evidence: list[str] = field(default_factory=list)
    example: Example | None = None
    ends: tuple[Term | None, Term | None] = None, None


def examined(parting: Parting, astray: Collection[Step], own: Pass, other: Pass) -> Difference:
    size, floor, doubt = gap(parting.got, parting.wanted), Floor(parting), next(_doubts(parting, astray), None)
    if doubt is None and floor.covers_it:
        cause = _rounded_beforehand(parting, floor)
    elif doubt is None:
        causes = Causes(parting, floor)
        cause = causes.first() or Cause(causes.other_ops(), "no one constant, argument or input explains it")
        if cause.verdict is Verdict.BUG:
            doubt = next(_unseen(parting, floor, size, (own, other)), None)
    if doubt is not None:
        cause = doubt
    spans = _span(parting.own, cause.step), _span(parting.other, cause.other)
    kind = Kind.REDUCED_PRECISION if cause.verdict is Verdict.IMPRECISE else cause.kind
    difference = Difference(cause.verdict, kind, cause.words, *spans, size, ends=(parting.own.end, parting.other.end))
    if cause.verdict in (Verdict.ROUNDING, Verdict.UNCHECKED):
        return difference
    evidence = [f"in float64, from equal inputs, the results differ by {size:.2g} of their size", cause.proof]
    return replace(difference, evidence=evidence, example=_example(parting))


def _doubt(words: str, stretch: Stretch, step: Step | None, parting: Parting, kind: Kind = Kind.INCONCLUSIVE) -> Cause:
    own, other = (step, None) if stretch is parting.own else (None, step)
    return Cause(words, "", own, other, kind, Verdict.UNCHECKED)


def _doubts(parting: Parting, astray: Collection[Step]) -> Iterator[Cause]:
    for stretch in (parting.own, parting.other):
        for step in stretch.steps:
            if step.note.refusal is not None:
                yield _doubt(step.note.refusal, stretch, step, parting, Kind.NO_REFERENCE)
            elif step in astray:
                words = "the real runs have picked differently here, and could not be made to pick alike"
                yield _doubt(words, stretch, step, parting)


def _unseen(parting: Parting, floor: Floor, size: float, passes: tuple[Pass, Pass]) -> Iterator[Cause]:
    """Real values that pass through Python or NumPy keep their rounding errors, and nothing there is lifted."""
    for stretch, rounded, lifted in zip((parting.own, parting.other), (floor.own, floor.other), passes, strict=True):
        program, end = stretch.values.program, stretch.end
        exports = any(each.note.follows_an_export for each in stretch.steps)
        imports = [each for each in rounded.given if each.origin.is_imported and (exports or each.size > 1)]
        has_scalars = any(_may_be_computed(each) for step in stretch.steps for each in scalars_of(step))
        if (imports or (exports and has_scalars)) and size <= CARRIED * program.working.u:
            words = "values enter here from outside the framework, where they cannot be lifted"
            user = next((each for each in stretch.computing if set(imports) & set(each.inputs)), None)
            yield _doubt(words, stretch, user, parting, Kind.NOT_OBSERVABLE)
        if end.sample is not None and end.format and end in lifted.samples:
            before = (
                gap(e.sample, lifted.samples[e]) for e in stretch.inputs if e.sample is not None and e in lifted.samples
            )
            expected = math.sqrt(max(end.format.u, program.working.u)) + CARRIED * max(before, default=0.0)
            if gap(end.sample, lifted.samples[end]) > max(expected, size / 2):
                words = "its real values are far from those of its ops, as if memory were written past the framework"
                yield _doubt(words, stretch, None, parting, Kind.NOT_OBSERVABLE)


def _may_be_computed(scalar: float) -> bool:
    """One like 1e-5 has been typed in."""
    return not is_short(scalar) and (float(f"{scalar:.6g}") != scalar or bool(FLOAT32.holds(np.asarray(scalar))))


def _rounded_beforehand(parting: Parting, floor: Floor) -> Cause:
    """It loses precision if what was rounded is narrower than either side's dtype."""
    words, stored = next(_roundings(parting, floor), ("float64 itself rounds", FLOAT64))
    is_narrow = stored.bits < min(each.values.program.working.bits for each in (parting.own, parting.other))
    is_narrow = is_narrow and stored.bits < FLOAT32.bits
    proof = "the difference is as large as that rounding makes it"
    return Cause(words, proof, verdict=Verdict.IMPRECISE if is_narrow else Verdict.ROUNDING)


def _roundings(parting: Parting, floor: Floor) -> Iterator[tuple[str, Format]]:
    """A constant that the other side has in full, then the side with fewer weights, which has joined them."""
    sides = [(floor.own, parting.other, "candidate"), (floor.other, parting.own, "reference")]
    for rounded, other, side in sides:
        values, theirs = rounded.stretch.values, [each for step in other.steps for each in scalars_of(step)]
        given = {as_numbers(values[each]).real.item(): each.origin.format for each in rounded.given if each.size == 1}
        for (value, stored), meant in itertools.product({**given, **rounded.scalars}.items(), theirs):
            if stored and meant != value and math.isclose(meant, value, rel_tol=stored.u):
                yield f"the {side} rounds the constant {number(meant)} to {stored.name}, {number(value, 9)}", stored
    for rounded, _, side in sorted(sides, key=lambda each: len(each[0].given)):
        if (largest := max(rounded.given, key=lambda each: each.size, default=None)) and (
            stored := largest.origin.format
        ):
            yield f"the {side} has {name_of(largest)} ready-made, and so rounded to {stored.name}", stored
    for rounded, _, side in sides:
        for value, stored in rounded.scalars.items():
            yield f"the {side}'s constant {number(value, 9)} is rounded", stored


def _span(stretch: Stretch, blamed: Step | None) -> Span:
    """Tables are made early and used in many places, so they are listed only where nothing else is."""
    steps = [each for each in stretch.computing if not each.results[0].is_a_table] or stretch.computing
    inputs = [each for each in stretch.inputs if not each.is_given]
    latest = max(inputs, key=lambda each: (not each.is_a_table, each.number), default=None)
    first = blamed or next(iter(steps or stretch.steps[-1:]), None) or stretch.end.step
    agreed = latest.origin.step if latest else None
    return Span(agreed.place if agreed else None, first.place if first else None, [each.place for each in steps])


def _example(parting: Parting) -> Example:
    got, wanted = as_numbers(parting.got), as_numbers(parting.wanted)
    far = differing(got, wanted)
    errors = np.where(far, np.nan_to_num(np.abs(got - wanted), nan=np.inf), -1)
    index = np.unravel_index(np.argmax(errors), errors.shape)
    pair = got[index].item(), wanted[index].item()
    digits = next((each for each in (4, 7, 10) if f"{pair[0]:.{each - 1}g}" != f"{pair[1]:.{each - 1}g}"), 13)
    texts = (f"{each:.{digits}g}" for each in pair)
    return Example("the lifted result", list(map(int, index)), *texts, int(np.count_nonzero(far)), far.size)  # type: ignore[call-arg, arg-type]
