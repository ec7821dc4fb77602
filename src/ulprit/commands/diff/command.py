"""`ulprit diff`, and the two questions that are a diff on one machine."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from ulprit.commands.diff import probes, wording
from ulprit.commands.diff.causes import Divergence, explain
from ulprit.commands.diff.comparison import compare
from ulprit.commands.diff.doubts import doubts, other_parts, unjudged
from ulprit.commands.diff.reader import Trace
from ulprit.commands.diff.returned import Returned
from ulprit.commands.diff.settings import SIDES
from ulprit.commands.diff.sources import sources
from ulprit.commands.diff.threads import set_aside_equal_calls
from ulprit.errors import UsageError
from ulprit.report.answer import Answer
from ulprit.report.ignore import KnownFindings
from ulprit.report.ledger import Ledger
from ulprit.report.model import Report
from ulprit.report.records import from_json
from ulprit.report.sections import Section
from ulprit.report.storage import REPORT_FILE, SHADOW_FILES, TRACE_FILES, load
from ulprit.report.text import plural
from ulprit.session.trace.probe import DeviceProbe
from ulprit.verdicts import Verdict


@dataclass(frozen=True)
class Question:
    """How the answer begins."""

    if_equal: str
    if_different: str


RUNS = Question("the runs agree in every bit", "the runs part at")
REPEAT = Question(
    "the program repeats, as far as its ops go: two runs agree in every bit",
    "the program does not repeat. Two runs part at",
)
BATCH = Question("the row has the same bits alone and in its batch", "the row depends on its batch, first in")


def _answer(found: list[Divergence], answer: str, sections: list[Section]) -> Ledger:
    ledger, listed = Ledger(), [asdict(each) for each in found]
    ledger.sections = sections
    ledger.answer = Answer(answer, divergences=listed)
    return ledger


def of_traces(
    first: Trace, second: Trace, names: tuple[str, str], question: Question, returned: Returned | None = None
) -> Ledger:
    unordered, comparison = set_aside_equal_calls(first, second), compare(first, second)
    paired, notes = len(comparison.size), []
    if not paired + unordered:
        raise UsageError(
            f"cannot compare {names[0]} with {names[1]}: no calls match. ulprit compare takes saved results."
        )
    for side, name, trace in zip(SIDES, names, (first, second), strict=True):
        alone = int(trace.matters.sum()) - paired
        facts = [plural(trace.length, "call"), alone and f"{alone:,} of them only here"]
        facts.append("" if trace.is_whole else "cut short, and so without a probe")
        notes.append(f"{side} is {name}: {', '.join(str(each) for each in facts if each)}.")
    notes += [f"{plural(unordered, 'call')} of other threads agree, in whatever order they came."] * bool(unordered)
    cut = [side for side, trace in zip(SIDES, (first, second), strict=True) if not trace.is_whole]
    found = list(map(explain, sources(comparison)))
    beyond = list(returned.doubts(comparison)) if returned else []
    unsettled = [*doubts(comparison, found), *beyond]
    # Masks, and layers that turn the batch's axis, make differences that have no bearing on the row.
    of_the_check = [*unjudged(comparison, found), *beyond]
    if returned and returned.is_close and len(unsettled) > len(of_the_check):
        mixing = " or ".join(dict.fromkeys(f"{each.op} at {each.where}" for each in found if each.combines_rows))
        notes += [f"{mixing} may combine rows."] * bool(mixing and returned.rules_out_mixing)
        left = [f"{mixing} may combine rows, which labels or 16 bits could hide."]
        left *= bool(mixing and not returned.rules_out_mixing)
        found = [each for each in found if each.verdict is not None]
        unsettled = [f"Some ops cannot be compared row by row. The returned row {returned.agreement}."]
        unsettled += [*left, *of_the_check]
        if not found:
            answer = " ".join([f"the returned row {returned.agreement}.", *beyond, *left])
            ledger = _answer([], answer, [Section("Runs", notes)])
            ledger.answer.doubts, ledger.answer.is_answered = [] if returned.is_equal and not left else unsettled, True
            return ledger
    unsettled += [f"The trace of {' and '.join(cut)} is cut short, and nothing is known of the rest."] * bool(cut)
    closing = [Section("Not established", unsettled)] * bool(unsettled) + [Section("Runs", notes)]
    if not found:
        if comparison.has_other_dtype.any() or comparison.outputs_differ.any():
            equal = "no source of difference was found, but the runs' dtypes or bits differ"
        elif beyond or any(other_parts(comparison)):
            equal = "every op agrees in every bit, but that is not all"
        elif all(trace.matters.sum() > paired for trace in (first, second)):
            equal = "the calls that both runs make agree in every bit"
        else:
            equal = question.if_equal
        answer = f"{equal}{', as far as both traces go' * bool(cut)} ({plural(paired + unordered, 'call')} compared)."
        ledger = _answer([], " ".join([answer, *unsettled[:1]]), closing)
        ledger.answer.doubts, ledger.answer.is_answered = unsettled, not cut
        return ledger
    decision = wording.first_decision(comparison)
    sections = [*wording.sections(found), wording.growth(comparison, decision), *closing]
    ledger = _answer(found, wording.headline(found, question.if_different, unsettled), sections)
    is_more_than_rounding = any(each.verdict is not Verdict.ROUNDING for each in found)
    ledger.answer.doubts, ledger.answer.is_answered = unsettled, not cut or is_more_than_rounding
    ledger.answer.first_decision = decision and {
        "call": int(comparison.calls[0][decision[0]]),
        "summary": decision[1],
    }
    return ledger


def with_findings(answer: Ledger, reports: dict[str, Report]) -> Report:
    for side, report in reports.items():
        report.amend(lambda each, side=side: replace(each, run=side))  # type: ignore[misc]
    merged = Report([answer, *(each for report in reports.values() for each in report.ledgers)], KnownFindings())
    merged.merged_environments = [report.environment for report in reports.values()]
    return merged


def _of_runs(folders: list[Path], compared: Callable[[], Ledger], reports: dict[str, Report]) -> Report:
    failed = [side for side, each in reports.items() if each.program and each.program.failed]
    sides = zip(SIDES, folders, strict=True)
    lacking = [each for side, each in sides if side in failed or not (each / SHADOW_FILES[1]).exists()]
    if lacking:
        ledger = compared()
        line = f"{lacking[0]} has no shadow of a whole run, so only the traces were compared."
        ledger.sections += [Section("Shadows", [line])] * any((each / SHADOW_FILES[1]).exists() for each in folders)
        return with_findings(ledger, reports)
    from ulprit.commands.diff.shadows import of_shadows

    of_the_traces = None
    with suppress(UsageError):  # a port may have no call in common with its original
        of_the_traces = compared()
    of_kernels = [replace(each, run=side) for side, report in reports.items() for each in report.findings]
    return with_findings(of_shadows(folders, of_kernels, of_the_traces), reports)


def diff(first: Path, second: Path, question: Question = RUNS) -> Report:
    folders = [each.parent if each.is_file() else each for each in (first, second)]
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(f"cannot read {folder}: no such folder.")
    files = {side: folder / REPORT_FILE for side, folder in zip(SIDES, folders, strict=True)}
    reports = {side: load(file) for side, file in files.items() if file.exists()}
    traces = [Trace(each) if (each / TRACE_FILES[0]).exists() else None for each in folders]
    if traces[0] is not None and traces[1] is not None:
        return _of_runs(folders, partial(of_traces, traces[0], traces[1], (str(first), str(second)), question), reports)
    measured = []
    for side, folder, trace in zip(SIDES, folders, traces, strict=True):
        if trace is not None and trace.probes:
            measured.append((list(trace.probes.values())[-1], trace.environment))
        elif side in reports and (probe := reports[side].answer.probe) is not None:
            try:
                measured.append((from_json(DeviceProbe, probe, "probe"), reports[side].environment))
            except ValueError as error:
                raise UsageError(f"{files[side]} is damaged: {error}.") from None
        elif (folder / "rank-0").is_dir():
            raise UsageError(f"each rank has a trace of its own. Name one, like {folder / 'rank-0'}.")
        else:
            lacks = "no trace and no probe" if trace is None else "no probe, and the other folder has no trace"
            raise UsageError(f"{folder} has {lacks}. Make one with ulprit run --trace, or ulprit probe.")
    found, sections = probes.compare(*zip(*measured, strict=True))
    sections = [*wording.sections(found[:1]), *sections] if found else sections
    first_cause = found and f"first in {found[0].op}, because of {wording.CAUSES[found[0].cause]}"
    answer = f"the probes differ, {first_cause}." if found else "the probes agree in all that both have measured."
    report = Report([_answer(found, answer, sections)], KnownFindings())
    report.merged_environments = [environment for _, environment in measured]
    return report
