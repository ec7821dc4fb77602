"""One fault, from its experiments to what is known of it."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ulprit.containment import clock
from ulprit.diagnosis.experiments import Experiments
from ulprit.diagnosis.investigation import Results, investigate
from ulprit.diagnosis.plugins import search_path
from ulprit.diagnosis.repro import ReproWriter, Script
from ulprit.diagnosis.runner import Runner, Sandboxed
from ulprit.processes.sandbox import Fork, Fresh
from ulprit.report.diagnosis import Diagnosis, Repro
from ulprit.report.findings import GraphOp
from ulprit.report.text import plural
from ulprit.settings import Response
from ulprit.verdicts import Kind

EXPERIMENTS_SHARE = 0.8  # chosen: of the budget. The rest is for writing the repro.
SCRIPT_SECONDS = 4.0  # chosen: the repro is worth more than keeping to a small budget
NO_SIZES = "sizes were not varied: no child process showed it, and a crashing kernel would end the program's own"


@dataclass(frozen=True)
class Explanation:
    diagnosis: Diagnosis
    triggers: list[str] = field(default_factory=list)
    values: bytes | None = None  # the repro's side file
    graph: list[GraphOp] = field(default_factory=list)
    stage: str | None = None

    @staticmethod
    def none(reason: str) -> Explanation:
        return Explanation(Diagnosis(notes=[f"no experiments: {reason}"]))

    def with_script(self, script: Script | None, inputs: list[str], folders: Sequence[str] = ()) -> Explanation:
        if script is None:
            return self
        repro = Repro(
            script.text, inputs, (script.values and hashlib.sha256(script.values).hexdigest()) or None, list(folders)
        )
        return replace(self, diagnosis=replace(self.diagnosis, repro=repro), values=script.values)


class Case(ABC):
    left_sizes_out = False  # so it is worth more experiments once the program is over

    @abstractmethod
    def explained(self, response: Response, root: Path, may_crash: bool) -> Explanation:
        """Raises NoJudgement where no experiment is possible."""


class TrialCase(Case):
    """A call that can be varied. `variables` are for the environment of a fresh process."""

    def __init__(self, op: str, runner: Runner, variables: Sequence[tuple[str, str]] = ()) -> None:
        self.op, self.runner, self._variables = op, runner, dict(variables)

    @abstractmethod
    def harnesses(self, fork: Fork, fresh: Fresh, may_crash: bool, deadline: float) -> Iterator[Sandboxed]:
        """Where its trials may run, the safest first."""

    @abstractmethod
    def writer(self, harness: Any, plugins: list[str], deadline: float) -> ReproWriter: ...

    @abstractmethod
    def undisturbed(self) -> AbstractContextManager[Any]:
        """Around the experiments, which must leave no trace in the program."""

    @abstractmethod
    def environment(self) -> dict[str, Any]: ...

    def plugins(self, asked: list[str]) -> list[str]:
        return asked

    def explained(self, response: Response, root: Path, may_crash: bool) -> Explanation:
        start, budget, plugins = clock.monotonic(), response.seconds, self.plugins(response.plugins)
        is_program_fault = self.runner.problem.kind is Kind.UNINITIALIZED_READ
        with (
            self.undisturbed(),
            closing(Fork(self.runner)) as fork,
            closing(Fresh(self.runner, plugins, self._variables)) as fresh,
        ):
            for harness in self.harnesses(fork, fresh, may_crash, start + budget / 2):
                subject = replace(self.runner.subject, may_resize=may_crash or harness.on_device is not None)
                experiments = Experiments(harness, subject, start + EXPERIMENTS_SHARE * budget - clock.monotonic())
                results = Results(subject.trial, None) if is_program_fault else investigate(experiments)
                if results.has_recurred or is_program_fault or (experiments.ran_out and results.rate is None):
                    break
            script = self.writer(harness, plugins, max(start + budget, clock.monotonic() + SCRIPT_SECONDS)).write(
                results
            )
        self.left_sizes_out = results.has_recurred and not subject.may_resize and not subject.is_random
        notes = [*results.notes, *[NO_SIZES] * self.left_sizes_out]
        if crashes := harness.crashes:
            notes.append(f"the kernel crashed on {plural(len(crashes), 'changed call')}, first on {crashes[0]}")
        if script is None and not is_program_fault:
            notes.append("no repro: no short script was found that shows it")
        if experiments.ran_out or (script is None and clock.monotonic() >= start + budget):
            notes.append(response.lacking("some experiments were left out for lack of time"))
        diagnosis = Diagnosis(
            rate=None if subject.is_derivative else results.rate,
            irrelevant=results.irrelevant,
            signature=results.signature,
            workarounds=results.workarounds,
            notes=notes,
            sizes=results.sizes,
            seconds=round(clock.monotonic() - start, 2),
            environment=self.environment(),
        )
        inputs = [str(each) for each in results.smallest.operands]
        return Explanation(diagnosis, results.triggers).with_script(script, inputs, search_path(plugins, root))
