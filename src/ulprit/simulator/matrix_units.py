"""The matrix units of real GPUs, bit for bit, and products that are computed on them.

The parameters are those that Khattak and Mikaitis (arXiv 2512.07004) and MMA-Sim (arXiv 2511.10909) have measured.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

TILE = 2**16  # chosen: products that are worked on together, so that they stay in the processor's cache
FLOAT32_FRACTION = 23  # bits, by IEEE 754
SUM_FRACTION = 31  # bits that MI300 keeps of a block's sum, when it aligns that with the running sum
NO_EXPONENT = -1000.0  # chosen: of zero, below that of any product
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def _exponents(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A subnormal number has its format's smallest."""
    own = values.abs().clamp(min=torch.finfo(dtype).smallest_normal).frexp().exponent - 1
    return own.float().masked_fill_(values == 0, NO_EXPONENT)


def _cut(values: Tensor, exponents: Tensor, fraction_bits: int, how: Callable[[Tensor], Tensor]) -> Tensor:
    scale = _scale(exponents, fraction_bits)
    return how(values * scale) / scale


def _scale(exponents: Tensor, fraction_bits: int) -> Tensor:
    """2 to the power of their difference, made from its bits, since `exp2` need not be exact."""
    return ((1023 + fraction_bits - exponents.clamp(min=NO_EXPONENT / 2)).long() << 52).view(torch.float64)


@dataclass(frozen=True)
class MatrixUnit:
    """It adds `block` exact products and the running sum at once.

    Each is aligned to the largest exponent among them and cut to `fraction_bits`. A product's exponent counts as the
    sum of its factors'. The total is truncated to `result_bits` of fraction.
    """

    block: int
    fraction_bits: int | None  # None: the sum is exact, and rounded to nearest
    result_bits: int = FLOAT32_FRACTION
    rounds_down: bool = False  # AMD's: the running sum joins later, rounded down, and the total is rounded to nearest

    def multiply(self, a: Tensor, b: Tensor, start: Tensor | None = None) -> Tensor:
        """`start` + a·b in float32, for batches of matrices."""
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape = (*batch, a.shape[-2], b.shape[-1])
        start = torch.zeros(shape) if start is None else start.expand(shape).float()
        plain = (a.double() @ b.double() + start).float()
        if not plain.numel():
            return plain
        left, right = (each.expand(*batch, -1, -1).reshape(batch.numel(), *each.shape[-2:]) for each in (a, b))
        result = start.reshape(-1, *shape[-2:]).double().clone()
        width = min(shape[-1], 128)
        height = min(shape[-2], max(1, TILE // self.block // width))
        depth = max(1, TILE // self.block // width // height)
        rows, columns = _by_term(left.mT), _by_term(right)
        for each in range(0, len(result), depth):
            for row in range(0, shape[-2], height):
                for column in range(0, shape[-1], width):
                    at = slice(each, each + depth), slice(row, row + height), slice(column, column + width)
                    own_rows = [part[:, at[0], at[1], None] for part in rows]
                    result[at] = self._added(own_rows, [part[:, at[0], None, at[2]] for part in columns], result[at])
        return torch.where(plain.isfinite(), result.reshape(shape).float(), plain)

    def _added(self, rows: list[Tensor], columns: list[Tensor], total: Tensor) -> Tensor:
        for a, a_exponents, b, b_exponents in zip(*(each.split(self.block) for each in rows + columns), strict=True):
            if (bits := self.fraction_bits) is None:
                total = ((a * b).sum(0) + total).float().double()
                continue
            of_products = (a_exponents + b_exponents).amax(0)
            largest = torch.maximum(of_products, _exponents(total, torch.float32))
            scale = _scale(of_products if self.rounds_down else largest, bits)
            products = (a * b).mul_(scale).trunc_().sum(0) / scale
            if self.rounds_down:
                total = _cut(products, largest, SUM_FRACTION, torch.floor) + _cut(total, largest, bits, torch.floor)
                total = total.float().double()
            else:
                total = products + (total * scale).trunc_() / scale
                total = _cut(total, _exponents(total, torch.float32), self.result_bits, torch.trunc)
        return total


def _by_term(factor: Tensor) -> list[Tensor]:
    """Its values and exponents, with the axis that is summed over first."""
    values = factor.transpose(0, 1).double().contiguous()
    return [values, _exponents(values, factor.dtype)]


def _of_16_bits(unit: MatrixUnit) -> dict[torch.dtype, MatrixUnit]:
    """float32 stands for TF32, whose blocks are half as long."""
    return {torch.float16: unit, torch.bfloat16: unit, torch.float32: replace(unit, block=unit.block // 2)}


UNITS: dict[str, dict[torch.dtype, MatrixUnit]] = {
    "V100": {torch.float16: MatrixUnit(4, 23)},
    "A100": _of_16_bits(MatrixUnit(8, 24)),
    "Ada": _of_16_bits(MatrixUnit(8, 24)) | dict.fromkeys((E4M3, E5M2), MatrixUnit(16, 13, result_bits=13)),
    "H100": _of_16_bits(MatrixUnit(16, 25)) | dict.fromkeys((E4M3, E5M2), MatrixUnit(32, 13, result_bits=13)),
    "B200": _of_16_bits(MatrixUnit(16, 25)) | dict.fromkeys((E4M3, E5M2), MatrixUnit(32, None)),
    "MI300": _of_16_bits(MatrixUnit(8, 24, rounds_down=True)),
}
