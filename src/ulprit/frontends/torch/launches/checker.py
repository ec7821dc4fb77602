"""The way of one launch: left alone or looked at, run exactly once, and recorded."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from ulprit.containment import clock
from ulprit.containment.failures import failure_of
from ulprit.containment.stack import Headroom
from ulprit.errors import NoJudgement
from ulprit.frontends.torch.graphs.registered import kernel_reference
from ulprit.frontends.torch.launches import hazards
from ulprit.frontends.torch.launches.event import LaunchEvent
from ulprit.frontends.torch.launches.launch import Launch, plain
from ulprit.frontends.torch.launches.look import NEEDS_A_REFERENCE, Look
from ulprit.frontends.torch.launches.memory import storage_bytes
from ulprit.frontends.torch.launches.source import traits_of
from ulprit.frontends.torch.launches.turns import Signature, Turns
from ulprit.frontends.torch.pipeline import Pipeline
from ulprit.frontends.torch.runtime import devices, hooks
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.host_state import HostState
from ulprit.frontends.torch.runtime.sites import OpSite, calling_site
from ulprit.judging.problems import UNSUSPICIOUS
from ulprit.report.ledger import Method
from ulprit.rules.rule import Reference
from ulprit.session.event import SKIPPED
from ulprit.session.execution import Execution
from ulprit.session.guard import contained
from ulprit.settings import Depth
from ulprit.verdicts import Judgement, Kind, Verdict

BINARY = "it is launched as a compiled binary: launch the @triton.jit function, or use ulprit.verify"
NOT_ITS_TURN = "the default depth looks at repeated launches only now and then: --depth full looks at all"
MOST_BYTES = 2**28  # chosen: of a launch's storages under `auto`
TOO_LARGE = "its tensors' storages are too large to copy at the default depth: use --depth full"
UNREMARKABLE = (Kind.NO_REFERENCE, Kind.NOT_OBSERVABLE, Kind.SKIPPED, Kind.TOO_LARGE)


class _Context(threading.local):
    is_in_an_op = False  # of the program's, where the dispatch mode is off
    is_deaf = False


class LaunchChecker:
    """A `Listener`. It tells collectives that are under way of each launch's arguments, with `tell`."""

    def __init__(self, pipeline: Pipeline, mode: hooks.Mode, tell: Callable[[Any], None]) -> None:
        self._pipeline, self._mode, self._tell, self._context = pipeline, mode, tell, _Context()
        self._planner, self._turns = pipeline.planner, Turns()

    def is_listening(self) -> bool:
        if not self._pipeline.sessions or self._context.is_deaf or hooks.is_tracing():
            return False
        return self._context.is_in_an_op or self._mode.is_active()

    def inside_an_op(self, call: Callable[[], Any]) -> Any:
        """Calls a custom op of the program's."""
        earlier, self._context.is_in_an_op = self._context.is_in_an_op, True
        try:
            return call()
        finally:
            self._context.is_in_an_op = earlier

    @contextmanager
    def _deaf(self) -> Iterator[None]:
        """To launches, and to the ops that Triton itself runs."""
        earlier, self._context.is_deaf = self._context.is_deaf, True
        try:
            with self._mode.lifted(), hooks.without_modes() if self._mode.is_active() else nullcontext():
                yield
        finally:
            self._context.is_deaf = earlier

    @contextmanager
    def tuning(self, arguments: Any) -> Iterator[None]:
        """A check would spoil the timings, and so change which configuration the program gets."""
        self._forget(arguments)
        with self._deaf():
            yield

    def launched_a_binary(self, name: str) -> None:
        if not self._context.is_in_an_op:
            judgement = Judgement.unchecked(Kind.NOT_OBSERVABLE, BINARY)
            with guarded():
                self._pipeline.sessions.record(LaunchEvent(name, devices.HOST, calling_site(), {}, judgement=judgement))

    def _forget(self, arguments: Any) -> None:
        """The launch writes unseen."""
        self._tell(arguments)
        with guarded():
            self._pipeline.before_unseen_writes(arguments)

    def launched(self, launch: Launch) -> Any:
        execution = Execution(partial(self._run, launch), may_wait=True)
        with Headroom():
            blank = partial(LaunchEvent, launch.name, devices.HOST, OpSite(), {})
            return execution.under(partial(self._checked, execution, launch), blank, self._pipeline.sessions)

    def _run(self, launch: Launch) -> Any:
        with self._pipeline.sessions.working_on(launch.name), self._deaf() if launch.is_interpreted else nullcontext():
            return launch.run()

    def _checked(self, execution: Execution, launch: Launch) -> Any:
        arguments = {name: plain(each) for name, each in launch.leaves.items()}
        device = devices.device_of(launch.tensors.values())
        event = execution.event = LaunchEvent(launch.name, device, calling_site(), arguments | launch.tensors)
        signature = None
        with guarded(event.fail):
            signature = self._turn(launch, event)
        if signature is not None:
            return self._looked_at(execution, launch, event, signature)
        return self._left_alone(execution, launch, event)

    def _left_alone(self, execution: Execution, launch: Launch, event: LaunchEvent) -> Any:
        self._forget(launch.tensors)
        result = execution()
        if event.method is Method.SKIPPED and not self._context.is_in_an_op:
            self._pipeline.sessions.count_left_out(event.op, event.device)
        elif event.method is not Method.SKIPPED:
            self._record(launch, event)
        return result

    def _turn(self, launch: Launch, event: LaunchEvent) -> Signature | None:
        """Without one, the event has what is to be said of it."""
        sessions, has_reference = self._pipeline.sessions, kernel_reference(launch.function) is not None
        if not sessions.want(event.op):
            event.judgement = SKIPPED
            return None
        devices.refuse_a_capture(event.device)
        hazards.require_plain_launch(launch, traits_of(launch.function, launch.leaves.values()))
        if sessions.depth is Depth.AUTO and storage_bytes(launch.tensors) > MOST_BYTES:
            raise NoJudgement(TOO_LARGE, Kind.TOO_LARGE)  # before a look compiles it and waits for its stream
        if self._planner is not self._pipeline.planner:  # another check has begun
            self._planner, self._turns = self._pipeline.planner, Turns()
        signature = self._turns.signature(launch, (event.site.line, has_reference))
        if self._turns.grants(launch, signature, sessions):
            return signature
        if sessions.budget is not None:
            event.method = Method.SKIPPED
        elif signature.has_passed:
            event.judgement, event.reference, event.method = UNSUSPICIOUS, Reference.REGISTERED, Method.BETWEEN
        elif has_reference:
            event.judgement = Judgement.unchecked(Kind.SKIPPED, NOT_ITS_TURN)
        else:
            event.judgement = Judgement.unchecked(Kind.NO_REFERENCE, NEEDS_A_REFERENCE)
        return None

    def _looked_at(self, execution: Execution, launch: Launch, event: LaunchEvent, signature: Signature) -> Any:
        sessions, look = self._pipeline.sessions, None
        try:
            launch.fix_the_grid()
            launch.compile()
        except Exception as error:
            event.judgement = failure_of(error)  # unless the program's own launch meets it again, and raises it
            return self._left_alone(execution, launch, event)
        with guarded(event.fail):
            devices.wait_for(launch.tensors.values())  # what is queued there is the program's time
        started = clock.monotonic()
        with self._deaf(), guarded(event.fail), sessions.working_on(f"{event.op}, on copies"):
            traits = traits_of(launch.function, launch.leaves.values())
            look = Look(self._pipeline, launch, traits, kernel_reference(launch.function))
            look.rehearse(event)
        seconds = clock.monotonic() - started
        if event.faults:  # now, so that the finding outlives a crash
            self._record(launch, event)
        self._forget(launch.tensors)
        result = execution()
        started = clock.monotonic()
        if look is not None and not event.is_recorded:
            with guarded(event.fail):
                look.conclude(event)
            with contained(self._for_a_reference, event.fail):
                look.judge(event)
        self._turns.charge(launch, signature, sessions, seconds + clock.monotonic() - started)
        signature.has_passed = event.judgement.verdict in (Verdict.EXACT, Verdict.ROUNDING)
        if not event.is_recorded:
            self._record(launch, event)
        return result

    @contextmanager
    def _for_a_reference(self) -> Iterator[None]:
        """Unlike `unobserved`, it lets a reference be watched for values that it takes out of PyTorch."""
        with self._deaf(), HostState.current().set_aside(), hooks.without_modes(), hooks.without_autocast():
            yield

    def _record(self, launch: Launch, event: LaunchEvent) -> None:
        """A custom op is counted as one call, so its launches add only their faults, doubts and verdicts."""
        with guarded():
            if not self._context.is_in_an_op or kernel_reference(launch.function) is not None:
                self._pipeline.sessions.record(event)
            else:
                problems = [each for each in event.judgement.problems if each.kind not in UNREMARKABLE]
                self._pipeline.sessions.record_problems(replace(event, judgement=Judgement.of(*problems)))
        event.is_recorded = True
