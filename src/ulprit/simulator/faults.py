"""Kernels with planted faults, by mechanism, for the simulated device."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import torch

from ulprit.simulator.device import Kernel


def first_tensor(result: Any) -> torch.Tensor:
    tensor: torch.Tensor = (
        result if isinstance(result, torch.Tensor) else next(each for each in result if each is not None)
    )
    return tensor


def spoiled(spoil: Callable[[torch.Tensor], object]) -> Kernel:
    """A kernel that computes soundly, and then has `spoil` change its first result in place."""

    def kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        spoil(first_tensor(result))
        return result

    return kernel


def scaled(factor: float) -> Kernel:
    return spoiled(lambda result: result.mul_(factor))


def wrong_tail(length: int = 1, factor: float = 0.0) -> Kernel:
    """The last elements of the last row are scaled, as by a bad boundary tile."""
    return spoiled(lambda result: torch.atleast_1d(result)[(-1,) * (result.ndim - 1)][-length:].mul_(factor))


def flipped_bit(bit: int, position: int = 0) -> Kernel:
    """One element has one bit of its significand flipped, counted from the most significant."""

    def flip(result: torch.Tensor) -> None:
        fraction_bits = round(-torch.tensor(torch.finfo(result.dtype).eps).log2().item())
        integers = result.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[result.element_size()])
        integers[torch.unravel_index(torch.tensor(position), result.shape)] ^= 1 << (fraction_bits - 1 - bit)

    return spoiled(flip)


def with_arguments(change: Callable[..., tuple[Any, ...]]) -> Kernel:
    """A kernel that is sound, but on changed positional arguments: a flag dropped, strides ignored."""
    return lambda op, *args, **kwargs: op(*change(*args), **kwargs)


def now_and_then(faulty: Kernel, rate: float, seed: int = 0) -> Kernel:
    draws = random.Random(seed)
    return lambda op, *args, **kwargs: faulty(op, *args, **kwargs) if draws.random() < rate else op(*args, **kwargs)


def scatter_into_shared_input(shortest: int = 600) -> Kernel:
    """Where `self` and `src` are one tensor with long rows, scatter reuses that buffer for its result."""

    def kernel(op: Any, target: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> Any:
        if target.data_ptr() != source.data_ptr() or target.shape[dim] < shortest:
            return op(target, dim, index, source)
        for start in range(0, index.shape[dim], 64):  # later chunks read what earlier ones wrote
            length = min(64, index.shape[dim] - start)
            target.scatter_(dim, index.narrow(dim, start, length), source.narrow(dim, start, length).clone())
        return target.clone()

    return kernel


def product_losing_a_term(shortest: int = 8192) -> Kernel:
    """From some inner size on, the row at the middle boundary of a product lacks its last term."""

    def kernel(op: Any, a: torch.Tensor, b: torch.Tensor) -> Any:
        result, row = op(a, b), a.shape[0] // 2
        if a.shape[1] >= shortest:
            result[row] = op(a[row : row + 1, :-1], b[:-1])[0]
        return result

    return kernel
