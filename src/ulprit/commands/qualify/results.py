"""From units and their ledgers to the report of a search."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial

from ulprit.commands.qualify import baseline, coverage
from ulprit.commands.qualify.attribution import Spread, attributed, named, outvoted, spreads
from ulprit.commands.qualify.cases import Task
from ulprit.commands.qualify.units import Search, Status, Unit, search_of
from ulprit.errors import UsageError
from ulprit.report.answer import Answer
from ulprit.report.findings import Finding
from ulprit.report.ignore import KnownFindings
from ulprit.report.ledger import Ledger
from ulprit.report.model import Ending, Report
from ulprit.report.sections import Section
from ulprit.report.text import plural
from ulprit.verdicts import Verdict

MOST_ENVIRONMENTS = 8  # chosen: different ones that a merged report keeps


def so_far(search: Search, ledgers: Sequence[Ledger], known: KnownFindings, ending: Ending) -> Report:
    """The first ledger carries what is said of the search."""
    head = Ledger()
    head.answer.search = asdict(search)
    return Report([head, *ledgers], known, ending)


def concluded(search: Search, ledgers: Sequence[Ledger], known: KnownFindings, stopped_by: str | None = None) -> Report:
    units, sections = search.units, []
    searched = [each for each in units if each.task is Task.DEVICE]
    odd, undecided = outvoted(searched)
    found = list(spreads(searched)) if len(searched) > 1 else []
    is_whole = all(each.status is Status.FINISHED for each in searched)
    stored = replace(search, units=[replace(each, digests={}) for each in units] if len(searched) > 1 else units)
    report = so_far(stored, ledgers, known, Ending(signal=stopped_by) if stopped_by else Ending(int(not is_whole)))
    for position, finding in enumerate(odd):
        report.ledgers[0].count(position, partial(deepcopy, finding))
    if found:
        by_unit = {(each.op, unit.device, unit.rank): each for each in found for unit in each.failing}
        report.amend(partial(attributed, by_unit=by_unit))
        sections.append(_whose(found))
    if undecided:
        text = f"Like units differ in {plural(len(undecided), 'case')}, and no majority says which is right"
        sections.append(Section("Bit for bit", [f"{text}: {coverage.some(undecided)}."]))
    sections += [*baseline.since(search.changes), *coverage.roll_call(units), *coverage.soak(units)]
    report.ledgers[0].sections = [*sections, *coverage.covered(units)]
    report.ledgers[0].answer.headline = _answer(report.findings, searched, found, report.coverage.checked)
    return report


def _whose(found: list[Spread]) -> Section:
    ops = defaultdict(list)
    for spread in sorted(found, key=lambda each: not each.follows_units):
        ops[str(spread)].append(spread.op)
    lines = [f"{coverage.some(own)}: {text}." for text, own in ops.items()]
    return Section("Hardware or software", coverage.first_lines(lines))


def _answer(findings: list[Finding], units: list[Unit], found: list[Spread], checked: int) -> str:
    def ops(verdict: Verdict) -> list[str]:
        return list(dict.fromkeys(each.op for each in findings if each.verdict is verdict and not each.ignored))

    def first_of(names: list[str]) -> str:
        return names[0] + f" and {plural(len(names) - 1, 'other op')}" * (len(names) > 1)

    bugs, place = ops(Verdict.BUG), str(units[0]) if len(units) == 1 else plural(len(units), "unit")
    odd = [each for each in found if each.follows_units and each.op in bugs]
    if odd:
        suspects = list({id(unit): unit for each in odd for unit in each.failing}.values())
        own = list(dict.fromkeys(each.op for each in odd))
        text = f"BUG on {named(suspects)} alone, of {place}: {first_of(own)}. Suspect the hardware."
        text += f" Not tied to a unit: bugs in {plural(len(bugs) - len(own), 'op')}." * (len(bugs) > len(own))
    elif bugs:
        text = f"BUG in {first_of(bugs)}, in a search of {place}."
    elif checked:
        text = f"no {'new ' * any(each.ignored for each in findings)}bug in {plural(checked, 'call')} on {place}."
        text += "".join(f" Precision is lost in {first_of(each)}." for each in [ops(Verdict.IMPRECISE)] if each)
    else:
        text = f"nothing was checked on {place}."
    if refused := {case for each in units for case in each.refused}:
        text += f" Not checked: {plural(len(refused), 'case')} that raised an error."
    for status, words in ((Status.LOST, "Dead or hung"), (Status.FAILED, "Could not be searched")):
        text += "".join(f" {words}: {named(own)}." for own in [[e for e in units if e.status is status]] if own)
    return text + " The search was interrupted." * any(each.status is Status.INTERRUPTED for each in units)


def merged(
    reports: Sequence[Report], known: KnownFindings, missing: Sequence[int] = (), earlier: Search | None = None
) -> Report:
    """`missing` are ranks without a report. A report that still says it is running is of a rank that has died."""
    searches = [each for each in map(search_of, reports) if each is not None]
    if len({each.seed for each in searches}) > 1:
        raise UsageError("these searches have different seeds, so their cases cannot be compared.")
    units = [unit for each in searches for unit in each.units]
    units += [Unit("", number, status=Status.LOST, reason="it left no report") for number in missing]
    for unit in (each for each in units if each.status is Status.RUNNING):
        unit.status, unit.reason = Status.LOST, "it stopped reporting, and what it had found is kept"
    ledgers = [ledger for report in reports for ledger in report.ledgers]
    for ledger in ledgers:
        ledger.sections, ledger.answer = [], Answer()
    changes = None if earlier is None else baseline.changes(earlier, units)
    report = concluded(replace(searches[0], units=units, changes=changes), ledgers, known)
    unlike = {str({**each.environment, "rank": None}): each.environment for each in reports}
    report.merged_environments = list(unlike.values())[:MOST_ENVIRONMENTS]
    return report
