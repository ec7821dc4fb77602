"""What happens once a call has been found at fault: it is healed if that was asked for, and it is diagnosed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ulprit.diagnosis.first_look import looked_at
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.calls.recorder import Event, Recorder
from ulprit.frontends.torch.checker import Checker
from ulprit.frontends.torch.contracts.derivatives import Direction
from ulprit.frontends.torch.experiments.diagnostician import Diagnostician, Explanation
from ulprit.frontends.torch.healing import heal
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.tensors import tensors_in
from ulprit.report.diagnosis import Diagnosis
from ulprit.report.findings import Finding
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

ON_MARKERS = (
    "it reads memory that was never written, so the precision that it loses may be that of ulprit's tiny marker"
)


class Faults:
    def __init__(self) -> None:
        self._diagnostician = Diagnostician()
        # Results of ops whose derivative formula is wrong, and what to report if it is ever used.
        self.suspects: list[tuple[list[torch.Tensor], list[tuple[Recorder, Finding]]]] = []

    def healed(self, observation: Observation, result: Any, event: Event) -> Any:
        with guarded(event.host):
            event.judgement = replace(event.judgement, problems=tuple(map(_detached, event.judgement.problems)))
            result, event.healed = heal(observation, result, event.judgement.problems)
        return result

    def diagnose(self, observation: Observation, event: Event, recorders: list[Recorder]) -> None:
        pairs = [(each, problem) for each in recorders for problem in event.judgement.problems if problem.is_a_fault]
        with guarded(event.host):
            for recorder, problem in pairs:
                key = event.key(problem, recorder.root)
                finding = recorder.ledger.entries.get(key)
                if isinstance(finding, Finding) and finding.diagnosis is None:
                    recorder.ledger.note_running(f"experiments on {event.op}")
                    try:
                        found = self._diagnosed(finding, problem, observation, event, recorder)
                    finally:
                        recorder.ledger.note_running("")
                    recorder.ledger.amend(key, found)

    def _diagnosed(
        self, finding: Finding, problem: Problem, observation: Observation, event: Event, recorder: Recorder
    ) -> Finding:
        """The problems of one call share the experiments on the first, which is the likely cause of the others."""
        first = next((each for each in event.judgement.problems if each.is_a_fault), problem)
        explanation = Explanation.none("--diagnose is 0")
        if recorder.response.seconds > 0:
            explanation = self._diagnostician.explain(
                observation, first, event.device, event.seconds, recorder.response, recorder.root
            )
        return _explained(finding, looked_at(problem), explanation, recorder)

    def finish_postponed(self, recorder: Recorder) -> None:
        recorder.ledger.note_running("experiments after the program's end")
        for earlier, fuller in self._diagnostician.postponed():
            for key, entry in list(recorder.ledger.entries.items()):
                if isinstance(entry, Finding) and entry.diagnosis is not None and entry.triggers is earlier.triggers:
                    recorder.ledger.amend(key, _explained(entry, entry.diagnosis, fuller, recorder))
        recorder.ledger.note_running("")

    def follow_unwritten(
        self, checker: Checker, observation: Observation, event: Event, result: Any, recorders: list[Recorder]
    ) -> None:
        if event.judgement.verdict is Verdict.IMPRECISE and checker.unwritten.is_read_by(observation):
            event.judgement = Judgement.unchecked(Kind.INCONCLUSIVE, ON_MARKERS)
        if (suspect := checker.unwritten.follow(observation, result)) is not None:
            suspect.findings = self._in_waiting(suspect.problem, observation, event, recorders)
            if suspect.is_confirmed:
                suspect.confirm()

    def _in_waiting(
        self, problem: Problem, observation: Observation, event: Event, recorders: list[Recorder]
    ) -> list[tuple[Recorder, Finding]]:
        """Findings that count only if the program goes on in a certain way."""
        wanting = [each for each in recorders if each.wants(event.op)]
        return [
            (each, self._diagnosed(each.finding(event, problem), problem, observation, event, each)) for each in wanting
        ]

    def test_derivatives(
        self,
        checker: Checker,
        observation: Observation,
        event: Event,
        result: Any,
        records_graph: bool,
        recorders: list[Recorder],
    ) -> None:
        derivatives, transformed = checker.derivatives, event.site.in_gradient_transform
        asked = [Direction.FORWARD] * hooks.is_in_forward_mode() + [Direction.BACKWARD] * transformed
        for problem in filter(None, (derivatives.problem(observation, each, every_input=True) for each in asked)):
            event.judgement = Judgement.combine([event.judgement, Judgement.of(problem)])
        if records_graph and (wrong := derivatives.problem(observation, Direction.BACKWARD, every_input=False)):
            self.suspects.append((list(tensors_in(result)), self._in_waiting(wrong, observation, event, recorders)))

    def follow_suspects(self) -> None:
        """A wrong formula is reported when its node runs. The node is attached only after the op has returned."""
        suspects, self.suspects = self.suspects, []
        for outputs, findings in suspects:
            node = next((output.grad_fn for output in outputs if output.grad_fn is not None), None)
            if node is None:
                continue
            for recorder, finding in findings:
                named = replace(finding, backward_of=node.name())
                node.register_prehook(lambda _, to=recorder, found=named: to.record_finding(found))


def _detached(problem: Problem) -> Problem:
    """With a copy of the wrong values, which healing is about to overwrite."""
    measure = problem.measure
    return problem if measure is None else replace(problem, measure=replace(measure, got=measure.got.copy()))


def _explained(finding: Finding, own: Diagnosis, explanation: Explanation, recorder: Recorder) -> Finding:
    found = explanation.diagnosis
    if found.repro is not None and found.repro.values is not None and explanation.values is not None:
        recorder.ledger.attach(found.repro.values, explanation.values)
    diagnosis = replace(found, location=own.location, picture=own.picture, signature=found.signature or own.signature)
    return replace(finding, diagnosis=diagnosis, triggers=explanation.triggers)
