"""How every command ends: the report's files, the summary and the exit code."""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path

from ulprit.report.gate import ExitCode, Gate
from ulprit.report.model import Report
from ulprit.report.publish import publish
from ulprit.report.storage import PAGE_FILE, REPORT_FILE
from ulprit.report.summary import percent, summarize
from ulprit.report.text import printable


def conclude(
    report: Report, folder: Path, shown_as: Path, gate: Gate, speaker: str | None = None, remark: str | None = None
) -> ExitCode:
    """A `speaker` is one of several, and gives only its first line."""
    code, lines = gate.exit_code(report), [remark] if remark else []
    if report.coverage.checked and gate.lacks_coverage(report):
        lines.append(f"Coverage of {percent(report.coverage)} is below --min-coverage {gate.min_coverage:g}.")
    try:
        publish(report, folder)
    except OSError as error:
        lines.append(f"Cannot write the report into {shown_as}: {error.strerror}.")
        code, summary = code or ExitCode.UNUSABLE, summarize(report)
    else:
        lines += (
            [f"Report: {shown_as / PAGE_FILE} and {REPORT_FILE}"] if report.coverage.calls or report.sections else []
        )
        summary = summarize(report, shown_as)
    summary = summary if speaker is None else f"{speaker}: {summary.splitlines()[0]}"
    with suppress(OSError):  # the terminal may be gone, and the report is saved
        print("\n".join([summary, *map(printable, lines)]), file=sys.stderr)
    return code
