"""PyTorch's part of a repro script."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ulprit.diagnosis.experiments import Misfit
from ulprit.diagnosis.investigation import Results
from ulprit.diagnosis.repro import Check, ReproWriter, Script
from ulprit.diagnosis.trial import Trial
from ulprit.frontends.torch.experiments import settings, source
from ulprit.frontends.torch.experiments.checkpointing import under_checkpointing
from ulprit.frontends.torch.experiments.checks import checks
from ulprit.frontends.torch.experiments.harness import OpHarness
from ulprit.frontends.torch.experiments.public_api import public_spellings
from ulprit.frontends.torch.runtime.devices import activation
from ulprit.frontends.torch.runtime.schema import Schema, describe_op
from ulprit.verdicts import Kind


@dataclass
class OpAuthor(ReproWriter):
    harness: OpHarness

    @property
    def _schema(self) -> Schema:
        return describe_op(self.harness.runner.op)

    def building(self, trial: Trial, check: Check) -> list[str]:
        return source.building(trial, with_precision=bool(check.parameters))

    def calls(self, trial: Trial, may_try: bool) -> Iterator[str]:
        args, keywords = source.arguments(trial)
        spellings = public_spellings(self._schema, args, keywords) if may_try else ()
        is_the_op = (call for call in spellings if self.harness.dispatches(trial, call, self.deadline))
        yield from filter(None, [next(is_the_op, None)])
        yield source.call(f"torch.ops.{self._schema.name.removesuffix('.default')}", args, keywords)

    def checks(self, trial: Trial, misfit: Misfit) -> Iterator[Check]:
        return checks(self._schema, self.harness.runner.subject, self.harness.runner.problem, trial, misfit)

    def prelude(self, results: Results) -> list[str]:
        needed = [each for each in self.harness.runner.subject.settings if each.name in results.needed_settings]
        dtype = torch.get_default_dtype()
        lines = [*activation(results.smallest.device), *(settings.as_code(each.name, each.value) for each in needed)]
        return lines + [f"torch.set_default_dtype({dtype})"] * (dtype is not torch.float32)

    def write(self, results: Results) -> Script | None:
        if self.harness.runner.problem.kind is not Kind.UNINITIALIZED_READ:
            return super().write(results)
        if (found := under_checkpointing(self._schema, results.smallest)) is None:
            return None
        prelude = ["from torch.utils.checkpoint import checkpoint", *self.prelude(results)]
        return self.completed(found[0], self.body(*found, attempts=1), prelude)
