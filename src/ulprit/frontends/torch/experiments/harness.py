"""What PyTorch's trials need beyond a sandbox."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from ulprit.diagnosis.experiments import TrialOutcome
from ulprit.diagnosis.runner import Sandboxed
from ulprit.diagnosis.trial import Trial
from ulprit.frontends.torch.experiments.capture import has_opaque_buffer
from ulprit.frontends.torch.experiments.runner import OpRunner
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.transparency.keys import LAZY_DEVICES
from ulprit.processes.sandbox import Sandbox


@dataclass
class OpHarness(Sandboxed):
    runner: OpRunner

    def run(self, trial: Trial, runs: int, failures: int, deadline: float) -> TrialOutcome:
        own = self.runner.subject.trial
        if has_opaque_buffer(own) and _types_and_shapes(trial) != _types_and_shapes(own):
            return TrialOutcome()
        outcome = super().run(trial, runs, failures, deadline)
        if self.runner.subject.is_derivative and outcome.runs:  # autograd may refuse to work after a fork
            return self.runner.differentiate(trial, runs, failures)
        return outcome

    def evaluate(self, trial: Trial, code: str, deadline: float) -> str | None:
        if self.runner.subject.is_derivative:
            return hooks.in_clean_thread(lambda: self.runner.execute(trial, code))
        return super().evaluate(trial, code, deadline)

    def _call(self, sandbox: Sandbox | None, deadline: float, method: str, *args: Any) -> Any:
        """Inside an op's handler, a lazy device has no views."""
        call = partial(super()._call, sandbox, deadline, method, *args)
        is_lazy = self.runner.subject.trial.device.partition(":")[0] in LAZY_DEVICES
        return hooks.in_clean_thread(call) if is_lazy and sandbox is None else call()

    def dispatches(self, trial: Trial, call: str, deadline: float) -> bool:
        return bool(self._call(self.on_host, deadline, "dispatches", trial.on_host(), call))


def _types_and_shapes(trial: Trial) -> list[object]:
    return [(each.dtype, each.shape) for each in trial.operands]
