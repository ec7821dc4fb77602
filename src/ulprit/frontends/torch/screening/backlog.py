"""Screens on an accelerator whose readings have not been fetched, since that makes the host wait for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch

from ulprit.containment import clock
from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.frontends.torch.runtime import devices, hooks
from ulprit.frontends.torch.screening.profiles import Name
from ulprit.frontends.torch.screening.readings import Reading

MOST_BYTES = 2**28  # chosen: of the device's memory that waiting calls may hold
MOST_CALLS = 256  # chosen: that share one wait for the device
LONGEST_SECONDS = 1.0  # chosen: by which a finding may come late
# Chosen. In training, the wait comes at the end of a backward pass, if that takes no longer than this.
LONGEST_STEP_SECONDS, MOST_CALLS_OF_A_STEP = 30.0, 2**14


class Waiting(Protocol):
    readings: dict[Name, Reading]

    @property
    def bytes_held(self) -> int: ...

    @property
    def borrowed(self) -> Sequence[torch.Tensor]: ...

    def drop_its_copies(self) -> None:
        """If its readings then raise suspicion, only later calls can be judged."""


class Backlog:
    def __init__(self) -> None:
        self._waiting: list[tuple[Waiting, OpEvent]] = []
        self._borrowed: set[int] = set()
        self._bytes, self._since, self._has_gradients = 0, 0.0, False
        self._latest_gradient = -LONGEST_STEP_SECONDS

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, screen: Waiting, event: OpEvent) -> None:
        self._since = self._since if self._waiting else clock.monotonic()
        if event.site.backward_of is not None:
            self._has_gradients, self._latest_gradient = True, clock.monotonic()
        if self._is_training and self._bytes + screen.bytes_held > MOST_BYTES:
            screen.drop_its_copies()
            event.arguments = {}
        self._waiting.append((screen, event))
        self._bytes += screen.bytes_held
        self._borrowed.update(map(hooks.storage_key, screen.borrowed))

    @property
    def _is_training(self) -> bool:
        return clock.monotonic() - self._latest_gradient < LONGEST_STEP_SECONDS

    def has_borrowed(self, tensor: torch.Tensor) -> bool:
        return hooks.storage_key(tensor) in self._borrowed

    @property
    def is_due(self) -> bool:
        if not self._waiting:
            return False
        age, count = clock.monotonic() - self._since, len(self._waiting)
        if not self._is_training:
            return self._bytes > MOST_BYTES or count >= MOST_CALLS or age > LONGEST_SECONDS
        is_a_step = self._has_gradients and not hooks.is_in_backward()
        is_worth_it = age > LONGEST_SECONDS or self._bytes > MOST_BYTES // 2
        return (is_a_step and is_worth_it) or count >= MOST_CALLS_OF_A_STEP or age > LONGEST_STEP_SECONDS

    @property
    def devices(self) -> set[torch.device]:
        return {event.device for _, event in self._waiting}

    @property
    def can_be_read(self) -> bool:
        return not any(map(devices.is_capturing, self.devices))

    def take(self) -> list[tuple[Waiting, OpEvent]]:
        waiting, self._waiting, self._borrowed, self._bytes, self._has_gradients = self._waiting, [], set(), 0, False
        return waiting
