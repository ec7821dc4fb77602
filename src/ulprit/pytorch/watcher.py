"""Receives every dispatched op, has it checked, and tells the active sessions. One per process."""

from __future__ import annotations

import multiprocessing.process
import os
import signal
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from types import CodeType
from typing import Any

import torch

from ulprit.core.rule import NoJudgement
from ulprit.pytorch import devices, hooks
from ulprit.pytorch.checker import Checker
from ulprit.pytorch.hooks import Op
from ulprit.pytorch.recorder import Event, Recorder
from ulprit.pytorch.schema import Schema, describe_op
from ulprit.pytorch.sites import Sites, calling_site
from ulprit.pytorch.tensors import tensors_in
from ulprit.verdicts import Judgement, Kind

SKIPPED = Judgement.unchecked(Kind.SKIPPED, "left out by --only or --skip")


class Watcher:
    def __init__(self) -> None:
        self.recorders: list[Recorder] = []
        self.mode = hooks.Mode(self._dispatch)
        self._checker, self._sites = Checker(), Sites()
        # While an op is checked, no other thread's op may change the memory that is being compared.
        self._lock = threading.RLock()
        hooks.watch_new_threads(self.mode, lambda: bool(self.recorders))
        hooks.watch_compiled_calls(self._notice_compiled_call)
        self._watch_new_processes()
        os.register_at_fork(after_in_child=self._after_fork)

    def forget_kernels(self) -> None:
        """Examine every kernel anew: between two checks the program may have replaced any of them."""
        self._checker = Checker()

    def _dispatch(self, op: Any, types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.recorders or hooks.is_tracing():
            return op(*args, **kwargs)
        if not hooks.is_operator(op):
            self.notice(f"higher_order.{op.name()}", "ops inside a higher-order operator cannot be seen")
            return op(*args, **kwargs)
        if hooks.handles_dispatch(types):
            return NotImplemented  # the subclass calls plain ops, and those come back here
        schema, tensors = describe_op(op), list(tensors_in([args, kwargs]))
        device = devices.device_of(tensors, kwargs.get("device"))
        if schema.rule is None and _is_composite(op, device.type) and all(map(_is_dense, tensors)):
            with self.mode.pushed():  # under inference_mode, composite ops arrive whole
                return hooks.call_composite(op, args, kwargs)
        builds_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if not schema.computes or device.type == "meta" or any(tensor.is_meta for tensor in tensors):
            if builds_graph:
                self._sites.locate(builds_graph)
            result = op(*args, **kwargs)
            for recorder in self.recorders:
                recorder.count_unneeded()
            return result
        event = Event(schema.name, device, self._sites.locate(builds_graph), schema.bind(args, kwargs))
        # A custom op may wait for another thread's ops, and a collective for another process.
        with self._lock if schema.namespace == "aten" else nullcontext():
            return self._checked(op, schema, args, kwargs, event)

    def _checked(self, op: Op, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any], event: Event) -> Any:
        recorders = list(self.recorders)
        observation = None
        event.judgement = SKIPPED
        if any(recorder.wants(schema.name) for recorder in recorders):
            with _looking(event):
                observation = self._checker.begin(op, args, kwargs, event.device, event.host)
        for recorder in recorders:
            recorder.ledger.note_running(schema.name)
        try:
            result = op(*args, **kwargs)
        finally:
            for recorder in recorders:
                recorder.ledger.note_running("")
        if observation is not None:
            with _looking(event):
                event.judgement, event.reference = self._checker.conclude(observation, result)
        with _looking(event):
            event.device = devices.device_of([*tensors_in(result), *tensors_in(event.arguments)])
            for recorder in recorders:
                recorder.record(event, event.judgement if recorder.wants(schema.name) else SKIPPED)
        return result

    def notice(self, what: str, reason: str, recorders: list[Recorder] | None = None) -> None:
        """Count work that escapes the check as one unchecked call."""
        event = Event(what, devices.HOST, calling_site(), {})
        with _looking(event):
            for recorder in self.recorders if recorders is None else recorders:
                recorder.record(event, Judgement.unchecked(Kind.NOT_OBSERVABLE, reason))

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


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


@contextmanager
def _looking(event: Event) -> Iterator[None]:
    """The checker's own work: invisible to the program, and no failure of it gets through."""
    try:
        with event.host.set_aside(), hooks.unobserved():
            yield
    except NoJudgement as refusal:
        event.judgement = Judgement.unchecked(refusal.kind, str(refusal))
    except MemoryError:
        event.judgement = Judgement.unchecked(Kind.CHECK_FAILED, "there was not enough memory to check it")
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        if any(_is_signal_handler(frame.f_code) for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise
        message = str(error).partition("\n")[0][:200]
        source = f"{place.filename.rpartition('/')[2]}:{place.lineno}"
        event.judgement = Judgement.unchecked(
            Kind.CHECK_FAILED, f"the check failed: {type(error).__name__}: {message} ({source})"
        )


def _is_signal_handler(code: CodeType) -> bool:
    """The program's signal handlers run wherever Python happens to be, and their exceptions are its own."""
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(handler, "__code__", None) is code for handler in handlers)
