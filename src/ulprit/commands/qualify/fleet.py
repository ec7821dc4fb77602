"""Under torchrun, the ranks meet in the report's folder. Any of them may die, so the lowest that lives merges."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ulprit.errors import UsageError
from ulprit.processes.ranks import POLL_SECONDS, SILENCE_SECONDS, START_SECONDS, Ranks
from ulprit.report.model import Report
from ulprit.report.storage import REPORT_FILE, load

DONE, MERGED = ".ulprit-done", ".ulprit-merged"
LATE_START = 60.0  # seconds that a rank may take to give its first sign of life


class Fleet:
    def __init__(self, ranks: Ranks, out: Path) -> None:
        self._ranks, self._out = ranks, out
        for marker in (self._file(ranks.own, DONE), out / MERGED):
            marker.unlink(missing_ok=True)

    def _file(self, number: int, name: str = REPORT_FILE) -> Path:
        return self._ranks.folder(self._out, number) / name

    def _written(self, file: Path) -> float | None:
        """None for a file of an earlier job."""
        with suppress(OSError):
            if (written := file.stat().st_mtime) >= self._ranks.started - START_SECONDS:
                return written
        return None

    def _lives(self, number: int, is_hurried: bool) -> bool:
        if (written := self._written(self._file(number))) is None:
            return not is_hurried and time.time() < self._ranks.started + LATE_START
        return time.time() < written + SILENCE_SECONDS

    def show_life(self) -> None:
        with suppress(OSError):
            os.utime(self._file(self._ranks.own))

    def wait_for_the_others(self, is_hurried: Callable[[], bool]) -> bool:
        """Says whether this rank has to merge. No rank may exit before, or torchrun would end the others."""
        self._file(self._ranks.own, DONE).touch()
        awaited = set(range(self._ranks.size))
        while self._written(self._out / MERGED) is None:
            self.show_life()
            if not any(self._lives(each, is_hurried()) for each in range(self._ranks.own)):
                awaited = {each for each in awaited if self._written(self._file(each, DONE)) is None}
                if not any(self._lives(each, is_hurried()) for each in awaited):
                    return True
            time.sleep(POLL_SECONDS)
        return False

    def reports(self) -> tuple[list[Report], list[int]]:
        """Also returns the ranks that have none."""
        found: dict[int, Report] = {}
        for number in (each for each in range(self._ranks.size) if self._written(self._file(each))):
            self.show_life()
            with suppress(UsageError):
                found[number] = load(self._file(number))
        return list(found.values()), sorted(set(range(self._ranks.size)) - found.keys())

    def release(self) -> None:
        (self._out / MERGED).touch()
