"""Receives every dispatched op, has it checked, and tells the active sessions. One per process."""

from __future__ import annotations

import multiprocessing.process
import os
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from ulprit.pytorch import devices, hooks
from ulprit.pytorch.checker import Checker
from ulprit.pytorch.derivatives import Direction
from ulprit.pytorch.experiments.diagnostician import Diagnostician
from ulprit.pytorch.faults import detached, diagnosed
from ulprit.pytorch.guard import guarded
from ulprit.pytorch.healing import heal
from ulprit.pytorch.hooks import Op
from ulprit.pytorch.observation import Observation
from ulprit.pytorch.recorder import Event, Recorder
from ulprit.pytorch.schema import ALLOCATIONS, Schema, describe_op
from ulprit.pytorch.sites import Site, Sites, calling_site
from ulprit.pytorch.tensors import is_dense, tensors_in
from ulprit.report.findings import Finding
from ulprit.verdicts import Judgement, Kind, Verdict

SKIPPED = Judgement.unchecked(Kind.SKIPPED, "left out by --only or --skip")


class Watcher:
    def __init__(self) -> None:
        self.recorders: list[Recorder] = []
        self.mode = hooks.Mode(self._dispatch)
        self.checker, self._sites, self.diagnostician = Checker(), Sites(), Diagnostician()
        self._suspects: list[tuple[list[torch.Tensor], list[tuple[Recorder, Finding]]]] = []
        # While an op is checked, no other thread's op may change the memory that is being compared.
        self._lock = threading.RLock()
        self._threads = hooks.watch_new_threads(self.mode, lambda: bool(self.recorders))
        hooks.watch_compiled_calls(self._notice_compiled_call)
        hooks.watch_device_plugins()
        self._watch_new_processes()
        os.register_at_fork(after_in_child=self._after_fork)

    def forget_kernels(self) -> None:
        """Between two checks the program may have replaced any of them."""
        self.checker.forget_kernels()
        self.diagnostician = Diagnostician()

    def _dispatch(self, op: Any, types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.recorders or hooks.is_tracing():
            return op(*args, **kwargs)
        if self._suspects:
            self._follow_suspects()
        if not hooks.is_operator(op):
            self.notice(f"higher_order.{op.name()}", "ops inside a higher-order operator cannot be seen")
            return op(*args, **kwargs)
        if hooks.handles_dispatch(types):
            return NotImplemented  # the subclass calls plain ops, and those come back here
        schema, tensors = describe_op(op), list(tensors_in([args, kwargs]))
        device = devices.device_of(tensors, kwargs.get("device"))
        if _is_composite(op, device.type) and all(map(is_dense, tensors)):
            with self.mode.pushed():  # under inference_mode, composite ops arrive whole
                return hooks.call_composite(op, args, kwargs)
        builds_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if not schema.computes or device.type == "meta" or any(tensor.is_meta for tensor in tensors):
            if builds_graph:
                self._sites.locate(builds_graph)
            result = op(*args, **kwargs)
            if schema.base in ALLOCATIONS and schema.namespace == "aten":
                with _looking(Event(schema.name, device, Site(), {})):
                    if not devices.is_capturing(result.device):
                        self.checker.unwritten.allocated(result)
            for recorder in self.recorders:
                recorder.count_unneeded()
            return result
        event = Event(schema.name, device, self._sites.locate(builds_graph), schema.bind(args, kwargs), schema.defaults)
        # A custom op may wait for another thread's ops, and a collective for another process.
        with self._lock if schema.namespace == "aten" else nullcontext():
            return self._checked(op, schema, args, kwargs, event)

    def _checked(self, op: Op, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any], event: Event) -> Any:
        recorders = list(self.recorders)
        observation, started = None, time.monotonic()
        event.judgement = SKIPPED
        if any(recorder.wants(schema.name) for recorder in recorders):
            with _looking(event):
                observation = self.checker.begin(op, args, kwargs, event.device, event.host)
        for recorder in recorders:
            recorder.ledger.note_running(schema.name)
        try:
            result = op(*args, **kwargs)
        finally:
            for recorder in recorders:
                recorder.ledger.note_running("")
        if observation is not None:
            records_graph = torch.is_grad_enabled() or schema.namespace != "aten"  # custom ops run under no_grad
            with _looking(event):
                event.judgement, event.reference = self.checker.conclude(observation, result)
                event.seconds = time.monotonic() - started
                if event.judgement.verdict is not Verdict.BUG and event.site.backward_of is None:
                    self._test_derivatives(observation, event, result, records_graph)
        is_at_fault = any(problem.is_a_fault for problem in event.judgement.problems)
        if observation is not None and is_at_fault and any(recorder.response.heal for recorder in recorders):
            with guarded(event.host):
                event.judgement = replace(event.judgement, problems=tuple(map(detached, event.judgement.problems)))
                result, event.healed = heal(observation, result, event.judgement.problems)
        with _looking(event):
            if event.judgement.verdict is Verdict.UNCHECKED:
                self.checker.unwritten.forget(event.arguments)
            event.device = devices.device_of([*tensors_in(result), *tensors_in(event.arguments)])
            for recorder in recorders:
                recorder.record(event, event.judgement if recorder.wants(schema.name) else SKIPPED)
        if observation is not None and is_at_fault:  # only now, so that the finding outlives a crash in here
            with guarded(event.host):
                self._diagnose(observation, event, recorders)
        return result

    def _diagnose(self, observation: Observation, event: Event, recorders: list[Recorder]) -> None:
        for recorder in recorders:
            for problem in event.judgement.problems:
                key = event.key(problem, recorder.root)
                finding = recorder.ledger.entries.get(key)
                if problem.is_a_fault and isinstance(finding, Finding) and finding.diagnosis is None:
                    recorder.ledger.note_running(f"experiments on {event.op}")
                    try:
                        found = diagnosed(finding, problem, observation, event, recorder, self.diagnostician)
                    finally:
                        recorder.ledger.note_running("")
                    recorder.ledger.amend(key, found)

    def _test_derivatives(self, observation: Observation, event: Event, result: Any, records_graph: bool) -> None:
        derivatives, transformed = self.checker.derivatives, event.site.in_gradient_transform
        asked = [Direction.FORWARD] * hooks.is_in_forward_mode() + [Direction.BACKWARD] * transformed
        for problem in filter(None, (derivatives.problem(observation, each, every_input=True) for each in asked)):
            event.judgement = Judgement.combine([event.judgement, Judgement.of(problem)])
        if records_graph and (wrong := derivatives.problem(observation, Direction.BACKWARD, every_input=False)):
            findings = [
                (each, diagnosed(each.finding(event, wrong), wrong, observation, event, each, self.diagnostician))
                for each in self.recorders
                if each.wants(event.op)
            ]
            self._suspects.append((list(tensors_in(result)), findings))

    def _follow_suspects(self) -> None:
        """A wrong formula is reported when its node runs. The node is attached only after the op has returned."""
        suspects, self._suspects = self._suspects, []
        for outputs, findings in suspects:
            node = next((output.grad_fn for output in outputs if output.grad_fn is not None), None)
            if node is None:
                continue
            for recorder, finding in findings:
                named = replace(finding, backward_of=node.name())
                node.register_prehook(lambda _, to=recorder, found=named: to.record_finding(found))

    def notice(self, what: str, reason: str, recorders: list[Recorder] | None = None) -> None:
        """Count work that escapes the check as one unchecked call."""
        event = Event(what, devices.HOST, calling_site(), {})
        with _looking(event):
            for recorder in self.recorders if recorders is None else recorders:
                recorder.record(event, Judgement.unchecked(Kind.NOT_OBSERVABLE, reason))

    def notice_earlier_threads(self, recorder: Recorder) -> None:
        """Daemon threads are left out, since nearly all of those only serve progress bars and the like."""
        others = set(threading.enumerate()) - {threading.current_thread(), *self._threads}
        if not recorder.follows_processes:
            others.discard(threading.main_thread())  # a block in a worker thread speaks for that thread
        if any(not thread.daemon for thread in others):
            self.notice("threading.Thread", "threads that started before the check are not watched", [recorder])

    def _notice_compiled_call(self) -> None:
        if self.recorders and self.mode.is_active():
            self.notice("torch.compile", "compiled code runs as it is, and its generated kernels are not checked")

    def _watch_new_processes(self) -> None:
        start = multiprocessing.process.BaseProcess.start

        def noticing(process: multiprocessing.process.BaseProcess) -> None:
            blind = [recorder for recorder in self.recorders if not recorder.follows_processes]
            self.notice("multiprocessing.Process", "other processes are checked only under `ulprit run`", blind)
            start(process)

        multiprocessing.process.BaseProcess.start = noticing  # type: ignore[method-assign, assignment]

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self.recorders = [recorder for recorder in self.recorders if recorder.continue_in_child()]


@cache
def watcher() -> Watcher:
    return Watcher()


_is_composite = cache(hooks.is_composite)


def _looking(event: Event) -> AbstractContextManager[None]:
    """A failure in here leaves the call unchecked."""
    return guarded(event.host, partial(setattr, event, "judgement"))
