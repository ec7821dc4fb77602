"""An executable's arrays where they are: copies, another run, and the readings of a screen."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ulprit.frontends.jax.values import device_of, is_key
from ulprit.session.answers import are_dull
from ulprit.session.screens import Arrays, range_of

_SMALLEST, _LARGEST = (float(each) for each in (np.finfo(np.float32).tiny, np.finfo(np.float32).max))


class OnItsDevice:
    """`call` runs the executable, and uses up the arguments that are `donated`."""

    def __init__(self, jaxpr: Any, call: Callable[..., Arrays], donated: Sequence[bool]) -> None:
        self.code, self._call, self._donated = jaxpr, call, donated
        # It may wait for a job's other processes, which would not screen the same call.
        self.is_repeatable = not jaxpr.effects and jax.process_count() == 1

    def place(self, args: Arrays) -> Hashable:
        return device_of(args), jax.config.jax_default_device  # type: ignore[attr-defined]

    def saved(self, args: Arrays) -> Arrays:
        return [_copy(each) if is_donated else each for each, is_donated in zip(args, self._donated, strict=True)]

    def copied(self, arrays: Arrays) -> Arrays:
        return list(map(_copy, arrays))

    def again(self, args: Arrays) -> Arrays:
        return self._call(*self.saved(args))

    def gap(self, results: Arrays, others: Arrays) -> float:
        pairs = (pair for pair in zip(results, others, strict=True) if pair[0].dtype != jax.dtypes.float0)
        return float(max(jax.device_get([_gap(*pair) for pair in pairs]), default=0.0))

    def are_dull(self, results: Arrays) -> bool:
        return are_dull(np, [np.asarray(each) for each in results if jnp.issubdtype(each.dtype, jnp.inexact)])

    def ranges(self, args: Arrays) -> dict[int, Sequence[float]]:
        """What comes from the host is measured there."""
        floats = (at for at, aval in enumerate(self.code.in_avals) if jnp.issubdtype(aval.dtype, jnp.inexact))
        found = {at: _range(args[at]) if isinstance(args[at], jax.Array) else range_of(np, args[at]) for at in floats}
        return {at: list(map(float, readings)) for at, readings in jax.device_get(found).items()}


def _copy(value: Any) -> Any:
    if isinstance(value, jax.Array):
        return jax.device_put(value, may_alias=False)
    return value.copy() if isinstance(value, np.ndarray) else value


_range = jax.jit(partial(range_of, jnp))


@jax.jit
def _gap(first: Any, second: Any) -> Any:
    """Always finite, or `jax_debug_nans` would object. It compares bits, since XLA takes subnormal numbers for zero."""
    if is_key(first):
        return _gap(jax.random.key_data(first), jax.random.key_data(second))
    if jnp.iscomplexobj(first):
        return _gap(*(jnp.stack([each.real, each.imag]) for each in (first, second)))
    if not jnp.issubdtype(first.dtype, jnp.floating):
        return jnp.where((first != second).any(), _LARGEST, 0.0)
    bits = partial(jax.lax.bitcast_convert_type, new_dtype=jnp.dtype(f"uint{jax.dtypes.itemsize_bits(first.dtype)}"))
    differs = bits(first) != bits(second)
    first, second = (each.astype(np.float32 if each.dtype.itemsize < 4 else each.dtype) for each in (first, second))
    share = jnp.max(jnp.abs(first - second), where=differs, initial=0) / range_of(jnp, second)[0]
    return jnp.where(differs.any(), jnp.maximum(jnp.fmin(share, _LARGEST), _SMALLEST), 0.0)
