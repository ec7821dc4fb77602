"""NumPy's functions as steps of a reference: each is evaluated in float64, and jittered by its own allowance."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.jitter.noise import ACTIVATIONS, Noise, Sharing
from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import Array, are_small_integers, is_float, widen
from ulprit.numerics.sums import accumulation_error
from ulprit.rules import RULES
from ulprit.rules.call import Call, Output, arrays_in, map_arrays

# Ufuncs of NumPy and SciPy whose rule has another name.
RULE_NAMES = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "power": "pow",
    "float_power": "pow",
    "expit": "sigmoid",
    "gammaln": "lgamma",
    "psi": "digamma",
    "arctan2": "atan2",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: f"special_{name}" for name in ("ndtri", "log_ndtr", "erfcx", "entr", "i0e", "i1", "i1e", "xlog1py")},
}
COMPARISONS = frozenset({"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"})
EQUALITIES = frozenset({"equal", "not_equal"})
JUMPING = COMPARISONS - EQUALITIES | frozenset(
    ["floor", "ceil", "trunc", "rint", "sign", "signbit", "heaviside", "floor_divide", "fmod", "remainder"]
)
EXACT_UFUNCS = frozenset(
    [
        "negative",
        "positive",
        "absolute",
        "fabs",
        "maximum",
        "minimum",
        "fmax",
        "fmin",
        "floor",
        "ceil",
        "trunc",
        "rint",
        "sign",
        "copysign",
        "conjugate",
        "clip",
        "heaviside",
        "nextafter",
        "ldexp",
    ]
)


def wide(value: Any) -> Any:
    """Floating-point arrays in float64 or complex128. Integers keep their type, and so wrap where they should."""
    return map_arrays(lambda array: widen(array) if is_float(array) else array, value)


def hidden(noise: Noise, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """A function that has no rule."""
    noise.name = ""
    result = function(*map_arrays(lambda each: noise.hidden_input(noise.entering(each)), list(args)))
    parts = [result] if not isinstance(result, tuple | list) else result
    noisy = [noise.hidden_result(np.asarray(each)) if hasattr(each, "dtype") else each for each in parts]
    if not isinstance(result, tuple | list):
        return noisy[0]
    return result._make(noisy) if hasattr(result, "_make") else type(result)(noisy)


def elementwise(noise: Noise, name: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    noise.name = name
    if name in JUMPING:
        args = map_arrays(noise.at_an_edge, list(args))
    if name in COMPARISONS:
        args = [noise.threshold(each) if type(each) is float else each for each in args]
        return function(*(noise.equated(*map(np.asarray, args)) if name in EQUALITIES else args))
    value = function(*args)
    if isinstance(value, tuple) or not is_float(np.asarray(value)):
        return value
    value = np.asarray(value)
    if name in EXACT_UFUNCS and not any(map(np.iscomplexobj, args)):
        return value
    if name in ACTIVATIONS and value.dtype == np.float64:
        noise.activating(np.asarray(args[0]))
    name, operands = ("multiply", [*args, *args]) if name == "square" else (name, args)
    rule = RULES.get(RULE_NAMES.get(name, name))
    if rule is not None and rule.elementwise:
        with suppress(NoJudgement, TypeError), noise.arithmetic().applied():
            [expected] = rule.expect(Call(name, tuple(map(np.asarray, operands)), (Output(name, value),)))
            if isinstance(expected, Ball) and expected.shape == value.shape:
                return noise.step(value, expected.radius)
    return hidden(noise, function, args)


def multilinear(noise: Noise, function: Callable[..., Any], factors: Sequence[Any]) -> Any:
    """A function whose outputs are sums of elements, or of products of one element from each factor."""
    arrays = [np.asarray(each) for each in factors]
    is_product = len(arrays) > 1
    noise.name = "a product" if is_product else "a sum"
    value = np.asarray(function(*(map(noise.operand, arrays) if is_product else arrays)))
    if not is_float(value):
        return value
    terms = np.asarray(function(*(np.ones(each.shape) for each in arrays)))

    def power_sum(power: int) -> Array:
        return np.asarray(function(*(np.abs(widen(each)) ** float(power) for each in arrays)))

    with noise.arithmetic(are_small_integers(arrays)).applied():
        error = accumulation_error(np.abs(terms), value, power_sum, of_products=is_product)
        sharing = Sharing.SCAN if not is_product and value.size == arrays[0].size else Sharing.NONE
        return noise.step(value, np.nan_to_num(error, posinf=0) + noise.arithmetic().step * np.abs(value), sharing)


def product(noise: Noise, value: Array, terms: int) -> Any:
    """Of so many factors, each of which rounds once."""
    value, noise.name = np.asarray(value), "a product"
    return noise.step(value, 2 * np.sqrt(terms) * noise.arithmetic().step * np.abs(value)) if is_float(value) else value


def longest_axis(args: Sequence[Any]) -> int:
    return max((size for each in arrays_in(list(args)) for size in each.shape), default=1)
