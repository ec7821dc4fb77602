"""One lazy device's present step: what is written down, and when it is judged."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.graphs.registered import registered_reference
from ulprit.frontends.torch.graphs.translation import reads_bits
from ulprit.frontends.torch.listings.listing import Listing
from ulprit.frontends.torch.listings.record import Record
from ulprit.frontends.torch.runtime import backends, devices, hooks, xla
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.schema import OVERWRITES, describe_op
from ulprit.frontends.torch.runtime.tensors import read, tensors_in
from ulprit.frontends.torch.runtime.transparency.keys import LAZY_DEVICES
from ulprit.numerics.formats import Array
from ulprit.session.event import Event, Site
from ulprit.session.guard import contained
from ulprit.session.session import Sessions
from ulprit.verdicts import Judgement, Kind

MOST_LINES = 50_000  # chosen: several times a large model's training step. A longer one is ended early
WRITTEN_UNSEEN = "the back end has written one of its tensors past the dispatcher, as a checkpoint or a collective does"
MADE_UNSEEN = "one of its tensors was made past the dispatcher, as by a checkpoint, so the ops before are not judged"
UNREADABLE = "some of its results come from a tensor that could not be read before the step's end"


class Recorder:
    """`judge` takes a listing with its inputs and results."""

    def __init__(
        self,
        device: torch.device,
        sessions: Callable[[], Sessions],
        judge: Callable[[Listing, list[Any], list[Array]], Judgement],
    ) -> None:
        self._device, self._name, self._sessions, self._judged = device, f"{device.type}.step", sessions, judge
        self._lock, self._record, self._latest = threading.RLock(), Record(), Site()
        self._repeats: Counter[int] = Counter()  # of each step's code, since it last passed

    def run(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        site: Site,
        call: Callable[[], Any],
    ) -> Any:
        """The result of the program's `call`, or NotImplemented if that is to be checked by itself."""
        draft, is_a_download, is_autocast = None, _is_a_download(op, args, kwargs), hooks.is_autocasting()
        with self._lock:
            with self._contained():
                self._latest = self._latest if site.line == Site.line else site
                self._notice_other_writes(tensors)
                if not is_a_download and _can_wait(op, args, kwargs):
                    draft = self._record.draft(op, args, kwargs, is_autocast)
                elif is_a_download or xla.against_single_ops(self._device) is None:
                    self._at_a_read(tensors, keeps_them_pending=is_a_download)
            if is_a_download:
                self._sessions().count_unneeded()
                return call()
            if draft is None:
                return NotImplemented
            result = call()
            with self._contained():
                # Some back ends make the result in the place of a `self` that is to be replaced anyway.
                self._record.forget(tensors[:1] if describe_op(op).base in OVERWRITES else ())
                self._record.add(draft, result, site.line, tensors)
                if len(self._record.lines) >= MOST_LINES:
                    if xla.against_single_ops(self._device) is not None:
                        raise NoJudgement(f"it has over {MOST_LINES:,} ops, and cannot be ended early", Kind.TOO_LARGE)
                    self._record.release_unused()
                    self._at_a_read(self._record.tensors, keeps_them_pending=False)
            return result

    def before_computing(self, tensors: list[torch.Tensor] | None) -> None:
        """Afterwards a write would leave no trace."""
        with self._lock, self._contained():
            if tensors is None:
                self._record.release_unused()
                self._notice_other_writes(self._record.tensors)
            else:
                self._notice_unseen_origins(meant := self._meant(tensors))
                self._notice_other_writes(meant)

    def after_computing(self, tensors: list[torch.Tensor] | None) -> None:
        with self._lock, self._contained():
            if tensors is None:
                self._judge(self._record.tensors)
                self._record = Record()
            else:
                self._at_a_read(self._meant(tensors), keeps_them_pending=True)

    def _meant(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        own = (each for each in tensors if not hooks.only_wraps(each))
        return [backends.unwrapped(each) for each in own if backends.with_its_index(each.device) == self._device]

    def _contained(self) -> Any:
        return contained(hooks.unobserved, self._give_up)

    def _give_up(self, failure: Judgement) -> None:
        self._record = Record()
        self._report(failure)

    def _note(self, reason: str) -> None:
        if reason not in self._record.noted:
            self._record.noted.add(reason)
            self._report(Judgement.unchecked(Kind.NOT_OBSERVABLE, reason))

    def _report(self, judgement: Judgement) -> None:
        """Autograd's thread has no frame of the program's."""
        site = here if (here := Site.here()).line != Site.line else self._latest
        self._sessions().record(Event(self._name, self._device, site, judgement=judgement))

    def _notice_other_writes(self, tensors: Iterable[torch.Tensor]) -> None:
        if self._record.forget_other_writes(tensors):
            self._note(WRITTEN_UNSEEN)

    def _notice_unseen_origins(self, tensors: Iterable[torch.Tensor]) -> None:
        if any(map(self._record.is_of_unseen_origin, tensors)):
            self._note(MADE_UNSEEN)

    def _at_a_read(self, tensors: list[torch.Tensor], keeps_them_pending: bool) -> None:
        self._notice_unseen_origins(tensors)
        if not keeps_them_pending:
            backends.materialise(tensors)
        self._judge(tensors)
        self._record.forget(each for each in tensors if not keeps_them_pending or xla.State.of(each).memory)
        self._record.prune()

    def _judge(self, tensors: Sequence[torch.Tensor]) -> None:
        record = self._record
        xla.wait_for_steps(self._device)
        if unknown := record.unknown(due := record.due(tensors)):
            self._note(UNREADABLE)
        if not (due := {name: each for name, each in due.items() if name not in unknown}):
            return
        lines, parameters = record.behind(due)
        if not record.of_unseen_origin.isdisjoint(parameters):
            self._note(MADE_UNSEEN)
        # Ruling out excuses takes long, so a step that has not passed is judged again ever less often.
        if (self._repeats[code := hash(tuple(each.statement for each in lines))] + 1).bit_count() > 1:
            self._repeats[code] += 1
            self._sessions().count_left_out(self._name, self._device)
            return
        listing = Listing(self._name, self._device.type, lines, parameters, list(due), frozenset(record.on_the_host))
        results = [read(each.to("cpu"), keep=False) for each in due.values()]
        if self._judged(listing, [record.given[name] for name in parameters], results).problems:
            self._repeats[code] += 1
        else:
            del self._repeats[code]


def _is_a_download(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    base = describe_op(op).base
    to_the_host = base == "_to_copy" and getattr(kwargs.get("device"), "type", None) == "cpu"
    return to_the_host or base == "_local_scalar_dense" or (base == "copy" and args[0].is_cpu)


def _can_wait(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the CPU, given the step's inputs, would get a result of the same meaning, order and shape."""
    schema, tensors = describe_op(op), list(tensors_in([args, kwargs]))
    is_an_upload = bool(tensors) and not any(each.device.type in LAZY_DEVICES for each in tensors)
    if xla.against_the_op(schema.base, devices.device_of(tensors)) is not None:
        return False
    has_a_mask = schema.base != "index" or any(each.dtype in (torch.bool, torch.uint8) for each in tensors[1:])
    has_any_shape = torch.Tag.dynamic_output_shape in op.tags and has_a_mask
    arguments = schema.bind(args, kwargs)
    leaves_the_device = getattr(kwargs.get("device"), "type", "lazy") not in LAZY_DEVICES
    if arguments.get("sorted") is False or reads_bits(op) or leaves_the_device:
        return False
    is_defined = schema.namespace == "aten" or registered_reference(schema) is not None
    return is_defined and schema.returns_tensors and not (is_an_upload or has_any_shape or schema.draws(arguments))
