"""Runs trials and judges them, in whichever process can come to no harm by them."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ulprit.containment import clock
from ulprit.diagnosis.experiments import Misfit, Subject, TrialOutcome
from ulprit.diagnosis.trial import HOST, Trial
from ulprit.diagnosis.values import own_contents
from ulprit.errors import NoJudgement
from ulprit.numerics.formats import Array
from ulprit.processes.sandbox import Sandbox
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

SHAPE_SECONDS = 10.0  # chosen: the first use of a shape function loads much of its framework
# Unwritten elements are wrong ones that happen to equal what was there.
_ALIKE = {Kind.WRONG_RESULT, Kind.UNWRITTEN_OUTPUT}
# The ways in which frameworks refuse a call.
_REFUSALS = (RuntimeError, ValueError, IndexError, TypeError, NoJudgement)


class Runner(ABC):
    """It has to pickle, so that a fresh process can be sent one. `imports` are the lines that its scripts need."""

    imports: Sequence[str] = ()

    def __init__(self, subject: Subject, problem: Problem) -> None:
        self.subject, self.problem = subject, replace(problem, measure=None)

    @abstractmethod
    def has_valid_shapes(self, trial: Trial) -> bool:
        """It may also raise where they are not."""

    @abstractmethod
    def prepared(self, trial: Trial) -> Callable[[], Judgement]:
        """What runs the trial once, and judges that run."""

    def applied(self, settings: Iterable[tuple[str, Any]]) -> AbstractContextManager[Any]:
        """The program's settings, but for these."""
        return nullcontext()

    def is_ready(self) -> bool:
        return True

    def repeat(self, trial: Trial, runs: int, failures: int, deadline: float) -> TrialOutcome:
        outcome = TrialOutcome()
        try:
            with self.applied(trial.settings):
                run = self.prepared(trial)
                while outcome.runs < runs and outcome.failures < failures:
                    if outcome.runs and clock.monotonic() > deadline:
                        return outcome
                    if (judgement := run()).verdict is Verdict.UNCHECKED:
                        return TrialOutcome()
                    outcome = self._counted(outcome, judgement)
                    if self.subject.is_derivative or (outcome.is_otherwise_wrong and failures == 1):
                        break
        except _REFUSALS:
            return TrialOutcome()
        return replace(outcome, is_complete=True)

    def _counted(self, outcome: TrialOutcome, judgement: Judgement) -> TrialOutcome:
        own, outcome = self.problem, replace(outcome, runs=outcome.runs + 1)
        counting = [each for each in judgement.problems if each.verdict.rank <= own.verdict.rank and each.is_a_fault]
        for problem in counting:
            if (problem.kind is own.kind and problem.cause is own.cause) or {problem.kind, own.kind} <= _ALIKE:
                if problem.is_on_witness:
                    return replace(outcome, is_hidden=True)
                if outcome.misfit is None:
                    misfit = Misfit.without_measure() if problem.measure is None else Misfit.of(problem.measure)
                    outcome = replace(outcome, misfit=misfit)
                return replace(outcome, failures=outcome.failures + 1)
        if len(counting) < sum(each.is_a_fault for each in judgement.problems):
            outcome = replace(outcome, is_imprecise=True)
        return replace(outcome, is_otherwise_wrong=outcome.is_otherwise_wrong or bool(counting))

    def execute(self, trial: Trial, code: str) -> str | None:
        """What a script prints, or None if it fails."""
        printed: list[str] = []
        names = {"np": np, "print": lambda *parts: printed.append(" ".join(map(str, parts)))}
        try:
            with self.applied(()):
                exec("\n".join([*self.imports, code]), {**names, "data": own_contents(trial, self.subject.values)})
        except SystemExit:
            pass
        except Exception:
            return None
        return "\n".join(printed)


class KnownResults:
    """Most repeats give the bits of an earlier one, and need no second reference."""

    def __init__(self) -> None:
        self._judgements: dict[bytes, Judgement] = {}

    def judged(self, results: Iterable[Array | None], judge: Callable[[], Judgement]) -> Judgement:
        digest = hashlib.blake2b()
        for result in (each for each in results if each is not None):
            digest.update(np.asarray(result).tobytes())
        judgement = self._judgements.get(digest.digest()) or judge()
        if not any(problem.is_on_witness for problem in judgement.problems):
            self._judgements[digest.digest()] = judgement
        return judgement


@dataclass
class Sandboxed:
    """A `Harness`. Where it has no sandbox, trials run in the program's own process."""

    runner: Runner
    on_host: Sandbox | None
    on_device: Sandbox | None
    crashes: list[str] = field(default_factory=list)  # the inputs of valid calls that ended the device's process

    def has_valid_shapes(self, trial: Trial) -> bool:
        return not self._has_a_shape_function or self._passes_shape_function(trial)

    @cached_property
    def _has_a_shape_function(self) -> bool:
        return self._passes_shape_function(self.runner.subject.trial)

    def _passes_shape_function(self, trial: Trial) -> bool:
        return bool(self._call(self.on_host, clock.monotonic() + SHAPE_SECONDS, "has_valid_shapes", trial))

    def run(self, trial: Trial, runs: int, failures: int, deadline: float) -> TrialOutcome:
        return self._on_its_device(deadline, "repeat", trial, runs, failures, deadline) or TrialOutcome()

    def evaluate(self, trial: Trial, code: str, deadline: float) -> str | None:
        printed: str | None = self._on_its_device(deadline, "execute", trial, code)
        return printed

    def _on_its_device(self, deadline: float, method: str, trial: Trial, *args: Any) -> Any:
        sandbox = self.on_host if trial.device == HOST else self.on_device
        result = self._call(sandbox, deadline, method, trial, *args)
        if sandbox is not None and sandbox.has_crashed and trial.device != HOST:
            self.crashes.append(", ".join(map(str, trial.operands)))
        return result

    def _call(self, sandbox: Sandbox | None, deadline: float, method: str, *args: Any) -> Any:
        if sandbox is not None:
            return sandbox.call(deadline, method, *args)
        try:
            return getattr(self.runner, method)(*args)
        except _REFUSALS:
            return None
