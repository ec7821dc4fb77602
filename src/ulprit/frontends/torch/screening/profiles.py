"""What is known of the calls of one op at one class of sizes: how they are screened, and within which limits."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeAlias

import torch

from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.runtime.random_state import can_replay
from ulprit.frontends.torch.runtime.tensors import is_dense, tensors_in
from ulprit.frontends.torch.runtime.transparency.keys import LAZY_DEVICES
from ulprit.frontends.torch.screening.checksums import Checksum
from ulprit.frontends.torch.screening.copies import size_in_bytes
from ulprit.frontends.torch.screening.known_answers import KnownAnswer
from ulprit.frontends.torch.screening.readings import can_compare
from ulprit.judging.problems import UNSUSPICIOUS, presumed_after
from ulprit.report.ledger import Method, Tally
from ulprit.rules.rule import Reference
from ulprit.session.limits import HEADROOM, ORDINARY, USELESS, Limit
from ulprit.verdicts import Cause, Judgement, Kind, Verdict

LARGEST_REPEAT = 2**27  # chosen: bytes of a result that may exist twice


class Gauge(Enum):
    """What a reading measures. Flags are 0 or 1, and never become a limit."""

    CHECKSUM = auto()
    COPY_DIFFERS = auto()  # a flag
    INPUT_CHANGED = auto()  # a flag
    RANGE = auto()
    REPEAT_DIFFERS = auto()  # a flag
    REPEAT_GAP = auto()
    ANSWER_DIFFERS = auto()  # a flag
    ANSWER_GAP = auto()

    __hash__ = object.__hash__  # Enum's own is written in Python


FLAGS = (Gauge.COPY_DIFFERS, Gauge.INPUT_CHANGED, Gauge.REPEAT_DIFFERS, Gauge.ANSWER_DIFFERS)
Name: TypeAlias = tuple[Gauge, int]  # with the position of the tensor
Readings: TypeAlias = dict[Name, float]


@dataclass(eq=False)
class Profile:
    can_be_screened: bool = True
    method: Method | None = None  # None sends every call to the host
    presumed: Judgement = UNSUSPICIOUS  # of the calls that raise no suspicion
    reference: Reference | None = None
    checksum: Checksum | None = None
    answer: KnownAnswer | None = None
    limits: dict[Name, Limit] = field(default_factory=dict)
    varies: bool = False  # lawfully, so repeats are measured and not only compared
    result_bytes: int = 0
    is_faulty: bool = False  # a bug, or a fault that is to be healed
    between: Tally | None = None  # counts the calls between two screens
    accelerator: torch.device | None = None
    checks: int = 0
    has_a_new_size: bool = False
    passes: int = 0  # calls that may go by before the next screen
    unanswered: int = 0  # calls since the known answer was replayed
    replays: int = 0  # or checks on the host in their place
    doubts: int = 0  # calls that go to the host, since a screen has raised suspicion that could not be settled
    false_alarms: int = 0  # in a row
    next_audit: float = 0.0

    def beyond_their_limits(self, readings: Readings) -> set[Name]:
        return {name for name, reading in readings.items() if not self._admits(name, reading)}

    def _admits(self, name: Name, reading: float) -> bool:
        if name[0] in FLAGS:
            return reading == 0
        return self.limit(name).admits(reading) or (name[0] is Gauge.RANGE and reading <= ORDINARY)

    def limit(self, name: Name, usual: float = math.inf) -> Limit:
        """`usual` is a first reading that the host has cleared."""
        if (limit := self.limits.get(name)) is None:
            noise = self.checksum.noise if self.checksum and name[0] is Gauge.CHECKSUM else 0.0
            most = math.inf if name[0] is Gauge.RANGE else max(USELESS, 2 * noise)
            first = min(HEADROOM * usual, most) if usual <= most and math.isfinite(usual) else noise
            limit = self.limits[name] = Limit(first, most)
        return limit

    @property
    def lacks_an_answer(self) -> bool:
        """A better one than a dull one is looked for ever less often."""
        if self.answer is None:
            return self.method is not Method.CONTRACTS
        return self.answer.dullness > 0 and self.replays.bit_count() <= 1

    @property
    def missable(self) -> float | None:
        """The largest error in one element that passes: over its neighbours' typical size, or a repeat's largest."""
        if self.method is Method.CHECKSUM and self.checksum is not None:
            return self.limit((Gauge.CHECKSUM, 0)).value * math.sqrt(self.checksum.width)
        return self.limit((Gauge.REPEAT_GAP, 0)).value if self.method is Method.REPEAT else None

    def adopt(
        self, observation: Observation, result: Any, judgement: Judgement, reference: Reference | None, heals: bool
    ) -> None:
        """The host has judged a call, and the next ones are screened accordingly."""
        self.note_faults(judgement, heals)
        if observation.has_resized_an_argument:
            self.stop_screening()
        kinds, causes = ({getattr(each, name) for each in judgement.problems} for name in ("kind", "cause"))
        if self.is_faulty or not self.can_be_screened or not _is_plain(observation, result):
            self.method = None
        elif kinds in ({Kind.NO_REFERENCE}, {Kind.TOO_LARGE}):
            self.method, self.presumed = Method.CONTRACTS, judgement
        elif judgement.verdict is not Verdict.UNCHECKED:
            self.presumed, self.reference = presumed_after(judgement), reference
            self.result_bytes = size_in_bytes(tensors_in(result))
            self.checksum = Checksum.for_call(
                observation.schema, observation.arguments, result, Cause.OPERANDS in causes
            )
            self.method = self._best_method(observation)
        self.passes = 0

    def stop_screening(self) -> None:
        """For good, since a screen's copies cannot stand for some of its calls."""
        self.can_be_screened, self.method, self.passes = False, None, 0

    def suspend_screening(self) -> None:
        """Until the host has judged another call."""
        self.method, self.passes = None, 0

    def send_to_the_host(self, calls: int) -> None:
        self.doubts, self.passes = max(self.doubts, calls), 0

    def note_faults(self, judgement: Judgement, heals: bool) -> None:
        if any(each.is_a_fault and (heals or each.verdict is Verdict.BUG) for each in judgement.problems):
            self.is_faulty, self.method, self.passes = True, None, 0

    def _best_method(self, observation: Observation) -> Method | None:
        if self.checksum is not None:
            return Method.CHECKSUM
        schema = observation.schema
        if schema.namespace != "aten" or (schema.is_random and not can_replay(observation.arguments)):
            return None
        return None if self.varies and self.result_bytes > LARGEST_REPEAT else Method.REPEAT

    def clear(self, readings: Readings) -> None:
        """The host has found no fault in a call with these readings."""
        for name, reading in readings.items():
            if name[0] not in FLAGS:
                limit = self.limit(name, reading if name[0] in (Gauge.CHECKSUM, Gauge.RANGE) else math.inf)
                limit.clear(reading, at_once=name[0] is Gauge.RANGE and reading < math.inf)
            self.varies |= name[0] is Gauge.REPEAT_DIFFERS and reading > 0


def _is_plain(observation: Observation, result: Any) -> bool:
    tensors: list[torch.Tensor] = list(tensors_in([observation.arguments, result]))
    if not all(map(is_dense, tensors)):
        return False
    return all(each.type not in LAZY_DEVICES and can_compare(each) for each in {tensor.device for tensor in tensors})
