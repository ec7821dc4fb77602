"""Products and convolutions as a GPU's libraries compute them on its matrix units, for the simulated device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ulprit.simulator.device import Kernel
from ulprit.simulator.matrix_units import UNITS, MatrixUnit
from ulprit.simulator.variations import cut_to

TF32_BITS = 11  # significant ones


@dataclass(frozen=True)
class Gpu:
    """`name` is one of `UNITS`. What its units cannot take runs on the CPU's kernels.

    With `split_k`, a product's terms are divided into so many parts, whose sums are rounded to the result's dtype.
    cuBLAS may do that unless `allow_bf16_reduced_precision_reduction` and its like are switched off.
    """

    name: str
    tf32: bool = False
    split_k: int = 1

    def kernels(self) -> dict[str, Kernel]:
        products = {f"{op}.default": self._product for op in ("mm", "bmm", "addmm", "baddbmm")}
        scaled = {"_scaled_mm.default": self._scaled_product}
        return {**products, **scaled, "convolution.default": self._convolution}

    def _unit_for(self, factor: Tensor) -> MatrixUnit | None:
        return UNITS[self.name].get(factor.dtype) if self.tf32 or factor.dtype != torch.float32 else None

    def _multiplied(self, unit: MatrixUnit, a: Tensor, b: Tensor, parts: int = 1) -> Tensor:
        a, b = (cut_to(TF32_BITS, each, truncate=unit.rounds_down) for each in (a, b))
        if parts == 1 or a.shape[-1] < parts * unit.block:
            return unit.multiply(a, b)
        pairs = zip(a.chunk(parts, -1), b.chunk(parts, -2), strict=True)
        return torch.stack([unit.multiply(*pair).to(a.dtype) for pair in pairs]).float().sum(0)

    def _product(self, op: Any, *args: Tensor, **scalars: float) -> Any:
        *addends, a, b = args
        if (unit := self._unit_for(a)) is None:
            return op(*args, **scalars)
        result, beta = self._multiplied(unit, a, b, self.split_k) * scalars.get("alpha", 1), scalars.get("beta", 1)
        return (result + beta * addends[0].float() if addends and beta else result).to(a.dtype)

    def _scaled_product(self, op: Any, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, *rest: Any) -> Any:
        sound = op(a, b, a_scales, b_scales, *rest)
        if (unit := self._unit_for(a)) is None or sound.element_size() == 1:
            return sound
        result = self._multiplied(unit, a, b) * a_scales * b_scales
        return (result + rest[0] if rest and rest[0] is not None else result).to(sound.dtype)

    def _convolution(self, op: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
        """As an implicit product. cuDNN leaves the bias to a kernel of its own, after the result has been rounded."""
        stride, padding, dilation, is_transposed, _, groups = geometry
        sound = op(x, weight, bias, *geometry)
        if (unit := self._unit_for(x)) is None or is_transposed or groups > 1 or x.ndim != 4 or not x.numel():
            return sound
        windows = functional.unfold(x, tuple(weight.shape[2:]), dilation, padding, stride)
        sound.copy_(self._multiplied(unit, weight.flatten(1), windows).view(sound.shape))
        return sound if bias is None else sound.add_(bias[:, None, None])
