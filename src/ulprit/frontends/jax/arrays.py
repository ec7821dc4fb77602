"""JAX's arrays and functions for `verify` and `assert_correct`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ulprit.frontends.arrays import Flat, Framework
from ulprit.frontends.jax import recording
from ulprit.frontends.jax.translation import graph_of
from ulprit.frontends.jax.values import is_key
from ulprit.frontends.jax.watcher import frontend
from ulprit.frontends.recorded import Request
from ulprit.frontends.upstream import Upstream
from ulprit.judging.jitter.evaluation import Jitter
from ulprit.judging.jitter.fit import XLA
from ulprit.judging.kernel import Definition
from ulprit.judging.shadow.recording import Recording
from ulprit.numerics.formats import Array


def _of_some(function: Flat, args: Sequence[Any], is_chosen: Callable[[Any], bool]) -> tuple[Flat, list[Any]]:
    """The function of only the chosen leaves of its arguments, and those leaves."""
    leaves, tree = jax.tree.flatten(list(args))

    def partly(*chosen: Any) -> list[Any]:
        given = iter(chosen)
        return function(*jax.tree.unflatten(tree, [next(given) if is_chosen(each) else each for each in leaves]))

    return partly, list(filter(is_chosen, leaves))


class Jax(Framework):
    code = XLA

    def owns(self, value: object) -> bool:
        return isinstance(value, jax.Array) and not is_key(value)

    def read(self, array: Any) -> Array:
        return np.array(array)

    def new(self, values: Array, like: Any) -> Any:
        array = jax.device_put(values.copy(), like.sharding if self.owns(like) and like.shape == values.shape else None)
        if array.dtype != values.dtype and (array.dtype.kind in "fc" or not np.array_equal(array, values)):
            raise TypeError(f"JAX cannot hold {values.dtype} unless jax_enable_x64 is set")
        return array

    def as_held(self, values: Array) -> Array:
        """Switching jax_enable_x64 on would change a reference's random numbers and default dtypes."""
        return values.astype(jax.dtypes.canonicalize_dtype(values.dtype))

    def unwatched(self) -> AbstractContextManager[Any]:
        return frontend().unwatched()

    def with_gradients(self, function: Flat, upstream: Upstream, weights: Sequence[Any] = ()) -> Flat:
        def differentiated(*args: Any) -> list[Any]:
            partly, real = _of_some(
                function, args, lambda each: self.owns(each) and jnp.issubdtype(each.dtype, jnp.floating)
            )
            results, pull = jax.vjp(partly, *real)
            return [
                *results,
                *pull([jnp.asarray(upstream.values(each.shape, at), each.dtype) for at, each in enumerate(results)]),
            ]

        return differentiated

    def has_state(self, value: object) -> bool:
        return recording.is_of_nnx(value)

    def recorded(self, request: Request) -> Recording:
        return recording.recorded(request)

    def state(self, function: Flat, args: Sequence[Any]) -> Definition:
        partly, arrays = _of_some(function, args, self.owns)
        jaxpr = jax.make_jaxpr(partly)(*arrays)
        return Definition(
            Jitter(graph_of(jaxpr), list(map(np.array, arrays))), [each.dtype for each in jaxpr.out_avals]
        )


FRAMEWORK = Jax()
