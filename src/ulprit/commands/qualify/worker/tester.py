"""Runs single cases under the check."""

from __future__ import annotations

import platform
import warnings
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash

from ulprit.commands.qualify.cases import PLACE, CaseOutcome, SeededCase, Stream
from ulprit.commands.qualify.worker.draw import FIRST_SCENARIOS, Draw, Lengths, Placing, Scenario, Values
from ulprit.commands.qualify.worker.large import LADDERS
from ulprit.commands.qualify.worker.recipes.recipe import Recipe, Repeats
from ulprit.commands.qualify.worker.soak import soak_the_last_call
from ulprit.containment import clock
from ulprit.containment.failures import is_out_of_memory
from ulprit.diagnosis.first_look import looked_at
from ulprit.frontends.installed import part_of
from ulprit.frontends.torch.runtime import devices, hooks
from ulprit.frontends.torch.runtime.tensors import read, tensors_in
from ulprit.report.environment import rank
from ulprit.report.findings import Finding, Where
from ulprit.report.journal import Journal
from ulprit.report.ledger import Tally
from ulprit.report.recording import record
from ulprit.session.session import Session
from ulprit.settings import Depth, Effort, Response, Selection
from ulprit.verdicts import Judgement, Verdict

RETRY_SECONDS = 2.0  # chosen: to meet an intermittent fault again


class CaseJournal(Journal):
    """A generated call has no line of source, so its case stands there."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.case = ""
        self.recipe: Hashable = None  # of that case, with its stream
        self.with_findings: set[Hashable] = set()  # such recipes
        self.accused: dict[Hashable, Finding] = {}
        self.reopened: set[Hashable] = set()  # findings that their next call describes anew

    def count(self, key: Hashable, describe: Callable[[], Tally | Finding], times: int = 1) -> None:
        if key in self.reopened:
            self.reopened.remove(key)
            self.entries[key] = entry = self._placed(describe())
            if isinstance(entry, Finding) and entry.diagnosis is not None:
                self.amend(key, entry)
        super().count(key, lambda: self._placed(describe()), times)
        if isinstance(entry := self.entries[key], Finding) and entry.verdict is not Verdict.UNCHECKED:
            self.accused[key] = entry

    def _placed(self, entry: Tally | Finding) -> Tally | Finding:
        if isinstance(entry, Tally):
            return entry._replace(file=PLACE, line=0) if entry.op else entry
        self.with_findings.add(self.recipe)
        placed = replace(entry, where=Where(PLACE, 0, self.case), library=None, backward_of=None)
        return replace(placed, rank=rank(), host=None if rank() is None else platform.node())

    def note_closeness(self, table: str, name: str, ratio: float) -> bool:
        return table == "ops" and super().note_closeness(table, name, ratio)


class Tester:
    def __init__(
        self, journal: CaseJournal, device: torch.device, recipes: Mapping[str, Recipe], seed: int, plugins: list[str]
    ) -> None:
        self.journal, self._device, self._recipes, self._seed, self._plugins = journal, device, recipes, seed, plugins
        self.avoided: set[str] = set()  # ops that have crashed or hung
        self._exits, self._advice = ExitStack(), ""
        self._from_repeats: set[Hashable] = set()  # findings that no single call shows
        self._open(Depth.FULL)

    def _open(self, depth: Depth, seconds: float = 0) -> None:
        self.close()
        response = Response(seconds, plugins=self._plugins, advice=self._advice)
        self._session = Session(self.journal, Selection(), Effort(depth), response, Path.cwd())
        for framework in ("torch", *["torchax"] * devices.is_made_of_modes(self._device)):
            self._exits.enter_context(part_of(framework, "watcher").frontend().reporting_to(self._session))

    def close(self) -> None:
        self._exits.close()

    def _draw(self, case: SeededCase) -> Draw:
        """An op's dtypes begin at different scenarios, so that the op soon meets them all."""
        turn = case.round
        if case.stream is Stream.OPS and turn < len(FIRST_SCENARIOS):
            dtypes = self._recipes[case.recipe].dtypes
            turn = (turn + dtypes.index(case.dtype) * -(-len(FIRST_SCENARIOS) // len(dtypes))) % len(FIRST_SCENARIOS)
        draw = Draw(str(case), self._seed, getattr(torch, case.dtype), self._device, turn)
        if case.stream is Stream.LARGE:
            return draw
        recipe, scenario = self._recipes[case.recipe], draw.scenario
        if case.stream is Stream.SOAK:
            is_sum = recipe.repeats is Repeats.ON_INTEGERS  # short ones, which even a 16-bit accumulator keeps exact
            lengths = Lengths.SHORT if is_sum else draw.in_turn(Lengths.MEDIUM, Lengths.MEDIUM, Lengths.LONG)
            draw.scenario = Scenario(
                lengths, Placing.CONTIGUOUS, Values.SIGNS if is_sum else Values.NORMAL, aliases=case.round % 2 == 0
            )
            draw.widening = 4 ** (1 + case.round % 3) if is_sum else 1
        elif recipe.needs_finite_values and scenario.values is Values.SPECIAL:
            draw.scenario = replace(scenario, values=Values.NORMAL)
        is_in_turn = recipe.repeats is None or recipe.is_common or scenario.values in (Values.NORMAL, Values.TIED)
        draw.wants_gradients = recipe.gradients and is_in_turn and not draw.is_huge and case.stream is not Stream.SOAK
        return draw

    def _call(self, case: SeededCase) -> list[torch.Tensor]:
        draw = self._draw(case)
        seed = torch.default_generator.manual_seed if self._device.type == "cpu" else torch.manual_seed
        seed(int(draw.random.integers(2**31)))
        if case.stream is Stream.LARGE:
            LADDERS[case.recipe].call(draw, LADDERS[case.recipe].sizes[case.round])
            return []
        results = list(tensors_in([self._recipes[case.recipe].call(draw)]))
        if draw.wants_gradients:
            draw.differentiate(results)
        return results

    def _refusing(self, op: Any, types: object, args: Any, kwargs: Any) -> Any:
        if str(op) in self.avoided:
            raise RuntimeError(f"{op} has crashed or hung before")
        return op(*args, **kwargs)

    def run(self, case: SeededCase) -> CaseOutcome:
        depth = Depth.AUTO if case.stream in (Stream.LARGE, Stream.OWN) else Depth.FULL
        if depth is not self._session.depth:
            self._open(depth)
        journal, scenario = self.journal, self._draw(case).scenario
        has_a_scenario = case.stream in (Stream.OPS, Stream.SOAK)
        journal.case, journal.accused = f"case {case}" + f" ({scenario})" * has_a_scenario, {}
        journal.recipe = case.stream, case.recipe
        self._advice = f"for the full experiments and a repro, add --case {case} to the same command"
        self._session.response = replace(self._session.response, advice=self._advice)
        aspects = [f"sizes:{scenario.lengths}", f"layouts:{scenario.layout}", f"values:{scenario.values}"]
        aspects += ["layouts:aliased"] * scenario.aliases
        outcome = CaseOutcome(str(case), aspects * (case.stream is Stream.OPS))
        try:
            with warnings.catch_warnings(), ExitStack() as guard:
                warnings.simplefilter("ignore")
                guard.enter_context(hooks.Mode(self._refusing).pushed()) if self.avoided else None
                results = self._call(case)
                self._afterwards(case, results, outcome)
        except Exception as error:
            message = str(error).partition("\n")[0][:200]
            outcome.is_lacking = isinstance(error, NotImplementedError) or "not implemented" in message
            outcome.refusal = "memory" if is_out_of_memory(error) else message or "failed"
        outcome.faults = sorted({each.op for each in journal.accused.values()})
        return outcome

    def run_unchecked(self, case: SeededCase) -> None:
        """As a program would, again and again. The results are read, or a device may put off computing them."""
        self.close()
        deadline = clock.monotonic() + RETRY_SECONDS
        with warnings.catch_warnings(), suppress(Exception):
            warnings.simplefilter("ignore")
            while clock.monotonic() < deadline:
                for each in self._call(case):
                    each.detach().cpu()
        self._open(self._session.depth)

    def _afterwards(self, case: SeededCase, results: list[torch.Tensor], outcome: CaseOutcome) -> None:
        if case.stream is Stream.LARGE:
            outcome.elements = LADDERS[case.recipe].elements(case.round)
            return
        if self._recipes[case.recipe].repeats is Repeats.ALWAYS or (
            case.stream is Stream.SOAK and "conv" not in case.recipe
        ):
            results = [each.to("cpu") for each in results] if devices.is_made_of_modes(self._device) else results
            with hooks.unobserved():
                outcome.digest = xxhash.xxh32_hexdigest(b"".join(read(each).tobytes() for each in results))
        if case.stream is Stream.SOAK:
            soaked = soak_the_last_call(partial(self._call, case), self.journal.note_running)
            outcome.soaked = soaked.op, soaked.failures, soaked.runs
            if soaked.problem is not None and not self._meets_a_bug(case):
                earlier = set(self.journal.accused)
                self.record(soaked.op, Judgement.of(soaked.problem))
                self._from_repeats |= self.journal.accused.keys() - earlier

    def record(self, op: str, judgement: Judgement) -> None:
        record(self.journal, (op, str(self._device), Where(PLACE, 0)), judgement, looked_at, "rule")

    def _meets_a_bug(self, case: SeededCase) -> bool:
        """Under the check, which tells more than a repeat can. Once for each op is enough."""
        if self.journal.recipe in self.journal.with_findings:
            return False
        deadline = clock.monotonic() + RETRY_SECONDS
        while not self._bugs() and clock.monotonic() < deadline:
            self._call(case)
        return bool(self._bugs())

    def _bugs(self) -> list[Hashable]:
        return [key for key, each in self.journal.accused.items() if each.verdict is Verdict.BUG]

    def diagnose(self, case: SeededCase, seconds: float, is_asked_for: bool) -> None:
        """Runs the latest case again with experiments, if it is the first to show a bug."""
        journal = self.journal
        accused = {key: journal.entries[key] for key in (journal.accused if is_asked_for else self._bugs())}
        new = {
            key: each for key, each in accused.items() if isinstance(each, Finding) and each.where.code == journal.case
        }
        new = {key: each for key, each in new.items() if key not in self._from_repeats}
        if not new:
            return
        self._open(depth := self._session.depth, seconds)
        deadline, journal.reopened = clock.monotonic() + RETRY_SECONDS, set(new)
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            while len(journal.reopened) == len(new) and clock.monotonic() < deadline:
                self._call(case)
        journal.reopened = set()
        self._open(depth)
