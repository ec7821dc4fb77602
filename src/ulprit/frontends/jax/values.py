"""JAX's arrays and types as NumPy's. A default random key is one uint64, and another generator's key is its words."""

from __future__ import annotations

import re
from typing import Any

import jax
import numpy as np

from ulprit.errors import NoJudgement
from ulprit.frontends.jax import threefry
from ulprit.numerics.formats import Array, DType


def is_key(value: Any) -> bool:
    """Of an array or its type, as is the next."""
    return bool(jax.numpy.issubdtype(getattr(value, "dtype", np.float32), jax.dtypes.extended))


def is_opaque(value: Any) -> bool:
    return is_key(value) and not threefry.is_threefry(value)


def _require_an_array(aval: Any) -> None:
    if isinstance(aval, jax.Ref | jax.ref.AbstractRef):
        raise NoJudgement("it reads or writes a mutable array")
    if re.fullmatch("u?int[124]", str(aval.dtype)):
        raise NoJudgement(f"{aval.dtype} has no reference")


def type_of(aval: Any) -> tuple[tuple[int, ...], DType]:
    _require_an_array(aval)
    if is_opaque(aval):
        return jax.eval_shape(jax.random.key_data, aval).shape, np.dtype(np.uint32)
    return aval.shape, np.dtype(np.uint64 if is_key(aval) else bool if aval.dtype == jax.dtypes.float0 else aval.dtype)


def to_numpy(value: Any, aval: Any) -> Array:
    _require_an_array(aval)
    if is_key(aval):
        words = np.array(jax.random.key_data(value))
        return words if is_opaque(aval) else threefry.joined(words[..., 0], words[..., 1])
    return (
        np.zeros(aval.shape, bool)
        if aval.dtype == jax.dtypes.float0
        else np.array(value).astype(aval.dtype, copy=False)
    )


def to_jax(array: Array, aval: Any) -> Any:
    if not is_key(aval):
        return np.zeros(aval.shape, aval.dtype) if aval.dtype == jax.dtypes.float0 else np.asarray(array, aval.dtype)
    words = array if is_opaque(aval) else threefry.DEFINITIONS["random_unwrap"]({}, array)
    return jax.random.wrap_key_data(jax.numpy.asarray(words), dtype=aval.dtype)


def judged_among(results: Any) -> list[Array | None]:
    """None for those that no reference gives."""
    return [None if is_opaque(each) or each.dtype == jax.dtypes.float0 else to_numpy(each, each) for each in results]


def device_of(arrays: Any) -> Any:
    """Of a sharded array, the first."""
    held = (min(each.devices(), key=lambda device: device.id) for each in arrays if hasattr(each, "devices"))
    return next(held, jax.devices()[0])


def name_of(device: Any) -> str:
    return f"{device.platform}:{device.id}"


def device_named(name: str) -> Any:
    platform, _, number = name.partition(":")
    return next(each for each in jax.devices(platform) if not number or each.id == int(number))
