"""The sizes, layouts, values and options of one case. Its name and the seed decide them all."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from ulprit.commands.verify.inputs import dense_strides
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.tensors import numpy_dtype, to_tensor
from ulprit.numerics.formats import Array

Option = TypeVar("Option")

LENGTHS = {
    "short": (17, 31, 32, 33, 63, 64, 65, 67, 69, 96, 127, 128, 129),
    "medium": (767, 769, 1023, 1024, 1025, 1031),
    "long": (2047, 2048, 2049, 4095, 4096, 4097, 8192, 8193),
    "past 2^16": (2**16 + 9, 2**16 + 67, 2**16 + 1025),
}
LAYOUTS = ("contiguous", "transposed", "sliced", "strided", "broadcast", "channels-last")
VALUES = ("normal", "positive", "large", "small", "tied", "special", "offset")


@dataclass(frozen=True)
class Scenario:
    lengths: str
    layout: str
    values: str
    aliases: bool = False

    def __str__(self) -> str:
        return f"{self.lengths}, {self.layout}, {self.values} values{', aliased' * self.aliases}"


# An op's first rounds, by how often real kernels fail that way. Later rounds mix them at random.
FIRST_SCENARIOS = (
    Scenario("short", "contiguous", "normal"),
    Scenario("short", "transposed", "normal"),
    Scenario("medium", "contiguous", "positive", aliases=True),
    Scenario("short", "sliced", "special"),
    Scenario("past 2^16", "contiguous", "normal"),
    Scenario("medium", "channels-last", "large"),
    Scenario("short", "strided", "tied"),
    Scenario("medium", "channels-last", "offset"),
    Scenario("short", "broadcast", "small"),
)


class Draw:
    """The making of tensors is not checked: the judge sees each op's inputs as the device holds them."""

    def __init__(self, name: str, seed: int, dtype: torch.dtype, device: torch.device, round_number: int) -> None:
        self.dtype, self.device, self.round = dtype, device, round_number
        self.random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        mixed = Scenario(self.one_of(*LENGTHS, "short"), self.one_of(*LAYOUTS), self.one_of(*VALUES), self.flag(0.3))
        self.scenario = FIRST_SCENARIOS[round_number] if round_number < len(FIRST_SCENARIOS) else mixed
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
        return self.scenario.lengths == "past 2^16"

    def length(self, most: int | None = None) -> int:
        """Of the axis that the op works along. The first round always leaves a tail."""
        lengths = [each for each in LENGTHS[self.scenario.lengths] if self.round or (each > 64 and each % 2)]
        length = self.one_of(*lengths)
        return length if most is None or length <= most else most + self.one_of(-1, 0, 1, 2)

    def few(self) -> int:
        """Of any other axis."""
        return self.widening * self.one_of(
            *{"short": (7, 8, 9, 16, 17), "medium": (4, 5, 8)}.get(self.scenario.lengths, (2,))
        )

    def rows(self) -> tuple[int, int]:
        return self.few(), self.length()

    def shape(self) -> tuple[int, ...]:
        """For an op that has no axes of its own."""
        return (self.length(),) if self.is_huge else self.rows()

    def values(self, shape: Sequence[int], kind: str | None = None) -> Array:
        kind, draws = kind or self.scenario.values, self.random
        if kind in ("positive", "large", "tied", "signs"):
            uniform = draws.random(shape)
            scaled = {"large": uniform * 200 - 100, "tied": np.floor(uniform * 24 - 12) / 2}
            return np.asarray(np.sign(uniform - 0.5) if kind == "signs" else scaled.get(kind, uniform))
        values = np.asarray(
            draws.standard_normal(shape) * (2.0**-7 if kind == "small" else 1) + 300 * (kind == "offset")
        )
        if kind == "special" and values.size > 16:
            odd = [np.nan, 0.0, -0.0, *([np.inf, -np.inf] if self.flag() else [])][bool(self._made) :]
            values.flat[draws.integers(values.size, size=len(odd))] = odd
        if kind == "normal" and values.size > 2**16:  # so that an index that wraps misses both extremes
            values.flat[-3:-1] = 6, -6
        return values

    def place(self, values: Array, dtype: torch.dtype, layout: str = "contiguous") -> torch.Tensor:
        order = list(range(values.ndim))[::-1]
        if values.ndim > 3 and layout == "channels-last":
            order = [1, *order[:-2], 0]
        elif values.ndim > 1 and layout in ("transposed", "channels-last"):
            order[:2] = order[1], order[0]
        padding, step = 3 * (layout == "sliced"), 1 + (layout == "strided")
        strides = list(dense_strides(values.shape, order, padding, step))
        if layout == "broadcast" and values.ndim > 1:
            strides[0] = 0
        end = padding + 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
        return self.at_strides(values, dtype, strides, padding, max(end, 0) + 8 * padding)

    def at_strides(
        self, values: Array, dtype: torch.dtype, strides: Sequence[int], offset: int, length: int
    ) -> torch.Tensor:
        memory = np.full(length, 7).astype(numpy_dtype(dtype))
        steps = [each * memory.itemsize for each in strides]
        with np.errstate(all="ignore"):
            np.ndarray(values.shape, memory.dtype, memory.view(np.uint8), offset * memory.itemsize, steps)[...] = values
        with hooks.unobserved():
            return to_tensor(memory).to(self.device).as_strided(values.shape, strides, offset).detach()

    def tensor(self, *shape: int, values: str | Array | None = None, is_written: bool = False) -> torch.Tensor:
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
        is_shared = self.scenario.layout == "broadcast" and (is_written or not self._made)
        self._made.append(tensor := self.place(array, self.dtype, "contiguous" if is_shared else self.scenario.layout))
        return tensor if is_written else self.differentiable(tensor)

    def differentiable(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.wants_gradients and (tensor.is_floating_point() or tensor.is_complex()):
            self._leaves.append(tensor.requires_grad_())
        return tensor

    def target(self, *shape: int, values: str | None = None) -> torch.Tensor:
        return self.tensor(*shape, values=values, is_written=True)

    def constant(self, *shape: int, values: str = "normal", dtype: torch.dtype | None = None) -> torch.Tensor:
        """Plain and without a gradient, like a class weight or a running mean."""
        return self.place(self.values(shape, values), dtype or self.dtype)

    def weight(self, *shape: int) -> torch.Tensor:
        """Of the size that keeps a layer's output near its input's."""
        values = self.values(shape, "normal") / math.sqrt(math.prod(shape[1:]))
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
