"""Telling of a finding while the program still runs."""

from __future__ import annotations

from collections.abc import Iterable

from ulprit.containment import clock
from ulprit.report.findings import Finding
from ulprit.report.text import printable, say
from ulprit.verdicts import Verdict

SHORT_RUN = 30.0  # chosen: seconds in which the summary comes soon enough


class Announcer:
    def __init__(self, at_once: bool) -> None:
        self._start = clock.monotonic()
        self._silence = 0.0 if at_once else SHORT_RUN
        self._told: set[object] = set()
        self._early: list[Finding] = []

    def note(self, finding: Finding) -> None:
        """For a caller that has each finding once, and then calls `tick` now and then."""
        self._early.append(finding)
        self.tick()

    def tick(self) -> None:
        if self._early and clock.monotonic() - self._start >= self._silence:
            early, self._early = self._early, []
            self.update(early)

    def update(self, findings: Iterable[Finding]) -> None:
        elapsed = clock.monotonic() - self._start
        for each in findings if elapsed >= self._silence else ():
            key = each.op, each.device, each.kind
            if each.verdict is not Verdict.UNCHECKED and not each.ignored and key not in self._told:
                self._told.add(key)
                line = f"ulprit, after {elapsed:.0f} s: {each.verdict} in {each.op} on {each.device} at {each.where}"
                say(printable(f"{line}: {each.summary}."))
