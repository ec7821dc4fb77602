"""report.html: one file with no script and no outside reference. Jinja escapes all text in it."""

from __future__ import annotations

from pathlib import Path

import jinja2

from ulprit.report import charts, details, summary
from ulprit.report.model import Report
from ulprit.report.text import printable
from ulprit.verdicts import Verdict

MOST_IN_FULL = 40  # chosen: findings, so that the page stays quick to open
MOST_BARS = 15  # chosen: the rest are folded away


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: round(value, 2) if isinstance(value, float) else value,
    )
    environment.filters["printable"] = printable
    findings = report.findings
    groups = summary.grouped([each for each in findings if each.verdict is not Verdict.UNCHECKED])
    return environment.get_template("report.html").render(
        report=report,
        headline=details.sentence(summary.headline(report)).removesuffix("."),
        coverage=summary.describe_coverage(report),
        groups=groups[:MOST_IN_FULL],
        further=[each for group in groups[MOST_IN_FULL:] for each in group],
        unchecked=[each for each in findings if each.verdict is Verdict.UNCHECKED],
        closeness={name: sorted(peaks.items(), key=lambda item: -item[1]) for name, peaks in report.closeness.items()},
        environments=report.merged_environments or [report.environment],
        most_bars=MOST_BARS,
        charts=charts,
        details=details,
        summary=summary,
    )
