"""Passing signals on to the program, so that the supervisor outlives it and can report."""

from __future__ import annotations

import os
import signal
import subprocess
from pathlib import Path
from types import FrameType

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class Relay:
    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        self._child = child
        self.asked_to_stop = False
        for number in FORWARDED:
            signal.signal(number, self._forward)

    def _forward(self, number: int, frame: FrameType | None) -> None:
        self.asked_to_stop = self.asked_to_stop or number not in (signal.SIGUSR1, signal.SIGUSR2)
        # A terminal sends Ctrl-C to the program too, and a second one would interrupt its clean-up.
        if not (number in (signal.SIGINT, signal.SIGQUIT) and _in_the_foreground()):
            self._child.send_signal(number)


def _in_the_foreground() -> bool:
    try:
        with Path(os.ctermid()).open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
