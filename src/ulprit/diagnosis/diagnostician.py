"""Diagnoses the first fault of each kind, while the program waits."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ulprit.containment import signals
from ulprit.containment.failures import describe_failure
from ulprit.diagnosis.case import Case, Explanation
from ulprit.errors import NoJudgement
from ulprit.report.diagnosis import Diagnosis
from ulprit.settings import Response

MOST_DIAGNOSES = 20  # chosen: in one check: a device that gets more ops wrong needs no more proof


@dataclass(frozen=True)
class Fault:
    """Faults with one key share their experiments, whatever lines they come from."""

    key: Hashable
    case: Callable[[], Case]


class Diagnostician:
    def __init__(self) -> None:
        self._known: dict[Hashable, Explanation] = {}
        self._postponed: dict[Hashable, Callable[[], Explanation]] = {}

    def explain(self, fault: Fault, response: Response, root: Path) -> Explanation:
        key = fault.key
        if not response.seconds:
            return Explanation(Diagnosis(notes=[response.advice or "no experiments: --diagnose is 0"]))
        if key in self._known:
            return self._known[key]
        if len(self._known) >= MOST_DIAGNOSES:
            return Explanation.none(f"only the first {MOST_DIAGNOSES} faults get them")
        self._known[key] = Explanation.none("they were interrupted")
        try:
            case = fault.case()
            with signals.interruptible():
                self._known[key] = case.explained(response, root, may_crash=False)
            if case.left_sizes_out:
                self._postponed[key] = partial(case.explained, response, root, may_crash=True)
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
            key, explained = self._postponed.popitem()
            fuller = explained()
            if fuller.diagnosis.rate is not None and fuller.diagnosis.rate.failures:
                yield self._known[key], fuller
