"""One check from its start to its end. Sessions may nest, and each sees every op in its span."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from ulprit.containment import signals
from ulprit.frontends.torch.calls.call_list import CallList
from ulprit.frontends.torch.calls.recorder import Recorder
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.host_state import HostState
from ulprit.frontends.torch.watcher import watcher
from ulprit.report.ledger import Ledger
from ulprit.session import blind_spots
from ulprit.settings import Effort, Response, Selection


class Session:
    """`root` is the folder to which file names are relative. With `ledger_after_fork`, forks are checked too."""

    def __init__(
        self,
        ledger: Ledger,
        selection: Selection,
        effort: Effort,
        response: Response,
        root: Path,
        ledger_after_fork: Callable[[], Ledger] | None = None,
    ) -> None:
        self._recorder = Recorder(ledger, selection, effort, response, root, ledger_after_fork)
        self._exits = ExitStack()

    def __enter__(self) -> None:
        watching = watcher()
        signals.intercept()
        if not watching.mode.is_active():
            self._exits.enter_context(watching.mode.pushed())
        watching.serve([*watching.recorders, self._recorder])
        self._recorder.ledger.before_reading = watching.settle
        watching.pipeline.checker.other_writers.note_threads()
        watching.notice_earlier_threads(self._recorder)

    def list_calls_in(self, file: Path) -> None:
        self._recorder.calls = CallList(file)

    def end_with_the_program(self) -> None:
        self.__exit__()
        with guarded(HostState.current()):
            watcher().pipeline.faults.finish_postponed(self._recorder)

    def __exit__(self, *exception: object) -> None:
        watching = watcher()
        with guarded(HostState.current(), partial(blind_spots.note, "following unwritten memory")):
            watching.pipeline.checker.unwritten.conclude(self._recorder)
        watching.serve([recorder for recorder in watching.recorders if recorder is not self._recorder])
        self._exits.close()
        with suppress(Exception):  # a device that has crashed cannot describe itself, and the earlier facts stand
            self._recorder.note_environment()
