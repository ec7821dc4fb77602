"""Faults that count only if the program goes on in a certain way."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.checker import Checker
from ulprit.frontends.torch.contracts.by_products import WrongByProduct
from ulprit.frontends.torch.experiments.case import fault_of
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.tensors import tensors_in
from ulprit.judging.derivative import Direction
from ulprit.report.findings import Finding
from ulprit.session.session import Session, Sessions
from ulprit.verdicts import Circumstance, Judgement, Kind, Problem, Verdict

ON_MARKERS = (
    "it reads memory that was never written, so the precision that it loses may be that of ulprit's tiny marker"
)
UNUSED = "its result is right, but its by-product {} is wrong. That counts as a bug only if a later op uses it"
OF_VALUES = (Kind.WRONG_RESULT, Kind.NON_FINITE)


def _sees_every_call(sessions: Sessions) -> bool:
    return sessions.budget is None and not sessions.heals and all(each.wants_everything for each in sessions)


class Faults:
    def __init__(self) -> None:
        # Results of ops whose derivative formula is wrong, and what to report if it is ever used.
        self.suspects: list[tuple[list[torch.Tensor], list[tuple[Session, Finding]]]] = []

    def follow_unwritten(
        self, checker: Checker, observation: Observation, event: OpEvent, result: Any, sessions: Sessions
    ) -> None:
        if event.judgement.verdict is Verdict.IMPRECISE and checker.unwritten.is_read_by(observation):
            doubt = Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, ON_MARKERS, circumstance=Circumstance.ON_MARKERS)
            event.judgement = Judgement.of(doubt)
        if (suspect := checker.unwritten.follow(observation, result)) is not None:
            suspect.findings = self._in_waiting(suspect.problem, observation, event, sessions)
            if suspect.is_confirmed:
                suspect.confirm()

    def follow_by_products(
        self, checker: Checker, observation: Observation, event: OpEvent, sessions: Sessions
    ) -> None:
        """A wrong one is a bug once a later op's result is right for it, and wrong for the true one."""
        is_about_values = all(each.kind in OF_VALUES for each in event.judgement.problems)
        if (reached := checker.by_products.reaching(observation)) is not None:
            taken, with_the_true_ones = reached
            if with_the_true_ones.verdict is not Verdict.BUG:
                event.judgement = with_the_true_ones if event.faults and is_about_values else event.judgement
                return
            for session, finding in taken[0].findings:
                session.record_finding(replace(finding, evidence=[*finding.evidence, f"{event.op} has then used it"]))
        elif event.judgement.verdict is Verdict.BUG and is_about_values and _sees_every_call(sessions):
            self._defer(checker.by_products.sole_faults(observation), observation, event, sessions)

    def _defer(self, wrong: list[WrongByProduct], observation: Observation, event: OpEvent, sessions: Sessions) -> None:
        if not wrong:
            return
        findings = self._in_waiting(event.faults[0], observation, event, sessions)
        names = " or ".join(each.name for each in wrong)
        event.judgement = Judgement.unchecked(Kind.INCONCLUSIVE, UNUSED.format(names))
        for each in wrong:
            each.findings = findings
        for session, finding in findings:
            note = replace(finding, verdict=Verdict.UNCHECKED, kind=Kind.INCONCLUSIVE, example=None, count=0)
            note = replace(note, summary=UNUSED.format(names), evidence=[finding.summary, *finding.evidence])
            session.ledger.count(event.key(event.judgement.problems[0], session.root), partial(replace, note), 0)

    def _in_waiting(
        self, problem: Problem, observation: Observation, event: OpEvent, sessions: Sessions
    ) -> list[tuple[Session, Finding]]:
        """Findings that count only if the program goes on in a certain way."""
        wanting = [each for each in sessions if each.wants(event.op)]
        fault = fault_of(observation, next(iter(event.faults), problem), event.device, event.seconds)
        return [(each, sessions.diagnosed(each, each.finding(event, problem), problem, fault)) for each in wanting]

    def test_derivatives(
        self,
        checker: Checker,
        observation: Observation,
        event: OpEvent,
        result: Any,
        records_graph: bool,
        sessions: Sessions,
    ) -> None:
        derivatives, transformed = checker.derivatives, event.site.in_gradient_transform
        asked = [Direction.FORWARD] * hooks.is_in_forward_mode() + [Direction.BACKWARD] * transformed
        for problem in filter(None, (derivatives.problem(observation, each, every_input=True) for each in asked)):
            event.judgement = Judgement.combine([event.judgement, Judgement.of(problem)])
        if records_graph and (wrong := derivatives.problem(observation, Direction.BACKWARD, every_input=False)):
            self.suspects.append((list(tensors_in(result)), self._in_waiting(wrong, observation, event, sessions)))

    def follow_suspects(self) -> None:
        """A wrong formula is reported when its node runs. The node is attached only after the op has returned."""
        suspects, self.suspects = self.suspects, []
        for outputs, findings in suspects:
            node = next((output.grad_fn for output in outputs if output.grad_fn is not None), None)
            if node is None:
                continue
            for session, finding in findings:
                named = replace(finding, backward_of=node.name())
                node.register_prehook(lambda _, to=session, found=named: to.record_finding(found))
