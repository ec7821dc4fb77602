"""Rows that are sent to the same place, and what they add up to."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from scipy import sparse

from ulprit.numerics.arithmetic import Sums, arithmetic
from ulprit.numerics.ball import COMPLEX_PRODUCT_STEPS, Ball, ball, rounded
from ulprit.numerics.bits import same_bits
from ulprit.numerics.comparison import measure
from ulprit.numerics.formats import Array, format_of
from ulprit.numerics.sums import accumulate
from ulprit.rules.movement.conversion import require_shape, same
from ulprit.rules.rule import Property

Updated: TypeAlias = "Ball | Array | tuple[Array, Property]"

LARGE_TABLE = 2**16  # chosen: elements; a smaller table is cheap to widen whole


@dataclass(frozen=True)
class Groups:
    """Row i of an array belongs to group `labels[i]`, one of `count`. Results have a row for each group."""

    labels: Array
    count: int

    @cached_property
    def _sizes(self) -> Array:
        return np.bincount(self.labels, minlength=self.count)

    def sizes(self, ndim: int) -> Array:
        return self._sizes.reshape(self.count, *[1] * (ndim - 1))

    def add_up(self, rows: Array) -> Array:
        length = self.labels.size
        members = sparse.csc_array(
            (np.ones(length, np.int64), self.labels, np.arange(length + 1)), (self.count, length)
        )
        flat = rows.reshape(length, math.prod(rows.shape[1:]))
        return np.asarray(members @ flat).reshape(self.count, *rows.shape[1:])

    def fold(self, combine: np.ufunc, rows: Array, empty: complex) -> Array:
        result = np.full((self.count, *rows.shape[1:]), empty, rows.dtype)
        used = self._sizes > 0
        if used.any():
            starts = (np.cumsum(self._sizes) - self._sizes)[used]
            result[used] = combine.reduceat(rows[np.argsort(self.labels, kind="stable")], starts)
        return result

    def total(self, rows: Ball, in_place: bool = True) -> Ball:
        """Where an op scales its terms, the witness has no integers to add, and Wilkinson's n·u·Σ|t| applies."""
        terms, current = self.sizes(rows.ndim), arithmetic()
        result = accumulate(self.add_up, rows, terms, in_place)
        if in_place and current.sums is Sums.WITNESS and current.is_narrow and np.any(rows.value != rows.value.round()):
            result = result.widened(terms * current.step * self.add_up(rows.magnitude))
        return result

    def product(self, rows: Ball) -> Ball:
        """n factors in any order err by (1 + ε)ⁿ − 1 of the product, where ε is one step and a factor's own error.

        A partial product may underflow, and that loss is then multiplied by at most Π max(|t|, 1).
        """
        value = self.fold(np.multiply, rows.value, 1)
        if rows.is_integer:
            return Ball(value)
        current, terms = arithmetic(), self.sizes(rows.ndim)
        step = current.step * (COMPLEX_PRODUCT_STEPS if rows.is_complex else 1)
        own = np.where(rows.radii > 0, rows.radii / rows.magnitude, 0.0)
        growth = self.fold(np.multiply, np.maximum(rows.magnitude, 1), 1)
        error = np.abs(value) * np.expm1(self.add_up(step + own)) + terms * current.underflow * growth
        return rounded(value, error, []).unbounded(current.overflows & (growth > current.steps.largest))


@dataclass(frozen=True)
class Targets:
    """Where a scatter sends its source rows: row i goes to `coordinates[k][i]` on `axes[k]`, for each k."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    coordinates: tuple[Array, ...]

    def _rows(self, array: Array) -> Array:
        return np.moveaxis(np.atleast_1d(array), self.axes, range(len(self.axes)))

    @cached_property
    def _distinct(self) -> tuple[tuple[Array, ...], Groups]:
        sizes = [(self.shape or (1,))[axis] for axis in self.axes]
        slots, labels = np.unique(np.ravel_multi_index(self.coordinates, sizes, "wrap"), return_inverse=True)
        return np.unravel_index(slots, sizes), Groups(labels, slots.size)

    @property
    def groups(self) -> Groups:
        """The source rows, grouped by the row that they go to."""
        return self._distinct[1]

    def touched(self, array: Array) -> Array:
        """One row for each group."""
        return self._rows(array)[self._distinct[0]]

    def _patched(self, x: Array, rows: Array) -> Array:
        result = x.copy()
        self._rows(result)[self._distinct[0]] = rows
        return result

    def mask(self) -> Array:
        result = np.zeros(self.shape, bool)
        self._rows(result)[self.coordinates] = True
        return result

    def overwritten(self, x: Array, rows: Array, got: Array) -> Array:
        """Of the values that are sent to one element, any one may stay."""
        require_shape(got, self.shape)
        result = x.copy()
        self._rows(result)[self.coordinates] = rows
        if result.dtype != got.dtype or same_bits(result, got):
            return result
        is_offered = self.groups.add_up(same(self._rows(got)[self.coordinates], rows)) > 0
        return self._patched(result, np.where(is_offered, self.touched(got), self.touched(result)))

    def updated(self, x: Array, rows: Ball | Array, got: Array) -> Updated:
        """`x` with new touched rows. A large table that passes is never widened: its other rows keep every bit."""
        require_shape(got, self.shape)
        if not isinstance(rows, Ball) or rows.is_integer:
            return self._patched(x, (rows.value if isinstance(rows, Ball) else rows).astype(x.dtype))
        # A float64 reference run for a narrower op needs the ball itself.
        if x.size > max(LARGE_TABLE, 2 * rows.size) and format_of(got.dtype) == arithmetic().storage:
            stored = self.touched(got)
            if not measure("", stored, rows).wrong.any():
                return self._patched(x, stored), Property("the updated elements", stored, rows)
        whole = ball(x)
        return Ball(self._patched(whole.value, rows.value), self._patched(whole.radii, rows.radii))
