"""Writes a trace. The frontends hand it each call."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import xxhash

from ulprit.containment.files import AppendedFile
from ulprit.numerics.formats import Array, is_float
from ulprit.report.findings import Where
from ulprit.report.folder import is_foreign
from ulprit.report.storage import TRACE_FILES
from ulprit.session import blind_spots
from ulprit.session.device import Device
from ulprit.session.trace.fingerprints import Fingerprint, Fingerprinter, in_slots
from ulprit.session.trace.format import (
    FORMAT,
    INPUTS,
    OUTPUTS,
    OUTSIDE,
    RECORD,
    SEVERAL,
    SHORTCUTS,
    VERDICTS,
    Batch,
    Mark,
    Role,
)
from ulprit.session.trace.probe import DeviceProbe
from ulprit.verdicts import Judgement


@dataclass(frozen=True)
class Seen:
    """An array at one moment."""

    dtype: str
    shape: tuple[int, ...]
    fingerprint: Fingerprint
    writer: int = OUTSIDE


@dataclass(frozen=True)
class Traced:
    op: str
    device: str
    where: Where
    module: str | None
    role: Role
    inputs: Sequence[Seen]
    outputs: Sequence[Array]  # of a decision, the indices first
    judgement: Judgement
    state: dict[str, Any]  # the settings that a program may change as it runs
    options: str = ""
    generator: bytes = b""
    may_copy: bool = False
    is_initial: bool = False
    is_screened: bool = False


class Writer:
    current: ClassVar[Writer | None] = None

    def __init__(self, folder: Path, root: Path, batch: Batch = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if foreign := [name for name in TRACE_FILES if is_foreign(folder / name)]:
            raise FileExistsError(f"{folder / foreign[0]} is not from ulprit, and would be replaced")
        self._records, self._lines = (AppendedFile(folder / name) for name in TRACE_FILES)
        self.root, self.is_paused, self._fingerprinter = root, False, Fingerprinter(batch)
        self._numbers: dict[str, dict[Hashable, int]] = {"place": {}, "signature": {}, "state": {}}
        self._devices: dict[str, Callable[[], Device]] = {}
        self._selections: dict[Where, tuple[int, int]] = {}
        self._calls, self._lock = 0, threading.Lock()
        self._line(format=FORMAT, batch=batch, has_marks=True)

    def _line(self, **fields: Any) -> None:
        self._lines.append(json.dumps(fields, separators=(",", ":")).encode() + b"\n")

    def _number(self, table: str, key: Hashable, entry: object) -> int:
        numbers = self._numbers[table]
        if key not in numbers:
            self._line(**{table: entry})
            numbers[key] = len(numbers)
        return numbers[key]

    def see(self, array: Array, writer: int = OUTSIDE) -> Seen:
        return Seen(array.dtype.name, array.shape, self._fingerprinter.of(array), writer)

    def note_selection(self, where: Where, indices: str, times: int = 1) -> None:
        """Each line has a count and a sum of hashes, which threads may add to, or take from, in any order."""
        with self._lock:
            count, total = self._selections.get(where, (0, 0))
            self._selections[where] = (
                count + times,
                (total + times * xxhash.xxh3_64_intdigest(indices.encode())) % 2**64,
            )
            if not count + times:
                del self._selections[where]

    def note_device(self, name: str, opened: Callable[[], Device]) -> None:
        if name not in self._devices:
            self._devices[name] = opened
            self._line(environment=opened().environment())

    def add(self, call: Traced) -> tuple[int, list[int]]:
        """Returns the call that wrote its outputs, which for a mere copy is an earlier one, and their hashes."""
        inputs, outputs = call.inputs, [self.see(each) for each in call.outputs]
        is_copy = call.may_copy and [each.fingerprint[0] for each in inputs] == [
            each.fingerprint[0] for each in outputs
        ]
        writers = [each.writer for each in inputs] + [OUTSIDE] * INPUTS
        writers[INPUTS - 1] = SEVERAL if len(inputs) > INPUTS else writers[INPUTS - 1]
        # The last slot's hash would let an earlier difference in one of its inputs stand for new data in another.
        outside = [each.fingerprint[0] for each in inputs[INPUTS - 1 :] if each.writer == OUTSIDE]
        views = call.generator + repr(outside).encode() * (len(inputs) > INPUTS)
        shortcut = next((each.cause for each in call.judgement.problems if each.cause in SHORTCUTS[1:]), None)
        types = [tuple((each.dtype, each.shape) for each in own) for own in (inputs[:INPUTS], outputs[:OUTPUTS])]
        marks = {
            Mark.NON_FINITE: not all(map(_is_finite, call.outputs)),
            Mark.SCREENED: call.is_screened,
            Mark.OTHER_THREAD: threading.get_ident() != threading.main_thread().ident,
        }
        state = {**call.state, **{mark.value: True for mark, is_so in marks.items() if is_so}}
        with self._lock:
            place = self._number("place", (call.where, call.module), [*astuple(call.where), call.module])
            signature = call.op, call.device, place, call.role, *types
            record = (
                self._number("signature", signature, signature),
                self._number("state", tuple(state.items()), state),
                VERDICTS.index(call.judgement.verdict),
                SHORTCUTS.index(shortcut),
                is_copy,
                call.is_initial,
                xxhash.xxh3_64_intdigest(call.options.encode()),
                xxhash.xxh3_64_intdigest(views),
                writers[:INPUTS],
                in_slots([each.fingerprint for each in inputs], INPUTS),
                in_slots([each.fingerprint for each in outputs], OUTPUTS),
                self._fingerprinter.sample(call.outputs[0] if outputs else np.zeros(0)),
            )
            self._records.append(np.array(record, RECORD).tobytes())
            self._calls += 1
            return writers[0] if is_copy else self._calls - 1, [each.fingerprint[0] for each in outputs]

    def give_up(self, reason: str) -> None:
        """A trace with a hole would mislead, so it ends here."""
        Writer.current = None
        blind_spots.note("tracing", Judgement.failed(f"the trace ends after {self._calls:,} calls: {reason}"))

    def finish(self, probe: Callable[[Device], DeviceProbe] | None = None) -> None:
        """The probe comes last, since it would start the worker threads before the program has set their state."""
        if Writer.current is self:
            Writer.current = None
            with suppress(OSError):
                for where, summed in self._selections.items():
                    self._line(selections=[*astuple(where), *summed])
                self._line(is_whole=True, calls=self._calls)
            for name, opened in self._devices.items():
                with suppress(Exception):  # a device that has crashed
                    if probe is not None:
                        self._line(probe=probe(opened()).to_json(), device=name)
        self._records.close()
        self._lines.close()


def _is_finite(array: Array) -> bool:
    return not is_float(array) or bool(np.isfinite(array).all())


@contextmanager
def tracing(folder: Path, batch: Batch) -> Iterator[None]:
    outer, own = Writer.current, Writer(folder, Path.cwd(), batch)
    Writer.current = own
    try:
        yield
    finally:
        own.finish()
        Writer.current = outer


os.register_at_fork(after_in_child=lambda: setattr(Writer, "current", None))
