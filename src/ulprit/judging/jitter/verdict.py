"""The verdict on a graph of many ops, from the band of its jittered runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.bounds.evidence import is_negligible
from ulprit.judging.jitter.band import Band, could_be_zeros, misfits_only_at_poles
from ulprit.judging.jitter.constants import may_come_from_many_constants, rounded_constants
from ulprit.judging.jitter.curves import other_activation
from ulprit.judging.jitter.directions import Derivatives
from ulprit.judging.jitter.evidence import JitteredShortcut, candidates, is_reproduced
from ulprit.judging.jitter.fit import CodeUnderTest, Fit, is_wide
from ulprit.judging.jitter.other_formulas import (
    is_normwise_rounding,
    keeps_half_its_digits,
    may_come_from_a_table,
    may_come_from_cancellation,
    may_come_from_unseen_steps,
)
from ulprit.judging.jitter.ties import is_rearranged, may_have_other_winners
from ulprit.judging.jitter.trends import LEAST_DEVIATIONS, Trend, jumps_together, leaning, trend
from ulprit.judging.ladder import OWN_DTYPE, Shortcut
from ulprit.judging.problems import imprecise, wrong_result
from ulprit.numerics.comparison import Comparison, Measure, WrongShapeError
from ulprit.numerics.error_shape import (
    ENOUGH_ELEMENTS,
    ENOUGH_FOR_A_FACTOR,
    has_one_exact_factor,
    is_total_loss,
    lost_elements,
    misfits_one_way,
)
from ulprit.numerics.formats import BFLOAT16, FLOAT32, Array, Format, format_of, is_float, widen
from ulprit.numerics.noise import Evaluation, Model
from ulprit.rules.call import Output
from ulprit.verdicts import Cause, Judgement, Kind, Problem, Verdict

SLACK = 2.0**-20  # chosen: of an allowance: far below the lawful bias that the test for a trend allows
LEAST_WIDENING = 1.25  # chosen: of the worst element's allowance, by a shortcut that is named as its cause
BEFORE_AMPLIFIED = (Cause.FLUSH, Cause.OPERANDS, Cause.FORMULA, Cause.LONG_SUM)
SMALL = "half of the digits are right, so a less stable formula than the reference's could be the cause"
OF_THE_REFERENCE = {
    "a step of its reference that cannot be seen were computed in another way": may_come_from_unseen_steps,
    "it and its reference rounded their sines, or a table that looks like sines, differently": may_come_from_a_table,
    "it used an equal formula in which larger terms cancel": may_come_from_cancellation,
    "it had its constants in float32, like the β of a decay's 1 − β": may_come_from_many_constants,
}
NARROW_TRUTH = "the reference returned a type narrower than float64, so it has rounding errors of its own"
AMPLIFIED = "it amplifies rounding more than its reference: inputs close by give errors as large, and unrelated"


@dataclass(frozen=True)
class Outcome:
    judgement: Judgement
    missable: float | None = None  # the largest allowance, over the largest value of its array
    is_weak: bool = False  # zeros would have passed too
    is_suspect: bool = False  # it is unchecked, and errs by more than rounding
    shortcuts: Sequence[Shortcut] = ()  # that it shows, or else those that it may have taken
    has_a_direction: bool = False  # it is a bug, and one changed number accounts for its errors
    # Where elements misfit: by output, how far each true value may move and leave the outcome as it is.
    slack: Mapping[str, Array] = field(default_factory=dict)


def narrowest(arrays: Sequence[Array | None]) -> Format | None:
    """Scalars count only where there is nothing else. 8-bit formats only store, and kernels compute in bfloat16."""
    floats = [(each.ndim, own) for each in arrays if each is not None and (own := format_of(each.dtype))]
    formats = [own for ndim, own in floats if ndim] or [own for _, own in floats]
    found = min(formats, key=lambda each: each.bits, default=None)
    return BFLOAT16 if found is not None and found.bits < BFLOAT16.bits else found


def judge_function(outputs: Sequence[Output], evaluate: Evaluation, code: CodeUnderTest) -> Outcome:
    try:
        with np.errstate(all="ignore"):
            return _FunctionJudge(outputs, evaluate, code).decide()
    except NoJudgement as refusal:
        return Outcome(Judgement.unchecked(refusal.kind, str(refusal)))
    except WrongShapeError as error:
        return Outcome(Judgement.of(Problem(Verdict.BUG, Kind.WRONG_METADATA, error.against("the reference gives"))))


class _FunctionJudge:
    def __init__(self, outputs: Sequence[Output], evaluate: Evaluation, code: CodeUnderTest) -> None:
        self.outputs, self.evaluate, self.code = outputs, evaluate, code
        self.lawful, self.derivatives = Model(code.floor), Derivatives()

    def decide(self) -> Outcome:
        band = Band(self.evaluate, self.lawful)
        if len(band.values) != len(self.outputs):
            summary = f"it gives {len(self.outputs)} arrays, where the reference gives {len(band.values)}"
            return Outcome(Judgement.of(Problem(Verdict.BUG, Kind.WRONG_METADATA, summary)))
        comparison = band.settle(self.outputs)
        if comparison.is_vacuous:
            return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, "the reference is unbounded for these inputs"))
        if not comparison.fits and all(map(misfits_only_at_poles, comparison.measures)):
            reason = "it is not finite where rounding alone could take a divisor of the reference to zero"
            return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, reason))
        if undefined := [(each, at) for each in comparison.measures if (at := self._undefined(band, each)).any()]:
            return self._apart_from(undefined)
        if not comparison.fits and all(band.depends_on_signs(each) for each in comparison.measures if each.wrong.any()):
            reason = (
                "its reference depends on the signs of a factorisation's vectors, which are free. Fix those in both"
            )
            return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, reason), is_suspect=True)
        if not comparison.fits and may_have_other_winners(band, comparison):
            is_suspect = not any(map(is_rearranged, comparison.measures))
            reason = "it differs as much as another winner among equal values would. Break ties alike in both"
            return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, reason), is_suspect=is_suspect)
        if not comparison.fits:
            slack = {each.name: np.where(each.wrong, 0, SLACK * each.allowance) for each in comparison.measures}
            return replace(self._outside_the_band(band, comparison, None), slack=slack)
        if not comparison.matches and (found := trend(band, comparison, self.derivatives)) is not None:
            return self._outside_the_band(band, Comparison([found.measure]), found)
        if blind := [self.outputs[band.position_of(each)] for each in comparison.measures if band.is_blind(each)]:
            return self._blind_to(blind)
        for measure in comparison.measures if self.code.may_be_narrow else ():
            if jumps_together(band, measure):
                reason = (
                    f"more of {measure.name} jumps than in any rounded run of the reference, as under another limit"
                )
                return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, reason))
            change = leaning(band, measure, self.derivatives)
            likeness = (
                f"together they are as if {change}" if change else other_activation(band, measure, LEAST_DEVIATIONS)
            )
            if likeness is not None:
                return _suspected(measure, f"each error of {measure.name} could be rounding, but {likeness}")
        if (lost := self._lost_to_the_floor(band, comparison)) is not None:
            reason = (
                f"elements of {lost.name} err by up to {_largest(lost.error):.2g}, as much as their size. That is "
                "rounding only if steps that the reference keeps wider, like positions or angles, are in 16 bits"
            )
            return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, reason))
        if (drifting := self._within_a_drift(comparison)) is not None:
            reason = (
                f"the errors of {drifting.name} have one direction, as under a wrong divisor. Rounding allows that "
                "much only for a running variance of data far from zero, so try data around zero"
            )
            return _suspected(drifting, reason)
        is_exact = comparison.is_exact and not self.lawful.notes.has_a_narrow_truth
        judgement = Judgement(Verdict.EXACT if is_exact else Verdict.ROUNDING, closeness=comparison.closeness)
        return Outcome(judgement, _missable(comparison), any(map(could_be_zeros, comparison.measures)))

    def _blind_to(self, outputs: Sequence[Output]) -> Outcome:
        first, more = outputs[0], len(outputs) - 1
        name = first.path or first.name
        reason = f"on these inputs rounding alone could change {name}, or a part of it, by as much as its size"
        others = f". The same goes for {more} more of its {len(self.outputs)} results" * (more > 0)
        rest = ". Its other results fit" * (sum(each.value is not None for each in self.outputs) > len(outputs))
        reason = f"{reason}, so a wrong result would fit too{others}{rest}"
        return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, reason))

    def _lost_to_the_floor(self, band: Band, comparison: Comparison) -> Measure | None:
        """An output that fits, but is nearly all error somewhere, and would not be with the reference's own dtypes."""
        if not self.code.may_be_narrow or band.may_jump:
            return None
        floats = (each for each in comparison.measures if is_float(each.got) and not could_be_zeros(each))
        if not (names := {each.name for each in floats if lost_elements(each).any()}):
            return None
        as_stated = Band(self.evaluate, Model(FLOAT32)).settle(self.outputs)
        return next((each for each in as_stated.measures if each.name in names and is_total_loss(each)), None)

    def _within_a_drift(self, comparison: Comparison) -> Measure | None:
        """An output that fits only by a running mean's drift, which differs between rows, and yet has one direction."""
        names = {each.name for each in comparison.measures if is_wide(each) and not each.matches}
        if self.code.is_compiled or not self.lawful.notes.has_a_far_mean or not names:
            return None
        band = Band(self.evaluate, replace(self.lawful, has_running_means=False))
        for measure in (each for each in band.settle(self.outputs).measures if each.name in names):
            fit = Fit(band, measure, Derivatives(), self.code, False, measure)
            if measure.wrong.any():
                are_too_few = np.unique(measure.expected).size < ENOUGH_FOR_A_FACTOR  # to rule one out
                is_one_way = (are_too_few or measure.wrong_count >= ENOUGH_ELEMENTS) and misfits_one_way(measure)
                if is_one_way or has_one_exact_factor(measure) or fit.guess() is not None:
                    return measure
            elif (found := trend(band, Comparison([measure]), fit.derivatives)) is not None:
                return found.measure
        return None

    def _undefined(self, band: Band, measure: Measure) -> Array:
        """Where a kernel may be more careful than its reference. A compiler's code has to do what the user wrote."""
        if self.code.is_compiled or not self.code.inputs or not is_float(measure.got):
            return np.asarray(False)
        found = measure.wrong & ~np.isfinite(measure.expected) & np.isfinite(widen(measure.got))
        if not found.any() or any(np.isnan(widen(each)).any() for each in self.code.inputs):
            return np.asarray(False)
        if np.isinf(measure.expected[found]).any():
            with suppress(NoJudgement, ValueError, AssertionError):  # clipped inputs may be outside a step's domain
                found = found & ~np.isinf(band.tamed()[band.position_of(measure)])
        return np.asarray(found)

    def _apart_from(self, undefined: list[tuple[Measure, Array]]) -> Outcome:
        """A fault in the other elements still counts."""
        filled = {each.name: np.where(at, each.expected.astype(each.got.dtype), each.got) for each, at in undefined}
        outputs = [replace(each, value=filled.get(each.name, each.value)) for each in self.outputs]
        rest = _FunctionJudge(outputs, self.evaluate, self.code).decide()
        if rest.is_suspect or rest.judgement.verdict is Verdict.BUG:
            return rest
        reason = "it is finite where the reference makes NaN or infinity, as by 0·∞, so it may be right"
        # A kernel that gives the same infinity elsewhere does not avoid it, and may have missed a part of a mask.
        is_partial = any(np.isin(widen(each.got), each.expected[at]).any() for each, at in undefined)
        return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, reason), is_suspect=is_partial, shortcuts=rest.shortcuts)

    def _fit(self, band: Band, explained: Comparison, suspect: Measure, found: Trend | None) -> Fit:
        measure = next(each for each in explained.measures if each.name == suspect.name)
        return Fit(band, measure, self.derivatives, self.code, found is not None, suspect)

    def _outside_the_band(self, lawful: Band, comparison: Comparison, found: Trend | None) -> Outcome:
        suspect, doubts, guess, is_marginal = comparison.worst, [], None, False
        is_in_range = _largest(suspect.got) <= 2 * _largest(suspect.expected)
        own = format_of(suspect.got.dtype)
        is_finite = not np.isinf(suspect.error[suspect.wrong]).any()
        misfits = [each for each in comparison.measures if each.wrong.any()]
        broadest = max(misfits, key=lambda each: each.wrong_count, default=suspect)
        fits = [self._fit(lawful, comparison, each, found) for each in misfits]
        # Asked now, since an evaluation is quick under one model at a time.
        of_the_reference = [text for text, may_be in OF_THE_REFERENCE.items() if is_finite and all(map(may_be, fits))]
        is_erratic = is_finite and found is None and all(map(self.code.follows_the_last_bits, misfits))
        is_amplified = is_erratic and all(is_normwise_rounding(each, self.lawful.notes.longest_sum) for each in misfits)
        tried: Iterable[JitteredShortcut] = ()
        if is_finite:
            of_constants = rounded_constants(lawful, self.outputs, suspect)
            tried = chain(of_constants, candidates(self.lawful, self.code, narrowest([suspect.got]), suspect))
        for candidate in (each for each in tried if not is_amplified or each.shortcut.cause in BEFORE_AMPLIFIED):
            band, shortcut = Band(self.evaluate, candidate.model), candidate.shortcut
            explained = band.settle(self.outputs, with_jumps=False)
            fit = self._fit(band, explained, suspect, found)
            # Looking for jumps is costly, so the shortcut has to be likely first.
            is_known = is_in_range and shortcut in self.code.shortcuts
            if not explained.fits and (is_known or (candidate.may_jump and candidate.shown_by(fit) is not False)):
                explained = band.settle(self.outputs)
                fit = self._fit(band, explained, suspect, found)
            if not explained.fits:
                continue
            is_slight = shortcut.cause is Cause.FLUSH and own is not None and is_negligible(comparison, own)
            is_shown = is_slight or _is_shown(candidate, fit, self._fit(band, explained, broadest, found))
            if (is_shown is False and not is_known) or trend(band, explained, self.derivatives) is not None:
                guess = guess or (fit.guess() if self.derivatives.are_known else None)
            elif is_slight:
                return Outcome(Judgement(Verdict.ROUNDING), _missable(explained))
            elif is_shown and OWN_DTYPE in doubts and not is_reproduced(shortcut, fit):  # that one is known to be taken
                break
            elif is_shown and not _accounts_for(candidate, fit):
                is_marginal = True
            elif is_shown:
                return self._excused(candidate, fit)
            else:
                doubts.append(shortcut)
        if is_amplified:
            return Outcome(Judgement.of(_imprecise(Cause.FORMULA, AMPLIFIED, suspect, self.lawful, is_a_guess=True)))
        curve = self._curve_of(suspect) if is_finite and not is_erratic and found is None and guess is None else None
        reasons = [each.description for each in doubts]
        reasons = (
            [*reasons, "it amplified rounding far more than its reference"]
            if is_erratic
            else of_the_reference + reasons
        )
        if reasons:
            return _in_doubt(suspect, reasons[0], curve, doubts)
        if is_marginal:
            return _suspected(suspect, "it errs by a little more than rounding, and nothing shows why")
        problem = wrong_result(
            suspect, "no rounding of the reference's steps, and no known shortcut, gives this result"
        )
        if found is not None:
            evidence = "each error alone could be rounding. The allowance shown is one element's share of the limit"
            problem = replace(problem, kind=Kind.WRONG_RESULT, summary=found.summary, evidence=[evidence])
        elif guess or curve:
            problem = replace(problem, evidence=[*problem.evidence, guess or f"a guess: {curve}"])
        elif is_finite and not self.code.is_compiled and keeps_half_its_digits(suspect):
            problem = replace(problem, evidence=[*problem.evidence, SMALL])
        if path := self.outputs[lawful.position_of(suspect)].path:
            problem = replace(problem, evidence=[*problem.evidence, f"{suspect.name} is the function's {path}"])
        if self.lawful.notes.has_a_narrow_truth:
            problem = replace(problem, evidence=[*problem.evidence, NARROW_TRUTH])
        return Outcome(Judgement.of(problem), has_a_direction=guess is not None)

    def _curve_of(self, suspect: Measure) -> str | None:
        if self.code.is_compiled or suspect.wrong_count < suspect.got.size / 16:
            return None
        band = Band(self.evaluate, self.lawful)  # anew, for the same reason as above
        band.settle(self.outputs, with_jumps=False)
        return other_activation(band, suspect)

    def _excused(self, candidate: JitteredShortcut, fit: Fit) -> Outcome:
        """A shortcut that is really taken may have a mistake behind it."""
        shortcut, model = candidate.shortcut, candidate.model
        is_a_guess = not is_reproduced(shortcut, fit)
        has_room = (
            is_a_guess and not self.code.is_compiled and not model.scalars
        )  # fitted constants keep the lawful band
        if has_room and (curve := other_activation(fit.band, fit.measure)) is not None:
            return _in_doubt(fit.misfit, shortcut.description, curve, [shortcut])
        problem = _imprecise(shortcut.cause, shortcut.description, fit.misfit, model, is_a_guess)
        return Outcome(Judgement.of(problem), shortcuts=[shortcut])


def _accounts_for(candidate: JitteredShortcut, fit: Fit) -> bool:
    """An error just beyond the band fits any other that is a little wider, or that comes out so by chance."""
    if fit.is_a_trend or candidate.model.scalars:
        return True
    return fit.misfit.holds_at_its_worst(fit.measure.allowance >= LEAST_WIDENING * fit.misfit.allowance)


def _is_shown(candidate: JitteredShortcut, worst: Fit, broadest: Fit) -> bool | None:
    """A few elements among many, like a flipped sign, may agree with a shortcut by chance. Others have to show it."""
    is_few = worst.misfit.wrong_count < ENOUGH_ELEMENTS <= min(worst.misfit.got.size, broadest.misfit.wrong_count)
    is_shown = candidate.shown_by(worst)
    return candidate.shown_by(broadest) if is_shown and is_few else is_shown


def _in_doubt(suspect: Measure, likeness: str, curve: str | None, shortcuts: Sequence[Shortcut]) -> Outcome:
    reason = f"it errs by more than rounding, and as much as if {likeness}. A mistake could look the same"
    return _suspected(suspect, f"{reason}: {curve}" if curve else reason, shortcuts)


def _suspected(suspect: Measure, reason: str, shortcuts: Sequence[Shortcut] = ()) -> Outcome:
    doubt = Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, reason, suspect.example(), measure=suspect)
    return Outcome(Judgement.of(doubt), is_suspect=True, shortcuts=shortcuts)


def _imprecise(cause: Cause, description: str, suspect: Measure, model: Model, is_a_guess: bool) -> Problem:
    lost = None if model.operands is None else FLOAT32.bits - model.operands.bits
    return imprecise(cause, description, suspect, format_of(suspect.got.dtype) or FLOAT32, lost, is_a_guess)


def _largest(values: Array) -> float:
    return float(np.max(np.abs(widen(values)), where=np.isfinite(values), initial=0.0))


def _missable(comparison: Comparison) -> float:
    """Elements that may jump have no say, or one tie would stand for the whole array."""
    floats = [each for each in comparison.measures if format_of(each.got.dtype) and _largest(each.expected)]
    return max((_largest(each.allowance) / _largest(each.expected) for each in floats), default=0.0)
