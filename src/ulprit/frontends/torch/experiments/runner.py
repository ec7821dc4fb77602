"""Builds trials of one op, runs them and judges them, in whichever process it finds itself."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch

from ulprit.containment import clock
from ulprit.diagnosis.experiments import Misfit, Outcome, Subject
from ulprit.diagnosis.trial import HOST, DeviceName, Operand, Trial, TypeName
from ulprit.diagnosis.values import own_contents
from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.checker import judge_values
from ulprit.frontends.torch.contracts.derivatives import Derivatives, Direction
from ulprit.frontends.torch.contracts.metadata import ResultTypes
from ulprit.frontends.torch.contracts.ownership import borrowed_input
from ulprit.frontends.torch.experiments import settings, source
from ulprit.frontends.torch.experiments.capture import Constant
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.host_state import STANDARD
from ulprit.judging.bounds.case import Judge
from ulprit.numerics.formats import Array
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

# Unwritten elements are wrong ones that happen to equal what was there.
_ALIKE = {Kind.WRONG_RESULT, Kind.UNWRITTEN_OUTPUT}
# PyTorch's ways of refusing a call.
_REFUSALS = (RuntimeError, ValueError, IndexError, TypeError, NoJudgement)


class Runner:
    """It holds no tensor and no op, so that a fresh process can be sent one."""

    def __init__(self, op: str, subject: Subject, problem: Problem) -> None:
        self._name, self.subject, self.problem = op, subject, replace(problem, measure=None)
        self._types = ResultTypes()

    @property
    def op(self) -> Op:
        op: Op = reduce(getattr, self._name.split("."), torch.ops)  # type: ignore[arg-type]
        return op

    def is_ready(self) -> bool:
        return True

    def run_on_meta(self, trial: Trial) -> bool:
        def made(leaf: Any) -> Any:
            if isinstance(leaf, tuple):
                return [made(item) for item in leaf]
            if isinstance(leaf, Operand):
                return torch.empty_strided(leaf.shape, leaf.strides, dtype=getattr(torch, leaf.dtype), device="meta")
            if isinstance(leaf, TypeName | Constant):
                return getattr(torch, leaf.name.removeprefix("torch."))
            return torch.device("meta") if isinstance(leaf, DeviceName) else leaf

        named = [(name, made(value)) for name, value in trial.arguments]
        self.op(*(value for _, value in named[: trial.positional]), **dict(named[trial.positional :]))
        return True

    def repeat(self, trial: Trial, runs: int, failures: int, deadline: float) -> Outcome:
        judge, outcome = Judge(), Outcome()
        known: dict[bytes, Judgement] = {}
        try:
            build, data = _builder(trial), own_contents(trial, self.subject.values)
            with settings.applied(self._programs_settings()), settings.applied(trial.settings):
                while outcome.runs < runs and outcome.failures < failures:
                    if outcome.runs and clock.monotonic() > deadline:
                        return outcome
                    judgement = self._judged(*self._observed(*build(trial.device, data)), judge, known)
                    if judgement.verdict is Verdict.UNCHECKED:
                        return Outcome()
                    outcome = self._counted(outcome, judgement)
                    if self.subject.is_derivative or (outcome.is_otherwise_wrong and failures == 1):
                        break
        except _REFUSALS:
            return Outcome()
        return replace(outcome, is_complete=True)

    def _programs_settings(self) -> list[tuple[str, Any]]:
        """A fresh process has its own."""
        return [(each.name, each.value) for each in self.subject.settings if settings.current(each.name) != each.value]

    def _observed(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[Observation, Any]:
        observation = Observation(self.op, args, kwargs, STANDARD)
        result = self.op(*args, **kwargs)
        observation.finish(result)
        return observation, result

    def _judged(self, observation: Observation, result: Any, judge: Judge, known: dict[bytes, Judgement]) -> Judgement:
        """Most repeats give the bits of an earlier one, and need no second reference."""
        digest = hashlib.blake2b()
        for output in (output for call in observation.calls() for output in call.outputs if output.value is not None):
            digest.update(np.asarray(output.value).tobytes())
        judgement = known.get(digest.digest()) or judge_values(observation, judge)[0]
        if not any(problem.is_on_witness for problem in judgement.problems):
            known[digest.digest()] = judgement
        further = list(observation.broken_contracts())
        further += filter(None, [borrowed_input(observation, result)])
        if self.problem.kind is Kind.WRONG_METADATA:
            further += filter(None, [self._types.wrong_type(observation, result)])
        return Judgement.combine([*map(Judgement.of, further), judgement])

    def _counted(self, outcome: Outcome, judgement: Judgement) -> Outcome:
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

    def differentiate(self, trial: Trial, runs: int, failures: int) -> Outcome:
        """A formula has no chance in it, so one test stands for all repeats."""
        observation, _ = self._observed(*_builder(trial)(HOST, own_contents(trial, self.subject.values)))
        if Derivatives().problem(observation, direction_of(self.problem), every_input=True) is None:
            return Outcome(runs, is_complete=True)
        return Outcome(failures, failures, Misfit.without_measure(), is_complete=True)

    def execute(self, trial: Trial, code: str) -> str | None:
        printed: list[str] = []
        names = {"np": np, "torch": torch, "print": lambda *parts: printed.append(" ".join(map(str, parts)))}
        try:
            with settings.applied(self._programs_settings()):
                exec(code, {**names, "data": own_contents(trial, self.subject.values)})
        except SystemExit:
            pass
        except Exception:
            return None
        return "\n".join(printed)

    def dispatches(self, trial: Trial, call: str) -> bool:
        """Whether this code amounts to the op, with the trial's plain arguments."""
        args, _ = _builder(trial)(HOST, own_contents(trial, self.subject.values))
        seen = []

        def note(op: Any, types: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            seen.append((op, _plain(args)))
            return op(*args, **kwargs)

        with hooks.Mode(note).pushed():
            printed = self.execute(trial, "\n".join(['device = "cpu"', *source.building(trial), call]))
        return printed is not None and (self.op, _plain(args)) in seen


def direction_of(problem: Problem) -> Direction:
    return Direction.FORWARD if Direction.FORWARD in problem.summary else Direction.BACKWARD


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value


@lru_cache(maxsize=16)
def _builder(trial: Trial) -> Callable[[str, Mapping[str, Array]], tuple[list[Any], dict[str, Any]]]:
    args, keywords = source.arguments(trial)
    named = ", ".join(f"{name!r}: {code}" for name, code in keywords.items())
    body = [*source.building(trial), f"return [{', '.join(args)}], {{{named}}}"]
    names: dict[str, Any] = {"np": np, "torch": torch}
    exec("\n    ".join(["def build(device, data):", *body]), names)
    return names["build"]  # type: ignore[no-any-return]
