"""Sends each trial to the process in which it can do no harm."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ulprit.containment import clock
from ulprit.diagnosis.experiments import Outcome
from ulprit.diagnosis.trial import HOST, Trial
from ulprit.frontends.torch.experiments.capture import has_opaque_buffer
from ulprit.frontends.torch.experiments.runner import Runner
from ulprit.frontends.torch.runtime import hooks
from ulprit.processes.sandbox import Sandbox

SHAPE_SECONDS = 10.0  # the first use of a shape function loads much of PyTorch


@dataclass
class TorchBench:
    """With no sandbox for the device, its trials run in the program's own process."""

    runner: Runner
    on_host: Sandbox
    on_device: Sandbox | None
    crashes: list[str] = field(default_factory=list)  # the inputs of valid calls that ended the device's process

    def has_valid_shapes(self, trial: Trial) -> bool:
        return not self._has_a_shape_function or self._passes_shape_function(trial)

    @cached_property
    def _has_a_shape_function(self) -> bool:
        return self._passes_shape_function(self.runner.subject.trial)

    def _passes_shape_function(self, trial: Trial) -> bool:
        return bool(self.on_host.call(clock.monotonic() + SHAPE_SECONDS, "run_on_meta", trial))

    def run(self, trial: Trial, runs: int, failures: int, deadline: float) -> Outcome:
        own = self.runner.subject.trial
        if has_opaque_buffer(own) and _types_and_shapes(trial) != _types_and_shapes(own):
            return Outcome()
        outcome: Outcome = self._call(deadline, "repeat", trial, runs, failures, deadline) or Outcome()
        if self.runner.subject.is_derivative and outcome.runs:  # autograd may refuse to work after a fork
            return self.runner.differentiate(trial, runs, failures)
        return outcome

    def evaluate(self, trial: Trial, code: str, deadline: float) -> str | None:
        """What a script prints, or None if it fails."""
        if self.runner.subject.is_derivative:
            return hooks.in_clean_thread(lambda: self.runner.execute(trial, code))
        printed: str | None = self._call(deadline, "execute", trial, code)
        return printed

    def dispatches(self, trial: Trial, call: str, deadline: float) -> bool:
        return bool(self.on_host.call(deadline, "dispatches", trial.on_host(), call))

    def _call(self, deadline: float, method: str, trial: Trial, *args: Any) -> Any:
        sandbox = self.on_host if trial.device == HOST else self.on_device
        if sandbox is None:
            return getattr(self.runner, method)(trial, *args)
        result = sandbox.call(deadline, method, trial, *args)
        if sandbox.has_crashed and trial.device != HOST:
            self.crashes.append(", ".join(map(str, trial.operands)))
        return result


def _types_and_shapes(trial: Trial) -> list[object]:
    return [(each.dtype, each.shape) for each in trial.operands]
