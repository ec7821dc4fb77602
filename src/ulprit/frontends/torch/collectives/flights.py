"""Calls that are under way. A result is read when the program learns that it is complete, or else not at all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.collectives.flight import Flight, Sign, future_of, with_memory
from ulprit.frontends.torch.collectives.reading import MOST_PINNED, Download
from ulprit.frontends.torch.runtime import devices, hooks
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.tensors import Span, tensors_in
from ulprit.frontends.torch.runtime.transparency import c10d
from ulprit.session.collectives.exchange import Noted
from ulprit.verdicts import Judgement, Kind

MOST_UNDER_WAY = 4096  # chosen: more than the buckets or parameters of one step
LOOKED_AT = 32  # chosen: the oldest of those, at each new call, for whether the program has dropped them
MOST_HELD = 2**28  # chosen: bytes of results that only an op will show to be wanted, as much as screens may hold
GRACE = 8  # chosen: later calls, for native code to take a result. PyTorch's coalesced broadcast is two ahead
OVERWRITTEN = Judgement.unchecked(Kind.NOT_OBSERVABLE, "its tensors were written again before it was seen to end")
FAILED = Judgement.unchecked(Kind.NOT_OBSERVABLE, "the collective, or the wait for it, raised an error")
MAYBE_WRITTEN = Judgement.unchecked(Kind.NOT_OBSERVABLE, "a kernel took its memory before it was seen to end")
NOT_AWAITED = Judgement.unchecked(Kind.NOT_OBSERVABLE, "the program was not seen to wait for its result")


class Arrival(NamedTuple):
    noted: Noted
    download: Download
    flight: Flight


def _overlap(tensor: torch.Tensor, others: list[torch.Tensor]) -> bool:
    return any(Span.of(tensor).overlaps(Span.of(each)) for each in with_memory(others))


class Flights:
    def __init__(self) -> None:
        self.under_way: dict[Flight, None] = {}  # in order
        self.arriving: list[Arrival] = []
        self.by_future: WeakKeyDictionary[Any, Flight] = WeakKeyDictionary()  # those that the program was given
        self._by_storage: defaultdict[Hashable, set[Flight]] = defaultdict(set)
        self._by_work: WeakKeyDictionary[Any, Flight] = WeakKeyDictionary()
        self._calls = 0
        self._with_callbacks: set[Flight] = set()

    def add(self, flight: Flight) -> None:
        flight.counted = [(each, c10d.version_of(each)) for each in flight.outputs if flight.work is not None]
        # Aliases stay where the call writes, even if the program points its tensors elsewhere.
        aliases = {id(each): each.detach() for each in [*flight.outputs, *(each.tensor for each in flight.pieces)]}
        flight.outputs = [aliases[id(each)] for each in with_memory(flight.outputs)]
        flight.pieces = [each._replace(tensor=aliases[id(each.tensor)]) for each in flight.pieces]
        flight.storages = set(map(hooks.storage_key, with_memory([*flight.inputs, *flight.outputs])))
        self._calls += 1
        flight.kept_until = self._calls + GRACE * (flight.sign is Sign.TOUCH)
        self.under_way[flight] = None
        for key in flight.storages:
            self._by_storage[key].add(flight)
        if flight.work is not None:
            self._by_work[flight.work] = flight
        if len(self.under_way) > MOST_UNDER_WAY:
            self.abandon(next(iter(self.under_way)), NOT_AWAITED)

    def add_a_barrier(self, barrier: Flight) -> None:
        barrier.earlier = [each for each in self.under_way if each.channel is barrier.channel and each.noted]
        if barrier.earlier and barrier.work is not None:
            self.add(barrier)

    def _remove(self, flight: Flight) -> None:
        self.under_way.pop(flight, None)
        self._with_callbacks.discard(flight)
        if flight.work is not None:
            self._by_work.pop(flight.work, None)
        for future in flight.handed_out:
            self.by_future.pop(future, None)
        for key in flight.storages:
            self._by_storage[key].discard(flight)
            if not self._by_storage[key]:
                del self._by_storage[key]
        # A future keeps its callback, and with it this flight.
        flight.work = flight.future = flight.download = None
        flight.storages, flight.earlier = set(), []
        flight.inputs, flight.outputs, flight.pieces, flight.counted = [], [], [], []

    def abandon(self, flight: Flight, judgement: Judgement) -> None:
        """Its memory is still followed."""
        noted, flight.noted = flight.noted, None
        if noted is not None:
            noted.give_up(judgement)
        if judgement is NOT_AWAITED:
            self._remove(flight)

    def land(self, flight: Flight, wait: Callable[[], object] | None = None) -> None:
        """Its result is complete for the current stream: the program has seen to that, or else `wait` does."""
        if flight.download is not None:
            flight.download.go_first()
            return
        noted, flight.noted, earlier = flight.noted, None, flight.earlier
        self._with_callbacks.discard(flight)
        if noted is not None:
            with guarded(noted.give_up), noted.timed():
                download = self._download(noted, flight, wait)
                self.arriving.append(Arrival(noted, download, flight))
                # Nothing orders the program's other streams and threads after this read, so they are followed on.
                flight.download = download if download.blocks or (download.is_queued and wait is not None) else None
        if flight.download is None:
            self._remove(flight)
        for each in (each for each in earlier if each.noted is not None and each.can_be_waited_for()):
            self._poll(each)
        self.take_arrivals()

    def _download(self, noted: Noted, flight: Flight, wait: Callable[[], object] | None) -> Download:
        if devices.is_capturing(flight.device):  # a wait would become part of the program's graph, or end its capture
            raise NoJudgement("it was waited for while a device graph was captured", Kind.NOT_OBSERVABLE)
        if wait is not None:
            wait()
        room = MOST_PINNED - sum(each.download.bytes_pinned for each in self.arriving)
        return Download(flight.pieces, None if noted.share is None else room)

    def unread(self) -> list[tuple[Noted, Download]]:
        """What this thread has to fetch before the program goes on."""
        return [(each.noted, each.download) for each in self.arriving if each.download.is_to_be_fetched]

    def take_arrivals(self) -> None:
        arriving, self.arriving = self.arriving, []
        for arrival in arriving:
            noted, download, flight = arrival
            with guarded(noted.give_up), noted.timed():
                if not download.has_arrived:
                    self.arriving.append(arrival)
                    continue
                noted.get(download.values())
            self._remove(flight)

    def _near(self, tensors: Iterable[torch.Tensor]) -> list[tuple[torch.Tensor, Flight]]:
        tensors = with_memory(tensors)
        return [(each, flight) for each in tensors for flight in self._by_storage.get(hooks.storage_key(each), ())]

    def may_meet(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Asked before every op, outside of any guard, so it raises nothing."""
        for tensor in tensors:
            with suppress(Exception):  # it has no storage
                if hooks.storage_key(tensor) in self._by_storage:
                    return True
        return False

    def are_writing(self, tensors: Iterable[torch.Tensor]) -> bool:
        return any(not flight.download and _overlap(each, flight.outputs) for each, flight in self._near(tensors))

    def touched(self, tensors: Iterable[torch.Tensor]) -> None:
        """Before an op that takes them."""
        for tensor, flight in self._near(tensors):
            is_a_sign = flight.sign in (Sign.TOUCH, Sign.CALLBACK) or flight.download is not None
            if is_a_sign and _overlap(tensor, flight.outputs or flight.inputs):
                self.land_if_done(flight)

    def written(self, tensors: Iterable[torch.Tensor]) -> None:
        """Before an op that writes them, and after `touched`."""
        for tensor, flight in self._near(tensors):
            if _overlap(tensor, [*flight.inputs, *flight.outputs]) and not c10d.is_inside(flight.work):
                self.abandon(flight, OVERWRITTEN)

    def written_anywhere(self, tensors: Iterable[torch.Tensor]) -> None:
        """Before a kernel that gets pointers to them, each of which reaches all of its storage."""
        for _, flight in self._near(tensors):
            if flight.download is not None:
                flight.download.go_first()
            self.abandon(flight, MAYBE_WRITTEN)

    def land_if_done(self, flight: Flight, is_awaited: bool = False) -> None:
        """Waiting for a future that is done only orders streams, and raises the call's error if it has failed."""
        if flight.download is None and (flight.future is None or not flight.future.done()):
            return
        if flight.sign is Sign.TOUCH and any(c10d.version_of(each) != version for each, version in flight.counted):
            self.abandon(flight, OVERWRITTEN)
        self.land(flight, None if is_awaited else partial(_wait_for, flight.future))

    def waited_for_tensor(self, tensor: torch.Tensor, has_failed: bool = False) -> None:
        for flight in {flight for _, flight in self._near([tensor])}:
            if flight.sign is Sign.WAIT_TENSOR and _overlap(tensor, flight.outputs):
                if has_failed:
                    self.abandon(flight, FAILED)
                self.land(flight)

    def failed(self, handle: Any) -> None:
        """The wait for a work or a future. After a timeout the call may still write."""
        if (flight := self._by_work.get(handle) or self.by_future.get(handle)) is not None:
            self.abandon(flight, FAILED)

    def waited(self, work: Any) -> None:
        if (flight := self._by_work.get(work)) is not None:
            self.land(flight)

    def polled(self, work: Any) -> None:
        """`is_completed` is also true of work that has failed, and orders no stream."""
        if (flight := self._by_work.get(work)) is not None:
            self._poll(flight)

    def _poll(self, flight: Flight) -> None:
        flight.future = flight.future or future_of(flight.work)
        self.land_if_done(flight)

    def asked_for_future(self, work: Any, future: Any, callback: Callable[[], None]) -> None:
        """The program's callbacks may write the result, in a thread that is not watched.

        NCCL's future is done at once, before the result is there. Its `wait` and its callbacks order their streams.
        """
        if (flight := self._by_work.get(work)) is None:
            return
        self.by_future[future] = flight
        flight.handed_out.add(future)
        if flight.sign is Sign.CALLBACK or flight.download is not None:
            return
        flight.future, flight.sign = future_of(work), Sign.TOUCH  # an object of its own, so that the program's can die
        flight.counted = [(each, c10d.version_of(each)) for each, _ in flight.counted]
        if not future.done():
            flight.sign = Sign.CALLBACK
            self._with_callbacks.add(flight)
            flight.future.add_done_callback(lambda _: callback())
        if flight.sign is Sign.CALLBACK or flight.is_on_the_host:
            self.land_if_done(flight)

    def waited_for_future(self, future: Any, value: Any) -> None:
        """One that is made of others, as by `collect_all`, shows their calls by its value."""
        if (flight := self.by_future.get(future)) is not None:
            self.land_if_done(flight, is_awaited=True)
        for part in value if isinstance(value, list) else ():
            with suppress(Exception):  # it has failed, which the program will learn itself
                if isinstance(part, torch.Future) and part.done():
                    self.waited_for_future(part, part.value())
        self.touched(tensors_in(value))
        self.future_ended()

    def future_ended(self) -> None:
        for flight in list(self._with_callbacks):
            self.land_if_done(flight)

    def drop_forgotten(self) -> None:
        """What the program and PyTorch no longer hold will never be waited for, and must not be kept alive here."""
        for flight in list(islice(self.under_way, LOOKED_AT)):
            if self._calls >= flight.kept_until and flight.download is None and flight.is_forgotten():
                self.abandon(flight, NOT_AWAITED)

    def make_room(self) -> None:
        """Before a new call, among the results that native code may still want."""
        if hooks.is_in_backward():  # DDP takes its buckets at the end of it
            return
        held = 0
        for flight in [each for each in reversed(self.under_way) if each.sign is Sign.TOUCH and not each.download]:
            if held > MOST_HELD and flight.has_ended() and not flight.can_be_waited_for():
                self.abandon(flight, NOT_AWAITED)
            else:
                held += flight.bytes_held


def _wait_for(future: Any) -> None:
    try:
        future.wait()
    except Exception:
        raise NoJudgement(FAILED.problems[0].summary, Kind.NOT_OBSERVABLE) from None
