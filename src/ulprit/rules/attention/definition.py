"""dropout(softmax(scale·q·kᵀ + bias))·v and its gradients, a block of scores at a time.

Arrays are [batch, heads, length, size]. Keys and values may have fewer heads, each shared by neighbouring query heads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import Sums
from ulprit.numerics.ball import Ball
from ulprit.numerics.bits import BLOCK_ELEMENTS
from ulprit.numerics.formats import BFLOAT16, Array, widen
from ulprit.numerics.sums import BAND_WIDTH, accumulation_error
from ulprit.rules.attention.dropout import Dropout
from ulprit.rules.attention.weights import CUBIC_EXP_ERROR, EXP_ULPS, Kernel, WeightedSum, Weights, current_kernel
from ulprit.rules.call import distinct
from ulprit.verdicts import Kind

FEWEST_ROWS = 64  # chosen: rows of a block, so that its matrix products stay efficient
MOST_KEYS = 2**13  # chosen: of a block, whose temporaries then take some 100 MiB
TELLING_ROWS = 32  # chosen: of each head, from which the base of its saved log-sum-exps is read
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

    def _limits(self, rows: range, queries: int, keys: int) -> tuple[Array, Array]:
        """The first and the last key of each row, which need not exist."""
        own_places = np.arange(rows.start, rows.stop, rows.step)[:, None] + (keys - queries) * self.from_the_end
        before, after = (queries + keys if limit is None else limit for limit in (self.before, self.after))
        return own_places - min(before, queries + keys), own_places + min(after, queries + keys)

    def visible(self, rows: range, columns: range, queries: int, keys: int) -> Array:
        (first, last), places = self._limits(rows, queries, keys), np.arange(columns.start, columns.stop)
        return np.asarray((places >= first) & (places <= last))

    def reached(self, rows: range, columns: range, queries: int, keys: int) -> range:
        """Those of the columns that any of the rows sees."""
        first, last = self._limits(rows, queries, keys)
        return overlap(columns, range(int(first.min()), int(last.max()) + 1))


EVERY_KEY = Band()


def overlap(first: range, second: range) -> range:
    start = max(first.start, second.start)
    return range(start, max(min(first.stop, second.stop), start))


def as_slice(span: range, origin: int = 0) -> slice:
    return slice(span.start - origin, span.stop - origin, span.step)


@dataclass(frozen=True)
class _Block:
    """Some rows and keys of some heads. Batches and heads are counted along one axis."""

    place: tuple[slice, slice]  # among the rows that are asked for
    rows: range
    keys: range
    batches: Array
    heads: Array
    all_heads: int

    def rows_of(self, array: Array) -> Array:
        return _exact(array[self.batches, self.heads, as_slice(self.rows)])

    def shared(self, array: Array) -> Array:
        return _exact(array[self.batches, self.heads * array.shape[1] // self.all_heads, as_slice(self.keys)])


_Scored = tuple[_Block, Weights, Array]  # with its scores, and which of them are seen


def _exact(array: Array) -> Array:
    return array if array.dtype == bool else widen(array)


@dataclass(frozen=True)
class Attention:
    """One call's inputs. A boolean `bias` is True where a key is seen.

    Results are given for the queries in `rows`, and for the keys in `columns`. None stands for all.
    """

    q: Array
    k: Array
    v: Array
    bias: Array | None = None
    band: Band = EVERY_KEY
    scale: float | None = None
    dropout: Dropout | None = None
    rows: range | None = None
    columns: range | None = None

    @property
    def _factor(self) -> float:
        return 1 / math.sqrt(max(self.q.shape[-1], 1)) if self.scale is None else self.scale

    @property
    def _score_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:3], self.k.shape[2])

    @property
    def _rows(self) -> range:
        return range(self.q.shape[2]) if self.rows is None else self.rows

    @property
    def _gain(self) -> float:
        return 1.0 if self.dropout is None else self.dropout.gain

    def _group(self, shared: Array) -> int:
        return max(int(self.q.shape[1] // max(shared.shape[1], 1)), 1)

    def _stripes(self, columns: range, *others: Array) -> Iterator[list[_Block]]:
        """The blocks of a few rows at a time.

        Keys outside the band are left out, unless a NaN or infinity in the inputs or in `others` may leak in.
        """
        (batches, heads, queries, keys), wanted = self._score_shape, self._rows
        by_row, by_key = as_slice(wanted), as_slice(columns)
        read = [*(each[:, :, by_row] for each in (self.q, *others)), self.k[:, :, by_key], self.v[:, :, by_key]]
        is_finite = all(np.isfinite(array).all() for array in read)
        if self.bias is not None:
            bias = distinct(np.broadcast_to(self.bias, self._score_shape)[:, :, by_row, by_key])
            is_finite = is_finite and bool(np.all(bias < np.inf))
        size = self.q.shape[3]
        step = max(BLOCK_ELEMENTS // max(len(columns), size, 1), FEWEST_ROWS)
        together = max(BLOCK_ELEMENTS // max(max(len(wanted), size) * max(len(columns), size), 1), 1)
        for first in range(0, batches * heads, together):
            batch, head = np.divmod(np.arange(first, min(first + together, batches * heads)), heads)
            for start in range(0, len(wanted), step):
                place = slice(first, first + together), slice(start, start + step)
                rows = wanted[place[1]]
                if span := self.band.reached(rows, columns, queries, keys) if is_finite else columns:
                    pieces = (span[at : at + MOST_KEYS] for at in range(0, len(span), MOST_KEYS))
                    yield [_Block(place, rows, piece, batch, head, heads) for piece in pieces]

    def _scored(self, kernel: Kernel, blocks: list[_Block]) -> Callable[[], Iterator[_Scored]]:
        """For several passes over a stripe. The scores of a long one are computed anew in each."""
        if len(blocks) > 1:
            return lambda: ((block, *self._scores(kernel, block)) for block in blocks)
        return [(blocks[0], *self._scores(kernel, blocks[0]))].__iter__

    def _multipliers(self, block: _Block) -> Array | None:
        if self.dropout is None:
            return None
        return self.dropout.multipliers(block.batches, block.heads, block.rows, block.keys)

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
        seen = np.broadcast_to(self.band.visible(block.rows, block.keys, *self._score_shape[2:]), value.shape)
        if self.bias is not None:
            bias = block.rows_of(np.broadcast_to(self.bias, self._score_shape)[..., as_slice(block.keys)])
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

        Dropout multiplies the weights, and their errors, once that sum has been taken.
        """
        kernel, (batches, heads, _, keys), queries = current_kernel(), self._score_shape, len(self._rows)
        rows = (batches * heads, queries, 1)
        output = WeightedSum(kernel, (*rows[:2], self.v.shape[3]), self._gain)
        levels, drifts, scatters, level_scatters = np.zeros((4, *rows))
        empty, inexact = np.ones(rows, bool), np.zeros(rows, bool)
        for blocks in self._stripes(range(keys)):
            scored, place = self._scored(kernel, blocks), blocks[0].place
            levels[place], empty[place] = _levels_of(scored())
            for block, scores, seen in scored():
                weights = _exponentiated(kernel, scores, levels[place])
                drifts[place] += weights.drift.sum(-1, keepdims=True)
                if weights.scatter is not None and scores.scatter is not None:
                    scatters[place] += weights.scatter.sum(-1, keepdims=True)
                    level_scatters[place] += (weights.value * np.sqrt(scores.scatter)).sum(-1, keepdims=True)
                if (multipliers := self._multipliers(block)) is not None:
                    weights, seen, inexact[place] = weights.times(multipliers), seen & (multipliers > 0), True
                if kernel.is_witness:
                    # chosen: 14 decimals drop the reference's own float64 error.
                    inexact[place] |= ~BFLOAT16.holds(np.round(weights.value, 14)).all(-1, keepdims=True)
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
        weighted = output.finish(keys, inexact=inexact, recast=self.dropout is not None)
        if self.dropout is not None:
            relative = relative + self.dropout.gain_error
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

    def backward(self, g: Array, out: Array, levels: Array | None, wanted: Sequence[bool]) -> list[Ball | None]:
        """The `wanted` gradients of q, k, v and the bias, from the saved output and log-sum-exps as the op got them.

        With P = exp(scores − level), dropout's multipliers Z and dS = P·(Z·(g·vᵀ) − Σg·out) they are scale·dS·k,
        scale·dSᵀ·q, (P·Z)ᵀ·g and dS. That of q takes all columns, and those of k and v all rows.
        A kernel that keeps no `levels` in a known form may compute either anew, so the true ones are allowed for.
        """
        kernel, (batches, heads, queries, keys), rows = current_kernel(), self._score_shape, len(self._rows)
        columns = range(keys) if self.columns is None else self.columns
        dq, dk, dv = (
            WeightedSum(kernel, (batches * heads, length * is_wanted, each.shape[3]), self._gain)
            for each, length, is_wanted in zip(
                (self.q, self.k, self.v), (rows, len(columns), len(columns)), wanted, strict=False
            )
        )
        d_bias = np.zeros((2, batches * heads, rows, len(columns) * wanted[3]))
        d_bias[1] = np.inf  # outside the band it may be left unwritten
        undecided, inexact = kernel.is_witness and bool(self.q.any()), self.dropout is not None
        for block, p, seen, mean in self._recomputed(kernel, g, out, levels, columns):
            g_rows, multipliers = block.rows_of(g), self._multipliers(block)
            products = self._products(kernel, block, g_rows, multipliers)
            if self.dropout is not None:  # FlashAttention divides the mean by the gain, and applies that last
                mean = mean.widened(self.dropout.gain_error * mean.magnitude)
            ds = _score_gradients(kernel, p, products, mean)
            # The formula gives NaN where 0·∞ or ∞ − ∞ occurs, and kernels are free to skip those terms.
            binding = seen & np.isnan(g_rows).any(-1, keepdims=True)
            binding = binding if multipliers is None else binding & (multipliers > 0)
            across, by_key = np.swapaxes(binding, -1, -2), (block.place[0], as_slice(block.keys, columns.start))
            if wanted[0]:
                dq.add(block.place, ds, block.shared(self.k) * self._factor, binding)
            if wanted[1]:
                dk.add(by_key, ds.transposed(), block.rows_of(self.q) * self._factor, across)
            if wanted[2]:
                dv.add(by_key, (p if multipliers is None else p.times(multipliers)).transposed(), g_rows, across)
            if wanted[3]:
                each = ds.as_ball().unbounded(~seen & (self.band != EVERY_KEY))
                d_bias[(0, *block.place, by_key[1])], d_bias[(1, *block.place, by_key[1])] = each.value, each.radius
            if kernel.is_witness:
                undecided = undecided or bool(np.any(p.value > 1))
                inexact = inexact or not BFLOAT16.holds(p.value).all()
        of_values = dv.finish(queries, self._group(self.v), True, inexact, recast=self.dropout is not None)
        gradients = [
            dq.finish(keys, in_place=True),
            dk.finish(queries, self._group(self.k), in_place=True),
            of_values if self.dropout is None else of_values.widened(self.dropout.gain_error * of_values.magnitude),
            Ball(d_bias[0], d_bias[1]),
        ]
        return [
            each.reshape((*like.shape[:2], *each.shape[1:])).unbounded(undecided) if is_wanted else None
            for each, like, is_wanted in zip(gradients, (self.q, self.k, self.v, self.q), wanted, strict=True)
        ]

    def _products(self, kernel: Kernel, block: _Block, g_rows: Array, multipliers: Array | None) -> Weights:
        products = kernel.dot_products(g_rows, block.shared(self.v), kernel.narrow_rounding)
        if self.dropout is None or multipliers is None:
            return products
        return replace(products, drift=products.drift + self.dropout.gain_error * np.abs(products.value)).times(
            multipliers
        )

    def _recomputed(
        self, kernel: Kernel, g: Array, out: Array, levels: Array | None, columns: range
    ) -> Iterator[tuple[_Block, Weights, Array, Ball]]:
        """Each block's weights P, which of them are seen, and its rows' Σg·out."""
        keys = self.k.shape[2]
        # Some ROCm kernels save their log-sum-exps in base 2.
        base = math.log(2) if levels is not None and self.has_saved(levels, math.log(2)) else 1.0
        for blocks in self._stripes(range(keys) if levels is None else columns, g, out):
            scored, g_rows, outputs = self._scored(kernel, blocks), blocks[0].rows_of(g), blocks[0].rows_of(out)
            mean = kernel.dot_products(g_rows[..., None, :], outputs[..., None, :], kernel.narrow_rounding).as_ball()
            if levels is None:
                yield from self._from_the_scores_alone(kernel, scored, g_rows, mean[..., 0], columns)
                continue
            for block, scores, seen in scored():
                level = np.where(seen.any(-1, keepdims=True), block.rows_of(levels)[..., None] * base, 0.0)
                if np.any(_has_lost_its_sum(kernel, level, seen) & g_rows.any(-1, keepdims=True)):
                    raise NoJudgement(LOST_SUM, Kind.INCONCLUSIVE)
                yield block, _exponentiated(kernel, scores, level), seen, mean[..., 0]

    def _from_the_scores_alone(
        self, kernel: Kernel, scored: Callable[[], Iterator[_Scored]], g_rows: Array, mean: Ball, columns: range
    ) -> Iterator[tuple[_Block, Weights, Array, Ball]]:
        """The weights then err with their sum too, and the mean may be Σ P·Z·(g·vᵀ)."""
        level, _ = _levels_of(scored())
        with kernel.wide.applied():
            relative = accumulation_error(self.k.shape[2], np.ones(()), lambda _: np.ones(()))
        other_mean, size, error = np.zeros((3, *level.shape))
        for block, scores, _ in scored():
            p = _exponentiated(kernel, scores, level)
            products = self._products(kernel, block, g_rows, self._multipliers(block))
            relative = relative + p.drift.sum(-1, keepdims=True)
            other_mean += (p.value * products.value).sum(-1, keepdims=True)
            size += (p.value * np.abs(products.value)).sum(-1, keepdims=True)
            error += (p.drift * np.abs(products.value) + p.value * products.drift).sum(-1, keepdims=True)
        mean = mean.or_else(Ball(other_mean)).widened(error + relative * size)
        for block, scores, seen in scored():
            if keys := overlap(block.keys, columns):
                p, own = _exponentiated(kernel, scores, level), (..., as_slice(keys, block.keys.start))
                scatter = None if p.scatter is None else p.scatter[own]
                p = Weights(p.value[own], p.drift[own] + p.value[own] * relative, scatter)
                yield replace(block, keys=keys), p, seen[own], mean

    def has_saved(self, levels: Array, unit: float = 1.0) -> bool:
        """Whether a sample of its rows shows that these, times `unit`, are its log-sum-exps."""
        for step in dict.fromkeys((max(len(self._rows) // TELLING_ROWS, 1), 1)):
            sample, is_told = replace(self, rows=self._rows[::step]), False
            for blocks in sample._stripes(range(self.k.shape[2])):
                true, is_empty = _levels_of(sample._scored(current_kernel(), blocks)())
                gaps, tells = np.abs(blocks[0].rows_of(levels)[..., None] * unit - true), np.isfinite(true) & ~is_empty
                # chosen: 2⁻⁶ covers a few roundings to bfloat16, and is far below the 44% between the bases.
                if not np.all(gaps <= 2.0**-6 * np.maximum(np.abs(true), 1), where=tells):
                    return False
                is_told = is_told or bool(np.any(tells & (np.abs(true) > 1 / 8)))  # where 44% is well beyond 2⁻⁶
            if is_told:
                return True
        return False


@dataclass(frozen=True)
class Forward:
    output: Ball  # zeros for a query that sees no key
    log_sum_exp: Ball  # kernels give 0, ∞ or −∞ for such a query
    sees_nothing: Array


def _log_sum_exp(scores: Array) -> Array:
    top = scores.max(-1, keepdims=True)
    level = top + np.log(np.exp(scores - top).sum(-1, keepdims=True))
    return np.asarray(np.where(top == -np.inf, top, level))


def _levels_of(scored: Iterator[_Scored]) -> tuple[Array, Array]:
    """The log-sum-exps of a stripe, and which of its rows see no key. Those get zero."""
    pieces = [(_log_sum_exp(scores.value), seen.any(-1, keepdims=True)) for _, scores, seen in scored]
    levels, sees = (np.concatenate(each, -1) for each in zip(*pieces, strict=True))
    is_empty = np.asarray(~sees.any(-1, keepdims=True))
    return np.where(is_empty, 0.0, _log_sum_exp(levels)), is_empty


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
