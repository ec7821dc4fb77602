"""The errors of elementary functions, in ULP."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import mpmath
import numpy as np
import scipy.special

from ulprit.commands.probe.inputs import digest, format_for, noise
from ulprit.numerics.formats import FLOAT64, Array, DType, widen
from ulprit.session.device import Device
from ulprit.session.trace.probe import ProbedFunction

POINTS, POINTS_IN_FLOAT64 = 2**16, 2**11  # chosen: float64 needs mpmath
PLOTTED = 128  # chosen: points, about one for every few pixels


class Function(NamedTuple):
    in_float64: Callable[[Array], Array]
    precisely: Callable[[Any], Any]
    low: float
    high: float
    cuda: str  # the ULP that the CUDA C++ Programming Guide lists for float32, from the correctly rounded result
    opencl: str  # those that the OpenCL C specification allows


FUNCTIONS = {
    "sqrt": Function(np.sqrt, mpmath.sqrt, 0, 16, "0", "3"),
    "rsqrt": Function(lambda x: 1 / np.sqrt(x), lambda x: 1 / mpmath.sqrt(x), 0, 16, "2", "2"),
    "exp": Function(np.exp, mpmath.exp, -8, 8, "2", "3"),
    "exp2": Function(np.exp2, lambda x: 2**x, -8, 8, "2", "3"),
    "expm1": Function(np.expm1, mpmath.expm1, -8, 8, "1", "3"),
    "log": Function(np.log, mpmath.log, 0, 16, "1", "3"),
    "log2": Function(np.log2, lambda x: mpmath.log(x, 2), 0, 16, "1", "3"),
    "log1p": Function(np.log1p, mpmath.log1p, 0, 16, "1", "2"),
    "sin": Function(np.sin, mpmath.sin, -8, 8, "2", "4"),
    "cos": Function(np.cos, mpmath.cos, -8, 8, "2", "4"),
    "tan": Function(np.tan, mpmath.tan, -8, 8, "4", "5"),
    "tanh": Function(np.tanh, mpmath.tanh, -8, 8, "2", "5"),
    "erf": Function(scipy.special.erf, mpmath.erf, -4, 4, "2", "16"),
    "sigmoid": Function(scipy.special.expit, lambda x: 1 / (1 + mpmath.exp(-x)), -8, 8, "", ""),
}
# Built from those. Their errors are absolute, so only their bits are kept. A softmax of two has no order to its sum.
COMPOSITES = ("gelu", "silu", "softmax")


@cache
def _arguments(low: float, high: float, dtype: DType) -> Array:
    """Spread evenly, and a quarter of them over the small magnitudes."""
    draws, count = np.random.default_rng(0), POINTS_IN_FLOAT64 if dtype == np.float64 else POINTS
    values = (draws.random(count) + low / (high - low)) * (high - low)
    values[::4] = np.ldexp(values[::4], -draws.integers(12, size=count // 4))
    rounded = np.sort(values).astype(dtype)
    return np.asarray(rounded[np.abs(widen(rounded)) >= 4 * format_for(dtype).smallest_normal])


def errors(device: Device, name: str, dtype: DType) -> tuple[ProbedFunction, list[tuple[float, float]]]:
    """Also returns the worst error of each stretch of arguments, for a plot."""
    function, own = FUNCTIONS[name], format_for(dtype)
    arguments = _arguments(function.low, function.high, dtype)
    result, x = device.compute(name, arguments), widen(arguments)
    true = function.in_float64(x)
    gaps = np.abs(widen(result) - true)
    if own == FLOAT64:
        with mpmath.workprec(80):
            gaps = np.array([float(abs(function.precisely(mpmath.mpf(a)) - b)) for a, b in zip(x, result, strict=True)])
    ulps = np.nan_to_num(np.where(np.abs(true) <= own.largest, gaps / own.ulp(true), 0), nan=1e30, posinf=1e30)
    worst = [part[ulps[part].argmax()] for part in np.array_split(np.arange(x.size), PLOTTED)]
    most, argument = math.ceil(100 * ulps.max()) / 100, float(x[ulps.argmax()])
    found = ProbedFunction(ulp=most, argument=argument, digest=digest(result))
    return found, [(round(float(x[at]), 3), round(float(ulps[at]), 2)) for at in worst]


def composite(device: Device, name: str, dtype: DType) -> ProbedFunction:
    return ProbedFunction(digest=digest(device.compute(name, noise(dtype, 2048, 2))))
