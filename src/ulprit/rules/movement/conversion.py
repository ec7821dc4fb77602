"""Storing values in another type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ulprit.numerics.arithmetic import arithmetic, shortcut
from ulprit.numerics.bits import same_bits
from ulprit.numerics.comparison import WrongShapeError
from ulprit.numerics.formats import FLOAT32, Array, DType, Format, format_of, is_float, widen
from ulprit.verdicts import Cause

Scalar: TypeAlias = "Array | complex"


def require_shape(got: Array, shape: Sequence[int]) -> None:
    """For rules that have to look into an output before it is compared."""
    if got.shape != tuple(shape):
        raise WrongShapeError("a result", got.shape, shape)


def native(array: Array) -> Array:
    """The same values in a type that NumPy orders and compares quickly."""
    return array.astype(np.float32) if is_float(array) and array.itemsize < 4 else array


def same(first: Array, second: Array) -> Array:
    """Elementwise equality in which NaN equals NaN."""
    return np.asarray((first == second) | ((first != first) & (second != second)))


def nearest(values: Scalar, dtype: DType) -> Array:
    """The usual conversion: to nearest for floats, toward zero for integers, without the imaginary part for reals."""
    array = np.asarray(values)
    if array.dtype == dtype:
        return array
    if dtype.kind == "b":
        return np.asarray(native(array) != 0)
    array = native(array if dtype.kind == "c" else array.real)
    if dtype.kind not in "iu" and dtype.itemsize < 4:
        array = array.astype(np.float32, copy=False)
    return array.astype(dtype)


def converted(values: Scalar, got: Array) -> Array:
    """`values` in the type of `got`: the lawful conversion that is nearest to it.

    A float that an integer type cannot hold, NaN included, converts to anything.
    """
    source = np.asarray(values)
    require_shape(got, source.shape)
    usual = nearest(source, got.dtype)
    if source.dtype == got.dtype or got.dtype.kind == "b" or same_bits(usual, got):
        return usual
    own = format_of(got.dtype)
    if own is None:
        if not is_float(source):
            return usual
        whole, limits = np.trunc(widen(source).real), np.iinfo(got.dtype)
        return np.where((whole >= limits.min) & (whole < limits.max + 1.0), usual, got)
    lawful = _is_rounding(source.real, got.real, own)
    if got.dtype.kind == "c":
        lawful &= _is_rounding(source.imag, got.imag, own)
    return np.where(lawful, got, usual)


def _is_rounding(source: Array, got: Array, own: Format) -> Array:
    """Whether |got − source| ≤ ulp/2, plus half a float32 ULP for narrower types, which may round twice.

    Float8 types may saturate or overflow. E8M0 holds only unsigned scales, which are rounded either way.
    """
    value, stored = source.astype(np.float64), got.astype(np.float64)
    error, ulp = np.abs(stored - value), own.ulp(value)
    lawful = error <= (ulp + (FLOAT32.ulp(value) if own.bits < FLOAT32.bits else 0)) / 2
    lawful |= same(stored, source.astype(got.dtype).astype(np.float64))
    if got.itemsize == 1:
        saturated = stored == np.copysign(own.largest, value)
        lawful |= (np.abs(value) > own.largest) & (saturated | np.isnan(stored))
    if own.bits == 1:
        lawful |= (error < ulp) | (value < own.smallest_normal)
    if shortcut("the conversion does not round to nearest", Cause.ROUNDING_MODE):
        lawful |= error < ulp
    if arithmetic().flushes:
        lawful |= (stored == 0) & (
            np.abs(value) < max(own.smallest_normal, (format_of(source.dtype) or own).smallest_normal)
        )
    return np.asarray(lawful)


def filled(x: Array, mask: Array, value: Scalar, got: Array) -> Array:
    """`x` with one constant wherever the mask is set."""
    shape = np.broadcast_shapes(x.shape, mask.shape)
    require_shape(got, shape)
    if not got.size:
        return got
    first = (0,) * (got.ndim - mask.ndim) + np.unravel_index(np.argmax(mask), mask.shape)
    return np.where(mask, converted(np.reshape(value, ()), np.asarray(got[first])), x)


def constant(shape: Sequence[int], value: Scalar, got: Array) -> Array:
    require_shape(got, shape)
    if not got.size:
        return got
    return np.broadcast_to(converted(np.reshape(value, ()), np.asarray(got.flat[0])), shape)
