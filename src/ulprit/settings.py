"""What the user asked to be checked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ulprit.errors import UsageError
from ulprit.verdicts import Word

RUN_VARIABLE = "ULPRIT_RUN"  # how `ulprit run` instructs the processes that it checks
DIAGNOSIS_SECONDS = 30.0
LONGEST_DIAGNOSIS = 86_400


class Depth(Word):
    """How thoroughly each call is checked. Both depths compare every element with the reference."""

    AUTO = "auto"
    FULL = "full"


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

    def __post_init__(self) -> None:
        if not isinstance(self.seconds, int | float) or not 0 <= self.seconds <= LONGEST_DIAGNOSIS:
            raise UsageError(f"diagnose takes seconds from 0 to {LONGEST_DIAGNOSIS}, not {self.seconds!r}.")


def op_matches(op: str, patterns: Iterable[str]) -> bool:
    """Shell-style patterns, in which the namespace and overload are optional: mm, aten.mm and *mm* all fit."""
    parts = op.split(".")
    spellings = {op, ".".join(parts[:2]), ".".join(parts[1:]), *parts[1:2]}
    return any(fnmatchcase(spelling, pattern.replace("::", ".")) for pattern in patterns for spelling in spellings)
