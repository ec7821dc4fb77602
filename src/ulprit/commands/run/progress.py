"""A status line for long runs, on a terminal only."""

from __future__ import annotations

import math
import shutil
import sys

from ulprit.containment import clock
from ulprit.report.model import Report
from ulprit.report.text import plural, printable, say
from ulprit.verdicts import Verdict

FIRST_AFTER = 5.0  # chosen: seconds
LONGEST_PAUSE = 120.0  # chosen: seconds between two status lines


class Progress:
    """The program shares the terminal, so each status is a line of its own, and they come ever more rarely."""

    def __init__(self) -> None:
        self._start = clock.monotonic()
        self._next = FIRST_AFTER
        self._shown = (0, 0)
        self._work, self._stalls_at = (0, ""), math.inf

    def _has_stalled(self, checked: int, running: str, elapsed: float) -> bool:
        """True once, when one piece of work has gone on for a while."""
        if self._work != (checked, running):
            self._work, self._stalls_at = (checked, running), elapsed + FIRST_AFTER
        if not running or elapsed < self._stalls_at:
            return False
        self._stalls_at = math.inf
        return True

    def update(self, report: Report, running: str) -> None:
        elapsed = clock.monotonic() - self._start
        if sys.stderr is None or not sys.stderr.isatty() or elapsed < FIRST_AFTER:
            return
        checked = report.coverage.checked
        bugs = [finding for finding in report.findings if finding.verdict is Verdict.BUG and not finding.ignored]
        has_stalled = self._has_stalled(checked, running, elapsed)
        if len(bugs) == self._shown[1] and (elapsed < self._next or checked == self._shown[0]) and not has_stalled:
            return
        self._next, self._shown = elapsed + min(elapsed, LONGEST_PAUSE), (checked, len(bugs))
        state = f"BUG in {bugs[-1].op} at {bugs[-1].where}" if bugs else "no bug so far"
        state = f"waiting for {running}" if has_stalled else state
        line = printable(f"ulprit: {elapsed:.0f} s, {plural(checked, 'call')} checked, {state}")
        say(line[: max(shutil.get_terminal_size().columns, 80)])
