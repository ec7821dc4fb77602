"""softmax(scale·q·kᵀ + bias)·v and its gradients, a block of scores at a time.

Arrays are [batch, heads, length, size]. Keys and values may have fewer heads, each shared by neighbouring query heads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import Sums
from ulprit.numerics.ball import Ball
from ulprit.numerics.bits import BLOCK_ELEMENTS
from ulprit.numerics.formats import BFLOAT16, Array, widen
from ulprit.numerics.sums import BAND_WIDTH, accumulation_error
from ulprit.rules.attention.weights import CUBIC_EXP_ERROR, EXP_ULPS, Kernel, WeightedSum, Weights, current_kernel
from ulprit.verdicts import Kind

FEWEST_ROWS = 64  # chosen: rows of a block, so that its matrix products stay efficient
# chosen: beyond this the exponential is far from linear over the band, and errors count as drift.
LINEAR_SCATTER = 1 / BAND_WIDTH
LOST_SUM = (
    "a row that gets a gradient has only scores far below zero, as where a mask of −1e9 hides every key. Its saved "
    "log-sum-exp cannot hold the weights' sum, so the gradients may be many times too large. Compare the math backend"
)


@dataclass(frozen=True)
class Band:
    """The keys that a query sees: up to `before` and `after` places from its own. None is no limit."""

    before: int | None = None
    after: int | None = None
    from_the_end: bool = False  # the last query is level with the last key, instead of the first with the first

    def visible(self, rows: slice, queries: int, keys: int) -> Array:
        own_places = np.arange(queries)[rows, None] + (keys - queries) * self.from_the_end
        ahead = np.arange(keys) - own_places
        before, after = (np.inf if limit is None else limit for limit in (self.before, self.after))
        return np.asarray((ahead >= -before) & (ahead <= after))


EVERY_KEY = Band()


def causal_band(is_causal: bool) -> Band:
    return Band(after=0 if is_causal else None)


@dataclass(frozen=True)
class _Block:
    """Some rows and keys of some heads. Batches and heads are counted along one axis."""

    place: tuple[slice, slice]
    keys: slice
    batches: Array
    heads: Array
    group: int

    def rows_of(self, array: Array) -> Array:
        return _exact(array[self.batches, self.heads, self.place[1]])

    def shared(self, array: Array) -> Array:
        return _exact(array[self.batches, self.heads // self.group, self.keys])


def _exact(array: Array) -> Array:
    return array if array.dtype == bool else widen(array)


@dataclass(frozen=True)
class Attention:
    """One call's inputs. A boolean `bias` is True where a key is seen."""

    q: Array
    k: Array
    v: Array
    bias: Array | None = None
    band: Band = EVERY_KEY
    scale: float | None = None

    @property
    def _factor(self) -> float:
        return 1 / math.sqrt(max(self.q.shape[-1], 1)) if self.scale is None else self.scale

    @property
    def _group(self) -> int:
        return max(int(self.q.shape[1] // max(self.k.shape[1], 1)), 1)

    @property
    def _score_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:3], self.k.shape[2])

    def _blocks(self, *others: Array) -> Iterator[_Block]:
        """Keys outside the band are left out, unless a NaN or infinity in the inputs or in `others` may leak in."""
        is_finite = all(np.isfinite(array).all() for array in (self.q, self.k, self.v, *others))
        is_finite = is_finite and (self.bias is None or bool(np.all(self.bias < np.inf)))
        batches, heads, queries, keys = self._score_shape
        rows = max(BLOCK_ELEMENTS // max(keys, 1), FEWEST_ROWS)
        together = max(BLOCK_ELEMENTS // max(max(queries, self.q.shape[3]) * keys, 1), 1)
        for first in range(0, batches * heads if keys else 0, together):
            batch, head = np.divmod(np.arange(first, min(first + together, batches * heads)), heads)
            for start in range(0, queries, rows):
                place = slice(first, first + together), slice(start, start + rows)
                reached = np.flatnonzero(self.band.visible(place[1], queries, keys).any(0))
                span = slice(reached[0], reached[-1] + 1) if is_finite and reached.size else slice(None)
                yield _Block(place, span, batch, head, self._group)

    def _scores(self, kernel: Kernel, block: _Block) -> tuple[Weights, Array]:
        """The scores, −∞ where they are hidden, and which are seen.

        A mask may be added or assigned, so a hidden score that is NaN or +∞ leaves its row unspecified.
        """
        q, k = block.rows_of(self.q) * self._factor, block.shared(self.k)
        scores = kernel.dot_products(q, k, kernel.score_rounding)
        value, drift, scatter = scores.value, scores.drift, scores.scatter
        if kernel.assumed.flushes:
            lost = kernel.assumed.underflow * max(abs(self._factor), 1)
            drift = drift + lost * (np.abs(q).sum(-1, keepdims=True) + np.abs(k).sum(-1)[:, None])
        if kernel.assumed.overflows:
            drift[np.abs(value) > kernel.assumed.steps.largest * abs(self._factor)] = np.inf
        seen = np.broadcast_to(self.band.visible(block.place[1], *self._score_shape[2:])[:, block.keys], value.shape)
        if self.bias is not None:
            bias = block.rows_of(np.broadcast_to(self.bias, self._score_shape)[..., block.keys])
            seen = seen & (bias if bias.dtype == bool else bias != -np.inf)
            if bias.dtype != bool:
                bias = np.where(seen, bias, 0.0)
                value = value + bias
                drift = drift + 2 * kernel.wide.step * np.abs(bias)
                if scatter is not None:
                    scatter = scatter + np.square(kernel.score_rounding * bias)
        if scatter is not None:
            drift = drift + np.where(scatter > LINEAR_SCATTER**2, BAND_WIDTH * np.sqrt(scatter), 0.0)
        counts = seen & np.isfinite(value)
        drift = np.where(counts, drift, 0.0)
        if not np.isfinite(np.sum(value)):
            drift[~seen & ~(value < np.inf)] = np.inf
        scatter = None if scatter is None else np.where(counts, scatter, 0.0)
        return Weights(np.where(seen, value, -np.inf), drift, scatter), seen

    def forward(self) -> Forward:
        """If each weight p may change by e, the sum of all changes by at most E = Σe, and the result by at most
        (Σe·|v| + E·|result|) / (1 − E). From E = 1 on, the scores are too large to determine the weights.
        """
        kernel, (batches, heads, queries, keys) = current_kernel(), self._score_shape
        rows = (batches * heads, queries, 1)
        output = WeightedSum(kernel, (*rows[:2], self.v.shape[3]))
        levels, drifts, scatters, level_scatters = np.zeros((4, *rows))
        empty, inexact = np.ones(rows, bool), np.zeros(rows, bool)
        for block in self._blocks():
            scores, seen = self._scores(kernel, block)
            place = block.place
            empty[place] = ~seen.any(-1, keepdims=True)
            levels[place] = np.where(empty[place], 0.0, _log_sum_exp(scores.value))
            weights = _exponentiated(kernel, scores, levels[place])
            drifts[place] = weights.drift.sum(-1, keepdims=True)
            if weights.scatter is not None and scores.scatter is not None:
                scatters[place] = weights.scatter.sum(-1, keepdims=True)
                level_scatters[place] = (weights.value * np.sqrt(scores.scatter)).sum(-1, keepdims=True)
            if kernel.is_witness:
                # chosen: 14 decimals drop the reference's own float64 error.
                inexact[place] = ~BFLOAT16.holds(np.round(weights.value, 14)).all(-1, keepdims=True)
            output.add(place, weights, block.shared(self.v), seen)

        # Equal weights are common, and their sum is one of constant data.
        sums = replace(kernel.wide, sums=Sums.ONE_SIDED) if kernel.is_witness else kernel.wide
        with sums.applied():
            adding = accumulation_error(keys, np.ones(()), lambda _: np.ones(())) + kernel.wide.ulps(EXP_ULPS)
        cubic = CUBIC_EXP_ERROR * kernel.has_short_data
        # The divisor may also be the sum of the weights after their cast.
        divisor_error = drifts + adding + cubic + kernel.narrow_rounding
        relative = divisor_error + BAND_WIDTH * np.sqrt(scatters)
        # Scores that are all −∞ without a mask give NaN by the formula, and zeros in kernels that take them as masked.
        undecided = (divisor_error >= 1) | (levels == -np.inf) | (kernel.is_witness and bool(self.q.any()))
        weighted = output.finish(keys, inexact=inexact)
        radius = (weighted.radius + relative * weighted.magnitude) / (1 - np.minimum(divisor_error, 1))
        result = Ball(weighted.value).widened(radius).unbounded(np.isinf(weighted.radius) | undecided)
        level_error = -np.log1p(-np.minimum(divisor_error, 1)) + BAND_WIDTH * level_scatters
        # The logarithm has 4 ULP in Metal.
        level = Ball(levels).widened(level_error + kernel.wide.ulps(4) * (np.abs(levels) + 2 * math.log(max(keys, 1))))
        return Forward(
            result.reshape((batches, heads, queries, self.v.shape[3])),
            level.unbounded(empty | undecided | ~np.isfinite(levels)).reshape((batches, heads, queries)),
            empty.reshape((batches, heads, queries, 1)),
        )

    def backward(self, g: Array, out: Array, levels: Array | None, bias_too: bool = False) -> list[Ball]:
        """Gradients of q, k, v and the bias, from the saved output and log-sum-exps as the op received them.

        With P = exp(scores − level) and dS = P·(g·vᵀ − Σg·out) they are scale·dS·k, scale·dSᵀ·q, Pᵀ·g and dS.
        A kernel that keeps no `levels` in a known form may compute either anew, so the true ones are allowed for.
        """
        kernel, (batches, heads, queries, keys) = current_kernel(), self._score_shape
        dq, dk, dv = (WeightedSum(kernel, (batches * heads, *each.shape[2:])) for each in (self.q, self.k, self.v))
        d_bias = np.zeros((2, batches * heads, queries, keys * bias_too))
        d_bias[1] = np.inf  # outside the band it may be left unwritten
        undecided = inexact = False
        for block in self._blocks(g, out):
            scores, seen = self._scores(kernel, block)
            true_level = _log_sum_exp(scores.value)
            level = true_level if levels is None else _natural(block.rows_of(levels)[..., None], true_level)
            level = np.where(seen.any(-1, keepdims=True), level, 0.0)
            p, g_rows, v = _exponentiated(kernel, scores, level), block.rows_of(g), block.shared(self.v)
            if levels is not None and np.any(_has_lost_its_sum(kernel, level, seen) & g_rows.any(-1, keepdims=True)):
                raise NoJudgement(LOST_SUM, Kind.INCONCLUSIVE)
            if levels is None:
                with kernel.wide.applied():
                    adding = accumulation_error(keys, np.ones(()), lambda _: np.ones(()))
                p = replace(p, drift=p.drift + p.value * (p.drift.sum(-1, keepdims=True) + adding))
            products, outputs = kernel.dot_products(g_rows, v, kernel.narrow_rounding), block.rows_of(out)
            mean = kernel.dot_products(g_rows[..., None, :], outputs[..., None, :], kernel.narrow_rounding).as_ball()[
                ..., 0
            ]
            if levels is None:
                mean = mean.or_else(Ball((p.value * products.value).sum(-1, keepdims=True)))
                mean = mean.widened(
                    (p.drift * np.abs(products.value) + p.value * products.drift).sum(-1, keepdims=True)
                )
            ds = _score_gradients(kernel, p, products, mean)
            # The formula gives NaN where 0·∞ or ∞ − ∞ occurs, and kernels are free to skip those terms.
            binding = seen & np.isnan(g_rows).any(-1, keepdims=True)
            binding_across, by_key = np.swapaxes(binding, -1, -2), (block.place[0], block.keys)
            dq.add(block.place, ds, block.shared(self.k) * self._factor, binding)
            dk.add(by_key, ds.transposed(), block.rows_of(self.q) * self._factor, binding_across)
            dv.add(by_key, p.transposed(), g_rows, binding_across)
            if bias_too:
                each = ds.as_ball().unbounded(~seen & (self.band != EVERY_KEY))
                d_bias[(0, *block.place, block.keys)], d_bias[(1, *block.place, block.keys)] = each.value, each.radius
            if kernel.is_witness:
                undecided = undecided or bool(self.q.any() or np.any(p.value > 1))
                inexact = inexact or not BFLOAT16.holds(p.value).all()
        gradients = [
            dq.finish(keys, in_place=True).reshape(self.q.shape),
            dk.finish(queries, self._group, in_place=True).reshape(self.k.shape),
            dv.finish(queries, self._group, in_place=True, inexact=inexact).reshape(self.v.shape),
        ]
        if bias_too:
            gradients.append(Ball(d_bias[0], d_bias[1]).reshape(self._score_shape))
        return [gradient.unbounded(undecided) for gradient in gradients]


@dataclass(frozen=True)
class Forward:
    output: Ball  # zeros for a query that sees no key
    log_sum_exp: Ball  # kernels give 0, ∞ or −∞ for such a query
    sees_nothing: Array


def _log_sum_exp(scores: Array) -> Array:
    top = scores.max(-1, keepdims=True)
    level = top + np.log(np.exp(scores - top).sum(-1, keepdims=True))
    return np.asarray(np.where(top == -np.inf, top, level))


def _natural(saved: Array, true: Array) -> Array:
    """Some ROCm kernels save their log-sum-exps in base 2."""
    converted = saved * math.log(2)
    # chosen: 2⁻⁶ covers a few roundings to bfloat16, and is far below the 44% between the bases.
    return converted if np.all(np.abs(converted - true) <= 2.0**-6 * np.abs(true), where=np.isfinite(true)) else saved


def _has_lost_its_sum(kernel: Kernel, level: Array, seen: Array) -> Array:
    """Rows whose level is so far below zero that one rounding of it changes every weight by a factor of e or more."""
    return np.asarray(np.isfinite(level) & (level * kernel.wide.step < -1) & (seen.sum(-1, keepdims=True) > 1))


def _exponentiated(kernel: Kernel, scores: Weights, level: Array) -> Weights:
    """exp(scores − level). The subtraction and a change to base 2 each round at the size of their operands."""
    shifted = scores.value - level
    value, step = np.exp(shifted), kernel.wide.step
    doubt = scores.drift + (kernel.wide.ulps(EXP_ULPS) + 2 * step * np.abs(level))
    doubt -= 2 * step * np.clip(shifted, -1e3, 0)  # chosen: the weight is 0 by then, and −∞ must not enter the product
    drift = np.where(doubt < 1, value * doubt * (1 + doubt), np.exp(shifted + doubt))
    drift[np.isinf(scores.drift)] = np.inf
    return Weights(value, drift, None if scores.scatter is None else scores.scatter * np.square(value))


def _score_gradients(kernel: Kernel, p: Weights, products: Weights, mean: Ball) -> Weights:
    centred = products.value - mean.value
    value, size = p.value * centred, np.abs(centred)
    # Three roundings: the difference, its product with the weight, and the scale.
    drift = p.drift * size + (p.value + p.drift) * (products.drift + mean.radius) + 3 * kernel.wide.step * np.abs(value)
    drift += np.minimum(p.value, kernel.smallest_weight) * size
    if kernel.assumed.overflows:
        drift[size > kernel.wide.steps.largest] = np.inf
    if products.scatter is None:
        return Weights(value, drift)
    scatter = products.scatter * np.square(p.value) + 2 * np.square(kernel.narrow_rounding * value)
    return Weights(value, drift, scatter if p.scatter is None else scatter + p.scatter * np.square(centred))
