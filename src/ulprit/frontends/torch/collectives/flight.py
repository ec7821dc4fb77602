"""One call that is under way, and whether anybody can still ask for its result."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch

from ulprit.frontends.torch.collectives.groups import Channel
from ulprit.frontends.torch.collectives.reading import Download
from ulprit.frontends.torch.collectives.table import Piece
from ulprit.frontends.torch.runtime import devices, hooks
from ulprit.frontends.torch.runtime.tensors import is_addressable, is_dense
from ulprit.frontends.torch.runtime.transparency import c10d
from ulprit.session.collectives.exchange import Noted


class Sign(Enum):
    """What shows that the program knows of the end."""

    WORK = auto()  # a method of its work returns
    WAIT_TENSOR = auto()
    CALLBACK = auto()  # ours is the first on its future
    TOUCH = auto()  # the future is done, and used, or an op takes the result. DDP's reducer waits in C++


@dataclass(eq=False)
class Flight:
    """Calls that are left out are followed too: while they write a tensor, no later call's notes may be taken of it."""

    noted: Noted | None
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    pieces: list[Piece]
    sign: Sign
    device: torch.device
    channel: Channel | None
    work: Any = None
    future: Any = None
    handed_out: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # the program's objects for that future
    counted: list[tuple[torch.Tensor, int | None]] = field(default_factory=list)  # each output's version at the call
    storages: set[Hashable] = field(default_factory=set)
    kept_until: int = 0  # that many calls have begun
    earlier: list[Flight] = field(default_factory=list)  # of a barrier: the calls whose end it shows
    download: Download | None = None  # it has ended, and is still being read

    @property
    def is_on_the_host(self) -> bool:
        return self.device.type == "cpu"

    @property
    def bytes_held(self) -> int:
        tensors = with_memory([*self.inputs, *self.outputs])
        return sum({hooks.storage_key(each): each.untyped_storage().nbytes() for each in tensors}.values())

    def has_ended(self) -> bool:
        """Asking would end a capture."""
        return self.work is None or (not devices.is_capturing(self.device) and bool(self.work.is_completed()))

    def can_be_waited_for(self) -> bool:
        """By Python code. Only for a call that has ended, since it lets go of a work that nobody else holds."""
        if self.work is not None:
            reference, self.work = weakref.ref(self.work), None
            self.work = reference()
        return self.work is not None or bool(self.handed_out)

    def is_forgotten(self) -> bool:
        if self.sign is Sign.WAIT_TENSOR:
            return all(map(c10d.is_alone, self.outputs))
        if self.sign is Sign.CALLBACK or not self.has_ended() or self.can_be_waited_for():
            return False
        if self.sign is Sign.WORK or self.noted is None:
            return True
        # Native code may hold its work or its future, as DDP's reducer does, which has views of its buckets.
        known = with_memory([*self.inputs, *self.outputs, *(each for each, _ in self.counted)])
        return all(c10d.is_alone(each, known) for each in self.outputs)


def with_memory(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [each for each in tensors if _is_plain(each) and is_dense(each) and is_addressable(each)]


def _is_plain(tensor: torch.Tensor) -> bool:
    """A subclass's op comes again with the tensors inside."""
    return not (tensor.is_meta or hooks.handles_dispatch([type(tensor)]))


def future_of(work: Any) -> Any:
    """None for work without one, like gloo's reduce-scatter, which copies its result only when it is waited for."""
    try:
        return None if work is None else work.get_future()
    except RuntimeError:
        return None
