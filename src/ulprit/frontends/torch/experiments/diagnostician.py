"""Diagnoses the first fault of each op, dtype and device, while the program waits."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from ulprit.containment import clock, signals
from ulprit.containment.failures import describe_failure
from ulprit.containment.quiet import Silenced
from ulprit.diagnosis.experiments import Lab
from ulprit.diagnosis.investigation import Results, investigate
from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.contracts.ownership import EARLIER_RESULT
from ulprit.frontends.torch.contracts.transfers import faulty_copy
from ulprit.frontends.torch.experiments.bench import TorchBench
from ulprit.frontends.torch.experiments.capture import capture
from ulprit.frontends.torch.experiments.plugins import plugin_imports, search_path
from ulprit.frontends.torch.experiments.runner import Runner
from ulprit.frontends.torch.experiments.script import Author, Script
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.devices import HOST
from ulprit.frontends.torch.runtime.environment import describe_environment
from ulprit.frontends.torch.runtime.tensors import tensors_in
from ulprit.frontends.torch.runtime.transparency.keys import LAZY_DEVICES
from ulprit.processes.sandbox import Fork, Fresh, Sandbox, holds_a_driver
from ulprit.report.diagnosis import Diagnosis, Repro
from ulprit.report.text import plural
from ulprit.settings import Response
from ulprit.verdicts import Kind, Problem

MOST_DIAGNOSES = 20  # in one process; a device that gets more ops wrong needs no more proof
EXPERIMENTS_SHARE = 0.8  # of the budget. The rest is for writing the repro.
SCRIPT_SECONDS = 4.0  # the repro is worth more than keeping to a small budget
NO_SIZES = "sizes were not varied: it shows only in the program's own process, which a crashing kernel would end"


@dataclass(frozen=True)
class Explanation:
    diagnosis: Diagnosis
    triggers: list[str] = field(default_factory=list)
    values: bytes | None = None  # the repro's side file

    @staticmethod
    def none(reason: str) -> Explanation:
        return Explanation(Diagnosis(notes=[f"no experiments: {reason}"]))


class Diagnostician:
    def __init__(self) -> None:
        self._known: dict[Hashable, Explanation] = {}
        self._postponed: dict[Hashable, _Case] = {}

    def explain(
        self,
        observation: Observation,
        problem: Problem,
        device: torch.device,
        seconds: float,
        response: Response,
        root: Path,
    ) -> Explanation:
        """`seconds` is what the call and its check took. The same fault on another line shares the explanation."""
        if problem.culprit is not None and problem.measure is not None:
            observation = faulty_copy(problem.measure, device)
        dtypes = frozenset(tensor.dtype for tensor in tensors_in(observation.arguments))
        key = observation.op, device, dtypes, problem.kind
        if key in self._known:
            return self._known[key]
        if len(self._known) >= MOST_DIAGNOSES:
            return Explanation.none(f"only the first {MOST_DIAGNOSES} faults get them")
        self._known[key] = Explanation.none("they were interrupted")
        try:
            _require_harmless(observation, problem, device)
            subject = capture(observation, problem, device, seconds)
            case = _Case(Runner(observation.schema.name, subject, problem), device, response, root)
            with signals.interruptible():
                self._known[key] = case.explained(may_crash=False)
            if case.left_sizes_out:
                self._postponed[key] = case
        except signals.Interrupted:
            self._known[key] = Explanation.none("a signal came for the program, which would have had to wait")
        except NoJudgement as refusal:
            self._known[key] = Explanation.none(str(refusal))
        except Exception as error:
            self._known[key] = Explanation.none(f"they failed: {describe_failure(error)}")
        return self._known[key]

    def postponed(self) -> Iterator[tuple[Explanation, Explanation]]:
        """For when the program is over, and a crash costs nothing: earlier explanations with their fuller ones."""
        while self._postponed:
            key, case = self._postponed.popitem()
            fuller = case.explained(may_crash=True)
            if fuller.diagnosis.rate is not None and fuller.diagnosis.rate.failures:
                yield self._known[key], fuller


def _require_harmless(observation: Observation, problem: Problem, device: torch.device) -> None:
    if observation.schema.namespace != "aten":
        raise NoJudgement("a custom op may have side effects, so it is not run again")
    if device.type in LAZY_DEVICES:
        raise NoJudgement("each would be compiled anew on this device")
    if problem.summary == EARLIER_RESULT:
        raise NoJudgement("to see it, call the op twice and compare the results' data_ptr()")


def _has_a_stream(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "get_rng_state")


@contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """Experiments leave no trace in the program's random streams or warnings."""
    streams = (
        torch.random.fork_rng([device], device_type=device.type) if _has_a_stream(device) else torch.random.fork_rng([])
    )
    with streams, Silenced(), np.errstate(all="ignore"):
        yield


@dataclass
class _Case:
    runner: Runner
    device: torch.device
    response: Response
    root: Path
    left_sizes_out: bool = False

    def explained(self, may_crash: bool) -> Explanation:
        start, budget = clock.monotonic(), self.response.seconds
        imports = plugin_imports(self.device, str(self.runner.op), self.response.plugins)
        is_program_fault = self.runner.problem.kind is Kind.UNINITIALIZED_READ
        with (
            _undisturbed(self.device),
            closing(Fork(self.runner)) as fork,
            closing(Fresh(self.runner, imports)) as fresh,
        ):
            for place in [None] if may_crash else self._places(fork, fresh, start + budget / 2):
                bench = TorchBench(self.runner, fork, place)
                subject = replace(self.runner.subject, may_resize=may_crash or place is not None)
                lab = Lab(bench, subject, start + EXPERIMENTS_SHARE * budget - clock.monotonic())
                results = Results(subject.trial, None) if is_program_fault else investigate(lab)
                if results.has_recurred or is_program_fault or (lab.ran_out and results.rate is None):
                    break
            author = Author(bench, imports, max(start + budget, clock.monotonic() + SCRIPT_SECONDS))
            script = author.write_for_checkpointing() if is_program_fault else author.write(results)
        self.left_sizes_out = results.has_recurred and not subject.may_resize and not subject.is_random
        notes = [*results.notes, *[NO_SIZES] * self.left_sizes_out]
        if hooks.replaces_kernel(sys.modules["__main__"], str(self.runner.op)):
            notes.append("the program itself replaces this kernel; a repro can only import one that is in a module")
        if bench.crashes:
            notes.append(
                f"the kernel crashed on {plural(len(bench.crashes), 'changed call')}, first on {bench.crashes[0]}"
            )
        if lab.ran_out:
            notes.append(f"some experiments did not fit into {budget:g} s; --diagnose SECONDS gives them more")
        if script is None and not is_program_fault:
            notes.append("no repro: no short script was found that shows it")
        diagnosis = Diagnosis(
            rate=None if subject.is_derivative else results.rate,
            irrelevant=results.irrelevant,
            signature=results.signature,
            workarounds=results.workarounds,
            notes=notes,
            sizes=results.sizes,
            repro=None if script is None else self._repro(script, results, imports),
            seconds=round(clock.monotonic() - start, 2),
            environment=describe_environment(dict.fromkeys([HOST, self.device])),
        )
        return Explanation(diagnosis, results.triggers, script.values if script else None)

    def _places(self, fork: Fork, fresh: Fresh, deadline: float) -> Iterator[Sandbox | None]:
        """Where the device's trials may run, the safest first. None is the program's own process."""
        if self.device == HOST or self.runner.subject.is_derivative:
            yield fork
            return
        child = fork if not holds_a_driver() else fresh if fresh.call(deadline, "is_ready") else None
        if child is not None:
            yield child
        if not self.runner.subject.is_random or _has_a_stream(self.device):  # or they would advance the program's
            fresh.close()
            yield None
        elif child is None:
            raise NoJudgement("they would advance the device's random stream")

    def _repro(self, script: Script, results: Results, imports: list[str]) -> Repro:
        digest = hashlib.sha256(script.values).hexdigest() if script.values else None
        inputs = [str(each) for each in results.smallest.operands]
        return Repro(script.text, inputs, digest, search_path(imports, self.root))
