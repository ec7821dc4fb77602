"""What the user asked to be checked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ulprit.errors import UsageError
from ulprit.verdicts import Word

RUN_VARIABLE = "ULPRIT_RUN"  # how `ulprit run` instructs the processes that it checks
DIAGNOSIS_SECONDS = 30.0  # chosen: what a user will wait for each fault
LONGEST_DIAGNOSIS = 86_400  # chosen: a day
LARGEST_BUDGET = 100_000  # chosen: percent; more is surely a typing error


class Depth(Word):
    """How thoroughly each call is checked."""

    AUTO = "auto"  # on the host at first, and then by screens on the device
    FULL = "full"  # every element on the host
    STEPS = "steps"  # like auto, but on a lazy device each compiled step as a whole


@dataclass(frozen=True)
class Effort:
    """`budget` is the percentage of the program's time that checking may add."""

    depth: Depth = Depth.AUTO
    budget: float | None = None

    def __post_init__(self) -> None:
        if self.budget is not None and not (isinstance(self.budget, int | float) and 0 < self.budget <= LARGEST_BUDGET):
            raise UsageError(f"budget takes a percentage above 0 and up to {LARGEST_BUDGET:,}, not {self.budget!r}.")
        if self.budget is not None and self.depth is Depth.STEPS:
            raise UsageError("the depth 'steps' judges every step on the host, so it cannot keep to a budget.")

    @staticmethod
    def named(depth: str, budget: float | None) -> Effort:
        if depth not in list(Depth):
            raise UsageError(f"depth must be 'auto', 'full' or 'steps', not {depth!r}")
        return Effort(Depth(depth), budget)


@dataclass(frozen=True)
class Selection:
    """The ops to check: those that match `only`, if it is given, and do not match `skip`."""

    only: list[str] = field(default_factory=list)
    skip: list[str] = field(default_factory=list)

    def includes(self, op: str) -> bool:
        return (not self.only or op_matches(op, self.only)) and not op_matches(op, self.skip)


@dataclass(frozen=True)
class Response:
    """What is done about a fault. `plugins` are the modules that a repro has to import."""

    seconds: float = DIAGNOSIS_SECONDS  # for the experiments on each finding; 0 for none
    heal: bool = False
    plugins: list[str] = field(default_factory=list)
    advice: str = ""  # on how to get more experiments, for a command that has no --diagnose

    def __post_init__(self) -> None:
        if not isinstance(self.seconds, int | float) or not 0 <= self.seconds <= LONGEST_DIAGNOSIS:
            raise UsageError(f"diagnose takes seconds from 0 to {LONGEST_DIAGNOSIS}, not {self.seconds!r}.")

    def lacking(self, what: str) -> str:
        """The note on experiments that were left out for lack of time."""
        return self.advice or f"{what}; --diagnose SECONDS gives them more"


def op_matches(op: str, patterns: Iterable[str]) -> bool:
    """Shell-style patterns, in which the namespace and overload are optional: mm, aten.mm and *mm* all fit."""
    parts = op.split(".")
    spellings = {op, ".".join(parts[:2]), ".".join(parts[1:]), *parts[1:2]}
    return any(fnmatchcase(spelling, pattern.replace("::", ".")) for pattern in patterns for spelling in spellings)
