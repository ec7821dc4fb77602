"""One piece of work on its way into the ledgers, and where in the program it comes from."""

from __future__ import annotations

import platform
import traceback
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from ulprit.report.environment import describe_host, rank
from ulprit.report.findings import Finding
from ulprit.report.ledger import Method
from ulprit.report.source_lines import Owner, owner_of, shown_path, where
from ulprit.rules.rule import Reference
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

MOST_INPUTS_SHOWN = 8  # chosen: what fits into two lines
SKIPPED = Judgement.unchecked(Kind.SKIPPED, "left out by --only or --skip")


@dataclass(frozen=True)
class Site:
    """The innermost line of the user's own code, or of a library when the program is an installed one."""

    line: tuple[str, int] = ("<unknown>", 0)
    library_line: tuple[str, int] | None = None  # between the user's line and the framework
    backward_of: str | None = None

    @staticmethod
    def here() -> Site:
        library = None
        for frame, number in traceback.walk_stack(None):
            line = frame.f_code.co_filename, number or 0
            if (owner := owner_of(line[0])) is Owner.USER:
                return Site(line, library)
            library = library or (line if owner is Owner.LIBRARY else None)
        return Site(library or Site.line)

    def module_path(self) -> str | None:
        return None


@dataclass
class Event:
    op: str
    device: Any  # which prints as its name
    site: Site
    _: KW_ONLY
    judgement: Judgement = field(default=Judgement(Verdict.UNCHECKED))
    reference: Reference | None = None
    seconds: float = 0.0  # that the op and its check took
    healed: set[Kind] = field(default_factory=set)
    method: Method | None = None
    missable: float | None = None
    is_recorded: bool = False

    def inputs(self) -> list[str]:
        """In words, as are the next."""
        return []

    def switches(self, problem: Problem) -> list[str]:
        return []

    def environment(self) -> dict[str, Any]:
        return describe_host()

    def fail(self, failure: Judgement) -> None:
        """A failure of the check takes away a pass, and never a finding."""
        self.judgement = Judgement.combine([self.judgement, failure])

    @property
    def faults(self) -> list[Problem]:
        return [problem for problem in self.judgement.problems if problem.is_a_fault]

    def key(self, problem: Problem, root: Path) -> Hashable:
        """Equal for the problems that are folded into one entry of a ledger."""
        file, line = self.site.line
        origin = problem.culprit or self.op, str(self.device), shown_path(file, root), line
        return origin, problem.verdict, problem.kind, problem.kind in self.healed, problem.is_a_doubt

    def finding(self, problem: Problem, root: Path, heals: bool) -> Finding:
        site, own_rank = self.site, rank()
        return Finding.of(
            problem,
            (problem.culprit or self.op, str(self.device), where(site.line, root)),
            module=site.module_path(),
            backward_of=site.backward_of,
            library=site.library_line and where(site.library_line, root),
            inputs=self.inputs(),
            switches=self.switches(problem),
            healed=int(problem.kind in self.healed) if heals and problem.is_a_fault else None,
            rank=own_rank,
            host=None if own_rank is None else platform.node(),
        )


def first_few(inputs: list[str]) -> list[str]:
    more = len(inputs) - MOST_INPUTS_SHOWN
    return inputs[:MOST_INPUTS_SHOWN] + [f"and {more} more"] * (more > 0)
