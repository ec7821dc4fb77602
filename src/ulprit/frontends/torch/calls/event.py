"""One of PyTorch's calls, as the session records it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from ulprit.frontends.torch.runtime import hooks, switches
from ulprit.frontends.torch.runtime.devices import HOST
from ulprit.frontends.torch.runtime.environment import describe_environment
from ulprit.frontends.torch.runtime.host_state import HostState
from ulprit.frontends.torch.runtime.sites import OpSite
from ulprit.frontends.torch.runtime.tensors import describe, dtype_name, tensors_in
from ulprit.session.event import MOST_INPUTS_SHOWN, Event, first_few
from ulprit.verdicts import Problem


@dataclass
class OpEvent(Event):
    device: torch.device
    site: OpSite
    arguments: dict[str, Any]
    defaults: dict[str, Any] = field(default_factory=dict)
    host: HostState = field(default_factory=HostState.current)
    memory_problem: Problem | None = None  # that its result shows by its address
    is_late: bool = False  # it is judged after the program has gone on
    is_autocast: bool = field(default_factory=hooks.is_autocasting)  # inside its kernel

    @property
    def options(self) -> dict[str, Any]:
        """The plain arguments that the program has set."""

        def is_plain(value: object) -> bool:
            items = value if isinstance(value, list) and 0 < len(value) <= MOST_INPUTS_SHOWN else [value]
            return all(isinstance(item, int | float | complex | str) for item in items)

        return {
            name: value
            for name, value in self.arguments.items()
            if is_plain(value) and value != self.defaults.get(name)
        }

    def inputs(self) -> list[str]:
        tensors = [
            f"{name}{f'[{position}]' * isinstance(value, list | tuple)}: {describe(tensor)}"
            for name, value in self.arguments.items()
            for position, tensor in enumerate(tensors_in(value))
        ]
        return first_few(tensors) + [f"{name}={value!r}" for name, value in self.options.items()]

    def switches(self, problem: Problem) -> list[str]:
        dtypes = {dtype_name(tensor.dtype) for tensor in tensors_in(self.arguments)}
        return switches.behind(problem.cause, self.op, self.device, dtypes, self.host)

    def environment(self) -> dict[str, Any]:
        with self.host.restored():
            return describe_environment(dict.fromkeys([HOST, self.device]))
