"""The primitives that only integers have. A definition takes the parameters and the inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ulprit.numerics.formats import Array


def _bits_of(x: Array) -> Array:
    """Along a last axis, the highest first."""
    octets = np.ascontiguousarray(x[..., None], x.dtype.newbyteorder(">")).view(np.uint8)
    return np.unpackbits(octets, -1)


def _high_half(p: dict[str, Any], a: Array, b: Array) -> Array:
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    return np.asarray(a.astype(wide) * b.astype(wide) >> 8 * a.itemsize, a.dtype)


def _permutation(p: dict[str, Any], pivots: Array) -> Array:
    """Row i is swapped with row pivots[i], in turn."""
    order = np.broadcast_to(np.arange(p["permutation_size"]), p["result_shape"]).copy()
    for row in range(pivots.shape[-1]):
        other = np.clip(pivots[..., row, None], 0, order.shape[-1] - 1)
        taken = np.take_along_axis(order, other, -1)
        np.put_along_axis(order, other, order[..., row, None].copy(), -1)
        order[..., row, None] = taken
    return order


def _platform(p: dict[str, Any]) -> int:
    """Every platform's branch is meant to compute the same, so any will do for one that is not listed."""
    listed = [at for at, names in enumerate(p["platforms"]) if names is None or jax.default_backend() in names]
    return listed[0] if listed else 0


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "population_count": lambda p, x: _bits_of(x).sum(-1),
    "clz": lambda p, x: np.sum(np.maximum.accumulate(_bits_of(x), -1) == 0, -1),
    "mulhi": _high_half,
    "reduce_xor": lambda p, x: np.bitwise_xor.reduce(x, tuple(p["axes"])),
    "lu_pivots_to_permutation": _permutation,
    "platform_index": _platform,
}
