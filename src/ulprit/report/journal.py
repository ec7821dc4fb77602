"""A ledger that is kept in files as it changes, so that it survives any end of its process.

NAME.entries has a JSON line for each new entry. NAME.counts starts with the name of the op that is
executing, followed by one 64-bit count for each entry, updated in place. Attachments are files beside them.
"""

from __future__ import annotations

import json
import os
import struct
import uuid
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ulprit.report.findings import Finding
from ulprit.report.ledger import Ledger, Method, Tally
from ulprit.report.records import from_json
from ulprit.verdicts import Verdict

HEADER = struct.Struct("256s")
COUNT = struct.Struct("<q")


class Journal(Ledger):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._slots: dict[Hashable, int] = {}
        name = f"{os.getpid()}-{uuid.uuid4().hex}"
        self._counts = os.open(folder / f"{name}.counts", os.O_WRONLY | os.O_CREAT, 0o600)
        self._entries = os.open(folder / f"{name}.entries", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def note_environment(self, environment: dict[str, Any]) -> None:
        super().note_environment(environment)
        self._append({"environment": environment})

    def amend(self, key: Hashable, finding: Finding) -> None:
        super().amend(key, finding)
        self._append({"slot": self._slots[key], "finding": asdict(finding)})

    def attach(self, name: str, contents: bytes) -> None:
        with suppress(OSError):
            (self._folder / name).write_bytes(contents)
            self._append({"attachment": name})

    def note_closeness(self, table: str, name: str, ratio: float) -> bool:
        if is_peak := super().note_closeness(table, name, ratio):
            self._append({"closeness": [table, name, ratio]})
        return is_peak

    def note_missable(self, op: str, error: float) -> bool:
        if is_peak := super().note_missable(op, error):
            self._append({"missable": [op, error]})
        return is_peak

    def note_running(self, op: str) -> None:
        self._overwrite(HEADER.pack(op.encode()), 0)

    def _counted(self, key: Hashable) -> None:
        is_new = key not in self._slots
        slot = self._slots.setdefault(key, len(self._slots))
        self._overwrite(COUNT.pack(self.counts[key]), HEADER.size + slot * COUNT.size)
        if is_new:
            entry = self.entries[key]
            self._append(
                {
                    "slot": slot,
                    **({"tally": entry} if isinstance(entry, Tally) else {"finding": asdict(entry)}),
                }
            )

    # A full disk must not end the checked program.
    def _overwrite(self, data: bytes, offset: int) -> None:
        with suppress(OSError):
            os.pwrite(self._counts, data, offset)

    def _append(self, record: dict[str, Any]) -> None:
        with suppress(OSError):
            os.write(self._entries, json.dumps(record).encode() + b"\n")


class GrowingFile:
    """JSON lines that another process appends."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0

    def new_records(self) -> list[Any]:
        with self._path.open("rb") as file:
            file.seek(self._position)
            lines = [line for line in file if line.endswith(b"\n")]  # the last may be half written
        self._position += sum(map(len, lines))
        return list(map(json.loads, lines))


class JournalReader(Ledger):
    """Follows another process's journal."""

    def __init__(self, entries: Path) -> None:
        super().__init__()
        self._path, self._lines = entries, GrowingFile(entries)
        self.pid = int(entries.stem.partition("-")[0])
        self.running = ""

    def catch_up(self) -> None:
        for record in self._lines.new_records():
            if "environment" in record:
                self.environment = record["environment"]
            elif "closeness" in record:
                self.note_closeness(*record["closeness"])
            elif "missable" in record:
                self.note_missable(*record["missable"])
            elif "attachment" in record:
                self.attachments[record["attachment"]] = self._path.with_name(record["attachment"])
            elif "finding" in record:
                self.entries[record["slot"]] = from_json(Finding, record["finding"])
            else:
                tally = Tally(*record["tally"])
                verdict, method = tally.verdict and Verdict(tally.verdict), tally.method and Method(tally.method)
                self.entries[record["slot"]] = tally._replace(verdict=verdict, method=method)
        data = self._path.with_suffix(".counts").read_bytes()
        self.running = data[: HEADER.size].rstrip(b"\0").decode()
        for slot, (count,) in enumerate(COUNT.iter_unpack(data[HEADER.size :])):
            self.counts[slot] = count
