"""Receives every executable that JAX runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import jax

from ulprit.frontends.jax import hooks, special
from ulprit.frontends.jax.executable import Executable
from ulprit.frontends.jax.resident import OnItsDevice
from ulprit.frontends.jax.traced import Tracing
from ulprit.frontends.jax.values import device_named, device_of, judged_among, name_of
from ulprit.numerics.formats import Array
from ulprit.report.environment import describe_host
from ulprit.session.frontend import Frontend
from ulprit.session.guard import contained
from ulprit.session.session import Sessions
from ulprit.session.trace.writer import Writer
from ulprit.verdicts import Cause, Judgement, Problem

CURE = "'highest' avoids it, unless the call names a precision of its own"


class Watcher(Frontend):
    def __init__(self) -> None:
        super().__init__()
        self._own = threading.local()
        self.around: Callable[..., Any] = lambda name, jaxpr, args, call: call()  # a shadow takes its place
        hooks.watch_executables(self.is_watching, self._run)
        special.watch(self.is_watching, self._run_special)

    def _serve(self, sessions: Sessions) -> None:
        super()._serve(sessions)
        if sessions:
            hooks.leave_the_fast_path()

    def is_watching(self) -> bool:
        return bool(self.sessions) and not getattr(self._own, "is_busy", False)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """What runs in here may take the fast path from then on, so that has to be left again."""
        was_busy, self._own.is_busy = getattr(self._own, "is_busy", False), True
        try:
            with hooks.outside_of_traces():
                yield
        finally:
            self._own.is_busy = was_busy
            if self.sessions:
                hooks.leave_the_fast_path()

    def _run(
        self, call: Callable[..., Any], jaxpr: Any, name: str, args: Sequence[Any], donated: Sequence[bool]
    ) -> Any:
        return self.around(name, jaxpr, args, partial(self._checked, call, jaxpr, name, args, donated))

    def _checked(
        self, call: Callable[..., Any], jaxpr: Any, name: str, args: Sequence[Any], donated: Sequence[bool]
    ) -> Any:
        executable, writer, tracing = Executable(f"jax.{name}", jaxpr, args, call), Writer.current, None

        def give_up(failure: Judgement) -> None:
            assert writer is not None
            writer.give_up(failure.problems[0].summary)

        if writer is not None:
            with contained(self.unwatched, give_up):
                tracing = Tracing(executable.name, jaxpr, args)
        resident = OnItsDevice(jaxpr, call, donated)
        results, judgement = self.observe(executable, args, partial(call, *args), resident)
        if tracing is not None:
            with contained(self.unwatched, give_up):
                tracing.finish(results, judgement)
        return results

    def _run_special(self, name: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        with self.unwatched():
            result = function(*args)
        return self.observe(special.SpecialFunction(name), [result, *args], lambda: [result])[0][0]

    def wait_for(self, results: Any) -> None:
        jax.block_until_ready(results)

    def read_results(self, results: Any) -> list[Array | None]:
        return judged_among(results)

    def device_of(self, arrays: Sequence[Any]) -> str:
        return name_of(device_of(arrays))

    def switches(self, problem: Problem) -> list[str]:
        setting = jax.config.jax_default_matmul_precision or "unset"  # type: ignore[attr-defined]
        may_help = problem.cause is Cause.OPERANDS and setting not in ("highest", "float32")
        return [f"jax_default_matmul_precision is {setting}; {CURE}"] * may_help

    def environment(self, device: str) -> dict[str, Any]:
        return {**describe_host(), "devices": {device: {"name": device_named(device).device_kind}}}


@cache
def frontend() -> Watcher:
    return Watcher()
