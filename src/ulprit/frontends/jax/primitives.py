"""The table of JAX's primitives, each as ops of the one vocabulary. A routine one takes a line."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.special

from ulprit.frontends.jax import definitions as xla
from ulprit.frontends.jax import integers, threefry, windows
from ulprit.frontends.jax.equations import (
    Entry,
    Equation,
    chaining,
    exact,
    expanded,
    hidden,
    moving,
    multiplying,
    routine,
    summing,
)
from ulprit.judging.graph import Op, Value
from ulprit.numerics.ball import Ball, floating, where
from ulprit.numerics.formats import Array, complex_of, is_float, widen
from ulprit.numerics.noise import finite
from ulprit.rules import RULES
from ulprit.rules.maps import ADDED, EXACT, MOVED, in_float64
from ulprit.rules.rule import Rule

PLACE = np.dtype(np.int64)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda p, *args: function(*args)


def _shape(e: Equation, position: int = 0) -> tuple[int, ...]:
    return tuple(e.source.invars[position].aval.shape)


def _one_minus_square(e: Equation) -> list[Value]:
    ones = replace(e, args=[1.0 if e.gives_floats else 1, *e.args])
    factors = [*routine("add", np.add)(ones), *routine("sub", np.subtract)(ones)]
    return routine("mul", np.multiply)(replace(e, args=factors))


def _atan2(e: Equation) -> list[Value]:
    return e.add(Op("complex atan2", None), *e.args) if e.types[0][1].kind == "c" else routine("atan2", np.arctan2)(e)


def _sum(e: Equation) -> list[Value]:
    if not (e.gives_floats and e.params["axes"]):
        return exact("sum", lambda p, x: x.sum(tuple(p["axes"])))(e)
    op = e.as_xla_adds(Op.named("sum", lambda x, axes, _: x.sum(tuple(axes))))
    return e.add(op, *e.args, list(e.params["axes"]), False)


def _cumsum(e: Equation) -> list[Value]:
    if not e.gives_floats or e.params["reverse"]:
        return summing(partial(xla.scanned, np.cumsum))(e)
    return e.add(e.as_xla_adds(Op.named("cumsum", np.cumsum)), *e.args, e.params["axis"])


def _dot(e: Equation) -> list[Value]:
    (summed, other), batch = e.params["dimension_numbers"]
    are_matrices = all(isinstance(each, Value) and each.format and len(each.shape) == 2 for each in e.args)
    if are_matrices and (*summed, *other, *batch[0]) == (1, 0):
        return e.add(Op.named("mm", np.matmul), *e.args)
    return multiplying("matmul", xla.dot, math.prod(_shape(e)[axis] for axis in summed))(e)


def _convolution(e: Equation) -> list[Value]:
    p, rank = e.params, len(_shape(e))
    is_usual = set(p["lhs_dilation"]) == {1} == {p["batch_group_count"]} and 2 < rank < 6
    if not (is_usual and all(each.format and 0 not in each.shape for each in e.args) and 0 not in p["result_shape"]):
        return multiplying("convolution", lambda p, x, w: windows.convolution(x, w, p))(e)
    x, w = (_transposed(e, *pair) for pair in zip(e.args, p["dimension_numbers"], strict=False))
    padding = [low for low, _ in p["padding"]]
    if any(low != high or low < 0 for low, high in p["padding"]):
        config, padding = [(0, 0, 0)] * 2 + [(*each, 0) for each in p["padding"]], [0] * len(padding)
        shape = tuple(size + low + high for size, (low, high, _) in zip(x.shape, config, strict=True))
        [x] = e.add(e.op("copy", MOVED, lambda p, own: windows.padded(own, 0, config)), x, types=[(shape, x.dtype)])
    own = {**p, "dimension_numbers": [range(rank)] * 3, "padding": [(each, each) for each in padding]}
    op, axes = Op.named("convolution", lambda x, w, *_: windows.convolution(x, w, own)), p["dimension_numbers"][2]
    geometry = list(p["window_strides"]), padding, list(p["rhs_dilation"]), False, [0] * len(padding)
    types = [(tuple(p["result_shape"][axis] for axis in axes), e.types[0][1])]
    [result] = e.add(op, x, w, None, *geometry, p["feature_group_count"], types=types)
    return [_transposed(e, result, np.argsort(axes).tolist())]


def _transposed(e: Equation, x: Value, axes: Sequence[int]) -> Value:
    if list(axes) == sorted(axes):
        return x
    types = [(tuple(x.shape[axis] for axis in axes), x.dtype)]
    return e.add(e.op("copy", MOVED, lambda p, own: own.transpose(axes)), x, types=types)[0]


def _converted(e: Equation) -> list[Value]:
    if not e.gives_floats:
        return exact("_to_copy", xla.to_integers)(e)
    is_complex = e.types[0][1].kind == "c"
    return routine("_to_copy", lambda x: x.astype(np.complex128) if is_complex else x.real.astype(np.float64))(e)


def _bits(e: Equation) -> list[Value]:
    def viewed(p: xla.Parameters, x: Array) -> Any:
        stored = np.ascontiguousarray(x.astype(e.source.invars[0].aval.dtype))
        return in_float64(stored[..., None].view(p["new_dtype"]).reshape(p["result_shape"]))

    return exact("view", viewed, MOVED)(e)


def _next(e: Equation) -> list[Value]:
    def stepped(p: xla.Parameters, x: Array, toward: Array) -> Array:
        own = x.astype(e.types[0][1])  # what this cast takes away is jitter, and stays
        return np.asarray(widen(np.nextafter(own, toward.astype(own.dtype))) + finite(x - widen(own)))

    return moving(stepped)(e)


def _sorted(e: Equation) -> list[Value]:
    axis, keys = e.params["dimension"], e.args[: e.params["num_keys"]]
    places = Op.of_family("argsort", EXACT, lambda *own: np.lexsort(own[::-1], axis))
    [order] = e.add(replace(places, first_wins=e.params["is_stable"]), *keys, types=[(_shape(e), PLACE)])
    taken = e.op("gather", EXACT, lambda p, x, at: np.take_along_axis(x, at, axis))
    return [e.add(taken, each, order, types=[own])[0] for each, own in zip(e.args, e.types, strict=True)]


def _top(e: Equation) -> list[Value]:
    [order] = e.add(
        replace(e.op("argsort", MOVED, xla.top_places), has_two_ways=True, first_wins=True), *e.args, types=e.types[1:]
    )
    taken = e.op("gather", MOVED, lambda p, x, at: np.take_along_axis(x, at, p.get("axis", -1)))
    return [*e.add(taken, *e.args, order, types=e.types[:1]), order]


def _first_extreme(name: str, e: Equation) -> list[Value]:
    return e.add(replace(e.op(name, EXACT, lambda p, x: getattr(np, name)(x, p["axes"][0])), first_wins=True), *e.args)


def _totally_compared(name: str) -> Entry:
    def compared(p: xla.Parameters, a: Array, b: Array, way: float) -> Any:
        return getattr(operator, name)(xla.in_total_order(a, way), xla.in_total_order(b, way))

    return exact(name, compared, MOVED, has_two_ways=True)


def _scatter_add(e: Equation) -> list[Value]:
    return e.add(e.op("sum", ADDED, partial(xla.scattered, np.add)), *e.args)


def _scatter_sub(e: Equation) -> list[Value]:
    negated = e.add(e.op("copy", MOVED, _plain(np.negative)), e.args[2], types=[(_shape(e, 2), e.types[0][1])])
    return _scatter_add(replace(e, args=[*e.args[:2], *negated]))


def _pooling_gradient(e: Equation) -> list[Value]:
    places = e.add(e.op("argmax", EXACT, xla.selected_places), e.args[1], types=[(_shape(e), PLACE)])
    return summing(xla.added_at)(replace(e, args=[e.args[0], *places]))


def _random_bits(e: Equation) -> list[Value]:
    drawn: dict[Hashable, Array] = {}  # every run would draw alike

    def bits(p: xla.Parameters, keys: Array) -> Array:
        if (key := keys.tobytes()) not in drawn:
            drawn[key] = threefry.DEFINITIONS["random_bits"](p, keys)
        return drawn[key]

    return moving(bits)(e)


def _fft(e: Equation) -> list[Value]:
    kind, lengths = e.params["fft_type"].name, e.params["fft_lengths"]
    name = {"RFFT": "_fft_r2c", "IRFFT": "_fft_c2r"}.get(kind, "_fft_c2c")
    op, last = Op.named(name, lambda x, *_: xla.fft(e.params, x)), lengths[-1] if kind == "IRFFT" else kind != "IFFT"
    return e.add(op, *e.args, list(range(len(_shape(e))))[-len(lengths) :], 2 * kind.startswith("I"), last)


def _logcumsumexp(e: Equation) -> list[Value]:
    def turned(args: list[Value]) -> list[Value]:
        return e.add(e.op("copy", MOVED, lambda p, x: np.flip(x, p["axis"])), *args) if e.params["reverse"] else args

    is_complex = e.types[0][1].kind == "c"  # JAX wraps each phase with roundings that the rule does not grant
    op = Op("cumlogsumexp", None) if is_complex else Op.named("logcumsumexp", np.logaddexp.accumulate)
    return turned(e.add(op, *turned(e.args), e.params["axis"]))


def _polygamma(e: Equation) -> list[Value]:
    """XLA takes an order for each element, and the rule takes one."""

    def define(orders: Array, x: Array) -> Ball:
        result, orders = floating(np.full(e.types[0][0], np.nan)), np.rint(orders)
        for order in np.unique(orders[(orders >= 0) & np.isfinite(orders)]):
            result = where(orders == order, RULES["polygamma"].define(int(order), np.asarray(x)), result)
        return result

    return e.add(Op("polygamma", Rule(define, elementwise=True), is_approximation=True), *e.args)


def _scan(scan: Callable[..., Any]) -> Callable[..., Any]:
    return partial(xla.scanned, scan)


_IDENTITIES = "copy", "copy_p", "stop_gradient", "name", "sharding_constraint", "layout_constraint", "reshard", "pvary"

PRIMITIVES: dict[str, Entry] = {
    # Arithmetic
    **{name: routine(name, getattr(np, name)) for name in ("add", "exp", "log", "sin", "cos", "tan", "tanh", "sqrt")},
    **{name: routine(name, getattr(np, name)) for name in ("floor", "ceil", "sign", "abs")},
    **{name: expanded(name, getattr(np, name)) for name in ("exp2", "expm1", "log2", "log1p", "sinh", "cosh")},
    **{f"a{name}": expanded(f"a{name}", getattr(np, f"arc{name}")) for name in ("sin", "cos", "sinh", "cosh", "tanh")},
    **{name: expanded(name, getattr(scipy.special, name)) for name in ("erfc", "digamma")},
    "atan": routine("atan", np.arctan),
    "atan2": _atan2,
    "erf": routine("erf", scipy.special.erf),
    "add_any": routine("add", np.add),
    "sub": routine("sub", np.subtract),
    "mul": routine("mul", np.multiply),
    "square": lambda e: routine("mul", np.multiply)(replace(e, args=e.args * 2)),
    "one_minus_square": _one_minus_square,
    "pow": routine("pow", np.power),
    "div": routine("div", xla.quotient),
    "rem": routine("fmod", lambda a, b: np.fmod(a, b) if is_float(a) else np.where(b == 0, a, np.fmod(a, b))),
    "max": exact("maximum", _plain(np.maximum)),
    "min": exact("minimum", _plain(np.minimum)),
    "rsqrt": routine("rsqrt", lambda x: 1 / np.sqrt(x)),
    "logistic": routine("sigmoid", scipy.special.expit),
    "erf_inv": expanded("erfinv", scipy.special.erfinv),
    "lgamma": expanded("lgamma", scipy.special.gammaln),
    "zeta": expanded("special_zeta", scipy.special.zeta),
    "igamma": expanded("igamma", scipy.special.gammainc),
    "igammac": expanded("igammac", scipy.special.gammaincc),
    "regularized_incomplete_beta": expanded("betainc", scipy.special.betainc),
    "bessel_i0e": expanded("special_i0e", scipy.special.i0e),
    "bessel_i1e": expanded("special_i1e", scipy.special.i1e),
    "polygamma": _polygamma,
    "convert_element_type": _converted,
    "iota": exact("arange", xla.iota),
    # Sums and products
    "reduce_sum": _sum,
    "cumsum": _cumsum,
    "cumlogsumexp": _logcumsumexp,
    "fft": _fft,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "reduce_window_sum": summing(lambda p, x: np.sum(*windows.pooled(p, x, 0))),
    "scatter-add": _scatter_add,
    "scatter-sub": _scatter_sub,
    "select_and_scatter_add": _pooling_gradient,
    "integer_pow": chaining(
        "pow", lambda p, x: x ** (float(p["y"]) if is_float(x) else p["y"]), lambda e: abs(e.params["y"]) + 1
    ),
    "reduce_prod": chaining(
        "prod", lambda p, x: x.prod(tuple(p["axes"])), lambda e: math.prod(_shape(e)[at] for at in e.params["axes"])
    ),
    "cumprod": chaining("cumprod", _scan(np.cumprod), lambda e: _shape(e)[e.params["axis"]]),
    "scatter-mul": chaining("prod", partial(xla.scattered, np.multiply), lambda e: math.prod(_shape(e, 2))),
    # Comparisons, picks and bits
    **{name: exact(name, _plain(getattr(operator, name))) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"{name}_to": _totally_compared(name) for name in ("lt", "le", "eq")},
    **{name: exact(name, _plain(getattr(np, f"bitwise_{name}"))) for name in ("and", "or", "xor", "not")},
    **{name: partial(_first_extreme, name) for name in ("argmax", "argmin")},
    **{name: exact(name, function) for name, function in {**integers.DEFINITIONS, **threefry.DEFINITIONS}.items()},
    "random_bits": _random_bits,
    "is_finite": exact("isfinite", _plain(np.isfinite)),
    "shift_left": exact("shift", lambda p, a, count: xla.shift(a, count, "u", np.left_shift)),
    "shift_right_logical": exact("shift", lambda p, a, count: xla.shift(a, count, "u", np.right_shift)),
    "shift_right_arithmetic": exact("shift", lambda p, a, count: xla.shift(a, count, "i", np.right_shift)),
    "clamp": exact("clamp", lambda p, low, x, high: np.minimum(np.maximum(x, low), high)),
    "round": exact(
        "round", lambda p, x: np.rint(x) if p["rounding_method"] else np.trunc(x + np.copysign(0.5 - 2.0**-54, x))
    ),
    "reduce_max": exact("amax", lambda p, x: x.max(tuple(p["axes"]), initial=xla.extreme(x, -1))),
    "reduce_min": exact("amin", lambda p, x: x.min(tuple(p["axes"]), initial=xla.extreme(x, 1))),
    "reduce_and": exact("all", lambda p, x: np.bitwise_and.reduce(x, tuple(p["axes"]))),
    "reduce_or": exact("any", lambda p, x: np.bitwise_or.reduce(x, tuple(p["axes"]))),
    "reduce_window_max": exact("amax", lambda p, x: np.max(*windows.pooled(p, x, xla.extreme(x, -1)))),
    "reduce_window_min": exact("amin", lambda p, x: np.min(*windows.pooled(p, x, xla.extreme(x, 1)))),
    "cummax": exact("amax", _scan(np.maximum.accumulate)),
    "cummin": exact("amin", _scan(np.minimum.accumulate)),
    "scatter-max": exact("amax", partial(xla.scattered, np.maximum)),
    "scatter-min": exact("amin", partial(xla.scattered, np.minimum)),
    "sort": _sorted,
    "top_k": _top,
    # Movement
    **dict.fromkeys(_IDENTITIES, moving(lambda p, x: x)),
    **dict.fromkeys(("device_put", "optimization_barrier"), moving(lambda p, *each: list(each))),
    **dict.fromkeys(("debug_callback", "debug_print"), lambda e: []),
    **dict.fromkeys(("empty", "empty2"), moving(lambda p: np.zeros(p["result_shape"]))),
    **{name: moving(_plain(getattr(np, name))) for name in ("real", "imag", "conj")},
    "neg": moving(_plain(np.negative)),
    "complex": moving(_plain(complex_of)),
    "bitcast_convert_type": _bits,
    "nextafter": _next,
    "select_n": moving(xla.selected),
    "broadcast_in_dim": moving(xla.broadcast),
    "reshape": moving(
        lambda p, x: (x if p["dimensions"] is None else x.transpose(p["dimensions"])).reshape(p["new_sizes"])
    ),
    "squeeze": moving(lambda p, x: x.squeeze(p["dimensions"])),
    "transpose": moving(lambda p, x: x.transpose(p["permutation"])),
    "rev": moving(lambda p, x: np.flip(x, p["dimensions"])),
    "concatenate": moving(lambda p, *parts: np.concatenate(parts, p["dimension"])),
    "stack": moving(lambda p, *parts: np.stack(parts, p["axis"])),
    "unstack": moving(lambda p, x: list(np.moveaxis(x, p["axis"], 0))),
    "split": moving(lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"])),
    "tile": moving(lambda p, x: np.tile(x, p["reps"])),
    "slice": moving(
        lambda p, x: x[tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim))]
    ),
    "dynamic_slice": moving(lambda p, x, *starts: x[xla.window_at(x.shape, starts, p["slice_sizes"])]),
    "dynamic_update_slice": moving(xla.updated),
    "pad": moving(lambda p, x, value: windows.padded(x, value, p["padding_config"])),
    "gather": moving(xla.gather),
    "scatter": exact("copy", partial(xla.scattered, None), MOVED, has_two_ways=True),
    # Their rules test residuals, which only linalg.py can get at.
    "triangular_solve": hidden("triangular_solve", xla.triangular_solve),
    "cholesky": hidden("cholesky", lambda p, a: np.linalg.cholesky(a) + np.triu(a, 1)),
    "lu": hidden("lu", xla.lu, has_two_ways=True),
    # It has no rule, and XLA builds it from a formula.
    "cbrt": hidden("cbrt", _plain(np.cbrt), is_approximation=True),
}
