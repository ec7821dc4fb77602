"""A failing jaxpr as a script that needs only JAX and NumPy."""

from __future__ import annotations

import enum
import io
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ulprit.frontends.jax import hooks
from ulprit.frontends.jax.interpreter import inner_jaxpr, is_key
from ulprit.numerics.formats import is_float, widen
from ulprit.report.diagnosis import FAULT_MARK, Repro
from ulprit.verdicts import Problem

LARGEST_CONSTANT = 64  # elements that are written into the script
SCRIPT = '''"""JAX gives a wrong result. Exits with 1 if it does."""
import sys
from math import inf, nan
from pathlib import Path

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax import lax
{settings}

def f({names}):
{body}


{inputs}
got = np.asarray({function}({names})[{position}])[{index}]
expected = {expected}  # from the definition, in float64
if not np.isclose(complex(got), expected, rtol=0, atol={allowance:.3g}, equal_nan=True):
    print(f"{mark}: element {listed} is {{got}}, where {{expected}} is right")
    sys.exit(1)
print("right")
'''


class _UnwritableError(Exception):
    pass


def _source(value: Any) -> str:
    if isinstance(value, np.dtype):
        return f"jnp.dtype({value.name!r})"
    if isinstance(value, enum.Enum) or hasattr(value, "_fields"):
        if not hasattr(jax.lax, kind := type(value).__name__):
            raise _UnwritableError
        return f"lax.{kind}.{value.name}" if isinstance(value, enum.Enum) else f"lax.{kind}{_source(tuple(value))}"
    if isinstance(value, tuple | list):
        return f"({''.join(f'{_source(each)}, ' for each in value).removesuffix(' ')})"
    if value is None or isinstance(value, int | float | str | np.generic):
        return repr(value.item() if isinstance(value, np.generic) else value)
    raise _UnwritableError


def _lines(jaxpr: Any, args: list[str], constants: list[Any], lines: list[str], numbers: Iterator[int]) -> list[str]:
    """Appends the jaxpr's lines, and returns the names of its results. Constants become further arguments."""
    names = dict(zip(getattr(jaxpr, "jaxpr", jaxpr).invars, args, strict=True))
    for variable, value in zip(getattr(jaxpr, "jaxpr", jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=True):
        names[variable] = f"x{len(constants)}"
        constants.append(np.asarray(value))

    def named(atom: Any) -> str:
        if not hooks.is_literal(atom):
            return names[atom]
        if atom.aval.size > LARGEST_CONSTANT:
            raise _UnwritableError
        return f"np.array({widen(np.asarray(atom.val)).tolist()!r}, jnp.{atom.aval.dtype.name})"

    for equation in jaxpr.eqns:
        given, primitive = list(map(named, equation.invars)), equation.primitive
        if (inner := inner_jaxpr(equation)) is not None:
            results = _lines(inner, given, constants, lines, numbers)
        else:
            public = next((name for name, each in vars(jax.lax).items() if each is primitive), None)
            if public is None and primitive.name != "add_any":
                raise _UnwritableError
            results = [f"y{next(numbers)}" for _ in equation.outvars]
            given += [f"{name}={_source(value)}" for name, value in equation.params.items()]
            targets = f"[{', '.join(results)}]" if primitive.multiple_results else results[0]
            lines.append(f"{targets} = {f'lax.{public}.bind' if public else 'lax.add'}({', '.join(given)})")
        names.update(zip(equation.outvars, results, strict=True))
    return list(map(named, getattr(jaxpr, "jaxpr", jaxpr).outvars))


def _synthetic(arrays: list[Any]) -> tuple[list[str], list[Any]]:
    """Source for seeded values in the same range, and those values."""
    draws, lines, made = np.random.default_rng(0), ["rng = np.random.default_rng(0)"], []
    for at, each in enumerate(arrays):
        low, high = (float(f"{end:.2g}") for end in (widen(each).min(), widen(each).max()))
        lines.append(f"x{at} = rng.uniform({low}, {high}, {each.shape}).astype(jnp.{each.dtype.name})")
        made.append(draws.uniform(low, high, each.shape).astype(each.dtype))
    return lines, made


def repro_for(
    source: Any, inputs: list[Any], problem: Problem, judge: Callable[[list[Any]], Problem | None]
) -> tuple[Repro | None, bytes]:
    """Also returns the side file. `source` is a jaxpr, or the name of a special function."""
    arrays, names, body = list(inputs), [f"x{at}" for at in range(len(inputs))], list[str]()
    try:
        if any(map(is_key, inputs)):
            raise _UnwritableError
        if isinstance(source, str):
            results = [f"jax.scipy.special.{source}({', '.join(names)})"]
        else:
            results = _lines(source, names, arrays, body, itertools.count())
    except _UnwritableError:
        return None, b""
    is_plain = all(
        is_float(each) and each.dtype.kind != "c" and each.size and np.isfinite(each).all() for each in arrays
    )
    lines, made = _synthetic(inputs) if is_plain else ([], [])
    found, file = judge(made) if is_plain else None, io.BytesIO()
    private = range(len(inputs) if found else 0, len(arrays))
    lines = (lines if found else []) + ['values = np.load(Path(__file__).with_suffix(".npz"))'] * bool(private)
    lines += [f'x{at} = values["x{at}"].astype(jnp.{arrays[at].dtype.name})' for at in private]
    saved: Any = {f"x{at}": widen(arrays[at]) for at in private}
    np.savez_compressed(file, **saved)
    if (example := (found or problem).example) is None:
        return None, b""
    script = SCRIPT.format(
        settings='\njax.config.update("jax_enable_x64", True)\n' * jax.config.jax_enable_x64,  # type: ignore[attr-defined]
        names=", ".join(f"x{at}" for at in range(len(arrays))),
        body="\n".join(f"    {line}" for line in [*body, f"return [{', '.join(results)}]"]),
        inputs="\n".join(lines),
        function="f" if isinstance(source, str) else "jax.jit(f)",
        position=0 if example.array == "the result" else int(example.array.split()[-1]),
        index=tuple(example.index),
        listed=example.index,
        expected=example.expected,
        allowance=example.allowance or 0.0,
        mark=FAULT_MARK,
    )
    return Repro(script, [], f"jaxpr-{time.monotonic_ns()}" if private else None), file.getvalue()
