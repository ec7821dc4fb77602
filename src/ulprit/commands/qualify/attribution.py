"""Whether a fault follows one unit, which points at its hardware, or all of a kind, which points at the software."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ulprit.commands.qualify.cases import PLACE, SeededCase, Task
from ulprit.commands.qualify.units import Unit
from ulprit.judging.votes import dissenters
from ulprit.report.findings import Finding, Where
from ulprit.verdicts import Kind, Verdict

MOST_NAMES = 4  # chosen: units named in one sentence


def named(units: Sequence[Unit]) -> str:
    more = f" and {len(units) - MOST_NAMES:,} more" * (len(units) > MOST_NAMES)
    return ", ".join(map(str, units[:MOST_NAMES])) + more


@dataclass(frozen=True)
class Spread:
    """Among the units of one kind. `clean` ones ran a case in which another failed, and never failed in this op."""

    op: str
    kind: str
    failing: list[Unit]
    clean: list[Unit]
    peers: int

    @property
    def follows_units(self) -> bool:
        return len(self.clean) >= len(self.failing)

    def __str__(self) -> str:
        if self.follows_units:
            passing = f"{len(self.clean):,} of the same kind pass{'es' * (len(self.clean) == 1)} the same cases"
            return f"only on {named(self.failing)}, while {passing}: suspect the hardware"
        if len(self.failing) > 1:
            share = f"{len(self.failing):,} of the {len(self.failing) + len(self.clean):,}"
            return f"on {share} units of this kind that got so far: suspect the software"
        alone = "no other unit is of its kind" if self.peers == 1 else "no other unit of its kind got so far"
        return f"on {named(self.failing)}, and {alone}: hardware and software cannot be told apart"


def _grouped(units: Sequence[Unit], key: Callable[[Unit], str]) -> list[list[Unit]]:
    groups = defaultdict(list)
    for unit in (each for each in units if each.task is Task.DEVICE):
        groups[key(unit)].append(unit)
    return list(groups.values())


def spreads(units: Sequence[Unit]) -> Iterator[Spread]:
    for peers in _grouped(units, lambda each: each.kind):
        for op in dict.fromkeys(op for each in peers for op in each.faults):
            failing = [each for each in peers if op in each.faults]
            cases = {case for each in failing for case in each.faults[op]}
            clean = [each for each in peers if op not in each.faults and any(map(each.has_run, cases))]
            yield Spread(op, peers[0].kind, failing, clean, len(peers))


def outvoted(units: Sequence[Unit]) -> tuple[list[Finding], list[str]]:
    """Units whose bits differ from those of most like ones. Also returns the cases that have no majority."""
    findings, undecided = [], []
    for alike in _grouped(units, lambda each: each.likeness):
        for case in dict.fromkeys(case for each in alike for case in each.digests) if len(alike) > 1 else ():
            voters = [each for each in alike if case in each.digests]
            if (problems := dissenters([each.digests[case] for each in voters])) is None:
                undecided.append(case)
                continue
            for at, problem in problems.items():
                unit, op = voters[at], f"{PLACE}.{SeededCase.parse(case).recipe}"
                unit.faults.setdefault(op, []).append(case)
                origin = op, unit.device, Where(PLACE, 0, f"case {case}")
                findings.append(Finding.of(problem, origin, rank=unit.rank, host=unit.host))
    return findings, undecided


def attributed(finding: Finding, by_unit: dict[tuple[str, str, int | None], Spread]) -> Finding:
    """What all units share names none of them, and so folds into one finding."""
    if finding.verdict is Verdict.UNCHECKED and finding.kind is not Kind.CHECK_FAILED:
        return replace(finding, rank=None, host=None)
    if (spread := by_unit.get((finding.op, finding.device, finding.rank))) is None:
        return finding
    finding = replace(finding, evidence=[*finding.evidence, str(spread)])
    if spread.follows_units or spread.peers == 1:
        return finding
    is_one_name = len({each.device for each in spread.failing}) == 1
    return replace(
        finding, device=finding.device if is_one_name else finding.device.partition(":")[0], rank=None, host=None
    )
