"""A ledger that is kept in files as it changes, so that it survives any end of its process.

NAME.entries has a JSON line for each new entry. NAME.counts starts with the name of the op that is
executing, followed by one 64-bit count for each entry, updated in place. Attachments are files beside them.
A process that cannot write its records removes the file `intact`, which takes no space.
"""

from __future__ import annotations

import json
import os
import struct
import uuid
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import asdict
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from ulprit.containment.files import AppendedFile, OwnFile
from ulprit.report.findings import Finding
from ulprit.report.ledger import Ledger, Method, Tally
from ulprit.report.records import from_json
from ulprit.report.text import printable, say
from ulprit.verdicts import Verdict

HEADER = struct.Struct("256s")
COUNT = struct.Struct("<q")
RETRACTED = 2**63 - 1  # chosen: in place of a count that is back at zero, which would look unwritten
INTACT = "intact"


def note_loss(folder: Path) -> None:
    with suppress(OSError):
        (folder / INTACT).unlink()


class Journal(Ledger):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._slots: dict[Hashable, int] = {}
        self._unwritten = b""
        name = f"{os.getpid()}-{uuid.uuid4().hex}"
        try:
            self._counts = OwnFile(folder / f"{name}.counts", mode=0o600)
            self._entries = AppendedFile(folder / f"{name}.entries", mode=0o600)
        except OSError:
            note_loss(folder)
            raise
        self._pid = os.getpid()

    def count(self, key: Hashable, describe: Callable[[], Tally | Finding], times: int = 1) -> None:
        if self._pid != os.getpid():  # a fork must not write over its parent's records
            Journal.__init__(self, self._folder)
        super().count(key, describe, times)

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
        slot = self._slots.get(key, len(self._slots))
        self._overwrite(
            COUNT.pack(self.counts[key] or RETRACTED * isinstance(self.entries[key], Finding)),
            HEADER.size + slot * COUNT.size,
        )
        if key not in self._slots:
            entry = self.entries[key]
            self._append(
                {"slot": slot, **({"tally": entry} if isinstance(entry, Tally) else {"finding": asdict(entry)})}
            )
            self._slots[key] = slot
            if self._unwritten and isinstance(entry, Finding) and entry.verdict is not Verdict.UNCHECKED:
                place = f"{entry.verdict} in {entry.op} on {entry.device} at {entry.where}"
                say(printable(f"ulprit, unable to keep records: {place}: {entry.summary}."))
        elif self._unwritten:
            self._flush()

    # A full disk must not end the checked program.
    def _overwrite(self, data: bytes, offset: int) -> None:
        if self._pid != os.getpid():
            return
        try:
            self._counts.write(data, offset)
        except OSError:
            note_loss(self._folder)

    def _append(self, record: dict[str, Any]) -> None:
        with self._lock:
            self._unwritten += json.dumps(record).encode() + b"\n"
            self._flush()

    def _flush(self) -> None:
        if self._pid != os.getpid():
            return
        try:
            self._entries.append(self._unwritten)
            self._unwritten = b""
        except OSError:
            note_loss(self._folder)


class GrowingFile:
    """JSON lines that another process appends."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0

    def new_records(self) -> list[Any]:
        with self._path.open("rb") as file:
            file.seek(self._position)
            # In one read: line by line, the rest of a half-written line could pass for a whole one.
            lines = [line for line in file.read().splitlines(keepends=True) if line.endswith(b"\n")]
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
        counts = [count for (count,) in COUNT.iter_unpack(data[HEADER.size : len(data) - len(data) % COUNT.size])]
        for slot, count in zip(list(self.entries), chain(counts, repeat(0)), strict=False):
            self.counts[slot] = 0 if count == RETRACTED else max(count, 1)  # its count may have found no room
