"""Reductions that round nothing: extremes and their places, truth values and counts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.formats import Array, is_float, widen
from ulprit.numerics.sums import Axes, axes_of
from ulprit.rules.reductions.totals import positions
from ulprit.rules.rule import Outputs, rule


def _ordered(x: Array) -> Array:
    """The same values in a type whose NaN NumPy's reductions propagate."""
    return x.astype(np.float32) if is_float(x) and x.itemsize < 4 else x


def _picked(rows: Array, index: Array, axis: int) -> Array:
    return np.take_along_axis(rows, np.clip(index, 0, max(rows.shape[axis] - 1, 0)), axis)


@dataclass(frozen=True)
class Extreme:
    """The maximum or the minimum. NaN wins over every number."""

    pick: np.ufunc
    first_place: Any

    def value(self, x: Array, dim: Axes = None, keepdim: bool = False) -> Array:
        return np.asarray(self.pick.reduce(_ordered(x), axes_of(x.ndim, dim), keepdims=keepdim))

    def place(self, x: Array, dim: int | None, keepdim: bool, *, got: Outputs) -> Array:
        """The first of equal extremes, as documented, but any of several NaNs."""
        rows, axis = (_ordered(x).reshape(-1), 0) if dim is None or not x.ndim else (_ordered(x), dim)
        first = self.first_place(rows, axis, keepdims=True)
        if got[-1].size == first.size:
            claimed = np.clip(got[-1].reshape(first.shape), 0, rows.shape[axis] - 1)
            first = np.where(np.isnan(_picked(rows, claimed, axis)), claimed, first)
        along = axes_of(x.ndim, dim)
        first = first.reshape([1 if axis in along else length for axis, length in enumerate(x.shape)])
        return np.asarray(first if keepdim else first.squeeze(along))

    def value_and_place(self, x: Array, dim: int, keepdim: bool, *, got: Outputs) -> tuple[Array, Array]:
        return self.value(x, dim, keepdim), self.place(x, dim, keepdim, got=got)

    def scan(self, x: Array, dim: int, *, got: Outputs) -> tuple[Array, Array]:
        """Ties are unspecified: any place so far that holds the running extreme is right."""
        rows = np.atleast_1d(_ordered(x))
        values, here = self.pick.accumulate(rows, dim), positions(rows, dim)
        places = np.maximum.accumulate(np.where((rows == values) | np.isnan(rows), here, 0), dim)
        if got[1].shape == x.shape:
            claimed = got[1].reshape(rows.shape)
            there = _picked(rows, claimed, dim)
            places = np.where(
                (claimed >= 0) & (claimed <= here) & ((there == values) | np.isnan(there)), claimed, places
            )
        return values.reshape(x.shape), places.reshape(x.shape)

    def scan_into(self, x: Array, values: Array, places: Array, dim: int, *, got: Outputs) -> tuple[Array, Array]:
        return self.scan(x, dim, got=got)


MAXIMUM, MINIMUM = Extreme(np.maximum, np.argmax), Extreme(np.minimum, np.argmin)

for _name, _extreme in (("max", MAXIMUM), ("min", MINIMUM)):
    rule(f"{_name}.default", f"a{_name}")(_extreme.value)
    rule(f"{_name}.dim")(_extreme.value_and_place)
    rule(f"arg{_name}")(_extreme.place)
    rule(f"cum{_name}")(_extreme.scan)
    rule(f"_cum{_name}_helper")(_extreme.scan_into)
rule("_foreach_max")(MAXIMUM.value)


@rule("aminmax", "_aminmax")
def aminmax(x: Array, dim: int | None = None, keepdim: bool = False) -> tuple[Array, Array]:
    return MINIMUM.value(x, dim, keepdim), MAXIMUM.value(x, dim, keepdim)


def _listed_axes(x: Array, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """Unlike other reductions, `all` and `any` take an empty list to mean no axis."""
    return () if dim == [] else axes_of(x.ndim, dim)


@rule("all", "_is_all_true")
def all_(x: Array, dim: Axes = None, keepdim: bool = False) -> Array:
    return np.asarray(np.all(x != 0, _listed_axes(x, dim), keepdims=keepdim))


@rule("any", "_is_any_true")
def any_(x: Array, dim: Axes = None, keepdim: bool = False) -> Array:
    return np.asarray(np.any(x != 0, _listed_axes(x, dim), keepdims=keepdim))


@rule("count_nonzero")
def count_nonzero(x: Array, dim: Axes) -> Array:
    return np.asarray(np.sum(x != 0, axes_of(x.ndim, dim)))


@rule("hash_tensor")
def hash_tensor(x: Array, dim: Axes, *, keepdim: bool, mode: int) -> Array:
    """The exclusive or of the elements' bits, each widened to 64."""
    if mode != 0 or np.isnan(x).any():
        raise NoJudgement("only the exclusive-or hash of numbers is defined")
    hashes = np.asarray(np.bitwise_xor.reduce(widen(x).view(np.uint64), axes_of(x.ndim, dim), keepdims=True))
    return hashes if keepdim else hashes.squeeze(axes_of(x.ndim, dim))
