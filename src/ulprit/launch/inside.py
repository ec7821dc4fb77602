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
from ulprit.settings import Selection

VARIABLE = "ULPRIT_RUN"


@dataclass(frozen=True)
class Instructions:
    """What the supervisor tells the program's processes, through their environment."""

    journals: str
    root: str
    only: list[str]
    skip: list[str]
    plugins: list[str]

    def as_variable(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}


def prepare() -> None:
    if VARIABLE in os.environ:
        instructions = Instructions(**json.loads(os.environ[VARIABLE]))
        after_import("torch", lambda: _start(instructions))


def _start(instructions: Instructions) -> None:
    for plugin in instructions.plugins:
        importlib.import_module(plugin)
    try:
        from ulprit.pytorch.session import Session

        def new_journal() -> Journal:
            return Journal(Path(instructions.journals))

        selection = Selection(instructions.only, instructions.skip)
        session = Session(new_journal(), selection, Path(instructions.root), ledger_after_fork=new_journal)
        session.__enter__()
    except Exception as error:
        print(f"ulprit: cannot check this process, which goes on unchecked: {error!r}", file=sys.stderr)
    else:
        atexit.register(session.__exit__)
