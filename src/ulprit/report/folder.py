"""A report's folder. It may be any folder of the user's, so nothing in it is touched that ulprit has not written."""

from __future__ import annotations

import errno
import fcntl
import json
import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ulprit.containment.files import OwnFile
from ulprit.errors import UsageError
from ulprit.report.model import Report
from ulprit.report.storage import (
    CALLS_FILE,
    JUNIT_FILE,
    LARGEST_REPORT,
    PAGE_FILE,
    REPORT_FILE,
    SHADOW_FILES,
    TRACE_FILES,
)

# Files with fixed names are known by how they begin, the others by the report that lists them.
_BEGINNINGS = {
    REPORT_FILE: rb'\A\{\s*"format": ?\d+,\s*"verdict":',
    PAGE_FILE: rb"<title>ulprit: ",
    TRACE_FILES[1]: rb'\A\{"format":\d+,"batch":',
    SHADOW_FILES[0]: rb"\Aulprit shadow\n",
    SHADOW_FILES[1]: rb'\A\{"shadow": \d+,',
    CALLS_FILE: rb'\A\{"op": "aten\.',
    JUNIT_FILE: rb'<testsuite name="ulprit qualify"',
}
_WRITTEN_WHOLE = (REPORT_FILE, PAGE_FILE, JUNIT_FILE)  # so an empty one is the program's, which has it open
_BEGINNING_BYTES = 2048  # chosen: enough to tell one of ulprit's own files
_LISTED = re.compile(r"repro/\d+_\w+\.(py|npz|md)|witness(_\d+)?\.(mat|npz)", re.ASCII)
_OTHER_FOLDER = "Choose another folder with --out."


class BusyError(UsageError):
    """Another run is writing into the folder."""


def is_foreign(path: Path) -> bool:
    """Of a file with one of the fixed names."""
    if not os.path.lexists(path):
        return False
    if path.name == TRACE_FILES[0]:
        lines = path.with_name(TRACE_FILES[1])
        return not (path.is_file() and lines.exists()) or is_foreign(lines)
    if not path.is_file():
        return True
    with path.open("rb") as file:
        beginning = file.read(_BEGINNING_BYTES)
    is_own = (not beginning and path.name not in _WRITTEN_WHOLE) or re.search(_BEGINNINGS[path.name], beginning)
    return not (is_own or (path.name == REPORT_FILE and _report_in(path)))


def _report_in(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, RecursionError):
        data = json.loads(path.read_bytes()) if path.stat().st_size <= LARGEST_REPORT else None
        if isinstance(data, dict) and data.keys() >= {"format", "verdict", "coverage", "findings"}:
            return data
    return {}


def _listed_in(path: Path) -> set[str]:
    report = _report_in(path)
    with suppress(AttributeError, TypeError):
        findings = report.get("findings", [])
        names = [report.get("witness"), *(each.get(field) for each in findings for field in ("repro", "bug_report"))]
        with_values = [each for each in findings if ((each.get("diagnosis") or {}).get("repro") or {}).get("values")]
        names += [str(each.get("repro")).removesuffix(".py") + ".npz" for each in with_values]
        return {each for each in names if each and _LISTED.fullmatch(each)}
    return set()


class Folder:
    """Claimed before any work is done, until it is closed.

    `writes` are the fixed names that the command needs besides the report's own. `inputs` are the command's: they
    stay, with the files of the same stem, even if an earlier run has written them.
    """

    def __init__(self, given: Path, writes: Iterable[str] = (), inputs: Iterable[Path] = ()) -> None:
        self.shown_as, self.path = given, given.resolve()  # the program may change directory later
        self._inputs = {each.resolve().parent / each.stem for each in inputs}
        try:
            given.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=given).close()
            foreign = [name for name in (REPORT_FILE, PAGE_FILE, *writes) if is_foreign(given / name)]
            self._lock = OwnFile(self.path, os.O_RDONLY)
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise UsageError(f"cannot write the report into {given}: {cause}. {_OTHER_FOLDER}") from None
        if foreign or not self._is_locked():
            self.close()
            if not foreign:
                raise BusyError(f"another run of ulprit is still writing into {given}. {_OTHER_FOLDER}")
            what = "a folder" if (given / foreign[0]).is_dir() else "not from ulprit, and would be replaced"
            raise UsageError(f"cannot write the report: {given / foreign[0]} is {what}. {_OTHER_FOLDER}")
        self._earlier, self._written = _listed_in(self.path / REPORT_FILE), set[str]()
        self._earlier_end = (self.path / REPORT_FILE).stat().st_mtime_ns if self._earlier else 0

    def _is_locked(self) -> bool:
        """The lock ends with its process, however that ends. A file system without locks cannot refuse."""
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def close(self) -> None:
        with suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # a fork may still have it open
        self._lock.close()

    def __enter__(self) -> Folder:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def is_free(self, name: str) -> bool:
        """Whether nothing of the user's is lost if it is replaced. A repro that they have edited is theirs."""
        path = self.path / name
        if not os.path.lexists(path) or name in self._written:
            return True
        if not _LISTED.fullmatch(name):
            return not is_foreign(path)
        if name not in self._earlier or not path.is_file() or path.resolve().with_suffix("") in self._inputs:
            return False
        return path.stat().st_mtime_ns <= self._earlier_end

    def write(self, name: str, contents: str | bytes) -> None:
        """Replaces the file in one step, so that a reader never sees half of it."""
        path, data = (
            self.path / name,
            contents.encode(errors="backslashreplace") if isinstance(contents, str) else contents,
        )
        if not self.is_free(name):
            raise FileExistsError(errno.EEXIST, f"{name} is not from ulprit, and would be replaced")
        path.parent.mkdir(parents=True, exist_ok=True)  # programs clear their output folders
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        if _LISTED.fullmatch(name):
            self._written.add(name)

    def save(self, report: Report) -> None:
        self.write(REPORT_FILE, json.dumps(report.to_json(), indent=1) + "\n")

    def remove(self, names: Iterable[str]) -> None:
        """An earlier run's files must not pass for this one's."""
        for name in [each for each in names if self.is_free(each)]:
            (self.path / name).unlink(missing_ok=True)

    def remove_leftovers(self, keep: object) -> None:
        self.remove(self._earlier - self._written - {str(keep)})
