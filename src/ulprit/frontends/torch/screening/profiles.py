"""What is known of one signature: how it is screened, and which readings the host has cleared."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.runtime.tensors import is_dense, tensors_in
from ulprit.frontends.torch.runtime.transparency.keys import LAZY_DEVICES
from ulprit.frontends.torch.screening.checksums import Checksum
from ulprit.frontends.torch.screening.copies import size_in_bytes
from ulprit.frontends.torch.screening.random_state import can_replay
from ulprit.frontends.torch.screening.readings import can_compare
from ulprit.judging.problems import UNSUSPICIOUS
from ulprit.report.ledger import Method
from ulprit.rules.rule import Reference
from ulprit.verdicts import Cause, Judgement, Kind, Verdict

CHECKSUM, INPUTS, RANGE, REPEAT = "checksum", "inputs", "range", "repeat"
HEADROOM = 4  # chosen: over the largest reading that the host has cleared
USELESS = 2.0**-3  # chosen: a screen that lets this much through is given up
LARGEST_REPEAT = 2**27  # chosen: bytes of a result that may exist twice


@dataclass
class Profile:
    is_readable: bool = True
    method: Method | None = None  # None sends every call to the host
    presumed: Judgement = UNSUSPICIOUS  # of the calls that raise no suspicion
    reference: Reference | None = None
    checksum: Checksum | None = None
    # By the kind of reading and its position. A repeat has none for as long as it gives the same bits.
    limits: dict[tuple[str, int], float] = field(default_factory=dict)
    result_bytes: int = 0
    is_faulty: bool = False
    checks: int = 0
    next_audit: float = 0.0

    def limit(self, name: tuple[str, int]) -> float:
        return self.limits.get(name, self.checksum.noise if self.checksum and name[0] == CHECKSUM else 0.0)

    @property
    def missable(self) -> float | None:
        """The largest error in one element that passes: over its neighbours' typical size, or a repeat's largest."""
        if self.method is Method.CHECKSUM and self.checksum is not None:
            return self.limit((CHECKSUM, 0)) * math.sqrt(self.checksum.width)
        return self.limit((REPEAT, 0)) if self.method is Method.REPEAT else None

    def adopt(self, observation: Observation, result: Any, judgement: Judgement, reference: Reference | None) -> None:
        """The host has judged a call, and the next ones are screened accordingly."""
        self.is_faulty = self.is_faulty or any(problem.is_a_fault for problem in judgement.problems)
        kinds, causes = ({getattr(each, name) for each in judgement.problems} for name in ("kind", "cause"))
        cuts_operands = causes == {Cause.OPERANDS}
        if self.is_faulty or not self.is_readable or not _is_plain(observation, result):
            self.method = None
        elif kinds in ({Kind.NO_REFERENCE}, {Kind.TOO_LARGE}):
            self.method, self.presumed = Method.CONTRACTS, judgement
        elif judgement.verdict is not Verdict.UNCHECKED:
            problems = tuple(replace(each, measure=None) for each in judgement.problems) if cuts_operands else ()
            self.presumed, self.reference = Judgement.of(*problems) if problems else UNSUSPICIOUS, reference
            self.result_bytes = size_in_bytes(tensors_in(result))
            self.checksum = Checksum.for_call(observation.schema, observation.arguments, result, cuts_operands)
            self.method = self._best_method(observation)

    def _best_method(self, observation: Observation) -> Method | None:
        if self.checksum is not None and self.limit((CHECKSUM, 0)) < max(USELESS, 2 * self.checksum.noise):
            return Method.CHECKSUM
        schema, variation = observation.schema, self.limits.get((REPEAT, 0))
        if schema.namespace != "aten" or (schema.is_random and not can_replay(observation.arguments)):
            return None
        is_too_varied = variation is not None and (variation > USELESS or self.result_bytes > LARGEST_REPEAT)
        return None if is_too_varied else Method.REPEAT

    def clear(self, readings: dict[tuple[str, int], float]) -> None:
        """The host has found no fault in a call with these readings."""
        for name, reading in readings.items():
            if name[0] == REPEAT and name not in self.limits:
                self.limits.update({name: 0.0} if reading else {})  # from now on its differences are measured
            elif name[0] != INPUTS and (name not in self.limits or reading > self.limits[name]):
                self.limits[name] = HEADROOM * reading


def _is_plain(observation: Observation, result: Any) -> bool:
    tensors: list[torch.Tensor] = list(tensors_in([observation.arguments, result]))
    if (
        not all(map(is_dense, tensors))
        or observation.arguments.get("non_blocking")
        or observation.has_resized_an_argument
    ):
        return False
    return all(each.type not in LAZY_DEVICES and can_compare(each) for each in {tensor.device for tensor in tensors})
