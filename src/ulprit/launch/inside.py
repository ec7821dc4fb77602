"""The part of `ulprit run` that lives in the checked processes."""

from __future__ import annotations

import atexit
import importlib
import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from ulprit.import_hook import after_import
from ulprit.report.journal import Journal
from ulprit.report.records import from_json
from ulprit.settings import RUN_VARIABLE, Effort, Response, Selection


@dataclass(frozen=True)
class Instructions:
    """What the supervisor tells the program's processes, through their environment."""

    journals: str
    root: str
    selection: Selection
    effort: Effort
    response: Response

    def as_variable(self) -> dict[str, str]:
        return {RUN_VARIABLE: json.dumps(asdict(self))}


def prepare() -> None:
    if RUN_VARIABLE in os.environ:
        instructions = from_json(Instructions, json.loads(os.environ[RUN_VARIABLE]))
        after_import("torch", lambda: _start(instructions))
        after_import("jax", lambda: _start_jax(instructions))


def _start_jax(instructions: Instructions) -> None:
    try:
        from ulprit.jaxprs.watcher import Session

        journal, root = Journal(Path(instructions.journals)), Path(instructions.root)
        Session(journal, instructions.selection, instructions.effort, instructions.response, root).__enter__()
    except Exception as error:
        print(f"ulprit: cannot check JAX in this process, which goes on unchecked: {error!r}", file=sys.stderr)


def _start(instructions: Instructions) -> None:
    for plugin in instructions.response.plugins:
        _import_plugin(plugin, instructions.root)
    try:
        from ulprit.pytorch.session import Session

        def new_journal() -> Journal:
            return Journal(Path(instructions.journals))

        session = Session(
            new_journal(),
            instructions.selection,
            instructions.effort,
            instructions.response,
            Path(instructions.root),
            new_journal,
        )
        session.__enter__()
    except Exception as error:
        print(f"ulprit: cannot check this process, which goes on unchecked: {error!r}", file=sys.stderr)
    else:
        atexit.register(session.end_with_the_program)


def _import_plugin(name: str, root: str) -> None:
    """It may lie where the command was typed, which is not on a script's search path."""
    sys.path.append(root)
    try:
        importlib.import_module(name)
    finally:
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(root))
