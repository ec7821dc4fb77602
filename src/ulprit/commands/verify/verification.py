"""`verify`: one trial of a kernel after another, into one report."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ulprit.commands.verify.assertion import WEAK, named
from ulprit.commands.verify.failures import KernelError, Unfinished
from ulprit.commands.verify.kernel import Arguments, Kernel, KernelTrial, calling_the_kernel
from ulprit.commands.verify.threshold import with_its_threshold
from ulprit.commands.verify.trials import Trials
from ulprit.containment.failures import failure_of
from ulprit.diagnosis.first_look import looked_at
from ulprit.diagnosis.runner import KnownResults
from ulprit.errors import NoJudgement, UsageError
from ulprit.frontends.arrays import flattened, to_host
from ulprit.frontends.kernels import judged
from ulprit.frontends.recorded import gradient_of
from ulprit.judging.crashes import is_device_fault, of_the_kernel
from ulprit.judging.jitter.verdict import Outcome
from ulprit.judging.ladder import Shortcut
from ulprit.numerics.bits import same_bits
from ulprit.numerics.error_shape import ENOUGH_ELEMENTS
from ulprit.report.environment import describe_host
from ulprit.report.findings import Finding
from ulprit.report.ignore import KnownFindings
from ulprit.report.ledger import Ledger
from ulprit.report.model import Report
from ulprit.report.recording import record
from ulprit.report.sections import Section
from ulprit.report.source_lines import calling_line
from ulprit.report.text import plural
from ulprit.rules.call import Output, described
from ulprit.verdicts import Judgement, Kind, Verdict

REPEATS = 5  # chosen: runs, which show a fault that strikes about every other one


class Verification:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._shortcuts = kernel, list[Shortcut]()  # those of the given inputs' outcome
        self._origin = kernel.name, kernel.device, calling_line(Path.cwd())
        self._ledger, self._notes, self._table = Ledger(), list[str](), [["inputs", "verdict", "could miss"]]
        self._unfinished: list[str] = []  # why the kernel as a whole cannot pass
        self._has_a_bug = False

    def run(self, sizes: bool | Mapping[int, Sequence[int]], layouts: bool) -> Report:
        trials = Trials(self._kernel, self._notes)
        lengths = trials.lengths(sizes)
        outputs, outcome = self._first_trial()
        self._record("the given inputs", self._kernel.given, outcome, is_given=True)
        self._shortcuts = list(outcome.shortcuts)
        if outcome.missable is not None:
            self._ledger.note_missable(self._origin[0], outcome.missable)
        if outcome.is_weak:
            warnings.warn(WEAK, stacklevel=3)
            self._notes.append(f"Warning: {WEAK}.")
        if self._kernel.other_leaves:
            reason = (
                f"it also trains {plural(self._kernel.other_leaves, 'tensor')} whose gradient was not judged. "
                "Pass each as an argument, or give two modules whose parameters have the same names and values"
            )
            self._record("other gradients", self._kernel.given, Outcome(Judgement.unchecked(Kind.SKIPPED, reason)))
        elif self._kernel.frozen:
            reason = f"only its reference trains {', '.join(self._kernel.frozen)}, so that gradient was not judged"
            self._record("other gradients", self._kernel.given, Outcome(Judgement.unchecked(Kind.SKIPPED, reason)))
        if self._kernel.gradients and any(np.iscomplexobj(each.values) for each in self._kernel.given.values()):
            reason = "the gradients of complex arguments are not judged. Pass their real and imaginary parts"
            self._unfinished.append(reason)
            self._record("complex gradients", self._kernel.given, Outcome(Judgement.unchecked(Kind.SKIPPED, reason)))
        self._note_zero_gradients(outputs, outcome)
        self._repeat(outputs)
        by_length = {(each, each): outcome.judgement for each in lengths}
        for group in trials.in_groups(outputs, lengths, layouts):
            try:
                for label, trial in group:
                    if isinstance(trial, KernelTrial):
                        self._record(label, trial.arguments, other := self._other_trial(trial))
                        by_length |= {trial.lengths: other.judgement} if trial.lengths else {}
                    else:
                        self._record(label, self._kernel.given, Outcome(trial))
            except Exception as error:
                self._record("further inputs", self._kernel.given, Outcome(failure_of(error)))
        for length in lengths if sizes is True else ():  # where the caller lists them, others may be invalid
            self._find_threshold(
                trials, length, {pair[1]: each for pair, each in by_length.items() if pair[0] == length}
            )
        if outcome.judgement.verdict is not Verdict.BUG and self._has_a_bug:
            self._notes.append("If a trial's inputs are not valid, give ranges, or bind that argument in a closure.")
        self._ledger.sections.append(Section("Trials", self._notes, self._table))
        self._ledger.note_environment({"devices": {self._origin[1]: {}}, **describe_host()})
        if self._unfinished:
            return Unfinished(self._ledger, self._origin[0], self._unfinished, outcome.is_suspect)
        return Report([self._ledger], KnownFindings())

    def _record(self, label: str, arguments: Arguments, outcome: Outcome, is_given: bool = False) -> None:
        judgement = outcome.judgement
        reasons = [each for each in judgement.problems if each.verdict is Verdict.UNCHECKED]
        matters = is_given or outcome.is_suspect
        self._unfinished += [
            each.summary for each in reasons if matters or each.kind in (Kind.CHECK_FAILED, Kind.CRASH)
        ]
        why = f": {reasons[0].summary:.100}" if judgement.verdict is Verdict.UNCHECKED else ""
        self._has_a_bug |= judgement.verdict is Verdict.BUG
        self._table.append([label, f"{judgement.verdict}{why}", _missable(outcome.missable)])
        shapes = described([each.values for each in arguments.values()])
        record(self._ledger, self._origin, judgement, looked_at, inputs=shapes, triggers=[label] * (not is_given))

    def _find_threshold(self, trials: Trials, length: int, tried: dict[int, Judgement]) -> None:
        """Not after a crash, which may have left the device unusable."""
        bugs = {size: one for size, each in tried.items() for one in each.problems if one.verdict is Verdict.BUG}
        is_ever_right = any(not each.problems for size, each in tried.items() if size > 1)
        if not (bugs and is_ever_right) or any(each.kind is Kind.CRASH for each in bugs.values()):
            return
        wrong = min(bugs, key=lambda size: abs(size - length))
        arrays = {each.name: each.values for each in self._kernel.given.values()}
        for key, found in list(self._ledger.entries.items()):
            if isinstance(found, Finding) and (found.verdict, found.kind) == (Verdict.BUG, bugs[wrong].kind):
                prepare = partial(self._prepared, trials, length)
                self._ledger.amend(key, with_its_threshold(found, bugs[wrong], arrays, (length, wrong), prepare))

    def _prepared(self, trials: Trials, length: int, other: int, seed: int) -> Callable[[], Judgement]:
        trial, known = trials.resized(length, other, seed), KnownResults()
        return lambda: self._other_trial(trial, known).judgement

    def _note_zero_gradients(self, outputs: list[Output], outcome: Outcome) -> None:
        of_arguments = {gradient_of(each.name) for each in self._kernel.given.values()}
        zeros = [each.name for each in outputs if each.name in of_arguments and _is_zero(each)]
        if constants := [each for each in zeros if each in self._kernel.constants]:
            self._notes.append(f"Not judged, since it is neither required nor given: {', '.join(constants)}.")
        elif zeros and outcome.judgement.verdict is Verdict.BUG:
            self._notes.append(
                f"It gives only zeros as {', '.join(zeros)}. If that is a constant, bind it in a closure, "
                "or in PyTorch set requires_grad on the other arguments alone."
            )

    def _first_trial(self) -> tuple[list[Output], Outcome]:
        """What the kernel or the reference raises on the caller's own inputs is the caller's to see."""
        try:
            try:
                outputs, contracts, before = self._kernel.launched(self._kernel.as_given)
            except NoJudgement:
                if self._kernel.contract.written:
                    raise
                results = flattened(calling_the_kernel(self._kernel.function, *self._kernel.args))
                outputs, contracts, before = (
                    named(list(map(to_host, results))),
                    Judgement.combine([]),
                    self._kernel.args,
                )
        except KernelError as error:
            raise error.raised from None
        except UsageError:
            raise
        except Exception as error:
            return [], Outcome(failure_of(error))
        return outputs, self._judged(self._kernel.as_given, outputs, contracts, before)

    def _other_trial(self, trial: KernelTrial, known: KnownResults | None = None) -> Outcome:
        try:
            launched = self._kernel.launched(trial)
        except KernelError as error:
            return Outcome(self._kernel.refusal_of_the_reference(trial.arguments) or of_the_kernel(error.raised))
        except Exception as error:  # a device reports a kernel's fault at its next use
            return Outcome(of_the_kernel(error) if is_device_fault(error) else failure_of(error))
        try:
            if known is None or launched[1].problems:
                return self._judged(trial, *launched)
            results = (each.value for each in launched[0])
            return Outcome(known.judged(results, lambda: self._judged(trial, *launched).judgement))
        except Exception as error:
            refusal = self._kernel.refusal_of_the_reference(trial.arguments) or failure_of(error)
            return Outcome(Judgement.combine([launched[1], refusal]))

    def _judged(self, trial: KernelTrial, outputs: list[Output], contracts: Judgement, before: list[Any]) -> Outcome:
        if trial.upstream is not None and trial.upstream.is_positive:
            outputs = _without_summed_gradients(outputs)
        outputs = [
            replace(each, value=None) if each.name in self._kernel.constants and _is_zero(each) else each
            for each in outputs
        ]
        nudge = partial(self._kernel.nudged, trial, outputs, before)
        reference = self._kernel.flat_reference(len(outputs))
        judge = partial(judged, nudge=nudge, weights=self._kernel.reference_weights, shortcuts=self._shortcuts)
        # On made-up values like ±1, or in a result cut to a few elements, 16-bit roundings look like a mistake.
        strict_from = np.inf if trial.is_made_up else 0 if trial is self._kernel.as_given else ENOUGH_ELEMENTS
        outcome = judge(outputs, reference, before, trial.upstream, self._kernel.results, strict_from=strict_from)
        return replace(outcome, judgement=Judgement.combine([contracts, outcome.judgement]))

    def _repeat(self, first: list[Output]) -> None:
        varies = False
        for repeat in range(1, REPEATS) if first else ():
            try:
                outputs, contracts, before = self._kernel.launched(self._kernel.as_given)
                differs = not all(map(_same, outputs, first))
                if contracts.problems or differs:
                    varies = varies or differs
                    outcome = self._judged(self._kernel.as_given, outputs, contracts, before)
                    self._record(f"repeat {repeat}", self._kernel.given, outcome)
            except Exception as error:
                judgement = of_the_kernel(error.raised, took_them=True) if isinstance(error, KernelError) else None
                self._record(f"repeat {repeat}", self._kernel.given, Outcome(judgement or failure_of(error)))
                return
        if first:
            self._notes.append(f"{REPEATS} runs on the given inputs gave {'different' if varies else 'the same'} bits.")


def _is_zero(output: Output) -> bool:
    return output.value is not None and not output.value.any()


def _without_summed_gradients(outputs: list[Output]) -> list[Output]:
    """Terms of one sign make 16-bit sums stall, also in PyTorch's own kernels, and no shape tells that from a fault."""
    sizes = [0 if each.value is None else each.value.size for each in outputs]
    largest = max(size for each, size in zip(outputs, sizes, strict=True) if not each.is_gradient)
    return [each if size == largest else replace(each, value=None) for each, size in zip(outputs, sizes, strict=True)]


def _missable(share: float | None) -> str:
    if not share:
        return ""
    return f"{share:.1g} of the largest value" if share < 1 else "an error as large as the values"


def _same(first: Output, second: Output) -> bool:
    return first.value is not None and second.value is not None and same_bits(first.value, second.value)
