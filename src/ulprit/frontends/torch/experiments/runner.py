"""Builds trials of one op, runs them and judges them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any

import torch

from ulprit.diagnosis.experiments import Misfit, Subject, TrialOutcome
from ulprit.diagnosis.runner import KnownResults, Runner
from ulprit.diagnosis.trial import HOST, DeviceName, Operand, Trial, TypeName
from ulprit.diagnosis.values import own_contents
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.checker import judge_values
from ulprit.frontends.torch.contracts.derivatives import DerivativeTests
from ulprit.frontends.torch.contracts.metadata import ResultTypes
from ulprit.frontends.torch.contracts.ownership import borrowed_input
from ulprit.frontends.torch.experiments import source
from ulprit.frontends.torch.experiments.capture import Constant
from ulprit.frontends.torch.experiments.settings import applied, current
from ulprit.frontends.torch.experiments.source import built
from ulprit.frontends.torch.runtime import devices, hooks
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.host_state import STANDARD
from ulprit.judging.derivative import Direction
from ulprit.judging.judge import Judge
from ulprit.verdicts import Circumstance, Judgement, Kind, Problem


class OpRunner(Runner):
    imports = ("import torch",)

    def __init__(self, op: str, subject: Subject, problem: Problem) -> None:
        super().__init__(subject, problem)
        self._name, self._types = op, ResultTypes()

    @property
    def op(self) -> Op:
        op: Op = reduce(getattr, self._name.split("."), torch.ops)  # type: ignore[arg-type]
        return op

    def has_valid_shapes(self, trial: Trial) -> bool:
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

    def is_ready(self) -> bool:
        """In a fresh process. A device that one process holds may be closed to others."""
        return devices.named(self.subject.trial.device) is not None

    def applied(self, settings: Iterable[tuple[str, Any]]) -> AbstractContextManager[Any]:
        """A fresh process has its own."""
        devices.activate(self.subject.trial.device)
        own = [(each.name, each.value) for each in self.subject.settings if current(each.name) != each.value]
        return applied([*own, *settings])

    def prepared(self, trial: Trial) -> Callable[[], Judgement]:
        data, judge, known = own_contents(trial, self.subject.values), Judge(), KnownResults()
        return lambda: self._judged(*self._observed(*built(trial, trial.device, data)), judge, known)

    def _observed(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[Observation, Any]:
        observation = Observation(self.op, args, kwargs, STANDARD)
        result = self.op(*args, **kwargs)
        observation.finish(result)
        return observation, result

    def _judged(self, observation: Observation, result: Any, judge: Judge, known: KnownResults) -> Judgement:
        results = (output.value for call in observation.calls() for output in call.outputs)
        judgement = known.judged(results, lambda: judge_values(observation, judge)[0])
        further = list(observation.broken_contracts())
        further += filter(None, [borrowed_input(observation, result)])
        if self.problem.kind is Kind.WRONG_METADATA:
            further += filter(None, [self._types.wrong_type(observation, result)])
        return Judgement.combine([*map(Judgement.of, further), judgement])

    def differentiate(self, trial: Trial, runs: int, failures: int) -> TrialOutcome:
        """A formula has no chance in it, so one test stands for all repeats."""
        observation, _ = self._observed(*built(trial, HOST, own_contents(trial, self.subject.values)))
        if DerivativeTests().problem(observation, direction_of(self.problem), every_input=True) is None:
            return TrialOutcome(runs, is_complete=True)
        return TrialOutcome(failures, failures, Misfit.without_measure(), is_complete=True)

    def dispatches(self, trial: Trial, call: str) -> bool:
        """Whether this code amounts to the op, with the trial's plain arguments."""
        args, _ = built(trial, HOST, own_contents(trial, self.subject.values))
        seen = []

        def note(op: Any, types: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            seen.append((op, _plain(args)))
            return op(*args, **kwargs)

        with hooks.Mode(note).pushed():
            printed = self.execute(trial, "\n".join(['device = "cpu"', *source.building(trial), call]))
        return printed is not None and (self.op, _plain(args)) in seen


def direction_of(problem: Problem) -> Direction:
    return Direction.FORWARD if problem.circumstance is Circumstance.FORWARD_MODE else Direction.BACKWARD


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value
