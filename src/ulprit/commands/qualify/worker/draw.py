"""The sizes, layouts, values and options of one case. Its name and the seed decide them all."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch

from ulprit.commands.verify.inputs import dense_strides
from ulprit.frontends.torch.runtime import devices, hooks
from ulprit.frontends.torch.runtime.tensors import numpy_dtype, to_tensor
from ulprit.numerics.formats import Array
from ulprit.verdicts import Word

Option = TypeVar("Option")


# The order of the members is part of what a seed means.
class Lengths(Word):
    SHORT = "short"
    MEDIUM = "medium"
    LONG = "long"
    HUGE = "past 2^16"


class Placing(Word):
    CONTIGUOUS = "contiguous"
    TRANSPOSED = "transposed"
    SLICED = "sliced"
    STRIDED = "strided"
    BROADCAST = "broadcast"
    CHANNELS_LAST = "channels-last"


class Values(Word):
    NORMAL = "normal"
    POSITIVE = "positive"
    LARGE = "large"
    SMALL = "small"
    TIED = "tied"
    SPECIAL = "special"
    OFFSET = "offset"
    SIGNS = "signs"  # only for the soak


LENGTHS = {
    Lengths.SHORT: (17, 31, 32, 33, 63, 64, 65, 67, 69, 96, 127, 128, 129),
    Lengths.MEDIUM: (767, 769, 1023, 1024, 1025, 1031),
    Lengths.LONG: (2047, 2048, 2049, 4095, 4096, 4097, 8192, 8193),
    Lengths.HUGE: (2**16 + 9, 2**16 + 67, 2**16 + 1025),
}


@dataclass(frozen=True)
class Scenario:
    lengths: Lengths
    layout: Placing
    values: Values
    aliases: bool = False

    def __str__(self) -> str:
        return f"{self.lengths}, {self.layout}, {self.values} values{', aliased' * self.aliases}"


# An op's first rounds, by how often real kernels fail that way. Later rounds mix them at random.
FIRST_SCENARIOS = (
    Scenario(Lengths.SHORT, Placing.CONTIGUOUS, Values.NORMAL),
    Scenario(Lengths.SHORT, Placing.TRANSPOSED, Values.NORMAL),
    Scenario(Lengths.MEDIUM, Placing.CONTIGUOUS, Values.POSITIVE, aliases=True),
    Scenario(Lengths.SHORT, Placing.SLICED, Values.SPECIAL),
    Scenario(Lengths.HUGE, Placing.CONTIGUOUS, Values.NORMAL),
    Scenario(Lengths.MEDIUM, Placing.CHANNELS_LAST, Values.LARGE),
    Scenario(Lengths.SHORT, Placing.STRIDED, Values.TIED),
    Scenario(Lengths.MEDIUM, Placing.CHANNELS_LAST, Values.OFFSET),
    Scenario(Lengths.SHORT, Placing.BROADCAST, Values.SMALL),
)


class Draw:
    """The making of tensors is not checked: the judge sees each op's inputs as the device holds them."""

    def __init__(self, name: str, seed: int, dtype: torch.dtype, device: torch.device, round_number: int) -> None:
        self.dtype, self.device, self.round = dtype, device, round_number
        self.random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        lengths, layout = self.one_of(*Lengths, Lengths.SHORT), self.one_of(*Placing)
        values = self.one_of(*(each for each in Values if each is not Values.SIGNS))
        mixed = Scenario(lengths, layout, values, self.flag(0.3))
        self.scenario = FIRST_SCENARIOS[round_number] if round_number < len(FIRST_SCENARIOS) else mixed
        if devices.is_made_of_modes(device):
            self.scenario = replace(self.scenario, layout=Placing.CONTIGUOUS)
        self.wants_gradients, self.widening = False, 1
        self._made: list[torch.Tensor] = []
        self._leaves: list[torch.Tensor] = []

    def one_of(self, *options: Option) -> Option:
        return options[self.random.integers(len(options))]

    def flag(self, chance: float = 0.5) -> bool:
        return bool(self.random.random() < chance)

    def in_turn(self, *options: Option) -> Option:
        """Each option within the first rounds. Later, chance keeps them from moving in step."""
        return options[self.round % len(options)] if self.round < len(FIRST_SCENARIOS) else self.one_of(*options)

    @property
    def is_huge(self) -> bool:
        return self.scenario.lengths is Lengths.HUGE

    def length(self, most: int | None = None) -> int:
        """Of the axis that the op works along. The first round always leaves a tail."""
        lengths = [each for each in LENGTHS[self.scenario.lengths] if self.round or (each > 64 and each % 2)]
        length = self.one_of(*lengths)
        return length if most is None or length <= most else most + self.one_of(-1, 0, 1, 2)

    def few(self) -> int:
        """Of any other axis."""
        sizes = {Lengths.SHORT: (7, 8, 9, 16, 17), Lengths.MEDIUM: (4, 5, 8)}
        return self.widening * self.one_of(*sizes.get(self.scenario.lengths, (2,)))

    def rows(self) -> tuple[int, int]:
        return self.few(), self.length()

    def shape(self) -> tuple[int, ...]:
        """For an op that has no axes of its own."""
        return (self.length(),) if self.is_huge else self.rows()

    def values(self, shape: Sequence[int], kind: Values | None = None) -> Array:
        kind, draws = kind or self.scenario.values, self.random
        if kind in (Values.POSITIVE, Values.LARGE, Values.TIED, Values.SIGNS):
            uniform = draws.random(shape)
            scaled = {Values.LARGE: uniform * 200 - 100, Values.TIED: np.floor(uniform * 24 - 12) / 2}
            return np.asarray(np.sign(uniform - 0.5) if kind is Values.SIGNS else scaled.get(kind, uniform))
        values = np.asarray(
            draws.standard_normal(shape) * (2.0**-7 if kind is Values.SMALL else 1) + 300 * (kind is Values.OFFSET)
        )
        if kind is Values.SPECIAL and values.size > 16:
            odd = [np.nan, 0.0, -0.0, *([np.inf, -np.inf] if self.flag() else [])][bool(self._made) :]
            values.flat[draws.integers(values.size, size=len(odd))] = odd
        if kind is Values.NORMAL and values.size > 2**16:  # so that an index that wraps misses both extremes
            values.flat[-3:-1] = 6, -6
        return values

    def place(self, values: Array, dtype: torch.dtype, layout: Placing = Placing.CONTIGUOUS) -> torch.Tensor:
        order = list(range(values.ndim))[::-1]
        if values.ndim > 3 and layout is Placing.CHANNELS_LAST:
            order = [1, *order[:-2], 0]
        elif values.ndim > 1 and layout in (Placing.TRANSPOSED, Placing.CHANNELS_LAST):
            order[:2] = order[1], order[0]
        padding, step = 3 * (layout is Placing.SLICED), 1 + (layout is Placing.STRIDED)
        strides = list(dense_strides(values.shape, order, padding, step))
        if layout is Placing.BROADCAST and values.ndim > 1:
            strides[0] = 0
        end = padding + 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
        return self.at_strides(values, dtype, strides, padding, max(end, 0) + 8 * padding)

    def at_strides(
        self, values: Array, dtype: torch.dtype, strides: Sequence[int], offset: int, length: int
    ) -> torch.Tensor:
        memory = np.full(length, 7).astype(numpy_dtype(dtype))
        steps = [each * memory.itemsize for each in strides]
        with np.errstate(all="ignore"):
            placed = np.ndarray(values.shape, memory.dtype, memory.view(np.uint8), offset * memory.itemsize, steps)
            placed[...] = values
        if devices.is_made_of_modes(self.device):  # which has no strides
            with hooks.unobserved():
                tensor = to_tensor(placed)
            return tensor.to(self.device)
        with hooks.unobserved():
            return to_tensor(memory).to(self.device).as_strided(values.shape, strides, offset).detach()

    def tensor(self, *shape: int, values: Values | Array | None = None, is_written: bool = False) -> torch.Tensor:
        """Where the scenario says so, it is the first tensor of its shape over again."""
        same = [each for each in self._made if each.shape == shape]
        if self.scenario.aliases and same and values is None and not (is_written and self.wants_gradients):
            return same[0]
        array = values if isinstance(values, np.ndarray) else self.values(shape, values)
        if self.dtype.is_complex:
            array = array + 1j * self.values(shape)
        elif not self.dtype.is_floating_point:
            array = array > np.median(np.nan_to_num(array)) if self.dtype is torch.bool else np.nan_to_num(array * 40)
            array = np.clip(array, -(2**20), 2**20).astype(np.int64)
        is_shared = self.scenario.layout is Placing.BROADCAST and (is_written or not self._made)
        layout = Placing.CONTIGUOUS if is_shared else self.scenario.layout
        self._made.append(tensor := self.place(array, self.dtype, layout))
        return tensor if is_written else self.differentiable(tensor)

    def differentiable(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.wants_gradients and (tensor.is_floating_point() or tensor.is_complex()):
            self._leaves.append(tensor.requires_grad_())
        return tensor

    def target(self, *shape: int, values: Values | None = None) -> torch.Tensor:
        return self.tensor(*shape, values=values, is_written=True)

    def constant(self, *shape: int, values: Values = Values.NORMAL, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Plain and without a gradient, like a class weight or a running mean."""
        return self.place(self.values(shape, values), dtype or self.dtype)

    def weight(self, *shape: int) -> torch.Tensor:
        """Of the size that keeps a layer's output near its input's."""
        values = self.values(shape, Values.NORMAL) / math.sqrt(math.prod(shape[1:]))
        return self.differentiable(self.place(values, self.dtype))

    def indices(self, high: int, *shape: int, low: int = 0) -> torch.Tensor:
        values = self.random.integers(low, high, shape)
        values.flat[-1:] = high - 1
        return self.place(values, torch.int64)

    def permutation(self, *shape: int) -> torch.Tensor:
        return self.place(self.random.random(shape).argsort(-1), torch.int64)

    def mask(self, *shape: int) -> torch.Tensor:
        return self.place(self.random.random(shape) < 0.4, torch.bool)

    def differentiate(self, results: Sequence[torch.Tensor]) -> Any:
        outputs = [each for each in results if each.requires_grad]
        above = [self.constant(*each.shape, dtype=each.dtype) for each in outputs]
        return torch.autograd.grad(outputs, self._leaves, above, allow_unused=True) if outputs else ()
