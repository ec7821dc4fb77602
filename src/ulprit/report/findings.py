"""One thing to tell the user, and where in their program it happened."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ulprit.report.diagnosis import Diagnosis, Repro
from ulprit.verdicts import Cause, Example, Kind, Problem, Verdict

MOST_LISTED = 50  # chosen: ops of a graph: what a reader can use


@dataclass(frozen=True)
class Where:
    """A line of source. `file` is relative to the folder in which the check started, if it lies below it."""

    file: str
    line: int
    code: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@dataclass(frozen=True)
class GraphOp:
    op: str
    where: Where | None


@dataclass(frozen=True)
class Landmark:
    op: str
    where: Where
    module: str | None = None

    def __str__(self) -> str:
        return f"{self.op}{f' in {self.module}' * bool(self.module)} at {self.where}"


@dataclass(frozen=True)
class Counterpart(Landmark):
    """The reference's side of a difference, as a finding has the candidate's."""

    agreed: Landmark | None = None
    graph: list[GraphOp] = field(default_factory=list)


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
    repro: str | None = None  # relative to the report's folder, as is the next
    bug_report: str | None = None
    diagnosis: Diagnosis | None = None
    healed: int | None = None  # calls whose result was put right, if that was asked for
    rank: int | None = None
    host: str | None = None
    ignored: bool = False
    stage: str | None = None  # of a compiler, that is at fault
    graph: list[GraphOp] = field(default_factory=list)  # the fewest ops of compiled code that still show it
    subject: str | None = None  # a saved array, as the command line spells it
    run: str | None = None  # "A" or "B", in a diff
    collective: bool = False  # its rank and summary say whose data is wrong, and how
    agreed: Landmark | None = None  # the last place where two functions agree, before this difference
    counterpart: Counterpart | None = None

    @staticmethod
    def of(problem: Problem, origin: tuple[str, str, Where], **details: Any) -> Finding:
        """`origin` is the op, its device and its line."""
        shown = {
            "example": problem.example,
            "evidence": problem.evidence,
            "cause": problem.cause,
            "bits_lost": problem.bits_lost,
        }
        return Finding(problem.verdict, problem.kind, *origin, problem.summary, **{**shown, **details})

    @property
    def is_a_doubt(self) -> bool:
        """As for a `Problem`."""
        return self.verdict is Verdict.UNCHECKED and self.example is not None

    @property
    def is_of_a_replay(self) -> bool:
        return self.cause is Cause.REPLAY

    @property
    def fault_among_ranks(self) -> tuple[int | None, str] | None:
        """A collective's faults are told apart even on one line, from which all of DDP's come."""
        return (self.rank, self.summary) if self.collective and self.verdict is Verdict.BUG else None

    @property
    def difference(self) -> str | None:
        """Two functions may differ in several ways on one line, from which all layers come."""
        return None if self.counterpart is None else f"{self.where} {self.summary}"

    @property
    def script(self) -> Repro | None:
        return None if self.diagnosis is None else self.diagnosis.repro

    @property
    def op_and_inner_ops(self) -> tuple[str, ...]:
        """Its op, and those inside it: functions may share a name."""
        return self.op, *(each.op for each in self.graph)

    @property
    def origin(self) -> tuple[str, str, str, int]:
        return self.op, self.device, self.where.file, self.where.line
