"""What a compiler or a library may do beyond rounding: flush, select, join divisions, pivot, approximate."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.graph import Graph
from ulprit.judging.jitter.evaluation import Jitter, Liberties
from ulprit.judging.jitter.fit import CodeUnderTest
from ulprit.judging.jitter.verdict import Outcome, judge_function
from ulprit.judging.ladder import FLUSH
from ulprit.judging.problems import imprecise, misfit
from ulprit.numerics.ball import distance
from ulprit.numerics.formats import FLOAT32, Array, format_of, widen
from ulprit.numerics.noise import Evaluation, Model, Noise, finite
from ulprit.rules.call import Output
from ulprit.verdicts import Cause, Judgement, Kind, Problem, Verdict

NO_PASS = (Verdict.BUG, Verdict.UNCHECKED)


def with_liberties(
    graph: Graph,
    inputs: Sequence[Array],
    outputs: Sequence[Output],
    code: CodeUnderTest,
    as_written: Callable[[Evaluation], Outcome],
) -> Outcome:
    """Every graph's verdict. `as_written` gives the one that holds if its compiler has taken no liberty."""
    try:
        for ends_loops in (False, True):
            plain = Jitter(graph, inputs, code, ends_loops=ends_loops)
            with np.errstate(all="ignore"):
                outcome = _excused(outputs, plain, code, as_written(plain))
            if not plain.has_stalled:
                break
        plain.require_time()  # a band that lacks some of its runs is too narrow
    except NoJudgement as refusal:
        return Outcome(Judgement.unchecked(refusal.kind, str(refusal)))
    return outcome


def _excused(outputs: Sequence[Output], plain: Jitter, code: CodeUnderTest, found: Outcome) -> Outcome:
    # On the witness's ±1 nothing is subnormal or infinite.
    if not plain.graph.has_values or any(each.is_on_witness for each in found.judgement.problems):
        return found
    if code.may_flush and found.judgement.verdict in NO_PASS:
        found = _with_flushing(outputs, plain, code, found)
    simplified = [_with_selections, _with_joined_divisions] * code.may_simplify
    for excused in [*simplified, *[_with_other_pivots] * plain.graph.may_pivot, _with_other_zeros]:
        if found.judgement.verdict is Verdict.BUG and found.judgement.problems[0].measure is not None:
            found = excused(outputs, plain, code, found)
    return found


def _with_flushing(outputs: Sequence[Output], plain: Jitter, code: CodeUnderTest, found: Outcome) -> Outcome:
    """XLA's CPU and TPU take subnormal numbers for zero, which may flip a comparison or make a result infinite.

    If flushing in every step gives the result, that is the cause. Fusion and constant folding may spare some steps, so
    there is no verdict if only elements misfit that flushing changes. A library that tests `x > 0` on a subnormal
    number may take it for a zero of the other sign.
    """
    problem = found.judgement.problems[0]
    if problem.measure is None:
        return found
    runs = [plain(Noise(Model(), 0), Liberties(zero)) for zero in (None, 0.0, -0.0)]
    changed = [_differ(true, kept) | _differ(true, turned) for true, kept, turned in zip(*runs, strict=True)]
    if not any(map(np.any, changed)):
        return found
    if judge_function(outputs, partial(plain, liberties=Liberties(0.0)), code).judgement.verdict not in NO_PASS:
        summary = f"{misfit(problem.measure)} because {FLUSH.description}"
        flush = Problem(Verdict.IMPRECISE, Kind.REDUCED_PRECISION, summary, problem.example, measure=problem.measure)
        return Outcome(Judgement.of(replace(flush, cause=Cause.FLUSH)))
    return _apart_from(changed, outputs, plain, code, "which of its steps flush subnormal numbers to zero")


def _apart_from(
    masks: Sequence[Array | bool], outputs: Sequence[Output], plain: Jitter, code: CodeUnderTest, choice: str
) -> Outcome:
    """A bug elsewhere stands. `choice` is the one on which the masked elements depend."""

    def elsewhere(noise: Noise) -> list[Array | None]:
        triples = zip(plain(noise), outputs, masks, strict=True)
        return [own if own is None or got.value is None else _put(mask, got.value, own) for own, got, mask in triples]

    if (rest := judge_function(outputs, elsewhere, code)).judgement.verdict is Verdict.BUG or rest.is_suspect:
        return rest
    return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, f"it misfits only where the result depends on {choice}"))


def _with_selections(outputs: Sequence[Output], plain: Jitter, code: CodeUnderTest, found: Outcome) -> Outcome:
    """XLA may turn a product with a boolean mask into a selection, so 0·∞ is 0. A NaN shows that it has not."""
    as_written, as_selected = (plain(Noise(Model(), 0), Liberties(selects=each)) for each in (False, True))
    if not any(map(np.any, map(_differ, as_written, as_selected))):
        return found

    def selected(noise: Noise) -> list[Array | None]:
        triples = zip(plain(noise, Liberties(selects=True)), outputs, as_written, strict=True)
        return [
            own if own is None or got.value is None or true is None else _put(_kept(true, got.value), got.value, own)
            for own, got, true in triples
        ]

    if (rest := judge_function(outputs, selected, code)).judgement.verdict is Verdict.BUG or rest.is_suspect:
        return rest
    reason = (
        "without jit a step makes NaN of 0·∞ or 0·NaN, and here it has not, as where XLA turns a product with a mask "
        "into a selection. Write that product as jnp.where"
    )
    return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, reason))


def _with_joined_divisions(outputs: Sequence[Output], plain: Jitter, code: CodeUnderTest, found: Outcome) -> Outcome:
    """XLA makes one division of two, and the product that this takes may overflow or underflow. It spares some."""
    problem, joined = found.judgement.problems[0], Liberties(joins_divisions=True)
    true, kept, flushed = (plain(Noise(Model(), 0), each) for each in (None, joined, replace(joined, zero=0.0)))
    if problem.measure is None or not any(map(np.any, map(_differ, true, kept))):
        return found
    if judge_function(outputs, partial(plain, liberties=joined), code).judgement.verdict not in NO_PASS:
        summary = misfit(problem.measure) + " because a/b/c or a/(b/c) becomes one division, of a product out of range"
        lost = Problem(Verdict.IMPRECISE, Kind.UNSTABLE_ALGORITHM, summary, problem.example, measure=problem.measure)
        return Outcome(Judgement.of(replace(lost, cause=Cause.OVERFLOW)))
    changed = [_differ(own, one) | _differ(own, other) for own, one, other in zip(true, kept, flushed, strict=True)]
    return _apart_from(changed, outputs, plain, code, "which of its divisions are joined, as a/b/c into a/(b·c)")


def _with_other_pivots(outputs: Sequence[Output], plain: Jitter, code: CodeUnderTest, found: Outcome) -> Outcome:
    """Ties have more winners than a band has runs. So an output that depends on them is left out whole."""
    first, last = (plain(Noise(Model(), 0), Liberties(pivots=way)) for way in (-2, 2))
    changed = [
        bool(np.any(distance(widen(a), widen(b)) > FLOAT32.u * abs(finite(a)).max(initial=0)))
        if a is not None and b is not None
        else False
        for a, b in zip(first, last, strict=True)
    ]
    return _apart_from(changed, outputs, plain, code, "which of equal pivots LU takes") if any(changed) else found


def _with_other_zeros(outputs: Sequence[Output], plain: Jitter, code: CodeUnderTest, found: Outcome) -> Outcome:
    """A sum of −0 is 0 or −0, by whether it starts from 0. A later 1/x or atan2 shows which."""
    first, second = (plain(Noise(Model(), 0), Liberties(open_zero=zero)) for zero in (0.0, -0.0))
    if not any(map(np.any, changed := list(map(_differ, first, second)))):
        return found
    return _apart_from(changed, outputs, plain, code, "the sign of a zero that a sum or a maximum gives")


def _kept(true: Array, got: Array) -> Array:
    """Where the result is as little finite as it is without jit."""
    return np.asarray(~np.isfinite(widen(true)) & ~np.isfinite(widen(got)))


def _differ(first: Array | None, second: Array | None) -> Array | bool:
    return first is not None and second is not None and distance(widen(first), widen(second)) > 0


def _put(mask: Array | bool, got: Array, own: Array) -> Array:
    return np.where(mask, widen(got) if format_of(got.dtype) else got, own)


def as_an_approximation(outputs: Sequence[Output], plain: Evaluation, code: CodeUnderTest) -> Outcome:
    """Libraries differ at poles and outside the domain. An error in the lower half of the digits is `imprecise`."""
    got = np.asarray(outputs[0].value)
    own, is_defined = format_of(got.dtype), np.isfinite(np.asarray(plain(Noise(Model(), 0))[0]))
    outcome = judge_function(outputs, lambda noise: [_put(~is_defined, got, np.asarray(plain(noise)[0]))], code)
    measure = next((each.measure for each in outcome.judgement.problems if each.verdict is not Verdict.IMPRECISE), None)
    if measure is None or own is None:
        return outcome
    sizes = np.abs(measure.expected)
    if np.all(~measure.wrong | (measure.error <= math.sqrt(own.u) * (sizes + np.median(sizes[is_defined])))):
        problem = imprecise(Cause.APPROXIMATION, "the library approximates it coarsely", measure, own, is_a_guess=True)
        return replace(outcome, judgement=Judgement.of(problem))
    return outcome
