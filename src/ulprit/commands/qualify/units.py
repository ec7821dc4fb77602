"""What a search has done on each device. This is the `search` field of report.json."""

from __future__ import annotations

from dataclasses import dataclass, field

from ulprit.commands.qualify.cases import CaseOutcome, SeededCase, Stream, Task
from ulprit.errors import UsageError
from ulprit.report.model import Report
from ulprit.report.records import from_json
from ulprit.verdicts import Word

MOST_CASES = 200  # chosen: that are remembered for each faulty op


class Status(Word):
    RUNNING = "running"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"
    FAILED = "failed"
    LOST = "lost"


@dataclass
class Unit:
    device: str
    rank: int | None = None
    host: str | None = None
    task: Task = Task.DEVICE
    kind: str = ""  # the device's model
    likeness: str = ""  # equal where bits have to be: model, build and settings
    status: Status = Status.RUNNING
    reason: str = ""
    cases: int = 0
    series: int = 0  # ops times dtypes that there are to try
    own_calls: int = 0
    rounds: dict[str, int] = field(default_factory=dict)  # by series
    retried: list[str] = field(default_factory=list)  # cases out of turn
    themes: dict[str, int] = field(
        default_factory=dict
    )  # cases by each aspect of their scenarios, under its stored name
    faults: dict[str, list[str]] = field(default_factory=dict)  # by op: its cases
    lacking: list[str] = field(default_factory=list)  # series
    refused: dict[str, str] = field(default_factory=dict)  # by case: the error
    largest: dict[str, int] = field(default_factory=dict)  # by recipe: elements
    soaked: dict[str, list[int]] = field(default_factory=dict)  # by op: failures and runs
    digests: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.device if self.rank is None else f"rank {self.rank}" + f" on {self.host}" * bool(self.host)

    def has_run(self, text: str) -> bool:
        case = SeededCase.parse(text)
        is_reached = case.round < self.rounds.get(case.series, 0) or text in self.retried
        return is_reached and text not in self.refused and case.series not in self.lacking

    def accuse(self, op: str, case: str) -> None:
        self.faults[op] = [*self.faults.get(op, []), case][:MOST_CASES]
        self.refused.pop(case, None)

    def add(self, outcome: CaseOutcome, is_in_turn: bool = True) -> None:
        case = SeededCase.parse(outcome.case)
        if is_in_turn:
            self.rounds[case.series] = case.round + 1
        else:
            self.retried.append(outcome.case)
        for op in outcome.faults:
            self.accuse(op, outcome.case)
        if outcome.is_lacking and not outcome.faults:
            self.lacking += [case.series] * (case.series not in self.lacking)
        elif outcome.refusal is not None and not outcome.faults:
            self.refused[outcome.case] = outcome.refusal
        if outcome.refusal is not None:
            return
        self.cases += 1
        self.themes.update({each: self.themes.get(each, 0) + 1 for each in outcome.scenario})
        self.digests.update({outcome.case: outcome.digest} if outcome.digest and not outcome.faults else {})
        if case.stream is Stream.LARGE:
            self.largest[case.recipe] = max(outcome.elements, self.largest.get(case.recipe, 0))
        if outcome.soaked is not None:
            op, *counts = outcome.soaked
            self.soaked[op] = [int(a) + b for a, b in zip(counts, self.soaked.get(op, [0, 0]), strict=True)]


@dataclass
class Search:
    seed: int
    minutes: float
    units: list[Unit]
    changes: dict[str, list[str]] | None = None  # since an earlier report


def search_of(report: Report) -> Search | None:
    try:
        return None if report.answer.search is None else from_json(Search, report.answer.search, "search")
    except ValueError as error:
        raise UsageError(f"that is not a whole report of ulprit qualify: {error}.") from None
