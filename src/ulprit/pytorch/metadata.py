"""The dtype that an op's result should have, according to PyTorch's shape-and-type functions."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from typing import Any

import torch

from ulprit.core import contract
from ulprit.pytorch.observation import Observation
from ulprit.pytorch.snapshots import Snapshot, rebuild
from ulprit.pytorch.tensors import dtype_name, map_tensors, tensors_in
from ulprit.verdicts import Problem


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
        # Shape functions have faults of their own, so the CPU kernel has to side with them.
        if got.device.type != "cpu" and _result_type(observation, "cpu") != expected:
            return None
        return contract.wrong_type("the result", dtype_name(got.dtype), dtype_name(expected))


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
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return next(tensors_in(observation.op(*args, **kwargs))).dtype
    except Exception:  # no such function, or it needs the values
        return None
