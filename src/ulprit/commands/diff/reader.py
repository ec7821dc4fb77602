"""A trace, read in pieces. Nothing in it is trusted."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ulprit.errors import UsageError
from ulprit.numerics.formats import Array
from ulprit.report.findings import Where
from ulprit.report.records import from_json
from ulprit.report.storage import TRACE_FILES
from ulprit.session.trace.format import FORMAT, RECORD, SEVERAL, SHORTCUTS, VERDICTS, Batch, Mark, Signature
from ulprit.session.trace.probe import DeviceProbe
from ulprit.verdicts import Cause, Verdict

PIECE = 2**15  # chosen: records at a time, a few megabytes
MOST_CALLS, LONGEST_LINE = 2**26, 2**20  # chosen: limits on a file that is not trusted, far above real traces
_SIGNATURE_FIELDS = ("op", "device", "place", "role", "inputs", "outputs")


@dataclass(frozen=True)
class CallState:
    """The settings at a call, as far as its frontend has them."""

    marks: list[Mark]
    switches: dict[str, Any]
    threads: int | None = None
    rounding_mode: str | None = None
    flushes_subnormals: bool | None = None


@dataclass(frozen=True)
class Entry:
    """One call."""

    trace: Trace
    number: int
    record: Any

    @property
    def signature(self) -> Signature:
        return self.trace.signatures[int(self.record["signature"])]

    @property
    def where(self) -> Where:
        return self.trace.places[self.signature.place][0]

    @property
    def module(self) -> str | None:
        return self.trace.places[self.signature.place][1]

    @property
    def state(self) -> CallState:
        return self.trace.states[int(self.record["state"])]

    @property
    def verdict(self) -> Verdict:
        return VERDICTS[int(self.record["verdict"])]

    @property
    def shortcut(self) -> Cause | None:
        return SHORTCUTS[int(self.record["shortcut"])]

    @property
    def probe(self) -> DeviceProbe | None:
        return self.trace.probes.get(self.signature.device)

    @property
    def dtype(self) -> str:
        """The floating-point type that it computes in."""
        dtypes = [dtype for dtype, _ in (*self.signature.outputs, *self.signature.inputs)]
        return next((each for each in dtypes if "float" in each), "float32")


class Trace:
    def __init__(self, folder: Path) -> None:
        self._file, lines = (folder / name for name in TRACE_FILES)
        self.signatures: list[Signature] = []
        self.places: list[tuple[Where, str | None]] = []
        self.states: list[CallState] = []
        self.selections: dict[object, list[tuple[Where, int, int]]] = {}  # by the line's code
        self.probes: dict[str, DeviceProbe] = {}
        self.environment: dict[str, Any] = {"devices": {}}
        self.batch: Batch = None
        self.is_whole = self.has_marks = False  # an older trace has no marks, and no views
        self._calls: int | None = None  # as its last line counts them
        try:
            self._read_lines(lines)
            self._read_columns()
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}.") from None
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(f"the trace in {folder} is damaged: {error!s:.100}.") from None

    def _read_lines(self, path: Path) -> None:
        with path.open("rb") as file:
            lines = iter(lambda: file.readline(LONGEST_LINE), b"")
            entries = (json.loads(line) for line in lines if line.endswith(b"\n"))  # the last may be half written
            header: Any = next(entries, {"format": FORMAT, "batch": None})
            if header["format"] > FORMAT:
                raise UsageError(f"{path} has format {header['format']}, which needs a newer ulprit.")
            self.batch = header["batch"] and from_json(tuple[int, int], header["batch"])
            self.has_marks = "has_marks" in header
            for entry in entries:
                self._note(entry)

    def _note(self, entry: dict[str, Any]) -> None:
        if "signature" in entry:
            self.signatures.append(from_json(Signature, dict(zip(_SIGNATURE_FIELDS, entry["signature"], strict=True))))
            if not 0 <= self.signatures[-1].place < len(self.places):
                raise ValueError("a line is missing")
        elif "place" in entry:
            module = entry["place"][3]
            where = Where(*from_json(tuple[str, int, str], entry["place"][:3]))
            self.places.append((where, module and from_json(str, module)))
        elif "state" in entry:
            state = from_json(dict[str, Any], entry["state"])
            switches = {name: value for name, value in state.items() if name.startswith(("torch.", "jax"))}
            marks = [each for each in Mark if each in state]
            self.states.append(from_json(CallState, {**state, "marks": marks, "switches": switches}))
        elif "selections" in entry:
            *place, count, total = from_json(tuple[str, int, str, int, int], entry["selections"])
            self.selections.setdefault(place[2], []).append((Where(*place), count, total))  # type: ignore[arg-type]
        elif "probe" in entry:
            self.probes[entry["device"]] = from_json(DeviceProbe, entry["probe"], "probe")
        elif "environment" in entry:
            devices = {**self.environment["devices"], **entry["environment"]["devices"]}
            self.environment = {**self.environment, **entry["environment"], "devices": devices}
        elif "is_whole" in entry:
            self.is_whole, self._calls = True, entry.get("calls")

    def _read_columns(self) -> None:
        """The few that are needed of all calls at once."""
        self.length = self._file.stat().st_size // RECORD.itemsize
        if self.length > MOST_CALLS:
            raise UsageError(f"{self._file} has more than the limit of {MOST_CALLS:,} calls.")
        names = ["signature", "state", "verdict", "shortcut", "is_copy", "is_initial", "writers"]
        columns = np.zeros(self.length, [(name, RECORD[name]) for name in names])
        for piece in pieces(self.length):
            columns[piece] = self.records(piece)[names]
        is_known = (columns["signature"] < len(self.signatures)) & (columns["state"] < len(self.states))
        self.is_whole &= bool(is_known.all()) and self._file.stat().st_size % RECORD.itemsize == 0
        self.length = int(np.argmin(np.append(is_known, False)))
        self.columns = columns = columns[: self.length]
        # Each signature is written for a call, so one that is left over shows a cut too.
        self.is_whole &= self._calls in (None, self.length) and len(np.unique(columns["signature"])) == len(
            self.signatures
        )
        writers = columns["writers"]
        is_unknown = (columns["verdict"] >= len(VERDICTS)) | (columns["shortcut"] >= len(SHORTCUTS))
        if is_unknown.any() or np.any((writers < SEVERAL) | (writers >= np.arange(self.length)[:, None])):
            raise ValueError("its records make no sense")
        self.matters = ~columns["is_copy"] & ~self._unused_initial_values()

    def _unused_initial_values(self) -> Array:
        """A model that is built without a seed and then loads its weights gives the same results every time."""
        is_initial, writers = self.columns["is_initial"], self.columns["writers"]
        is_read = np.zeros(self.length + 2, bool)
        is_read[writers[~is_initial]] = True
        for call in np.flatnonzero(is_initial)[::-1]:
            is_read[writers[call]] |= is_read[call]
        return np.asarray(is_initial & ~is_read[:-2])

    def marked(self, mark: Mark) -> Array:
        return np.take(np.array([mark in each.marks for each in self.states], bool), self.columns["state"])

    def turn_of(self, entry: Entry) -> int:
        """How often its op has run on its line, itself included."""
        own = entry.signature.op, entry.signature.place
        is_alike = np.array([(each.op, each.place) == own for each in self.signatures])
        return int(is_alike[self.columns["signature"][: entry.number + 1]].sum())

    def records(self, numbers: Array | slice) -> Array:
        """The file is mapped anew each time, so that its pages do not add up."""
        return np.array(np.memmap(self._file, RECORD, "r", shape=self.length)[numbers])

    def entry(self, number: int) -> Entry:
        return Entry(self, int(number), self.records(slice(number, number + 1))[0])


def pieces(length: int) -> Iterator[slice]:
    return (slice(start, min(length, start + PIECE)) for start in range(0, length, PIECE))
