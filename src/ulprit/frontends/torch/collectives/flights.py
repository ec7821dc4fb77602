"""Calls that are under way. A result is read when the program learns that it is complete, or else not at all."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import islice
from typing import Any

import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.collectives.reading import Download
from ulprit.frontends.torch.collectives.table import Piece
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.tensors import Span, is_addressable, is_dense
from ulprit.frontends.torch.runtime.transparency import c10d
from ulprit.session.collectives.exchange import Noted
from ulprit.verdicts import Judgement, Kind

MOST_UNDER_WAY = 4096  # chosen: more than the buckets or parameters of one step
LOOKED_AT = 32  # chosen: the oldest of those, at each new call, for whether the program has dropped them
OVERWRITTEN = Judgement.unchecked(Kind.NOT_OBSERVABLE, "its tensors were written again before it was seen to end")
NOT_AWAITED = Judgement.unchecked(Kind.NOT_OBSERVABLE, "the program was not seen to wait for its result")


class Sign(Enum):
    """What shows that the program knows of the end."""

    WORK = auto()  # a method of its work returns
    WAIT_TENSOR = auto()
    CALLBACK = auto()  # ours is the first on its future
    TOUCH = auto()  # an op takes the result, and the future is done. DDP's reducer waits in C++, and then makes views


@dataclass(eq=False)
class Flight:
    """Calls that are left out are followed too: while they write a tensor, no later call's notes may be taken of it."""

    noted: Noted | None
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    pieces: list[Piece]
    sign: Sign
    work: Any = None
    future: Any = None
    counted: list[tuple[torch.Tensor, int | None]] = field(default_factory=list)  # each output's version at the call
    storages: set[Hashable] = field(default_factory=set)


def _with_memory(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [each for each in tensors if _is_plain(each) and is_dense(each) and is_addressable(each)]


def _is_plain(tensor: torch.Tensor) -> bool:
    """A subclass's op comes again with the tensors inside."""
    return not (tensor.is_meta or hooks.handles_dispatch([type(tensor)]))


def _overlap(tensor: torch.Tensor, others: list[torch.Tensor]) -> bool:
    return any(Span.of(tensor).overlaps(Span.of(each)) for each in _with_memory(others))


class Flights:
    def __init__(self) -> None:
        self.under_way: dict[Flight, None] = {}  # in order
        self.arriving: list[tuple[Noted, Download]] = []
        self._by_storage: defaultdict[Hashable, set[Flight]] = defaultdict(set)
        self._by_work: dict[int, Flight] = {}
        self._with_callbacks: set[Flight] = set()

    def add(self, flight: Flight) -> None:
        flight.counted = [(each, c10d.version_of(each)) for each in flight.outputs if flight.work is not None]
        # Aliases stay where the call writes, even if the program points its tensors elsewhere.
        aliases = {id(each): each.detach() for each in [*flight.outputs, *(each.tensor for each in flight.pieces)]}
        flight.outputs = [aliases[id(each)] for each in _with_memory(flight.outputs)]
        flight.pieces = [each._replace(tensor=aliases[id(each.tensor)]) for each in flight.pieces]
        flight.storages = set(map(hooks.storage_key, _with_memory([*flight.inputs, *flight.outputs])))
        self.under_way[flight] = None
        for key in flight.storages:
            self._by_storage[key].add(flight)
        if flight.work is not None:
            self._by_work[id(flight.work)] = flight
        if len(self.under_way) > MOST_UNDER_WAY:
            self.abandon(next(iter(self.under_way)), NOT_AWAITED)

    def _remove(self, flight: Flight) -> None:
        self.under_way.pop(flight, None)
        self._with_callbacks.discard(flight)
        self._by_work.pop(id(flight.work), None)
        for key in flight.storages:
            self._by_storage[key].discard(flight)
            if not self._by_storage[key]:
                del self._by_storage[key]
        # A future keeps its callback, and with it this flight.
        flight.work = flight.future = None
        flight.inputs, flight.outputs, flight.pieces, flight.counted = [], [], [], []

    def abandon(self, flight: Flight, judgement: Judgement) -> None:
        """Its memory is still followed."""
        noted, flight.noted = flight.noted, None
        if noted is not None:
            noted.give_up(judgement)
        if judgement is NOT_AWAITED:
            self._remove(flight)

    def land(self, flight: Flight, wait: Callable[[], object] = lambda: None) -> None:
        """Its result is complete, at least for the current stream once `wait` has returned."""
        noted, pieces = flight.noted, flight.pieces
        self._remove(flight)
        if noted is not None:
            with guarded(noted.give_up), noted.timed():
                wait()
                self.arriving.append((noted, Download(pieces)))
        self.take_arrivals()

    def take_arrivals(self) -> None:
        arriving, self.arriving = self.arriving, []
        for noted, download in arriving:
            with guarded(noted.give_up), noted.timed():
                if download.has_arrived:
                    noted.get(download.values())
                else:
                    self.arriving.append((noted, download))

    def _near(self, tensors: Iterable[torch.Tensor]) -> list[tuple[torch.Tensor, Flight]]:
        tensors = _with_memory(tensors)
        return [(each, flight) for each in tensors for flight in self._by_storage.get(hooks.storage_key(each), ())]

    def may_meet(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Asked before every op, outside of any guard, so it raises nothing."""
        for tensor in tensors:
            with suppress(Exception):  # it has no storage
                if hooks.storage_key(tensor) in self._by_storage:
                    return True
        return False

    def are_writing(self, tensors: Iterable[torch.Tensor]) -> bool:
        return any(_overlap(tensor, flight.outputs) for tensor, flight in self._near(tensors))

    def touched(self, tensors: Iterable[torch.Tensor]) -> None:
        """Before an op that takes them."""
        for tensor, flight in self._near(tensors):
            if flight.sign in (Sign.TOUCH, Sign.CALLBACK) and _overlap(tensor, flight.outputs or flight.inputs):
                self._land_if_done(flight)

    def written(self, tensors: Iterable[torch.Tensor]) -> None:
        """Before an op that writes them, and after `touched`."""
        for tensor, flight in self._near(tensors):
            if _overlap(tensor, [*flight.inputs, *flight.outputs]) and not c10d.is_inside(flight.work):
                self.abandon(flight, OVERWRITTEN)

    def _land_if_done(self, flight: Flight) -> None:
        """Waiting for a future that is done only orders streams, and raises the call's error if it has failed."""
        if (future := flight.future) is None or not future.done():
            return
        if flight.sign is Sign.TOUCH and any(c10d.version_of(each) != version for each, version in flight.counted):
            self.abandon(flight, OVERWRITTEN)
        self.land(flight, partial(_wait_for, future))

    def waited_for_tensor(self, tensor: torch.Tensor) -> None:
        for flight in {flight for _, flight in self._near([tensor])}:
            if flight.sign is Sign.WAIT_TENSOR and _overlap(tensor, flight.outputs):
                self.land(flight)

    def waited(self, work: Any) -> None:
        if (flight := self._by_work.get(id(work))) is not None:
            self.land(flight)

    def polled(self, work: Any) -> None:
        """`is_completed` is also true of work that has failed, and orders no stream."""
        if (flight := self._by_work.get(id(work))) is not None:
            flight.future = flight.future or future_of(work)
            self._land_if_done(flight)

    def asked_for_future(self, work: Any, future: Any, callback: Callable[[], None]) -> None:
        """The program's callbacks may write the result, in a thread that is not watched.

        NCCL's future is done at once, and runs each callback in a stream of its own, where a copy would race.
        """
        if (flight := self._by_work.get(id(work))) is None or flight.sign is Sign.CALLBACK:
            return
        flight.future, flight.sign = future, Sign.TOUCH
        flight.counted = [(each, c10d.version_of(each)) for each, _ in flight.counted]
        if not future.done():
            flight.sign = Sign.CALLBACK
            self._with_callbacks.add(flight)
            future.add_done_callback(lambda _: callback())
        if flight.sign is Sign.CALLBACK or all(each.is_cpu for each in flight.outputs):
            self._land_if_done(flight)

    def future_ended(self) -> None:
        for flight in list(self._with_callbacks):
            self._land_if_done(flight)

    def drop_forgotten(self) -> None:
        """What the program and PyTorch no longer hold will never be waited for, and must not be kept alive here."""
        for flight in list(islice(self.under_way, LOOKED_AT)):
            if flight.sign is Sign.WORK and flight.work.is_completed():
                reference, key, flight.work = weakref.ref(flight.work), id(flight.work), None
                flight.work = reference()
                if flight.work is None:
                    del self._by_work[key]
                    self.abandon(flight, NOT_AWAITED)
            elif flight.sign is Sign.WAIT_TENSOR and all(map(c10d.is_alone, flight.outputs)):
                self.abandon(flight, NOT_AWAITED)


def future_of(work: Any) -> Any:
    """None for work without one, like gloo's reduce-scatter, which copies its result only when it is waited for."""
    try:
        return work.get_future()
    except RuntimeError:
        return None


def _wait_for(future: Any) -> None:
    try:
        future.wait()
    except Exception:
        raise NoJudgement("the collective failed", Kind.NOT_OBSERVABLE) from None
