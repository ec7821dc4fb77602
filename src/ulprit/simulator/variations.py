"""Kernels that differ lawfully, or by a named shortcut, for the simulated device."""

from __future__ import annotations

import random
from typing import Any

import torch

from ulprit.simulator.device import Kernel
from ulprit.simulator.faults import spoiled


def _accumulator_for(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def blocked_product(block: int, accumulator: torch.dtype | None = None, shuffle: bool = False) -> Kernel:
    """Adds partial products of `block` terms one after another.

    1 is a sequential sum and a large block is split-K. `shuffle` changes the order on every call, as atomics do.
    """
    order = random.Random(0)

    def kernel(op: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        wide, starts = _accumulator_for(a.dtype), list(range(0, a.shape[-1], block))
        total = torch.zeros(*a.shape[:-1], b.shape[-1], dtype=accumulator or wide)
        for start in order.sample(starts, len(starts)) if shuffle else starts:
            total += op(a[..., start : start + block].to(wide), b[..., start : start + block, :].to(wide))
        return total.to(a.dtype)

    return kernel


def _truncated(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    nearest = values.to(dtype)
    return torch.where(nearest.abs() > values.abs(), torch.nextafter(nearest, torch.zeros_like(nearest)), nearest)


def truncating_product(block: int = 8) -> Kernel:
    """A tensor core: each block of products is added exactly, and the running float32 sum is cut toward zero."""

    def kernel(op: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        total = torch.zeros(*a.shape[:-1], b.shape[-1], dtype=torch.float32)
        for start in range(0, a.shape[-1], block):
            products = op(a[..., start : start + block].double(), b[..., start : start + block, :].double())
            total = _truncated(total + products, torch.float32)
        return total.to(a.dtype)

    return kernel


def cut_to(bits: int, factor: torch.Tensor, truncate: bool = False) -> torch.Tensor:
    """A float32 factor with only so many significant bits. Others stay as they are."""
    if factor.dtype != torch.float32:
        return factor
    dropped = 1 << (24 - bits)
    cut = ((factor.view(torch.int32) + (0 if truncate else dropped // 2)) & -dropped).view(torch.float32)
    return torch.where(factor.isnan(), factor, cut)


def cut_operands(bits: int = 11, truncate: bool = False, positions: tuple[int, ...] = (0, 1)) -> Kernel:
    """A matrix unit that keeps so many significant bits of float32 factors: 11 is TF32 and 8 is bfloat16."""
    return lambda op, *args, **kwargs: op(
        *(cut_to(bits, each, truncate) if at in positions else each for at, each in enumerate(args)), **kwargs
    )


def off_by_ulps(ulps: int) -> Kernel:
    """A maths library whose results are this many ULP from the rounded true value, alternately above and below."""

    def kernel(op: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        result: torch.Tensor = op(x.double(), *args, **kwargs).to(x.dtype)
        away = torch.where(torch.arange(result.numel()).reshape(result.shape) % 2 == 0, torch.inf, -torch.inf)
        for _ in range(ulps):
            result = torch.where(result.isfinite() & (result != 0), torch.nextafter(result, away.to(x.dtype)), result)
        return result

    return kernel


def rounding_toward_zero(op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    wide = [each.double() if isinstance(each, torch.Tensor) else each for each in args]
    return _truncated(op(*wide, **kwargs), args[0].dtype)


flushing_subnormals = spoiled(lambda result: result.masked_fill_(result.abs() < torch.finfo(result.dtype).tiny, 0))
