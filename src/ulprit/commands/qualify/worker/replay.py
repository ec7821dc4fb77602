"""The calls of a user's own program, made again with new values, and then with other sizes."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch

from ulprit.commands.qualify.worker.draw import Draw
from ulprit.commands.qualify.worker.recipes.recipe import Recipe
from ulprit.commands.verify.inputs import dense_strides
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.tensors import Layout

LARGEST = 2**31  # chosen: elements of one tensor


def recipes_of(calls: list[dict[str, Any]]) -> dict[str, Recipe]:
    """Only ops that have a rule are run, so a file can name nothing that touches more than its tensors."""
    recipes = {}
    for number, call in enumerate(calls):
        _, name, overload = [*call["op"].split("."), "", ""][:3]
        op = getattr(getattr(torch.ops.aten, name, None), overload, None) if name.isidentifier() else None
        if isinstance(op, type(torch.ops.aten.mm.default)) and describe_op(op).rule is not None:
            tensors = _tensors(list(call["arguments"].values()))
            dtype = next((each["dtype"] for each in tensors if "float" in each["dtype"]), "float32")
            gradients = any(each["has_gradient"] for each in tensors) and not describe_op(op).written
            own = f"own_{number}_{name}"
            recipes[own] = Recipe(own, partial(_replayed, op, call["arguments"]), (dtype,), gradients)
    return recipes


def _tensors(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, list):
        return [each for item in value for each in _tensors(item)]
    return [value] if isinstance(value, dict) and "tensor" in value else []


def _replayed(op: Any, arguments: dict[str, Any], d: Draw) -> Any:
    """Every other round, all axes of one length grow. Indices stay valid that way, and most other sizes fit."""
    tensors = _tensors(list(arguments.values()))
    lengths = sorted({size for each in tensors for size in each["shape"] if size > 1})
    old = d.one_of(*lengths) if lengths and d.round % 2 else 0
    new, made = d.one_of(old + 1, 1 << old.bit_length(), (1 << old.bit_length()) + 1), dict[int, torch.Tensor]()

    def built(value: Any) -> Any:
        if isinstance(value, list):
            return [new if old and item == old and type(item) is int else built(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "tensor" in value:
            if value["tensor"] not in made:
                made[value["tensor"]] = _tensor(value, [new if old == each > 0 else each for each in value["shape"]], d)
            return made[value["tensor"]]
        if "device" in value:
            return d.device if value["device"] else torch.device("cpu")
        constant = getattr(torch, value["constant"])
        return constant if isinstance(constant, torch.dtype | torch.layout | torch.memory_format) else None

    return op(**{name: built(value) for name, value in arguments.items()})


def _tensor(described: dict[str, Any], shape: list[int], d: Draw) -> torch.Tensor:
    dtype, low, high, strides = getattr(torch, described["dtype"]), *(described[e] for e in ("low", "high", "strides"))
    if shape != described["shape"]:
        strides = dense_strides(shape, np.argsort(strides, kind="stable").tolist())
    layout = Layout(tuple(shape), tuple(strides), 0)
    if max(layout.length, int(np.prod(shape, dtype=float))) > LARGEST:
        raise MemoryError
    if dtype.is_floating_point or dtype.is_complex:
        values = np.asarray(d.random.uniform(low, high, shape))
    else:
        values = np.asarray(d.random.integers(low, high, shape, endpoint=True))
        values = np.sort(values, None).reshape(shape) if described["ascends"] else values
        values.flat[:1] = low if described["ascends"] else values.flat[:1]
    tensor = d.at_strides(values, dtype, strides, 0, layout.length)
    tensor = tensor.cpu() if described["is_on_host"] else tensor
    return d.differentiable(tensor) if described["has_gradient"] else tensor
