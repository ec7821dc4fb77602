"""A result that is no view must have memory of its own, or a later write to it changes some other tensor."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from functools import cache
from typing import Any

import torch

from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.runtime.schema import Schema
from ulprit.frontends.torch.runtime.tensors import is_addressable, is_dense
from ulprit.frontends.torch.runtime.transparency.keys import LAZY_DEVICES
from ulprit.judging.contract import returned_input, returned_result
from ulprit.verdicts import Problem

Inputs = Iterable[tuple[str, torch.Tensor]]

# PyTorch's own kernels hand back their input where there is nothing to do.
MAY_RETURN_THEIR_INPUT = frozenset({"dequantize", "lift", "_lazy_clone"})


def address_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors in one buffer, even if a plug-in has wrapped it twice. None where it cannot be known."""
    if not (is_dense(tensor) and is_addressable(tensor) and _has_addresses(tensor.device)):
        return None
    return tensor.device, tensor.untyped_storage().data_ptr()


@cache
def _has_addresses(device: torch.device) -> bool:
    """Devices that allocate late give every tensor the same one."""
    first, second = (torch.empty(4, device=device) for _ in range(2))
    return len({0, first.untyped_storage().data_ptr(), second.untyped_storage().data_ptr()}) == 3


def _new_tensor(schema: Schema, result: Any) -> torch.Tensor | None:
    """Only the first result is held to it: the others may be inputs that are passed on to the backward op."""
    if schema.rule is None or not schema.returns or schema.returns[0][1] or schema.base in MAY_RETURN_THEIR_INPUT:
        return None
    first = result[0] if len(schema.returns) > 1 else result
    return first if isinstance(first, torch.Tensor) and address_of(first) is not None else None


def borrowed_input(observation: Observation, result: Any) -> Problem | None:
    tensor = _new_tensor(observation.schema, result)
    return None if tensor is None else _input_at(address_of(tensor), observation.inputs())


def _input_at(address: Hashable, inputs: Inputs) -> Problem | None:
    for name, tensor in inputs:
        if address_of(tensor) == address:
            return returned_input(name)
    return None


class Owners:
    """The storages that ops have returned, for as long as they live."""

    def __init__(self) -> None:
        self._storages: weakref.WeakValueDictionary[Hashable, torch.UntypedStorage] = weakref.WeakValueDictionary()

    def shared_result(self, schema: Schema, inputs: Inputs, result: Any) -> Problem | None:
        tensor, inputs = _new_tensor(schema, result), list(inputs)
        # On a lazy device an op stands for its in-place form too.
        if tensor is None or any(each.device.type in LAZY_DEVICES for _, each in inputs):
            return None
        address, storage = address_of(tensor), tensor.untyped_storage()
        if (problem := _input_at(address, inputs)) is not None:
            return problem
        earlier, self._storages[address] = self._storages.get(address), storage
        # The earlier storage may have been resized since, and have given its memory back.
        if earlier is not None and earlier.nbytes() and earlier.data_ptr() == storage.data_ptr():
            return returned_result()
        return None
