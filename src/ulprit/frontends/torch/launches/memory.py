"""The storages of a launch's tensors, copied to the host. They are taken whole: a pointer reaches all of its own."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.runtime.tensors import numpy_dtype, read_run
from ulprit.judging.launches.footprint import Place
from ulprit.numerics.formats import Array, DType


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def storage_bytes(tensors: Mapping[str, torch.Tensor]) -> int:
    return sum(end - start for start, end in set(map(_span, tensors.values())))


def whole_storage(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


class Region:
    """A storage, or several that overlap, with the arguments that lie in it. With mixed dtypes it counts in bytes."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self.tensors, self._storages = tensors, {_span(each): each for each in tensors.values()}
        self.start, self._end = min(start for start, _ in self._storages), max(end for _, end in self._storages)
        self.first = next(iter(tensors.values()))
        self.dtype: DType = np.dtype(np.uint8)
        self.is_typed = False
        if len({each.dtype for each in tensors.values()}) == 1 and not (self._end - self.start) % self.first.itemsize:
            with suppress(NoJudgement):
                self.dtype, self.is_typed = numpy_dtype(self.first.dtype), True
        self.places = [self._place(name, each) for name, each in tensors.items()]
        self.before = self.read()

    @property
    def name(self) -> str:
        return self.places[0].name

    @property
    def is_one_storage(self) -> bool:
        return len(self._storages) == 1

    def byte_offset(self, tensor: torch.Tensor) -> int:
        return _span(tensor)[0] - self.start + int(tensor.storage_offset()) * tensor.itemsize

    def _place(self, name: str, tensor: torch.Tensor) -> Place:
        offset, size = self.byte_offset(tensor), tensor.itemsize
        if self.is_typed:
            return Place(name, tuple(tensor.shape), tensor.stride(), offset // size)
        return Place(name, (*tensor.shape, size), (*(each * size for each in tensor.stride()), 1), offset)

    def read(self) -> Array:
        """As the program has it now."""
        memory = np.empty(self._end - self.start, np.uint8)
        for (start, end), tensor in self._storages.items():
            run = read_run(whole_storage(tensor, torch.uint8), 0, end - start, keep=False)
            memory[start - self.start : end - self.start] = run
        return memory.view(self.dtype)

    def as_words(self) -> Array:
        memory, size = self.before.view(np.uint8), np.dtype(np.int64).itemsize
        memory = memory[-self.start % size :]
        return memory[: memory.size // size * size].view(np.int64)


def regions_of(tensors: Mapping[str, torch.Tensor]) -> list[Region]:
    """In the order of the arguments. Tensors without memory are left out."""
    groups: list[set[str]] = []
    reached = 0
    for name, tensor in sorted(tensors.items(), key=lambda pair: _span(pair[1])):
        start, end = _span(tensor)
        if end > start:
            groups += [set()] * (start >= reached)
            groups[-1].add(name)
            reached = max(reached, end)
    order = list(tensors)
    groups.sort(key=lambda group: min(map(order.index, group)))
    return [Region({name: each for name, each in tensors.items() if name in group}) for group in groups]
