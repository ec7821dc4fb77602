"""Reading the journals of a program's processes from outside."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from ulprit.report.diagnosis import Diagnosis
from ulprit.report.findings import Where
from ulprit.report.journal import INTACT, JournalReader, note_loss
from ulprit.report.ledger import Ledger
from ulprit.report.recording import record
from ulprit.verdicts import Judgement


class Journals:
    """The journals of all of the program's processes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._readers: dict[Path, JournalReader] = {}
        (folder / INTACT).touch()

    def read(self, main_pid: int) -> list[JournalReader]:
        with suppress(OSError):
            os.utime(self._folder / INTACT)  # or it would be cleared away during a long job
        for path in self._folder.glob("*.entries"):
            self._readers.setdefault(path, JournalReader(path))
        for reader in self._readers.values():
            try:
                reader.catch_up()
            except (OSError, ValueError):
                note_loss(self._folder)
        return sorted(self._readers.values(), key=lambda reader: (reader.pid != main_pid, reader.pid))

    def losses(self) -> list[Ledger]:
        if (self._folder / INTACT).exists():
            return []
        ledger, place = Ledger(), Where(str(self._folder.parent), 0)
        reason = "records were lost: this folder was full or was cleared. Set TMPDIR to another one"
        record(ledger, ("keeping records", "", place), Judgement.failed(reason), lambda _: Diagnosis())
        return [ledger]
