"""A lazy device's ops. Under `--depth steps` they are written down, and what it has made of them together is judged."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ulprit.frontends.torch.listings.listing import Listing
from ulprit.frontends.torch.listings.recorder import Recorder
from ulprit.frontends.torch.runtime import backends, devices, hooks, xla
from ulprit.frontends.torch.runtime.environment import describe_environment
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.schema import ALLOCATIONS, describe_op
from ulprit.frontends.torch.runtime.tensors import tensors_in
from ulprit.numerics.formats import Array
from ulprit.session.event import Event, Site
from ulprit.session.frontend import Frontend
from ulprit.session.session import Sessions
from ulprit.verdicts import Judgement, Kind

IN_AUTOGRAD = "torch_xla computes it past the dispatcher. The line is that of its result's first use"


class Steps(Frontend):
    """Replicas may be threads of one process, which wait for each other. So each device has a recorder of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._recorders: dict[torch.device, Recorder] = {}
        self._is_hooked, self._judging = False, threading.local()
        self._labels = xla.ComplexLabels()

    def _serve(self, sessions: Sessions) -> None:
        if not (self.sessions and sessions):
            self._recorders, self._labels = {}, xla.ComplexLabels()
        if sessions.judge_steps and not self._is_hooked:
            backends.around_computing(self._computing)
            self._is_hooked = True
        super()._serve(sessions)

    def run(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], site: Site, call: Callable[[], Any]) -> Any:
        """The result of the program's `call`, or NotImplemented if that is to be checked by itself."""
        schema, tensors = describe_op(op), [each for each in tensors_in([args, kwargs]) if not each.is_cpu]
        device = devices.device_of(tensors, kwargs.get("device"))
        for maker in filter(None, map(xla.unseen_maker, tensors)):
            self.sessions.record(
                Event(maker, device, site, judgement=Judgement.unchecked(Kind.NOT_OBSERVABLE, IN_AUTOGRAD))
            )
        self._labels.note(tensors)
        # There a view is an op like any other.
        is_a_view = schema.returns_tensors and not schema.written and schema.base not in ALLOCATIONS
        if not (schema.computes or (is_a_view and self.sessions.judge_steps)):
            return NotImplemented
        if (obstacle := xla.against_any_check(device)) is None:
            if self.sessions.judge_steps:
                result = self._recorder(device).run(op, args, kwargs, tensors, site, call)
                if result is not NotImplemented:
                    return result
            obstacle = xla.against_single_ops(device) or xla.against_the_op(schema.base, device)
            is_wanted = schema.base == "_to_copy" or self.sessions.want(schema.name)
            obstacle = obstacle or (self._labels.against(tensors) if is_wanted else None)
        if obstacle is None or not schema.computes:
            return NotImplemented
        name = device.type if self.sessions.want(device.type) else schema.name  # or the reason would be --only
        self.sessions.record(Event(name, device, site, judgement=Judgement.unchecked(Kind.NOT_OBSERVABLE, obstacle)))
        result = call()
        backends.materialise(self._labels.put_right_by(schema.base, obstacle, list(tensors_in(result))))
        return result

    def _recorder(self, device: torch.device) -> Recorder:
        device = backends.with_its_index(device)
        return self._recorders.get(device) or self._recorders.setdefault(
            device, Recorder(device, lambda: self.sessions, partial(self._judged, device))
        )

    def _judged(self, device: torch.device, listing: Listing, given: list[Any], results: list[Array]) -> Judgement:
        self._judging.device = device
        try:
            return self.observe(listing, given, partial(list, results))[1]
        finally:
            del self._judging.device

    @contextmanager
    def _computing(self, places: set[torch.device], tensors: list[torch.Tensor] | None) -> Iterator[None]:
        """Those tensors, or all that are alive in these places."""
        known = {} if hasattr(self._judging, "device") else self._recorders  # an experiment is not the program's
        recorders = [known[own] for each in places if known and (own := backends.with_its_index(each)) in known]
        for each in recorders:
            each.before_computing(tensors)
        yield
        for each in recorders:
            each.after_computing(tensors)

    def unwatched(self) -> Any:
        return hooks.unobserved()

    def device_of(self, arrays: Sequence[Any]) -> str:
        return str(self._judging.device)

    def environment(self, device: str) -> dict[str, Any]:
        return describe_environment([devices.HOST, torch.device(device)])
