"""An op has computed with unwritten memory. That is a bug only if the program keeps what came of it."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field, replace

import torch

from ulprit.frontends.torch.contracts.unwritten.shadows import Shadow
from ulprit.report.findings import Finding
from ulprit.session.session import Session
from ulprit.verdicts import Kind, Problem, Verdict


@dataclass(eq=False)
class Suspect:
    problem: Problem
    findings: list[tuple[Session, Finding]] = field(default_factory=list)
    is_confirmed: bool = False

    def confirm(self, only: Session | None = None) -> None:
        self.is_confirmed = only is None
        due = [each for each in self.findings if only in (None, each[0])]
        self.findings = [each for each in self.findings if only not in (None, each[0])]
        for session, finding in due:
            session.record_finding(finding)

    def leave_open(self, why: str, only: Session | None = None) -> None:
        summary = f"{self.problem.summary}. Whether that matters is not known: {why}"
        for session, finding in (each for each in self.findings if only in (None, each[0])):
            doubt = replace(finding, verdict=Verdict.UNCHECKED, kind=Kind.INCONCLUSIVE, summary=summary, diagnosis=None)
            session.record_finding(replace(doubt, evidence=[], triggers=[]))


@dataclass
class Dependent:
    """A storage with elements that depend on unwritten memory.

    It is one of the program's results until an op reads it, a collective takes it, or a view takes only the rest.
    """

    suspect: Suspect
    shadow: Shadow
    is_final: bool = True

    def conclude(self, only: Session | None = None) -> None:
        if self.is_final and self.shadow.flags.any():
            self.suspect.confirm(only)


class Dependents:
    def __init__(self) -> None:
        self._outcomes: dict[Shadow, Dependent] = {}

    def __getitem__(self, shadow: Shadow) -> Dependent:
        return self._outcomes[shadow]

    def add(self, tensor: torch.Tensor, shadow: Shadow, suspect: Suspect) -> None:
        if shadow not in self._outcomes:
            weakref.finalize(tensor.untyped_storage(), self._end, shadow).atexit = False
        self._outcomes[shadow] = Dependent(suspect, shadow)

    def _end(self, shadow: Shadow) -> None:
        self._outcomes.pop(shadow).conclude()

    def conclude(self, session: Session) -> None:
        """At the end of its check, for the storages that still live."""
        outcomes = [each for each in list(self._outcomes.values()) if each.shadow.flags.any()]
        for outcome in outcomes:
            outcome.conclude(session)
        for suspect in {each.suspect for each in outcomes}:
            suspect.leave_open("no later result depends on those elements, but the program still has them", session)
            suspect.findings = [each for each in suspect.findings if each[0] is not session]
