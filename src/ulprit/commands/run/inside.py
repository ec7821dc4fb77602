"""The part of `ulprit run` that lives in the checked processes."""

from __future__ import annotations

import atexit
import json
import multiprocessing
import os
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path

from ulprit.containment.import_hook import import_plugins
from ulprit.report.environment import rank
from ulprit.report.journal import Journal
from ulprit.report.records import from_json
from ulprit.report.storage import CALLS_FILE
from ulprit.session import blind_spots
from ulprit.settings import RUN_VARIABLE, Effort, Response, Selection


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

    def as_variable(self) -> dict[str, str]:
        return {RUN_VARIABLE: json.dumps(asdict(self))}


_FOR_GOOD = ExitStack()


def prepare() -> None:
    if RUN_VARIABLE in os.environ:
        instructions = from_json(Instructions, json.loads(os.environ[RUN_VARIABLE]))
        journal = cache(partial(Journal, Path(instructions.journals)))  # most processes never need one
        _FOR_GOOD.enter_context(blind_spots.listed_in(journal, Path(instructions.root)))
        blind_spots.once_imported("torch", lambda: _start(instructions))
        blind_spots.once_imported("jax", lambda: _start_jax(instructions))


def _own_folder(instructions: Instructions) -> Path | None:
    """The program's main process has the report's folder, and a rank that it starts has one within that."""
    if os.getppid() == instructions.supervisor:
        return Path(instructions.out)
    own = rank()
    is_a_rank = own is not None and own != instructions.rank and multiprocessing.parent_process() is None
    return Path(instructions.out, f"rank-{own}") if is_a_rank else None


def _start_the_trace(instructions: Instructions) -> None:
    """Before a session starts, so that at exit it ends after them."""
    from ulprit.session.trace.writer import Writer

    if instructions.is_traced and Writer.current is None and (folder := _own_folder(instructions)) is not None:
        with blind_spots.on_failure_of("tracing"):
            Writer.current = Writer(folder, Path(instructions.root))
            atexit.register(Writer.current.finish, with_probes=True)


def _start_jax(instructions: Instructions) -> None:
    from ulprit.frontends.jax.watcher import Session

    journal, root = Journal(Path(instructions.journals)), Path(instructions.root)
    session = Session(journal, instructions.selection, instructions.effort, instructions.response, root)
    _start_the_trace(instructions)
    session.__enter__()
    atexit.register(session.__exit__)


def _start(instructions: Instructions) -> None:
    import_plugins(instructions.response.plugins, instructions.root)
    from ulprit.frontends.torch.session import Session

    new_journal = partial(Journal, Path(instructions.journals))
    settings = instructions.selection, instructions.effort, instructions.response
    session = Session(new_journal(), *settings, Path(instructions.root), new_journal)
    _start_the_trace(instructions)
    if (folder := _own_folder(instructions)) is not None:
        session.list_calls_in(folder / CALLS_FILE)
    session.__enter__()
    atexit.register(session.end_with_the_program)
