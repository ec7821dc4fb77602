"""Everything that is to be said of two functions, with its verdicts."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from ulprit.judging.shadow import picks
from ulprit.judging.shadow.accuracy import Accuracy, Measured, accuracies
from ulprit.judging.shadow.casts import Cast
from ulprit.judging.shadow.causes import name_of
from ulprit.judging.shadow.comparison import Comparison
from ulprit.judging.shadow.likeness import PLAIN, as_numbers, gap, tamed
from ulprit.judging.shadow.program import Term
from ulprit.judging.shadow.recording import Place, Recording
from ulprit.judging.shadow.verdict import Difference, Span
from ulprit.verdicts import Judgement, Kind, Verdict

SIDES = ("candidate", "reference")
HURTS = 4  # chosen: roundings of that side's dtype, from which one cast's cost is a loss of precision
WORSE = 3  # chosen: times the other side's real error at that place


@dataclass
class Outcome:
    """`passed` is the verdict on all that the `findings` leave. Without a comparison, they say why."""

    findings: list[Difference]
    passed: Verdict
    comparison: Comparison | None = None
    accuracies: list[Accuracy | None] = field(default_factory=list)
    flip: picks.Flip | None = None
    rows: int | None = None  # of logits, whose largest elements were compared
    failure: Judgement | None = None
    are_equal: bool = False  # the real results
    real_difference: float | None = None  # the largest, in any element of a floating-point result

    @staticmethod
    def without_a_comparison(failure: Judgement) -> Outcome:
        return Outcome([], Verdict.UNCHECKED, failure=failure)


@np.errstate(all="ignore")
def outcome_of(
    found: Comparison, sides: tuple[Measured, Measured], unled: Recording, of_kernels: Collection[Verdict]
) -> Outcome:
    measured = accuracies(sides, found.follows)
    findings = [each for each in found.differences if each.verdict is not Verdict.ROUNDING]
    findings += [_of_a_cast(each) for each in found.casts if _hurts(each, found)]
    blamed = {each.at for finding in findings for each in (finding.own, finding.other)}
    findings += [
        each for each in _unlifted(found) if each.own.at not in blamed - {None} and each.other.at not in blamed - {None}
    ]
    has_a_reason = bool({Verdict.BUG, Verdict.IMPRECISE} & {*of_kernels}) or any(
        each.verdict is not Verdict.BUG for each in findings
    )
    findings += _of_the_real_results(measured, has_a_reason)
    is_exact = all(each is None or each.is_exact for each in measured) and not (found.differences or found.unread)
    outcome = Outcome(findings, Verdict.EXACT if is_exact else Verdict.ROUNDING, found, measured)
    if found.pairs:
        outcome.real_difference = _real_difference(found, unled)
        outcome.are_equal = not outcome.real_difference and _are_equal(found, unled)
    outcome.rows, outcome.flip = picks.in_the_results(found) or (None, None)
    outcome.flip = picks.in_the_program(found, unled) or outcome.flip
    return outcome


def _real_difference(found: Comparison, unled: Recording) -> float | None:
    reals, sizes = {each.name: each.real for each in unled.results}, []
    for pair in (each for each in found.pairs if each.own.of is None and each.own.value.format and each.own.real.size):
        if (own := as_numbers(reals[pair.own.name])).shape == pair.own.real.shape:
            other = (pair.alignment or PLAIN).of(as_numbers(pair.other.real), own)
            sizes.append(float(np.max(np.abs(tamed(own) - tamed(other)))))
    return max(sizes, default=0.0 if _are_equal(found, unled) else None)


def _are_equal(found: Comparison, unled: Recording) -> bool:
    reals = {each.name: as_numbers(each.real) for each in unled.results}
    pairs = ((reals[each.own.name], each) for each in found.pairs if each.own.of is None)
    return all(
        own.shape == each.own.real.shape
        and np.array_equal(own, (each.alignment or PLAIN).of(as_numbers(each.other.real), own))
        for own, each in pairs
    )


def real_error(found: Comparison, term: Term, is_the_candidates: bool) -> float | None:
    true = (found.own if is_the_candidates else found.other).lifted.samples.get(term)
    return None if term.sample is None or true is None else gap(term.sample, true)


def _hurts(cast: Cast, found: Comparison) -> bool:
    """The other side may lose as much to the roundings that both have, as sharp attention does to those of q and k."""
    side = found.own if cast.is_the_candidates else found.other
    other = real_error(found, cast.ends[1], not cast.is_the_candidates)
    return cast.cost >= HURTS * side.program.working.u and cast.cost >= WORSE * (other or 0.0)


def describe(cast: Cast) -> str:
    side, other = SIDES if cast.is_the_candidates else SIDES[::-1]
    what = name_of(cast.term).partition(" in ")[0]
    does = f"holds {what} in" if cast.term.step is None else f"rounds {what} to"
    return f"the {side} {does} {cast.term.dtype.name}, where the {other} has {cast.other.name}"


def _spans(is_the_candidates: bool, own: Place | None, other: Place | None = None) -> tuple[Span, Span]:
    spans = Span(None, own), Span(None, other)
    return spans if is_the_candidates else spans[::-1]


def _of_a_cast(cast: Cast) -> Difference:
    end, counterpart = (each.step for each in cast.ends)
    assert end is not None and counterpart is not None
    evidence = f"that rounding alone, in a float64 run, changes the result of {end.name} by {cast.cost:.2g} of its size"
    spans = _spans(cast.is_the_candidates, cast.step.place, counterpart.place)
    return Difference(Verdict.IMPRECISE, Kind.REDUCED_PRECISION, describe(cast), *spans, cast.cost, [evidence])


def _unlifted(found: Comparison) -> Iterator[Difference]:
    """Even where both sides have the same bits. Equal draws are as good as an argument."""
    for side in (found.own, found.other):
        for step in (each for each in side.program.steps if each.note.refusal and not each.note.is_drawn):
            yield Difference(
                Verdict.UNCHECKED, Kind.NO_REFERENCE, str(step.note.refusal), *_spans(side is found.own, step.place)
            )
    results = [found.other.true(each.other.name) for each in found.pairs if each.own.value.format]
    results += [found.other.lifted.kept[partner.term] for term, partner in found.unread if term.format]
    if results and not any(each.size and tamed(each).any() for each in results):
        reason = "the results are all zero or not finite, as other functions' might be. Give it other inputs"
        yield Difference(Verdict.UNCHECKED, Kind.INCONCLUSIVE, reason, *_spans(True, None))
    programs = found.own.program, found.other.program
    has_floats = any(e.format and not e.is_a_table for side in programs for step in side.steps for e in step.results)
    if (left := _left_over(found)) is not None:
        yield Difference(Verdict.UNCHECKED, Kind.INCONCLUSIVE, left, *_spans(True, None))
    elif not (results or found.inner or found.differences) and has_floats:
        reason = "they return equal integers, but the numbers behind those could not be paired. Return the scores too"
        yield Difference(Verdict.UNCHECKED, Kind.INCONCLUSIVE, reason, *_spans(True, None))
    if found.is_cut_short:
        yield Difference(
            Verdict.UNCHECKED, Kind.SKIPPED, "the search ended here, with so many differences", *_spans(True, None)
        )


def _left_over(found: Comparison) -> str | None:
    """Of two programs. What only one of them computes besides is no reason for doubt."""
    if found.own.program.recording.ends is None:
        return None
    if any(each.program.recording.is_cut_short for each in (found.own, found.other)):
        return "a program has more ops or results than a shadow holds, so only its beginning was compared"
    if found.crossed is not None:
        first, second = (each.name for each in found.crossed)
        return f"the candidate's {first} and its {second} come in the other order in the reference, as if swapped"
    left = [[each for each in side if each.result or each.is_last] for side in found.unmatched_ends()]
    if all(left):
        named = (f"{side[0].name}, of shape {list(side[0].term.shape)}" for side in left)
        return "each program has a result that the other has nothing like: {} here, and {} there".format(*named)
    return None if found.pairs or found.unread else "the programs have no result in common. Let both print or save one"


def _of_the_real_results(measured: list[Accuracy | None], has_a_reason: bool) -> Iterator[Difference]:
    for side, each in zip(SIDES, measured, strict=True):
        spans = _spans(side == SIDES[0], each.overflow if each else None)
        if each is not None and not each.is_finite:
            summary = f"the {side}'s real {each.result} has NaN or infinity, where its true value is finite"
            evidence = [f"the first sample that is not finite is from {each.overflow.op}"] if each.overflow else []
            yield Difference(Verdict.IMPRECISE, Kind.NON_FINITE, summary, *spans, evidence=evidence)
        elif each is not None and each.unstable is not None and each.is_explained and not has_a_reason:
            summary = f"the {side} amplifies rounding far more than the other side, and is off by {each.error:.2g}"
            evidence = [f"its error grows most in {each.unstable.op}, as where terms cancel"]
            spans = _spans(side == SIDES[0], each.unstable)
            yield Difference(Verdict.IMPRECISE, Kind.UNSTABLE_ALGORITHM, summary, *spans, evidence=evidence)
        elif each is not None and not each.is_explained and not has_a_reason:
            summary = f"the {side}'s real {each.result} is off by {each.error:.2g}"
            summary += f", where rounding each of its steps gives {each.expected:.2g}"
            yield Difference(
                Verdict.UNCHECKED, Kind.INCONCLUSIVE, f"{summary}, and no checked kernel explains that", *spans
            )
