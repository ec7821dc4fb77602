"""A finding's facts as labelled lines, shared by the summary, the page and the bug report."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from ulprit.report.diagnosis import Repro
from ulprit.report.findings import MOST_LISTED, Counterpart, Finding
from ulprit.verdicts import Example

Rows: TypeAlias = list[tuple[str, str]]
MOST_OPS = 8  # chosen: of a graph that a finding lists


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def _filled(rows: Iterable[tuple[str, object]]) -> Rows:
    return [(label, str(text)) for label, text in rows if text]


def in_the_program(finding: Finding) -> Rows:
    """These name the user's files and modules, so they stay out of a bug report."""
    if finding.counterpart is not None:
        return _on_both_sides(finding, finding.counterpart)
    where, ops = finding.where, finding.graph[:MOST_OPS]
    more = f"{'at least ' * (len(finding.graph) == MOST_LISTED)}{len(finding.graph) - len(ops)}"
    return _filled(
        [
            ("at", not finding.subject and (f"{where}: {where.code}" if where.code else str(where))),
            ("backward", finding.backward_of and f"{finding.backward_of}, from the forward line above"),
            ("module", finding.module),
            ("through", finding.library),
            *(("op", f"{each.op}{f' at {each.where}: {each.where.code}' if each.where else ''}") for each in ops),
            ("op", len(finding.graph) > len(ops) and f"and {more} more"),
        ]
    )


def _on_both_sides(finding: Finding, other: Counterpart) -> Rows:
    rows: list[tuple[str, object]] = []
    for label, side in (("here", finding), ("there", other)) if other.op else [("here", finding)]:
        names = [each.op.removeprefix("aten.").partition(".")[0] for each in side.graph]
        more = f" and {len(names) - MOST_OPS} more" * (len(names) > MOST_OPS)
        rows += [
            (label, f"{side.where}: {side.where.code}" if side.where.code else side.where),
            ("  module", side.module),
            ("  backward", side is finding and finding.backward_of),
            ("  agreed", side.agreed and f"last after {side.agreed}"),
            ("  then", ", ".join(names[:MOST_OPS]) + more),
        ]
    return _filled(rows)


def of_the_call(finding: Finding) -> Rows:
    rows: list[tuple[str, object]] = [("inputs", ", ".join(finding.inputs))]
    rows += _example(finding.example) if finding.example else []
    if finding.diagnosis is not None:
        rows += [("where", finding.diagnosis.location), ("looks like", finding.diagnosis.signature)]
    rows += [("evidence", evidence) for evidence in finding.evidence if evidence not in finding.triggers]
    rows += [("switch", switch) for switch in finding.switches]
    of_the_line = " from this line" * bool(finding.where.line)
    if finding.counterpart is None:
        rows.append(("calls", not finding.subject and f"{finding.count:,} of {finding.calls:,}{of_the_line}"))
    elif finding.count > 1:
        rows.append(("places", f"{finding.count:,}"))
    if finding.healed is not None:
        rows.append(
            ("healed", f"{finding.healed:,} of those {finding.count:,}{_UNHEALED * (finding.healed < finding.count)}")
        )
    return _filled(rows)


_UNHEALED = "; the others have no one right result to put in place, or were ulprit's own runs"
LARGEST_RATIO = 2.0**53  # beyond float64's digits, a ratio says nothing


def _example(example: Example) -> Rows:
    element = f"{example.array}{example.index or ''}"
    rows = [("worst", f"{element}: got {example.got}, expected {example.expected}")]
    if example.error is None or example.allowance is None:
        return rows
    if (example.error_over_allowance or 0) > LARGEST_RATIO:
        rows.append(("error", f"{example.error:.3g}, where the allowance is {example.allowance:.3g}"))
    elif example.error_over_allowance is not None and example.error_over_allowance > 1:
        times = f"{example.error_over_allowance:.3g}"
        rows.append(("error", f"{example.error:.3g}, which is {times} times the allowance of {example.allowance:.3g}"))
    elif example.error and example.allowance == 0:
        rows.append(("error", f"{example.error:.3g}, where none is allowed"))
    return rows


def of_the_experiments(finding: Finding) -> Rows:
    diagnosis = finding.diagnosis
    if diagnosis is None:
        return []
    rows: list[tuple[str, object]] = [("stage", finding.stage), ("how often", diagnosis.rate)]
    rows += [("needs", trigger) for trigger in finding.triggers]
    rows.append(("no matter", "; ".join(diagnosis.irrelevant)))
    rows += [("workaround", workaround) for workaround in diagnosis.workarounds]
    rows += [("note", note) for note in diagnosis.notes]
    return _filled(rows)


def to_send(finding: Finding, folder: Path | None) -> Rows:
    """`folder` is the report's, as the user wrote it."""
    repro = finding.script
    rows: list[tuple[str, object]] = []
    if repro is not None:
        command = "in diagnosis.repro.script; out=DIR saves it"
        if finding.repro is not None and folder is not None:
            plugins = f"PYTHONPATH={shlex.quote(os.pathsep.join(repro.search_path))} " * bool(repro.search_path)
            command = f"{plugins}python {shlex.quote(str(folder / finding.repro))}"
        rows.append(("repro", f"{command} ({repro_status(repro)})"))
        if repro.values is not None and finding.where.line:  # a search makes its values up
            file = "a side file" if finding.repro is None else Path(finding.repro).with_suffix(".npz").name
            rows.append(("privacy", f"the repro needs your program's REAL VALUES, in {file}: look before you send it"))
    rows.append(("to send", finding.bug_report and folder and str(folder / finding.bug_report)))
    return _filled(rows)


def repro_status(repro: Repro) -> str:
    if repro.reproduces is None:
        return "not tried in a fresh process"
    return "fails in a fresh process too" if repro.reproduces else f"does NOT reproduce alone: {repro.output}"


def environment_rows(environment: dict[str, object]) -> Rows:
    def text(value: object) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{name}={text(item)}" for name, item in value.items())
        return "; ".join(map(text, value)) if isinstance(value, list) else "" if value is None else str(value)

    rows = dict(environment)
    devices = rows.pop("devices", {})
    named = (
        {f"device {name}": facts or "its plug-in does not describe it" for name, facts in devices.items()}
        if isinstance(devices, dict)
        else {}
    )
    return _filled([(name.replace("_", " "), text(value)) for name, value in {**named, **rows}.items()])
