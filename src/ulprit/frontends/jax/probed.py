"""A JAX device for the probe."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ulprit.errors import UsageError
from ulprit.numerics.formats import Array
from ulprit.report.environment import describe_host
from ulprit.session.device import Change, LackingError

OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("multiply_add", "scaled_add"), lambda c, a, b: a * b + c),
    "matmul": jnp.matmul,
    "float8_matmul": partial(jax.lax.dot, preferred_element_type=jnp.float32),
    "convolution": lambda x, w: jax.lax.conv(x, w, (1, 1), "VALID"),
    "convolution_backward": lambda x, w: jax.vjp(lambda own: jax.lax.conv(x, own, (1, 1), "SAME"), w)[1](x)[0],
    "sum": partial(jnp.sum, axis=-1),
    "cumsum": partial(jnp.cumsum, axis=-1),
    "layer_norm": jax.nn.standardize,
    **dict.fromkeys(("index_add", "scatter_add"), lambda x: x[:4].at[np.arange(len(x)) % 4].add(x)),
    "log2": jnp.log2,
    **{name: getattr(jax.nn, name) for name in ("softmax", "sigmoid", "gelu", "silu")},
}


@cache
def _compiled(op: str) -> Any:
    return jax.jit(OPS.get(op) or getattr(jax.lax, op))


class Probed:
    variations: tuple[Change, ...] = ()  # XLA chooses layouts and threads itself
    own_arithmetic, compiles = nullcontext, True

    def __init__(self, name: str | None) -> None:
        platform, _, index = (name or "").removeprefix("jax").lstrip(":").partition(":")
        try:
            self._device = jax.devices(platform or None)[int(index or 0)]
        except (RuntimeError, IndexError, ValueError):
            known = ", ".join(f"jax:{each.platform}:{each.id}" for each in jax.devices())
            raise UsageError(f"JAX has no device {name}. It has {known}.") from None
        self.name = f"{self._device.platform}:{self._device.id}"

    def compute(self, op: str, *arrays: Array, variation: Change | None = None) -> Array:
        try:
            with jax.enable_x64(arrays[0].dtype == np.float64):
                return np.array(_compiled(op)(*jax.device_put(arrays, self._device)))
        except (RuntimeError, TypeError) as error:
            raise LackingError from error

    def environment(self) -> dict[str, Any]:
        precision = {"jax_default_matmul_precision": jax.config.jax_default_matmul_precision}  # type: ignore[attr-defined]
        return {**describe_host(), "devices": {self.name: {"name": self._device.device_kind}}, "switches": precision}
