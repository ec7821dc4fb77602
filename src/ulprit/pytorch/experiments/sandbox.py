"""A forked copy of the process, for trials on the CPU: a changed call may crash a kernel, or hang it."""

from __future__ import annotations

import faulthandler
import gc
import multiprocessing
import os
import resource
import signal
import time
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from ulprit.pytorch import hooks

GRACE_SECONDS = 1.0  # for the run that is under way at the deadline


class Sandbox:
    """Calls methods of the copy of `target`. It never touches an accelerator, which would not survive the fork."""

    def __init__(self, target: object) -> None:
        self._target = target
        self._child: tuple[int, Connection] | None = None

    def call(self, deadline: float, method: str, *args: Any) -> Any:
        """The method's result, or None if it raised, crashed or overran. The next call then gets a new copy."""
        with suppress(OSError, EOFError):
            _, connection = self._child = self._child or self._fork()
            connection.send((method, args))
            if connection.poll(max(0.0, deadline - time.monotonic()) + GRACE_SECONDS):
                return connection.recv()
        self.close()
        return None

    def close(self) -> None:
        if self._child is not None:
            (pid, connection), self._child = self._child, None
            connection.close()
            with suppress(ProcessLookupError, ChildProcessError):  # the program may reap children itself
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _fork(self) -> tuple[int, Connection]:
        ours, theirs = multiprocessing.Pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about forking a program that has threads
            pid = os.fork()
        if pid == 0:
            self._live(ours, theirs)
        theirs.close()
        return pid, ours

    def _live(self, parents_end: Connection, connection: Connection) -> NoReturn:
        """Nothing of the program's may run here: no finalizer, signal handler, exit handler or flush."""
        try:
            gc.freeze()
            parents_end.close()
            for number in signal.valid_signals():
                if callable(signal.getsignal(number)):
                    signal.signal(number, signal.SIG_DFL)
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            silence = os.open(os.devnull, os.O_WRONLY)
            for stream in (1, 2):
                os.dup2(silence, stream)
            # The forking thread's OpenMP team did not survive, and a new thread gets a team of its own.
            hooks.in_clean_thread(lambda: self._serve(connection))
        finally:
            os._exit(0)

    def _serve(self, connection: Connection) -> None:
        while True:
            method, args = connection.recv()
            try:
                result = getattr(self._target, method)(*args)
            except Exception:
                result = None
            connection.send(result)
