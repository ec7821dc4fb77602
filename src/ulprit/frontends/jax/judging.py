"""The verdict on one run of a jaxpr, with what only XLA needs: flushing, masks, and primitives taken on trust."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from ulprit.errors import NoJudgement
from ulprit.frontends.jax.interpreter import Notes, evaluate, is_opaque, to_numbers
from ulprit.judging.jitter.case import Outcome, judge_function
from ulprit.judging.jitter.fit import Code
from ulprit.judging.jitter.noise import Evaluation, Model, Noise
from ulprit.judging.problems import misfit
from ulprit.numerics.ball import distance
from ulprit.numerics.formats import Array, format_of, widen
from ulprit.rules.call import Output
from ulprit.verdicts import Cause, Judgement, Kind, Problem, Verdict


def judged(jaxpr: Any, inputs: Sequence[Any], results: Sequence[Any]) -> Outcome:
    names = ["the result"] if len(results) == 1 else [f"result {at}" for at in range(len(results))]
    values = [None if is_opaque(each) or each.dtype == jax.dtypes.float0 else to_numbers(each) for each in results]
    outputs, notes = list(map(Output, names, values)), Notes()
    plain = partial(evaluate, jaxpr, inputs, notes=notes)
    try:
        outcome = _judged(outputs, plain)
        if outcome.judgement.verdict in (Verdict.BUG, Verdict.UNCHECKED):
            outcome = _with_flushing(outputs, plain, outcome)
        if outcome.judgement.verdict is Verdict.BUG:
            outcome = _with_selections(outputs, plain, outcome)
        notes.require_time()  # a band that lacks some of its runs is too narrow
    except NoJudgement as refusal:
        return Outcome(Judgement.unchecked(refusal.kind, str(refusal)))
    if notes.on_trust and not outcome.judgement.problems:
        trusted = " and ".join(sorted(notes.on_trust))
        reason = f"its primitive {trusted} has no reference and was taken on trust. The rest of it shows no fault"
        return Outcome(Judgement.unchecked(Kind.NO_REFERENCE, reason))
    return outcome


def _judged(outputs: Sequence[Output], evaluation: Evaluation) -> Outcome:
    return judge_function(outputs, evaluation, Code(may_cut=jax.default_backend() != "cpu", may_add_narrowly=True))


def _with_flushing(outputs: Sequence[Output], plain: Callable[..., list[Array | None]], found: Outcome) -> Outcome:
    """XLA's CPU and TPU take subnormal numbers for zero, which may flip a comparison or make a result infinite.

    If flushing in every step gives the result, that is the cause. Fusion and constant folding may spare some steps, so
    there is no verdict if only elements misfit that flushing changes. A library that tests `x > 0` on a subnormal
    number may take it for a zero of the other sign.
    """
    problem = found.judgement.problems[0]
    if problem.measure is None:
        return found
    with np.errstate(all="ignore"):
        runs = [plain(Noise(Model(), 0), flush=zero) for zero in (None, 0.0, -0.0)]
        changed = [_differ(true, kept) | _differ(true, turned) for true, kept, turned in zip(*runs, strict=True)]
    if not any(map(np.any, changed)):
        return found
    if _judged(outputs, partial(plain, flush=0.0)).judgement.verdict not in (Verdict.BUG, Verdict.UNCHECKED):
        summary = f"{misfit(problem.measure)} because subnormal numbers are flushed to zero"
        flush = Problem(Verdict.IMPRECISE, Kind.REDUCED_PRECISION, summary, problem.example, measure=problem.measure)
        return Outcome(Judgement.of(replace(flush, cause=Cause.FLUSH)))

    def elsewhere(noise: Noise) -> list[Array | None]:
        triples = zip(plain(noise), outputs, changed, strict=True)
        return [own if own is None or got.value is None else _put(mask, got.value, own) for own, got, mask in triples]

    rest = _judged(outputs, elsewhere)
    if rest.judgement.verdict is Verdict.BUG:
        return rest
    reason = "it misfits only where the result depends on which of its steps flush subnormal numbers to zero"
    return Outcome(Judgement.of(Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, reason, problem.example)))


def _with_selections(outputs: Sequence[Output], plain: Callable[..., list[Array | None]], found: Outcome) -> Outcome:
    """XLA may turn a product with a boolean mask into a selection, so 0·∞ is 0. A NaN shows that it has not."""
    problem = found.judgement.problems[0]
    with np.errstate(all="ignore"):
        as_written, as_selected = (plain(Noise(Model(), 0), selects=each) for each in (False, True))
        if problem.measure is None or not any(map(np.any, map(_differ, as_written, as_selected))):
            return found

    def selected(noise: Noise) -> list[Array | None]:
        triples = zip(plain(noise, selects=True), outputs, as_written, strict=True)
        return [
            own if own is None or got.value is None or true is None else _put(_kept(true, got.value), got.value, own)
            for own, got, true in triples
        ]

    if (rest := _judged(outputs, selected)).judgement.verdict is Verdict.BUG:
        return rest
    reason = (
        "without jit a step makes NaN of 0·∞ or 0·NaN, and here it has not, as where XLA turns a product with a mask "
        "into a selection. Write that product as jnp.where"
    )
    return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, reason))


def _kept(true: Array, got: Array) -> Array:
    """Where the result is as little finite as it is without jit."""
    return np.asarray(~np.isfinite(widen(true)) & ~np.isfinite(widen(got)))


def _differ(first: Array | None, second: Array | None) -> Array | bool:
    return first is not None and second is not None and distance(widen(first), widen(second)) > 0


def _put(mask: Array | bool, got: Array, own: Array) -> Array:
    return np.where(mask, widen(got) if format_of(got.dtype) else got, own)
