"""Private memory for extra launches: a copy of each storage between two guards, on the kernel's device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from ulprit.containment.failures import is_out_of_memory
from ulprit.errors import NoJudgement
from ulprit.frontends.torch.contracts.unwritten.shadows import OTHER_CONTENTS
from ulprit.frontends.torch.launches.launch import Launch, Order
from ulprit.frontends.torch.launches.memory import Region
from ulprit.frontends.torch.runtime.tensors import read_run, to_tensor
from ulprit.judging.crashes import in_brief
from ulprit.judging.launches.footprint import blocks_among, changes
from ulprit.numerics.formats import Array, DType, format_of, widen
from ulprit.verdicts import Kind

NARROWEST_GUARD, WIDEST_GUARD = 2**13, 2**21  # chosen: elements
MODEST = 2.0**-10  # chosen: one filling is below 1, since any two large ones would saturate a softmax alike
UNMASKED = 2.0**14  # chosen: larger values are sentinels or masks, and beyond them float16 would soon overflow
ALIGNMENT = 512  # bytes, as CUDA's caching allocator gives. Triton compiles for what it finds of a pointer's


def made_up(pattern: Array, dtype: DType, length: int) -> Array:
    own = format_of(dtype)
    values = (pattern if own is None else np.clip(pattern, -own.largest, own.largest)).astype(dtype)
    return np.tile(values, -(-length // values.size))[:length]


class Copy:
    """`number` makes its guards unlike the others', or a kernel that copies too much would change nothing."""

    def __init__(self, region: Region, number: int, block: int) -> None:
        self.region, self._number, size = region, number, region.dtype.itemsize
        stride = max((each for place in region.places for each in place.strides), default=1)
        guard = min(max(region.before.size, block * stride, NARROWEST_GUARD), WIDEST_GUARD) // ALIGNMENT * ALIGNMENT
        first = guard + region.start % ALIGNMENT // size
        self.storage, self._length = slice(first, first + region.before.size), first + region.before.size + guard
        self._memory = torch.empty(self._length * size, dtype=torch.uint8, device=region.first.device)
        self.tensors = {
            id(each): torch.empty(0, dtype=each.dtype, device=each.device).set_(
                self._memory.untyped_storage(),
                (first * size + region.byte_offset(each)) // each.itemsize,
                each.shape,
                each.stride(),
            )
            for each in region.tensors.values()
        }

    def image(self, contents: Array, side: int) -> Array:
        """Its guards lie above all of its values for a `side` of 1, and below for −1, so one element moves an extreme.

        Floats are finite, so a factor of zero discards them. Integers may become indices, so they go just beyond.
        """
        dtype, own = self.region.dtype, self.region.before
        if format_of(dtype) is not None:
            pattern, sizes = np.roll(OTHER_CONTENTS[0], self._number), np.abs(widen(own))
            beyond = np.abs(pattern) + 2 * sizes.max(initial=0, where=sizes < UNMASKED)
            pattern = side * beyond if side else pattern * MODEST
        elif side and self.region.is_typed and dtype.kind in "iu":
            edge = int(own.max(initial=1)) + 1 if side > 0 else int(own.min(initial=0)) - 1
            pattern = np.array([min(max(edge, np.iinfo(dtype).min), np.iinfo(dtype).max)], dtype)
        else:
            pattern = np.array([side > 0]) if side else np.arange(self._number + 2) == 0
        image = made_up(pattern, dtype, self._length)
        image[self.storage] = contents
        return image

    def fill(self, image: Array) -> None:
        self._memory.copy_(to_tensor(image.view(np.uint8)))

    def read(self) -> Array:
        values = read_run(self._memory, 0, self._memory.numel(), keep=False).view(self.region.dtype)
        return values.copy() if self._memory.is_cpu else values


class Stage:
    """Every launch gets the same addresses, which a kernel may store."""

    def __init__(self, launch: Launch, regions: Sequence[Region]) -> None:
        self._launch, block = launch, max(blocks_among(launch.integers), default=1)
        self.copies = [Copy(each, number, block) for number, each in enumerate(regions)]

    def launched(self, images: Sequence[Array], order: Order | None = None) -> list[Array]:
        self._fill(images)
        try:
            self._launch.run_on({key: each for copy in self.copies for key, each in copy.tensors.items()}, order)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise NoJudgement(f"it could not be launched on copies: {in_brief(error)}", Kind.INCONCLUSIVE) from error
        return [copy.read() for copy in self.copies]

    def launched_in_halves(self, images: Sequence[Array]) -> list[Array]:
        """In the interpreter, as if both halves of the grid ran at once: neither sees what the other writes."""
        first = list(images)

        def start_over() -> None:
            first[:] = [copy.read() for copy in self.copies]
            self._fill(images)

        second = self.launched(images, Order(midway=start_over))
        return [np.where(changes(image, b), b, a) for image, a, b in zip(images, first, second, strict=True)]

    def _fill(self, images: Sequence[Array]) -> None:
        for copy, image in zip(self.copies, images, strict=True):
            copy.fill(image)
