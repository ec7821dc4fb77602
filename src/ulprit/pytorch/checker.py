"""The check of one op: look before, let it run, look after, and ask the judge."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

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
from ulprit.pytorch.ownership import Owners
from ulprit.pytorch.schema import describe_op
from ulprit.pytorch.sites import Site
from ulprit.pytorch.tensors import is_addressable, is_dense, tensors_in
from ulprit.pytorch.transfers import unreliable_transfers
from ulprit.pytorch.unwritten import UnwrittenMemory
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

MOST_CORES = 8


def host_limits(work: int | None, seed: int, is_frugal: bool) -> Limits:
    return Limits(work, refuse if is_frugal else require_room, min(torch.get_num_threads(), MOST_CORES), seed)


class Checker:
    def __init__(self) -> None:
        self._judge, self._types, self.owners = Judge(), ResultTypes(), Owners()
        self.derivatives, self.unwritten = Derivatives(), UnwrittenMemory()
        self._in_collectives: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._has_side_streams = False

    def forget_kernels(self) -> None:
        self._judge, self.derivatives, self.unwritten = Judge(), Derivatives(), UnwrittenMemory()

    def needs_the_host(self, arguments: dict[str, Any], device: torch.device, site: Site) -> bool:
        """Whether something is to be asked of this call that a screen cannot ask."""
        if site.in_gradient_transform or hooks.is_in_forward_mode() or devices.is_capturing(device):
            return True
        return self.unwritten.reaches(arguments) or self._is_exposed(arguments)

    def begin(
        self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device, host: HostState
    ) -> Observation:
        if describe_op(op).is_collective:
            plain = filter(is_dense, tensors_in([args, kwargs]))
            self._in_collectives.update(tensor.untyped_storage() for tensor in plain if is_addressable(tensor))
            raise NoJudgement("collectives finish later, and depend on other processes' data", Kind.NOT_OBSERVABLE)
        if devices.is_capturing(device):
            raise NoJudgement(
                "captured into a device graph; neither capture nor replay can be read", Kind.NOT_OBSERVABLE
            )
        self._has_side_streams = self._has_side_streams or devices.is_on_side_stream(device)
        require_room(sum(each.numel() * each.element_size() for each in filter(is_dense, tensors_in([args, kwargs]))))
        return Observation(op, args, kwargs, host)

    def conclude(
        self, observation: Observation, result: Any, limits: Limits, shared: Problem | None
    ) -> tuple[Judgement, Reference | None]:
        """For an observation that is finished. `shared` is what `owners` has said of its result."""
        judgement, reference = self._judged(observation, limits)
        wrong_type = self._types.wrong_type(observation, result) if reference is Reference.RULE else None
        further = filter(None, [wrong_type, self.unwritten.follow(observation, result)])
        last = [] if shared is None else [Judgement.of(shared)]
        judgement = Judgement.combine([*map(Judgement.of, further), judgement, *last])
        if judgement.verdict is not Verdict.BUG:
            return judgement, reference
        if (doubt := unreliable_transfers(observation, result)) is not None:
            return doubt, None
        if observation.writes_over_itself:
            return Judgement.unchecked(
                Kind.INCONCLUSIVE, "writing to a tensor whose elements overlap is unspecified"
            ), None
        if self._others_may_write(observation, judgement) and not self._recurs(observation, limits):
            reason = "its memory changed, but another process or stream may have done that"
            return Judgement.unchecked(Kind.INCONCLUSIVE, reason), None
        sharing = observation.sharing()
        accusations = [each for each in judgement.problems if each.verdict is not Verdict.UNCHECKED]
        problems = tuple(replace(each, evidence=[*each.evidence, *sharing]) for each in accusations)
        return replace(judgement, problems=problems), reference

    def _judged(self, observation: Observation, limits: Limits) -> tuple[Judgement, Reference | None]:
        contracts = [Judgement.of(problem) for problem in observation.broken_contracts()]
        judgement, reference = judge_values(observation, self._judge, limits)
        return Judgement.combine([*contracts, judgement]), reference

    def _others_may_write(self, observation: Observation, judgement: Judgement) -> bool:
        if self._has_side_streams and any(problem.kind is Kind.STRAY_WRITE for problem in judgement.problems):
            return True
        return self._is_exposed(observation.arguments)

    def _is_exposed(self, arguments: dict[str, Any]) -> bool:
        storages = [tensor.untyped_storage() for tensor in tensors_in(arguments) if is_addressable(tensor)]
        return any(each in self._in_collectives or hooks.is_in_shared_memory(each) for each in storages)

    def _recurs(self, observation: Observation, limits: Limits) -> bool:
        """Whether the op also goes wrong on private copies, which nobody else can touch."""
        return observation.is_repeatable and self._judged(observation.repeated({}), limits)[0].verdict is Verdict.BUG


def judge_values(
    observation: Observation, judge: Judge, limits: Limits = NO_LIMITS
) -> tuple[Judgement, Reference | None]:
    try:
        rule = observation.schema.rule or stand_in_rule(observation)
    except NoJudgement as refusal:
        return Judgement.unchecked(refusal.kind, str(refusal)), None
    return Judgement.combine(judge(call, rule, limits) for call in observation.calls()), rule.reference
