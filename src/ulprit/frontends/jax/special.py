"""jax.scipy.special, held to SciPy's definitions. Its jaxprs only say which approximation it uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import jax.scipy.special
import numpy as np
import scipy.special

from ulprit.diagnosis.computation import Source
from ulprit.frontends.jax import hooks
from ulprit.frontends.jax.listing import IMPORTS, JaxComputation, on_its_device
from ulprit.frontends.jax.values import device_named
from ulprit.frontends.numpy.functions import elementwise
from ulprit.judging.graph import Graph
from ulprit.judging.jitter.fit import CodeUnderTest
from ulprit.numerics.formats import Array


def watch(is_watching: Callable[[], bool], run: Callable[..., Any]) -> None:
    """Calls on real arrays. Inside jit or grad a function is judged by its primitives, like any other code."""

    def watched(name: str, function: Any) -> Any:
        @wraps(function, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            is_plain = (
                not kwargs and len(args) == getattr(scipy.special, name).nin and not any(map(hooks.is_tracer, args))
            )
            is_real = is_plain and is_watching() and not hooks.is_tracing()
            return run(name, function, args) if is_real else function(*args, **kwargs)

        return call

    for name, function in list(vars(jax.scipy.special).items()):
        if isinstance(definition := getattr(scipy.special, name, None), np.ufunc) and definition.nout == 1:
            setattr(jax.scipy.special, name, watched(name, function))


class SpecialFunction(JaxComputation):
    imports = (*IMPORTS, "import jax.scipy.special")

    def __init__(self, function: str) -> None:
        super().__init__(f"jax.scipy.special.{function}")
        self._function, self.code = function, CodeUnderTest(may_approximate=True)

    def inputs_of(self, args: Sequence[Any]) -> list[Array]:
        """The result comes first. The arguments are promoted to its dtype before anything is computed."""
        return [np.asarray(each).astype(args[0].dtype) for each in args[1:]]

    def graph(self, inputs: Sequence[Array]) -> Graph:
        definition, result = getattr(scipy.special, self._function), np.broadcast(*inputs)
        dtype = inputs[0].dtype
        op = replace(elementwise(definition.__name__, definition), is_approximation=True)
        return Graph.of_one(op, inputs, [(result.shape, dtype)])

    def run(self, inputs: Sequence[Array], device: str) -> Sequence[Array | None]:
        with jax.enable_x64(_in_64_bits(inputs)), jax.default_device(device_named(device)):
            return [np.array(getattr(jax.scipy.special, self._function)(*inputs))]

    def source(self, inputs: Sequence[Array], device: str) -> Source:
        return Source(
            on_its_device(f"[{self.name}({', '.join(f'x{at}' for at in range(len(inputs)))})]", _in_64_bits(inputs))
        )


def _in_64_bits(inputs: Sequence[Array]) -> bool:
    return any(each.dtype in (np.float64, np.complex128) for each in inputs)
