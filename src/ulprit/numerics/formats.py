"""Floating-point formats, and conversion to the types in which references are computed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = "np.ndarray[Any, Any]"
DType: TypeAlias = "np.dtype[Any]"

_EXPONENT_BITS = 0x7FF << 52  # of a float64, by IEEE 754


@dataclass(frozen=True)
class Format:
    """A binary floating-point format. `bits` counts the significand with its leading one."""

    name: str
    bits: int
    smallest_normal: float
    largest: float

    @property
    def u(self) -> float:
        """The unit roundoff. One ULP is between u and 2u, relative to the value."""
        return 2.0**-self.bits

    @property
    def smallest(self) -> float:
        return self.smallest_normal * 2.0 ** (1 - self.bits)

    @property
    def working(self) -> Format:
        """The format in which kernels usually compute on this one."""
        return self if self.bits >= FLOAT32.bits else FLOAT32

    def ulp(self, values: Array) -> Array:
        """The spacing of this format at each value."""
        sizes = np.asarray(np.maximum(np.abs(values), self.smallest_normal), np.float64)
        powers = np.asarray(sizes.view(np.int64) & _EXPONENT_BITS).view(np.float64)
        return np.asarray(np.where(np.isinf(powers), 0.5, powers) * 2.0 ** (1 - self.bits))

    def holds(self, values: Array) -> Array:
        """Which values are representable."""
        if np.iscomplexobj(values):
            return np.asarray(self.holds(values.real) & self.holds(values.imag))
        steps = values / self.ulp(values)
        return np.asarray(((steps == np.rint(steps)) & (np.abs(values) <= self.largest)) | ~np.isfinite(values))


@cache
def format_of(dtype: DType) -> Format | None:
    """The format of a real or complex type; None for integers and booleans."""
    if dtype.kind in "biu":
        return None
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return Format(str(info.dtype), int(info.nmant) + 1, float(info.tiny), float(info.max))


FLOAT64 = Format("float64", 53, 2.0**-1022, float(np.finfo(np.float64).max))
FLOAT32 = Format("float32", 24, 2.0**-126, float(np.finfo(np.float32).max))
FLOAT16 = Format("float16", 11, 2.0**-14, 65504.0)
BFLOAT16 = Format("bfloat16", 8, 2.0**-126, (2 - 2.0**-7) * 2.0**127)
TF32 = Format("TF32", 11, 2.0**-126, (2 - 2.0**-10) * 2.0**127)
# The narrowest first: within its range, each also holds the values of those before it.
NARROW_DTYPES = {BFLOAT16: np.dtype(ml_dtypes.bfloat16), FLOAT16: np.dtype(np.float16), FLOAT32: np.dtype(np.float32)}


def is_float(value: object) -> bool:
    """Whether this is an array of real or complex floating-point numbers."""
    return isinstance(value, np.ndarray) and value.dtype.kind not in "biu"


def widen(array: Array) -> Array:
    """The same values as float64, complex128 or int64. uint64 wraps, which keeps its sums and products."""
    kind = array.dtype.kind
    return array.astype(np.int64 if kind in "biu" else np.complex128 if kind == "c" else np.float64, copy=False)


def complex_of(real: Array, imag: Array) -> Array:
    """real + 1j·imag would lose the sign of a zero, and make NaN of an infinity."""
    value = np.empty(np.broadcast_shapes(np.shape(real), np.shape(imag)), np.complex128)
    value.real, value.imag = real, imag
    return value


def are_small_integers(arrays: list[Array]) -> bool:
    def is_so(array: Array) -> bool:
        return bool(np.all((array == np.rint(array)) & (np.abs(array) <= 2)))

    real = [each for each in arrays if each.dtype.kind == "f"]
    return bool(real) and all(is_so(each.flat[:64]) and is_so(each) for each in real)
