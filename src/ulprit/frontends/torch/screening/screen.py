"""One screened call: its readings, and what the host needs in case they raise suspicion."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.host_state import HostState
from ulprit.frontends.torch.runtime.schema import Schema, describe_op
from ulprit.frontends.torch.runtime.tensors import map_tensors, tensors_in
from ulprit.frontends.torch.runtime.transparency.calls import call_with_own_warnings
from ulprit.frontends.torch.screening.checksums import Folds
from ulprit.frontends.torch.screening.copies import Extent, copied, size_in_bytes, substituted
from ulprit.frontends.torch.screening.profiles import CHECKSUM, INPUTS, LARGEST_REPEAT, RANGE, REPEAT, Profile
from ulprit.frontends.torch.screening.random_state import RandomState
from ulprit.frontends.torch.screening.readings import Reading, differs, extremes, fetch, fingerprint, gap
from ulprit.report.ledger import Method

LARGE_WEIGHT = 2**16  # chosen: elements from which a weight is not copied
LARGEST_WAITING = 2**27  # chosen: bytes of a call; a larger one takes far longer than a wait for the device
MOST_RANGES = 4  # chosen: inputs of a call


def first_readings(
    profile: Profile, arguments: dict[str, Any], result: Any, schema: Schema
) -> dict[tuple[str, int], float]:
    """Of a call that the host has judged, to show what is usual."""
    readings = dict(_ranges(arguments, schema)) if profile.method is Method.REPEAT else {}
    if profile.method is Method.CHECKSUM and (checksum := profile.checksum) is not None:
        readings[CHECKSUM, 0] = checksum.reading(arguments, checksum.folded_right(arguments[checksum.right]), result)
    return dict(zip(readings, fetch(list(readings.values())), strict=True))


def _ranges(arguments: dict[str, Any], schema: Schema) -> Iterator[tuple[tuple[str, int], Reading]]:
    """A repeat cannot see a fault that certain values set off, so values beyond those seen so far go to the host."""
    read = [value for name, value in arguments.items() if name not in schema.unread]
    inputs = [each for each in tensors_in(read) if each.is_floating_point() and each.element_size() > 1]
    for position, tensor in enumerate(inputs[:MOST_RANGES]):
        if tensor.numel() and not _is_large_weight(tensor):
            yield from zip([(RANGE, 2 * position), (RANGE, 2 * position + 1)], extremes(tensor), strict=True)


def _is_large_weight(tensor: torch.Tensor) -> bool:
    return tensor.numel() >= LARGE_WEIGHT and hooks.is_parameter(tensor)


class Screen:
    """Make it before the op runs, and call `finish` afterwards.

    With `folds`, large weights are borrowed and not copied. One that `waits` is read after the program has gone on.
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
    ) -> None:
        self.op, self.schema, self._host, self.profile = op, describe_op(op), host, profile
        self._args, self._kwargs, self._folds = args, kwargs, folds
        self.arguments, self.method = self.schema.bind(args, kwargs), profile.method
        self.readings: dict[tuple[str, int], Reading] = {}
        self._checksum = profile.checksum if self.method is Method.CHECKSUM else None
        written = {id(each) for name in self.schema.written for each in tensors_in(self.arguments[name])}
        tensors = list(tensors_in(self.arguments))
        self.waits = waits = waits and profile.result_bytes + size_in_bytes(tensors) <= LARGEST_WAITING
        # Later, only a fold can show that a weight is still what the op read.
        lendable = [self.arguments[self._checksum.right]] if self._checksum else [] if waits else tensors
        self._borrowed = {
            id(each) for each in lendable if folds is not None and id(each) not in written and _is_large_weight(each)
        }
        self._runs = copied([each for each in tensors if id(each) not in self._borrowed], written)
        self._after: list[Extent] = []
        self._result: Any = None
        self._fingerprints: list[Any] | None = None
        if self.method is Method.REPEAT:
            self.readings.update(_ranges(self.arguments, self.schema))
            self._random = RandomState(self.arguments) if self.schema.is_random else None
            if profile.result_bytes > LARGEST_REPEAT and not written:
                self._fingerprints = map_tensors(fingerprint, self._repeated())

    def finish(self, result: Any) -> None:
        self._result = result
        for position, run in enumerate(self._runs):
            if not run.is_written:
                self.readings[INPUTS, position] = differs(run.live, run.copy)
        if self._checksum is not None:
            self._take_checksum(self.arguments)
        elif self.method is Method.REPEAT and (self.waits or not self._has_changed_an_input()):
            self._compare_with_a_repeat()
        if self.waits:
            self._after = [replace(run, copy=run.live.clone()) for run in self._runs if run.is_written]
            inputs = set(map(id, tensors_in(self.arguments)))
            self._result = map_tensors(lambda each: each if id(each) in inputs else each.clone(), result)

    def _has_changed_an_input(self) -> bool:
        """A repeat would then spoil the copies too."""
        return any(fetch([each for name, each in self.readings.items() if name[0] == INPUTS]))

    def inputs(self) -> Iterator[tuple[str, torch.Tensor]]:
        named = self.arguments.items()
        return ((name, each) for name, value in named if name not in self.schema.written for each in tensors_in(value))

    @property
    def bytes_held(self) -> int:
        copies = size_in_bytes(run.copy for run in self._runs)
        return 2 * copies + size_in_bytes(tensors_in(self._result))

    def _take_checksum(self, arguments: dict[str, Any]) -> None:
        assert self._checksum is not None
        right, folds = arguments[self._checksum.right], self._folds
        is_kept = folds is not None and id(right) in self._borrowed
        self._fold = (
            folds.of(right, self._checksum) if folds is not None and is_kept else self._checksum.folded_right(right)
        )
        self.readings[CHECKSUM, 0] = self._checksum.reading(arguments, self._fold, self._result)

    def refold(self) -> bool:
        """Takes the checksum again if the borrowed weight has been written unseen, and says whether it has."""
        if self._checksum is None or self._folds is None or not self._borrowed:
            return False
        right, earlier = self.arguments[self._checksum.right], self._fold
        self._folds.forget(right)
        if not differs(earlier, self._folds.of(right, self._checksum)):
            return False
        self._result = substituted(self._result, self._after)
        self._take_checksum(substituted(self.arguments, self._runs))
        return True

    def _repeated(self) -> list[Any]:
        """What the op returns and writes when it runs on the copies."""
        runs = [run.duplicate() if run.is_written or self.waits else run for run in self._runs]
        args, kwargs = substituted((self._args, self._kwargs), runs)
        with self._host.restored(), self._random.replayed() if self._random else nullcontext():
            result = call_with_own_warnings(self.op, args, kwargs)
        return [*self._new_in(result), *(run.copy for run in runs if run.is_written)]

    def _new_in(self, result: Any) -> Iterator[Any]:
        results = [result] if len(self.schema.returns) == 1 else result or ()
        for (_, argument), each in zip(self.schema.returns, results, strict=True):
            if argument is None:
                yield from each if isinstance(each, list | tuple) else [each]

    def _compare_with_a_repeat(self) -> None:
        own = [*self._new_in(self._result), *(run.live for run in self._runs if run.is_written)]
        if self._fingerprints is not None:
            own = map_tensors(fingerprint, own)
        again = self._repeated() if self._fingerprints is None else self._fingerprints
        for position, (first, second) in enumerate(zip(own, again, strict=True)):
            name = REPEAT, position
            if second is None:  # a repeat runs without gradients, so it may lack a workspace for the backward pass
                continue
            if isinstance(first, torch.Tensor):
                self.readings[name] = (gap if name in self.profile.limits else differs)(first, second)
            else:
                self.readings[name] = float(repr(first) != repr(second))

    def observed(self, overwritten: Sequence[int]) -> tuple[Observation, Any]:
        """The call for the host, played back on the copies. `overwritten` are the positions of inputs that changed."""
        args, kwargs = substituted((self._args, self._kwargs), self._runs)
        observation = Observation(self.op, args, kwargs, self._host)
        after = iter(self._after)
        for position, run in enumerate(self._runs):
            if run.is_written or position in overwritten:
                run.copy.copy_(next(after).copy if run.is_written and self.waits else run.live)
        result = substituted(self._result, self._runs)
        observation.finish(result)
        return observation, result

    def write_back(self) -> None:
        """After `observed`: gives the program what healing has made of the copies."""
        for run in self._runs:
            if differs(run.live, run.copy):
                run.live.copy_(run.copy)
