"""What XLA's own ops compute, in NumPy and with no word on rounding. Most take the parameters first."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg

from ulprit.errors import NoJudgement
from ulprit.frontends.jax import threefry, windows
from ulprit.numerics.formats import Array, is_float
from ulprit.rules.linalg.matrices import row_order
from ulprit.rules.maps import in_float64
from ulprit.verdicts import Kind

Parameters = dict[str, Any]


def quotient(a: Array, b: Array) -> Array:
    """Integers truncate, and XLA gives all ones for a division by zero."""
    if is_float(a):
        return np.asarray(a / b)
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // np.where(b == 0, 1, b).astype(a.dtype))


def shift(a: Array, count: Array, kind: str, direction: Any) -> Array:
    as_kind = np.dtype(f"{kind}{a.itemsize}")
    return np.asarray(direction(a.astype(as_kind), count.astype(as_kind)), a.dtype)


def window_at(shape: tuple[int, ...], starts: Any, sizes: Any) -> tuple[slice, ...]:
    firsts = [min(max(int(start), 0), whole - size) for start, whole, size in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def broadcast(p: Parameters, x: Array) -> Array:
    new_axes = tuple(axis for axis in range(len(p["shape"])) if axis not in p["broadcast_dimensions"])
    return np.broadcast_to(np.expand_dims(x, new_axes), p["shape"])


def updated(p: Parameters, x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[window_at(x.shape, starts, update.shape)] = update
    return result


def gather(p: Parameters, x: Array, indices: Array) -> Array:
    flat, inside = windows.addressed(x.shape, indices, p["dimension_numbers"], p["slice_sizes"])
    found = x.reshape(-1)[flat]
    if p["mode"].name != "FILL_OR_DROP" or inside.all():
        return found
    if p["fill_value"] is None or threefry.is_threefry(p["fill_value"]):
        raise NoJudgement("it reads beyond an array of random keys", Kind.INCONCLUSIVE)
    return np.where(inside, found, np.asarray(p["fill_value"]).astype(x.dtype))


def extreme(x: Array, sign: int) -> Any:
    return (
        sign * np.inf
        if is_float(x)
        else (sign > 0)
        if x.dtype == bool
        else getattr(np.iinfo(x.dtype), "max" if sign > 0 else "min")
    )


def scanned(scan: Callable[..., Any], p: Parameters, x: Array) -> Array:
    flip = partial(np.flip, axis=p["axis"]) if p["reverse"] else np.asarray
    return np.asarray(flip(scan(flip(x), p["axis"])))


def dot(p: Parameters, a: Array, b: Array) -> Array:
    (a_summed, b_summed), (a_batch, b_batch) = p["dimension_numbers"]
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_summed, *b_batch)]
    batch, rows, terms = ([a.shape[axis] for axis in axes] for axes in (a_batch, a_free, a_summed))
    columns = [b.shape[axis] for axis in b_free]
    left = a.transpose([*a_batch, *a_free, *a_summed]).reshape([math.prod(each) for each in (batch, rows, terms)])
    right = b.transpose([*b_batch, *b_summed, *b_free]).reshape([math.prod(each) for each in (batch, terms, columns)])
    if not is_float(a) and p["preferred_element_type"] is not None:
        left = in_float64(left.astype(p["preferred_element_type"]))
    return np.asarray(left @ right).reshape([*batch, *rows, *columns])


def triangular_solve(p: Parameters, a: Array, b: Array) -> Array:
    """By substitution, since elimination would spread a NaN further."""
    options = {"trans": int(p["transpose_a"] == p["left_side"]), "lower": p["lower"], "check_finite": False}
    solve = partial(scipy.linalg.solve_triangular, unit_diagonal=p["unit_diagonal"], **options)
    each = np.vectorize(solve, [np.result_type(a, b)], signature="(n,n),(n,k)->(n,k)")
    a = a.conj() if p["conjugate_a"] else a
    return np.asarray(each(a, b) if p["left_side"] else each(a, b.swapaxes(-1, -2)).swapaxes(-1, -2))


def _lu(way: float, a: Array) -> tuple[Array, Array, Array]:
    """Either way, the rows are weighted just enough for the first or the last of equal pivots to win."""
    if way and not np.isfinite(a).all():  # any pivot may be taken, so all of this result has to depend on the way
        return (
            np.full_like(a, way),
            np.full(min(a.shape), (len(a) - 1) * (way > 0)),
            np.arange(len(a))[:: 1 if way > 0 else -1],
        )
    weights = 1 + way * 2.0**-40 * np.arange(len(a))[:, None]
    packed, pivots = scipy.linalg.lu_factor(a * weights if way else a, check_finite=False)
    order = row_order(pivots + 1, len(a))
    columns = np.where(np.tri(len(a), a.shape[1], -1), np.resize(weights[order], a.shape[1]), 1)
    return packed / weights[order] * columns if way else packed, pivots, order


def fft(p: Parameters, x: Array) -> Array:
    transform = getattr(np.fft, f"{p['fft_type'].name.lower()}n")
    return np.asarray(transform(x, p["fft_lengths"], range(-len(p["fft_lengths"]), 0)))


def lu(p: Parameters, a: Array, way: float) -> Any:
    return np.vectorize(partial(_lu, way), signature="(m,n)->(m,n),(k),(m)")(a)


def selected(p: Parameters, which: Array, *cases: Array) -> Array:
    """JAX looks for the case by bisection, so a number out of range takes the nearest."""
    return np.asarray(np.select([which <= at for at in range(len(cases))], cases, cases[-1]))


def to_integers(p: Parameters, x: Array) -> Array:
    """A float saturates."""
    dtype = np.dtype(p["new_dtype"])
    if not is_float(x) or dtype.kind == "b":
        return x.astype(dtype)
    limits, x = np.iinfo(dtype.name), np.nan_to_num(x.real)
    inside = np.clip(x, limits.min, np.nextafter(limits.max + 1.0, 0)).astype(dtype)
    return np.where(x >= limits.max, dtype.type(limits.max), inside)


def iota(p: Parameters) -> Array:
    counts = np.arange(p["shape"][p["dimension"]], dtype=in_float64(np.zeros((), p["dtype"])).dtype)
    return broadcast({**p, "broadcast_dimensions": [p["dimension"]]}, counts)


def in_total_order(x: Array, way: float) -> Array:
    """Integers that rank −NaN < −∞ < −0 < 0 < ∞ < NaN. Which sign a computed NaN has is up to the device."""
    if not is_float(x):
        return x
    bits = np.where(np.isnan(x), np.copysign(np.nan, way or x), x).view(np.int64)
    return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)


def top_places(p: Parameters, x: Array, way: float) -> Array:
    axis = p.get("axis", -1)
    rising = np.argsort(np.flip(in_total_order(x, way), axis), axis, kind="stable")
    return np.take(x.shape[axis] - 1 - np.flip(rising, axis), range(p["k"]), axis)


def targets(shape: tuple[int, ...], p: Parameters, indices: Array) -> Array:
    """The flat position that each update of this shape goes to, or −1 for one that is dropped."""
    flat, inside = windows.scattered(p["result_shape"], indices, shape, p["dimension_numbers"])
    return np.where(inside | (p["mode"].name == "CLIP"), flat, -1)


def scattered(combine: Any, p: Parameters, x: Array, indices: Array, updates: Array, way: float = 0.0) -> Array:
    """Without a ufunc to combine them, any of the updates that collide may win."""
    flat, result = targets(updates.shape, p, indices), x.reshape(-1).copy()
    places, values = flat[flat >= 0], updates[flat >= 0]
    if combine is not None:
        combine.at(result, places, values)
    else:
        result[places[:: -1 if way > 0 else 1]] = values[:: -1 if way > 0 else 1]
    return result.reshape(x.shape)


def added_at(p: Parameters, terms: Array, places: Array) -> Array:
    """The sum at each place of the result. Terms at −1 are dropped."""
    result = np.zeros(math.prod(p["result_shape"]), terms.dtype)
    np.add.at(result, places[places >= 0], terms[places >= 0])
    return result.reshape(p["result_shape"])


def selected_places(p: Parameters, x: Array) -> Array:
    """The flat position of the element that each window selects, or −1."""
    signed = x * (1 if p["select_prim"].name == "ge" else -1)
    values, places = (
        windows.pooled(p, *each)[0] for each in ((signed, -np.inf), (np.arange(x.size).reshape(x.shape), -1))
    )
    shape = values.shape[: x.ndim]
    values, places = (each.reshape(math.prod(shape), -1) for each in (values, places))
    rows, chosen = np.arange(len(values)), np.zeros(len(values), int)
    for at in range(1, values.shape[1]):  # NaN neither wins nor keeps its place
        chosen = np.where((values[rows, chosen] >= values[:, at]) | (places[:, at] < 0), chosen, at)
        chosen = np.where(places[rows, chosen] < 0, at, chosen)
    return places[rows, chosen].reshape(shape)
