"""Follows unwritten memory from op to op.

`empty` and its relatives promise no contents, so they are filled with a marker. An element counts as unwritten while
no op has written it and it still holds the marker. Copies just pass that on. An element of a computed result depends
on it if the op's rule gives another value for other contents, and so on for the ops after that.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.calls.snapshots import Snapshot
from ulprit.frontends.torch.contracts.unwritten.shadows import OTHER_CONTENTS, Shadow, Shadows, has_memory
from ulprit.frontends.torch.contracts.unwritten.suspects import Dependent, Dependents, Suspect
from ulprit.frontends.torch.runtime import devices
from ulprit.frontends.torch.runtime.sites import is_building_a_module
from ulprit.frontends.torch.runtime.tensors import Layout, numpy_dtype, read, storage_length, tensors_in
from ulprit.judging.contract import unwritten_read
from ulprit.numerics.arithmetic import Arithmetic
from ulprit.numerics.ball import Ball, distance
from ulprit.numerics.bits import bits_of
from ulprit.numerics.formats import Array, format_of, widen
from ulprit.report.source_lines import Owner, owner_of
from ulprit.rules.call import Call, Output
from ulprit.rules.rule import Property
from ulprit.session.session import Session

# Chosen. Tiny, so that a program that was lucky with fresh zero pages stays lucky. bfloat16 holds it exactly.
MARKER = -181 * 2.0**-120
MARKERS = {torch.float64: MARKER, torch.float32: MARKER, torch.bfloat16: MARKER, torch.float16: -3 * 2.0**-24}
MOST_ELEMENTS = 2**24  # chosen: filling a larger allocation would commit memory that the program may never touch
COPIES = frozenset({"copy", "_to_copy", "_copy_from", "_copy_from_and_resize"})


@dataclass
class _Inputs:
    """What one call reads."""

    which: int  # of the other contents
    other: dict[str, Any] = field(default_factory=dict)  # by name, the arguments as they might have been
    unwritten: list[str] = field(default_factory=list)
    markers: list[Array] = field(default_factory=list)  # what those hold
    origins: list[str] = field(default_factory=list)
    suspects: list[Suspect] = field(default_factory=list)
    outcomes: list[Dependent] = field(default_factory=list)


@dataclass(frozen=True)
class _Dependence:
    name: str
    got: Array
    others: list[Array]
    depends: Array
    is_rounded: Array


class UnwrittenMemory:
    def __init__(self) -> None:
        self._unwritten, self._dependent, self._outcomes = Shadows(), Shadows(self._reinterpreted), Dependents()
        self._is_empty = True

    def _reinterpreted(self, shadow: Shadow) -> None:
        self._outcomes[shadow].suspect.leave_open("the result has been resized, or viewed in another dtype")

    def allocated(self, tensor: torch.Tensor) -> None:
        if tensor.dtype not in MARKERS or not has_memory(tensor) or storage_length(tensor) > MOST_ELEMENTS:
            return
        if torch.are_deterministic_algorithms_enabled() or Layout.of(tensor).may_overlap_itself:
            return  # deterministic mode promises NaN
        if _is_for_communication():
            return
        self._is_empty = False
        tensor.fill_(MARKERS[tensor.dtype])
        devices.wait_on([tensor.device])  # or the marker could land on what the program writes from another stream
        self._unwritten.mark(tensor, np.True_, np.asarray(MARKERS[tensor.dtype], numpy_dtype(tensor.dtype)))

    @property
    def has_suspects(self) -> bool:
        return bool(self._dependent)

    def is_empty(self) -> bool:
        """Asked of every call, so it counts only while there may be something."""
        self._is_empty = self._is_empty or not (self._unwritten or self._dependent)
        return self._is_empty

    def reaches(self, arguments: Any) -> bool:
        tensors = tensors_in(arguments) if self._unwritten or self._dependent else ()
        return any(self._unwritten.of(each) or self._dependent.of(each) for each in tensors)

    def is_read_by(self, observation: Observation) -> bool:
        return bool(self._unwritten and self._read(observation, 0).unwritten)

    def forget(self, arguments: Any, stays_inside: bool = False) -> None:
        """For work that was not observed, and may have written or discarded anything.

        Unless it `stays_inside` of contiguous tensors, that goes for their whole storages.
        """
        for tensor in tensors_in(arguments) if self._unwritten or self._dependent else ():
            if (shadow := self._dependent.of(tensor)) is not None:
                self._outcomes[shadow].is_final = False
                if shadow.flags_of(tensor).any():
                    self._outcomes[shadow].suspect.leave_open("an op that is not judged by itself has read the result")
            drop = Shadows.clear if stays_inside and has_memory(tensor) and tensor.is_contiguous() else Shadows.forget
            drop(self._unwritten, tensor)
            drop(self._dependent, tensor)

    def unwritten_in(self, tensor: torch.Tensor) -> Shadow | None:
        return self._unwritten.of(tensor)

    def is_in(self, tensor: torch.Tensor) -> bool:
        """Whether it has elements that no op has written, and that all still hold what they did."""
        if (shadow := self._unwritten.of(tensor)) is None or not shadow.flags_of(tensor).any():
            return False
        return shadow.is_intact(Layout.of(tensor), read(tensor, keep=False))

    def left_unwritten(self, tensor: torch.Tensor, flags: Array, held: Array, origin: str) -> None:
        """By a kernel without a rule, as launches on other contents have shown. So is the next."""
        self._is_empty = False
        self._unwritten.mark(tensor, flags, held).origin = origin

    def made_dependent(
        self, tensor: torch.Tensor, flags: Array, held: Array, others: list[Array], suspect: Suspect, is_final: bool
    ) -> None:
        self._is_empty = False
        shadow = self._dependent.mark(tensor, flags, held, [_finite(each, held) for each in others])
        self._outcomes.add(tensor, shadow, suspect)
        self._outcomes[shadow].is_final = is_final

    def viewed(self, result: Any) -> None:
        views = [(shadow, each) for each in tensors_in(result) if (shadow := self._dependent.of(each)) is not None]
        if views:
            self._outcomes[views[0][0]].is_final = any(shadow.flags_of(each).any() for shadow, each in views)

    def conclude(self, session: Session) -> None:
        self._outcomes.conclude(session)

    def follow(self, observation: Observation, result: Any) -> Suspect | None:
        """Keeps track of an op that has run. Returns a new suspect if it has computed with unwritten memory."""
        if not (self._unwritten or self._dependent):
            return None
        schema, inputs = observation.schema, self._read(observation, 0)
        rest = range(1, len(OTHER_CONTENTS)) if inputs.other else ()
        others = [inputs.other, *(self._read(observation, which).other for which in rest)]
        for tensor in tensors_in([observation.arguments[name] for name in schema.written]):
            self._unwritten.clear(tensor)
            self._dependent.clear(tensor)
        found = _dependence(observation, others) if inputs.other else []
        # A test like isnan discards nothing, even if its answer happens not to depend on the contents.
        is_a_test = bool(found) and all(each.got.dtype == bool and not each.depends.any() for each in found)
        for outcome in () if is_a_test else inputs.outcomes:
            outcome.is_final = False
        for suspect in inputs.suspects if not found else ():
            suspect.leave_open(f"it could not be followed through {schema.name}")
        tensors = schema.output_tensors(observation.arguments, result)
        found = [self._without_copies(each, tensors.get(each.name), observation, inputs) for each in found]
        computed = sum(int(np.count_nonzero(each.depends)) for each in found)
        # A new module's parameters are placeholders until its weights are loaded.
        if not computed or not (inputs.suspects or (schema.base not in COPIES and not _is_preparing_a_module())):
            return None
        problem = unwritten_read(inputs.unwritten, computed, inputs.origins)
        suspect = inputs.suspects[0] if inputs.suspects else Suspect(problem)
        for each in (each for each in found if each.depends.any()):
            if (output := tensors.get(each.name)) is not None and has_memory(output):
                held, *might_hold = np.atleast_1d(each.got, *each.others)
                shadow = self._dependent.mark(output, each.depends, held, might_hold)
                self._outcomes.add(output, shadow, suspect)
            else:
                suspect.confirm()  # it has become a number in Python
        return None if inputs.suspects else suspect

    def _read(self, observation: Observation, which: int) -> _Inputs:
        inputs, schema = _Inputs(which), observation.schema
        takes_only_a_shape = schema.base.endswith("_like") or schema.base.startswith("new_")
        for name, seen in observation.before.items():
            if name not in schema.unread and not takes_only_a_shape:
                other = self._as_it_might_be(name, seen, inputs)
                inputs.other.update({name: other} if name in inputs.other else {})
        return inputs

    def _as_it_might_be(self, name: str, seen: Any, inputs: _Inputs) -> Any:
        if not isinstance(seen, Snapshot):
            return [self._as_it_might_be(name, each, inputs) for each in seen] if isinstance(seen, list) else seen
        values = seen.values
        if (other := self._unwritten.other_contents(seen, values, inputs.which)) is not None:
            values, inputs.other[name] = other, None
            inputs.unwritten += [name] * (name not in inputs.unwritten)
            inputs.markers += [each.held for each in [self._unwritten.of(seen.tensor)] if each]
            inputs.origins += [each.origin for each in [self._unwritten.of(seen.tensor)] if each]
        if (shadow := self._dependent.of(seen.tensor)) is not None:
            inputs.outcomes.append(outcome := self._outcomes[shadow])
            if outcome.suspect.is_confirmed:
                self._dependent.forget(seen.tensor)
            elif (other := self._dependent.other_contents(seen, values, inputs.which)) is not None:
                values, inputs.other[name] = other, None
                inputs.suspects.append(outcome.suspect)
        return values

    def _without_copies(
        self, found: _Dependence, tensor: torch.Tensor | None, observation: Observation, inputs: _Inputs
    ) -> _Dependence:
        """Ops like index_add leave parts of `self` as they are. Otherwise arithmetic is no copy, even times one."""
        schema = observation.schema
        if tensor is None or tensor.dtype not in MARKERS or not inputs.unwritten or not has_memory(tensor):
            return found
        assert schema.rule is not None
        may_keep = schema.base in COPIES or ("self" in inputs.unwritten and not schema.rule.elementwise)
        copies, passed_on = found.depends & (may_keep | ~found.is_rounded), np.zeros(found.depends.shape, bool)
        # float16 has a marker of its own, and makes −0 of the others'.
        for marker in (each.astype(found.got.dtype) for each in inputs.markers):
            if (flags := copies & (bits_of(found.got) == bits_of(marker))).any():
                self._unwritten.mark(tensor, flags, marker)
                passed_on |= flags
        return replace(found, depends=found.depends & ~passed_on)


def _is_for_communication() -> bool:
    """torch.distributed's own buffers: other ranks fill them, or they serve a dry run that only finds shapes."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    plumbing = takewhile(lambda each: owner_of(each.f_code.co_filename) is Owner.PLUMBING, frames)
    return any(each.f_globals.get("__name__", "").startswith("torch.distributed.") for each in plumbing)


def _is_preparing_a_module() -> bool:
    """Building it, or giving it a weight norm or a pruning mask, whose hook computes the weight anew in each call."""
    owners = (
        each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(None) if each.f_code.co_name == "apply"
    )
    return is_building_a_module() or any(each.startswith("torch.nn.utils.") for each in owners)


def _dependence(observation: Observation, others: list[dict[str, Any]]) -> list[_Dependence]:
    """For each output whose values the op's rule states."""
    schema = observation.schema
    if (rule := schema.rule) is None:
        return []

    def stated(call: Call, at: int, other: dict[str, Any]) -> list[Any]:
        own = {
            name: each[at] if schema.each_tensor and isinstance(each, list) else each for name, each in other.items()
        }
        args = tuple(own.get(name, value) for name, value in zip(schema.positional, call.args, strict=True))
        with Arithmetic.sound(call.storage).applied():
            return [each for each in rule.expect(replace(call, args=args)) if not isinstance(each, Property)]

    try:
        return [
            each
            for at, call in enumerate(observation.calls())
            for values in zip(call.outputs, *(stated(call, at, other) for other in ({}, *others)), strict=False)
            for each in _compared(*values)
        ]
    except NoJudgement:
        return []


def _compared(output: Output, *stated: Any) -> Iterator[_Dependence]:
    if output.value is None or any(each is None for each in stated):
        return
    got, first = np.asarray(output.value), stated[0]
    one, *others = (np.asarray(each.value if isinstance(each, Ball) else each) for each in stated)
    if all(each.shape == got.shape for each in (one, *others)):
        radii = first.radii if isinstance(first, Ball) else np.zeros(got.shape)
        # The two evaluations may round differently.
        depends = np.any([distance(widen(one), widen(each)) > np.nan_to_num(radii, posinf=0) for each in others], 0)
        might_be = [_finite(each, got) for each in others]
        yield _Dependence(output.name, got, might_be, np.asarray(depends), np.asarray(radii > 0))


def _finite(other: Array, got: Array) -> Array:
    """In the result's dtype. An overflow that only the made-up contents cause must not get past a mask."""
    other = other.astype(got.dtype)
    if (own := format_of(got.dtype)) is None:
        return other
    bounded = np.nan_to_num(widen(other), nan=own.largest, posinf=own.largest, neginf=-own.largest)
    return np.where(np.isfinite(got), bounded.astype(got.dtype), other)
