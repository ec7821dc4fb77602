"""The report as text for a person. Its first line is the answer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

from ulprit.report.findings import Finding
from ulprit.report.model import Coverage, Ending, Report
from ulprit.report.text import plural, printable
from ulprit.verdicts import Example, Verdict

LOW_COVERAGE = 95  # percent; below it, the first line says so
MOST_IN_FULL = 10
MOST_IN_A_LIST = 8

REFERENCES = {
    "registered": "against a registered reference",
    "decomposition": "against PyTorch's decomposition",
    "replay": "only against the same op in float64 on the CPU",
}


def summarize(report: Report) -> str:
    findings = report.findings
    accusing = [finding for finding in findings if finding.verdict is not Verdict.UNCHECKED]
    new = _grouped([each for each in accusing if not each.ignored], lambda each: (each.verdict, each.op, each.kind))
    lines = [f"ulprit: {_headline(report, new, known=len(accusing) > sum(map(len, new)))}"]
    for number, group in enumerate(new[:MOST_IN_FULL], 1):
        lines += ["", *_in_full(number, group)]
    lines += _listed("More findings:", new[MOST_IN_FULL:])
    known = [each for each in accusing if each.ignored]
    lines += _listed("Known and ignored:", _grouped(known, lambda each: (each.op, each.kind)))
    unchecked = [each for each in findings if each.verdict is Verdict.UNCHECKED]
    lines += _listed("Not checked:", _grouped(unchecked, lambda each: each.summary))
    if report.coverage.calls:
        lines += ["", _coverage(report.coverage)]
    return "\n".join(map(printable, lines))


def _grouped(findings: list[Finding], key: Callable[[Finding], Hashable]) -> list[list[Finding]]:
    groups = defaultdict(list)
    for finding in findings:
        groups[key(finding)].append(finding)
    return list(groups.values())


def _headline(report: Report, groups: list[list[Finding]], known: bool) -> str:
    coverage = report.coverage
    if groups:
        first = groups[0][0]
        others = len({group[0].op for group in groups if group[0].verdict is first.verdict}) - 1
        culprit = f"{first.op} on {first.device} at {first.where}"
        culprit += f", and {plural(others, 'other op')}" if others else ""
        answer = (
            f"BUG in {culprit}." if first.verdict is Verdict.BUG else f"no bug, but precision is lost in {culprit}."
        )
    elif known:
        answer = "no new finding."
    elif coverage.checked:
        state = "exact" if report.verdict is Verdict.EXACT else "exact or within rounding"
        answer = f"no bug. {plural(coverage.checked, 'call')} checked, all {state}."
    elif coverage.unchecked:
        answer = f"nothing was checked: none of {plural(coverage.unchecked, 'computing call')} could be judged."
    else:
        answer = "nothing was checked: no PyTorch op that computes anything ran."
    if coverage.checked and coverage.percent < LOW_COVERAGE:
        answer += f" Low coverage: only {percent(coverage)} of the computing calls could be checked."
    if report.program is not None and report.program.failed:
        answer += f" {_failure(report.program)}"
    return answer


def _failure(ending: Ending) -> str:
    if ending.signal is None:
        return f"The program failed with exit code {ending.exit_code}."
    return f"The program was ended by {ending.signal}{f' during {ending.during}' if ending.during else ''}."


def _in_full(number: int, group: list[Finding]) -> Iterator[str]:
    first = group[0]
    rank = "" if first.rank is None else f" (rank {first.rank} on {first.host})"
    yield f"{number}. {first.verdict} ({first.kind}): {first.op} on {first.device}{rank}"
    yield f"   {first.summary[0].upper()}{first.summary[1:]}."
    rows = [("at", f"{first.where}: {first.where.code}" if first.where.code else str(first.where))]
    rows.append(("backward", f"{first.backward_of}, from the forward line above" if first.backward_of else ""))
    rows += [
        ("module", first.module or ""),
        ("through", str(first.library or "")),
        ("inputs", ", ".join(first.inputs)),
    ]
    rows += _example(first.example) if first.example else []
    rows += [("evidence", evidence) for evidence in first.evidence]
    rows += [("switch", switch) for switch in first.switches]
    rows.append(("calls", f"{first.count:,} of {first.calls:,} from this line"))
    rows.append(("also at", _some([_place(other) for other in group[1:]], 4)))
    yield from (f"   {label:<9} {text}" for label, text in rows if text)


def _place(finding: Finding) -> str:
    rank = "" if finding.rank is None else f", rank {finding.rank}"
    return f"{finding.where} ({finding.count:,} of {finding.calls:,}{rank})"


def _example(example: Example) -> list[tuple[str, str]]:
    element = f"{example.array}{example.index or ''}"
    rows = [("worst", f"{element}: got {example.got}, expected {example.expected}")]
    if example.error_over_allowance is not None and example.error_over_allowance > 1:
        times = f"{example.error_over_allowance:.3g}"
        rows.append(("error", f"{example.error:.3g}, which is {times} times the allowance of {example.allowance:.3g}"))
    elif example.error and example.allowance == 0:
        rows.append(("error", f"{example.error:.3g}, where none is allowed"))
    return rows


def _listed(title: str, groups: list[list[Finding]]) -> list[str]:
    if not groups:
        return []
    lines = ["", title]
    for group in groups[:MOST_IN_A_LIST]:
        ops = _some(list(dict.fromkeys(finding.op for finding in group)), 3)
        calls = plural(sum(finding.count for finding in group), "call")
        lines.append(f"   {ops} ({calls}, first at {group[0].where}): {group[0].summary}")
    if len(groups) > MOST_IN_A_LIST:
        lines.append(f"   and {len(groups) - MOST_IN_A_LIST} more in the report")
    return lines


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def percent(coverage: Coverage) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(coverage.percent * 10) / 10:g}%"


def _coverage(coverage: Coverage) -> str:
    computing = coverage.checked + coverage.unchecked
    verdicts = ", ".join(f"{coverage.verdicts[each]:,} {each}" for each in Verdict if coverage.verdicts.get(each))
    text = f"Coverage: {coverage.checked:,} of {plural(computing, 'computing call')} checked"
    text += f" ({percent(coverage)}): {verdicts}." if computing else "."
    for reference, meaning in REFERENCES.items():
        if coverage.references.get(reference):
            text += f" {coverage.references[reference]:,} checked {meaning}."
    if coverage.calls > computing:
        text += f" Views and allocations, which need no check: {coverage.calls - computing:,}."
    return text
