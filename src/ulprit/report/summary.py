"""The report as text for a person. Its first line is the answer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

from ulprit.report import details
from ulprit.report.findings import Finding
from ulprit.report.ledger import Method
from ulprit.report.model import SCREENED, Coverage, Ending, Report
from ulprit.report.text import plural, printable
from ulprit.verdicts import Kind, Verdict

LOW_COVERAGE = 95  # chosen: percent; below it, the first line says so
MOST_IN_FULL = 10  # chosen: findings, a few screens
MOST_IN_A_LIST = 8  # chosen: lines
MOST_SKIPPED = 5  # chosen: ops named in one sentence

REFERENCES = {
    "registered": "against a reference that is written in PyTorch",
    "decomposition": "against PyTorch's decomposition",
    "replay": "only against the same op in float64 on the CPU",
    "ranks": "against the other ranks' notes, where a large reduction is screened at any depth",
}


def summarize(report: Report, folder: Path | None = None) -> str:
    """`folder` is where the report has been published, as the user wrote it."""
    findings = report.findings
    accusing = [finding for finding in findings if finding.verdict is not Verdict.UNCHECKED]
    new = grouped([each for each in accusing if not each.ignored])
    lines = [f"ulprit: {headline(report)}"]
    for position, group in enumerate(new[:MOST_IN_FULL]):
        lines += ["", *_in_full(group, new[:position], folder)]
    lines += _listed("More findings:", new[MOST_IN_FULL:])
    known = [each for each in accusing if each.ignored]
    lines += _listed("Known and ignored:", _grouped(known, lambda each: (each.op, each.kind)))
    unchecked = [each for each in findings if each.verdict is Verdict.UNCHECKED]
    unchecked.sort(key=lambda each: not each.is_a_doubt)
    lines += _listed("Not checked:", _grouped(unchecked, lambda each: each.summary))
    unlisted = report.coverage.skipped - sum(each.count for each in unchecked if each.kind is Kind.SKIPPED)
    if unchecked and unlisted > 0:
        lines.append(f"   and {plural(unlisted, 'call')} skipped, by an option or for lack of time")
    for section in report.sections:
        lines += ["", *section.as_text()]
    if report.coverage.calls and report.answer.subjects is None:
        lines += ["", describe_coverage(report), *filter(None, [describe_depth(report)])]
    return "\n".join(map(printable, lines))


def _grouped(findings: list[Finding], key: Callable[[Finding], Hashable]) -> list[list[Finding]]:
    groups = defaultdict(list)
    for finding in findings:
        groups[key(finding)].append(finding)
    return list(groups.values())


def grouped(findings: list[Finding]) -> list[list[Finding]]:
    """What is wrong with one op on one device is told once, whatever the lines that it came from."""

    def key(each: Finding) -> Hashable:
        return (
            each.ignored,
            each.verdict,
            each.op_and_inner_ops,
            each.device,
            each.kind,
            each.run,
            each.fault_among_ranks,
            each.difference,
        )

    return _grouped(findings, key)


def headline(report: Report) -> str:
    """What was established, and what was not."""
    coverage, failures = report.coverage, [each for each in report.own_failures if not each.ignored]
    accusing = [finding for finding in report.findings if finding.verdict is not Verdict.UNCHECKED]
    groups = grouped([each for each in accusing if not each.ignored])
    failed = f"ulprit itself failed at {_some(_ops(failures), 2)}, which may hide a bug"
    doubts = [_doubt(each) for each in report.doubts if not each.ignored]
    if report.answer.headline is not None:
        return report.answer.headline + f" But {failed}." * bool(failures)
    if groups:
        first = groups[0][0]
        others = len({group[0].op_and_inner_ops for group in groups if group[0].verdict is first.verdict}) - 1
        blamed = f"{first.op} on {first.device} at {first.where}"
        blamed += f", and {plural(others, 'other op')}" if others else ""
        answer = f"BUG in {blamed}." if first.verdict is Verdict.BUG else f"no bug, but precision is lost in {blamed}."
        if doubts and first.verdict is not Verdict.BUG:
            answer = f"precision is lost in {blamed}. Also, {doubts[0]}."
        answer += f" Also, {failed}." * bool(failures)
    elif failures:
        answer = (
            f"no verdict: {failed}."
            + f" Nothing new was found in {plural(coverage.checked, 'other call')}." * bool(coverage.checked)
        )
    elif doubts:
        answer = f"no verdict: {doubts[0]}."
    elif accusing:
        answer = "no new finding."
    elif coverage.checked:
        answer = f"no bug. {_passed(report)}"
    elif coverage.unchecked:
        answer = f"nothing was checked: none of {plural(coverage.unchecked, 'computing call')} could be judged."
    else:
        answer = "nothing was checked: no PyTorch or JAX op that computes anything ran."
    if coverage.checked and coverage.percent < LOW_COVERAGE:
        checked = "were checked" if 2 * coverage.skipped > coverage.unchecked else "could be checked"
        answer += f" Low coverage: only {percent(coverage)} of the computing calls {checked}."
    if not (groups or failures):
        answer += _left_open(report)
    if report.program is not None and report.program.failed:
        answer += f" {_failure(report.program)}"
    return answer


def _doubt(finding: Finding) -> str:
    replay = "a replay of " * finding.is_of_a_replay
    return f"{replay}{finding.op} at {finding.where} errs by more than rounding, which may be a bug"


def _ops(findings: list[Finding]) -> list[str]:
    return list(dict.fromkeys(each.op for each in findings))


def _passed(report: Report) -> str:
    coverage = report.coverage
    state = "exact or within rounding" if coverage.verdicts.get(Verdict.ROUNDING) else "exact"
    if not coverage.screened:
        return f"{plural(coverage.checked, 'call')} checked, all {state}."
    between = _between_screens(report)
    judged = f"{coverage.full:,} judged in full, all {state}, {'' if between else 'and '}" * bool(coverage.full)
    screened = f"{coverage.screened - between:,} only screened, with no suspicion"
    screened += f", and {between:,} not looked at" * bool(between)
    screened += _of_the_full_depth(report, " (--depth full judges those too{})")
    return f"{plural(coverage.checked, 'call')} checked: {judged}{screened}."


def _of_the_full_depth(report: Report, advice: str) -> str:
    reductions = report.screened_reductions
    exception = ", except in large reductions across ranks" * bool(reductions)
    return advice.format(exception) * (report.coverage.screened > reductions)


def _between_screens(report: Report) -> int:
    return sum(each.calls for each in report.screens if each.method is Method.BETWEEN)


def _left_open(report: Report) -> str:
    """Work that cannot be seen comes first: one such call may be most of the program."""
    unchecked = [each for each in report.findings if each.verdict is Verdict.UNCHECKED]
    ops = _ops(sorted(unchecked, key=lambda each: each.kind is not Kind.NOT_OBSERVABLE))
    if not ops:
        return f" Not checked: {plural(report.coverage.unchecked, 'call')}." * bool(report.coverage.unchecked)
    partly = report.checked_ops
    return f" Not checked: {_some([op + ' (some calls)' * (op in partly) for op in ops], 2)}."


def _failure(ending: Ending) -> str:
    if ending.signal is None:
        return f"The program failed with exit code {ending.exit_code}."
    return f"The program was ended by {ending.signal}{f' during {ending.during}' if ending.during else ''}."


def _in_full(group: list[Finding], earlier: list[list[Finding]], folder: Path | None) -> Iterator[str]:
    first = group[0]
    yield f"{len(earlier) + 1}. {first.verdict} ({first.kind}): {culprit(first)}"
    yield f"   {details.sentence(first.summary)}"
    rows = [*details.in_the_program(first), *details.of_the_call(first), *other_places(group)]
    if (same_as := explained_by(earlier, first)) is not None:
        rows.append(("see", f"finding {same_as} for its triggers and its repro"))
    else:
        rows += [*details.of_the_experiments(first), *details.to_send(first, folder)]
    yield from (f"   {label:<10} {text}" for label, text in rows)


def culprit(finding: Finding) -> str:
    rank = "" if finding.rank is None else f" (rank {finding.rank} on {finding.host})"
    run = f" in {'run' if len(finding.run) == 1 else 'the'} {finding.run}" if finding.run else ""
    return f"{finding.op} {'in' if finding.subject else 'on'} {finding.device}{rank}{run}"


def explained_by(earlier: list[list[Finding]], finding: Finding) -> int | None:
    """The number of an earlier finding that has the same experiments, as two problems of one call do."""

    def experiments(each: Finding) -> object:
        return each.script and (each.script, each.triggers)

    own = experiments(finding)
    return next((number for number, group in enumerate(earlier, 1) if own and experiments(group[0]) == own), None)


def other_places(group: list[Finding]) -> details.Rows:
    def place(finding: Finding) -> str:
        rank = "" if finding.rank is None else f", rank {finding.rank}"
        return f"{finding.where} ({finding.count:,} of {finding.calls:,}{rank})"

    return [("also at", _some([place(other) for other in group[1:]], 4))] * (len(group) > 1)


def _listed(title: str, groups: list[list[Finding]]) -> list[str]:
    if not groups:
        return []
    lines = ["", title]
    for group in groups[:MOST_IN_A_LIST]:
        ops = _some(_ops(group), 3)
        calls = plural(sum(finding.count for finding in group), "call")
        repro = f". Its repro is {group[0].repro}" * bool(group[0].repro)
        lines.append(f"   {ops} ({calls}, first at {group[0].where}): {group[0].summary}{repro}")
    if len(groups) > MOST_IN_A_LIST:
        lines.append(f"   and {len(groups) - MOST_IN_A_LIST} more in the report")
    return lines


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def percent(coverage: Coverage) -> str:
    """Rounded down, so that 100% means all."""
    steps = 10 if coverage.percent >= 0.1 else 1000
    return f"{math.floor(coverage.percent * steps) / steps:g}%"


def describe_coverage(report: Report) -> str:
    coverage, between = report.coverage, _between_screens(report)
    computing = coverage.checked + coverage.unchecked
    outcomes = {str(each): coverage.verdicts.get(each, 0) for each in Verdict}
    outcomes |= {SCREENED: coverage.verdicts.get(SCREENED, 0) - between, "between screens": between}
    verdicts = ", ".join(f"{calls:,} {outcome}" for outcome, calls in outcomes.items() if calls)
    text = f"Coverage: {coverage.checked:,} of {plural(computing, 'computing call')} checked"
    text += f" ({percent(coverage)}): {verdicts}." if computing else "."
    for reference, meaning in REFERENCES.items():
        if coverage.references.get(reference):
            text += f" {coverage.references[reference]:,} checked {meaning}."
    if coverage.calls > computing:
        text += f" Views and allocations, which need no check: {coverage.calls - computing:,}."
    return text


def describe_depth(report: Report) -> str:
    """What could have been missed."""
    by_op = {each.op for each in report.screens if each.method is Method.CHECKSUM}
    error, op = max(((error, op) for op, error in report.missable.items() if op not in by_op), default=(0, ""))
    size = f"of up to {error:.1g} of the result's largest value" if error < 1 else "larger than the result's values"
    fused = f"In {op}, on the given inputs, an error {size} could have gone unseen."
    return " ".join(filter(None, [_describe_screens(report), fused if error else "", _describe_laziness(report)]))


def _describe_laziness(report: Report) -> str:
    lazy = report.ops_on("lazy", "xla")
    is_op_by_op = any(lazy.values()) and not report.sections and not any(each.endswith(".step") for each in lazy)
    return "No step of the lazy device was judged as a whole. --depth steps judges those that end." * is_op_by_op


def _describe_screens(report: Report) -> str:
    coverage, screens = report.coverage, report.screens
    if not coverage.screened and not coverage.skipped:
        return ""
    between = _between_screens(report)
    text = f"Depth: {coverage.full:,} judged in full, {coverage.screened - between:,} screened, "
    text += f"{between:,} between screens, " * bool(between) + f"{coverage.skipped:,} skipped."
    if between:
        text += " Calls between screens were not looked at themselves: only a fault that recurs shows there."
    if (skipped := report.skipped_ops) and coverage.checked:
        text += f" Every call of {_some(skipped, MOST_SKIPPED)} was skipped."
    checksums = [(each.missable or 0.0, each.op) for each in screens if each.method is Method.CHECKSUM]
    if checksums:
        error, op = max(checksums)
        rounded = float(f"{error:.1g}")
        text += f" A checksum could miss an error in one element of up to {rounded:g} of its row's typical size ({op})."
    if any(each.method is Method.REPEAT for each in screens):
        text += " A repeat could miss an error of any size that only certain values set off, each time alike."
    if any(each.method is Method.SAMPLE for each in screens):
        text += " A sample could miss an error of any size outside it."
    return text + _of_the_full_depth(report, " --depth full judges every element{}.")
