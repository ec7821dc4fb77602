"""Arithmetic, functions and activations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from ulprit.commands.qualify.worker.draw import Draw, Placing, Values
from ulprit.commands.qualify.worker.recipes.recipe import ALL_FLOATS, FLOATS, Recipe, Repeats

UNARY = "exp log sqrt rsqrt tanh sigmoid relu sin cos erf expm1 log1p sinh asin reciprocal round floor neg abs"
BINARY = "add sub mul div pow remainder floor_divide maximum atan2 lt"
COMMON = ("add", "mul", "exp")


def _in_all_forms(name: str, count: int, options: Callable[[Draw], dict[str, Any]], d: Draw) -> Any:
    """A layout is tried on the output too: in place, or as a buffer."""
    shape, own = d.shape(), options(d)
    inputs = [d.tensor(*shape) for _ in range(count)]
    results = [getattr(torch, name)(*inputs, **own)]
    with torch.no_grad():
        if d.scenario.layout is Placing.SLICED and name not in ("relu", "lt"):
            results.append(getattr(torch, name)(*inputs, **own, out=d.target(*shape)))
        elif d.scenario.layout in (Placing.TRANSPOSED, Placing.STRIDED) and hasattr(torch.Tensor, f"{name}_"):
            results.append(getattr(d.target(*shape), f"{name}_")(*inputs[1:], **own))
    return results


def _op(name: str, count: int, options: Callable[[Draw], dict[str, Any]] = lambda d: {}) -> Recipe:
    is_common, call = name in COMMON, partial(_in_all_forms, name, count, options)
    return Recipe(name, call, ALL_FLOATS if is_common else FLOATS, name != "floor_divide", Repeats.ALWAYS, is_common)


def _activation(name: str, options: Callable[[Draw], dict[str, Any]] = lambda d: {}) -> Recipe:
    return Recipe(name, lambda d: getattr(F, name)(d.tensor(*d.shape()), **options(d)), FLOATS, True, Repeats.ALWAYS)


def _on_integers(d: Draw) -> Any:
    shape = d.shape()
    a, b = d.tensor(*shape, values=Values.LARGE), d.tensor(*shape, values=Values.POSITIVE) + 1
    return a + b, a * b, a // b, a % b, a ^ b, a >> 3, a < b


RECIPES = [
    *(_op(name, 2, lambda d: {"alpha": d.in_turn(0.9, 1)}) for name in BINARY.split()[:2]),
    *(_op(name, 2) for name in BINARY.split()[2:]),
    *(_op(name, 1) for name in UNARY.split()),
    *(_op(name, 3, lambda d: {"value": d.in_turn(-0.1, 1, 1)}) for name in ("addcmul", "addcdiv")),
    _op("lerp", 2, lambda d: {"weight": d.in_turn(0.1, 0.9)}),
    _op("clamp", 1, lambda d: {"min": -1, "max": 1}),
    _activation("gelu", lambda d: {"approximate": d.in_turn("none", "tanh", "none")}),
    *map(_activation, ["silu", "softplus", "elu", "leaky_relu", "hardswish", "logsigmoid"]),
    Recipe("ldexp", lambda d: torch.ldexp(x := d.tensor(*d.shape()), d.indices(5, *x.shape, low=-5)), gradients=True),
    Recipe("by_scalars", lambda d: ((x := d.tensor(*d.shape())) / 41.0, x**2, x * 0.1, 1 - x), repeats=Repeats.ALWAYS),
    Recipe("integers", _on_integers, ("int32", "int64"), repeats=Repeats.ALWAYS),
]
