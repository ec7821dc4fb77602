"""Repeating a random op with the same draws, and leaving the program's generators as its own call left them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch

from ulprit.frontends.torch.runtime.devices import device_of, is_made_of_modes
from ulprit.frontends.torch.runtime.tensors import read, tensors_in

_Access = tuple[Callable[[], torch.Tensor], Callable[[torch.Tensor], object]]


def _device(arguments: dict[str, Any]) -> torch.device:
    return device_of(tensors_in(arguments), arguments.get("device"))


def can_replay(arguments: dict[str, Any]) -> bool:
    device = _device(arguments)
    has_a_state = hasattr(getattr(torch, device.type, None), "set_rng_state") and not is_made_of_modes(device)
    return device.type == "cpu" or has_a_state


def _access_to(generator: torch.Generator) -> _Access:
    """Setting a CUDA generator also makes cuDNN's RNNs draw a new seed. Setting an alias of it does not."""
    alias = generator.graphsafe_get_state() if generator.device.type == "cuda" else generator
    return alias.get_state, alias.set_state


def _access_to_the_default(device: torch.device) -> _Access:
    module = getattr(torch, device.type)
    if device.type == "cuda":
        module.init()
        return _access_to(module.default_generators[module.current_device() if device.index is None else device.index])
    return partial(module.get_rng_state, device), lambda to: module.set_rng_state(to, device)


def keeping_streams(tensors: object = None, device: torch.device | None = None) -> AbstractContextManager[None]:
    """Of the host, and of that device or the one that holds these tensors."""
    arguments = {"tensors": tensors, "device": device}
    return RandomState(arguments if can_replay(arguments) else {}).replayed()


class RandomState:
    """Of every generator that a call may draw from. Any other may be in another thread's use."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._generators: list[_Access] = [(torch.get_rng_state, torch.set_rng_state)]
        if isinstance(own := arguments.get("generator"), torch.Generator):
            self._generators = [_access_to(own)]
        elif (device := _device(arguments)).type != "cpu":
            self._generators.append(_access_to_the_default(device))
        self._states, self._ends = self._read(), dict[Hashable, Hashable]()

    def now(self) -> RandomState:
        """Of the same generators."""
        present = copy(self)
        present._states, present._ends = self._read(), {}
        return present

    def ends_as_before(self, kernel: Hashable) -> bool:
        """Right after a run from this state. If not, another thread has used the generator, now or the first time."""
        return self.gives_as_before(kernel, read(self._generators[-1][0]()).tobytes())

    def gives_as_before(self, what: Hashable, value: Hashable) -> bool:
        return self._ends.setdefault(what, value) == value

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
