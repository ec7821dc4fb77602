"""Passing signals on to the program, so that the supervisor outlives it and can report."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from contextlib import suppress
from types import FrameType

from ulprit.processes.children import end_with_parent

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
# It has these signals blocked, and says whether one has come. Schedulers signal a job's processes one after another.
_BYSTANDER = """
import os, signal, time
while asked := os.read(0, 1):
    time.sleep(0.05)
    has_come = asked[0] in signal.sigpending()
    if has_come:
        signal.sigwait(asked)
    os.write(1, bytes([has_come]))
"""


def _block_signals() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    end_with_parent()


class Relay:
    """The program has to get each signal once: a second Ctrl-C would interrupt its clean-up.

    A terminal, `timeout` or a scheduler signals the whole group of processes, and `kill PID` the supervisor alone.
    Another process of the group tells which it was.
    """

    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        self._child, self.asked_to_stop = child, False
        command, pipe = [sys.executable, "-I", "-S", "-c", _BYSTANDER], subprocess.PIPE
        self._bystander = subprocess.Popen(
            command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, preexec_fn=_block_signals
        )
        for number in FORWARDED:
            signal.signal(number, self._forward)

    def _forward(self, number: int, frame: FrameType | None) -> None:
        self.asked_to_stop = self.asked_to_stop or number not in (signal.SIGUSR1, signal.SIGUSR2)
        if not self._has_reached_the_program(number):
            self._child.send_signal(number)

    def _has_reached_the_program(self, number: int) -> bool:
        assert self._bystander.stdin is not None and self._bystander.stdout is not None
        with suppress(OSError, ValueError):  # one of the two has ended
            self._bystander.stdin.write(bytes([number]))
            return self._bystander.stdout.read(1) == b"\1" and os.getpgid(self._child.pid) == os.getpgrp()
        return False

    def close(self) -> None:
        with self._bystander:
            self._bystander.kill()
