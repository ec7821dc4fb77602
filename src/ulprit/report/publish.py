"""Writes a finished report's folder: report.json, the page, and each fault's repro and bug report."""

from __future__ import annotations

import itertools
import re
from dataclasses import replace
from pathlib import Path

from ulprit.report.bug_report import bug_report
from ulprit.report.findings import Finding
from ulprit.report.folder import Folder
from ulprit.report.model import Report
from ulprit.report.storage import PAGE_FILE
from ulprit.verdicts import Kind

ENDINGS = (".py", ".npz", ".md")


def publish(report: Report, path: Path) -> None:
    with Folder(path) as folder:
        publish_into(report, folder)


def publish_into(report: Report, folder: Folder) -> None:
    from ulprit.report.page import render  # Jinja would slow down every start

    files: dict[str, str | bytes] = {}
    stems: dict[object, str] = {}
    numbers = itertools.count(1)

    def linked(finding: Finding) -> Finding:
        stem = stems.get(_fault(finding))
        script = f"{stem}.py" if f"{stem}.py" in files else None
        return replace(finding, repro=script, bug_report=stem and f"{stem}.md")

    findings = report.findings
    for finding in findings:
        if (fault := _fault(finding)) is None or fault in stems or finding.diagnosis is None:
            continue
        parts = finding.op.split(".")  # the third of three is an overload
        name = re.sub(r"\W+", "_", parts[1 if len(parts) == 3 else -1], flags=re.ASCII).strip("_")[:60]
        candidates = (f"repro/{number}_{name or 'op'}" for number in numbers)
        stem = stems[fault] = next(each for each in candidates if all(folder.is_free(each + end) for end in ENDINGS))
        if (repro := finding.script) is not None:
            files[f"{stem}.py"] = repro.script
            if repro.values is not None and (values := report.attachment(repro.values)) is not None:
                files[f"{stem}.npz"] = values
        related = [linked(each) for each in findings if _fault(each) == fault]
        files[f"{stem}.md"] = bug_report(related, finding.diagnosis.environment or report.environment)
    report.amend(linked)
    for name, contents in files.items():
        folder.write(name, contents)
    folder.remove_leftovers(keep=report.answer.witness)
    folder.save(report)
    folder.write(PAGE_FILE, render(report))


def _fault(finding: Finding) -> object:
    """Equal for findings that share a repro, or that have none and are alike."""
    repro = finding.script
    if finding.diagnosis is None or (finding.kind is Kind.UNINITIALIZED_READ and repro is None):
        return None
    return (finding.op_and_inner_ops, finding.device, finding.kind) if repro is None else (repro.script, repro.values)
