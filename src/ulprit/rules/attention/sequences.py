"""One call of a fused op as attention over its sequences, and their results back in the op's own layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import Array, is_float
from ulprit.numerics.sums import total
from ulprit.rules.attention.definition import Attention, Band, as_slice, overlap
from ulprit.rules.attention.dropout import Dropout
from ulprit.rules.attention.forms import Form
from ulprit.rules.attention.levels import in_its_base, levels_of
from ulprit.rules.attention.masks import Mask, Place
from ulprit.rules.parts import Region
from ulprit.rules.rule import Property
from ulprit.verdicts import Kind

NO_MASK_KNOWN = "it draws its dropout mask inside the kernel, and that cannot be recovered here"
MOST_RECOMPUTED = 2**26  # chosen: scores that one part of a backward op may take for its levels, in about ten seconds
TOO_LONG = "its gradients are not those of saved log-sum-exps, and its sequences are too long to compute them anew"


@dataclass(frozen=True)
class _Sequence:
    """Where it lies along the lengths of q and k. Without offsets the whole batch is one, and has no number."""

    number: int | None
    queries: range
    keys: range


class _Canvas:
    """A result for some of the lines of [batch, heads, length, size]. What no sequence fills is never written."""

    def __init__(self, like: Array, lines: range, size: int) -> None:
        shape, self._lines = (*like.shape[:2], len(lines), size), lines
        self.value, self.radius = np.zeros(shape), np.full(shape, np.inf)

    def fill(self, lines: range, ball: Ball) -> None:
        place = np.s_[:, :, as_slice(overlap(lines, self._lines), self._lines.start)]
        self.value[place], self.radius[place] = ball.value, ball.radii


@dataclass(frozen=True)
class FusedCall:
    """`inputs` are by role. Of a part, they are cut to its batches and heads, but have all rows and keys."""

    form: Form
    inputs: dict[str, Any]
    band: Band
    scale: float | None
    region: Region
    mask: Mask | None = None
    key_counts: Array | None = None  # of packed sequences, where they use fewer keys than they have

    def _array(self, role: str) -> Array:
        return self.form.heads_first(self.inputs[role])

    @cached_property
    def _rows(self) -> range:
        return self.region.along("i", self._array("q").shape[2])

    @cached_property
    def _columns(self) -> range:
        return self.region.along("j", self._array("k").shape[2])

    def _sequences(self) -> list[_Sequence]:
        q_starts, k_starts = self.inputs["q_starts"], self.inputs["k_starts"]
        if q_starts is None:
            if self.key_counts is not None:
                raise NoJudgement("counts of keys are supported only for packed sequences")
            return [_Sequence(None, range(self._array("q").shape[2]), range(self._array("k").shape[2]))]
        if not self.form.is_length_first or k_starts is None:
            raise NoJudgement("ragged batches are not supported for this kernel")
        if self.inputs["bias"] is not None:
            raise NoJudgement("a bias on packed sequences is not supported")
        k_ends = k_starts[1:] if self.key_counts is None else k_starts[:-1] + self.key_counts
        ends = zip(q_starts.tolist(), q_starts[1:].tolist(), k_starts.tolist(), k_ends.tolist(), strict=False)
        return [_Sequence(number, range(*each[:2]), range(*each[2:])) for number, each in enumerate(ends)]

    def _attentions(self, tests: list[Property]) -> Iterator[tuple[_Sequence, Attention]]:
        """Of each sequence that reaches into the region. `tests` gets those that a dropout mask fails."""
        q, k, v = map(self._array, "qkv")
        for each in self._sequences():
            rows, columns = overlap(each.queries, self._rows), overlap(each.keys, self._columns)
            if ("i" in self.region.cuts and not rows) or ("j" in self.region.cuts and not columns):
                continue
            by_query, by_key = np.s_[:, :, as_slice(each.queries)], np.s_[:, :, as_slice(each.keys)]
            attention = Attention(q[by_query], k[by_key], v[by_key], self.inputs["bias"], self.band, self.scale)
            dropout = self._dropout(each, rows, columns if "levels" in self.inputs else each.keys, tests)
            rows, columns = _counted_from(each.queries, rows), _counted_from(each.keys, columns)
            yield each, replace(attention, dropout=dropout, rows=rows, columns=columns)

    def _dropout(self, sequence: _Sequence, rows: range, keys: range, tests: list[Property]) -> Dropout | None:
        """A backward op is judged with the mask that it draws itself.

        That it draws its forward op's is tested on another pair of calls, since the program's forward call is long
        past. Only what the forward op keeps counts there, and only if its shares are fair: it may be at fault itself.
        """
        if not (rate := self.inputs["rate"]):
            return None
        if not 0 < rate < 1:
            raise NoJudgement("its result is unspecified for a dropout rate that is not between 0 and 1")
        if self.mask is None:
            raise NoJudgement(NO_MASK_KNOWN)
        (batches, heads), first_batch, first_head = self._array("q").shape[:2], *map(self.region.start, "bH")
        place = Place(range(first_batch, first_batch + batches), range(first_head, first_head + heads), rows, keys)
        rows, keys = _counted_from(sequence.queries, rows), _counted_from(sequence.keys, keys)
        dropout = Dropout(rate, self.mask.kept(place, sequence.queries, sequence.keys), rows.start, keys.start)
        visible = self.band.visible(rows, keys, len(sequence.queries), len(sequence.keys))
        tests += [] if tests else dropout.unfair_shares(visible)
        if not (self.form.is_backward or tests):
            tests += dropout.lost_places(visible, partial(self.mask.redrawn, place))
        if self.form.is_backward and not tests:
            forward, backward = (each.kept(place, sequence.queries, sequence.keys) for each in self.mask.paired)
            lost = np.count_nonzero(forward & ~backward & visible)
            if lost and not Dropout(rate, forward).unfair_shares(visible):
                name = "how many weights it drops that its forward op keeps"
                tests.append(Property(name, np.asarray(lost), np.asarray(0)))
        return dropout

    def _laid_out(self, canvas: _Canvas, like: str) -> Ball:
        ball = Ball(canvas.value, canvas.radius)
        ball = ball.swapaxes(1, 2) if self.form.is_length_first else ball
        return ball.reshape(ball.shape[4 - self.inputs[like].ndim :])

    def forward(self, saved: Array | None, may_be_nan: bool = False) -> tuple[Ball, Ball | None, list[Property]]:
        """The output, the levels in the shape of `saved`, and the failed tests. Levels of other rows have no bound.

        With `may_be_nan`, the output of a query that sees no key has none either.
        """
        q, tests = self._array("q"), list[Property]()
        output = _Canvas(q, self._rows, self.inputs["v"].shape[-1])
        shape = saved.shape if saved is not None else ()
        levels = Ball(np.zeros(shape), radii := np.full(shape, np.inf))
        for sequence, attention in self._attentions(tests):
            result = attention.forward()
            output.fill(sequence.queries, result.output.unbounded(result.sees_nothing & may_be_nan))
            if saved is not None and attention.rows:
                for array, own in ((levels.value, result.log_sum_exp.value), (radii, result.log_sum_exp.radii)):
                    levels_of(array, q.shape[:2], sequence.queries, sequence.number)[..., as_slice(attention.rows)] = (
                        own
                    )
        return self._laid_out(output, "q"), None if saved is None else in_its_base(levels, saved), tests

    def with_its_own_levels(self) -> FusedCall | None:
        """Of a plug-in's backward op, if what it has saved are the usual log-sum-exps."""
        saved, (q, k, v) = self.inputs["own_levels"], map(self._array, "qkv")
        if saved is None or saved.shape != q.shape[:3] or not is_float(saved):
            return None
        attention = Attention(q, k, v, self.inputs["bias"], self.band, self.scale, rows=self._rows)
        return replace(self, inputs=self.inputs | {"levels": saved}) if attention.has_saved(saved) else None

    def backward(self) -> tuple[list[Ball | None], list[Property]]:
        """The gradients of q, k, v and the bias where they are asked for, and the failed tests."""
        wanted = [each and at not in self.region.left_out for at, each in enumerate(wanted_gradients(self.inputs))]
        arrays, lines = list(map(self._array, "qkv")), (self._rows, self._columns, self._columns)
        canvases = {at: _Canvas(arrays[at], lines[at], arrays[at].shape[3]) for at in range(3) if wanted[at]}
        d_bias, tests = None, list[Property]()
        scores = math.prod(arrays[0].shape[:2]) * len(self._rows) * arrays[1].shape[2]
        if "levels" not in self.inputs and len(self._columns) < arrays[1].shape[2] and scores > MOST_RECOMPUTED:
            raise NoJudgement(TOO_LONG, Kind.INCONCLUSIVE)
        for sequence, attention in self._attentions(tests):
            g, out = (self._array(role)[:, :, as_slice(sequence.queries)] for role in ("g", "out"))
            saved = self.inputs.get("levels")
            levels = None if saved is None else levels_of(saved, g.shape[:2], sequence.queries, sequence.number)
            *gradients, d_bias = attention.backward(g, out, levels, wanted)
            for at, gradient in enumerate(gradients):
                if gradient is not None:
                    canvases[at].fill(sequence.keys if at else sequence.queries, gradient)
        results = [self._laid_out(canvases[at], role) if at in canvases else None for at, role in enumerate("qkv")]
        return [*results, None if d_bias is None else _summed_to(self.inputs["bias"].shape, d_bias)], tests


def wanted_gradients(inputs: dict[str, Any]) -> list[bool]:
    *others, of_the_bias = inputs.get("wanted", [True, True, True, inputs.get("wants_dbias", False)])
    return [*others, of_the_bias and inputs["bias"] is not None]


def _counted_from(whole: range, some: range) -> range:
    return range(some.start - whole.start, some.stop - whole.start)


def _summed_to(shape: Sequence[int], gradient: Ball) -> Ball:
    """Over the axes along which a bias of that shape is broadcast."""
    sizes = (1,) * (4 - len(shape)) + tuple(shape)
    shared = [axis for axis, size in enumerate(sizes) if size == 1 < gradient.shape[axis]]
    gradient = total(gradient, shared, keepdims=True) if shared else gradient
    return gradient.reshape(gradient.shape[4 - len(shape) :])
