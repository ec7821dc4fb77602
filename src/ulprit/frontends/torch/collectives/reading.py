"""The values of a call's pieces, on the host."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.collectives.table import Piece
from ulprit.frontends.torch.runtime import devices
from ulprit.frontends.torch.runtime.tensors import Layout, read
from ulprit.judging.collectives.digests import Place
from ulprit.numerics.formats import Array
from ulprit.session.memory import require_room
from ulprit.verdicts import Kind

# Chosen. PyTorch never gives pinned memory back, and reuses a block only for its own size. So copies come in chunks,
# and the bytes under way, about one large layer's weights, limit what stays.
CHUNK_BYTES, MOST_PINNED = 2**24, 2**31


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

    def __init__(self, pieces: Sequence[Piece], room: int | None) -> None:
        """`room` is for pinned memory, in bytes."""
        self._pieces, self._thread = pieces, threading.get_ident()
        self._device = devices.device_of(each.tensor for each in pieces)
        self._stream = devices.current_stream(self._device)
        self._event: Any = None
        self._places = [(each.place, id(each.tensor), each.elements) for each in pieces]
        self._copies: dict[int, tuple[Layout, list[torch.Tensor]]] = {}
        self._fetched: dict[Place, Array] | Exception | None = None
        self._is_overtaken, self.bytes_pinned = False, 0
        if hasattr(self._stream, "record_event"):
            self._queue(room)

    def _queue(self, room: int | None) -> None:
        tensors = _tensors(self._pieces)
        self.bytes_pinned = sum(Layout.of(each).length * each.element_size() for each in tensors.values())
        if room is not None and self.bytes_pinned > room:
            reason = "its copy would take too much pinned memory at the default depth: use --depth full"
            raise NoJudgement(reason, Kind.TOO_LARGE)
        require_room(2 * self.bytes_pinned)
        is_protected = True
        for key, tensor in tensors.items():
            layout = Layout.of(tensor)
            chunks = tensor.as_strided((layout.length,), (1,)).split(CHUNK_BYTES // tensor.element_size())
            self._copies[key] = layout, [each.to("cpu", non_blocking=True, copy=True) for each in chunks]
            try:
                tensor.record_stream(self._stream)  # or once it is freed, another stream may get its memory too early
            except RuntimeError:  # its allocator lacks that, so the tensor is held instead
                is_protected = False
        self._event = self._stream.record_event()
        self._pieces = [] if is_protected else self._pieces

    @property
    def is_queued(self) -> bool:
        return self._event is not None

    @property
    def blocks(self) -> bool:
        """On a device without streams, the host has to wait."""
        return not self.is_queued and self._device.type != "cpu"

    @property
    def is_to_be_fetched(self) -> bool:
        return self.blocks and self._fetched is None and self._thread == threading.get_ident()

    def fetch(self) -> None:
        """Under no lock. A failure comes out of `values`."""
        try:
            self._fetched = values_of(self._pieces)
        except Exception as error:
            self._fetched = error

    def go_first(self) -> None:
        """The current stream or thread may be about to write the results."""
        if not self.is_queued:
            self._is_overtaken |= self._fetched is None and self._thread != threading.get_ident()
        elif (
            not devices.is_capturing(self._device) and (stream := devices.current_stream(self._device)) != self._stream
        ):
            stream.wait_event(self._event)

    @property
    def has_arrived(self) -> bool:
        """On the host it has at once, and has to be read before the program goes on."""
        if self.is_queued:
            return not devices.is_capturing(self._device) and bool(self._event.query())
        return not self.blocks or self._fetched is not None

    def values(self) -> dict[Place, Array]:
        if self._is_overtaken:
            raise NoJudgement("another thread went on with its result while that was read", Kind.NOT_OBSERVABLE)
        if isinstance(self._fetched, Exception):
            raise self._fetched
        if not self.is_queued:
            return values_of(self._pieces) if self._fetched is None else self._fetched
        flat = {key: _joined(*each) for key, each in self._copies.items()}
        return {place: flat[key][elements] for place, key, elements in self._places}


def _joined(layout: Layout, chunks: list[torch.Tensor]) -> Array:
    run = np.concatenate([read(each, keep=False) for each in chunks])
    return np.ravel(layout.view(run, layout.offset)) if run.size else run
