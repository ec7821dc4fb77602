"""One thing to tell the user, and where in their program it happened."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ulprit.verdicts import Cause, Example, Kind, Verdict


@dataclass(frozen=True)
class Where:
    """A line of source. `file` is relative to the folder in which the check started, if it lies below it."""

    file: str
    line: int
    code: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Finding:
    """A `bug`, `imprecise` or `unchecked` result. The details are those of the first call that showed it."""

    verdict: Verdict
    kind: Kind
    op: str
    device: str
    where: Where
    summary: str
    count: int = 1  # calls that showed it
    calls: int = 1  # calls of this op from this line
    module: str | None = None
    backward_of: str | None = None  # the autograd node that ran it; `where` is then the forward line
    library: Where | None = None  # the library line between the user's line and PyTorch
    inputs: list[str] = field(default_factory=list)
    example: Example | None = None
    evidence: list[str] = field(default_factory=list)
    cause: Cause | None = None
    bits_lost: int | None = None
    switches: list[str] = field(default_factory=list)
    triggers: list[str] = field(default_factory=list)
    repro: str | None = None
    rank: int | None = None
    host: str | None = None
    ignored: bool = False

    @property
    def origin(self) -> tuple[str, str, str, int]:
        return self.op, self.device, self.where.file, self.where.line

    @staticmethod
    def from_json(data: dict[str, Any]) -> Finding:
        parts = {"verdict": Verdict, "kind": Kind, "cause": Cause}
        records = {"where": Where, "library": Where, "example": Example}
        values = {name: data[name] for name in Finding.__dataclass_fields__ if data.get(name) is not None}
        values.update({name: build(values[name]) for name, build in parts.items() if name in values})
        values.update({name: build(**values[name]) for name, build in records.items() if name in values})
        return Finding(**values)
