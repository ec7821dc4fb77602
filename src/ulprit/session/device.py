"""What a probe asks of a device. Each frontend has its own."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Protocol

from ulprit.numerics.formats import Array
from ulprit.verdicts import Word


class Change(Word):
    """What must not matter to a result, in theory."""

    RUN = "run"
    BATCH_SIZE = "batch_size"
    LAYOUT = "layout"
    THREAD_COUNT = "thread_count"


class Device(Protocol):
    name: str
    variations: tuple[Change, ...]  # those that `compute` can make
    compiles: bool  # each call, which takes long and gains from threads

    def compute(self, op: str, *arrays: Array, variation: Change | None = None) -> Array:
        """Raises LackingError. Sums, scans and normalisations run along the last axis."""

    def own_arithmetic(self) -> AbstractContextManager[Any]:
        """Rounds to nearest and keeps subnormals on the host, except within `compute`."""

    def environment(self) -> dict[str, Any]: ...


class LackingError(Exception):
    """The device has no such op for this dtype."""
