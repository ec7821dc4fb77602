"""Calls that grow from round to round, up to what the device and the time allow."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from ulprit.commands.qualify.worker.draw import Draw, Values
from ulprit.frontends.torch.runtime import devices, hooks

BLOCK = 1_000_003  # a prime, so that no index that wraps lands on the same value
SIDES = (512, 1025, 2048, 4096, 8192, 16384, 32768, 49152)  # chosen: doubling, until a square has over 2³¹ elements
# Chosen: just past powers of two, where indices of 24, 31 and 32 bits overflow.
ELEMENTS = (2**20 + 1, 2**22 + 1, 2**24 + 1, 2**26 + 1, 2**28 + 1, 2**31 + 2**20, 2**32 + 2**20)
COPIES = 5  # of one array: inputs, result, the check's copies and the witness


@dataclass(frozen=True)
class Ladder:
    call: Callable[[Draw, int], Any]
    dtypes: tuple[str, ...]
    is_product: bool = False

    @property
    def sizes(self) -> tuple[int, ...]:
        return SIDES if self.is_product else ELEMENTS

    def elements(self, step: int) -> int:
        return int(self.sizes[step] ** (2 if self.is_product else 1))

    def growth(self, step: int) -> float:
        """Of the time, from the step before."""
        return float((self.sizes[step] / self.sizes[step - 1]) ** (3 if self.is_product else 1))

    def fits(self, step: int, dtype: torch.dtype, device: torch.device, sharers: int) -> bool:
        """The host holds the check's copies, and several workers share it."""
        free = min(psutil.virtual_memory().available // sharers, devices.free_memory(device) or math.inf)
        return bool((COPIES + 2 * self.is_product) * self.elements(step) * dtype.itemsize < 0.7 * free)


def _tiled(d: Draw, *shape: int, values: Values = Values.NORMAL) -> torch.Tensor:
    size, scale = math.prod(shape), 1 if d.dtype.is_floating_point else 20
    block = d.place(d.values((1000, 1001), values).ravel()[:BLOCK] * scale, d.dtype)
    with hooks.unobserved():
        return block.repeat(-(-size // BLOCK))[:size].view(shape)


def _rows(d: Draw, elements: int) -> torch.Tensor:
    return _tiled(d, -(-elements // 1000), 1000)


def _from_the_end(d: Draw, elements: int) -> Any:
    rows = _rows(d, elements)
    return rows.index_select(0, d.indices(len(rows), 64, low=len(rows) - 1000))


LADDERS = {
    "mm": Ladder(
        lambda d, n: torch.mm(_tiled(d, n, n, values=Values.POSITIVE), _tiled(d, n, n, values=Values.POSITIVE)),
        ("float32", "float64", "bfloat16", "float16"),
        is_product=True,
    ),
    "neg": Ladder(lambda d, n: _tiled(d, n).neg(), ("int8",)),
    "add": Ladder(lambda d, n: _tiled(d, n) + _tiled(d, n), ("float16",)),
    "transpose": Ladder(lambda d, n: _rows(d, n).T.contiguous(), ("int8",)),
    "index_select": Ladder(_from_the_end, ("int8",)),
    "sum": Ladder(lambda d, n: _rows(d, n).sum(1), ("float32",)),
    "vector_norm": Ladder(lambda d, n: torch.linalg.vector_norm(_tiled(d, n, values=Values.POSITIVE)), ("float32",)),
    "softmax": Ladder(lambda d, n: _rows(d, n).softmax(1), ("bfloat16",)),
}
