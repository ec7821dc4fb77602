"""The dtype that an op's result should have, where PyTorch's shape-and-type function has a second witness."""

from __future__ import annotations

from collections.abc import Hashable
from functools import reduce
from typing import Any

import torch

from ulprit.containment.quiet import Silenced
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.calls.snapshots import Snapshot, rebuild
from ulprit.frontends.torch.runtime.tensors import dtype_name, map_tensors, tensors_in
from ulprit.frontends.torch.runtime.transparency.calls import call_with_own_warnings
from ulprit.frontends.torch.runtime.transparency.keys import LAZY_DEVICES
from ulprit.judging import contract
from ulprit.verdicts import Kind, Problem, Verdict


class ResultTypes:
    """Only the first result is held to it: the others are often statistics whose type differs by device."""

    def __init__(self) -> None:
        self._expected: dict[Hashable, torch.dtype | None] = {}

    def wrong_type(self, observation: Observation, result: Any) -> Problem | None:
        got = next(tensors_in(result), None)
        if got is None or observation.schema.written or observation.schema.each_tensor:
            return None
        key = observation.op, _types_of(list(observation.before.values())), torch.get_default_dtype()
        if key not in self._expected:
            self._expected[key] = _result_type(observation, "meta")
        expected = self._expected[key]
        if expected is None or expected == got.dtype:
            return None
        # Shape functions have faults of their own. Many are the op's decomposition, which so is no second witness.
        on_the_cpu = None if got.device.type == "cpu" else _result_type(observation, "cpu")
        is_a_flag_or_an_index = on_the_cpu is None and expected in (torch.bool, torch.int64)  # by every definition
        if not is_a_flag_or_an_index and (on_the_cpu or _promoted_type(observation, got.dtype)) != expected:
            return None
        problem = contract.wrong_type("the result", dtype_name(got.dtype), dtype_name(expected))
        if problem is not None and _may_be_cast_back(observation, got, expected):
            reason = f"{problem.summary}. That does no harm if the call is in place, which a lazy device does not show"
            return Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, reason)
        return problem


def _may_be_cast_back(observation: Observation, got: torch.Tensor, expected: torch.dtype) -> bool:
    """On a lazy device an in-place op arrives as the plain one, whose result is then cast to its target's dtype."""
    has_a_twin = got.device.type in LAZY_DEVICES and hasattr(torch.ops.aten, f"{observation.schema.base}_")
    is_wider = got.is_floating_point() and torch.promote_types(got.dtype, expected) == got.dtype
    return has_a_twin and is_wider and getattr(observation.arguments.get("self"), "dtype", None) == expected


def _promoted_type(observation: Observation, got: torch.dtype) -> torch.dtype | None:
    """What the arguments call for: the dtype that they name, or else their common type. None where that says nothing.

    Only pointwise ops have to promote. Another may follow any one of its inputs, as a gradient does.
    """
    if named := [each for name, each in observation.arguments.items() if name in ("dtype", "out_dtype") and each]:
        return named[0]  # type: ignore[no-any-return]
    tensors = list(tensors_in(observation.arguments))
    if not tensors or any(
        each.is_floating_point() and each.itemsize == 1 for each in tensors
    ):  # float8 is not promoted
        return None
    reals = [each for each in tensors if each.is_floating_point() or each.is_complex()]
    is_pointwise = torch.Tag.pointwise in observation.op.tags
    if not is_pointwise and got in {each.dtype for each in tensors}:
        return None
    if not (got.is_floating_point or got.is_complex):  # a predicate, a count or an index, unless it is pointwise
        return reduce(torch.promote_types, (each.dtype for each in tensors)) if is_pointwise and not reals else None
    deciding = [each for each in reals if each.ndim] or reals
    if not deciding:
        return torch.get_default_dtype() if is_pointwise else None
    return reduce(torch.promote_types, (each.dtype for each in deciding))


def _types_of(value: Any) -> object:
    if isinstance(value, list):
        return frozenset(map(_types_of, value)) if len(value) > 32 else tuple(map(_types_of, value))
    if isinstance(value, Snapshot):
        return value.values.dtype, value.values.ndim == 0
    return value if isinstance(value, torch.dtype | bool | str) else type(value)


def _result_type(observation: Observation, device: str) -> torch.dtype | None:
    if device == "meta":
        arguments = map_tensors(
            lambda each: torch.empty(each.shape, dtype=each.dtype, device=device), observation.arguments
        )
    elif observation.is_repeatable:
        arguments = rebuild(observation.before, {}, same_memory=False, device=torch.device(device))
    else:
        return None
    args, kwargs = observation.as_passed(arguments)
    if "device" in arguments and "device" not in observation.schema.positional:
        kwargs["device"] = torch.device(device)
    elif not any(True for _ in tensors_in(arguments)):
        return None
    try:
        with Silenced():
            return next(tensors_in(call_with_own_warnings(observation.op, args, kwargs))).dtype
    except Exception:  # no such function, or it needs the values
        return None
