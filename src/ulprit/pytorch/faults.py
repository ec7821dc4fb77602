"""What happens once a call has been found at fault: it is healed if that was asked for, and it is diagnosed."""

from __future__ import annotations

from dataclasses import replace

from ulprit.pytorch.experiments.diagnostician import Diagnostician, Explanation, looked_at
from ulprit.pytorch.observation import Observation
from ulprit.pytorch.recorder import Event, Recorder
from ulprit.report.diagnosis import Diagnosis
from ulprit.report.findings import Finding
from ulprit.verdicts import Problem


def detached(problem: Problem) -> Problem:
    """With a copy of the wrong values, which healing is about to overwrite."""
    measure = problem.measure
    return problem if measure is None else replace(problem, measure=replace(measure, got=measure.got.copy()))


def diagnosed(
    finding: Finding, problem: Problem, observation: Observation, event: Event, recorder: Recorder, by: Diagnostician
) -> Finding:
    """The problems of one call share the experiments on the first, which is the likely cause of the others."""
    first = next((each for each in event.judgement.problems if each.is_a_fault), problem)
    explanation = Explanation.none("--diagnose is 0")
    if recorder.response.seconds > 0:
        explanation = by.explain(observation, first, event.device, event.seconds, recorder.response, recorder.root)
    return _explained(finding, looked_at(problem), explanation, recorder)


def finish_postponed(recorder: Recorder, by: Diagnostician) -> None:
    recorder.ledger.note_running("experiments after the program's end")
    for earlier, fuller in by.postponed():
        for key, entry in list(recorder.ledger.entries.items()):
            if isinstance(entry, Finding) and entry.diagnosis is not None and entry.triggers is earlier.triggers:
                recorder.ledger.amend(key, _explained(entry, entry.diagnosis, fuller, recorder))
    recorder.ledger.note_running("")


def _explained(finding: Finding, own: Diagnosis, explanation: Explanation, recorder: Recorder) -> Finding:
    found = explanation.diagnosis
    if found.repro is not None and found.repro.values is not None and explanation.values is not None:
        recorder.ledger.attach(found.repro.values, explanation.values)
    diagnosis = replace(found, location=own.location, picture=own.picture, signature=found.signature or own.signature)
    return replace(finding, diagnosis=diagnosis, triggers=explanation.triggers)
