"""A trial as Python source. Experiments run this very code, so a repro cannot differ from what was tested."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ulprit.diagnosis import values
from ulprit.diagnosis.repro import number
from ulprit.diagnosis.trial import DeviceName, Operand, Trial, TypeName
from ulprit.frontends.torch.experiments.capture import Constant
from ulprit.numerics.formats import Array

_TAKEN = frozenset({"data", "device", "precision", "result", "before", "rng", "np", "torch", "function", "steps"})


def variable(name: str) -> str:
    """Like tensors_0 for "tensors[0]"."""
    plain = re.sub(r"\W+", "_", name).rstrip("_")
    return f"{plain}_" if plain in _TAKEN or keyword.iskeyword(plain) else plain


def memory_variable(trial: Trial, operand: Operand) -> str:
    return f"{variable(trial.memories[operand.memory][0].name).rstrip('_')}_memory"


def building(trial: Trial, with_precision: bool = False) -> list[str]:
    """Statements that make the operands from `device`, `data` and, if asked for, a wider `precision`."""
    uniform = _uniform_lists(trial)
    lines = []
    for name, items in uniform.items():
        loop = f"_ in range({len(items)})" if items[0].fill else f"key in data if key.startswith({_text(name + '[')})"
        lines.append(f"{variable(name)} = [{_made([items[0]], with_precision, 'key')} for {loop}]")
    for members in trial.memories.values():
        first, made = members[0], _made(members, with_precision)
        if first.name.partition("[")[0] in uniform:
            continue
        is_one_view = trial.is_one_view(first.memory)
        if not is_one_view or first.margin:
            lines.append(f"{memory_variable(trial, first)} = {made}")
            made = memory_variable(trial, first)
        for position, each in enumerate(members):
            twin = next((other for other in members[:position] if other.is_twin_of(each)), None)
            view = f"{variable(twin.name)}  # the same tensor" if twin else made + _view(each, is_one_view)
            lines.append(f"{variable(each.name)} = {view}")
    return values.seeding(trial, lines)


def _made(members: list[Operand], with_precision: bool, key: str | None = None) -> str:
    first = members[0]
    contents = values.expression(members) or f"data[{key or _text(first.name)}]"
    place = "device" if first.device is None else _text(first.device)
    wider = ", precision" * (with_precision and first.is_float and "float8" not in first.dtype)
    return f"torch.tensor({contents}, dtype=torch.{first.dtype}).to({place}{wider})"


@lru_cache(maxsize=16)
def _uniform_lists(trial: Trial) -> dict[str, tuple[Operand, ...]]:
    """Lists of several tensors that are all made alike, and take one line."""

    def is_ordinary(item: Any) -> bool:
        is_plain = isinstance(item, Operand) and item.is_plain and not item.is_conjugate
        return is_plain and len(trial.memories[item.memory]) == 1

    lists = {name: value for name, value in trial.arguments if isinstance(value, tuple) and len(value) > 2}
    return {
        name: items
        for name, items in lists.items()
        if all(map(is_ordinary, items)) and len({_made([each], False, "key") for each in items}) == 1
    }


def reference(trial: Trial, operand: Operand) -> str:
    """The code that names an operand."""
    name = operand.name.partition("[")[0]
    items = _uniform_lists(trial).get(name)
    return variable(operand.name) if items is None else f"{variable(name)}[{items.index(operand)}]"


def _view(operand: Operand, is_alone: bool) -> str:
    offset = f", {operand.offset}" * bool(operand.offset)
    strided = "" if operand.is_plain and is_alone else f".as_strided({operand.shape}, {operand.strides}{offset})"
    return strided + ".conj()" * operand.is_conjugate


def arguments(trial: Trial) -> tuple[list[str], dict[str, str]]:
    """The code of the positional arguments, and that of the keywords."""
    codes = [
        (name, variable(name) if name in _uniform_lists(trial) else literal(value)) for name, value in trial.arguments
    ]
    return [code for _, code in codes[: trial.positional]], dict(codes[trial.positional :])


def call(function: str, args: list[str], keywords: dict[str, str]) -> str:
    return f"{function}({', '.join([*args, *(f'{name}={code}' for name, code in keywords.items())])})"


def literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, Operand):
        return variable(value.name)
    if isinstance(value, TypeName):
        return f"torch.{value.name}"
    if isinstance(value, Constant):
        return value.name
    if isinstance(value, DeviceName):
        return "torch.device(device)" if value.name is None else f"torch.device({_text(value.name)})"
    return _text(value) if isinstance(value, str) else number(value)


def _text(value: str) -> str:
    """A string literal, whatever the string holds."""
    return f'"{value}"' if re.fullmatch(r"[\w:\[\]. -]*", value, re.ASCII) else ascii(value)


@lru_cache(maxsize=16)
def _builder(trial: Trial) -> Callable[[str, Mapping[str, Array]], tuple[list[Any], dict[str, Any]]]:
    args, keywords = arguments(trial)
    named = ", ".join(f"{name!r}: {code}" for name, code in keywords.items())
    body = [*building(trial), f"return [{', '.join(args)}], {{{named}}}"]
    names: dict[str, Any] = {"np": np, "torch": torch}
    exec("\n    ".join(["def build(device, data):", *body]), names)
    return names["build"]  # type: ignore[no-any-return]


def built(trial: Trial, device: str, data: Mapping[str, Array]) -> tuple[list[Any], dict[str, Any]]:
    return _builder(trial)(device, data)
