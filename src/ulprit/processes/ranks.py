"""Under torchrun every rank has a supervisor of its own, and rank 0 merges their reports."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ulprit.report.environment import rank
from ulprit.report.model import Report
from ulprit.report.storage import REPORT_FILE, load

# A supervisor rewrites its report all the time, so a running rank that is silent for this long is lost.
SILENCE_SECONDS = 10.0
# Ranks start at about the same time. An older report is from an earlier job.
START_SECONDS = 3.0
POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Ranks:
    own: int
    size: int
    started: float = field(default_factory=time.time)

    @staticmethod
    def current() -> Ranks | None:
        own = rank()
        return None if own is None else Ranks(own, int(os.environ["WORLD_SIZE"]))

    @staticmethod
    def folder(out: Path, number: int) -> Path:
        return out / f"rank-{number}"

    def gather(self, out: Path, in_a_hurry: Callable[[], bool]) -> dict[int, Report]:
        """The reports of the ranks that share this folder, once their programs have ended.

        Every rank waits, because torchrun stops all programs as soon as one rank exits with a finding.
        """
        deadline = None
        while True:
            reports, awaited = self._read(out)
            if deadline is None and in_a_hurry():
                deadline = time.time() + (START_SECONDS if self.own == 0 else 0)
            if not awaited or (deadline is not None and time.time() >= deadline):
                return reports
            time.sleep(POLL_SECONDS)

    def _read(self, out: Path) -> tuple[dict[int, Report], bool]:
        reports, awaited = {}, False
        for number in range(self.size):
            path = self.folder(out, number) / REPORT_FILE
            written = path.stat().st_mtime if path.exists() else 0.0
            is_current = written >= self.started - START_SECONDS
            if is_current:
                reports[number] = load(path)
            ending = reports[number].program if is_current else None
            if ending is None or ending.is_running:
                awaited = awaited or time.time() - max(written, self.started) < SILENCE_SECONDS
        return reports, awaited
