"""Random checksums for products and convolutions.

With r a vector of ±1, the columns of C = A·B are folded into C·r, which has to equal A·(B·r). A convolution's
output channels fold the same way. The reading is the largest |C·r − A·(B·r)| over the norm of the folded elements,
so an error e in one of w elements of typical size c reads e / (c·√w), and rounding reads a few u.

All sums are in float32, or in float64 for float64 calls. Precise calls are folded without a matrix unit, which might
cut its operands. Coarse ones, in 16 bits or TF32, are folded in narrow groups, or their noise would hide an element.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ulprit.frontends.torch.runtime import hooks, switches
from ulprit.frontends.torch.runtime.schema import Schema
from ulprit.frontends.torch.runtime.tensors import Layout
from ulprit.frontends.torch.screening.readings import PIECE, Reading

NARROW_GROUP = 64  # chosen: elements in one checksum of 16-bit data, so that an error still shows
LONG_ROW = 1024  # chosen: from here on a row is folded in two halves, since one sum can miss an error by chance
SMALLEST = 2**22  # chosen: multiplications; a smaller call is cheaper to repeat
KEPT_FOLDS = 2**27  # chosen: bytes
_FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "convolution": ("input", "weight"),
}
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Checksum:
    """For one signature. `left` and `right` name the factors."""

    left: str
    right: str
    is_convolution: bool
    width: int  # of the groups that are folded
    is_coarse: bool
    uses_blas: bool
    multiplications: int
    noise: float  # a reading that sound kernels stay well below

    @staticmethod
    def for_call(schema: Schema, arguments: dict[str, Any], result: Any, cuts_operands: bool) -> Checksum | None:
        if schema.namespace != "aten" or schema.base not in _FACTORS or "self" in schema.written:
            return None
        names, is_convolution = _FACTORS[schema.base], schema.base == "convolution"
        left, right = (arguments[name] for name in names)
        if left.dtype not in _FLOATS or not left.dtype == right.dtype == result.dtype or not result.numel():
            return None
        if is_convolution and (arguments["groups"] != 1 or arguments["transposed"] or left.ndim != right.ndim):
            return None
        columns, terms = (len(right), right[0].numel()) if is_convolution else (right.shape[-1], right.shape[-2])
        is_a_weight = hooks.is_parameter(right) and right.numel() >= SMALLEST // 8  # whose fold is kept
        if (result.numel() * terms < SMALLEST and not is_a_weight) or columns < 8:
            return None
        is_coarse = cuts_operands or left.element_size() < 4
        width = math.ceil(columns / (math.ceil(columns / NARROW_GROUP) if is_coarse else 1 + (columns >= LONG_ROW)))
        u = torch.finfo(torch.bfloat16 if cuts_operands else left.dtype).eps / 2
        noise = 16 * u + 8 * math.sqrt(terms) * torch.finfo(_wide(left)).eps / 2
        uses_blas = left.is_cpu and not is_coarse and switches.is_cpu_product_precise()
        return Checksum(*names, is_convolution, width, is_coarse, uses_blas, result.numel() * terms, noise)

    @property
    def folding(self) -> tuple[Hashable, ...]:
        """What a fold depends on."""
        return self.is_convolution, self.width, self.is_coarse

    def folded_right(self, right: torch.Tensor) -> torch.Tensor:
        if self.is_convolution:
            return self._fold(right.reshape(len(right), -1).mT).mT.reshape(-1, *right.shape[1:])
        return self._fold(right)

    def reading(self, arguments: dict[str, Any], folded: torch.Tensor, result: torch.Tensor) -> Reading:
        left = arguments[self.left]
        if self.is_convolution:
            result, expected = result.flatten(2).mT, self._convolved(left, folded, arguments).flatten(2).mT
        else:
            expected = self._multiplied(left, folded)
            if arguments.get("alpha", 1) != 1:
                expected *= arguments["alpha"]
            if arguments.get("beta"):
                addend = arguments["self"]
                addend = addend.expand(*addend.shape[:-1], result.shape[-1])
                expected += arguments["beta"] * self._fold(addend if addend.ndim > 1 else addend[None])
        norms = _by_rows(self._norms, result)
        # A group that cancels still has the rounding errors of its terms, for which the others' size stands in.
        norms = torch.maximum(norms, norms.mean(-1, keepdim=True)) if self.is_coarse else norms
        typical = norms.mean()
        residuals = (self._fold(result) - expected).abs_() / (norms + (typical / 64 + torch.finfo(norms.dtype).tiny))
        return residuals.amax() + typical * 0  # norms that overflow give NaN, and not a pass

    def _convolved(self, x: torch.Tensor, folded: torch.Tensor, arguments: dict[str, Any]) -> torch.Tensor:
        bias = None if arguments["bias"] is None else self._fold(arguments["bias"][None])[0]
        geometry: Any = [
            arguments[name] for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
        ]
        images = x.split(max(1, PIECE * len(x) // x.numel()))
        parts = [torch.convolution(each.to(folded.dtype), folded, bias, *geometry) for each in images]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _multiplied(self, left: torch.Tensor, folded: torch.Tensor) -> torch.Tensor:
        if self.is_coarse:  # transposed and backwards, or the kernel under test would make its mistake here too
            return _by_rows(lambda rows: (folded.flip(-2).mT @ rows.flip(-1).to(folded.dtype).mT).mT, left)
        return torch.stack([self._times(left, column.contiguous()) for column in folded.unbind(-1)], -1)

    def _fold(self, x: torch.Tensor) -> torch.Tensor:
        own = signs(x.shape[-1], x.dtype, x.device)
        if self.is_coarse:
            return _by_rows(lambda rows: self._grouped(rows * own).sum(-1, dtype=torch.float32), x)
        halves = zip(x.split(self.width, -1), own.split(self.width), strict=True)
        return torch.stack([self._times(*pair) for pair in halves], -1)

    def _norms(self, x: torch.Tensor) -> torch.Tensor:
        if self.is_coarse:
            norms: torch.Tensor = torch.linalg.vector_norm(self._grouped(x), dim=-1, dtype=torch.float32)
            return norms
        if x.stride(-1) == 1:
            return torch.stack([torch.linalg.vector_norm(half, dim=-1) for half in x.split(self.width, -1)], -1)
        return torch.stack([half.square().sum(-1) for half in x.split(self.width, -1)], -1).sqrt_()

    def _grouped(self, x: torch.Tensor) -> torch.Tensor:
        missing = -x.shape[-1] % self.width
        return torch.unflatten(torch.nn.functional.pad(x, (0, missing)) if missing else x, -1, (-1, self.width))

    def _times(self, matrix: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
        if self.uses_blas and matrix.ndim == 2:
            return torch.mv(matrix, vector)
        if self.uses_blas:
            return torch.bmm(vector.expand(len(matrix), -1)[:, None], matrix.mT)[:, 0]
        return _by_rows(lambda rows: (rows * vector[..., None, :]).sum(-1, keepdim=True), matrix)[..., 0]


def _by_rows(work: Callable[[torch.Tensor], torch.Tensor], matrix: torch.Tensor) -> torch.Tensor:
    if matrix.numel() <= PIECE:
        return work(matrix)
    return torch.cat([work(rows) for rows in matrix.split(max(1, PIECE * matrix.shape[-2] // matrix.numel()), -2)], -2)


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


@lru_cache(maxsize=256)
def signs(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(count).choice([-1.0, 1.0], count)).to(dtype).to(device)


class Folds:
    """The folds of weights, for as long as no op is seen to write them. An unseen write shows as a high reading."""

    def __init__(self) -> None:
        self._kept: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, torch.Tensor]] = (
            weakref.WeakKeyDictionary()
        )
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._kept)

    def of(self, weight: torch.Tensor, checksum: Checksum) -> torch.Tensor:
        folds, key = (
            self._kept.setdefault(weight.untyped_storage(), {}),
            (Layout.of(weight), weight.dtype, *checksum.folding),
        )
        if (folded := folds.get(key)) is None:
            folded = checksum.folded_right(weight)
            if self._bytes + folded.nbytes > KEPT_FOLDS:
                self._bytes = sum(each.nbytes for kept in self._kept.values() for each in kept.values())
            if self._bytes + folded.nbytes <= KEPT_FOLDS:
                folds[key], self._bytes = folded, self._bytes + folded.nbytes
        return folded

    def has(self, tensor: torch.Tensor) -> bool:
        """Whether it has been folded since it was last written, even if the fold was too large to keep."""
        return tensor.untyped_storage() in self._kept

    def clear(self) -> None:
        self._kept.clear()

    def forget(self, tensor: torch.Tensor) -> None:
        self._kept.pop(tensor.untyped_storage(), None)
