"""The check of one op: look before, let it run, look after, and ask the judge."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ulprit.containment import clock
from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.calls.overlaps import unjudged_overlap
from ulprit.frontends.torch.contracts.by_products import ByProducts
from ulprit.frontends.torch.contracts.derivatives import DerivativeTests
from ulprit.frontends.torch.contracts.metadata import ResultTypes
from ulprit.frontends.torch.contracts.other_writers import OtherWriters
from ulprit.frontends.torch.contracts.ownership import Owners
from ulprit.frontends.torch.contracts.transfers import has_short_doubles, unreliable_transfers
from ulprit.frontends.torch.contracts.unwritten.memory import UnwrittenMemory
from ulprit.frontends.torch.graphs.fallback import stand_in_rule
from ulprit.frontends.torch.runtime import devices, hooks
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.host_state import HostState
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.sites import OpSite
from ulprit.frontends.torch.runtime.tensors import is_dense, tensors_in
from ulprit.judging.autocast import under_autocast
from ulprit.judging.bounds.blockwise import Limits
from ulprit.judging.bounds.workers import MOST_CORES
from ulprit.judging.judge import NO_LIMITS, Judge
from ulprit.judging.short_doubles import in_float32, with_short_doubles
from ulprit.numerics.bits import same_bits
from ulprit.numerics.formats import Array
from ulprit.rules.rule import Reference
from ulprit.session.memory import refuse, require_room
from ulprit.verdicts import Judgement, Kind, Verdict

OF_MEMORY = {Kind.MUTATED_INPUT, Kind.STRAY_WRITE, Kind.ALIASED_OUTPUT}
# For a fault to show again on private copies. One that strikes every fourth call fails to, once in a hundred times.
RETRIES, RETRY_SECONDS = 16, 1.0


def host_limits(work: int | None, seed: int, is_frugal: bool) -> Limits:
    return Limits(work, refuse if is_frugal else require_room, min(torch.get_num_threads(), MOST_CORES), seed)


class Checker:
    def __init__(self) -> None:
        self._judge, self._types, self.owners = Judge(), ResultTypes(), Owners()
        self.derivatives, self.unwritten, self.by_products = DerivativeTests(), UnwrittenMemory(), ByProducts()
        self.other_writers, self._has_side_streams = OtherWriters(), False

    def forget_kernels(self) -> None:
        self._judge, self.derivatives, self.unwritten = Judge(), DerivativeTests(), UnwrittenMemory()
        self.by_products = ByProducts()

    def forget_witnesses(self) -> None:
        """The device may have changed since they were asked."""
        self._judge = Judge()

    def needs_the_host(self, arguments: dict[str, Any], device: torch.device, site: OpSite) -> bool:
        """Whether something is to be asked of this call that a screen cannot ask."""
        if site.in_gradient_transform or hooks.is_in_forward_mode() or devices.is_capturing(device):
            return True
        return self.unwritten.reaches(arguments) or self.by_products.may_reach(arguments)

    def begin(
        self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device, host: HostState
    ) -> Observation:
        if describe_op(op).is_collective:
            self.other_writers.note_collective([args, kwargs])
            raise NoJudgement("collectives finish later, and depend on other processes' data", Kind.NOT_OBSERVABLE)
        devices.refuse_a_capture(device)
        self._has_side_streams = self._has_side_streams or devices.is_on_side_stream(device)
        require_room(sum(each.numel() * each.element_size() for each in filter(is_dense, tensors_in([args, kwargs]))))
        return Observation(op, args, kwargs, host)

    def conclude(
        self, observation: Observation, result: Any, limits: Limits, event: OpEvent
    ) -> tuple[Judgement, Reference | None]:
        """For an observation that is finished."""
        untyped, reference = self._judged(observation, limits)
        wrong_type = self._types.wrong_type(observation, result) if reference is Reference.RULE else None
        first, last = ([] if each is None else [Judgement.of(each)] for each in (wrong_type, event.memory_problem))
        judgement = Judgement.combine([*first, untyped, *last])
        if event.is_autocast and any(each.is_a_fault for each in judgement.problems):
            judgement = self._apart_from_autocast(observation, judgement, untyped, limits)
        is_explicable = wrong_type is None and any(each.is_a_fault for each in judgement.problems)
        if is_explicable and (reason := unjudged_overlap(observation)) is not None:
            return Judgement.unchecked(Kind.INCONCLUSIVE, reason), None
        if judgement.verdict is not Verdict.BUG:
            return judgement, reference
        if (doubt := unreliable_transfers(observation, result)) is not None:
            return doubt, None
        if self._others_may_write(event, judgement) and not self._recurs(observation, limits):
            reason = "it looks wrong, but another thread, process or stream may have written its memory meanwhile"
            return Judgement.unchecked(Kind.INCONCLUSIVE, reason), None
        sharing = observation.sharing()
        accusations = [each for each in judgement.problems if each.verdict is not Verdict.UNCHECKED]
        problems = tuple(replace(each, evidence=[*each.evidence, *sharing]) for each in accusations)
        return replace(judgement, problems=problems), reference

    def _judged(self, observation: Observation, limits: Limits) -> tuple[Judgement, Reference | None]:
        contracts = [Judgement.of(problem) for problem in observation.broken_contracts()]
        judgement, reference = judge_values(observation, self._judge, limits)
        return Judgement.combine([*contracts, judgement]), reference

    def _apart_from_autocast(
        self, observation: Observation, judgement: Judgement, untyped: Judgement, limits: Limits
    ) -> Judgement:
        """Repeats run without it. `untyped` is the judgement without a look at the result's dtype."""
        kinds = {each.kind for each in judgement.problems}
        if kinds & OF_MEMORY:
            return judgement
        if not observation.may_rerun:
            return under_autocast(judgement, None)
        plain = observation.repeated({})
        keeps_its_dtype = Kind.WRONG_METADATA in kinds and _dtypes(plain) == _dtypes(observation)
        if keeps_its_dtype or self._judged(plain, limits)[0].problems or not _recurs_under_autocast(observation):
            return judgement
        pairs = list(zip(_results(observation), _results(plain), strict=True))
        if kinds == {Kind.WRONG_METADATA} and all(own.itemsize >= other.itemsize for own, other in pairs):
            return untyped  # autocast has widened it, as it does a softmax
        return under_autocast(judgement, pairs)

    def _others_may_write(self, event: OpEvent, judgement: Judgement) -> bool:
        kinds = {each.kind for each in judgement.problems}
        if kinds & {Kind.WRONG_METADATA, Kind.ALIASED_OUTPUT}:  # which no write can bring about
            return False
        return (self._has_side_streams and Kind.STRAY_WRITE in kinds) or self.other_writers.are_possible(
            event.arguments
        )

    def _recurs(self, observation: Observation, limits: Limits) -> bool:
        """Whether the op also goes wrong on private copies, which nobody else can touch."""
        if not observation.may_rerun:
            return False
        deadline = clock.monotonic() + RETRY_SECONDS
        for _ in range(RETRIES):
            if self._judged(observation.repeated({}), limits)[0].verdict is Verdict.BUG:
                return True
            if clock.monotonic() > deadline:
                break
        return False


def _results(observation: Observation) -> list[Array]:
    return [np.asarray(each.value) for call in observation.calls() for each in call.outputs if each.value is not None]


def _dtypes(observation: Observation) -> list[object]:
    return [each.dtype for each in _results(observation)]


def _recurs_under_autocast(observation: Observation) -> bool:
    """Whether it gives the program's result again, as a fault that comes and goes would not."""
    with hooks.autocasting_as_at_entry():
        again = observation.repeated({})
    return all(map(same_bits, _results(observation), _results(again)))


def judge_values(
    observation: Observation, judge: Judge, limits: Limits = NO_LIMITS
) -> tuple[Judgement, Reference | None]:
    try:
        rule = observation.schema.rule or stand_in_rule(observation)
    except NoJudgement as refusal:
        return Judgement.unchecked(refusal.kind, str(refusal)), None
    judgement = Judgement.combine(judge.of_call(call, rule, limits) for call in observation.calls())
    if judgement.verdict in (Verdict.BUG, Verdict.IMPRECISE) and has_short_doubles(observation):
        short = Judgement.combine(judge.of_call(in_float32(call), rule, limits) for call in observation.calls())
        judgement = with_short_doubles(judgement, short)
    return judgement, rule.reference
