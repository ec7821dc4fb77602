"""`--depth steps`: a lazy device's ops are only written down, and what it has made of them together is judged."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ulprit.frontends.torch.graphs.registered import registered_reference
from ulprit.frontends.torch.listings.lines import Draft, Line
from ulprit.frontends.torch.listings.listing import Listing
from ulprit.frontends.torch.runtime import backends, devices, hooks
from ulprit.frontends.torch.runtime.environment import describe_environment
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.schema import OVERWRITES, describe_op
from ulprit.frontends.torch.runtime.tensors import read, tensors_in
from ulprit.frontends.torch.runtime.transparency.keys import LAZY_DEVICES
from ulprit.numerics.formats import Array
from ulprit.session.event import Event, Site
from ulprit.session.frontend import Frontend
from ulprit.session.guard import contained
from ulprit.session.session import Sessions
from ulprit.verdicts import Judgement, Kind

MOST_LINES = 50_000  # chosen: several times a large model's training step. A longer one is ended early
WRITTEN_UNSEEN = "a function of the back end's own has written one of its tensors, which is taken as given"
UNREADABLE = "some of its results come from a tensor that could not be read before the step's end"


class Steps(Frontend):
    """It keeps no tensor alive, since every live tensor becomes an output of the compiled graph."""

    def __init__(self) -> None:
        super().__init__()
        self._lock, self._device = threading.RLock(), devices.HOST
        self._repeats: Counter[int] = Counter()  # of each step's code, since it last passed
        self._begin()
        backends.around_each_step(self._before_the_end, self._end)

    def _serve(self, sessions: Sessions) -> None:
        if not (self.sessions and sessions):
            self._repeats.clear()
            self._begin()
        super()._serve(sessions)

    def _begin(self) -> None:
        self._lines: list[Line] = []
        self._given: dict[str, Array | None] = {}  # what the step has found ready
        self._on_the_host: set[str] = set()
        self._names: Any = WeakIdKeyDictionary()
        self._unjudged: set[str] = set()
        self._pending: dict[str, str | None] = {}  # each name's last op, as the device knows it

    def run(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], site: Site, call: Callable[[], Any]) -> Any:
        """The result of the program's `call`, or NotImplemented if that is to be checked by itself."""
        tensors, draft = [each for each in tensors_in([args, kwargs]) if not each.is_cpu], None
        with self._lock:
            self._device = devices.device_of(tensors, kwargs.get("device"))
            with self._contained():
                self._notice_other_writes(tensors)
            if _is_a_download(op, args, kwargs):
                with self._contained():
                    self._judge(tensors)
                self.sessions.count_unneeded()
                return call()
            with self._contained():
                if _can_wait(op, args, kwargs):
                    draft = Draft(op, args, kwargs, self._name_of, f"y{len(self._lines)}")
                elif backends.may_compute(self._device):
                    self._settle(tensors)
                    self._forget(tensors)
            if draft is None:
                return NotImplemented
            result = call()
            with self._contained():
                # Some back ends make the result in the place of a `self` that is to be replaced anyway.
                self._forget(tensors[:1] if describe_op(op).base in OVERWRITES else ())
                self._add(draft, result, site)
            return result

    def _contained(self) -> Any:
        return contained(hooks.unobserved, self._give_up)

    def _give_up(self, failure: Judgement) -> None:
        self._begin()
        self._note(failure)

    def _note(self, judgement: Judgement) -> None:
        self.sessions.record(Event(self._name, self._device, Site.here(), judgement=judgement))

    @property
    def _name(self) -> str:
        return f"{self._device.type}.step"

    def _name_of(self, tensor: torch.Tensor) -> str:
        """Its values are read now, since the step may hand its memory to a result."""
        if (name := self._names.get(tensor)) is None:
            is_due = backends.pending_op(tensor) is not None and not backends.may_compute(tensor.device)
            is_unreadable = is_due or backends.has_lost_its_values(tensor)
            self._given[name := f"a{len(self._given)}"] = None if is_unreadable else read(tensor)
            self._pending[name] = backends.pending_op(tensor)
            if tensor.is_cpu:  # the program may write it at any time
                self._on_the_host.add(name)
            else:
                self._names[tensor] = name
        return str(name)

    def _add(self, draft: Draft, result: Any, site: Site) -> None:
        self._lines.append(line := draft.finished(result, site.line))
        for name, tensor in draft.made.items():
            self._names[backends.unwrapped(tensor)] = name
            self._pending[name] = backends.pending_op(tensor)
        self._unjudged.update(each for each in line.makes if each not in line.by_products)
        if len(self._lines) >= MOST_LINES and backends.may_compute(self._device):
            self._settle(list(self._names))
            self._begin()

    def _forget(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self._names.pop(tensor, None)

    def _notice_other_writes(self, tensors: Iterable[torch.Tensor]) -> None:
        """As by torch_xla's own optimizers and collectives. What they leave is taken as given."""
        for tensor in tensors:
            if (name := self._names.get(tensor)) and backends.pending_op(tensor) not in (None, self._pending[name]):
                del self._names[tensor]
                self._note(Judgement.unchecked(Kind.NOT_OBSERVABLE, WRITTEN_UNSEEN))

    def _before_the_end(self) -> None:
        with self._lock, self._contained():
            self._notice_other_writes(list(self._names))

    def _settle(self, tensors: list[torch.Tensor]) -> None:
        backends.materialise(tensors)
        self._judge(tensors)

    def _end(self) -> None:
        with self._lock:
            if self.sessions:
                with self._contained():
                    self._judge(list(self._names))
            self._begin()

    def _judge(self, tensors: Sequence[torch.Tensor]) -> None:
        due = {name: each for each in tensors if (name := self._names.get(each)) in self._unjudged}
        self._unjudged -= due.keys()
        due = {name: each for name, each in due.items() if not backends.has_lost_its_values(each)}
        if unknown := self._unknown(due):
            self._note(Judgement.unchecked(Kind.NOT_OBSERVABLE, UNREADABLE))
        if due := {name: each for name, each in due.items() if name not in unknown}:
            listing = self._listing(list(due))
            # Ruling out excuses takes long, so a step that has not passed is judged again ever less often.
            if (self._repeats[code := hash(tuple(each.statement for each in listing.lines))] + 1).bit_count() > 1:
                self._repeats[code] += 1
                self.sessions.count_left_out(self._name, self._device)
                return
            results = [read(each.to("cpu"), keep=False) for each in due.values()]
            inputs = [self._given[name] for name in listing.parameters]
            if self.observe(listing, inputs, partial(list, results))[1].problems:
                self._repeats[code] += 1
            else:
                del self._repeats[code]

    def _unknown(self, names: Collection[str]) -> set[str]:
        """Those that come from a tensor which could not be read."""
        unknown = {name for name, values in self._given.items() if values is None}
        for line in self._lines if unknown and names else ():
            unknown.update(() if unknown.isdisjoint(line.uses) else line.makes)
        return unknown.intersection(names)

    def _listing(self, results: list[str]) -> Listing:
        needed, lines = set(results), []
        for line in reversed(self._lines):
            if not needed.isdisjoint(line.makes):
                lines.append(line)
                needed.update(line.uses)
        parameters = [name for name in self._given if name in needed]
        return Listing(self._name, self._device.type, lines[::-1], parameters, results, frozenset(self._on_the_host))

    def unwatched(self) -> Any:
        return hooks.unobserved()

    def device_of(self, arrays: Sequence[Any]) -> str:
        return str(self._device)

    def environment(self, device: str) -> dict[str, Any]:
        return describe_environment([devices.HOST, torch.device(device)])


def _is_a_download(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    base = describe_op(op).base
    to_the_host = base == "_to_copy" and getattr(kwargs.get("device"), "type", None) == "cpu"
    return to_the_host or base == "_local_scalar_dense" or (base == "copy" and args[0].is_cpu)


def _can_wait(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the CPU, given the step's inputs, would get a result of the same meaning and shape."""
    schema, tensors = describe_op(op), list(tensors_in([args, kwargs]))
    is_an_upload = bool(tensors) and not any(each.device.type in LAZY_DEVICES for each in tensors)
    has_a_mask = schema.base != "index" or any(each.dtype in (torch.bool, torch.uint8) for each in tensors[1:])
    has_any_shape = torch.Tag.dynamic_output_shape in op.tags and has_a_mask
    draws = schema.is_random and schema.bind(args, kwargs).get("dropout_p", 1) != 0
    is_defined = schema.namespace == "aten" or registered_reference(schema) is not None
    return is_defined and schema.returns_tensors and not (is_an_upload or has_any_shape or draws)
