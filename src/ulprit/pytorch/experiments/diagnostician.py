"""Diagnoses the first fault of each op, dtype and device, while the program waits."""

from __future__ import annotations

import hashlib
import time
import warnings
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from ulprit.core.rule import NoJudgement
from ulprit.diagnosis.investigation import Results, investigate
from ulprit.diagnosis.lab import Lab
from ulprit.diagnosis.location import describe_location
from ulprit.diagnosis.picture import draw
from ulprit.diagnosis.signature import describe_values
from ulprit.pytorch.environment import describe_environment
from ulprit.pytorch.experiments.bench import TorchBench
from ulprit.pytorch.experiments.capture import capture
from ulprit.pytorch.experiments.plugins import plugin_imports, search_path
from ulprit.pytorch.experiments.script import Author, Script
from ulprit.pytorch.guard import describe_failure
from ulprit.pytorch.observation import Observation
from ulprit.pytorch.tensors import LAZY_DEVICES, tensors_in
from ulprit.report.diagnosis import Diagnosis, Repro
from ulprit.settings import Response
from ulprit.verdicts import Kind, Problem

MOST_DIAGNOSES = 20  # in one process; a device that gets more ops wrong needs no more proof
EXPERIMENTS_SHARE = 0.8  # of the budget. The rest is for writing the repro and running it alone.


@dataclass(frozen=True)
class Explanation:
    diagnosis: Diagnosis
    triggers: list[str] = field(default_factory=list)
    values: bytes | None = None  # the repro's side file

    @staticmethod
    def none(reason: str) -> Explanation:
        return Explanation(Diagnosis(notes=[f"no experiments: {reason}"]))


def looked_at(problem: Problem) -> Diagnosis:
    """What the failing call's own result shows."""
    measure = problem.measure
    if measure is None or measure.is_property or not measure.wrong.any():
        return Diagnosis()
    is_value = problem.kind not in (Kind.MUTATED_INPUT, Kind.STRAY_WRITE)
    return Diagnosis(
        location=describe_location(measure.wrong) if measure.wrong.size > 1 else None,
        signature=describe_values(measure) if is_value and not problem.is_on_witness else None,
        picture=draw(measure),
    )


class Diagnostician:
    def __init__(self) -> None:
        self._known: dict[Hashable, Explanation] = {}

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
        dtypes = frozenset(tensor.dtype for tensor in tensors_in(observation.arguments))
        key = observation.op, device, dtypes, problem.kind
        if key not in self._known:
            if len(self._known) >= MOST_DIAGNOSES:
                return Explanation.none(f"only the first {MOST_DIAGNOSES} faults get them")
            self._known[key] = Explanation.none("they were interrupted")
            try:
                with _undisturbed(device):
                    self._known[key] = _experiment(observation, problem, device, seconds, response, root)
            except NoJudgement as refusal:
                self._known[key] = Explanation.none(str(refusal))
            except Exception as error:
                self._known[key] = Explanation.none(f"they failed: {describe_failure(error)}")
        return self._known[key]


@contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """Experiments leave no trace in the program's random streams or warnings."""
    has_stream = device.type != "cpu" and hasattr(getattr(torch, device.type, None), "get_rng_state")
    streams = torch.random.fork_rng([device], device_type=device.type) if has_stream else torch.random.fork_rng([])
    with streams, warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def _refusal(observation: Observation, problem: Problem, device: torch.device) -> str | None:
    if observation.schema.namespace != "aten":
        return "a custom op may have side effects, so it is not run again"
    if problem.culprit is not None:
        return "the device's copies are faulty, and every experiment needs them"
    if device.type in LAZY_DEVICES:
        return "each would be compiled anew on this device"
    can_restore = device.type == "cpu" or hasattr(getattr(torch, device.type, None), "get_rng_state")
    if not (observation.is_repeatable or can_restore):
        return "they would advance the device's random stream"
    return None


def _experiment(
    observation: Observation, problem: Problem, device: torch.device, seconds: float, response: Response, root: Path
) -> Explanation:
    if (refusal := _refusal(observation, problem, device)) is not None:
        return Explanation.none(refusal)
    subject = capture(observation, problem, device, seconds)
    if subject.is_random:  # their streams are not restored
        subject = replace(subject, other_devices=[])
    bench = TorchBench(observation.op, subject, problem)
    lab = Lab(bench, subject, EXPERIMENTS_SHARE * response.seconds)
    imports = plugin_imports(device, observation.schema.name, response.plugins)
    author = Author(bench, problem, imports, time.monotonic() + response.seconds)
    script: Script | None
    with closing(bench.sandbox):
        if problem.kind is Kind.UNINITIALIZED_READ:
            results, script = Results(subject.trial, None), author.write_for_checkpointing()
        else:
            results = investigate(lab)
            script = author.write(results)
    notes = list(results.notes)
    if lab.ran_out:
        notes.append(f"some experiments did not fit into {response.seconds:g} s; --diagnose SECONDS gives them more")
    if script is None and problem.kind is not Kind.UNINITIALIZED_READ:
        notes.append("no repro: no short script was found that shows it")
    inputs = [str(each) for each in results.smallest.operands]
    digest = hashlib.sha256(script.values).hexdigest() if script and script.values else None
    diagnosis = Diagnosis(
        rate=None if subject.is_derivative else results.rate,
        irrelevant=results.irrelevant,
        signature=results.signature,
        workarounds=results.workarounds,
        notes=notes,
        sizes=results.sizes,
        repro=Repro(script.text, inputs, digest, search_path(imports, root)) if script else None,
        seconds=round(lab.seconds, 2),
        environment=describe_environment(dict.fromkeys([torch.device("cpu"), device])),
    )
    return Explanation(diagnosis, results.triggers, script.values if script else None)
