"""The report: what one or more ledgers add up to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ulprit.report.answer import Answer
from ulprit.report.findings import Finding
from ulprit.report.ignore import KnownFindings
from ulprit.report.ledger import Ledger, Method, Tally
from ulprit.report.sections import Section
from ulprit.verdicts import Cause, Verdict, worst

__all__ = ["FORMAT", "Coverage", "Ending", "Finding", "Report"]

FORMAT = 1  # of report.json; docs/report.md says when it changes
SCREENS = (Method.SAMPLE, Method.CHECKSUM, Method.REPEAT, Method.EAGER, Method.BETWEEN)
OPTIONAL = ("collective", "agreed", "counterpart")  # fields of a finding that are left out where they say nothing
SCREENED = "screened"  # in place of a verdict: no suspicion, which is less than `rounding`


@dataclass(frozen=True)
class Coverage:
    """`calls` includes views and allocations. `unchecked` counts calls that compute and got no judgement."""

    calls: int
    checked: int
    unchecked: int
    verdicts: dict[str, int] = field(default_factory=dict)
    references: dict[str, int] = field(default_factory=dict)  # of the checked calls
    full: int = 0  # checked calls of which the host has judged every element
    screened: int = 0  # the other checked calls
    skipped: int = 0  # unchecked calls that --budget, --only or --skip left out

    @property
    def percent(self) -> float:
        """The share of computing calls that got a judgement."""
        return 100 * self.checked / (self.checked + self.unchecked) if self.checked else 0.0


@dataclass(frozen=True)
class Screened:
    op: str
    method: Method
    calls: int
    missable: float | None


@dataclass(frozen=True)
class Ending:
    """How the checked program ended. Both `exit_code` and `signal` are None while it runs."""

    exit_code: int | None = None
    signal: str | None = None
    during: str | None = None  # the op that was executing when the signal came

    @property
    def is_running(self) -> bool:
        return self.exit_code is None and self.signal is None

    @property
    def failed(self) -> bool:
        return bool(self.exit_code or self.signal)


class Report:
    """The result of a check."""

    def __init__(self, ledgers: Sequence[Ledger], known: KnownFindings, program: Ending | None = None) -> None:
        self.ledgers, self._known = ledgers, known
        self.program = program
        self.folder: Path | None = None  # where it has been published, as the user wrote that
        self.merged_environments: list[dict[str, Any]] = []

    @staticmethod
    def merge(reports: Sequence[Report], known: KnownFindings) -> Report:
        endings = [report.program for report in reports if report.program is not None]
        # torchrun ends the other ranks with SIGTERM, so a different failure is the original one.
        ending = max(endings, key=lambda each: (each.failed, each.is_running, each.signal != "SIGTERM"), default=None)
        merged = Report([ledger for report in reports for ledger in report.ledgers], known, ending)
        for report in reports:
            for ledger in report.ledgers if len(reports) > 1 else ():
                ledger.answer = Answer()  # one report's answer does not speak for several
            own = report.merged_environments or [report.environment] * (len(reports) > 1)
            merged.merged_environments += [each for each in own if each not in merged.merged_environments]
        return merged

    @property
    def verdict(self) -> Verdict:
        """The worst verdict reached, ignored findings included.

        It is `unchecked` when nothing was checked, and in place of a pass when ulprit itself has failed, or a result
        is in doubt.
        """
        reached = [tally.verdict for tally in self._tallies() if tally.verdict is not None]
        verdict = worst(reached + [finding.verdict for finding in self.findings])
        return Verdict.UNCHECKED if verdict in (Verdict.EXACT, Verdict.ROUNDING) and self.withholds_a_pass else verdict

    @property
    def withholds_a_pass(self) -> bool:
        return bool(self.own_failures or self.doubts or self.answer.doubts)

    @property
    def doubts(self) -> list[Finding]:
        return [each for each in self.findings if each.is_a_doubt]

    @property
    def own_failures(self) -> list[Finding]:
        """Errors inside ulprit, behind which a bug may lie."""
        return [each for each in self.findings if each.cause is Cause.INTERNAL]

    @property
    def findings(self) -> list[Finding]:
        """One for each op, kind and call site, worst first and otherwise in order of appearance."""
        folded: dict[Hashable, Finding] = {}
        for ledger in self.ledgers:
            for entry, count in self._unsettled(ledger):
                key = entry.origin, entry.kind, entry.verdict, entry.rank, entry.run, entry.is_a_doubt
                fault = key, entry.fault_among_ranks, entry.difference
                folded[fault] = _folded(folded.get(fault), entry, count)
        calls = self._calls_by_origin()
        findings = [
            replace(
                each,
                calls=max(each.count, each.calls, calls[each.origin, each.rank] or calls[each.origin, None]),
                ignored=each.ignored or self._known.covers(each),
            )
            for each in folded.values()
        ]
        return sorted(findings, key=lambda finding: (finding.ignored, finding.verdict.rank))

    def _unsettled(self, ledger: Ledger) -> list[tuple[Finding, int]]:
        """Its findings, with their counts. A changed replay is settled once its op has shown a bug in that process."""
        found = [(entry, count) for entry, count in ledger.counted() if isinstance(entry, Finding)]
        bugs = (each for each, _ in found if each.verdict is Verdict.BUG)
        proven = {(each.op, each.device, each.rank) for each in bugs if not (each.ignored or self._known.covers(each))}
        return [
            (each, n) for each, n in found if not (each.is_of_a_replay and (each.op, each.device, each.rank) in proven)
        ]

    @property
    def coverage(self) -> Coverage:
        verdicts: Counter[str] = Counter()
        references: Counter[str] = Counter()
        methods: Counter[Method | None] = Counter()
        tallies = self._tallies()
        for tally, count in tallies.items():
            methods[tally.method] += count
            if tally.verdict is Verdict.ROUNDING and tally.method in SCREENS:
                verdicts[SCREENED] += count
            elif tally.verdict is not None:
                verdicts[str(tally.verdict)] += count
            if tally.reference and tally.verdict is not Verdict.UNCHECKED:
                references[str(tally.reference)] += count
        unchecked = verdicts[Verdict.UNCHECKED]
        checked, screened = verdicts.total() - unchecked, sum(methods[each] for each in SCREENS)
        depths = checked - screened, screened, methods[Method.SKIPPED]
        return Coverage(tallies.total(), checked, unchecked, dict(verdicts), dict(references), *depths)

    def ops_on(self, *device_types: str) -> dict[str, bool]:
        """Each with whether any call of it was checked."""
        own = [each for each in self._tallies() if each.device.partition(":")[0] in device_types]
        return {each.op: False for each in own} | {
            each.op: True for each in own if each.verdict is not Verdict.UNCHECKED
        }

    @property
    def screens(self) -> list[Screened]:
        calls: Counter[tuple[str, Method]] = Counter()
        for tally, count in self._tallies().items():
            if tally.method in SCREENS:
                calls[tally.op, tally.method] += count
        missable = self.missable
        return [Screened(op, method, calls[op, method], missable.get(op)) for op, method in sorted(calls)]

    @property
    def screened_reductions(self) -> int:
        """Calls of collectives that no depth judges in full."""
        return sum(n for each, n in self._tallies().items() if each.method in SCREENS and each.reference == "ranks")

    @property
    def checked_ops(self) -> set[str]:
        """Those of which at least one call was checked."""
        return {tally.op for tally in self._tallies() if tally.verdict not in (None, Verdict.UNCHECKED)}

    @property
    def skipped_ops(self) -> list[str]:
        """Those of which every call was skipped, the most frequent first."""
        tallies, calls = self._tallies(), Counter[str]()
        for tally, count in tallies.items():
            calls[tally.op] += count
        seen = {tally.op for tally in tallies if tally.method is not Method.SKIPPED}
        return [op for op, _ in calls.most_common() if op not in seen]

    @property
    def missable(self) -> dict[str, float]:
        """By op, the largest error in one element that its screen would have let through, relative to the values."""
        peaks = Ledger()
        for ledger in self.ledgers:
            for op, error in list(ledger.missable.items()):
                peaks.note_missable(op, float(f"{error:.2g}"))
        return peaks.missable

    @property
    def environment(self) -> dict[str, Any]:
        """The main process's environment, with the devices of all processes."""
        known = [ledger.environment for ledger in self.ledgers if ledger.environment]
        devices = {name: facts for each in known for name, facts in each.get("devices", {}).items()}
        return {**known[0], "devices": devices} if known else {}

    @property
    def closeness(self) -> dict[str, dict[str, float]]:
        """For "ops" and "modules": the largest error over allowance among the calls that passed."""
        peaks = Ledger()
        for ledger in self.ledgers:
            for table, ratios in ledger.closeness.items():
                for name, ratio in list(ratios.items()):
                    peaks.note_closeness(table, name, ratio)
        return peaks.closeness

    @property
    def sections(self) -> list[Section]:
        sections = [each for ledger in self.ledgers for each in ledger.sections]
        return list({repr(each): each for each in sections}.values())

    @property
    def answer(self) -> Answer:
        return self.ledgers[0].answer if self.ledgers else Answer()

    @property
    def facts(self) -> dict[str, Any]:
        """The fields of report.json that only some commands have."""
        return self.answer.to_json()

    @property
    def first_divergence(self) -> dict[str, Any] | None:
        """Of a diff, as in report.json. None if the runs agree in every bit."""
        return self.answer.first_divergence

    def amend(self, change: Callable[[Finding], Finding]) -> None:
        for ledger in self.ledgers:
            for key, entry in list(ledger.entries.items()):
                if isinstance(entry, Finding):
                    ledger.amend(key, change(entry))

    def attachment(self, name: str) -> bytes | None:
        found = next((ledger.attachments[name] for ledger in self.ledgers if name in ledger.attachments), None)
        return found.read_bytes() if isinstance(found, Path) else found

    def to_json(self) -> dict[str, Any]:
        """The contents of report.json."""
        ops: Counter[tuple[str, str, Verdict, str | None, Method | None]] = Counter()
        for tally, count in self._tallies().items():
            if tally.verdict is not None:
                ops[tally.op, tally.device, tally.verdict, tally.reference, tally.method] += count
        columns = ("op", "device", "verdict", "reference", "method", "calls")
        return {
            "format": FORMAT,
            "verdict": self.verdict,
            "coverage": asdict(self.coverage),
            "findings": [
                {name: value for name, value in asdict(each).items() if name not in OPTIONAL or value}
                for each in self.findings
            ],
            "ops": [dict(zip(columns, (*row, ops[row]), strict=True)) for row in sorted(ops, key=str)],
            "closeness": self.closeness,
            "missable": self.missable,
            "program": self.program and asdict(self.program),
            "environment": self.environment,
            "merged_environments": self.merged_environments,
            "sections": [asdict(each) for each in self.sections],
            **self.facts,
        }

    def _tallies(self) -> Counter[Tally]:
        tallies: Counter[Tally] = Counter()
        for ledger in self.ledgers:
            tallies.update({entry: count for entry, count in ledger.counted() if isinstance(entry, Tally)})
        return tallies

    def _calls_by_origin(self) -> Counter[Hashable]:
        calls: Counter[Hashable] = Counter()
        for ledger in self.ledgers:
            for entry, count in ledger.counted():
                if isinstance(entry, Tally):
                    calls[entry[:4], ledger.environment.get("rank")] += count
        return calls

    def __repr__(self) -> str:
        return f"<Report {self.verdict}, {len(self.findings)} findings, {self.coverage.checked} calls checked>"

    def __str__(self) -> str:
        from ulprit.report.summary import summarize

        return summarize(self, self.folder)


def _folded(first: Finding | None, entry: Finding, count: int) -> Finding:
    """A live entry describes one call and is counted many times. A loaded one has its totals already."""
    healed = None if entry.healed is None else entry.healed * count // max(entry.count, 1)
    if first is None:
        return replace(entry, count=count, healed=healed)
    healed = None if healed is first.healed is None else (first.healed or 0) + (healed or 0)
    details = entry if first.diagnosis is None and entry.diagnosis is not None else first
    return replace(details, count=first.count + count, calls=first.calls + entry.calls, healed=healed)
