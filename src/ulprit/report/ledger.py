"""One process's running counts. Its size follows the program's call sites, not its number of calls."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

from ulprit.report.answer import Answer
from ulprit.report.findings import Finding
from ulprit.report.sections import Section
from ulprit.verdicts import Verdict, Word


class Method(Word):
    """How a call was looked at."""

    FULL = "full"  # every element, on the host
    SAMPLE = "sample"  # some parts, on the host
    CHECKSUM = "checksum"
    REPEAT = "repeat"
    EAGER = "eager"  # a compiled graph beside its eager run
    BETWEEN = "between"  # not looked at itself: other calls of its signature were screened
    CONTRACTS = "contracts"  # only that it leaves its inputs alone
    SKIPPED = "skipped"


class Tally(NamedTuple):
    """Calls that ended alike. `reference` says what they were compared with."""

    op: str
    device: str
    file: str
    line: int
    verdict: Verdict | None  # None for views and allocations, which need no check
    reference: str | None = None
    method: Method | None = None


NO_CHECK_NEEDED = Tally("", "", "", 0, None)


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[Hashable, Tally | Finding] = {}
        self.counts: Counter[Hashable] = Counter()
        self.environment: dict[str, Any] = {}
        # The largest error over allowance among the calls that passed, for "ops" and for "modules".
        self.closeness: dict[str, dict[str, float]] = {"ops": {}, "modules": {}}
        # By op, the largest error in one element that its screen would have let through.
        self.missable: dict[str, float] = {}
        self.sections: list[Section] = []
        self.answer = Answer()
        self.before_reading: Callable[[], None] = lambda: None
        self.on_finding: Callable[[Finding], None] = lambda finding: None
        self.on_count: Callable[[], None] = lambda: None
        self.attachments: dict[str, bytes | Path] = {}
        self._lock = threading.RLock()

    def count(self, key: Hashable, describe: Callable[[], Tally | Finding], times: int = 1) -> None:
        """Count more of `key`. Only the first is described."""
        with self._lock:
            if key not in self.entries:
                entry = self.entries[key] = describe()
                if isinstance(entry, Finding):
                    self.on_finding(entry)
            self.counts[key] += times
            self._counted(key)
            self.on_count()

    def amend(self, key: Hashable, finding: Finding) -> None:
        with self._lock:
            self.entries[key] = finding

    def retract(self, key: Hashable) -> None:
        """One call, which has been counted under another key since."""
        with self._lock:
            self.counts[key] -= 1
            self._counted(key)

    def attach(self, name: str, contents: bytes) -> None:
        self.attachments[name] = contents

    def note_closeness(self, table: str, name: str, ratio: float) -> bool:
        """Says whether this is a new peak."""
        peaks, ratio = self.closeness[table], round(ratio, 3)
        is_peak = ratio > peaks.get(name, -1.0)
        if is_peak:
            peaks[name] = ratio
        return is_peak

    def note_missable(self, op: str, error: float) -> bool:
        """Says whether this is a new peak."""
        is_peak = error > self.missable.get(op, -1.0)
        if is_peak:
            self.missable[op] = error
        return is_peak

    def counted(self) -> list[tuple[Tally | Finding, int]]:
        self.before_reading()
        with self._lock:
            return [
                (entry, self.counts[key])
                for key, entry in self.entries.items()
                if self.counts[key] or isinstance(entry, Tally)
            ]

    def note_environment(self, environment: dict[str, Any]) -> None:
        self.environment = environment

    def note_running(self, op: str) -> None:
        """Say which op is executing now, or "" for none. Only a ledger that outlives its process keeps it."""

    def _counted(self, key: Hashable) -> None:
        """For ledgers that are also kept elsewhere."""
