"""Receives every dispatched op, and sends those that compute down the pipeline. One per process."""

from __future__ import annotations

import multiprocessing.process
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import torch

from ulprit.containment.failures import is_out_of_memory
from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.frontends.torch.collectives.follower import Follower
from ulprit.frontends.torch.compiled import compiler
from ulprit.frontends.torch.compiled.graph import checked
from ulprit.frontends.torch.launches.checker import LaunchChecker
from ulprit.frontends.torch.launches.interception import intercept
from ulprit.frontends.torch.listings.steps import Steps
from ulprit.frontends.torch.pipeline import Pipeline
from ulprit.frontends.torch.runtime import backends, captures, devices, draining, hooks
from ulprit.frontends.torch.runtime.environment import describe_environment
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.sites import OpSite, Sites, calling_site
from ulprit.frontends.torch.runtime.tensors import is_dense, tensors_in
from ulprit.frontends.torch.traced import note_view, traced
from ulprit.report.ledger import NO_CHECK_NEEDED, Tally
from ulprit.session import blind_spots
from ulprit.session.execution import Execution
from ulprit.session.frontend import Frontend
from ulprit.session.session import Session, Sessions
from ulprit.session.trace.writer import Writer
from ulprit.verdicts import Judgement, Kind

_COPIES = frozenset({torch.ops.aten.copy_.default, torch.ops.aten._foreach_copy_.default})


class Watcher(Frontend):
    """An eager op is too small for `observe`: the pipeline screens most calls on their own device."""

    def __init__(self) -> None:
        super().__init__()
        self.mode, self.pipeline, self._sites = hooks.Mode(self._dispatch), Pipeline(), Sites()
        self._steps = Steps()
        self.collectives = Follower(self.pipeline)
        self._threads = hooks.watch_new_threads(self.mode, lambda: bool(self.sessions))
        self.pipeline.checker.other_writers.watched_threads = self._threads
        compiler.wrap_graphs(partial(checked, self.pipeline, self.is_watching))
        compiler.wrap_device_graphs(self._outside_of_the_pool)
        self._launches = LaunchChecker(self.pipeline, self.mode, self.collectives.before_a_launch)
        intercept(self._launches)
        hooks.watch_device_plugins()
        self._watch_new_processes()
        for graph_class in captures.graph_classes():
            captures.follow(graph_class, lambda: self.pipeline.lock)

    @contextmanager
    def reporting_to(self, session: Session) -> Iterator[None]:
        checker = self.pipeline.checker
        with nullcontext() if self.mode.is_active() else self.mode.pushed(), super().reporting_to(session):
            session.ledger.before_reading = self.settle
            checker.other_writers.note_threads()
            self.notice_earlier_threads(session)
            try:
                with self._steps.reporting_to(session):
                    yield
            finally:
                with guarded(partial(blind_spots.note, "following unwritten memory")):
                    checker.unwritten.conclude(session)
                self.collectives.conclude(session)
        with suppress(Exception):  # a device that has crashed cannot describe itself, and the earlier facts stand
            used = [each for each in session.devices if isinstance(each, torch.device)]
            session.note_environment(describe_environment(dict.fromkeys([devices.HOST, *used])))

    def _serve(self, sessions: Sessions) -> None:
        with self.pipeline.lock:
            self.pipeline.serve(sessions)
            self.sessions = sessions

    def _continue_in_child(self) -> None:
        super()._continue_in_child()
        self.pipeline.continue_in_child(self.sessions)

    def unwatched(self) -> AbstractContextManager[Any]:
        return hooks.unobserved()

    @contextmanager
    def _outside_of_the_pool(self) -> Iterator[None]:
        """What a check allocated there would land in the graph's memory pool, and Inductor raises an error for that."""
        with self.mode.lifted(), blind_spots.judged_as_a_whole():
            yield

    def settle(self) -> None:
        with self.pipeline.lock:
            self.pipeline.settle()
        self.collectives.settle()

    def _dispatch(self, op: Any, types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._dispatched(op, types, args, kwargs)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            with self.pipeline.lock:
                if not self.pipeline.makes_room_for(op, args, kwargs):
                    raise
        return self._dispatched(op, types, args, kwargs)

    def _dispatched(self, op: Any, types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sessions = self.pipeline.sessions
        if not sessions or hooks.is_tracing():
            return op(*args, **kwargs)
        if op in _COPIES and (args[2] if len(args) > 2 else kwargs.get("non_blocking")):
            with guarded():
                self.pipeline.checker.other_writers.note_downloads(*args[:2])
        if self.collectives.is_busy:
            self.collectives.before(op, args, kwargs)
        if self.pipeline.has_collectives and not types and (blocking := draining.awaited_by(op, args, kwargs)):
            self.pipeline.drain(blocking)
        if not types and (tally := self._bypassed(op, args, kwargs)) is not None:
            if tally is NO_CHECK_NEEDED:
                return op(*args, **kwargs)
            with self.pipeline.lock:
                if not sessions.outlive_a_crash or sessions.budget is not None:
                    return op(*args, **kwargs)
                sessions.note_running(tally.op)
                try:
                    return op(*args, **kwargs)
                finally:
                    sessions.note_running("")
        execution = Execution(partial(op, *args, **kwargs), may_wait=op.namespace != "aten")
        check = partial(self._watched, execution, op, types, args, kwargs)
        return execution.under(check, lambda: OpEvent(str(op), devices.HOST, OpSite(), {}), sessions)

    def _bypassed(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tally | None:
        pipeline = self.pipeline
        try:
            is_followed = pipeline.faults.suspects or pipeline.sessions.judge_steps or Writer.current is not None
            if is_followed or hooks.jit_trace() is not None:
                return None
            with self.pipeline.lock:
                tally = pipeline.bypass.admit(op, args, kwargs)
            if tally is not None and _builds_a_graph(args):
                self._sites.locate(op, builds_graph=True)
        except Exception:  # the long way meets it again, and reports it
            return None
        return tally

    def _watched(
        self, execution: Execution, op: Any, types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        pipeline = self.pipeline
        if pipeline.faults.suspects:
            pipeline.faults.follow_suspects()
        if not hooks.is_operator(op):
            self.notice(f"higher_order.{op.name()}", "ops inside a higher-order operator cannot be seen")
            return self._launches.inside_an_op(execution)
        if types and hooks.handles_dispatch(types):
            if not hooks.has_modes():
                return NotImplemented  # the subclass calls plain ops, and those come back here
            with self.mode.beneath_the_others():  # NotImplemented would pass them over
                return execution()
        schema, tensors = pipeline.planner.route(op).schema, list(tensors_in([args, kwargs]))
        device = devices.device_of(tensors, kwargs.get("device"))
        if devices.is_made_of_modes(device) and hooks.has_modes():
            with self.mode.beneath_the_others():
                return execution()
        if _is_composite(op, device.type) and all(map(is_dense, tensors)):
            pipeline.planner.route(op).is_composite = True
            execution.function = partial(self._taken_apart, hooks.call_composite, op, args, kwargs)
            return execution()
        if _is_wrapper(op, device.type) and all(map(is_dense, tensors)):
            execution.function = partial(self._taken_apart, hooks.call_kernel, op, device.type, args, kwargs)
            return execution()
        builds_graph = _builds_a_graph(tensors)
        if is_lazy := device.type in backends.SYNCS and not schema.is_collective:
            builds_graph = torch.is_grad_enabled()  # its tensors arrive without the wrapper that knows more
        if builds_graph and schema.computes and _lacks_a_derivative(op, device.type):
            reason = f"PyTorch has no derivative for it on {device.type}, so any gradient through it is lost"
            self.notice(f"the gradient of {schema.name}", reason)
        if is_lazy:
            result = self._steps.run(op, args, kwargs, self._sites.locate(op, builds_graph), execution)
            if result is not NotImplemented:
                return result
        if schema.is_collective and self.collectives.takes(schema, tensors):
            return self.collectives.run(
                execution, schema, schema.bind(args, kwargs), self._sites.locate(op, builds_graph)
            )
        if not schema.computes or device.type == "meta" or any(tensor.is_meta for tensor in tensors):
            if builds_graph:
                self._sites.locate(op, builds_graph)
            result = execution()
            note_view(schema, args)
            pipeline.computed_nothing(op, schema, args, kwargs, result)
            return result
        site = self._sites.locate(op, builds_graph)
        # A custom op may wait for another thread's ops, and a collective for another process.
        if schema.namespace != "aten":
            pipeline.checker.other_writers.note_unlocked_work()
            execution.function = partial(self._launches.inside_an_op, execution.function)
        with self.pipeline.lock if schema.namespace == "aten" else nullcontext():
            if pipeline.budget is not None and self._is_left_out(op, args, kwargs):
                return execution()
            event = execution.event = OpEvent(schema.name, device, site, schema.bind(args, kwargs), schema.defaults)
            run = partial(pipeline.run, execution, op, args, kwargs, event)
            if Writer.current is None:
                return run()
            if not schema.is_collective:
                pipeline.drain([device])
            return traced(run, schema, event, pipeline.settle)

    def _taken_apart(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Under inference_mode, composite ops arrive whole. Wrappers always do."""
        with self.mode.pushed():
            return call(*arguments)

    def _is_left_out(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        with self.pipeline.lock:
            return self.pipeline.bypass.leaves_out(op, args, kwargs)

    def notice(self, what: str, reason: str, sessions: Sequence[Session] | None = None) -> None:
        """Count work that escapes the check as one unchecked call."""
        event = OpEvent(
            what, devices.HOST, calling_site(), {}, judgement=Judgement.unchecked(Kind.NOT_OBSERVABLE, reason)
        )
        with guarded():
            for session in self.sessions if sessions is None else sessions:
                session.record(event)

    def notice_earlier_threads(self, session: Session) -> None:
        """Daemon threads are left out, since nearly all of those only serve progress bars and the like."""
        others = set(threading.enumerate()) - {threading.current_thread(), *self._threads}
        if not session.follows_processes:
            others.discard(threading.main_thread())  # a block in a worker thread speaks for that thread
        if any(not thread.daemon for thread in others):
            self.notice("threading.Thread", "threads that started before the check are not watched", [session])

    def is_watching(self) -> bool:
        return bool(self.sessions) and self.mode.is_active() and not hooks.is_tracing()

    def _watch_new_processes(self) -> None:
        start = multiprocessing.process.BaseProcess.start

        def noticing(process: multiprocessing.process.BaseProcess) -> None:
            blind = [session for session in self.sessions if not session.follows_processes]
            self.notice("multiprocessing.Process", "other processes are checked only under `ulprit run`", blind)
            start(process)

        multiprocessing.process.BaseProcess.start = noticing  # type: ignore[method-assign, assignment]


def _builds_a_graph(args: Sequence[Any]) -> bool:
    for each in args if torch.is_grad_enabled() else ():
        if _builds_a_graph(each) if type(each) is list else getattr(each, "requires_grad", False):
            return True
    return False


@cache
def frontend() -> Watcher:
    return Watcher()


_is_composite = cache(hooks.is_composite)
_is_wrapper = cache(hooks.is_wrapper)
_lacks_a_derivative = cache(hooks.lacks_a_derivative)
