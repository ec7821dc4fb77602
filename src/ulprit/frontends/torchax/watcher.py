"""Receives every call that torchax lowers. JAX's own frontend goes on to judge what it is lowered to."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import jax
import torch

from ulprit.containment.quiet import Silenced
from ulprit.errors import NoJudgement
from ulprit.frontends.jax import watcher as jax_watcher
from ulprit.frontends.jax.values import name_of
from ulprit.frontends.torch.listings.lines import Draft, name_of_function
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.environment import describe_environment
from ulprit.frontends.torch.runtime.schema import ALLOCATIONS
from ulprit.frontends.torch.runtime.tensors import read, tensors_in
from ulprit.frontends.torchax.lowering import DEVICE, Lowering, values_of
from ulprit.frontends.torchax.views import MISSED_WRITE, Views
from ulprit.numerics.formats import Array
from ulprit.session.event import Event, Site
from ulprit.session.frontend import Frontend
from ulprit.session.guard import contained
from ulprit.verdicts import Judgement, Kind, Problem

TRACED = "it is lowered under jax.jit or jax.grad, where only the JAX function that comes of it is judged"


class Watcher(Frontend):
    def __init__(self) -> None:
        super().__init__()
        self._own, self._jax = threading.local(), jax_watcher.frontend()
        self._views = Views()
        environment = sys.modules["torchax"].tensor.Environment
        dispatch = environment.dispatch

        def watched(own: Any, function: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
            call = partial(dispatch, own, function, types, args, kwargs)
            if not self.sessions or getattr(self._own, "is_busy", False):
                return call()
            return self._lowered(function, args, dict(kwargs or {}), call)

        environment.dispatch = watched

    @contextmanager
    def _busy(self) -> Iterator[None]:
        was_busy, self._own.is_busy = getattr(self._own, "is_busy", False), True
        try:
            yield
        finally:
            self._own.is_busy = was_busy

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        with self._busy(), self._jax.unwatched(), hooks.unobserved():
            yield

    def _lowered(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        """A call that a lowering makes is a part of the outer one."""
        given, failures, draft = dict[str, Any](), list[Judgement](), None
        on_the_host = set[str]()

        def named(tensor: torch.Tensor) -> str:
            given[name := f"a{len(given)}"] = _held(tensor)
            on_the_host.update([name] * (not _is_its_own(tensor)))
            return name

        tensors = list(tensors_in([args, kwargs]))
        if tensors and not any(map(_is_its_own, tensors)) and function is not torch.Tensor.to:
            return call()
        with contained(self.unwatched, failures.append):
            if self._views.has_missed_a_write(tensors):
                lost = Judgement.unchecked(Kind.INCONCLUSIVE, MISSED_WRITE)
                self.sessions.record(Event(_shown(function), DEVICE, Site.here(), judgement=lost))
            draft = Draft(function, args, kwargs, named, "y", is_a_view=_is_a_view)
        with self._busy():
            result = call()
        if not any(map(_is_its_own, [*tensors, *tensors_in(result)])):
            return result
        with contained(self.unwatched, failures.append):
            if draft is not None and draft.op.split(".")[1] not in ALLOCATIONS:
                line = draft.finished(result, None)
                self._views.follow(function, args, result, draft.written)
                lowering = Lowering(draft.op, DEVICE, [line], list(given), line.makes, frozenset(on_the_host))
                if results := list(map(_held, draft.made.values())):
                    self.observe(lowering, list(given.values()), lambda: results)
        for failure in failures[:1]:
            self.sessions.record(Event(_shown(function), DEVICE, Site.here(), judgement=failure))
        return result

    def read_results(self, results: Any) -> list[Array | None]:
        return list(map(values_of, results))

    def device_of(self, arrays: Sequence[Any]) -> str:
        return DEVICE

    def switches(self, problem: Problem) -> list[str]:
        return self._jax.switches(problem)

    def environment(self, device: str) -> dict[str, Any]:
        name = f"torchax on {name_of(own := jax.devices()[0])}, {own.device_kind}"
        return {
            **describe_environment([]),
            "devices": {device: {"name": name}},
        }


def _is_its_own(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "jax")


def _is_a_view(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, sys.modules["torchax.view"].View)


def _held(tensor: Any) -> Any:
    """Its present values. Those of JAX never change, so they need no copy."""
    if not _is_its_own(tensor):
        return read(tensor)
    if isinstance(values := tensor.jax(), jax.core.Tracer):
        raise NoJudgement(TRACED, Kind.NOT_OBSERVABLE)
    return values


def _shown(function: Any) -> str:
    try:
        with Silenced():  # the look-up touches the filters of warnings
            return name_of_function(function)
    except NoJudgement:
        return str(getattr(function, "__name__", "a function"))


@cache
def frontend() -> Watcher:
    return Watcher()
