"""One process's running counts. Its size follows the program's call sites, not its number of calls."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ulprit.report.findings import Finding
from ulprit.verdicts import Verdict


class Tally(NamedTuple):
    """Calls that ended alike. `reference` says what they were compared with."""

    op: str
    device: str
    file: str
    line: int
    verdict: Verdict | None  # None for views and allocations, which need no check
    reference: str | None = None


NO_CHECK_NEEDED = Tally("", "", "", 0, None)


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[Hashable, Tally | Finding] = {}
        self.counts: Counter[Hashable] = Counter()
        self.environment: dict[str, Any] = {}
        self._lock = threading.RLock()

    def count(self, key: Hashable, describe: Callable[[], Tally | Finding]) -> None:
        """Count one more of `key`. Only the first is described."""
        with self._lock:
            if key not in self.entries:
                self.entries[key] = describe()
            self.counts[key] += 1
            self._counted(key)

    def counted(self) -> list[tuple[Tally | Finding, int]]:
        with self._lock:
            return [(entry, self.counts[key]) for key, entry in self.entries.items()]

    def note_environment(self, environment: dict[str, Any]) -> None:
        self.environment = environment

    def note_running(self, op: str) -> None:
        """Say which op is executing now, or "" for none. Only a ledger that outlives its process keeps it."""

    def _counted(self, key: Hashable) -> None:
        """For ledgers that are also kept elsewhere."""
