"""Repeating a random op with the same draws, and leaving the program's generators as its own call left them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ulprit.frontends.torch.runtime.devices import device_of
from ulprit.frontends.torch.runtime.tensors import tensors_in

_Access = tuple[Callable[[], torch.Tensor], Callable[[torch.Tensor], object]]


def _device(arguments: dict[str, Any]) -> torch.device:
    return device_of(tensors_in(arguments), arguments.get("device"))


def can_replay(arguments: dict[str, Any]) -> bool:
    device = _device(arguments)
    return device.type == "cpu" or hasattr(getattr(torch, device.type, None), "set_rng_state")


class RandomState:
    """Of every generator that a call may draw from. Any other may be in another thread's use."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._generators: list[_Access] = [(torch.get_rng_state, torch.set_rng_state)]
        if isinstance(own := arguments.get("generator"), torch.Generator):
            self._generators = [(own.get_state, own.set_state)]
        elif (device := _device(arguments)).type != "cpu":
            module = getattr(torch, device.type)
            self._generators.append(
                (partial(module.get_rng_state, device), lambda to: module.set_rng_state(to, device))
            )
        self._states = self._read()

    def _read(self) -> list[torch.Tensor]:
        return [get() for get, _ in self._generators]

    def _write(self, states: list[torch.Tensor]) -> None:
        for (_, put), state in zip(self._generators, states, strict=True):
            put(state)

    def equals(self, other: RandomState) -> bool:
        return all(map(torch.equal, self._states, other._states))

    def restore(self) -> None:
        self._write(self._states)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        latest = self._read()
        try:
            self._write(self._states)
            yield
        finally:
            self._write(latest)
