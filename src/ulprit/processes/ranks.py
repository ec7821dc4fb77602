"""Under torchrun every rank has a supervisor, and they meet in the report's folder. The lowest that lives merges."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ulprit.errors import UsageError
from ulprit.report.environment import rank
from ulprit.report.model import Report
from ulprit.report.storage import REPORT_FILE, load

DONE, MERGED = ".ulprit-done", ".ulprit-merged"
# Chosen. A supervisor rewrites its report all the time, so a rank that is silent for long is lost.
SILENCE_SECONDS = 10.0
START_SECONDS = 3.0  # chosen: ranks start at about the same time, so an older file is from an earlier job
POLL_SECONDS = 0.2  # chosen: far below the other two


class Ranks:
    """`patience` is the time that a rank may take to give its first sign of life."""

    def __init__(self, own: int, out: Path, patience: float) -> None:
        self.own, self.size, self._out = own, int(os.environ["WORLD_SIZE"]), out.absolute()
        self.folder, self._started, self._patience = out / f"rank-{own}", time.time(), patience
        for marker in (self._file(own, DONE), out / MERGED):
            with suppress(OSError):  # claiming the folder says what is wrong with it
                marker.unlink()

    @staticmethod
    def meeting_in(out: Path, patience: float = SILENCE_SECONDS) -> Ranks | None:
        return None if (own := rank()) is None else Ranks(own, out, patience)

    def _file(self, number: int, name: str = REPORT_FILE) -> Path:
        return self._out / f"rank-{number}" / name

    def _written(self, file: Path) -> float | None:
        """None for a file of an earlier job."""
        with suppress(OSError):
            if (written := file.stat().st_mtime) >= self._started - START_SECONDS:
                return written
        return None

    def _lives(self, number: int, is_hurried: bool) -> bool:
        if (written := self._written(self._file(number))) is None:
            return not is_hurried and time.time() < self._started + self._patience
        return time.time() < written + SILENCE_SECONDS

    def show_life(self) -> None:
        with suppress(OSError):
            os.utime(self._file(self.own))

    def wait(self, is_hurried: Callable[[], bool], others_end_too: bool) -> bool:
        """Says whether this rank has to merge. No rank may exit before that is done, or torchrun would end the others.

        In a hurry it waits for none that has not started. Nor for the others, unless they are sure to end too: a
        program whose peer has failed may hang until torchrun ends it.
        """
        with suppress(OSError):
            self._file(self.own, DONE).touch()
        awaited, deadline = set(range(self.size)), float("inf")
        # An earlier merge gave this rank up, so it lacks this rank's later findings.
        while (self._written(self._out / MERGED) or -1.0) < (self._written(self._file(self.own, DONE)) or 0.0):
            self.show_life()
            leaves = is_hurried() and not others_end_too
            deadline = min(deadline, time.time() + START_SECONDS) if leaves else deadline
            if not any(self._lives(each, is_hurried()) for each in range(self.own)):
                awaited = {each for each in awaited if self._written(self._file(each, DONE)) is None} - {self.own}
                if time.time() > deadline or not any(self._lives(each, is_hurried()) for each in awaited):
                    return True
            elif leaves:
                break
            time.sleep(POLL_SECONDS)
        return False

    def reports(self) -> tuple[list[Report], list[int]]:
        """Also returns the ranks that have none."""
        found: dict[int, Report] = {}
        for number in (each for each in range(self.size) if self._written(self._file(each))):
            self.show_life()
            with suppress(UsageError):
                found[number] = load(self._file(number))
        return list(found.values()), sorted(set(range(self.size)) - found.keys())

    def release(self) -> None:
        with suppress(OSError):
            (self._out / MERGED).touch()
