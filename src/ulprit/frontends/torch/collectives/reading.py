"""The values of a call's pieces, on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.collectives.table import Piece
from ulprit.frontends.torch.runtime import devices
from ulprit.frontends.torch.runtime.tensors import read
from ulprit.judging.collectives.digests import Place
from ulprit.numerics.formats import Array
from ulprit.session.memory import require_room
from ulprit.verdicts import Kind


def size_of(pieces: Sequence[Piece]) -> int:
    """In bytes."""
    return sum(each.numel() * each.element_size() for each in _tensors(pieces).values())


def _tensors(pieces: Sequence[Piece]) -> dict[int, torch.Tensor]:
    return {id(each.tensor): each.tensor for each in pieces}


def values_of(pieces: Sequence[Piece]) -> dict[Place, Array]:
    """Valid until the tensors are next written."""
    require_room(size_of(pieces))
    flat = {key: np.ravel(read(tensor, keep=False)) for key, tensor in _tensors(pieces).items()}
    return {each.place: flat[id(each.tensor)][each.elements] for each in pieces}


class Download:
    """Of results that are complete in the order of the current stream, which may still be waiting for other ranks.

    The copies are queued behind that, and before whatever the program does next, so the host need not wait.
    """

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        self._event: Any = None
        self._device = devices.device_of(each.tensor for each in pieces)
        if devices.is_capturing(self._device):
            raise NoJudgement("it was waited for while a device graph was captured", Kind.NOT_OBSERVABLE)
        stream = devices.current_stream(self._device)
        if hasattr(stream, "record_event"):
            require_room(size_of(pieces))
            copies = {key: tensor.to("cpu", non_blocking=True, copy=True) for key, tensor in _tensors(pieces).items()}
            self._pieces = [each._replace(tensor=copies[id(each.tensor)]) for each in pieces]
            self._event = stream.record_event()

    @property
    def has_arrived(self) -> bool:
        """Without a stream it has at once, and has to be read before the program goes on."""
        return self._event is None or (not devices.is_capturing(self._device) and bool(self._event.query()))

    def values(self) -> dict[Place, Array]:
        return values_of(self._pieces)
