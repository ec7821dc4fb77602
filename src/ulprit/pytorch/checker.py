"""The check of one op: look before, let it run, look after, and ask the judge."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ulprit.core.comparison import same_bits
from ulprit.core.judge import NO_LIMITS, Judge
from ulprit.core.rule import NoJudgement, Reference
from ulprit.core.survey import Limits
from ulprit.pytorch import devices, hooks
from ulprit.pytorch.derivatives import Derivatives
from ulprit.pytorch.fallback import stand_in_rule
from ulprit.pytorch.hooks import Op
from ulprit.pytorch.host_state import HostState
from ulprit.pytorch.memory_budget import refuse, require_room
from ulprit.pytorch.metadata import ResultTypes
from ulprit.pytorch.observation import Observation
from ulprit.pytorch.other_writers import OtherWriters
from ulprit.pytorch.ownership import Owners
from ulprit.pytorch.recorder import Event
from ulprit.pytorch.schema import describe_op
from ulprit.pytorch.sites import Site
from ulprit.pytorch.tensors import is_dense, tensors_in
from ulprit.pytorch.transfers import unreliable_transfers
from ulprit.pytorch.unwritten.memory import UnwrittenMemory
from ulprit.verdicts import Cause, Judgement, Kind, Problem, Verdict

MOST_CORES = 8
OF_MEMORY = (Kind.MUTATED_INPUT, Kind.STRAY_WRITE, Kind.ALIASED_OUTPUT)
# For a fault to show again on private copies. One that strikes every fourth call fails to, once in a hundred times.
RETRIES, RETRY_SECONDS = 16, 1.0


def host_limits(work: int | None, seed: int, is_frugal: bool) -> Limits:
    return Limits(work, refuse if is_frugal else require_room, min(torch.get_num_threads(), MOST_CORES), seed)


class Checker:
    def __init__(self) -> None:
        self._judge, self._types, self.owners = Judge(), ResultTypes(), Owners()
        self.derivatives, self.unwritten = Derivatives(), UnwrittenMemory()
        self.other_writers, self._has_side_streams = OtherWriters(), False

    def forget_kernels(self) -> None:
        self._judge, self.derivatives, self.unwritten = Judge(), Derivatives(), UnwrittenMemory()

    def needs_the_host(self, arguments: dict[str, Any], device: torch.device, site: Site) -> bool:
        """Whether something is to be asked of this call that a screen cannot ask."""
        if site.in_gradient_transform or hooks.is_in_forward_mode() or devices.is_capturing(device):
            return True
        return self.unwritten.reaches(arguments) or self.other_writers.are_expected(arguments)

    def begin(
        self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device, host: HostState
    ) -> Observation:
        if describe_op(op).is_collective:
            self.other_writers.note_collective([args, kwargs])
            raise NoJudgement("collectives finish later, and depend on other processes' data", Kind.NOT_OBSERVABLE)
        if devices.is_capturing(device):
            raise NoJudgement(
                "captured into a device graph; neither capture nor replay can be read", Kind.NOT_OBSERVABLE
            )
        self._has_side_streams = self._has_side_streams or devices.is_on_side_stream(device)
        require_room(sum(each.numel() * each.element_size() for each in filter(is_dense, tensors_in([args, kwargs]))))
        return Observation(op, args, kwargs, host)

    def conclude(
        self, observation: Observation, result: Any, limits: Limits, event: Event
    ) -> tuple[Judgement, Reference | None]:
        """For an observation that is finished."""
        judgement, reference = self._judged(observation, limits)
        wrong_type = self._types.wrong_type(observation, result) if reference is Reference.RULE else None
        first, last = ([] if each is None else [Judgement.of(each)] for each in (wrong_type, event.memory_problem))
        judgement = Judgement.combine([*first, judgement, *last])
        if event.is_autocast and any(each.is_a_fault for each in judgement.problems):
            judgement = self._apart_from_autocast(observation, judgement, limits)
        if judgement.verdict is not Verdict.BUG:
            return judgement, reference
        if (doubt := unreliable_transfers(observation, result)) is not None:
            return doubt, None
        if observation.writes_over_itself:
            return Judgement.unchecked(
                Kind.INCONCLUSIVE, "writing to a tensor whose elements overlap is unspecified"
            ), None
        if self._others_may_write(event, judgement) and not self._recurs(observation, limits):
            reason = "its memory changed, but another thread, process or stream may have done that"
            return Judgement.unchecked(Kind.INCONCLUSIVE, reason), None
        sharing = observation.sharing()
        accusations = [each for each in judgement.problems if each.verdict is not Verdict.UNCHECKED]
        problems = tuple(replace(each, evidence=[*each.evidence, *sharing]) for each in accusations)
        return replace(judgement, problems=problems), reference

    def _judged(self, observation: Observation, limits: Limits) -> tuple[Judgement, Reference | None]:
        contracts = [Judgement.of(problem) for problem in observation.broken_contracts()]
        judgement, reference = judge_values(observation, self._judge, limits)
        return Judgement.combine([*contracts, judgement]), reference

    def _apart_from_autocast(self, observation: Observation, judgement: Judgement, limits: Limits) -> Judgement:
        """Autocast has no rule for this op, so it narrows the ops inside its kernel. Repeats run without it."""
        if any(each.kind in OF_MEMORY for each in judgement.problems):
            return judgement
        if not observation.is_repeatable:
            reason = "autocast may have narrowed the ops inside it, and it cannot be run again without"
            return Judgement.unchecked(Kind.INCONCLUSIVE, reason)
        if self._judged(observation.repeated({}), limits)[0].problems or not _is_changed_by_autocast(observation):
            return judgement
        summary = "autocast narrows the ops inside its kernel; with autocast off, the same call is right"
        problem = next((each for each in judgement.problems if each.example), judgement.problems[0])
        return Judgement.of(
            Problem(Verdict.IMPRECISE, Kind.REDUCED_PRECISION, summary, problem.example, cause=Cause.INTERMEDIATES)
        )

    def _others_may_write(self, event: Event, judgement: Judgement) -> bool:
        if self._has_side_streams and any(problem.kind is Kind.STRAY_WRITE for problem in judgement.problems):
            return True
        return self.other_writers.are_possible(event.arguments)

    def _recurs(self, observation: Observation, limits: Limits) -> bool:
        """Whether the op also goes wrong on private copies, which nobody else can touch."""
        if not observation.is_repeatable:
            return False
        deadline = time.monotonic() + RETRY_SECONDS
        for _ in range(RETRIES):
            if self._judged(observation.repeated({}), limits)[0].verdict is Verdict.BUG:
                return True
            if time.monotonic() > deadline:
                break
        return False


def _is_changed_by_autocast(observation: Observation) -> bool:
    """Whether it gives the program's result again under autocast, as a fault that comes and goes would not."""
    with hooks.autocasting_as_at_entry():
        again = observation.repeated({})
    pairs = zip(*(each.calls()[0].outputs for each in (observation, again)), strict=True)
    return all(a.value is None or b.value is None or same_bits(a.value, b.value) for a, b in pairs)


def judge_values(
    observation: Observation, judge: Judge, limits: Limits = NO_LIMITS
) -> tuple[Judgement, Reference | None]:
    try:
        rule = observation.schema.rule or stand_in_rule(observation)
    except NoJudgement as refusal:
        return Judgement.unchecked(refusal.kind, str(refusal)), None
    return Judgement.combine(judge(call, rule, limits) for call in observation.calls()), rule.reference
