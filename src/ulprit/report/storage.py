"""report.json on disk."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ulprit.errors import UsageError
from ulprit.report.answer import Answer
from ulprit.report.findings import Finding
from ulprit.report.ignore import KnownFindings
from ulprit.report.ledger import NO_CHECK_NEEDED, Ledger, Method, Tally
from ulprit.report.model import FORMAT, Coverage, Ending, Report
from ulprit.report.records import from_json
from ulprit.report.sections import Section
from ulprit.verdicts import Verdict

REPORT_FILE = "report.json"
PAGE_FILE = "report.html"
REPRO_FILE = re.compile(r"repro/\d+_\w+\.(py|npz|md)", re.ASCII)
LARGEST_REPORT = 2**28  # chosen: bytes, far above a report of a thousand ranks
TRACE_FILES = ("trace.bin", "trace.jsonl")
SHADOW_FILES = ("shadow.bin", "shadow.jsonl")
CALLS_FILE = "calls.jsonl"
JUNIT_FILE = "junit.xml"


@dataclass(frozen=True)
class _Row:
    op: str
    device: str
    verdict: Verdict
    reference: str | None
    calls: int
    method: Method | None = None


@dataclass(frozen=True)
class _Saved:
    coverage: Coverage
    findings: list[Finding]
    verdict: Verdict
    environment: dict[str, Any]
    ops: list[_Row] | None = None
    program: Ending | None = None
    closeness: dict[str, dict[str, float]] = field(default_factory=dict)
    missable: dict[str, float] = field(default_factory=dict)
    merged_environments: list[dict[str, Any]] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    answer: Answer = field(default_factory=Answer)


def report_file(given: Path) -> Path:
    """Users name a report by its folder, its page or the file itself."""
    return given / REPORT_FILE if given.is_dir() else given.with_name(REPORT_FILE) if given.name == PAGE_FILE else given


def load(path: Path) -> Report:
    """Nothing in a saved report is ever run."""
    saved = _parsed(path)
    ledger = Ledger()
    counted: list[tuple[Tally | Finding, int]] = [
        (Tally(row.op, row.device, "", 0, row.verdict, row.reference, row.method), row.calls) for row in _rows(saved)
    ]
    counted.append((NO_CHECK_NEEDED, saved.coverage.calls - sum(count for _, count in counted)))
    counted += [(each, each.count) for each in saved.findings]
    for key, (entry, count) in enumerate(counted):
        ledger.entries[key], ledger.counts[key] = entry, count
    ledger.note_environment(saved.environment)
    ledger.closeness.update({table: saved.closeness.get(table, {}) for table in ledger.closeness})
    ledger.missable.update(saved.missable)
    ledger.sections, ledger.answer = saved.sections, saved.answer
    for finding in saved.findings:
        values = finding.script.values if finding.script else None
        if values and finding.repro and REPRO_FILE.fullmatch(finding.repro):
            file = (path.parent / finding.repro).with_suffix(".npz")
            ledger.attachments.update({values: file} if file.is_file() and not file.is_symlink() else {})
    report = Report([ledger], KnownFindings(), saved.program)
    report.merged_environments = saved.merged_environments
    is_explained = report.verdict not in (Verdict.BUG, Verdict.IMPRECISE) or any(
        each.verdict is report.verdict for each in saved.findings
    )
    # Some releases store a pass beside a doubt.
    is_withheld = report.verdict is Verdict.UNCHECKED and saved.verdict in (Verdict.EXACT, Verdict.ROUNDING)
    agrees = report.verdict is saved.verdict or (is_withheld and report.withholds_a_pass)
    if not (saved.program and saved.program.is_running) and not (agrees and is_explained):
        raise UsageError(f"{path} is not a whole report of ulprit: its findings do not bear out its verdict.")
    return report


def _rows(saved: _Saved) -> list[_Row]:
    """A report from another writer may have only the totals."""
    if saved.ops is not None:
        return saved.ops
    rows = [_Row(each.op, each.device, each.verdict, None, each.count) for each in saved.findings]
    rows = [row for row in rows if row.verdict is not Verdict.UNCHECKED]
    passed = saved.coverage.checked - sum(row.calls for row in rows)
    rows.append(_Row("", "", Verdict.EXACT if saved.verdict is Verdict.EXACT else Verdict.ROUNDING, None, passed))
    return [row for row in [*rows, _Row("", "", Verdict.UNCHECKED, None, saved.coverage.unchecked)] if row.calls > 0]


def _parsed(path: Path) -> _Saved:
    try:
        with path.open("rb") as file:
            contents = file.read(LARGEST_REPORT + 1)
        if len(contents) > LARGEST_REPORT:
            raise UsageError(f"{path} is larger than the limit of {LARGEST_REPORT // 2**20} MiB.")
        data = json.loads(contents)
        version = data.get("format") if isinstance(data, dict) else None
        if not isinstance(version, int):
            raise ValueError("it has no format number")
        if version > FORMAT:
            raise UsageError(f"{path} has format {version}, which needs a newer ulprit.")
        saved = replace(
            from_json(_Saved, {**data, "answer": {}}),
            answer=from_json(Answer, {**data, "headline": from_json(str, data.get("answer", ""), "answer") or None}),
        )
        from_json(dict[str, dict[str, Any]], saved.environment.get("devices", {}), "environment.devices")
        from_json(list[int], [saved.environment.get("rank") or 0], "environment.rank")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except UsageError:
        raise
    except RecursionError:
        raise UsageError(f"{path} is not a report of ulprit: it is nested too deeply.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not a whole report of ulprit: {error}.") from None
    return saved
