"""What a probe asks of a device. Each frontend has its own."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Protocol

from ulprit.numerics.formats import Array
from ulprit.session.trace.probe import Change


class Device(Protocol):
    name: str
    variations: tuple[Change, ...]  # ways to run an op that must not matter in theory
    compiles: bool  # each call, which takes long and gains from threads

    def compute(self, op: str, *arrays: Array, variation: Change | None = None) -> Array:
        """Raises LackingError. Sums, scans and normalisations run along the last axis."""

    def own_arithmetic(self) -> AbstractContextManager[Any]:
        """Rounds to nearest and keeps subnormals on the host, except within `compute`."""

    def environment(self) -> dict[str, Any]: ...


class LackingError(Exception):
    """The device has no such op for this dtype."""
