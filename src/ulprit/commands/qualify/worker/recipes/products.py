"""Matrix products and convolutions."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from ulprit.commands.qualify.worker.draw import Draw, Values
from ulprit.commands.qualify.worker.recipes.recipe import ALL_FLOATS, Recipe, Repeats


def _factors(d: Draw, *batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each of the three sizes is the long one in turn, the inner one first."""
    sizes, long = [d.few() + 1, d.few() + 1, d.few() + 1], d.one_of(0, 1, 1, 2) if d.round > 4 else 1
    sizes[long] = d.length()
    a = d.tensor(*batch, *sizes[:2])
    return a, a.mT if d.scenario.aliases and long else d.tensor(*batch, *sizes[1:])


def _with_an_addend(d: Draw, op: Any, *batch: int) -> Any:
    a, b = _factors(d, *batch)
    shape = (*batch[: op is torch.baddbmm], a.shape[-2], b.shape[-1])
    return op(d.tensor(*shape), a, b, beta=d.in_turn(0.75, 1, 1, 0), alpha=d.in_turn(1, -0.5))


def _into_a_buffer(d: Draw) -> Any:
    a, b = _factors(d)
    return torch.mm(a, b, out=d.target(len(a), b.shape[1]))


def _outer(d: Draw) -> Any:
    rows, columns = d.rows()
    return torch.addr(d.tensor(rows, columns), d.constant(rows), d.constant(columns), beta=d.in_turn(0.5, 0))


def _of_bytes(d: Draw) -> Any:
    terms, low = 8 * (1 + d.length(1024) // 8), d.in_turn(-128, 96)
    shapes = (32, terms), (terms, 16)
    a, b = (d.place(-1 - d.random.integers(low, 128, each), torch.int8) for each in shapes)
    a[:, :2], b[:2] = -128, -128
    return torch._int_mm(a, b)


def _scaled(d: Draw) -> Any:
    terms = 16 * (1 + d.length(1024) // 16)
    a, b = (
        d.constant(16, terms, values=d.in_turn(Values.POSITIVE, Values.NORMAL), dtype=torch.float8_e4m3fn)
        for _ in range(2)
    )
    rows, columns = [d.constant(*each, values=Values.POSITIVE, dtype=torch.float32) for each in ((16, 1), (1, 16))]
    return torch._scaled_mm(a, b.T, rows, columns, out_dtype=d.dtype)


def _convolution(d: Draw, axes: int, is_transposed: bool = False) -> Any:
    is_plain = d.round % 2 == 0
    groups, taps = (1, 3) if is_plain else (d.one_of(1, 2, 4), d.one_of(1, 2, 3, 5))
    channels = 4 if d.is_huge else 4 * (1 + d.length(64 if axes < 3 else 8) // 4)
    sides = [d.length({1: 2**17, 2: 257, 3: 40}[axes]) if d.is_huge else d.one_of(12, 14) // (1 + axes // 3) + 2] * axes
    x = d.tensor(1 if d.is_huge else 2, channels, *sides)
    filters = (channels, 8 // groups) if is_transposed else (4 if d.is_huge else 8, channels // groups)
    op = getattr(F, f"conv{'_transpose' * is_transposed}{axes}d")
    values = Values.SIGNS if d.scenario.values is Values.SIGNS else Values.NORMAL
    weight = d.tensor(*filters, *[taps] * axes, values=values)
    if is_plain:
        return op(x, weight, padding=1)
    bias = d.tensor(8 if is_transposed else filters[0])
    return op(x, weight, bias, stride=d.one_of(1, 2), padding=d.one_of(0, 1), dilation=d.one_of(1, 1, 2), groups=groups)


RECIPES = [
    Recipe("mm", lambda d: torch.mm(*_factors(d)), ALL_FLOATS, repeats=Repeats.ON_INTEGERS, is_common=True),
    Recipe("bmm", lambda d: torch.bmm(*_factors(d, 2)), repeats=Repeats.ON_INTEGERS, is_common=True),
    Recipe("addmm", partial(_with_an_addend, op=torch.addmm), repeats=Repeats.ON_INTEGERS, is_common=True),
    Recipe("conv2d", partial(_convolution, axes=2), gradients=True, repeats=Repeats.ON_INTEGERS, is_common=True),
    Recipe("mm_out", _into_a_buffer),
    Recipe("baddbmm", lambda d: _with_an_addend(d, torch.baddbmm, 2)),
    Recipe("addbmm", lambda d: _with_an_addend(d, torch.addbmm, 2)),
    Recipe("mv", lambda d: torch.mv(a := d.tensor(*d.rows()), d.tensor(a.shape[1]))),
    Recipe("dot", lambda d: torch.dot(a := d.tensor(d.length()), d.tensor(len(a)))),
    Recipe("addr", _outer),
    Recipe("int_mm", _of_bytes, ("int8",)),
    Recipe("scaled_mm", _scaled),
    Recipe("conv1d", partial(_convolution, axes=1), gradients=True),
    Recipe("conv3d", partial(_convolution, axes=3), gradients=True),
    Recipe("conv_transpose2d", partial(_convolution, axes=2, is_transposed=True), gradients=True),
]
