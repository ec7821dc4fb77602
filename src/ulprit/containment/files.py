"""Files that the checker keeps open in a program which knows nothing of them."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress
from pathlib import Path

# Chosen. Programs expect the low numbers for their own files, and a closed standard stream leaves 0, 1 or 2 free.
LOWEST_DESCRIPTOR = 200


class OwnFile:
    """A program may close every descriptor and get the same numbers for its own files, so each use checks first."""

    def __init__(self, path: Path, flags: int = os.O_WRONLY | os.O_CREAT, mode: int = 0o666) -> None:
        self._path, self._flags = path, flags & ~(os.O_CREAT | os.O_TRUNC)
        self._open(flags, mode)

    def _open(self, flags: int, mode: int = 0) -> None:
        self._descriptor = low = os.open(self._path, flags, mode)
        with suppress(OSError):  # the limit on open files is lower
            self._descriptor = fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, LOWEST_DESCRIPTOR)
            os.close(low)
        self._identity = os.fstat(self._descriptor)

    def _is_open(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._identity)
        except OSError:
            return False

    def fileno(self) -> int:
        if not self._is_open():
            self._open(self._flags)
        return self._descriptor

    def write(self, data: bytes, offset: int) -> None:
        """All of it, or an OSError."""
        while data:
            written = os.pwrite(self.fileno(), data, offset)
            data, offset = data[written:], offset + written

    def close(self) -> None:
        if self._is_open():
            os.close(self._descriptor)


class AppendedFile(OwnFile):
    """After a failed write, the next one starts at the same place."""

    def __init__(self, path: Path, mode: int = 0o666) -> None:
        super().__init__(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
        self._end = 0

    def append(self, data: bytes) -> None:
        self.write(data, self._end)
        self._end += len(data)
