"""Launches whose memory is not all in their arguments, or that must not be waited for. They are left alone."""

from __future__ import annotations

import numbers
import re
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path

import numpy as np
import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.graphs.registered import kernel_function
from ulprit.frontends.torch.launches.launch import Launch, is_tritons, plain, signature_of, tensor_behind
from ulprit.frontends.torch.launches.memory import Region
from ulprit.frontends.torch.launches.source import Traits
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.tensors import is_dense
from ulprit.numerics.formats import Array
from ulprit.verdicts import Kind

# Chosen: above any size or stride, and x86-64 has 57 bits of address. Some drivers set the top bits, as in negatives.
LOWEST_ADDRESS, HIGHEST_ADDRESS = 2**36, 2**57
LOWEST_MAPPED, ALIGNMENT = 2**22, 16  # where Linux loads a program of fixed position, whose heap follows; malloc's
ALIGNED_ELEMENTS = 8  # of up to 8 bytes each, in the 64 bytes to which PyTorch aligns on the host
POINTER = re.compile(r"\*|pointer|\bp[iu]\d+_t\b")  # in an annotation, as a type or as text


def _refuse(reason: str) -> None:
    raise NoJudgement(f"{reason}, so its memory was not looked at", Kind.NOT_OBSERVABLE)


def require_plain_launch(launch: Launch, traits: Traits) -> None:
    """Reads no tensor: the device may be waiting for something that the program has yet to do."""
    if traits.waits or not traits.locks <= launch.tensors.keys():
        _refuse("it may wait for another kernel or process")
    if traits.has_foreign_effects:
        _refuse("it has assembly or external calls that may do more than compute")
    if traits.makes_pointers:
        _refuse("it makes pointers of its own, which may lead beyond its arguments")
    if launch.has_hooks:
        _refuse("it has a pre-run hook, which may change its arguments")
    for name, value in launch.leaves.items():
        if tensor_behind(value) is None and not _is_only_a_value(plain(value)):
            _refuse(f"its argument {name} is a {type(value).__name__}, which may hold an address")
    for name, parameter in signature_of(launch.function).parameters.items():
        if type(launch.arguments[name]) is int and POINTER.search(str(parameter.annotation)):
            _refuse(f"its argument {name} is an address")
    for name, tensor in launch.tensors.items():
        if not is_dense(tensor) or tensor.is_meta or hooks.handles_dispatch([type(tensor)]):
            _refuse(f"its argument {name} is no plain tensor")
    used = {each.device for each in launch.tensors.values()}
    if len(used) != 1:
        _refuse("its tensors are on several devices" if used else "it takes no tensor")
    [device] = used
    if device.type == "cpu" and not launch.is_interpreted and any(each.is_pinned() for each in launch.tensors.values()):
        _refuse("it works on pinned host memory")
    current = getattr(getattr(torch, device.type, None), "current_device", None)
    if device.index is not None and current is not None and current() != device.index:
        _refuse("its tensors are on another device than the one that it runs on")


def _is_only_a_value(value: object) -> bool:
    if value is None or isinstance(value, numbers.Number | str | Enum | torch.dtype) or kernel_function(value):
        return True
    is_a_type = any(each.__name__ in ("dtype", "base_type") for each in type(value).__mro__)
    return is_tritons(value) and (is_a_type or type(value).__name__.endswith("Layout"))


def require_plain_values(launch: Launch, traits: Traits, regions: Sequence[Region]) -> None:
    """A copy of a table of pointers would still lead to the program's tensors, and a copied lock is never released."""
    is_on_host = all(each.is_cpu for each in launch.tensors.values())
    integers = np.array([each % 2**64 for each in launch.integers], np.uint64).view(np.int64)
    if traits.may_cast_to_pointers and _has_addresses(integers, is_on_host):
        _refuse("one of its integers may be an address")
    longest = max((each.before.size for each in regions), default=0)
    for region in regions:
        for place in (each for each in region.places if each.name not in traits.only_stored):
            dtype = region.tensors[place.name].dtype
            is_wide = dtype in (torch.int64, torch.uint64)
            if is_wide and traits.may_cast_to_pointers and _has_addresses(region.as_words(), is_on_host):
                _refuse(f"{place.name} may be a table of pointers")
            if dtype in (torch.int64, torch.int32) and region.is_typed and _are_gaps(place.of(region.before), longest):
                _refuse(f"{place.name} may hold distances to other tensors")
            if place.name in traits.locks and region.before.view(np.uint8).any():
                _refuse(f"it waits for a lock in {place.name}, which someone else may hold")


def _are_gaps(values: Array, longest: int) -> bool:
    """Between allocations: all are aligned as those are, and one leads out of every storage."""
    return bool(np.any((values < 0) | (values > longest)) and not np.any(values % ALIGNED_ELEMENTS))


def _has_addresses(values: Array, is_on_host: bool) -> bool:
    sizes = np.abs(values[np.abs(values) >= LOWEST_MAPPED])
    if np.any((sizes >= LOWEST_ADDRESS) & (sizes < HIGHEST_ADDRESS)):
        return True
    low = sizes[(sizes < LOWEST_ADDRESS) & (sizes % ALIGNMENT == 0)]
    if is_on_host and low.size:
        with suppress(OSError):  # where the system does not tell, any may be one
            lines = Path("/proc/self/maps").read_bytes().splitlines()
            spans = ([int(each, 16) for each in line.split()[0].split(b"-")] for line in lines)
            return any(np.any((low >= start) & (low < end)) for start, end in spans if start < LOWEST_ADDRESS)
        return True
    return False
