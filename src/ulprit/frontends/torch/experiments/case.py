"""A faulty op as a case for diagnosis."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ulprit.diagnosis.case import Explanation, TrialCase
from ulprit.diagnosis.diagnostician import Fault
from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.contracts.transfers import faulty_copy
from ulprit.frontends.torch.experiments.capture import capture
from ulprit.frontends.torch.experiments.harness import OpHarness
from ulprit.frontends.torch.experiments.plugins import plugin_imports
from ulprit.frontends.torch.experiments.runner import OpRunner
from ulprit.frontends.torch.experiments.script import OpAuthor
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.devices import HOST
from ulprit.frontends.torch.runtime.environment import describe_environment
from ulprit.frontends.torch.runtime.random_state import can_replay, keeping_streams
from ulprit.frontends.torch.runtime.tensors import tensors_in
from ulprit.frontends.torch.runtime.transparency.keys import LAZY_DEVICES
from ulprit.processes.sandbox import Fork, Fresh, holds_a_driver
from ulprit.settings import Response
from ulprit.verdicts import Circumstance, Problem

REPLACED = "the program itself replaces this kernel; a repro can only import one that is in a module"


def fault_of(observation: Observation, problem: Problem, device: torch.device, seconds: float) -> Fault:
    """`seconds` is what the call and its check took."""
    if problem.culprit is not None and problem.measure is not None:
        observation = faulty_copy(problem.measure, device)
    dtypes = frozenset(tensor.dtype for tensor in tensors_in(observation.arguments))
    return Fault((observation.op, device, dtypes, problem.kind), partial(OpCase, observation, problem, device, seconds))


class OpCase(TrialCase):
    runner: OpRunner

    def __init__(self, observation: Observation, problem: Problem, device: torch.device, seconds: float) -> None:
        _require_harmless(observation, problem)
        op, self._device = observation.schema.name, device
        super().__init__(op, OpRunner(op, capture(observation, problem, device, seconds), problem))

    def harnesses(self, fork: Fork, fresh: Fresh, may_crash: bool, deadline: float) -> Iterator[OpHarness]:
        harness, subject = partial(OpHarness, self.runner, fork), self.runner.subject
        if may_crash or self._device == HOST or subject.is_derivative:
            yield harness(None if may_crash else fork)
            return
        can_fork = not holds_a_driver() and self._device.type not in LAZY_DEVICES  # whose compiler has threads
        child = fork if can_fork else fresh if fresh.call(deadline, "is_ready") else None
        if child is not None:
            yield harness(child)
        has_a_stream = self._device.type != "cpu" and can_replay({"device": self._device})
        if not subject.is_random or has_a_stream:  # or they would advance the program's
            fresh.close()
            yield harness(None)
        elif child is None:
            raise NoJudgement("they would advance the device's random stream")

    def writer(self, harness: OpHarness, plugins: list[str], deadline: float) -> OpAuthor:
        return OpAuthor(harness, self.op, plugins, deadline)

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        with hooks.unobserved(), keeping_streams(device=self._device):
            yield

    def environment(self) -> dict[str, Any]:
        return describe_environment(dict.fromkeys([HOST, self._device]))

    def plugins(self, asked: list[str]) -> list[str]:
        return plugin_imports(self._device, self.op, asked)

    def explained(self, response: Response, root: Path, may_crash: bool) -> Explanation:
        found = super().explained(response, root, may_crash)
        notes = found.diagnosis.notes + [REPLACED] * hooks.replaces_kernel(sys.modules["__main__"], self.op)
        return replace(found, diagnosis=replace(found.diagnosis, notes=notes))


def _require_harmless(observation: Observation, problem: Problem) -> None:
    if observation.schema.namespace != "aten":
        raise NoJudgement("a custom op may have side effects, so it is not run again")
    if problem.circumstance is Circumstance.EARLIER_RESULT:
        raise NoJudgement("to see it, call the op twice and compare the results' data_ptr()")
