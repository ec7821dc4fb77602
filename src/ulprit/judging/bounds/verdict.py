"""The verdict on one op, from the bounds of its rule. docs/how-it-judges.md explains the zones."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging import ladder
from ulprit.judging.bounds import evidence, orders
from ulprit.judging.bounds.blockwise import Blockwise, Limits, PartResults
from ulprit.judging.bounds.evidence import Candidate
from ulprit.judging.bounds.expectations import compare, elementwise_shape, select
from ulprit.judging.bounds.witness import WitnessResult, WitnessTest
from ulprit.judging.problems import NARROW, imprecise, misfit, wrong_result
from ulprit.numerics.arithmetic import Arithmetic, Sums
from ulprit.numerics.ball import distance
from ulprit.numerics.comparison import Comparison, Measure
from ulprit.numerics.error_shape import (
    ENOUGH_ELEMENTS,
    is_held_by,
    is_noise,
    is_one_product,
    is_systematic,
    is_total_loss,
    is_white,
    may_be_smooth,
    piles_up,
    spares_many,
    stands_out,
)
from ulprit.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Format, are_small_integers, is_float, widen
from ulprit.rules.call import Call, arrays_in, map_arrays
from ulprit.rules.parts import Part
from ulprit.rules.rule import Reference, Rule
from ulprit.verdicts import Cause, Judgement, Kind, Problem, Verdict

CONFIRMED_ELEMENTS = 64  # chosen: mpmath takes up to a millisecond for each
# Chosen. A lawful run-to-run variation is about as large as the error of any one run.
JUMP = 8
# The witness takes the memory of another call, so it is not run unprompted for a result far larger than the inputs.
LARGEST_WITNESS = 2**28  # chosen: bytes
ONLY_FITTED = (Cause.APPROXIMATION, Cause.FORMULA, Cause.ACCUMULATOR)  # a file cannot show how it was computed
OF_SUMS = (Cause.ACCUMULATOR, Cause.LONG_SUM, Cause.OVERFLOW)  # shortcuts whose bounds have room for lost updates


class OpJudge:
    """`call` is what is being looked at closely: the whole call, or one `part` of a large one."""

    def __init__(self, whole: Call, rule: Rule, limits: Limits, remembered: dict[Hashable, WitnessResult]) -> None:
        self.whole, self.rule, self.limits, self.remembered = whole, rule, limits, remembered
        self.sound, self.blocks = Arithmetic.sound(whole.storage), Blockwise(whole, rule, limits)
        self.call, self.part = whole, cast("Part | None", None)
        self.explained_by, self._knew_its_kernel = self.sound, whole.signature in remembered
        self.passing: Part | None = None  # the one that fits least well

    def decide(self) -> Judgement:
        found = self.blocks.under(self.sound)
        if found.misfits:
            judgement = self._misfits(found)
        elif found.is_vacuous:
            return Judgement.unchecked(Kind.INCONCLUSIVE, "its result is unspecified or unbounded for these inputs")
        else:
            judgement = replace(self._inside_the_band(found), closeness=found.closeness)
        if self.blocks.is_sample:
            verdict = Verdict.ROUNDING if judgement.verdict is Verdict.EXACT else judgement.verdict
            return replace(judgement, verdict=verdict, is_sample=True)
        return judgement

    def _look_at(self, part: Part | None, found: PartResults) -> Comparison:
        self.call, self.part = self.blocks.focus(part), part
        return found.comparison or self._compare(self.sound)

    def _misfits(self, found: PartResults) -> Judgement:
        """The worst part is examined first. What explains it has to explain the others, or they are examined too."""
        judgements, misfits, self.passing = [], found.misfits, found.closest
        while misfits:
            typical, known = self._look_at(misfits[0][1], found), self.explained_by
            # A band can depend on the data around it, so a part that misfits alone may fit as part of the whole.
            closest = partial(getattr, typical, "worst")
            judgements.append(self._lawful(closest) if typical.fits else self._outside_the_band(typical))
            is_open = judgements[-1].verdict is Verdict.UNCHECKED and self.explained_by is known
            if judgements[-1].verdict is Verdict.BUG or is_open or not self.blocks.is_large:
                return judgements[-1]
            misfits = self.blocks.under(self.explained_by, (part for _, part in misfits[1:] if part)).misfits
        return Judgement.combine(judgements)

    def _inside_the_band(self, found: PartResults) -> Judgement:
        """The user's data can hide a fault or a shortcut, so the kernel is examined even now."""
        first_of_its_kind = self.whole.signature not in self.remembered
        if first_of_its_kind and self.blocks.is_large and not _is_cheap_to_repeat(self.whole):
            self.witnessed = WitnessResult(knows_operands=True)
        fault = self.witnessed.fault
        if fault is not None and first_of_its_kind:
            summary = f"wrong on small integers, where no rounding occurs: {misfit(fault)}"
            evidence = "the values shown are from that test; on the program's data the error hides in the rounding"
            problem = Problem(Verdict.BUG, Kind.WRONG_RESULT, summary, fault.example(), [evidence])
            return Judgement.of(replace(problem, measure=fault, is_on_witness=True))
        if first_of_its_kind and found.closest and self.witness_test and not self.witnessed.knows_operands:
            self.witnessed.has_shown_no_cut = self.witness_test.would_show_a_cut(found.closest.of(self.whole))
        if found.is_exact:
            return Judgement(Verdict.EXACT)
        return self._lawful(lambda: self._look_at(found.closest, found).worst)

    def _lawful(self, worst: Callable[[], Measure]) -> Judgement:
        """Rounding, unless the device is known to round worse than the dtype asks for."""
        cut = self.witnessed.operands if self.witnessed.has_shown_no_cut else self._operands
        mode = self.whole.rounding_mode
        if cut is not None:
            return self._imprecise(ladder.cut(cut), worst())
        if mode is not None:
            summary = f"every rounding error has one sign, because the rounding mode was left at {mode}"
            example = self.blocks.framed(worst(), self.part, in_full=False).example()
            problem = Problem(Verdict.IMPRECISE, Kind.REDUCED_PRECISION, summary, example)
            return Judgement.of(replace(problem, cause=Cause.ROUNDING_MODE, bits_lost=1))
        return Judgement(Verdict.ROUNDING)

    def _without_an_error_model(self, suspect: Measure) -> Judgement:
        """A reference that is no rule only estimates the allowance, so it takes a gross error to accuse."""
        stepwise = replace(self.sound, steps=self.call.storage)
        if (comparison := self._compare(stepwise)).fits:
            return Judgement(Verdict.ROUNDING, closeness=comparison.closeness)
        loosest = self._compare(replace(stepwise, sums=Sums.WORST))
        if not loosest.fits:
            return self._bug(loosest.worst, f"compared with its {self.rule.reference} reference in float64")
        reason = "it is further from its float64 reference than rounding usually is, and it has no rule to decide"
        return Judgement.of(Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, reason, suspect.example()))

    def _outside_the_band(self, typical: Comparison) -> Judgement:
        suspect = typical.worst
        if self.rule.reference is not Reference.RULE:
            return self._without_an_error_model(suspect)
        if self._reference_is_to_blame(suspect):
            return Judgement(Verdict.ROUNDING)
        proof = self._witness_proof(typical)
        if not proof and self._may_have_left_a_shortcut(suspect):
            reason = "it errs as a shortcut may, but was judged later, when its kernel no longer did"
            return Judgement.unchecked(Kind.INCONCLUSIVE, reason)
        if proof := proof or self._repeat_proof(typical):
            return self._bug(suspect, proof)

        lawful = replace(self.sound, steps=self.call.storage, sums=Sums.ONE_SIDED, operands=self._operands)
        loosest = self._compare(lawful)
        if not loosest.fits and evidence.saturates(loosest):
            self.explained_by = lawful
            return self._imprecise(ladder.SATURATION, loosest.worst)
        explanation = None if loosest.fits else self._explanation(lawful, loosest)
        decided = self._without_the_device(suspect, explanation) if self.call.is_saved else None
        # A proof by shape covers all wrong elements, where the worst case may leave only a few of them.
        if not loosest.fits and explanation is None and (decided is None or decided.verdict is Verdict.UNCHECKED):
            return self._bug(loosest.worst, "no rounding, summation order or known shortcut gives this result")
        if decided is not None:
            return decided
        if explanation is not None and (proof := self._disproof(explanation, loosest.worst)) is not None:
            return self._bug(loosest.worst, proof)
        if self._persists_in_float32(typical):
            return self._bug(suspect, "the same error appears when the call is repeated in float32")
        self.explained_by = lawful if explanation is None else explanation.arithmetic
        if explanation and (doubt := self._doubt_about(explanation, loosest.worst)):
            lost = self.blocks.framed(loosest.worst, self.part, in_full=False)
            return Judgement.of(Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, doubt, lost.example(), measure=lost))
        if explanation and not (
            explanation.shortcut.cause is Cause.FLUSH and evidence.is_negligible(loosest, lawful.storage)
        ):
            return self._imprecise(evidence.as_far_as_shown(self.call, self.rule, explanation.shortcut), suspect)
        return replace(self._lawful(lambda: suspect), closeness=min(1.0, loosest.closeness))

    def _may_have_left_a_shortcut(self, suspect: Measure) -> bool:
        """A vendor's own switch leaves no trace. A shortcut touches every element, and no more than 16 bits do."""
        if not self.limits.is_late or stands_out(suspect) or spares_many(suspect):
            return False
        narrow = replace(self.sound, steps=BFLOAT16, accumulator=BFLOAT16, operands=BFLOAT16)
        return self._compare(narrow).fits and not evidence.recurs(self.call, suspect)

    def _without_the_device(self, suspect: Measure, explanation: Candidate | None) -> Judgement | None:
        """For a result that cannot be run again. None where its explanation stands.

        A worst case of summation has room for a lost term, so fitting it shows nothing. Nor do errors that all have the
        same share, which a wrong divisor gives too.
        """
        cause = None if explanation is None else explanation.shortcut.cause
        if suspect.is_property:
            is_shown = cause not in (Cause.LONG_SUM, *NARROW) or self._has_only_narrow_bits(explanation)
            return None if is_shown else self._undecided(suspect, explanation)
        is_a_plain_sum = self.rule.witness is not None
        if is_a_plain_sum and cause is not Cause.FORMULA and self._adds_small_integers():
            return self._bug(suspect, "its inputs are small integers, where no rounding occurs")
        if cause is Cause.APPROXIMATION and may_be_smooth(suspect):  # as under a mistyped constant
            return self._undecided(suspect, explanation)
        is_narrower = explanation is not None and explanation.arithmetic.steps.bits < self.call.storage.bits
        if cause is Cause.INTERMEDIATES and is_narrower and not self._has_only_narrow_bits(explanation):
            return self._undecided(suspect, explanation)
        if cause not in (None, Cause.LONG_SUM, Cause.ACCUMULATOR):
            return None
        if not is_a_plain_sum and self._compare(replace(self.sound, steps=self.call.storage)).fits:
            return None
        if self.whole.summands is not None:
            summands = partial(self.whole.summands, *self.whole.args)
            framed = self.blocks.framed(suspect, self.part, in_full=False)
            assumed = self.sound if explanation is None else explanation.arithmetic
            if orders.is_reproduced(framed, summands, assumed.accumulator):
                return None
            is_narrow = explanation is None and self.call.storage.bits < FLOAT32.bits
            if is_narrow and orders.is_reproduced(framed, summands, self.call.storage):
                self.explained_by = replace(
                    self.sound, steps=self.call.storage, accumulator=self.call.storage, sums=Sums.WORST
                )
                return self._imprecise(ladder.OWN_DTYPE, suspect)
            if (place := orders.lost_term(framed, summands)) is not None:
                return self._bug(suspect, f"the wrong elements are right without term {place:,} of their sums")
        if is_a_plain_sum and not piles_up(suspect):
            rest = self.passing and compare(self.blocks.focus(self.passing), self.rule, self.sound).worst
            # Allowances follow each element's size, so even noise stands out against them where a sum cancels.
            if (stands_out(suspect) and not is_white(suspect)) or (rest and stands_out(suspect, rest)):
                return self._bug(suspect, "these errors stand far above all others, and rounding is spread evenly")
            if is_one_product(suspect):
                return self._bug(suspect, "the errors are a column times a row, as where one term is lost or added")
        if cause is Cause.ACCUMULATOR and explanation is not None:
            kept = explanation.shortcut.format
            if explanation.arithmetic.cuts_terms and kept is not None and is_held_by(suspect, kept):
                return None
            is_its_own = explanation.arithmetic.accumulator == self.call.storage
            if is_noise(suspect) if is_its_own else self._has_only_narrow_bits(explanation):
                return None
        return self._undecided(suspect, explanation)

    def _adds_small_integers(self) -> bool:
        factors = [each for each in self.call.args[:2] if is_float(each)]
        is_roomy = self.call.storage.bits >= FLOAT32.bits and self.sound.notes.longest_sum < 2**22
        return is_roomy and are_small_integers(factors)

    def _has_only_narrow_bits(self, explanation: Candidate | None) -> bool:
        narrow = self.call.storage if explanation is None else explanation.arithmetic.steps
        results = [widen(np.asarray(each.value)) for each in self.call.outputs if is_float(each.value)]
        return narrow.bits < self.call.storage.bits and all(narrow.holds(each).all() for each in results)

    def _undecided(self, suspect: Measure, explanation: Candidate | None) -> Judgement:
        reason = "its error is larger than rounding usually is, and within what it can be. The file cannot tell which"
        if explanation is not None and explanation.shortcut.cause is not Cause.LONG_SUM:
            reason = "it errs by more than rounding, as much as a shortcut or a mistake may. The file cannot tell which"
        if suspect.is_property:
            reason = f"{misfit(suspect)} by more than a stable algorithm's rounding. The file cannot tell why"
        example = self.blocks.framed(suspect, self.part, in_full=False).example()
        return Judgement.of(Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, reason, example, measure=suspect))

    def _compare(self, assumed: Arithmetic) -> Comparison:
        return compare(self.call, self.rule, assumed)

    @cached_property
    def witness_test(self) -> WitnessTest | None:
        witness, rerun, terms = self.rule.witness, self.whole.rerun, self.sound.notes.longest_sum
        if witness is None or rerun is None or terms == 0:
            return None
        factors = [self.whole.args[position] for position in witness.factors if position < len(self.whole.args)]
        if not any(is_float(factor) and factor.size for factor in factors):
            return None
        return WitnessTest(self.whole, self.rule, witness, rerun, terms, self.limits)

    @cached_property
    def witnessed(self) -> WitnessResult:
        signature = self.whole.signature
        if signature in self.remembered or self.witness_test is None:
            return self.remembered.get(signature) or WitnessResult()
        witnessed = self.witness_test.examine()
        if signature is not None:
            self.remembered[signature] = witnessed
        return witnessed

    @property
    def _operands(self) -> Format | None:
        known = self.witnessed
        if not known.knows_operands and known.fault is None and self.witness_test is not None:
            known.operands, known.knows_operands = self.witness_test.operand_format(), True
        return known.operands

    def _reference_is_to_blame(self, suspect: Measure) -> bool:
        """Whether the worst elements fit after all, once functions are evaluated with mpmath."""
        shape = elementwise_shape(self.call, self.rule)
        if shape != suspect.got.shape:
            return False
        part = self.call
        if shape:
            wrong = np.flatnonzero(suspect.wrong)
            ranked = wrong[np.argsort(suspect.ratio.ravel()[wrong])]
            chosen = ranked[np.unique(np.linspace(0, ranked.size - 1, CONFIRMED_ELEMENTS).astype(int))]
            part = select(self.call, shape, np.unravel_index(chosen, shape))
        return compare(part, self.rule, replace(self.sound, precise=True)).fits

    def _witness_proof(self, typical: Comparison) -> str | None:
        """The kernel may have changed since it was asked, and a fault would then pass for a shortcut."""
        known, test, suspect = self.witnessed, self.witness_test, typical.worst
        is_outdated = known.note_misfit(typical.closeness) and self._knew_its_kernel
        if test is not None and is_outdated and not known.fault and _is_cheap_to_repeat(self.whole):
            known.fault, self._knew_its_kernel = test.examine().fault, False
        may_have_missed = suspect.wrong_count < ENOUGH_ELEMENTS and not (known.fault or known.is_repeated)
        if test is not None and may_have_missed and _is_cheap_to_repeat(self.whole):
            known.fault, known.is_repeated = test.fault_on_other_signs(), True
        if (fault := known.fault) is None:
            return None
        return f"the same call is wrong on small integers, where no rounding occurs: {misfit(fault)}"

    def _repeat_proof(self, typical: Comparison) -> str | None:
        """Atomics make many elements vary a little. A few that jump, while the rest repeat, are a fault."""
        suspect = typical.worst
        if self.call.rerun is None or suspect.got.size < ENOUGH_ELEMENTS or suspect.is_property:
            return None
        position = [output.name for output in self.call.outputs].index(suspect.name)
        again = self.call.rerun(self.call.args).outputs[position].value
        if again is None or again.shape != suspect.got.shape or not is_float(again):
            return None
        jump = distance(widen(again), widen(suspect.got))
        if not jump.any() or np.count_nonzero(jump) > jump.size / 2:
            return None
        repeated = replace(suspect, error=distance(widen(again), widen(suspect.expected)))
        usual = max(1.0, JUMP * float(np.max(repeated.ratio, where=np.isfinite(repeated.ratio), initial=0.0)))
        jumped = np.count_nonzero((jump > 0) & (suspect.ratio > usual))
        if not jumped:
            return None
        return f"it is intermittent: on a repeat {jumped:,} of the wrong elements changed, and most others not at all"

    def _explanation(self, lawful: Arithmetic, loosest: Comparison) -> Candidate | None:
        for candidate in evidence.candidates(self.call, self.rule, lawful, loosest, self.witness_test):
            comparison = self._compare(candidate.arithmetic)
            suspect = next(measure for measure in comparison.measures if measure.name == loosest.worst.name)
            if comparison.fits and candidate.shown_by(suspect):
                return candidate
        return None

    def _doubt_about(self, explanation: Candidate, suspect: Measure) -> str | None:
        """A bound with room for the loss of whole results has room for most mistakes too."""
        if explanation.shortcut.rung is ladder.Rung.SPLIT_SUMS and (is_total_loss(suspect) or is_systematic(suspect)):
            return "it errs as a mistake would, but so do its split sums (split-K) where they cancel or underflow"
        if self._may_be_lost_to_a_flush(explanation, suspect):
            return "its small results are lost, as under a flush inside it or a mistake, and nothing shows which"
        return None

    def _may_be_lost_to_a_flush(self, explanation: Candidate, suspect: Measure) -> bool:
        """Of inner steps, such as the products of a narrow sum. Only float16's subnormals are large enough."""
        if explanation.shortcut == ladder.UNSHOWN_FLUSH:
            return is_total_loss(suspect)
        if self.call.storage != FLOAT16 or not self._loses_too_much(explanation, suspect):
            return False
        return not self._compare(replace(explanation.arithmetic, flushes=False)).fits

    def _loses_too_much(self, explanation: Candidate, suspect: Measure) -> bool:
        """Sound split sums can lose everything, so there that leaves only a doubt."""
        is_narrow = explanation.shortcut.cause in NARROW and explanation.shortcut.rung is not ladder.Rung.SPLIT_SUMS
        return is_narrow and not suspect.is_property and is_total_loss(suspect) and not self._stalls

    def _disproof(self, explanation: Candidate, suspect: Measure) -> str | None:
        """Why a shortcut whose bound fits is no excuse."""
        if self._loses_too_much(explanation, suspect) and not self._may_be_lost_to_a_flush(explanation, suspect):
            return (
                f"nearly all bits are lost, which no narrow format excuses. A guess: {explanation.shortcut.description}"
            )
        if explanation.shortcut.cause in OF_SUMS and not evidence.recurs(self.call, suspect):
            return f"it is intermittent: in {evidence.RECURRENCES} repeats the wrong elements erred far less"
        return None

    @property
    def _stalls(self) -> bool:
        """Whether the kernel is measured to add in its own 16-bit dtype, where a long sum stops growing."""
        return (
            self.call.storage.bits < FLOAT32.bits
            and self.witness_test is not None
            and self.witness_test.has_narrow_sums
        )

    def _persists_in_float32(self, typical: Comparison) -> bool:
        """An error that 16-bit intermediates could explain has to vanish when the data is float32."""
        suspect = typical.worst
        if self.call.storage.bits >= FLOAT32.bits or self.call.rerun is None or suspect.is_property:
            return False
        widened = map_arrays(lambda array: array.astype(np.float32) if is_float(array) else array, self.call.args)
        try:
            wide = self.call.rerun(widened)
        except NoJudgement:  # the kernel exists only for narrow types
            return False
        if wide.storage != FLOAT32:
            return False
        witness_test = self.witness_test and replace(self.witness_test, call=wide, rerun=self.call.rerun)
        lenient = replace(
            Arithmetic.sound(FLOAT32),
            sums=Sums.WORST,
            flushes=True,
            overflows=True,
            operands=witness_test.operand_format() if witness_test else None,
            shortcuts=frozenset(self.sound.notes.shortcuts),
        )
        for measure in compare(wide, self.rule, lenient).measures:
            if measure.name == suspect.name:
                agree = distance(widen(measure.got), widen(suspect.got)) <= suspect.error / 2
                return bool(np.any(measure.wrong & suspect.wrong & agree))
        return False

    def _bug(self, suspect: Measure, proof: str) -> Judgement:
        if suspect.is_property and suspect.assumed is not None:  # wrong elements tell more than a norm does
            values = (each for each in self._compare(suspect.assumed).measures if not each.is_property)
            suspect = next((each for each in values if each.wrong.any()), suspect)
        return Judgement.of(wrong_result(self.blocks.framed(suspect, self.part, in_full=True), proof))

    def _imprecise(self, shortcut: ladder.Shortcut, suspect: Measure) -> Judgement:
        storage, suspect = self.call.storage, self.blocks.framed(suspect, self.part, in_full=False)
        cut = self.witnessed.operands if shortcut.cause is Cause.OPERANDS else None
        lost = None if cut is None else storage.bits - cut.bits
        is_a_guess = (self.call.is_saved and shortcut.cause in ONLY_FITTED) or shortcut.is_a_guess
        return Judgement.of(imprecise(shortcut.cause, shortcut.description, suspect, storage, lost, is_a_guess))


def _is_cheap_to_repeat(call: Call) -> bool:
    inputs, outputs = (
        sum(array.size * array.dtype.itemsize for array in arrays_in(each))
        for each in (call.args, [output.value for output in call.outputs])
    )
    return outputs <= max(inputs, LARGEST_WITNESS)
