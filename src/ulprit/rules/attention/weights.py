"""Attention weights with their errors, and the sums that they weight.

A ball would add up the worst case over all keys, which in 16 bits hides the loss of a key. So errors come in two
kinds here. Drift may have one sign for all keys, and adds up linearly. Scatter comes from roundings to 16 bits
that are independent from key to key, and adds up in squares.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from ulprit.numerics.arithmetic import Arithmetic, Sums, arithmetic, shortcut
from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import BFLOAT16, FLOAT32, Array
from ulprit.numerics.sums import BAND_WIDTH, FEW_TERMS, accumulation_error, order_decides
from ulprit.verdicts import Cause

Index: TypeAlias = "tuple[Array | slice, ...] | slice"

EXP_ULPS = 20  # exp_u20, the vectorised exponential of PyTorch's CPU kernels; CUDA's exp2 has 2
# Kernels for 16-bit data may use a cubic polynomial (PyTorch's fexp_u20). This is its error of 1.1e-4, rounded up.
CUBIC_EXP_ERROR = 2.0**-13
# chosen: a witness's mismatch is taken as proof, and with random signs Hoeffding's inequality leaves 2·exp(−18) here.
WITNESS_WIDTH = 6
# chosen: the fewest rows that a backward kernel is taken to handle between additions into its output.
SMALLEST_TILE = 32


@dataclass(frozen=True)
class Kernel:
    """How a fused kernel computes, under the current arithmetic."""

    assumed: Arithmetic

    @cached_property
    def wide(self) -> Arithmetic:
        """Scores, exponentials and sums are kept in float32 or wider."""
        return replace(self.assumed, steps=FLOAT32) if self.assumed.is_narrow else self.assumed

    @property
    def is_witness(self) -> bool:
        return self.assumed.sums is Sums.WITNESS

    @property
    def has_short_data(self) -> bool:
        return self.assumed.storage.bits < FLOAT32.bits

    @property
    def cast(self) -> float:
        """The relative error of a weight that is cast to the data's format for the matrix unit."""
        if self.assumed.inner_operands is not None and not self.has_short_data:
            return 2 * self.assumed.inner_operands.u  # it may be truncated
        return self.assumed.storage.u + CUBIC_EXP_ERROR if self.has_short_data else 0.0

    @property
    def cut(self) -> float:
        """The relative error of a product whose factors are both truncated by the matrix unit."""
        return 0.0 if self.assumed.operands is None else 4 * self.assumed.operands.u

    @property
    def narrow_rounding(self) -> float:
        """The unit roundoff of intermediate results that may be kept in 16 bits."""
        return self.assumed.steps.u if self.assumed.is_narrow else 0.0

    @cached_property
    def score_rounding(self) -> float:
        """The same for scores. The exponential turns their absolute error into a relative one, which costs bits."""
        is_taken = self.assumed.is_narrow and (
            self.is_witness or shortcut("it rounds its scores or scaled queries to 16 bits", Cause.INTERMEDIATES)
        )
        return self.narrow_rounding if is_taken else 0.0

    @property
    def smallest_weight(self) -> float:
        """Weights below this may be lost: float32 exponentials flush, and the cast underflows."""
        storage = self.assumed.storage
        cast = storage.smallest_normal if self.assumed.flushes else storage.smallest
        return max(cast, self.wide.steps.smallest_normal)

    def dot_products(self, a: Array, b: Array, rounding: float) -> Weights:
        """s = a·bᵀ. Rounding one factor, the product and a scaled product gives scatter rounding²·(Σa²b² + 2·s²)."""
        b = np.swapaxes(b, -1, -2)
        value = a @ b

        def power_sum(power: int) -> Array:
            return np.asarray(np.abs(a) ** power @ np.abs(b) ** power)

        with self.wide.applied():
            drift = accumulation_error(a.shape[-1], value, power_sum) + 2 * self.wide.step * np.abs(value)
        if self.cut:
            drift += self.cut * power_sum(1)
        if self.assumed.overflows:
            drift[np.abs(value) > self.assumed.steps.largest] = np.inf
        if np.any(undecided := order_decides(value, np.matmul, a, b)):
            value[undecided], drift[undecided] = 0.0, np.inf
        return Weights(value, drift, rounding**2 * (power_sum(2) + 2 * value**2) if rounding else None)


@dataclass(frozen=True)
class Weights:
    """Values, a bound on their drift, and the square of their scatter."""

    value: Array
    drift: Array
    scatter: Array | None = None

    def transposed(self) -> Weights:
        value, drift = np.swapaxes(self.value, -1, -2), np.swapaxes(self.drift, -1, -2)
        return Weights(value, drift, None if self.scatter is None else np.swapaxes(self.scatter, -1, -2))

    def times(self, factors: Array) -> Weights:
        """Those of dropout. An unbounded weight stays so, since it may be NaN."""
        drift = np.where(np.isinf(self.drift), np.inf, self.drift * factors)
        return Weights(self.value * factors, drift, None if self.scatter is None else self.scatter * np.square(factors))

    def as_ball(self) -> Ball:
        spread = 0.0 if self.scatter is None else BAND_WIDTH * np.sqrt(self.scatter)
        return Ball(self.value).widened(self.drift + spread)


class WeightedSum:
    """Σ w·x over the last axis of the weights, gathered block by block.

    Radius: Σ drift·|x| + 4·√Σ scatter·x² + the error of the sum + the error of casting the weights. With cast error
    u, that is u·Σ|w·x| at worst. Typically it is u·(4·√Σw²x² + |S|), which holds unless many terms are identical.

    Under dropout the weights hold a `gain` of 1/(1 − p). A kernel may cast them without it, so that `gain` times as
    much is lost where they underflow.
    """

    def __init__(self, kernel: Kernel, shape: tuple[int, ...], gain: float = 1.0) -> None:
        self._kernel, self._gain = kernel, gain
        self._value, self._sizes, self._squares, self._drift, self._scatter = np.zeros((5, *shape))
        self._spoiled, self._undefined = np.zeros((2, *shape), bool)

    def add(self, place: Index, weights: Weights, x: Array, seen: Array) -> None:
        """`seen` marks the weights that no mask hides. A NaN there must show; elsewhere it may, through 0·NaN."""
        w, drift, scatter = weights.value, weights.drift, weights.scatter
        if not np.isfinite(np.sum(drift) + np.sum(w) + np.sum(x)):
            usable = np.isfinite(w) & np.isfinite(drift)
            self._spoiled[place] |= ~usable.all(-1, keepdims=True) | ~np.isfinite(x).all(-2, keepdims=True)
            counts = seen & (w != 0)
            self._undefined[place] |= (np.isnan(w) & seen).any(-1, keepdims=True) | (counts @ (1.0 * np.isnan(x)) > 0)
            w, drift, x = np.where(usable, w, 0.0), np.where(usable, drift, 0.0), np.where(np.isfinite(x), x, 0.0)
            scatter = None if scatter is None else np.where(usable, scatter, 0.0)
        size, x_size, x_squared = np.abs(w), np.abs(x), np.square(x)
        if self._kernel.assumed.overflows:
            self._spoiled[place] |= (size > self._kernel.assumed.storage.largest).any(-1, keepdims=True)
        self._value[place] += w @ x
        self._sizes[place] += size @ x_size
        self._squares[place] += np.square(w) @ x_squared
        self._drift[place] += (drift + np.minimum(size, self._gain * self._kernel.smallest_weight)) @ x_size
        if self._kernel.assumed.flushes:  # a subnormal x may count as zero, which loses its whole term
            self._drift[place] += size @ np.where(x_size < self._kernel.assumed.storage.smallest_normal, x_size, 0.0)
        if scatter is not None:
            self._scatter[place] += scatter @ x_squared

    def finish(
        self, terms: int, groups: int = 1, in_place: bool = False, inexact: Array | bool = True, recast: bool = False
    ) -> Ball:
        """The sum, with every `groups` neighbours along the first axis added together.

        `in_place` kernels add each tile's share into the output, which rounds the running sums. In the witness, which
        has to tolerate any matrix unit, `inexact` marks the sums whose weights may not fit into bfloat16.

        The memory-efficient kernel casts the gain too, and multiplies the cast weights by it. Where they are so
        `recast`, the casts' term counts twice, and the gain's rounding, which all terms share, adds u·|S|.
        """
        kernel = self._kernel

        def merged(array: Array) -> Array:
            return np.asarray(array.reshape(len(array) // groups, groups, *array.shape[1:]).sum(1))

        value, sizes, squares = merged(self._value), merged(self._sizes), merged(self._squares)
        width, usual_size = WITNESS_WIDTH if kernel.is_witness else BAND_WIDTH, np.sqrt(squares)
        cast_share = sizes
        if kernel.assumed.sums in (Sums.TYPICAL, Sums.WITNESS):
            cast_share = np.minimum(sizes, width * usual_size + np.abs(value))
        cast: Array | float = kernel.cast
        if kernel.is_witness and kernel.assumed.storage == FLOAT32:
            cast = np.where(inexact, 2 * BFLOAT16.u, 0.0)
        if recast:
            cast_share = 2 * cast_share + np.abs(value)
        radius = cast * cast_share + kernel.cut * sizes + merged(self._drift) + width * np.sqrt(merged(self._scatter))
        with kernel.wide.applied():
            radius += accumulation_error(terms * groups, value, lambda power: sizes if power == 1 else squares)
        if in_place and kernel.has_short_data:
            roundings = groups * math.ceil(terms / SMALLEST_TILE)
            roundings = roundings if kernel.is_witness else min(roundings, FEW_TERMS)
            running_sums = np.minimum(usual_size + np.abs(value), sizes)
            # chosen: 2√r takes the r roundings as independent.
            radius += min(roundings, 2 * math.sqrt(roundings)) * kernel.assumed.storage.u * running_sums
        undefined = merged(self._undefined) > 0
        result = Ball(np.where(undefined, np.nan, value)).widened(radius + 2 * kernel.wide.step * np.abs(value))
        spoiled = merged(self._spoiled) > 0
        if kernel.assumed.overflows:  # the sum is divided last, so it may be `terms` times as large
            spoiled |= sizes * terms > kernel.wide.steps.largest
        return result.unbounded(spoiled & ~undefined)


def current_kernel() -> Kernel:
    return Kernel(arithmetic())
