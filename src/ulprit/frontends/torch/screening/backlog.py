"""Screened calls of an accelerator whose readings have not been fetched, since that makes the host wait for it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from ulprit.containment import clock
from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.frontends.torch.runtime import devices
from ulprit.frontends.torch.screening.readings import fetch
from ulprit.frontends.torch.screening.screen import Screen

MOST_BYTES = 2**28  # chosen: of the device's memory that waiting calls may hold
MOST_CALLS = 256  # chosen: that share one wait for the device
LONGEST_SECONDS = 1.0  # chosen: by which a finding may come late


class Backlog:
    def __init__(self) -> None:
        self._waiting: list[tuple[Screen, OpEvent]] = []
        self._bytes, self._since = 0, 0.0

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, screen: Screen, event: OpEvent) -> None:
        self._since = self._since if self._waiting else clock.monotonic()
        self._waiting.append((screen, event))
        self._bytes += screen.bytes_held

    @property
    def is_due(self) -> bool:
        is_full = self._bytes > MOST_BYTES or len(self._waiting) >= MOST_CALLS
        return is_full or (bool(self._waiting) and clock.monotonic() - self._since > LONGEST_SECONDS)

    @property
    def can_be_read(self) -> bool:
        return not any(map(devices.is_capturing, {event.device for _, event in self._waiting}))

    def take(self) -> list[tuple[Screen, OpEvent]]:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        return waiting


def readings_of(screens: list[Screen]) -> Iterator[dict[tuple[str, int], float]]:
    values = iter(fetch([reading for screen in screens for reading in screen.readings.values()]))
    return (dict(zip(each.readings, islice(values, len(each.readings)), strict=True)) for each in screens)
