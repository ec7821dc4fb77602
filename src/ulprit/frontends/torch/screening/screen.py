"""One screened call: its readings, and what the host needs in case they raise suspicion."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.runtime import devices, hooks, switches
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.host_state import HostState
from ulprit.frontends.torch.runtime.random_state import RandomState
from ulprit.frontends.torch.runtime.schema import Schema, describe_op
from ulprit.frontends.torch.runtime.tensors import Layout, Span, map_tensors, storage_length, tensors_in, writes_across
from ulprit.frontends.torch.runtime.transparency.calls import call_with_own_warnings
from ulprit.frontends.torch.screening.checksums import Folds
from ulprit.frontends.torch.screening.copies import (
    CheckedCopies,
    Extent,
    copied,
    size_in_bytes,
    substituted,
    swapped,
)
from ulprit.frontends.torch.screening.known_answers import KnownAnswer
from ulprit.frontends.torch.screening.profiles import LARGEST_REPEAT, Gauge, Name, Profile, Readings
from ulprit.frontends.torch.screening.readings import Reading, differs, extremes, fetch, fingerprint, gap
from ulprit.report.ledger import Method
from ulprit.session.cadence import CALL
from ulprit.verdicts import Kind

LARGE_WEIGHT = 2**16  # chosen: elements from which a weight is not copied
LARGEST_WAITING = 2**27  # chosen: bytes of a call; a larger one takes far longer than a wait for the device
CHECKSUM_SHARE = 1 / 12  # chosen: of a product's time
PRODUCTS_PER_BYTE = 4  # measured on a CPU: multiplications in the time that it takes to move one
# Measured on a CPU. A checksum takes as long as so many small screens, and so many passes over its tensors.
CHECKSUM_CALLS, PRODUCT_PASSES, CONVOLUTION_PASSES = 6, 3, 8
MOST_RANGES = 4  # chosen: inputs of a call
RESIZED = "it resized an argument, which its screen cannot follow. Later calls go to the host"


def first_readings(profile: Profile, arguments: dict[str, Any], result: Any, schema: Schema) -> Readings:
    """Of a call that the host has judged, to show what is usual."""
    readings = dict(_ranges(arguments, schema)) if profile.method is Method.REPEAT else {}
    if profile.method is Method.CHECKSUM and (checksum := profile.checksum) is not None:
        readings[Gauge.CHECKSUM, 0] = checksum.reading(
            arguments, checksum.folded_right(arguments[checksum.right]), result
        )
    return dict(zip(readings, fetch(list(readings.values())), strict=True))


def _ranges(arguments: dict[str, Any], schema: Schema) -> Iterator[tuple[Name, Reading]]:
    """A repeat cannot see a fault that certain values set off, so values beyond those seen so far go to the host."""
    read = [value for name, value in arguments.items() if name not in schema.unread]
    inputs = [each for each in tensors_in(read) if each.is_floating_point() and each.element_size() > 1]
    for position, tensor in enumerate(inputs[:MOST_RANGES]):
        if tensor.numel() and not _is_large_weight(tensor):
            yield from zip([(Gauge.RANGE, 2 * position + at) for at in (0, 1)], extremes(tensor), strict=True)


def _is_large_weight(tensor: torch.Tensor) -> bool:
    return tensor.numel() >= LARGE_WEIGHT and hooks.is_parameter(tensor)


class Settings:
    """Those of the program when it made a call. Under others, that call can no longer be judged."""

    def __init__(self, schema: Schema) -> None:
        self._has_a_witness = schema.rule is not None and schema.rule.witness is not None
        self._then = switches.in_force(self._has_a_witness)

    @property
    def have_changed(self) -> bool:
        return switches.in_force(self._has_a_witness) != self._then


class Screen:
    """Make it before the op runs, and call `finish` afterwards.

    With `folds`, large weights are borrowed and not copied. One that `waits` is read after the program has gone on.
    That one, and one that `is_a_new_size`, `keeps` its call so that it can be judged later.
    """

    def __init__(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        host: HostState,
        profile: Profile,
        folds: Folds | None,
        waits: bool,
        is_a_new_size: bool = False,
    ) -> None:
        self.op, self.schema, self._host, self.profile = op, describe_op(op), host, profile
        self._args, self._kwargs, self._folds = args, kwargs, folds
        self.arguments, self.method = self.schema.bind(args, kwargs), profile.method
        self.readings: dict[Name, Reading] = {}
        self._checksum = profile.checksum if self.method is Method.CHECKSUM else None
        written = {id(each) for name in self.schema.written for each in tensors_in(self.arguments[name])}
        tensors = list(tensors_in(self.arguments))
        self._layouts = [(each, Layout.of(each)) for each in tensors if id(each) in written]
        self._bytes = profile.result_bytes + size_in_bytes(tensors)
        self.waits, self.has_copies = waits and self._bytes <= LARGEST_WAITING, True
        self.keeps = (waits or is_a_new_size) and self._bytes <= LARGEST_WAITING
        # Later, only a fold can show that a weight is still what the op read.
        lendable = [self.arguments[self._checksum.right]] if self._checksum else [] if self.keeps else tensors
        weights = [
            each for each in lendable if folds is not None and id(each) not in written and _is_large_weight(each)
        ]
        overwritten = [Span.of(each) for each, _ in self._layouts if weights]  # as a weight is through its `.data`
        self.borrowed = [each for each in weights if not any(map(Span.of(each).overlaps, overwritten))]
        self._borrowed = set(map(id, self.borrowed))
        self._copy = CheckedCopies()
        self._runs = copied([each for each in tensors if id(each) not in self._borrowed], written, self._copy)
        if empty := {id(each): torch.empty_like(each) for each in tensors if self.keeps and not each.numel()}:
            self._args, self._kwargs = swapped((args, kwargs), empty)  # the program's may have grown by then
        self.is_a_new_size, self.settings = is_a_new_size, Settings(self.schema) if waits or is_a_new_size else None
        self._after: list[Extent] = []
        self.result: Any = None
        self._fingerprints: list[Any] | None = None
        self._repeat: tuple[list[Extent], Any] | None = None
        self._random = RandomState(self.arguments) if self.method is Method.REPEAT and self.schema.is_random else None
        if self.method is Method.REPEAT:
            self.readings.update(_ranges(self.arguments, self.schema))
            if profile.result_bytes > LARGEST_REPEAT and not written:
                self._fingerprints = map_tensors(fingerprint, self._repeated())
                self._repeat = None

    @property
    def keeps_the_aliasing(self) -> bool:
        """Thin views, and those of other dtypes or storages, get a copy each, which a write to another misses."""
        is_written = any(run.is_written for run in self._runs)
        return not (is_written and writes_across((run.live, id(run), run.is_written) for run in self._runs))

    def finish(self, result: Any) -> None:
        self.result, layouts, self._layouts = result, self._layouts, []
        devices.wait_for_a_download(self.arguments, result)
        if any(Layout.of(each) != layout for each, layout in layouts):
            self.profile.stop_screening()
            raise NoJudgement(RESIZED, Kind.INCONCLUSIVE)
        for position, run in enumerate(self._runs):
            if not run.is_written:
                self.readings[Gauge.INPUT_CHANGED, position] = differs(run.live, run.copy)
        if self._checksum is not None:
            self._take_checksum(self.arguments)
        elif self.method is Method.REPEAT and (self.waits or not self._has_changed_an_input()):
            self._compare_with_a_repeat()
        if self.keeps:
            self._after = [replace(run, copy=self._copy(run.live)) for run in self._runs if run.is_written]
            inputs = set(map(id, tensors_in(self.arguments)))
            self.result = map_tensors(lambda each: each if id(each) in inputs else self._copy(each), result)
        self.readings[Gauge.COPY_DIFFERS, 0] = self._copy.reading

    def _has_changed_an_input(self) -> bool:
        """A repeat would then spoil the copies too."""
        return any(fetch([each for name, each in self.readings.items() if name[0] is Gauge.INPUT_CHANGED]))

    def inputs(self) -> Iterator[tuple[str, torch.Tensor]]:
        named = self.arguments.items()
        return ((name, each) for name, value in named if name not in self.schema.written for each in tensors_in(value))

    @property
    def has_its_inputs(self) -> bool:
        return self.has_copies and self._has_its_weights

    @property
    def can_be_judged(self) -> bool:
        return self.has_its_inputs and not (self.settings is not None and self.settings.have_changed)

    @property
    def _has_its_weights(self) -> bool:
        """FSDP frees a gathered weight's memory right after its layer, and no op shows that."""
        return all(Layout.of(each).end <= storage_length(each) for each in self.borrowed)

    @property
    def bytes_held(self) -> int:
        copies = size_in_bytes(run.copy for run in self._runs)
        return (2 + 2 * bool(self._repeat)) * (copies + size_in_bytes(tensors_in(self.result)))

    @property
    def bytes_kept(self) -> int:
        """After `let_go`. The copy of a view spans its gaps too."""
        return size_in_bytes([*(run.copy for run in (*self._runs, *self._after)), *tensors_in(self.result)])

    def let_go(self) -> None:
        """Of the program's tensors, with their storages and graphs. The copies take their place."""
        views = [run.views() for run in self._runs]
        everything = {key: view for own in views for key, view in own.items()}
        self._args, self._kwargs, self.result = swapped((self._args, self._kwargs, self.result), everything)
        self._runs = [run.standing_in(own) for run, own in zip(self._runs, views, strict=True)]
        self._after = [replace(run, live=run.copy) for run in self._after]
        self.arguments, self._repeat = self.schema.bind(self._args, self._kwargs), None

    def drop_its_copies(self) -> None:
        self.has_copies, self._runs, self._after, self.result, self._repeat = False, [], [], None, None
        self._args, self._kwargs, self.arguments, self.borrowed = (), {}, {}, []

    @property
    def cost(self) -> tuple[float, float]:
        """In bytes that are moved: what it takes, and what each call can afford. Few repeats are worth it each time."""
        if self._checksum is None:
            cost = CALL + 4 * self._bytes
            return cost, cost * self._is_at_risk
        unread = size_in_bytes(self.borrowed)
        own = self._checksum.multiplications / PRODUCTS_PER_BYTE + self._bytes
        passes = CONVOLUTION_PASSES if self._checksum.is_convolution else PRODUCT_PASSES
        return CHECKSUM_CALLS * CALL + passes * (self._bytes - unread), CHECKSUM_SHARE * own

    @property
    def _is_at_risk(self) -> bool:
        """A kernel that moves elements may overwrite what it has yet to read, if its arguments share memory."""
        rule, tensors = self.schema.rule, list(tensors_in(self.arguments))
        is_shared = len(set(map(hooks.storage_key, tensors))) < len(tensors)
        return is_shared and self._bytes <= CALL and rule is not None and not (rule.elementwise or rule.witness)

    def _take_checksum(self, arguments: dict[str, Any]) -> None:
        assert self._checksum is not None
        right, folds = arguments[self._checksum.right], self._folds
        is_kept = folds is not None and id(right) in self._borrowed
        self._fold = (
            folds.of(right, self._checksum) if folds is not None and is_kept else self._checksum.folded_right(right)
        )
        self.readings[Gauge.CHECKSUM, 0] = self._checksum.reading(arguments, self._fold, self.result)

    def refold(self) -> bool:
        """Takes the checksum again if the borrowed weight has been written unseen, and says whether it has."""
        if self._checksum is None or self._folds is None or not self.borrowed or not self._has_its_weights:
            return False
        right, earlier = self.arguments[self._checksum.right], self._fold
        self._folds.forget(right)
        if not differs(earlier, self._folds.of(right, self._checksum)):
            return False
        self.result = substituted(self.result, self._after)
        self._take_checksum(substituted(self.arguments, self._runs))
        return True

    def _repeated(self) -> list[Any]:
        """What the op returns and writes when it runs on the copies."""
        runs = [run.duplicate(self._copy) if run.is_written or self.keeps else run for run in self._runs]
        args, kwargs = substituted((self._args, self._kwargs), runs)
        with self._host.restored(), self._random.replayed() if self._random else nullcontext():
            result = call_with_own_warnings(self.op, args, kwargs)
        devices.wait_for_a_download(self.arguments, result)
        self._repeat = runs, (args, kwargs, result)
        return [*self.schema.new_results(result), *(run.copy for run in runs if run.is_written)]

    def _compare_with_a_repeat(self) -> None:
        own = [*self.schema.new_results(self.result), *(run.live for run in self._runs if run.is_written)]
        if self._fingerprints is not None:
            own = map_tensors(fingerprint, own)
        again = self._repeated() if self._fingerprints is None else self._fingerprints
        is_measured = self.profile.varies and self._fingerprints is None
        self.readings.update(_compared(own, again, Gauge.REPEAT_GAP if is_measured else Gauge.REPEAT_DIFFERS))

    def observed(self, overwritten: Sequence[int]) -> tuple[Observation, Any]:
        """The call for the host, played back on the copies. `overwritten` are the positions of inputs that changed."""
        args, kwargs = substituted((self._args, self._kwargs), self._runs)
        observation = Observation(self.op, args, kwargs, self._host, state=self._random)
        after = iter(self._after)
        for position, run in enumerate(self._runs):
            if run.is_written or position in overwritten:
                run.copy.copy_(next(after).copy if run.is_written and self.keeps else run.live)
        result = substituted(self.result, self._runs)
        observation.finish(result)
        return observation, result

    def observed_repeat(self) -> tuple[Observation, Any] | None:
        """The repeat for the host. Ask before `observed`, which uses up the copies."""
        if self._repeat is None:
            return None
        repeated, (*arguments, result) = self._repeat
        runs = [run.duplicate(torch.clone) for run in self._runs]
        args, kwargs = substituted((self._args, self._kwargs), runs)
        observation = Observation(self.op, args, kwargs, self._host, state=self._random)
        for run, later in zip(runs, repeated, strict=True):
            run.copy.copy_(later.copy)
        same = zip(tensors_in(arguments), tensors_in([args, kwargs]), strict=True)
        result = swapped(result, {id(earlier): own for earlier, own in same})
        observation.finish(result)
        return observation, result

    def write_back(self) -> None:
        """After `observed`: gives the program what healing has made of the copies."""
        for run in self._runs:
            if differs(run.live, run.copy):
                run.live.copy_(run.copy)


class Replayed:
    """A known answer that has been asked for again."""

    borrowed: Sequence[torch.Tensor] = ()

    def __init__(self, profile: Profile, answer: KnownAnswer, host: HostState) -> None:
        self.profile, self.answer, self.replay = profile, answer, answer.replayed(host)
        self.settings = Settings(answer.schema)
        gauge = Gauge.ANSWER_GAP if answer.varies else Gauge.ANSWER_DIFFERS
        self.readings = dict(_compared(self.replay.digests, answer.digests, gauge))
        self.readings[Gauge.COPY_DIFFERS, 0] = self.replay.copy_differs

    @property
    def bytes_held(self) -> int:
        return size_in_bytes(tensors_in(self.replay.evidence))

    def drop_its_copies(self) -> None:
        self.replay = replace(self.replay, evidence=None)


def _compared(own: list[Any], others: list[Any], gauge: Gauge) -> Iterator[tuple[Name, Reading]]:
    measured = gap if gauge in (Gauge.REPEAT_GAP, Gauge.ANSWER_GAP) else differs
    for position, (first, second) in enumerate(zip(own, others, strict=False)):
        if second is None:  # a repeat runs without gradients, so it may lack a workspace for the backward pass
            continue
        is_tensor = isinstance(first, torch.Tensor)
        yield (gauge, position), measured(first, second) if is_tensor else float(repr(first) != repr(second))
