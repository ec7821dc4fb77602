"""Memory that is read without ever having been written.

`empty` and its relatives promise no contents, so they are filled with a marker. An element counts as
unwritten while no op has written it and it still holds the marker: NumPy, Triton and collectives write
unseen. Reading it is a finding only if a computed result depends on it; copies just pass it on.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ulprit.core.arithmetic import Arithmetic
from ulprit.core.ball import Ball, distance
from ulprit.core.call import Call
from ulprit.core.formats import Array, widen
from ulprit.core.rule import NoJudgement, Property, Rule
from ulprit.pytorch.observation import Observation
from ulprit.pytorch.sites import is_building_a_module
from ulprit.pytorch.snapshots import Snapshot
from ulprit.pytorch.tensors import Layout, is_addressable, is_dense, storage_length, tensors_in
from ulprit.verdicts import Kind, Problem, Verdict

# Tiny, so that a program that was lucky with fresh zero pages stays lucky. bfloat16 holds it exactly.
MARKER = -181 * 2.0**-120
MARKERS = {torch.float64: MARKER, torch.float32: MARKER, torch.bfloat16: MARKER, torch.float16: -3 * 2.0**-24}
OTHER_CONTENTS = 0.75  # what the memory might have held instead
MOST_ELEMENTS = 2**24  # filling a larger allocation would commit memory that the program may never touch
COPIES = frozenset({"copy", "_to_copy", "_copy_from", "_copy_from_and_resize"})


@dataclass
class _Shadow:
    dtype: torch.dtype
    unwritten: Array  # one flag for each element of the storage


class UnwrittenMemory:
    def __init__(self) -> None:
        self._shadows: weakref.WeakKeyDictionary[torch.UntypedStorage, _Shadow] = weakref.WeakKeyDictionary()

    def allocated(self, tensor: torch.Tensor) -> None:
        if tensor.dtype not in MARKERS or not _has_memory(tensor) or storage_length(tensor) > MOST_ELEMENTS:
            return
        if torch.are_deterministic_algorithms_enabled() or Layout.of(tensor).may_overlap_itself:
            return  # deterministic mode promises NaN
        tensor.fill_(MARKERS[tensor.dtype])
        self._mark(tensor, np.True_)

    def reaches(self, arguments: Any) -> bool:
        return bool(self._shadows) and any(each.untyped_storage() in self._shadows for each in tensors_in(arguments))

    def forget(self, arguments: Any) -> None:
        """For an op that was not observed, and may have written anything."""
        for tensor in filter(_has_memory, tensors_in(arguments) if self._shadows else ()):
            self._shadows.pop(tensor.untyped_storage(), None)

    def follow(self, observation: Observation, result: Any) -> Problem | None:
        """Keep track of an op that has run, and say whether it computed with unwritten memory."""
        if not self._shadows:
            return None
        schema = observation.schema
        unwritten = {
            name: flags
            for name, value in observation.before.items()
            if name not in schema.unread and (flags := self._unwritten_in(value)) is not None
        }
        for tensor in tensors_in([observation.arguments[name] for name in schema.written]):
            self._mark(tensor, np.False_)
        if not unwritten or schema.rule is None or schema.each_tensor:
            return None
        call = observation.calls()[0]
        other = {name: _with_other_contents(observation.before[name], flags) for name, flags in unwritten.items()}
        args = tuple(other.get(name, value) for name, value in zip(schema.positional, call.args, strict=True))
        tensors = list(tensors_in(result))
        outputs = [output.value for output in call.outputs if output.value is not None]
        computed = 0
        # Ops like index_add leave parts of `self` as they are. Otherwise arithmetic is no copy, even times one.
        may_keep = schema.base in COPIES or ("self" in unwritten and not schema.rule.elementwise)
        for position, (depends, rounds) in enumerate(_dependence(call, replace(call, args=args), schema.rule)):
            if position < len(tensors) and tensors[position].dtype in MARKERS:
                passed_on = depends & (may_keep | ~rounds)
                passed_on &= widen(outputs[position]) == MARKERS[tensors[position].dtype]
                self._mark(tensors[position], passed_on)
                depends = depends & ~passed_on
            computed += int(np.count_nonzero(depends))
        # A new module's parameters are placeholders until its weights are loaded.
        if not computed or schema.base in COPIES or is_building_a_module():
            return None
        summary = f"it computes with memory of {' and '.join(unwritten)} that was allocated but never written"
        evidence = (
            f"{computed:,} elements of the result depend on it; the fault is in the code that should have filled it"
        )
        return Problem(Verdict.BUG, Kind.UNINITIALIZED_READ, summary, evidence=[evidence])

    def _shadow_of(self, tensor: torch.Tensor) -> _Shadow | None:
        shadow = self._shadows.get(tensor.untyped_storage())
        if shadow is not None and (shadow.dtype != tensor.dtype or shadow.unwritten.size != storage_length(tensor)):
            self.forget(tensor)  # reinterpreted or resized
            return None
        return shadow

    def _mark(self, tensor: torch.Tensor, unwritten: Array | np.bool_) -> None:
        if not _has_memory(tensor):
            return
        shadow = self._shadow_of(tensor)
        if shadow is None:
            if not unwritten.any():
                return
            shadow = _Shadow(tensor.dtype, np.zeros(storage_length(tensor), bool))
            self._shadows[tensor.untyped_storage()] = shadow
        Layout.of(tensor).view(shadow.unwritten, 0)[...] = unwritten
        if not shadow.unwritten.any():
            self.forget(tensor)

    def _unwritten_in(self, value: Any) -> Any:
        """Flags for a tensor or for each of a list, or None if all of it has been written."""
        if isinstance(value, list):
            flags = [self._unwritten_in(item) for item in value]
            return flags if any(each is not None for each in flags) else None
        shadow = self._shadow_of(value.tensor) if isinstance(value, Snapshot) and value.storage is not None else None
        if shadow is None:
            return None
        flagged = value.layout.view(shadow.unwritten, 0).copy()
        if np.any(flagged & (widen(value.values) != MARKERS[shadow.dtype])):
            self.forget(value.tensor)  # something unseen writes here
            return None
        return flagged if flagged.any() else None


def _has_memory(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not tensor.is_meta and is_addressable(tensor)


def _with_other_contents(observed: Any, flags: Any) -> Any:
    if isinstance(observed, list):
        return [_with_other_contents(item, each) for item, each in zip(observed, flags, strict=True)]
    if not isinstance(observed, Snapshot):
        return observed
    values = observed.values
    return values if flags is None else np.where(flags, np.asarray(OTHER_CONTENTS, values.dtype), values)


def _dependence(call: Call, other: Call, rule: Rule) -> list[tuple[Array, Array]]:
    """For each output, the elements whose true value differs between the two calls, and those that are rounded."""
    try:
        with Arithmetic.sound(call.storage).applied():
            expected = [[each for each in rule.expect(one) if not isinstance(each, Property)] for one in (call, other)]
            return [
                (_differs(first, second, output.value), _is_rounded(first, output.value))
                for output, first, second in zip(call.outputs, *expected, strict=False)
                if output.value is not None
            ]
    except NoJudgement:
        return []


def _is_rounded(expected: Any, got: Array) -> Array:
    has_radii = isinstance(expected, Ball) and expected.shape == got.shape
    return np.asarray(expected.radii > 0) if has_radii else np.zeros(got.shape, bool)


def _differs(first: Any, second: Any, got: Array) -> Array:
    one, other = (np.asarray(each.value if isinstance(each, Ball) else each) for each in (first, second))
    if first is None or second is None or not one.shape == other.shape == got.shape:
        return np.zeros(got.shape, bool)
    return np.asarray(distance(widen(one), widen(other)) > 0)
