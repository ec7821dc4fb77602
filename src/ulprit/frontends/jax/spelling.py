"""A jaxpr's equations as Python source. Sizes and dtypes stand between « and », so that they can be changed."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ulprit.diagnosis.repro import indented, number
from ulprit.frontends.jax import hooks
from ulprit.frontends.jax.equations import inlined
from ulprit.frontends.jax.values import is_key
from ulprit.numerics.formats import widen

LARGEST_CONSTANT = 64  # chosen: elements that are written into a script
SIZES = frozenset({"shape", "new_sizes", "limit_indices", "slice_sizes", "sizes", "length", "fft_lengths"})


class UnwritableError(Exception):
    """It has a random key, or a primitive or parameter that JAX's public names do not reach."""


def _public(value: object) -> str:
    spaces = {"lax": jax.lax, "lax.linalg": jax.lax.linalg}
    names = (
        f"{space}.{name}" for space, module in spaces.items() for name, each in vars(module).items() if each is value
    )
    if (found := next(names, None)) is None:
        raise UnwritableError
    return found


def _parameter(value: Any, is_a_size: bool = False) -> str:
    if isinstance(value, np.dtype):
        return f"np.dtype(jnp.«{value.name}»)"
    if isinstance(value, enum.Enum):
        return f"{_public(type(value))}.{value.name}"
    if isinstance(value, tuple | list):
        items = [_parameter(each, is_a_size) for each in value]
        return (
            _public(type(value)) if hasattr(value, "_fields") else ""
        ) + f"({', '.join(items)}{',' * (len(items) == 1)})"
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, int | float | complex):
        return f"«{value}»" if is_a_size else number(value)
    return repr(value) if value is None or isinstance(value, str) else _public(value)


def literal(value: Any, aval: Any) -> str:
    if is_key(aval) or aval.size > LARGEST_CONSTANT or aval.dtype == jax.dtypes.float0:
        raise UnwritableError
    array = np.asarray(value, aval.dtype)
    text = repr((widen(array) if array.dtype.kind not in "biu" else array).tolist())
    return f"np.array({text.replace('inf', 'np.inf').replace('nan', 'np.nan')}, jnp.«{aval.dtype.name}»)"


def _listed(names: Sequence[str]) -> str:
    return f"[{', '.join(names)}]"


class Speller:
    """Variables inside of loops and branches are z0, z1, …"""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def _new(self, count: int, prefix: str = "z") -> list[str]:
        return [f"{prefix}{next(self._numbers)}" for _ in range(count)]

    def lines(self, equation: Any, args: list[str], targets: list[str]) -> list[str]:
        name, p = equation.primitive.name, equation.params
        if any(is_key(each.aval) for each in (*equation.invars, *equation.outvars)):
            raise UnwritableError
        if name in ("scan", "while", "cond"):
            return {"scan": self._scan, "while": self._while, "cond": self._cond}[name](p, args, targets)
        if name.startswith("scatter"):
            function, p = (
                f"lax.{name.replace('-', '_')}",
                {key: each for key, each in p.items() if not key.startswith("update_")},
            )
        else:
            function = "lax.add" if name == "add_any" else f"{_public(equation.primitive)}.bind"
        given = [*args, *(f"{key}={_parameter(each, key in SIZES)}" for key, each in p.items())]
        target = _listed(targets) if equation.primitive.multiple_results else targets[0]
        return [f"{target} = {function}({', '.join(given)})"]

    def _body(self, closed: Any, args: Sequence[str]) -> tuple[list[str], list[str]]:
        """Its lines, and the code of its results."""
        lines = []

        def written(equation: Any, given: list[str]) -> list[str]:
            lines.extend(self.lines(equation, given, targets := self._new(len(equation.outvars))))
            return targets

        return lines, inlined(closed, list(args), lambda atom, value: literal(value, atom.aval), written)

    def _scan(self, p: dict[str, Any], args: list[str], targets: list[str]) -> list[str]:
        first, count = hooks.scan_groups(p)
        [step], own = self._new(1, "step"), self._new(len(args) - first)
        lines, results = self._body(p["jaxpr"], [*args[:first], *own])

        def both(names: list[str]) -> str:
            return f"{_listed(names[:count])}, {_listed(names[count:])}"

        options = f"length=«{p['length']}», reverse={p['reverse']}, unroll={p['unroll']}"
        body = indented([f"{both(own)} = carry, row", *lines, f"return {both(results)}"])
        return [
            f"def {step}(carry, row):",
            *body,
            f"{both(targets)} = lax.scan({step}, {both(args[first:])}, {options})",
        ]

    def _while(self, p: dict[str, Any], args: list[str], targets: list[str]) -> list[str]:
        if p["cond_jaxpr"].out_avals[0].shape:  # under vmap
            raise UnwritableError
        first, second = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
        [goes_on], [step], own = self._new(1, "goes_on"), self._new(1, "step"), self._new(len(targets))
        test, [condition] = self._body(p["cond_jaxpr"], [*args[:first], *own])
        lines, results = self._body(p["body_jaxpr"], [*args[first:second], *own])
        return [
            *(f"def {goes_on}(carry):", *indented([f"{_listed(own)} = carry", *test, f"return {condition}"])),
            *(f"def {step}(carry):", *indented([f"{_listed(own)} = carry", *lines, f"return {_listed(results)}"])),
            f"{_listed(targets)} = lax.while_loop({goes_on}, {step}, {_listed(args[second:])})",
        ]

    def _cond(self, p: dict[str, Any], args: list[str], targets: list[str]) -> list[str]:
        names, lines = self._new(len(p["branches"]), "branch"), []
        for name, branch in zip(names, p["branches"], strict=True):
            own, results = self._body(branch, args[1:])
            lines += [f"def {name}():", *indented([*own, f"return {_listed(results)}"])]
        return [*lines, f"{_listed(targets)} = lax.switch({args[0]}, {_listed(names)})"]
