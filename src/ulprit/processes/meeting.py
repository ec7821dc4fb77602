"""A folder in which the ranks of one group leave notes for each other. Nobody waits here.

Each rank appends to RANK-SERIAL.notes and keeps only its latest files. RANK.present says that it is still checking, and
the last to leave removes the folder. Whoever makes RANK-NUMBER-TAG.claim reports that rank's result in its place.
"""

from __future__ import annotations

import os
import shutil
import struct
import tempfile
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ulprit.containment.files import AppendedFile

FOLDER_VARIABLE = "ULPRIT_SHARED_FOLDER"  # for ranks on several machines
PREFIX = "ulprit-ranks-"
FILE_BYTES, FILES_KEPT = 2**23, 3  # chosen: room for the notes of a thousand calls that are under way at once
ABANDONED_SECONDS = 86_400  # chosen: a day without a note, after which a killed job's folder is removed
HEADER = struct.Struct("<qBQI")  # the call's number, its stage, a tag, and the length of the rest
REPORTED = 2  # a stage, after 0 for a call's start and 1 for its end
# Chosen. Of each rank's notes, the index has the newest that are evidence of a shift, and at most those of 8,192 calls.
FEWEST_INDEXED, MOST_INDEXED = 512, 2**14


class Entry(NamedTuple):
    tag: int
    start: int
    length: int


@dataclass
class _File:
    path: Path
    end: int = 0
    entries: OrderedDict[tuple[int, int], Entry] = field(default_factory=OrderedDict)

    def catch_up(self) -> None:
        if (size := self.path.stat().st_size) <= self.end:
            return
        with self.path.open("rb", buffering=0) as file:
            while len(header := os.pread(file.fileno(), HEADER.size, self.end)) == HEADER.size:
                number, stage, tag, length = HEADER.unpack(header)
                if not length or (start := self.end + HEADER.size) + length > size:  # half written
                    return
                self.entries[number, stage], self.end = Entry(tag, start, length), start + length

    def forget(self, oldest: int, newer: int) -> None:
        """The rank's later files have `newer` entries."""
        while self.entries and (count := newer + len(self.entries)) > FEWEST_INDEXED:
            if count <= MOST_INDEXED and next(iter(self.entries))[0] >= oldest:
                return
            self.entries.popitem(last=False)


class Meeting:
    """`token` is the same on all ranks of one group, and differs from that of any other group or job."""

    def __init__(self, token: str, own: int) -> None:
        self._folder = Path(os.environ.get(FOLDER_VARIABLE) or tempfile.gettempdir()).absolute() / f"{PREFIX}{token}"
        self._own, self._written, self.has_left = own, 0, False
        self._file: AppendedFile | None = None
        self._files: dict[int, dict[str, _File]] = {}
        _remove_abandoned(self._folder.parent)

    def write(self, number: int, has_ended: bool, note: bytes, tag: int = 0) -> None:
        self._append(number, has_ended, note, tag)

    def mark_as_reported(self, number: int) -> None:
        self._append(number, REPORTED, b".", 0)

    def claim(self, rank: int, number: int) -> bool:
        """False only if another rank has been first."""
        try:
            (self._folder / f"{rank}-{number}-{self.tag(rank, number)}.claim").touch(0o600, exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def _append(self, number: int, stage: int, note: bytes, tag: int) -> None:
        if self.has_left:
            return
        if self._file is None or self._written > FILE_BYTES:
            self._file = self._next_file()
        self._file.append(HEADER.pack(number, stage, tag, len(note)) + note)
        self._written += HEADER.size + len(note)

    def _next_file(self) -> AppendedFile:
        self.close()
        try:
            self._show_presence()
        except FileNotFoundError:  # the last rank of an earlier check has just removed the folder
            self._show_presence()
        for old in self._own_files()[: 1 - FILES_KEPT]:
            old.unlink(missing_ok=True)
        return AppendedFile(self._folder / f"{self._own}-{time.time_ns():020}.notes", mode=0o600)

    def _show_presence(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        (self._folder / f"{self._own}.present").touch()

    def _own_files(self) -> list[Path]:
        return sorted(self._folder.glob(f"{self._own}-*.notes"))

    def close(self) -> None:
        """A later note starts a new file."""
        if self._file is not None:
            self._file.close()
        self._file, self._written = None, 0

    def catch_up(self, oldest: int) -> None:
        """With what all ranks have written since the `oldest` call that matters. An unreadable file has no notes."""
        files: dict[int, dict[str, _File]] = {}
        with suppress(OSError):
            for name in sorted((each.name for each in self._folder.iterdir()), reverse=True):
                if name.endswith(".notes") and (rank := name.partition("-")[0]).isdecimal():
                    file = self._files.get(int(rank), {}).get(name) or _File(self._folder / name)
                    newer = files.setdefault(int(rank), {})
                    with suppress(OSError):
                        file.catch_up()
                    file.forget(oldest, sum(len(each.entries) for each in newer.values()))
                    newer[name] = file
        self._files = files

    def has_met(self, rank: int) -> bool:
        return rank in self._files

    def is_present(self, rank: int) -> bool:
        return (self._folder / f"{rank}.present").exists()

    def has(self, rank: int, number: int, has_ended: bool) -> bool:
        return any((number, has_ended) in file.entries for file in self._files.get(rank, {}).values())

    def has_reported(self, rank: int, number: int) -> bool:
        return any((number, REPORTED) in file.entries for file in self._files.get(rank, {}).values())

    def tag(self, rank: int, number: int) -> int | None:
        """Of a call that has ended."""
        entries = (file.entries.get((number, True)) for file in self._files.get(rank, {}).values())
        return next((each.tag for each in entries if each is not None), None)

    def read(self, rank: int, number: int, has_ended: bool) -> bytes | None:
        for file in self._files.get(rank, {}).values():
            if (entry := file.entries.get((number, has_ended))) is not None:
                with suppress(OSError), file.path.open("rb", buffering=0) as opened:
                    return os.pread(opened.fileno(), entry.length, entry.start)
        return None

    def latest(self, rank: int) -> Iterator[tuple[int, int]]:
        """The number and tag of each of its notes, the newest first."""
        for file in self._files.get(rank, {}).values():
            yield from ((at, each.tag) for (at, stage), each in reversed(file.entries.items()) if stage != REPORTED)

    def leave(self, keeps_notes: bool = True) -> None:
        """Slower ranks may still need them."""
        self.close()
        self._files, self.has_left = {}, True
        with suppress(OSError):
            for path in [self._folder / f"{self._own}.present", *([] if keeps_notes else self._own_files())]:
                path.unlink(missing_ok=True)
            # A rank shows its presence before it makes a file, so none in this list is of one that is just arriving.
            notes = [*self._folder.glob("*.notes"), *self._folder.glob("*.claim")]
            if not any(self._folder.glob("*.present")):
                for path in notes:
                    path.unlink(missing_ok=True)
                self._folder.rmdir()


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{PREFIX}*"):
        with suppress(OSError):
            paths = list(folder.iterdir())
            is_ours = folder.lstat().st_uid == os.getuid() and all(
                each.suffix in (".notes", ".present", ".claim") for each in paths
            )
            if is_ours and max(each.stat().st_mtime for each in [folder, *paths]) < time.time() - ABANDONED_SECONDS:
                shutil.rmtree(folder)
