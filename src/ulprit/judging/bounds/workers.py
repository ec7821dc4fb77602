"""Sharing the host's cores with the checked program, which waits while its op is judged."""

from __future__ import annotations

import _thread
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import numpy as np
import threadpoolctl

Item = TypeVar("Item")
MOST_CORES = 8  # chosen: the program may need the others


@cache
def _own_blas() -> list[Any]:
    """The OpenBLAS that NumPy and SciPy bring. A framework's own is left alone, or its results could change."""
    libraries = threadpoolctl.ThreadpoolController().select(internal_api="openblas").lib_controllers
    return [each for each in libraries if "/numpy" in each.filepath or "/scipy" in each.filepath]


@contextmanager
def single_threaded_blas(is_wanted: bool = True) -> Iterator[None]:
    """OpenBLAS's threads spin for long after each call, on the cores that the program's next op needs."""
    counts = [(library, library.num_threads) for library in _own_blas()] if is_wanted else []
    for library, _ in counts:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library, count in counts:
            library.set_num_threads(count)


def on_all_cores(work: Callable[[Item], None], items: Sequence[Item], cores: int) -> None:
    """The threads are not `threading`'s and end with the work, so the program neither sees them nor forks them."""
    waiting = list(reversed(items))

    def serve() -> None:
        try:
            with np.errstate(all="ignore"):
                while (item := _taken(waiting)) is not None:
                    work(item)
        finally:
            waiting.clear()

    def help_out(outcome: Future[None]) -> None:
        try:
            serve()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    helpers: list[Future[None]] = []
    with single_threaded_blas(len(items) > 1):
        try:
            with suppress(RuntimeError):  # no more threads are to be had
                for _ in range(min(cores, len(items)) - 1):
                    outcome: Future[None] = Future()
                    _thread.start_new_thread(help_out, (outcome,))
                    helpers.append(outcome)
            serve()
        finally:
            wait(helpers)
    for outcome in helpers:
        outcome.result()


def _taken(waiting: list[Item]) -> Item | None:
    try:
        return waiting.pop()
    except IndexError:
        return None
