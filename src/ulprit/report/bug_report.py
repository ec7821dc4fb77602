"""One fault as Markdown for a vendor's tracker.

It is built from facts about the op and the machine alone. File names, source lines, module names and the host's
name never enter it, and the environment holds only a fixed list of variables.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ulprit.report import details
from ulprit.report.details import Rows, sentence
from ulprit.report.findings import Finding
from ulprit.report.text import printable

MOST_IN_A_TITLE = 3  # chosen: ops of a function
LABELS = {"no matter": "Makes no difference", "worst": "Worst element", "blas": "BLAS", "lapack": "LAPACK"}


def bug_report(findings: list[Finding], environment: dict[str, Any]) -> str:
    """The findings share one fault."""
    first = findings[0]
    kinds = {finding.kind: finding for finding in reversed(findings)}
    ops = dict.fromkeys(_code(each.op) for each in first.graph if first.script)  # only then are they the fewest
    subject = f"{', '.join(ops)} in " * (0 < len(ops) <= MOST_IN_A_TITLE) + _code(first.op)
    lines = [f"# {subject} on {_plain(first.device)}: {', '.join(reversed(kinds))}", "", "## Summary", ""]
    for finding in reversed(kinds.values()):
        rows = [row for row in details.of_the_call(finding) if row[0] != "healed"]
        lines += [_plain(sentence(finding.summary)), "", *_items(rows), ""]
    lines += ["## To reproduce", "", *_repro(first), ""]
    if experiments := [row for row in details.of_the_experiments(first) if "--diagnose" not in row[1]]:
        lines += ["## When it happens", "", *_items(experiments), ""]
    lines += ["## Environment", "", *_items(details.environment_rows(environment)), ""]
    lines.append("Found by ulprit, which checks each op against its definition within a derived rounding allowance.")
    return _without_home("\n".join(lines) + "\n")


def _repro(finding: Finding) -> list[str]:
    repro = finding.script
    if repro is None:
        return ["There is no script for it."]
    lines = []
    if repro.values is not None and finding.repro is not None:
        script = Path(finding.repro)
        lines += [
            f"Save this as {_code(script.name)} beside {_code(script.with_suffix('.npz').name)}, which holds real "
            "values from the program and has to be attached.",
            "",
        ]
    lines += [*_fenced(repro.script, "python"), ""]
    if repro.reproduces:
        return [*lines, "In a fresh process it prints this, and exits with 1:", "", *_fenced(repro.output, "text")]
    # Why it did not is left out, since an error message can name files.
    tried = "did not reproduce the fault alone" if repro.reproduces is False else "has not been tried"
    return [*lines, f"**In a fresh process this script {tried}.** The fault was seen inside a larger program."]


def _items(rows: Rows) -> list[str]:
    return [f"- **{_plain(LABELS.get(label, label[:1].upper() + label[1:]))}:** {_plain(text)}" for label, text in rows]


def _plain(text: str) -> str:
    """Escapes only what could become markup, so that the source stays readable too."""
    return re.sub(r"[\\`*<>&@~$]|(?<!\w)_|\](?=\()", lambda found: "\\" + found[0], printable(text))


def _code(text: str) -> str:
    return f"`{printable(text).replace('`', chr(39))}`"


def _fenced(text: str, language: str) -> list[str]:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return [fence + language, text.rstrip("\n"), fence]


def _without_home(text: str) -> str:
    """A library's description of itself may hold a path."""
    return re.sub(r"(/home/|/Users/)[^/\s]+|/root(?=/)", "~", text)
