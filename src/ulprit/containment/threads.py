"""Work in a thread of the checker's own."""

from __future__ import annotations

import _thread
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ulprit.containment.quiet import Silenced

Result = TypeVar("Result")


def in_new_thread(work: Callable[[], Result]) -> Result:
    """The thread is not one of `threading`'s, so no hook is installed in it and the program cannot list it."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            with Silenced():
                result = work()
            outcome.set_result(result)
        except Exception as error:
            outcome.set_exception(error)

    _thread.start_new_thread(run, ())
    return outcome.result()
