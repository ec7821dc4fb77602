"""The way of a collective: its number, a note of what it is given, the program's call, and then its flight."""

from __future__ import annotations

import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ulprit.containment import clock
from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.frontends.torch.collectives.flight import Flight, Sign, future_of
from ulprit.frontends.torch.collectives.flights import FAILED, NOT_AWAITED, Flights
from ulprit.frontends.torch.collectives.groups import Channel, Groups
from ulprit.frontends.torch.collectives.reading import size_of, values_of
from ulprit.frontends.torch.collectives.table import BETWEEN_PAIRS, FORMS, RESULT, WAIT, WITHOUT_DATA, Part, Piece
from ulprit.frontends.torch.pipeline import Pipeline
from ulprit.frontends.torch.runtime import devices, hooks
from ulprit.frontends.torch.runtime.environment import describe_environment
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.schema import Schema, describe_op
from ulprit.frontends.torch.runtime.sites import OpSite
from ulprit.frontends.torch.runtime.tensors import describe, is_addressable, require_plain, tensors_in
from ulprit.frontends.torch.runtime.transparency import c10d
from ulprit.judging.collectives.digests import Reduction
from ulprit.session import blind_spots
from ulprit.session.collectives.exchange import PAUSE_SECONDS, Call, Noted, RankEvent
from ulprit.session.collectives.share import Share
from ulprit.session.event import SKIPPED
from ulprit.session.execution import Execution
from ulprit.session.session import Session
from ulprit.settings import Depth
from ulprit.verdicts import Judgement, Kind

LAST_SECONDS = 2.0  # chosen: at the end of a check, for the notes of ranks that are a little behind
LOOK_SECONDS = 0.1  # chosen: between two looks for them while the program goes on
BUSIEST = 0.01  # chosen: the share of the time that those looks may take
UNFINISHED = Judgement.unchecked(Kind.NOT_OBSERVABLE, "its device had not finished it when the check ended")
UNWRITTEN_TERMS = Judgement.unchecked(
    Kind.INCONCLUSIVE,
    "it has elements that no op has written, as from `empty`. They hold almost zero under the check and anything "
    "without it, so this is a bug unless the program discards their results",
)


class _Event(RankEvent):
    def environment(self) -> dict[str, Any]:
        return describe_environment(dict.fromkeys([devices.HOST, self.device]))


@dataclass
class _Launch:
    """What is known of a call before it runs."""

    schema: Schema
    arguments: dict[str, Any]
    event: _Event
    backend: Any = None
    channel: Channel | None = None
    number: int = 0
    part: Part | None = None
    unread: tuple[Noted, list[Piece]] | None = None  # what it gives, once it is to be noted
    noted: Noted | None = None
    is_left_out: bool = False
    is_from_python: bool = field(default_factory=c10d.is_called_from_python)


class _Thread(threading.local):
    is_inside = False


class Follower:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._is_watching_work = pipeline, False
        self._start()
        os.register_at_fork(after_in_child=self._start)
        if torch.distributed.is_available():
            c10d.watch_deferrals()

    def _start(self) -> None:
        self._flights, self._groups, self._lock = Flights(), Groups(), threading.RLock()
        self._share: Share | None = None
        self._thread, self._has_finalizer, self._next_look = _Thread(), False, 0.0
        self.is_busy = False  # `before` has to see every op

    @contextmanager
    def _working(self, on_failure: Callable[[Judgement], object] | None = None) -> Iterator[None]:
        """Never around the program's own call or a wait for a device: the other rank may need another thread's call."""
        was_inside, self._thread.is_inside, unread = self._thread.is_inside, True, []
        try:
            with guarded(on_failure or partial(blind_spots.note, "following collectives")), self._lock:
                try:
                    yield
                finally:
                    flights, unread = self._flights, self._flights.unread()
                    is_waiting = any(each.needs_a_look for each in self._groups.exchanges.values())
                    self.is_busy = bool(flights.under_way or flights.arriving or is_waiting)
            for noted, download in unread:
                with guarded(), noted.timed():
                    download.fetch()
        finally:
            self._thread.is_inside = was_inside
        if unread:
            with self._working():
                self._flights.take_arrivals()

    def _told(self, method: Callable[..., None], *args: Any) -> None:
        """By a method of a work or a future, which the checker calls too."""
        if self.is_busy and not self._thread.is_inside:
            with self._working():
                method(self._flights, *args)

    def _start_of_callbacks(self, future: Any) -> Callable[[], None] | None:
        flight = self._flights.by_future.get(future) if self.is_busy else None
        return None if flight is None else partial(self._told, Flights.land_if_done, flight)

    def _destroyed(self) -> None:
        if self._groups.exchanges:
            with self._working():
                self._look()

    def _prepare(self) -> None:
        if not self._is_watching_work:
            self._is_watching_work, ended = True, partial(self._told, Flights.future_ended)
            failed = partial(self._told, Flights.failed)
            c10d.watch_work(
                partial(self._told, Flights.waited),
                partial(self._told, Flights.polled),
                lambda work, future: self._told(Flights.asked_for_future, work, future, ended),
                failed,
            )
            c10d.watch_futures(partial(self._told, Flights.waited_for_future), ended, self._start_of_callbacks, failed)
            c10d.watch_destruction(self._destroyed)
        if not self._has_finalizer:  # a forked rank ends without exit handlers
            self._has_finalizer = True
            multiprocessing.util.Finalize(None, self.conclude, (None,), exitpriority=0)

    def takes(self, schema: Schema, tensors: Sequence[torch.Tensor]) -> bool:
        is_known = schema.name in FORMS or schema.base in WITHOUT_DATA or schema.base in BETWEEN_PAIRS
        return is_known and not any(each.is_meta for each in tensors)

    def before(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Any op of the program's."""
        if self._flights.under_way and hooks.is_operator(op) and self._flights.may_meet(tensors_in([args, kwargs])):
            with self._working():
                schema = describe_op(op)
                self._flights.touched(tensors_in([args, kwargs]))
                if schema.written and schema.computes and not schema.is_collective:
                    arguments = schema.bind(args, kwargs)
                    self._flights.written(tensors_in([arguments[name] for name in schema.written]))
        if clock.monotonic() >= self._next_look:
            self.settle()

    def before_a_launch(self, arguments: Any) -> None:
        """Of a kernel that is no op, and counts no write in a tensor's version."""
        if self._flights.under_way and self._flights.may_meet(tensors_in(arguments)):
            with self._working():
                self._flights.touched(tensors_in(arguments))
                self._flights.written_anywhere(tensors_in(arguments))

    def settle(self) -> None:
        """Records what can be judged by now."""
        if self.is_busy and not self._thread.is_inside:
            with self._working():
                started = clock.monotonic()
                self._look()
                self._flights.drop_forgotten()
                self._next_look = clock.monotonic() + max(LOOK_SECONDS, (clock.monotonic() - started) / BUSIEST)

    def _look(self) -> None:
        self._flights.take_arrivals()
        for exchange in (each for each in self._groups.exchanges.values() if each.waiting):
            exchange.look()
        self._groups.sweep()

    def run(self, execution: Execution, schema: Schema, arguments: dict[str, Any], site: OpSite) -> Any:
        sessions, device = self._pipeline.sessions, devices.device_of(tensors_in(arguments))
        launch = _Launch(schema, arguments, event := _Event(schema.name, device, site))
        execution.event, self._pipeline.has_collectives = event, True
        if schema.base not in WITHOUT_DATA:
            with guarded(event.fail):
                self._list_unwritten_terms(schema, arguments, device)
            with guarded(event.fail):
                self._pipeline.checker.other_writers.note_collective(arguments)
                # Symmetric memory and the like may write anywhere in a storage.
                stays_inside = schema.name in FORMS or schema.base in BETWEEN_PAIRS
                self._pipeline.before_unseen_writes(arguments, stays_inside)
        with self._working(event.fail):
            self._begin(launch)
        if launch.unread is not None:
            self._give(launch, *launch.unread)
        sessions.note_running(schema.name)
        try:
            result = execution()
        except BaseException:
            if launch.noted is not None:
                with self._working():
                    launch.noted.give_up(FAILED)
            elif schema.name == WAIT:
                self._told(Flights.waited_for_tensor, arguments["tensor"], True)
            raise
        finally:
            sessions.note_running("")
        with self._working(event.fail if launch.noted is None else launch.noted.give_up):
            self._follow(launch, result)
        if launch.noted is None:
            self._count(launch)
        return result

    def _list_unwritten_terms(self, schema: Schema, arguments: dict[str, Any], device: torch.device) -> None:
        """The marker hides what they do to a plain run, and nothing follows them to the ranks that may use them."""
        if (form := FORMS.get(schema.name)) is None or not form.reduces or devices.is_capturing(device):
            return
        if any(map(self._pipeline.checker.unwritten.is_in, tensors_in(arguments[form.given]))):
            blind_spots.note(f"the input of {schema.name}", UNWRITTEN_TERMS)

    def _count(self, launch: _Launch) -> None:
        sessions, event = self._pipeline.sessions, launch.event
        if event.judgement.problems:
            with guarded():
                sessions.record(event)
        elif launch.is_left_out:
            sessions.count_left_out(event.op, event.device)
        else:
            sessions.count_unneeded()

    def _begin(self, launch: _Launch) -> None:
        self._prepare()
        schema, arguments, device = launch.schema, launch.arguments, launch.event.device
        if (group := c10d.group_of(arguments)) is not None:
            launch.backend = c10d.backend_of(group, device)
            launch.channel = self._groups.channel(group, launch.backend)
            launch.number = launch.channel.numbering.before(c10d.counter_of(launch.backend))
        if schema.base in WITHOUT_DATA:
            return
        if (form := FORMS.get(schema.name)) is None:
            self._flights.written(tensors_in(arguments) if "recv" in schema.base else ())
            raise NoJudgement("sends and receives between two ranks are not compared", Kind.NOT_OBSERVABLE)
        devices.refuse_a_capture(device)
        part = launch.part = Part(form, arguments, schema.written, group.rank(), group.size())
        self._flights.drop_forgotten()
        self._flights.make_room()
        is_contended = self._flights.are_writing(tensors_in(arguments))
        self._flights.written(part.overwritten())
        if not self._pipeline.sessions.want(schema.name):
            launch.event.judgement = SKIPPED
        elif c10d.is_deferring():
            raise NoJudgement("it only runs at the end of a coalescing block, which is not seen", Kind.NOT_OBSERVABLE)
        elif is_contended:
            raise NoJudgement("an earlier collective may still be writing its tensors", Kind.NOT_OBSERVABLE)
        else:
            self._note(launch, part, group)

    def _note(self, launch: _Launch, part: Part, group: Any) -> None:
        assert launch.channel is not None
        sessions, event, tensors = self._pipeline.sessions, launch.event, list(tensors_in(launch.arguments))
        for tensor in tensors:
            require_plain(tensor)
            if tensor.numel() and not is_addressable(tensor):
                raise NoJudgement("collectives of lazy tensors are not supported", Kind.NOT_OBSERVABLE)
        reduction, given, share = _reduction(part), part.given(), self._current_share()
        if share is not None and not share.takes(launch.number, size_of(given) + sum(each.nbytes for each in tensors)):
            launch.is_left_out = True
            return
        exchange = self._groups.exchange(group, launch.channel)
        if (refusal := exchange.refusal()) is not None:
            event.judgement = refusal
            return
        if part.overlaps():
            raise NoJudgement("its tensors overlap, which leaves its result undefined", Kind.INCONCLUSIVE)
        event.described = OpEvent(event.op, event.device, OpSite(), launch.arguments).inputs()
        event.described = [each for each in event.described if not each.startswith(("async_op=", "timeout="))]
        kind = f"{part.form.pattern} {reduction} {part.root}"
        odd = next((each for each in tensors if not each.is_contiguous()), None)
        remark = "" if odd is None else f"{describe(odd)} is not contiguous, and backends may take it as if it were"
        call = Call(event, sessions, launch.number, launch.channel.numbering.start, kind, reduction, remark)
        launch.unread = Noted(exchange, call, share), given

    def _give(self, launch: _Launch, noted: Noted, given: list[Piece]) -> None:
        with guarded(launch.event.fail):
            devices.wait_for(each.tensor for each in given)  # what is queued there is the program's time
            with noted.timed():
                values = values_of(given)
                with self._working(launch.event.fail):
                    noted.exchange.give(noted.call, values)
                    launch.noted = noted

    def _current_share(self) -> Share | None:
        sessions = self._pipeline.sessions
        if sessions.depth is Depth.FULL and sessions.budget is None:
            return None
        if self._share is None or self._share.budget is not sessions.budget:
            self._share = Share(sessions.budget)
        return self._share

    def _follow(self, launch: _Launch, result: Any) -> None:
        schema, part = launch.schema, launch.part
        if launch.channel is not None:
            numbering, counter = launch.channel.numbering, c10d.counter_of(launch.backend)
            if part is None or c10d.is_deferring():
                numbering.after_other_work(counter, schema.base in BETWEEN_PAIRS)
            elif not numbering.after_a_collective(counter) and launch.noted is not None:
                raise NoJudgement("its backend's counter of calls stood still", Kind.NOT_OBSERVABLE)
        if schema.name == WAIT:
            self._flights.waited_for_tensor(launch.arguments["tensor"])
        if schema.base == "barrier" and launch.channel is not None:
            barrier = Flight(None, [], [], [], Sign.WORK, launch.event.device, launch.channel, c10d.work_of(result))
            self._flights.add_a_barrier(barrier)
        if part is None:
            return
        is_functional = part.form.got == RESULT
        inputs, pieces = list(tensors_in(part.arguments[part.form.given])), part.got(result) if launch.noted else []
        outputs = list(tensors_in(result)) if is_functional else part.overwritten()
        flight = Flight(launch.noted, inputs, outputs, pieces, Sign.WAIT_TENSOR, launch.event.device, launch.channel)
        if not is_functional:
            flight.work, flight.sign = c10d.work_of(result), Sign.WORK if launch.is_from_python else Sign.TOUCH
        if is_functional and not any(each.numel() for each in outputs):
            self._flights.land(flight)
        elif not is_functional and flight.work is None:
            # From PyTorch 2.8, NCCL runs a call without `async_op` in the current stream, and returns no work.
            if launch.arguments.get("async_op", True):
                self._flights.abandon(flight, NOT_AWAITED)
            self._flights.land(flight)
        else:
            flight.future = future_of(flight.work) if flight.sign is Sign.TOUCH else None
            self._flights.add(flight)

    def conclude(self, session: Session | None) -> None:
        """At the end of a check, or of the process. Nothing that is under way is waited for."""
        with self._working():
            self._flights.future_ended()
        with self._working():
            flights, deadline = self._flights, clock.monotonic() + LAST_SECONDS
            is_last = session is None or all(each is session for each in self._pipeline.sessions)
            for flight in list(flights.under_way):
                if is_last or (flight.noted is not None and session in list(flight.noted.call.sessions)):
                    flights.abandon(flight, NOT_AWAITED)
            flights.take_arrivals()
            while flights.arriving and clock.monotonic() < deadline:
                time.sleep(PAUSE_SECONDS)
                flights.take_arrivals()
            while flights.arriving:
                flights.arriving.pop().noted.give_up(UNFINISHED)
            for exchange in self._groups.exchanges.values():
                exchange.conclude(deadline)
            if is_last:
                self._groups.leave()


def _reduction(part: Part) -> Reduction | None:
    if not part.form.reduces:
        return None
    if (name := c10d.reduction_of(part.arguments["reduce_op"])) is None:
        raise NoJudgement("this release of PyTorch does not tell which reduction it is", Kind.NOT_OBSERVABLE)
    if name not in list(Reduction):
        raise NoJudgement(f"PyTorch does not show the factor of {name.upper()} to a check", Kind.NOT_OBSERVABLE)
    return Reduction(name)
