"""How every command ends: the report's files, the summary and the exit code."""

from __future__ import annotations

from ulprit.report.folder import Folder
from ulprit.report.gate import ExitCode, Gate
from ulprit.report.model import Report
from ulprit.report.publish import publish_into
from ulprit.report.storage import PAGE_FILE, REPORT_FILE
from ulprit.report.summary import percent, summarize
from ulprit.report.text import printable, say


def conclude(
    report: Report, folder: Folder | None, gate: Gate, speaker: str | None = None, remark: str | None = None
) -> ExitCode:
    """A `speaker` is one of several, and gives only its first line."""
    code, lines, shown_as = gate.exit_code(report), [remark] if remark else [], None
    if report.coverage.checked and gate.lacks_coverage(report):
        lines.append(f"Coverage of {percent(report.coverage)} is below --min-coverage {gate.min_coverage:g}.")
    if folder is not None:
        try:
            publish_into(report, folder)
        except OSError as error:
            lines.append(f"Cannot write the report into {folder.shown_as}: {error.strerror}.")
            code = code or ExitCode.UNUSABLE
        else:
            shown_as, has_contents = folder.shown_as, bool(report.coverage.calls or report.sections)
            lines += [f"Report: {shown_as / PAGE_FILE} and {REPORT_FILE}"] * has_contents
    summary = summarize(report, shown_as)
    summary = summary if speaker is None else f"{speaker}: {summary.splitlines()[0]}"
    say("\n".join([summary, *map(printable, lines)]))
    return code
