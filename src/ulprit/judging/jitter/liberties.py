"""What a compiler or a library may do beyond rounding: flush, select, regroup factors, pivot, approximate."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.graph import Graph, Op
from ulprit.judging.jitter.evaluation import Jitter
from ulprit.judging.jitter.fit import CodeUnderTest
from ulprit.judging.jitter.regrouping import Regrouping
from ulprit.judging.jitter.rewrites import Liberties, Masks, Selections, changed
from ulprit.judging.jitter.selections import some_selections
from ulprit.judging.jitter.verdict import Outcome
from ulprit.judging.ladder import FLUSH
from ulprit.judging.problems import imprecise, misfit
from ulprit.numerics.ball import distance
from ulprit.numerics.comparison import Measure
from ulprit.numerics.formats import FLOAT32, Array, format_of, widen
from ulprit.numerics.noise import Evaluation, Model, Noise, finite
from ulprit.rules.call import Output
from ulprit.verdicts import Cause, Judgement, Kind, Problem, Verdict

REACH = 4  # chosen: times what regrouping changes. Of a larger error, most is rounding, which the band allows
NO_PASS = (Verdict.BUG, Verdict.UNCHECKED)
NONE = Liberties()
REGROUPED = [Liberties(regrouping=each, follows_moves=moves) for moves in (False, True) for each in Regrouping]
_RECIPROCAL = "a division becomes a product with the divisor's reciprocal, which is out of range"
# XLA joins broadcast factors in too few places for that to be a cause by itself.
REGROUPINGS = {
    Regrouping.RECIPROCALS: (Cause.OVERFLOW, _RECIPROCAL),
    Regrouping.COMPUTED_RECIPROCALS: (Cause.OVERFLOW, _RECIPROCAL),
    Regrouping.CONSTANTS: (Cause.OVERFLOW, "constant factors are joined into one, which is out of range"),
    Regrouping.DIVISIONS: (Cause.OVERFLOW, "a/b/c or a/(b/c) becomes one division, of a product out of range"),
    Regrouping.ADDENDS: (
        Cause.FORMULA,
        "constants that are added in turn are joined and rounded, as 1 - x + eps into (1 + eps) - x",
    ),
}


JudgeBy: TypeAlias = Callable[[Evaluation], Outcome]


def with_liberties(
    graph: Graph,
    inputs: Sequence[Array],
    outputs: Sequence[Output],
    code: CodeUnderTest,
    in_a_band: JudgeBy,
    by_its_rule: Callable[[], Outcome] | None = None,
) -> Outcome:
    """Every graph's verdict. `in_a_band` judges the outputs by some evaluation, and `by_its_rule` those of one op."""
    try:
        for ends_loops in (False, True):
            plain = Jitter(graph, inputs, code, ends_loops=ends_loops)
            with np.errstate(all="ignore"):
                outcome = _Excuses(outputs, plain, code, in_a_band).decide(by_its_rule)
            if not plain.has_stalled:
                break
        plain.require_time()  # a band that lacks some of its runs is too narrow
    except NoJudgement as refusal:
        return Outcome(Judgement.unchecked(refusal.kind, str(refusal)))
    return outcome


class _Excuses:
    """Each `_with` method takes the outcome so far.

    A compiler may take several liberties in one function. So what one excuse has masked stays masked.
    A selection changes the reference for all of them, so they are tried without it first.
    """

    def __init__(
        self,
        outputs: Sequence[Output],
        plain: Jitter,
        code: CodeUnderTest,
        judge: JudgeBy,
        selects: Selections | None = None,
    ) -> None:
        self.outputs, self.plain, self.code, self.judge, self._selects = outputs, plain, code, judge, selects
        self._masks_a_suspect = False
        self._telling: list[Liberties] | None = None
        self._masks: list[Array | bool] = [False] * len(outputs)

    def decide(self, by_its_rule: Callable[[], Outcome] | None) -> Outcome:
        graph, code = self.plain.graph, self.code
        op = graph.nodes[0].op if len(graph.nodes) == len(self.outputs) == 1 else None
        if code.may_approximate and isinstance(op, Op) and op.is_approximation:
            found = self._as_an_approximation()
        else:
            found = self.judge(self.plain) if by_its_rule is None else by_its_rule()
        # On the witness's ±1 nothing is subnormal or infinite.
        if graph.stepwise is not None or any(each.is_on_witness for each in found.judgement.problems):
            return found
        found = self._excused(found)
        selections: list[Callable[[Outcome], Outcome]] = [partial(self._with_selections, masks=each) for each in Masks]
        for excused in [*selections, self._with_some_selections] if code.may_simplify else ():
            if found.judgement.verdict is Verdict.BUG and found.judgement.problems[0].measure is not None:
                found = excused(found)
        return found

    def _excused(self, found: Outcome) -> Outcome:
        graph, code = self.plain.graph, self.code
        for excused, is_allowed, verdicts in (
            (self._with_regrouping, code.may_simplify, [*NO_PASS, Verdict.IMPRECISE]),
            (self._with_flushing, code.may_flush, NO_PASS),
            (self._with_some_regrouping, code.may_simplify, [Verdict.BUG]),
            (self._with_other_pivots, graph.may_pivot, [Verdict.BUG]),
            (self._with_other_zeros, True, [Verdict.BUG]),
        ):
            is_due = is_allowed and found.judgement.verdict in verdicts
            if is_due and (measure := found.judgement.problems[0].measure) is not None:
                found = excused(found, measure)
        return found

    def _true(self, liberties: Liberties = NONE, **more: Any) -> list[Array | None]:
        return self._run(Noise(Model(), 0), replace(liberties, **more))

    def _run(self, noise: Noise, liberties: Liberties) -> list[Array | None]:
        return self.plain(noise, replace(liberties, selects=self._selects or liberties.selects))

    def _judged(self, liberties: Liberties) -> Outcome:
        def beside_the_masks(noise: Noise) -> list[Array | None]:
            triples = zip(self._run(noise, liberties), self.outputs, self._masks, strict=True)
            return [
                _put(mask, got.value, own) if own is not None and got.value is not None and np.any(mask) else own
                for own, got, mask in triples
            ]

        return self.judge(beside_the_masks)

    def _is_negligible(self, found: Outcome, true: Sequence[Array | None], *runs: Sequence[Array | None]) -> bool:
        """Whether a liberty would only give the same outcome, at the same cost again."""
        slack = [found.slack.get(each.name, 0) for each in self.outputs]
        return not any(map(np.any, changed(true, *runs, slack=slack)))

    def _outside(self, masks: Sequence[Array | bool], excuse: Outcome) -> Outcome:
        """A bug beside the masked elements stands."""
        self._masks = [old | new for old, new in zip(self._masks, masks, strict=True)]
        self._masks_a_suspect |= excuse.is_suspect
        rest = self._judged(NONE)
        if rest.judgement.verdict is Verdict.BUG or rest.is_suspect:
            return rest
        return replace(excuse, is_suspect=self._masks_a_suspect)

    def _telling_regroupings(self, found: Outcome) -> list[Liberties]:
        """Those that change some result."""
        if self._telling is None:
            true = self._true()
            self._telling = [each for each in REGROUPED if not self._is_negligible(found, true, self._true(each))]
        return self._telling

    def _with_regrouping(self, found: Outcome, measure: Measure) -> Outcome:
        """XLA regroups steps. If doing so wherever it can gives the result, that is the cause.

        Code that is not compiled from the reference may instead have forgotten the constant that this would lose.
        """
        for liberties in self._telling_regroupings(found):
            if (regrouping := liberties.regrouping) is None or regrouping not in REGROUPINGS:
                continue
            (cause, description), judgement = REGROUPINGS[regrouping], self._judged(liberties).judgement
            if judgement.verdict in NO_PASS or (judgement.problems and found.judgement.verdict not in NO_PASS):
                continue
            if regrouping is Regrouping.ADDENDS and not self.code.is_compiled:
                reason = f"{misfit(measure)}, as if a small constant were left out. Under jit, {description}"
                return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, reason), is_suspect=True)
            return _because(description, Kind.UNSTABLE_ALGORITHM, cause, measure)
        return found

    def _with_flushing(self, found: Outcome, measure: Measure) -> Outcome:
        """XLA's CPU and TPU take subnormal numbers for zero, which may flip a comparison or make a result infinite.

        If flushing in every step gives the result, that is the cause. Fusion and constant folding may spare some steps,
        so there is no verdict if only elements misfit that flushing changes. A library that tests `x > 0` on a
        subnormal number may take it for a zero of the other sign.
        """
        runs = [self._true(flushed=zero) for zero in (None, 0.0, -0.0)]
        if self._is_negligible(found, *runs):
            return found
        if self._judged(Liberties(flushed=0.0)).judgement.verdict not in NO_PASS:
            return _because(FLUSH.description, Kind.REDUCED_PRECISION, Cause.FLUSH, measure)
        return self._outside(changed(*runs), _depending_on("which of its steps flush subnormal numbers to zero"))

    def _with_selections(self, found: Outcome, masks: Selections) -> Outcome:
        """XLA may turn a product with a boolean mask into a selection, so 0·∞ is 0. A NaN shows that it has not."""
        as_written = self._true()
        moved = changed(as_written, self._true(selects=masks))
        if not any(map(np.any, moved)):
            return found
        kept = [at & _kept(true, got.value) for at, true, got in zip(moved, as_written, self.outputs, strict=True)]
        reason = (
            "as written, a product with 0 gives NaN or −0, and here it has given 0, as where XLA turns a product with "
            "a mask into a selection. Write that product as a `where`"
        )
        selecting = _Excuses(self.outputs, self.plain, self.code, self.judge, selects=masks)
        return selecting._excused(selecting._outside(kept, Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, reason))))

    def _with_some_selections(self, found: Outcome) -> Outcome:
        """Of several such products any few may have become selections. The choice nearest to the result is judged."""
        choice = some_selections(self.outputs, lambda noise, chosen: self._run(noise, Liberties(selects=chosen)))
        found = found if choice.nearest is None else self._with_selections(found, choice.nearest)
        if choice.is_complete or found.judgement.verdict is not Verdict.BUG:
            return found
        reason = "it misfits, but has too many products with a mask to try which of them XLA has turned into selections"
        return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, reason), is_suspect=True)

    def _with_some_regrouping(self, found: Outcome, _: Measure) -> Outcome:
        """It spares some steps, and may flush as well. That excuses no error far beyond what regrouping changes."""
        if not (telling := self._telling_regroupings(found)):
            return found
        true, runs = self._true(), [*map(self._true, telling), *(self._true(each, flushed=0.0) for each in REGROUPED)]
        masks = [_within_reach(got.value, *own) for got, *own in zip(self.outputs, true, *runs, strict=True)]
        excuse = _depending_on("which of its steps a compiler may have regrouped")
        return self._outside(masks, excuse)

    def _with_other_pivots(self, found: Outcome, _: Measure) -> Outcome:
        """Ties have more winners than a band has runs. So an output that depends on them is left out whole."""
        moved = [
            a is not None
            and b is not None
            and bool(np.any(distance(widen(a), widen(b)) > FLOAT32.u * abs(finite(a)).max(initial=0)))
            for a, b in zip(self._true(pivots=-2), self._true(pivots=2), strict=True)
        ]
        return self._outside(moved, _depending_on("which of equal pivots LU takes")) if any(moved) else found

    def _with_other_zeros(self, found: Outcome, _: Measure) -> Outcome:
        """A sum of −0 is 0 or −0, by whether it starts from 0. A later 1/x or atan2 shows which."""
        runs = self._true(open_zero=0.0), self._true(open_zero=-0.0)
        quadruples = zip(changed(*runs), self.outputs, *runs, strict=True)
        explained = [
            mask & (_has_its_size(got.value, a) | _has_its_size(got.value, b)) for mask, got, a, b in quadruples
        ]
        if not any(map(np.any, explained)):
            return found
        excuse = _depending_on("the sign of a computed zero, which is open")
        return self._outside(explained, replace(excuse, is_suspect=False))

    def _as_an_approximation(self) -> Outcome:
        """Libraries differ at poles and outside the domain. An error in the lower half of the digits is `imprecise`."""
        got = np.asarray(self.outputs[0].value)
        own, is_defined = format_of(got.dtype), np.isfinite(np.asarray(self._true()[0]))
        if got.shape != is_defined.shape:
            return self.judge(self.plain)
        outcome = self.judge(lambda noise: [_put(~is_defined, got, np.asarray(self.plain(noise)[0]))])
        measure = next(
            (each.measure for each in outcome.judgement.problems if each.verdict is not Verdict.IMPRECISE), None
        )
        if measure is None or own is None:
            return outcome
        sizes = np.abs(measure.expected)
        if np.all(~measure.wrong | (measure.error <= math.sqrt(own.u) * (sizes + np.median(sizes[is_defined])))):
            problem = imprecise(
                Cause.APPROXIMATION, "the library approximates it coarsely", measure, own, is_a_guess=True
            )
            return Outcome(Judgement.of(problem))
        return outcome


def _because(description: str, kind: Kind, cause: Cause, measure: Measure) -> Outcome:
    summary = f"{misfit(measure)} because {description}"
    return Outcome(
        Judgement.of(Problem(Verdict.IMPRECISE, kind, summary, measure.example(), cause=cause, measure=measure))
    )


def _depending_on(choice: str) -> Outcome:
    """The elements that depend on it could hold anything, so it is suspect."""
    reason = f"it misfits only where the result depends on {choice}"
    return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, reason), is_suspect=True)


def _within_reach(got: Array | None, true: Array | None, *runs: Array | None) -> Array | bool:
    """Where some run differs from the true one, and the result not by far more. An infinity excuses no number."""
    if got is None or true is None:
        return False
    changes = [distance(widen(true), widen(np.asarray(each))) for each in runs]
    if format_of(got.dtype) is None:
        return np.asarray(np.max(changes, 0) > 0)
    error = distance(widen(got), widen(true))
    reach = np.max([np.where(np.isfinite(error), finite(each), each) for each in changes], 0)
    # A run's 0/0 says nothing of what regrouping only one side would give.
    is_open = np.any([np.isnan(widen(np.asarray(each))) for each in runs], 0) & ~np.isnan(widen(true))
    return np.asarray(is_open | ((reach > 0) & (error <= REACH * reach)))


def _has_its_size(got: Array | None, run: Array | None) -> Array | bool:
    """To half of the digits. Other mixtures of signs than a run's change only the result's own."""
    if got is None or run is None:
        return False
    own = format_of(got.dtype)
    return np.isclose(np.abs(widen(got)), np.abs(widen(run)), math.sqrt(own.u) if own else 0, 0, equal_nan=True)


def _kept(true: Array | None, got: Array | None) -> Array | bool:
    """Where the result is as little finite as the written one."""
    return true is not None and got is not None and np.asarray(~np.isfinite(widen(true)) & ~np.isfinite(widen(got)))


def _put(mask: Array | bool, got: Array, own: Array) -> Array:
    return np.where(mask, widen(got) if format_of(got.dtype) else got, own)
