"""Copies of tensors as they were before an op, and new tensors built in their image."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.alignment import ROW_ALIGNMENT, compact, may_be_a_bias
from ulprit.frontends.torch.runtime.tensors import Layout, is_addressable, read, read_run, storage_length, to_tensor
from ulprit.judging import contract
from ulprit.numerics.bits import same_bits
from ulprit.numerics.formats import Array
from ulprit.rules.call import distinct
from ulprit.verdicts import Problem

GUARD_ELEMENTS = 2**14  # chosen: how far on each side of an output stray writes are noticed
LONGEST_WATCHED_RUN = 2**26  # chosen: elements, beyond which a thin view's gaps are not watched
LARGE_SOURCE = 2**22  # chosen: bytes
ALIGNMENT = 256  # chosen: elements; kernels pick vectorised paths by an address's low bits


@dataclass(frozen=True, eq=False)
class Snapshot:
    tensor: torch.Tensor
    values: Array
    layout: Layout
    storage: int | None  # None where there is no memory to share

    @staticmethod
    def take(tensor: torch.Tensor, source: Any = None) -> Snapshot:
        """A large `source` that has the tensor's values spares a copy."""
        may_spare = tensor.is_cpu and isinstance(source, np.ndarray) and source.nbytes >= LARGE_SOURCE
        values = read(tensor, keep=not may_spare)
        if may_spare:
            is_alike = values.dtype == source.dtype and values.strides == source.strides
            values = source if is_alike and same_bits(values, source) else read(tensor)
        return Snapshot(
            tensor, values, Layout.of(tensor), hooks.storage_key(tensor) if is_addressable(tensor) else None
        )

    @property
    def byte_range(self) -> range:
        return range(self.layout.offset * self.values.itemsize, self.layout.end * self.values.itemsize)

    def overlaps(self, other: Snapshot) -> bool:
        """Whether the runs of memory that the two tensors span have anything in common."""
        if self.storage is None or self.storage != other.storage:
            return False
        return self.byte_range.start < other.byte_range.stop and other.byte_range.start < self.byte_range.stop


def snapshots_in(value: Any) -> list[Snapshot]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, Snapshot)]


@dataclass(frozen=True)
class Surroundings:
    """The memory between and around the elements of an output that is a view into something larger."""

    name: str
    output: Snapshot
    start: int
    before: Array
    writable: list[Layout]

    @staticmethod
    def take(name: str, output: Snapshot, written: Sequence[Snapshot]) -> Surroundings | None:
        if output.storage is None or storage_length(output.tensor) <= output.values.size:
            return None
        neighbours = [each for each in written if each.storage == output.storage]
        too_long = output.layout.is_thin(output.values.size) and output.layout.length > LONGEST_WATCHED_RUN
        if too_long or any(each.values.itemsize != output.values.itemsize for each in neighbours):
            return None
        start = max(0, output.layout.offset - GUARD_ELEMENTS)
        end = min(storage_length(output.tensor), output.layout.end + GUARD_ELEMENTS)
        writable = [each.layout for each in neighbours if each.layout.offset < end and start < each.layout.end]
        return Surroundings(name, output, start, read_run(output.tensor, start, end, keep=True), writable)

    def stray_write(self) -> Problem | None:
        tensor, end = self.output.tensor, self.start + self.before.size
        if Layout.of(tensor) != self.output.layout or hooks.storage_key(tensor) != self.output.storage:
            return None  # an out= argument that was resized
        after = read_run(tensor, self.start, end, keep=False)
        if same_bits(self.before, after):
            return None
        return contract.stray_write(self.name, self.before, after, self._writable_mask())

    def mended(self) -> Array:
        """The memory as it is now, with the earlier contents wherever the op had no right to write."""
        after = read_run(self.output.tensor, self.start, self.start + self.before.size, keep=False)
        return np.where(self._writable_mask(), after, self.before)

    def _writable_mask(self) -> Array:
        first, end = min(self.start, *(layout.offset for layout in self.writable)), self.start + self.before.size
        writable = np.zeros(max(end, *(layout.end for layout in self.writable)) - first, bool)
        for layout in self.writable:
            layout.view(writable, first)[...] = True
        return writable[self.start - first : end - first]


_Groups = dict[Hashable, list[tuple[Snapshot, list[Any], int]]]  # by storage, with the place that each is to fill


def rebuild(
    before: dict[str, Any], values: dict[str, Any], same_memory: bool, device: torch.device | None = None
) -> dict[str, Any]:
    """Arguments like the observed ones, in new memory on their own devices or on `device`.

    Arrays in `values` replace the observed values. Strides and alignment are kept; with `same_memory`,
    so is every overlap, within a tensor and between tensors.
    """
    groups: _Groups = defaultdict(list)
    arguments: list[Any] = []
    for name, observed in before.items():
        _collect(observed, values.get(name), arguments, groups, same_memory)
    for members in groups.values():
        tensors = _in_one_storage([member for member, _, _ in members], same_memory, device)
        for (_, into, position), tensor in zip(members, tensors, strict=True):
            into[position] = tensor
    return dict(zip(before, arguments, strict=True))


def _collect(observed: Any, replacement: Any, into: list[Any], groups: _Groups, same_memory: bool) -> None:
    """Not a closure: one that calls itself would keep the program's tensors until the garbage collector comes."""
    if isinstance(observed, list):
        into.append([])
        for position, item in enumerate(observed):
            _collect(item, replacement and replacement[position], into[-1], groups, same_memory)
        return
    into.append(observed)
    if isinstance(observed, Snapshot):
        wanted = observed if replacement is None else replace(observed, values=replacement)
        shared = same_memory and observed.storage is not None
        groups[(observed.storage, wanted.values.dtype) if shared else object()].append((wanted, into, len(into) - 1))


def _in_one_storage(members: list[Snapshot], may_overlap: bool, device: torch.device | None) -> list[torch.Tensor]:
    first = members[0]
    device = device or first.tensor.device
    first_used, end = min(each.layout.offset for each in members), max(each.layout.end for each in members)
    if first.storage is not None:  # a stray write has to find the same room
        first_used = max(0, first_used - GUARD_ELEMENTS)
        end = max(end, min(storage_length(first.tensor), end + GUARD_ELEMENTS))
    start = first_used // ALIGNMENT * ALIGNMENT
    whole = Layout((end - start,), (1,), start)
    too_long = whole.is_thin(sum(each.values.size for each in members)) and whole.length > LONGEST_WATCHED_RUN
    if first.storage is None:
        return [to_tensor(each.values).to(device) for each in members]
    if too_long or (first.layout.may_overlap_itself and not may_overlap):
        return [_on_its_own(each, device) for each in members]
    memory = torch.zeros(whole.length, dtype=getattr(torch, first.values.dtype.name), device="cpu")
    run = read_run(memory, 0, whole.length, keep=False)
    for each in members:
        _fill(each.layout.view(run, start), np.conj(each.values) if each.tensor.is_conj() else each.values)
    memory = memory.to(device)
    views = [memory.as_strided(each.layout.shape, each.layout.strides, each.layout.offset - start) for each in members]
    return [view.conj() if each.tensor.is_conj() else view for view, each in zip(views, members, strict=True)]


def _on_its_own(member: Snapshot, device: torch.device) -> torch.Tensor:
    """In memory that no two of its values share. So a bias stays expanded only along axes where those are too."""
    layout, values = member.layout, member.values
    if not may_be_a_bias(layout):
        return to_tensor(values).to(device)
    apart = layout.length * ROW_ALIGNMENT
    strides = (own or apart * bool(new) for own, new in zip(layout.strides, values.strides, strict=True))
    layout = compact(replace(layout, strides=tuple(strides)))
    memory = torch.zeros(layout.length, dtype=getattr(torch, values.dtype.name), device="cpu")
    _fill(layout.view(read_run(memory, 0, layout.length, keep=False), 0), values)
    return memory.to(device).as_strided(layout.shape, layout.strides)


def _fill(view: Array, values: Array) -> None:
    """An expanded view is written once."""
    once = distinct(view)
    once[...] = values if once.shape == view.shape else values[tuple(map(slice, once.shape))]
