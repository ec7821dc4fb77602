"""Writes judged ops into a ledger, as counts and findings."""

from __future__ import annotations

import platform
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from ulprit.containment.failures import failure_of
from ulprit.frontends.torch.calls.call_list import CallList
from ulprit.frontends.torch.runtime import hooks, switches
from ulprit.frontends.torch.runtime.devices import HOST
from ulprit.frontends.torch.runtime.environment import describe_environment
from ulprit.frontends.torch.runtime.host_state import HostState
from ulprit.frontends.torch.runtime.sites import Site
from ulprit.frontends.torch.runtime.tensors import describe, dtype_name, tensors_in
from ulprit.report.environment import rank
from ulprit.report.findings import Finding, Where
from ulprit.report.ledger import NO_CHECK_NEEDED, Ledger, Method, Tally
from ulprit.report.source_lines import shown_path, where
from ulprit.rules.rule import Reference
from ulprit.settings import Effort, Response, Selection
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

MOST_INPUTS_SHOWN = 8
SKIPPED = Judgement.unchecked(Kind.SKIPPED, "left out by --only or --skip")


@dataclass
class Event:
    """One op on its way through the watcher."""

    op: str
    device: torch.device
    site: Site
    arguments: dict[str, Any]
    defaults: dict[str, Any] = field(default_factory=dict)
    host: HostState = field(default_factory=HostState.current)
    judgement: Judgement = field(default=Judgement(Verdict.UNCHECKED))
    reference: Reference | None = None
    seconds: float = 0.0  # that the op and its check took
    healed: set[Kind] = field(default_factory=set)
    method: Method | None = None
    missable: float | None = None
    memory_problem: Problem | None = None  # that its result shows by its address
    is_autocast: bool = field(default_factory=hooks.is_autocasting)  # inside its kernel
    is_recorded: bool = False

    def fail(self, failure: Judgement) -> None:
        """A failure of the check takes away a pass, and never a finding."""
        self.judgement = Judgement.combine([self.judgement, failure])

    @property
    def is_at_fault(self) -> bool:
        return any(problem.is_a_fault for problem in self.judgement.problems)

    @property
    def options(self) -> dict[str, Any]:
        """The plain arguments that the program has set."""

        def is_plain(value: object) -> bool:
            items = value if isinstance(value, list) and 0 < len(value) <= MOST_INPUTS_SHOWN else [value]
            return all(isinstance(item, int | float | complex | str) for item in items)

        return {
            name: value
            for name, value in self.arguments.items()
            if is_plain(value) and value != self.defaults.get(name)
        }

    def key(self, problem: Problem, root: Path) -> Hashable:
        """Equal for the problems that are folded into one entry of a ledger."""
        file, line = self.site.line
        origin = problem.culprit or self.op, str(self.device), shown_path(file, root), line
        return origin, problem.verdict, problem.kind, problem.kind in self.healed, problem.is_a_doubt


class Recorder:
    def __init__(
        self,
        ledger: Ledger,
        selection: Selection,
        effort: Effort,
        response: Response,
        root: Path,
        ledger_after_fork: Callable[[], Ledger] | None,
    ) -> None:
        self.ledger, self.root, self._ledger_after_fork = ledger, root, ledger_after_fork
        self.effort, self.response = effort, response
        self.wants = cache(selection.includes)
        self.calls: CallList | None = None
        self._devices: list[torch.device] = []

    @property
    def follows_processes(self) -> bool:
        return self._ledger_after_fork is not None

    def continue_in_child(self) -> bool:
        """After a fork: start a ledger of this process's own, if anyone will read it."""
        self.calls = None
        with suppress(OSError):  # the run is over, and its journals are gone
            if self._ledger_after_fork is not None:
                self.ledger, self._devices = self._ledger_after_fork(), []
                return True
        return False

    def count_unneeded(self) -> None:
        self.ledger.count(NO_CHECK_NEEDED, lambda: NO_CHECK_NEEDED)

    def count_left_out(self, op: str, device: torch.device) -> None:
        self.ledger.count((op, device), lambda: Tally(op, str(device), "", 0, Verdict.UNCHECKED, None, Method.SKIPPED))

    def record(self, event: Event) -> None:
        """Raises nothing. If the details cannot be had, the verdict is recorded without them."""
        try:
            self._record(event if self.wants(event.op) else replace(event, judgement=SKIPPED))
        except Exception as error:
            self._record_barely(event, Judgement.combine([event.judgement, failure_of(error)]))

    def _record_barely(self, event: Event, judgement: Judgement) -> None:
        origin = event.op, str(event.device)
        for each in judgement.problems:
            finding = Finding(each.verdict, each.kind, *origin, Where(*event.site.line), each.summary)
            self.record_finding(replace(finding, example=each.example, cause=each.cause))
        tally = Tally(*origin, *event.site.line, judgement.verdict)
        self.ledger.count(tally, lambda: tally)

    def _record(self, event: Event) -> None:
        (file, line), judgement, method = event.site.line, event.judgement, event.method
        if judgement.verdict is Verdict.UNCHECKED:
            method = Method.SKIPPED if any(each.kind is Kind.SKIPPED for each in judgement.problems) else None
        tally = Tally(
            event.op,
            str(event.device),
            shown_path(file, self.root),
            line,
            judgement.verdict,
            event.reference,
            method,
        )
        for problem in judgement.problems:  # first, so that no kill leaves a count without its finding
            self.ledger.count(event.key(problem, self.root), partial(self.finding, event, problem))
        self.ledger.count(tally, lambda: tally)
        with suppress(Exception):
            self._note_the_rest(event)

    def _note_the_rest(self, event: Event) -> None:
        judgement = event.judgement
        if event.missable is not None:
            self.ledger.note_missable(event.op, event.missable)
        elif judgement.verdict in (Verdict.EXACT, Verdict.ROUNDING):
            # Every correctly rounded result comes to a half, which would bury the ones that are really close.
            closeness = 0.0 if judgement.verdict is Verdict.EXACT else judgement.closeness
            self.ledger.note_closeness("ops", event.op, closeness)
            if (module := event.site.module_path()) is not None:
                self.ledger.note_closeness("modules", module, closeness)
        if event.device not in self._devices:
            self._devices.append(event.device)
            with event.host.restored():
                self.note_environment()

    def record_finding(self, finding: Finding) -> None:
        """For a finding about a call that has been counted already."""
        self.ledger.count((finding.origin, finding.verdict, finding.kind), lambda: finding)

    def note_environment(self) -> None:
        self.ledger.note_environment(describe_environment(dict.fromkeys([HOST, *self._devices])))

    def finding(self, event: Event, problem: Problem) -> Finding:
        site, own_rank = event.site, rank()
        inputs = [
            f"{name}{f'[{position}]' * isinstance(value, list | tuple)}: {describe(tensor)}"
            for name, value in event.arguments.items()
            for position, tensor in enumerate(tensors_in(value))
        ]
        if len(inputs) > MOST_INPUTS_SHOWN:
            inputs[MOST_INPUTS_SHOWN:] = [f"and {len(inputs) - MOST_INPUTS_SHOWN} more"]
        inputs += [f"{name}={value!r}" for name, value in event.options.items()]
        dtypes = {dtype_name(tensor.dtype) for tensor in tensors_in(event.arguments)}
        return Finding(
            problem.verdict,
            problem.kind,
            problem.culprit or event.op,
            str(event.device),
            where(site.line, self.root),
            problem.summary,
            module=site.module_path(),
            backward_of=site.backward_of,
            library=site.library_line and where(site.library_line, self.root),
            inputs=inputs,
            example=problem.example,
            evidence=problem.evidence,
            cause=problem.cause,
            bits_lost=problem.bits_lost,
            switches=switches.behind(problem.cause, event.op, event.device, dtypes, event.host),
            healed=int(problem.kind in event.healed) if self.response.heal and problem.is_a_fault else None,
            rank=own_rank,
            host=None if own_rank is None else platform.node(),
        )
