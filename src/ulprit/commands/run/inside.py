"""The part of `ulprit run` that lives in the checked processes."""

from __future__ import annotations

import atexit
import json
import multiprocessing
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from ulprit.containment.import_hook import import_plugins
from ulprit.frontends.installed import FRAMEWORKS, WATCHED, part_of
from ulprit.report.environment import rank
from ulprit.report.journal import Journal
from ulprit.report.records import from_json
from ulprit.report.storage import CALLS_FILE
from ulprit.session import blind_spots
from ulprit.settings import RUN_VARIABLE, Effort, Response, Selection

if TYPE_CHECKING:
    from ulprit.frontends.stored.log import Shadow
    from ulprit.session.session import Session


@dataclass(frozen=True)
class Instructions:
    """What the supervisor tells the program's processes, through their environment."""

    journals: str
    root: str
    selection: Selection
    effort: Effort
    response: Response
    out: str
    supervisor: int  # its process
    rank: int | None  # and its rank
    is_traced: bool
    has_a_shadow: bool = False

    def as_variable(self) -> dict[str, str]:
        return {RUN_VARIABLE: json.dumps(asdict(self))}


_FOR_GOOD = ExitStack()


def prepare() -> None:
    if RUN_VARIABLE in os.environ:
        instructions = from_json(Instructions, json.loads(os.environ[RUN_VARIABLE]))
        journal = cache(partial(Journal, Path(instructions.journals)))  # most processes never need one
        _FOR_GOOD.enter_context(blind_spots.listed_in(journal, Path(instructions.root)))
        session = cache(partial(_session, instructions))
        for framework in WATCHED:
            blind_spots.once_imported(framework, partial(_start, framework, instructions, session))
        shadow = cache(partial(_shadow, instructions))
        for framework in FRAMEWORKS if instructions.has_a_shadow else ():
            blind_spots.once_imported(framework, partial(_start_its_shadow, framework, shadow))


def _own_folder(instructions: Instructions) -> Path | None:
    """The program's main process has the report's folder, and a rank that it starts has one within that."""
    if os.getppid() == instructions.supervisor:
        return Path(instructions.out)
    own = rank()
    is_a_rank = own is not None and own != instructions.rank and multiprocessing.parent_process() is None
    return Path(instructions.out, f"rank-{own}") if is_a_rank else None


def _start_the_trace(instructions: Instructions) -> None:
    """Before a session starts, so that at exit it ends after them."""
    from ulprit.commands.probe.measure import measure
    from ulprit.session.trace.writer import Writer

    if instructions.is_traced and Writer.current is None and (folder := _own_folder(instructions)) is not None:
        with blind_spots.on_failure_of("tracing"):
            Writer.current = Writer(folder, Path(instructions.root))
            atexit.register(Writer.current.finish, lambda device: measure(device, in_threads=False)[0])


def _start(framework: str, instructions: Instructions, session: Callable[[], Session]) -> None:
    """The check ends before the framework's own exit handlers run."""
    from ulprit.session.guard import contained

    import_plugins(instructions.response.plugins, instructions.root)
    frontend, watching = part_of(framework, "watcher").frontend(), ExitStack()
    _start_the_trace(instructions)
    watching.enter_context(frontend.reporting_to(session()))

    @atexit.register
    def end() -> None:
        watching.close()
        with contained():
            session().finish_postponed()


def _shadow(instructions: Instructions) -> tuple[Shadow, ExitStack] | None:
    """With the stack on which the frameworks record."""
    from ulprit.frontends.stored.log import Shadow

    if (folder := _own_folder(instructions)) is None:
        return None
    return Shadow(folder, Path(instructions.root)), ExitStack()


def _start_its_shadow(framework: str, shadow: Callable[[], tuple[Shadow, ExitStack] | None]) -> None:
    """After its check, so that it lies above that, and ends before it."""
    from ulprit.frontends.stored.log import Log

    if (found := shadow()) is not None:
        found[1].enter_context(part_of(framework, "shadowed").recording(Log(found[0], framework)))
        atexit.register(_end_the_shadow, *found)


def _end_the_shadow(shadow: Shadow, recording: ExitStack) -> None:
    from ulprit.session.guard import contained

    with contained(on_failure=shadow.give_up):
        recording.close()
        shadow.finish()


def _session(instructions: Instructions) -> Session:
    from ulprit.session.session import Session

    settings, after_fork = (
        (instructions.selection, instructions.effort, instructions.response),
        partial(Journal, Path(instructions.journals)),
    )
    session = Session(after_fork(), *settings, Path(instructions.root), after_fork)
    session.calls_file = (folder := _own_folder(instructions)) and folder / CALLS_FILE
    return session
