"""A call described well enough to be built again, and to be changed in one respect at a time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ulprit.numerics.formats import Array
from ulprit.numerics.nested import leaves, map_leaves

Shape: TypeAlias = tuple[int, ...]

HOST = "cpu"


@dataclass(frozen=True)
class TypeName:
    """An argument that names a dtype."""

    name: str


@dataclass(frozen=True)
class DeviceName:
    """An argument that names a device. None is the device of the trial."""

    name: str | None


@dataclass(frozen=True)
class Operand:
    """One array argument. Offsets, margins and strides count elements."""

    name: str  # as in "self" or "tensors[2]"; the program's own values are kept under it
    shape: Shape
    dtype: str
    memory: str  # equal for operands that share theirs
    pattern: tuple[Shape, Shape] | None = None  # a shape and its strides, to be followed at any size
    offset: int = 0
    margin: int = 0  # memory after the last element
    device: str | None = None  # where it is not the device of the trial
    is_conjugate: bool = False
    is_written: bool = False
    fill: str | None = None  # a template from `values`; None for the program's own values
    anchor: Shape = ()  # the element that stays in view when the program's values are cropped
    limit: int | None = None  # of indices: the size of what they point into

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def is_index(self) -> bool:
        return self.dtype in ("int32", "int64")

    @property
    def is_matrix(self) -> bool:
        """Whether it is one, or a batch of them, that fills its memory."""
        return len(self.shape) > 1 and self.end == self.size

    @cached_property
    def strides(self) -> Shape:
        """The pattern's order of axes, its broadcasts, steps and padding, at the present shape."""
        if self.pattern is None:
            return row_major(self.shape)
        shape, strides = self.pattern
        result, old_extent, extent = list(strides), 1, 1
        for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis] > 1, -axis)):
            if strides[axis] == 0 or shape[axis] == 1:
                result[axis] = extent if strides[axis] else 0
                continue
            if strides[axis] < old_extent:  # overlapping windows, which have no such description
                return strides
            steps, padding = divmod(strides[axis], old_extent)
            result[axis] = extent + strides[axis] - old_extent if padding else extent * steps
            old_extent, extent = strides[axis] * max(shape[axis], 1), result[axis] * max(self.shape[axis], 1)
        return strides if shape == self.shape else tuple(result)

    @property
    def is_contiguous(self) -> bool:
        usual = row_major(self.shape)
        return self.size == 0 or all(
            size == 1 or mine == theirs for size, mine, theirs in zip(self.shape, self.strides, usual, strict=True)
        )

    @property
    def end(self) -> int:
        """The length of the memory that it needs."""
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (span if self.size else 0) + self.margin

    @property
    def is_plain(self) -> bool:
        return self.is_contiguous and not (self.offset or self.margin)

    def is_twin_of(self, other: Operand) -> bool:
        """Whether both are the very same view."""
        view = (self.memory, self.shape, self.strides, self.offset, self.is_conjugate)
        return view == (other.memory, other.shape, other.strides, other.offset, other.is_conjugate)

    def __str__(self) -> str:
        strides = "" if self.is_contiguous else f" strides {self.strides}"
        return f"{self.name}: {self.dtype}{list(self.shape)}{strides}"


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Trial:
    """Arguments are operands, hashable plain values, and tuples of those. The first `positional` go by position."""

    arguments: tuple[tuple[str, Any], ...]
    positional: int
    device: str
    settings: tuple[tuple[str, Any], ...] = ()  # those that differ from the program's
    seed: int = 0  # picks other synthetic values, or another part of the program's

    @cached_property
    def operands(self) -> list[Operand]:
        return list(leaves(Operand, self.arguments))

    @cached_property
    def memories(self) -> dict[str, list[Operand]]:
        groups = defaultdict(list)
        for operand in self.operands:
            groups[operand.memory].append(operand)
        return dict(groups)

    @property
    def elements(self) -> int:
        return sum(max(each.end for each in members) for members in self.memories.values())

    @property
    def content(self) -> object:
        """Equal for trials that differ only in how and where the same problem is stored."""
        shapes_and_values = self.mapped(
            lambda leaf: (leaf.name, leaf.shape, leaf.fill) if isinstance(leaf, Operand) else leaf
        )
        return [value for _, value in shapes_and_values.arguments if not isinstance(value, TypeName)], self.seed

    @property
    def dtype(self) -> str | None:
        """The type that it computes in: that of its largest floating-point operand."""
        floats = [each for each in self.operands if each.is_float]
        return max(floats, key=lambda each: each.size).dtype if floats else None

    def operand(self, name: str) -> Operand:
        return next(each for each in self.operands if each.name == name)

    def is_one_view(self, memory: str) -> bool:
        """Whether the operands in this memory are all the very same view of it."""
        first, *others = self.memories[memory]
        return all(map(first.is_twin_of, others))

    def mapped(self, change: Callable[[Any], Any]) -> Trial:
        return replace(
            self, arguments=tuple((name, map_leaves(object, change, value)) for name, value in self.arguments)
        )

    def changed(self, which: Callable[[Operand], bool], **changes: Any) -> Trial:
        return self.mapped(lambda leaf: replace(leaf, **changes) if isinstance(leaf, Operand) and which(leaf) else leaf)

    def with_view(self, operand: Operand, **changes: Any) -> Trial:
        """Changes an operand together with its twins, so that they stay one view."""
        return self.changed(operand.is_twin_of, **changes)

    def with_fill(self, memory: str, fill: str) -> Trial:
        return self.changed(lambda each: each.memory == memory, fill=fill)

    def unshared(self, operand: Operand) -> Trial:
        return self.changed(lambda each: each.name == operand.name, memory=f"{operand.name} alone")

    def retyped(self, types: dict[str, str]) -> Trial:
        def change(leaf: Any) -> Any:
            if isinstance(leaf, TypeName):
                return TypeName(types.get(leaf.name, leaf.name))
            return replace(leaf, dtype=types.get(leaf.dtype, leaf.dtype)) if isinstance(leaf, Operand) else leaf

        return self.mapped(change)

    def widened(self) -> Trial:
        narrow = ("float16", "bfloat16", "float32")
        return self.retyped({**dict.fromkeys(narrow, "float64"), "complex64": "complex128"})

    def plain(self) -> Trial:
        """With every operand contiguous, in memory of its own."""
        return self.mapped(
            lambda leaf: replace(leaf, memory=leaf.name, pattern=None, offset=0) if isinstance(leaf, Operand) else leaf
        )

    def on_host(self) -> Trial:
        moved = self.changed(lambda _: True, device=None).mapped(
            lambda leaf: DeviceName(None) if isinstance(leaf, DeviceName) else leaf
        )
        return replace(moved, device=HOST)


def anchor_of(shape: Shape, output: Shape, worst: Shape) -> Shape:
    """The worst element's index along the axes that an input has in common with the output."""

    def along(axis: int) -> int:
        aligned = (at for at in (axis + len(output) - len(shape), axis) if 0 <= at < len(output))
        return next((worst[at] for at in aligned if output[at] == shape[axis]), 0)

    return tuple(map(along, range(len(shape))))


def with_limits(trial: Trial, values: Mapping[str, Array]) -> Trial:
    """An index is taken to point into the smallest dimension of another argument that is long enough."""
    for operand in trial.operands:
        own = values[operand.name]
        if not operand.is_index or not own.size or own.min() < 0:
            continue
        sizes = [size for each in trial.operands if not each.is_index for size in each.shape]
        sizes += [value for _, value in trial.arguments if type(value) is int]
        limit = min((size for size in sizes if size > np.max(own)), default=None)
        trial = trial.with_view(operand, limit=limit)
    return trial
