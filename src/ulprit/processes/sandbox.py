"""Other processes for trials to run in. A faulty kernel is the likeliest to crash or hang on a changed call."""

from __future__ import annotations

import faulthandler
import gc
import importlib
import multiprocessing
import os
import resource
import signal
import stat
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from ulprit.containment import clock
from ulprit.containment.quiet import Silenced
from ulprit.containment.threads import in_new_thread
from ulprit.processes.children import end_with_parent, start_python

GRACE_SECONDS = 1.0  # chosen: for the run that is under way at the deadline
ORDINARY_DEVICES = frozenset({1, 4, 5, *range(136, 144)})  # Linux's major numbers of /dev/null, terminals and the like


class Sandbox:
    """Calls methods of a copy of `target` in a child process, which is replaced whenever it has died."""

    def __init__(self, target: object) -> None:
        self._target = target
        self.has_crashed = False  # in the latest call
        self._child: tuple[Connection, Callable[[], None]] | None = None

    def call(self, deadline: float, method: str, *args: Any) -> Any:
        """The method's result, or None if it raised, crashed or overran."""
        self.has_crashed = False
        with suppress(OSError, EOFError):
            if self._child is None:
                ours, theirs = multiprocessing.Pipe()
                with theirs:
                    self._child = ours, self._start(ours, theirs)
                self._introduce(ours)
            connection = self._child[0]
            connection.send((method, args))
            if connection.poll(max(0.0, deadline - clock.monotonic()) + GRACE_SECONDS):
                self.has_crashed = True  # unless an answer follows
                result, self.has_crashed = connection.recv(), False
                return result
        self.close()
        return None

    def close(self) -> None:
        if self._child is not None:
            (connection, end), self._child = self._child, None
            connection.close()
            end()

    def _start(self, ours: Connection, theirs: Connection) -> Callable[[], None]:
        """Returns what ends the child."""
        raise NotImplementedError

    def _introduce(self, connection: Connection) -> None:
        """For a child that does not know the target yet."""


class Fork(Sandbox):
    """Starts at once and has every kernel that the program has, but must not touch a driver's device."""

    def _start(self, ours: Connection, theirs: Connection) -> Callable[[], None]:
        with Silenced():  # about forking a program that has threads
            pid = os.fork()
        if pid == 0:
            self._live(ours, theirs)

        def end() -> None:
            with suppress(ProcessLookupError, ChildProcessError):  # the program may reap children itself
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

        return end

    def _live(self, parents_end: Connection, connection: Connection) -> NoReturn:
        """Nothing of the program's may run here: no finalizer, signal handler, exit handler or flush."""
        try:
            gc.freeze()
            parents_end.close()
            for number in signal.valid_signals():
                if callable(signal.getsignal(number)):
                    signal.signal(number, signal.SIG_DFL)
            faulthandler.disable()
            silence = os.open(os.devnull, os.O_WRONLY)
            for stream in (1, 2):
                os.dup2(silence, stream)
            # The forking thread's OpenMP team did not survive, and a new thread gets a team of its own.
            in_new_thread(lambda: _serve(connection, self._target))
        finally:
            os._exit(0)


class Fresh(Sandbox):
    """A new Python that imports the plug-ins and opens the device anew. The target has to pickle."""

    def __init__(self, target: object, imports: Sequence[str], variables: Mapping[str, str]) -> None:
        super().__init__(target)
        self._imports, self._variables = imports, variables

    def _start(self, ours: Connection, theirs: Connection) -> Callable[[], None]:
        arguments, nowhere = ["-m", __name__, str(theirs.fileno()), *self._imports], subprocess.DEVNULL
        path = [str(entry) or "." for entry in sys.path]
        process = start_python(
            arguments, path, self._variables, pass_fds=[theirs.fileno()], stdout=nowhere, stderr=nowhere
        )

        def end() -> None:
            process.kill()
            process.wait()

        return end

    def _introduce(self, connection: Connection) -> None:
        connection.send(self._target)


def holds_a_driver() -> bool:
    """Whether this process may have a device file open. A fork would share the driver's state with it."""
    folder = Path("/proc/self/fd")
    for descriptor in list(folder.iterdir()) if folder.exists() else ():
        with suppress(OSError):
            facts = descriptor.stat()
            if stat.S_ISCHR(facts.st_mode) and os.major(facts.st_rdev) not in ORDINARY_DEVICES:
                return True
    return not folder.exists()


def _serve(connection: Connection, target: object) -> None:
    end_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        method, args = connection.recv()
        try:
            result = getattr(target, method)(*args)
        except Exception:
            result = None
        connection.send(result)


if __name__ == "__main__":
    _connection = Connection(int(sys.argv[1]))
    for _plugin in sys.argv[2:]:
        importlib.import_module(_plugin)
    _serve(_connection, _connection.recv())
