"""A JAX function as source code, which experiments and repros both run. It follows its inputs' sizes and dtypes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from ulprit.diagnosis.computation import Computation, Source
from ulprit.diagnosis.experiments import Setting
from ulprit.diagnosis.repro import Baseline, indented
from ulprit.frontends.jax.translation import judged_graph
from ulprit.frontends.jax.values import device_named, judged_among
from ulprit.judging.graph import Graph
from ulprit.judging.jitter.fit import XLA, CodeUnderTest
from ulprit.numerics.formats import Array, DType

IMPORTS: tuple[str, ...] = "import jax", "import jax.numpy as jnp", "from jax import lax"
JIT = Setting(
    "jit",
    True,
    False,
    "its ops are compiled together (right under jax.disable_jit())",
    "running it under jax.disable_jit()",
)


def library_code() -> CodeUnderTest:
    return replace(XLA, may_cut=jax.default_backend() != "cpu", may_approximate=True)


class JaxComputation(Computation):
    imports, survives_a_fork = IMPORTS, False
    variables = (("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),)  # the program holds most of a GPU's memory

    def __init__(self, name: str) -> None:
        self.name, self.code = name, library_code()


@dataclass(frozen=True)
class Text:
    """The lines of a function of x0, x1, …, as `ulprit.frontends.jax.spelling` gives them for inputs of these types."""

    lines: tuple[str, ...]
    types: tuple[tuple[tuple[int, ...], DType], ...]
    may_not_end: bool

    def on(self, inputs: Sequence[Array]) -> list[str]:
        """A size that is a multiple of one that has changed, as in a reshape, changes with it."""
        pairs = list(zip(self.types, inputs, strict=True))
        sizes = {
            old: new for (shape, _), each in pairs for old, new in zip(shape, each.shape, strict=True) if old != new
        }
        dtypes = {dtype.name: each.dtype.name for (_, dtype), each in pairs if dtype != each.dtype}

        def changed(mark: re.Match[str]) -> str:
            if not mark[1].isdecimal():
                return str(dtypes.get(mark[1], mark[1]))
            size = int(mark[1])
            return str(next((size // old * sizes[old] for old in sorted(sizes, reverse=True) if size % old == 0), size))

        names = ", ".join(f"x{at}" for at in range(len(inputs)))
        return [f"def f({names}):", *indented([re.sub("«(.*?)»", changed, line) for line in self.lines])]


class Listing(JaxComputation):
    def __init__(self, name: str, text: Text, is_fused: bool) -> None:
        super().__init__(name)
        self._text, self.settings = text, [JIT] * is_fused
        self.may_not_end = text.may_not_end

    def _in_64_bits(self, inputs: Sequence[Array]) -> bool:
        names = [*self._text.on(inputs), *(f"jnp.{each.dtype.name}" for each in inputs)]
        return any(re.search(r"jnp\.(float64|u?int64|complex128)", each) for each in names)

    def graph(self, inputs: Sequence[Array]) -> Graph:
        with jax.enable_x64(self._in_64_bits(inputs)), jax.disable_jit(False):
            types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in inputs]
            return judged_graph(jax.make_jaxpr(_compiled(tuple(self._text.on(inputs))))(*types))

    def run(self, inputs: Sequence[Array], device: str) -> Sequence[Array | None]:
        with jax.enable_x64(self._in_64_bits(inputs)), jax.default_device(device_named(device)):
            return judged_among(_compiled(tuple(self._text.on(inputs)))(*map(jax.numpy.asarray, inputs)))

    def source(self, inputs: Sequence[Array], device: str) -> Source:
        op_by_op = Baseline(("with jax.disable_jit():", f'    expected = run("{device}")'), may_share_the_fault=True)
        call = f"jax.jit(f)({', '.join(f'x{at}' for at in range(len(inputs)))})"
        return Source(
            on_its_device(call, self._in_64_bits(inputs)),
            [*self._text.on(inputs), ""],
            [op_by_op] * bool(self.settings),
        )

    def applied(self, settings: Iterable[tuple[str, Any]]) -> AbstractContextManager[Any]:
        return jax.disable_jit(not dict(settings).get(JIT.name, JIT.value))


def on_its_device(call: str, in_64_bits: bool) -> list[str]:
    return [
        'platform, _, index = device.partition(":")',
        f"with jax.default_device(jax.devices(platform)[int(index or 0)]){', jax.enable_x64(True)' * in_64_bits}:",
        f"    result = {call}",
    ]


@lru_cache(maxsize=16)
def _compiled(lines: tuple[str, ...]) -> Callable[..., Any]:
    names: dict[str, Any] = {"np": np}
    exec("\n".join([*IMPORTS, *lines]), names)
    return jax.jit(names["f"])
