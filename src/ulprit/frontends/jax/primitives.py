"""What each primitive of a jaxpr means. A definition takes the noise, the parameters, and the inputs in float64."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
import scipy.special

from ulprit.errors import NoJudgement
from ulprit.frontends.jax import integers, threefry, windows
from ulprit.judging.jitter import numpy_steps as steps
from ulprit.judging.jitter.noise import Noise
from ulprit.numerics.formats import Array, format_of, is_float
from ulprit.verdicts import Kind

Parameters = dict[str, Any]
DEFINITIONS: dict[str, Callable[..., Any]] = {}


def _defines(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda definition: [DEFINITIONS.update(dict.fromkeys(names, definition)), definition][1]  # type: ignore[return-value]


def _quotient(a: Array, b: Array) -> Array:
    """Integers truncate, and XLA gives all ones for a division by zero."""
    if is_float(a):
        return np.asarray(a / b)
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // np.where(b == 0, 1, b).astype(a.dtype))


def _shift(a: Array, count: Array, kind: str, direction: Any) -> Array:
    as_kind = np.dtype(f"{kind}{a.itemsize}")
    return np.asarray(direction(a.astype(as_kind), count.astype(as_kind)), a.dtype)


# By primitive: the name of its rule, and its function.
_ELEMENTWISE: dict[str, tuple[str, Callable[..., Any]]] = {
    **{
        name: (name, getattr(np, name))
        for name in ["add", "exp", "exp2", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
    },
    **{name: (name, getattr(np, name)) for name in ["sqrt", "cbrt", "square", "floor", "ceil", "sign"]},
    **{
        f"a{name}": (f"a{name}", getattr(np, f"arc{name}"))
        for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2"]
    },
    **{name: (name, getattr(scipy.special, name)) for name in ("erf", "erfc", "digamma")},
    "add_any": ("add", np.add),
    "sub": ("sub", np.subtract),
    "mul": ("mul", np.multiply),
    "pow": ("pow", np.power),
    "div": ("div", _quotient),
    "rem": ("fmod", lambda a, b: np.fmod(a, b) if is_float(a) else np.where(b == 0, a, np.fmod(a, b))),
    "neg": ("negative", np.negative),
    "abs": ("absolute", np.abs),
    "conj": ("negative", np.conj),
    "max": ("maximum", np.maximum),
    "min": ("minimum", np.minimum),
    "rsqrt": ("rsqrt", lambda x: 1 / np.sqrt(x)),
    "logistic": ("sigmoid", scipy.special.expit),
    "erf_inv": ("erfinv", scipy.special.erfinv),
    "lgamma": ("lgamma", scipy.special.gammaln),
    "zeta": ("special_zeta", scipy.special.zeta),
    "igamma": ("igamma", scipy.special.gammainc),
    "igammac": ("igammac", scipy.special.gammaincc),
    "bessel_i0e": ("i0e", scipy.special.i0e),
    "bessel_i1e": ("i1e", scipy.special.i1e),
}
for _name, (_rule, _function) in _ELEMENTWISE.items():
    DEFINITIONS[_name] = partial(
        lambda rule, f, noise, p, *args: steps.elementwise(noise, rule, f, args), _rule, _function
    )

_IDENTITIES = "copy", "copy_p", "stop_gradient", "name", "sharding_constraint", "layout_constraint", "reshard", "pvary"
_PLAIN: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "is_finite": np.isfinite,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "real": np.real,
    "imag": np.imag,
    "complex": lambda real, imag: real + 1j * imag,
    "shift_left": partial(_shift, kind="u", direction=np.left_shift),
    "shift_right_logical": partial(_shift, kind="u", direction=np.right_shift),
    "shift_right_arithmetic": partial(_shift, kind="i", direction=np.right_shift),
    "select_n": lambda which, *cases: np.select(
        [which == at for at in range(len(cases))], cases, cases[0].dtype.type(0)
    ),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    **dict.fromkeys(_IDENTITIES, lambda x: x),
    **dict.fromkeys(("device_put", "optimization_barrier"), lambda *each: list(each)),
    **dict.fromkeys(("debug_callback", "debug_print"), lambda *each: []),
}
for _name, _function in _PLAIN.items():
    DEFINITIONS[_name] = partial(lambda function, noise, p, *args: function(*args), _function)


def _window_at(shape: tuple[int, ...], starts: Any, sizes: Any) -> tuple[slice, ...]:
    firsts = [min(max(int(start), 0), whole - size) for start, whole, size in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _broadcast(p: Parameters, x: Array) -> Array:
    new_axes = tuple(axis for axis in range(len(p["shape"])) if axis not in p["broadcast_dimensions"])
    return np.broadcast_to(np.expand_dims(x, new_axes), p["shape"])


def _updated(p: Parameters, x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[_window_at(x.shape, starts, update.shape)] = update
    return result


def _gather(p: Parameters, x: Array, indices: Array) -> Array:
    flat, inside = windows.addressed(x.shape, indices, p["dimension_numbers"], p["slice_sizes"])
    found = x.reshape(-1)[flat]
    if p["mode"].name != "FILL_OR_DROP" or inside.all():
        return found
    if p["fill_value"] is None or threefry.is_threefry(p["fill_value"]):
        raise NoJudgement("it reads beyond an array of random keys", Kind.INCONCLUSIVE)
    return np.where(inside, found, np.asarray(p["fill_value"]).astype(x.dtype))


def pooled(p: Parameters, x: Array, fill: Any) -> tuple[Array, tuple[int, ...]]:
    geometry = [p.get(name, (1,) * x.ndim) for name in ("base_dilation", "window_dilation")]
    view = windows.windows(x, fill, p["window_dimensions"], p["window_strides"], p["padding"], *geometry)
    return view, tuple(range(x.ndim, 2 * x.ndim))


def _extreme(x: Array, sign: int) -> Any:
    return (
        sign * np.inf
        if is_float(x)
        else (sign > 0)
        if x.dtype == bool
        else getattr(np.iinfo(x.dtype), "max" if sign > 0 else "min")
    )


def _scanned(scan: Callable[..., Any], p: Parameters, x: Array) -> Array:
    flip = partial(np.flip, axis=p["axis"]) if p["reverse"] else np.asarray
    return np.asarray(flip(scan(flip(x), p["axis"])))


_MOVING: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": lambda p, x: (x if p["dimensions"] is None else x.transpose(p["dimensions"])).reshape(p["new_sizes"]),
    **dict.fromkeys(("empty", "empty2"), lambda p: np.zeros(p["result_shape"])),
    "squeeze": lambda p, x: x.squeeze(p["dimensions"]),
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "rev": lambda p, x: np.flip(x, p["dimensions"]),
    "concatenate": lambda p, *parts: np.concatenate(parts, p["dimension"]),
    "stack": lambda p, *parts: np.stack(parts, p["axis"]),
    "unstack": lambda p, x: list(np.moveaxis(x, p["axis"], 0)),
    "split": lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "tile": lambda p, x: np.tile(x, p["reps"]),
    "slice": lambda p, x: x[tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim))],
    "dynamic_slice": lambda p, x, *starts: x[_window_at(x.shape, starts, p["slice_sizes"])],
    "dynamic_update_slice": _updated,
    "pad": lambda p, x, value: windows.padded(x, value, p["padding_config"]),
    "gather": _gather,
    "round": lambda p, x: np.rint(x) if p["rounding_method"] else np.trunc(x + np.copysign(0.5 - 2.0**-54, x)),
    "reduce_max": lambda p, x: x.max(tuple(p["axes"]), initial=_extreme(x, -1)),
    "reduce_min": lambda p, x: x.min(tuple(p["axes"]), initial=_extreme(x, 1)),
    "reduce_and": lambda p, x: np.bitwise_and.reduce(x, tuple(p["axes"])),
    "reduce_or": lambda p, x: np.bitwise_or.reduce(x, tuple(p["axes"])),
    "reduce_window_max": lambda p, x: np.max(*pooled(p, x, _extreme(x, -1))),
    "reduce_window_min": lambda p, x: np.min(*pooled(p, x, _extreme(x, 1))),
    "cummax": partial(_scanned, np.maximum.accumulate),
    "cummin": partial(_scanned, np.minimum.accumulate),
}
for _name, _function in {**_MOVING, **integers.DEFINITIONS, **threefry.DEFINITIONS}.items():
    DEFINITIONS[_name] = partial(lambda function, noise, p, *args: function(p, *args), _function)


# These leave every bit of an element as it is, even where subnormal numbers are flushed.
MOVES = frozenset(name for name in _MOVING if not name.startswith(("round", "reduce", "cum"))).union(
    _IDENTITIES,
    ("device_put", "optimization_barrier", "select_n", "scatter", "top_k", "bitcast_convert_type"),
    ("real", "imag", "complex", "neg", "conj", "lt_to", "le_to", "eq_to"),
)


def _dot(p: Parameters, a: Array, b: Array) -> Array:
    (a_summed, b_summed), (a_batch, b_batch) = p["dimension_numbers"]
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_summed, *b_batch)]
    batch, rows, terms = ([a.shape[axis] for axis in axes] for axes in (a_batch, a_free, a_summed))
    columns = [b.shape[axis] for axis in b_free]
    left = a.transpose([*a_batch, *a_free, *a_summed]).reshape([math.prod(each) for each in (batch, rows, terms)])
    right = b.transpose([*b_batch, *b_summed, *b_free]).reshape([math.prod(each) for each in (batch, terms, columns)])
    if not is_float(a) and p["preferred_element_type"] is not None:
        left = steps.wide(left.astype(p["preferred_element_type"]))
    return np.asarray(left @ right).reshape([*batch, *rows, *columns])


_MULTILINEAR: dict[str, Callable[..., Any]] = {
    "dot_general": _dot,
    "conv_general_dilated": lambda p, x, w: windows.convolution(x, w, p),
    "reduce_sum": lambda p, x: x.sum(tuple(p["axes"])),
    "cumsum": partial(_scanned, np.cumsum),
    "reduce_window_sum": lambda p, x: np.sum(*pooled(p, x, 0)),
}
for _name, _function in _MULTILINEAR.items():
    DEFINITIONS[_name] = partial(lambda f, noise, p, *args: steps.multilinear(noise, partial(f, p), args), _function)


def _triangular_solve(p: Parameters, a: Array, b: Array) -> Array:
    a = np.tril(a) if p["lower"] else np.triu(a)
    a = np.where(np.eye(a.shape[-1], dtype=bool), 1, a) if p["unit_diagonal"] else a
    a = a.conj() if p["conjugate_a"] else a
    a = a.swapaxes(-1, -2) if p["transpose_a"] == p["left_side"] else a
    return np.linalg.solve(a, b) if p["left_side"] else np.linalg.solve(a, b.swapaxes(-1, -2)).swapaxes(-1, -2)


def _lu(a: Array) -> tuple[Array, Array, Array]:
    packed, pivots = scipy.linalg.lu_factor(a, check_finite=False)
    order = np.arange(len(a))
    for row, other in enumerate(pivots):
        order[[row, other]] = order[[other, row]]
    return packed, pivots, order


def _fft(p: Parameters, x: Array) -> Array:
    transform = getattr(np.fft, f"{p['fft_type'].name.lower()}n")
    return np.asarray(transform(x, p["fft_lengths"], range(-len(p["fft_lengths"]), 0)))


_WITHOUT_A_RULE: dict[str, Callable[..., Any]] = {
    "fft": _fft,
    "triangular_solve": _triangular_solve,
    "cholesky": lambda p, a: np.linalg.cholesky(a),
    "lu": lambda p, a: np.vectorize(_lu, signature="(m,n)->(m,n),(k),(m)")(a),
    "cumlogsumexp": partial(_scanned, np.logaddexp.accumulate),
    "polygamma": lambda p, n, x: scipy.special.polygamma(np.rint(n), x),
    "regularized_incomplete_beta": lambda p, a, b, x: scipy.special.betainc(a, b, x),
}
for _name, _function in _WITHOUT_A_RULE.items():
    DEFINITIONS[_name] = partial(lambda f, noise, p, *args: steps.hidden(noise, partial(f, p), args), _function)


@_defines("integer_pow")
def _integer_power(noise: Noise, p: Parameters, x: Array) -> Any:
    return steps.product(noise, x ** (float(p["y"]) if is_float(x) else p["y"]), abs(p["y"]) + 1)


@_defines("reduce_prod")
def _product(noise: Noise, p: Parameters, x: Array) -> Any:
    return steps.product(noise, x.prod(tuple(p["axes"])), math.prod(x.shape[axis] for axis in p["axes"]))


@_defines("cumprod")
def _running_product(noise: Noise, p: Parameters, x: Array) -> Any:
    return steps.product(noise, _scanned(np.cumprod, p, x), x.shape[p["axis"]])


@_defines("convert_element_type")
def _converted(noise: Noise, p: Parameters, x: Array) -> Any:
    """A float saturates on its way to an integer."""
    dtype = np.dtype(p["new_dtype"])
    if (own := format_of(dtype)) is None:
        if is_float(x) and dtype.kind != "b":
            limits, x = np.iinfo(dtype.name), np.nan_to_num(x.real)
            inside = np.clip(x, limits.min, np.nextafter(limits.max + 1.0, 0)).astype(dtype)
            return np.where(x >= limits.max, dtype.type(limits.max), inside)
        return x.astype(dtype)
    values = x.astype(np.complex128) if dtype.kind == "c" else x.real.astype(np.float64)
    if p["source_bits"] <= own.bits:
        return values
    return noise.step(values, np.where(own.holds(values), 0, noise.arithmetic().step * np.abs(values)))


@_defines("iota")
def _iota(noise: Noise, p: Parameters) -> Any:
    counts = _broadcast(
        {"shape": p["shape"], "broadcast_dimensions": [p["dimension"]]}, np.arange(p["shape"][p["dimension"]])
    )
    return _converted(noise, {"new_dtype": p["dtype"], "source_bits": counts.size.bit_length()}, counts)


@_defines("bitcast_convert_type")
def _bits(noise: Noise, p: Parameters, x: Array) -> Any:
    return np.ascontiguousarray(x.astype(p["source_dtype"]))[..., None].view(p["new_dtype"]).reshape(p["result_shape"])


@_defines("argmax", "argmin")
def _position(noise: Noise, p: Parameters, x: Array) -> Any:
    return getattr(np, p["primitive"])(noise.untied(x), p["axes"][0])


@_defines("sort")
def _sorted(noise: Noise, p: Parameters, *operands: Array) -> Any:
    order = np.lexsort([noise.untied(each) for each in operands[: p["num_keys"]][::-1]], p["dimension"])
    return [np.take_along_axis(each, order, p["dimension"]) for each in operands]


def _in_total_order(noise: Noise, x: Array) -> Array:
    """Integers that rank −NaN < −∞ < −0 < 0 < ∞ < NaN. Which sign a computed NaN has is up to the device."""
    if not is_float(x):
        return x
    x = np.where(np.isnan(x), np.copysign(np.nan, noise.gain if noise.is_amplified else x), x)
    bits = x.view(np.int64)
    return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)


@_defines("lt_to", "le_to", "eq_to")
def _totally_compared(noise: Noise, p: Parameters, a: Array, b: Array) -> Any:
    return getattr(operator, p["primitive"][:2])(_in_total_order(noise, a), _in_total_order(noise, b))


@_defines("top_k")
def _top(noise: Noise, p: Parameters, x: Array) -> Any:
    axis = p.get("axis", -1)
    rising = np.argsort(np.flip(_in_total_order(noise, noise.untied(x)), axis), axis, kind="stable")
    order = np.take(x.shape[axis] - 1 - np.flip(rising, axis), range(p["k"]), axis)
    return [np.take_along_axis(x, order, axis), order]


@_defines("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(noise: Noise, p: Parameters, x: Array, indices: Array, updates: Array) -> Any:
    """Where plain updates collide, any of them may win."""
    flat, inside = windows.scattered(x.shape, indices, updates.shape, p["dimension_numbers"])
    inside, kind = inside | (p["mode"].name == "CLIP"), p["primitive"].partition("-")[2]
    places, values, result = flat[inside], updates[inside], x.reshape(-1).copy()
    if kind in ("add", "sub"):
        return _added_at(noise, x, places, values if kind == "add" else -values)
    if kind:
        {"mul": np.multiply, "min": np.minimum, "max": np.maximum}[kind].at(result, places, values)
        return steps.product(noise, result.reshape(x.shape), places.size) if kind == "mul" else result.reshape(x.shape)
    order = slice(None, None, -1 if noise.is_amplified and noise.gain > 0 else 1)
    result[places[order]] = values[order]
    return result.reshape(x.shape)


def _added_at(noise: Noise, x: Array, places: Array, values: Array) -> Any:
    def add_up(terms: Array) -> Array:
        result = terms[: x.size].copy()
        np.add.at(result, places, terms[x.size :])
        return result.reshape(x.shape)

    return steps.multilinear(noise, add_up, [np.concatenate([x.reshape(-1), values])])


@_defines("select_and_scatter_add")
def _pooling_gradient(noise: Noise, p: Parameters, above: Array, x: Array) -> Any:
    signed = noise.untied(x) * (1 if p["select_prim"].name == "ge" else -1)
    values, places = (
        pooled(p, *each)[0].reshape(above.size, -1)
        for each in ((signed, -np.inf), (np.arange(x.size).reshape(x.shape), -1))
    )
    rows, chosen = np.arange(above.size), np.zeros(above.size, int)
    for at in range(1, values.shape[1]):  # NaN neither wins nor keeps its place
        chosen = np.where((values[rows, chosen] >= values[:, at]) | (places[:, at] < 0), chosen, at)
        chosen = np.where(places[rows, chosen] < 0, at, chosen)
    is_inside = places[rows, chosen] >= 0
    return _added_at(noise, np.zeros(x.shape), places[rows, chosen][is_inside], above.reshape(-1)[is_inside])
