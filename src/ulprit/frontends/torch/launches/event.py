"""A launch, as the session records it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ulprit.diagnosis.first_look import looked_at
from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.report.findings import Finding
from ulprit.verdicts import Cause, Problem, Verdict

NO_REPRO = (
    "no experiments and no repro: the kernel is the program's own code, and only its caller knows how its sizes, "
    "strides and grid belong together. ulprit.verify on that caller varies them"
)
TF32 = 'tl.dot cuts float32 factors to TF32 unless it is given input_precision="ieee"'


class LaunchEvent(OpEvent):
    def switches(self, problem: Problem) -> list[str]:
        """PyTorch's own do not reach a Triton kernel."""
        return [TF32] * (problem.cause is Cause.OPERANDS and self.device.type != "cpu")

    def finding(self, problem: Problem, root: Path, heals: bool) -> Finding:
        finding = super().finding(problem, root, heals)
        if problem.verdict is Verdict.UNCHECKED:
            return finding
        return replace(finding, diagnosis=replace(looked_at(problem), notes=[NO_REPRO]))
