"""An outcome as findings, a first line, and the fields of report.json."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ulprit.commands.equivalent import sections
from ulprit.judging.shadow.outcome import SIDES, Outcome
from ulprit.judging.shadow.recording import Place
from ulprit.judging.shadow.results import Pair
from ulprit.judging.shadow.verdict import Difference, Span
from ulprit.report.answer import Answer
from ulprit.report.findings import MOST_LISTED, Counterpart, Finding, GraphOp, Landmark, Where
from ulprit.report.ledger import Ledger, Method, Tally
from ulprit.report.text import plural
from ulprit.verdicts import Kind, Verdict

OP = "equivalent"
MOST_MODULES = 4  # chosen: further ones that a finding names


class Wording:
    def __init__(
        self,
        outcome: Outcome,
        device: str,
        root: Path,
        of_kernels: Sequence[Finding],
        screened: Sequence[str],
        call: Where,
    ) -> None:
        self._screened = screened
        self._outcome, self._device, self._root, self._of_kernels = outcome, device, root, of_kernels
        self._call = call
        self._findings = list(self._folded())

    @np.errstate(all="ignore")
    def ledger(self) -> Ledger:
        ledger, outcome = Ledger(), self._outcome
        for key, finding in enumerate(self._findings):
            ledger.entries[key], ledger.counts[key] = finding, finding.count
        doubts = [each.summary for each in self._findings if each.verdict is Verdict.UNCHECKED]
        verdict = min([each.verdict for each in self._findings], key=lambda each: each.rank, default=outcome.passed)
        method = None if verdict is Verdict.UNCHECKED else Method.FULL
        tally = Tally(OP, self._device, self._call.file, self._call.line, verdict, "function", method)
        ledger.count(tally, lambda: tally)
        ledger.sections = list(sections.of(outcome, self._root, self._screened))
        ledger.answer = Answer(self._headline(), doubts=doubts, equivalence=self._facts())
        return ledger

    def _folded(self) -> Iterator[Finding]:
        """A mistake in a layer's code is one finding, however many layers have it."""
        for problem in self._outcome.failure.problems if self._outcome.failure else ():
            yield Finding.of(problem, (OP, self._device, self._call))
        groups: dict[Hashable, list[Difference]] = {}
        for each in self._outcome.findings:
            at = each.own.at or each.other.at
            groups.setdefault((each.verdict, each.kind, each.summary, at and at.line), []).append(each)
        for first, *others in groups.values():
            modules = list(dict.fromkeys(e.own.at.module for e in (first, *others) if e.own.at and e.own.at.module))[1:]
            more = f" and {len(modules) - MOST_MODULES} more" * (len(modules) > MOST_MODULES)
            also = [f"the same in {', '.join(modules[:MOST_MODULES])}{more}"] * bool(modules)
            finding = self._finding(first)
            yield replace(finding, count=1 + len(others), calls=1 + len(others), evidence=[*first.evidence, *also])

    def _landmark(self, place: Place | None) -> Landmark | None:
        return Landmark(place.op, place.where(self._root), place.module) if place else None

    def _ops(self, span: Span) -> list[GraphOp]:
        return [GraphOp(each.op, each.where(self._root)) for each in span.ops[:MOST_LISTED]]

    def _finding(self, each: Difference) -> Finding:
        own, other = each.own.at or each.own.agreed, self._landmark(each.other.at or each.other.agreed)
        origin = (own.op, self._device, own.where(self._root)) if own else (OP, self._device, self._call)
        other = other or Landmark("", replace(self._call, code=""))
        counterpart = Counterpart(
            other.op, other.where, other.module, self._landmark(each.other.agreed), self._ops(each.other)
        )
        return Finding(
            each.verdict,
            each.kind,
            *origin,
            each.summary,
            module=own.module if own else None,
            backward_of=own.backward_of if own else None,
            example=each.example,
            graph=self._ops(each.own),
            agreed=self._landmark(each.own.agreed),
            counterpart=counterpart,
        )

    def _headline(self) -> str:
        by_verdict = {verdict: [each for each in self._findings if each.verdict is verdict] for verdict in Verdict}
        mistakes, losses, doubts = (by_verdict[each] for each in (Verdict.BUG, Verdict.IMPRECISE, Verdict.UNCHECKED))
        faults = [each for each in self._of_kernels if each.verdict is Verdict.BUG]
        shortcuts = [each for each in self._of_kernels if each.verdict is Verdict.IMPRECISE]
        if mistakes:
            what = (
                "have different weights or constants"
                if all(each.kind is Kind.DIFFERENT_DATA for each in mistakes)
                else "compute different functions"
            )
            parts = [f"NOT THE SAME: they {what}. They first part {_at(mistakes[0])}: {mistakes[0].summary}."]
            parts += [
                f"There {'is' if len(mistakes) == 2 else 'are'} {plural(len(mistakes) - 1, 'more difference')}."
            ] * (len(mistakes) > 1)
            parts += [f"{plural(len(doubts), 'stretch', 'stretches')} could not be compared."] * bool(doubts)
        elif doubts:
            rest = " Elsewhere they agree in float64." * (self._outcome.comparison is not None)
            parts = [f"no verdict{f' {_at(doubts[0])}' * (doubts[0].op != OP)}: {doubts[0].summary}.{rest}"]
        else:
            parts = [f"the same function, on these inputs{self._extent()}."]
            parts += [f"But precision is lost {_at(each)}: {each.summary}." for each in losses[:1]]
            parts += [self._of_the_real_results()] * (not (losses or faults))
        for each in faults[:1]:
            parts.insert(
                0, f"BUG in {each.op} on {each.device} at {each.where}, in {_side(each)}. Apart from that kernel:"
            )
        parts += [
            f"{_side(each)[0].upper()}{_side(each)[1:]} loses precision in {each.op} at {each.where}."
            for each in shortcuts[:1]
            if not faults
        ]
        return " ".join(filter(None, parts))

    def _extent(self) -> str:
        found = self._outcome.comparison
        pairs = found.pairs if found else []
        rows = [_of_rows(each, each.alignment.rows) for each in pairs if each.alignment and each.alignment.rows]
        gradients = {each.own.name for each in pairs if each.own.of is not None}
        left = len(found.unpaired_gradients) if found else 0
        extent = f", taking {rows[0]}" if rows else ""
        extent += f", with {plural(len(gradients), 'gradient')}" * bool(gradients)
        for name, side in zip(SIDES, found.unmatched_ends() if found else (), strict=False):
            if count := len({each.term.origin for each in side if each.result or each.is_last}):
                extent += f", but for {plural(count, 'result')} that only the {name} has"
        return extent + f" ({left} more, of weights that only one side has or trains, were not compared)" * bool(left)

    def _of_the_real_results(self) -> str:
        size, flip = self._outcome.real_difference, self._outcome.flip
        masked = ", where they are finite and not masked" * (not self._outcome.are_equal)
        parts = [
            f"The real results differ by up to {size:.2g}, which is rounding."
            if size
            else f"The real results are equal{masked}."
        ]
        parts *= size is not None
        if flip is not None:
            why = "a near-tie that rounding decides" if flip.is_a_near_tie else "though that is no near-tie"
            parts.append(f"The real runs first pick differently at {sections.place_of(flip)}: {why}.")
        return " ".join(parts)

    def _facts(self) -> dict[str, Any]:
        outcome = self._outcome
        measured = dict(zip(SIDES, outcome.accuracies, strict=False))
        sides = {
            name: each
            and {
                "result": each.result,
                "dtype": each.format.name,
                "error": _finite(each.error),
                "is_explained": each.is_explained,
            }
            for name, each in measured.items()
        }
        flip = outcome.flip and {name: each for name, each in asdict(outcome.flip).items() if name != "place"}
        return {
            **sides,
            "real_difference": _finite(outcome.real_difference),
            "casts": [asdict(each) for each in sections.roundings(outcome, self._root)],
            "first_flip": flip and outcome.flip and {**flip, "is_a_near_tie": outcome.flip.is_a_near_tie},
        }


def _of_rows(pair: Pair, rows: Sequence[int]) -> str:
    """Nothing says which were meant, so the user has to see them."""
    small, large = SIDES[:: -1 if pair.own.real.size > pair.other.real.size else 1]
    count = max(pair.own.real.size, pair.other.real.size) // pair.own.real.shape[-1]
    is_a_run = rows[-1] - rows[0] == len(rows) - 1
    listed = f"s {rows[0]} to {rows[-1]}" if is_a_run else f"s {', '.join(map(str, rows[:8]))}{', …' * (len(rows) > 8)}"
    return f"the {small}'s result for row{listed if len(rows) > 1 else f' {rows[0]}'} of the {large}'s 0 to {count - 1}"


def _finite(value: float | None) -> float | None:
    return value if value is not None and value < float("inf") else None


def _side(finding: Finding) -> str:
    return f"the {finding.run}" if finding.run in SIDES else f"run {finding.run}"


def _at(finding: Finding) -> str:
    return f"in {finding.module}, at {finding.where}" if finding.module else f"at {finding.where}"
