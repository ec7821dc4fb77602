"""A call's tensors as they were, kept on their own device with their strides, overlaps and surroundings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ulprit.frontends.torch.calls.snapshots import ALIGNMENT, GUARD_ELEMENTS
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.alignment import aligned_clone, is_a_view_of_a_mask
from ulprit.frontends.torch.runtime.tensors import Layout, is_dense, storage_length, tensors_in
from ulprit.frontends.torch.screening.readings import Reading, differs, largest
from ulprit.numerics import scratch

Copier = Callable[[torch.Tensor], torch.Tensor]
FAULTY_COPY = "a copy that its device made for the check did not compare equal to its source there"


@dataclass
class Extent:
    """One stretch of the program's memory, and a copy of it. `members` is None where it is one whole tensor."""

    live: torch.Tensor
    copy: torch.Tensor
    is_written: bool
    members: dict[int, Layout] | None = None

    def views(self) -> dict[int, torch.Tensor]:
        """The copy's tensors, by the id of the program's."""
        if self.members is None:
            return {id(self.live): self.copy}
        return {key: self.copy.as_strided(each.shape, each.strides, each.offset) for key, each in self.members.items()}

    def standing_in(self, views: dict[int, torch.Tensor]) -> Extent:
        """With these of its `views` in place of the program's tensors."""
        members = self.members and {id(views[key]): each for key, each in self.members.items()}
        return replace(self, live=self.copy, members=members)

    def duplicate(self, copy: Copier) -> Extent:
        return replace(self, copy=copy(self.copy))


class CheckedCopies:
    """Compares each of an accelerator's copies with its source. A wrong one would look like a fault of the op."""

    def __init__(self) -> None:
        self._readings: list[torch.Tensor] = []

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        copy = _clone(tensor)
        if not tensor.is_cpu and isinstance(reading := differs(tensor, copy), torch.Tensor):
            self._readings.append(reading)
        return copy

    @property
    def reading(self) -> Reading:
        """One if any has differed."""
        return largest([each.to(self._readings[0].device) for each in self._readings]) if self._readings else 0.0


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    if is_a_view_of_a_mask(tensor):
        return aligned_clone(tensor)
    if not (tensor.is_cpu and tensor.nbytes >= scratch.SMALLEST and tensor.is_contiguous()):
        return tensor.clone()
    return reused(tensor.numel(), tensor).as_strided(tensor.shape, tensor.stride()).copy_(tensor)


def reused(count: int, like: torch.Tensor) -> torch.Tensor:
    """Flat memory of any content. An accelerator's allocator keeps its own."""
    if not like.is_cpu:
        return like.new_empty(count)
    return torch.frombuffer(scratch.borrowed(count * like.element_size()), dtype=like.dtype)


def copied(tensors: Iterable[torch.Tensor], written: Collection[int], copy: Copier) -> list[Extent]:
    """`written` has the ids of the tensors that the op may write."""
    groups: dict[tuple[int, torch.dtype], dict[int, torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            groups.setdefault((hooks.storage_key(tensor), tensor.dtype), {})[id(tensor)] = tensor
    return [run for group in groups.values() for run in _runs(list(group.values()), written, copy)]


def _runs(tensors: list[torch.Tensor], written: Collection[int], copy: Copier) -> list[Extent]:
    first, is_written = tensors[0], any(id(each) in written for each in tensors)
    length = storage_length(first)
    if len(tensors) == 1 and length == first.numel() and first.is_contiguous():
        return [Extent(first, copy(first), is_written)]
    layouts, margin = {id(each): Layout.of(each) for each in tensors}, GUARD_ELEMENTS * is_written
    start = max(0, min(each.offset for each in layouts.values()) - margin) // ALIGNMENT * ALIGNMENT
    end = min(length, max(each.end for each in layouts.values()) + margin)
    if Layout((end - start,), (1,), start).is_thin(sum(each.numel() for each in tensors)):
        return [Extent(each, copy(each), id(each) in written) for each in tensors]
    live = first.as_strided((end - start,), (1,), start)
    members = {key: replace(each, offset=each.offset - start) for key, each in layouts.items()}
    return [Extent(live, copy(live), is_written, members)]


def substituted(value: Any, runs: Iterable[Extent]) -> Any:
    """Arguments or results, with the copies in place of the program's tensors."""
    return swapped(value, {key: view for run in runs for key, view in run.views().items()})


def swapped(item: Any, views: dict[int, Any]) -> Any:
    """Not a closure: one that calls itself would keep the copies alive until the garbage collector comes."""
    if isinstance(item, list | tuple):
        return type(item)([swapped(each, views) for each in item])
    if isinstance(item, dict):
        return {name: swapped(each, views) for name, each in item.items()}
    return views.get(id(item), item)


def dense_bytes(value: Any) -> int:
    return size_in_bytes(filter(is_dense, tensors_in(value)))


def size_in_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
