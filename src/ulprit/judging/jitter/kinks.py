"""Gradients where the reference has none: at a zero of ReLU, or a tie of a maximum. Every subgradient is valid."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.jitter.runs import Quiet
from ulprit.judging.jitter.verdict import Outcome
from ulprit.numerics.ball import distance
from ulprit.numerics.formats import FLOAT32, Array, format_of, is_float, widen
from ulprit.numerics.noise import Evaluation, Model, Noise, finite
from ulprit.rules.call import Output
from ulprit.verdicts import Judgement, Kind, Verdict

SHIFT = 2.0**-44  # chosen: of an input's size: above float64's rounding, and far below the gap between float32 numbers
JUMP = 2.0**-20  # chosen: of a result's size: more than such a shift does to a smooth function
PAIRS, MOST_INPUTS = 16, 16  # chosen: of runs beside the point, and inputs that are tried: each takes runs


class Beside(Quiet):
    """The chosen inputs move off their ties: all one way in runs ±1, and else each element its own way.

    `chosen` says of each whether its zeros move too.
    """

    def __init__(self, run: int, chosen: Mapping[int, bool]) -> None:
        super().__init__(Model(), run)
        self._run, self._chosen, self.inputs = run, chosen, 0

    def given(self, value: Array) -> Array:
        if value.dtype != np.float64 or not value.size:
            return value
        self.inputs += 1
        if self.inputs - 1 not in self._chosen:
            return value
        size = np.abs(finite(value))
        ways = self._draws.uniform(0.5 if abs(self._run) == 1 else -1, 1, value.shape)
        at_zeros = (size.mean() or 1.0) * self._chosen[self.inputs - 1]
        return np.asarray(value + self.gain * SHIFT * ways * np.where(size > 0, size, at_zeros))


def _changes_from(true: Array, other: Array | None) -> Array:
    if other is None or other.shape != true.shape:
        return np.full(true.shape, np.inf)
    change = np.nan_to_num(np.real(widen(other) - true), nan=np.inf, posinf=np.inf)
    return np.where(distance(widen(other), true) > 0, change, 0.0)


def _jumps_among(true: Array, changes: Array) -> Array:
    return np.where(np.abs(changes) > JUMP * max(float(np.max(np.abs(finite(true)), initial=0)), JUMP), changes, 0.0)


class _Sides:
    """What a gradient is at points nearby, as changes from its true value."""

    def __init__(self, true: Array, runs: list[Array]) -> None:
        self.true, self._changes = true, np.array(runs or [np.zeros(true.shape)])
        self._jumps = _jumps_among(true, self._changes)

    @property
    def is_open_ended(self) -> bool:
        times = np.count_nonzero(self._jumps[: 2 * PAIRS], 0)  # later runs move all zeros at once
        return bool(np.any((times > 0) & (times < 2 * PAIRS / 4)))

    def nearest(self, jump: Array, u: float) -> Array:
        """The part of a result's jump that a subgradient accounts for."""
        jumps = self._jumps
        low, high, largest = jumps.min(0), jumps.max(0), np.abs(jumps).max(0)
        rounding = math.sqrt(u) * largest.max(initial=0)
        # An element that sums over many kinks takes many values, and the runs have shown only some.
        has_many = np.any(np.minimum(jumps - low, high - jumps) > JUMP * largest, 0)
        # One that seldom wins its tie may have a side that no run has shown.
        is_rare = np.count_nonzero(np.abs(jumps - np.median(jumps, 0)) > JUMP * largest, 0) < 2 * PAIRS / 4
        reach = 2 * np.where(is_rare, largest.max(initial=0), np.where(has_many, largest, 0))
        valid = np.clip(jump, np.minimum(low, -reach) - rounding, np.maximum(high, reach) + rounding)
        valid = np.where(largest > 0, valid, 0)
        for axes, size, is_shared_out in self._lines():
            valid = np.where(is_shared_out & (np.abs(valid.sum(axes, keepdims=True)) > math.sqrt(u) * size), 0, valid)
        # A small element's jump is lost among the large ones, so it has just the sides that were seen.
        low, high = (
            end * (1 + math.sqrt(u)) for end in (self._changes.min(0, initial=0), self._changes.max(0, initial=0))
        )
        return np.where(largest > 0, valid, np.where((low <= jump) & (jump <= high), jump, 0))

    def adds_up(self, jump: Array, u: float) -> bool:
        """Whether a result's jump sums to zero along each axis where all sides do. Single lines may do so by chance."""
        sums = [(np.abs(jump.sum(axes, keepdims=True)), size) for axes, size, lines in self._lines() if lines.all()]
        return bool(sums) and all(np.all(own <= math.sqrt(u) * size.max()) for own, size in sums)

    def _lines(self) -> Iterator[tuple[tuple[int, ...], Array, Array]]:
        """For each axis, and for the whole: the size of the sides' jumps along it, and where they sum to zero."""
        for axes in [*((axis,) for axis in range(self.true.ndim)), tuple(range(self.true.ndim))]:
            along = tuple(1 + each for each in axes)
            size = np.abs(self._jumps).sum(along, keepdims=True).max(0)
            yield axes, size, np.abs(self._jumps.sum(along, keepdims=True)).max(0) <= JUMP * size


def _kinks(evaluate: Evaluation, count: int) -> list[_Sides]:
    """For each of the last `count` outputs."""
    true = [np.array(widen(np.asarray(each))) for each in evaluate(Noise(Model(), 0))]

    def gradient_changes(run: int, chosen: Mapping[int, bool]) -> list[Array] | None:
        """None where the function itself jumps, as it does in a mask: that is no kink."""
        with suppress(NoJudgement):
            changes = list(map(_changes_from, true, evaluate(Beside(run, chosen))))
            # A result that is all zeros has no size to measure the shift against.
            pairs = zip(true[:-count], map(_jumps_among, true, changes), strict=False)
            if not any(is_float(own) and np.any(np.abs(each) > JUMP * (not own.any())) for own, each in pairs):
                return [finite(each) for each in changes[-count:]]
        return None

    evaluate(census := Beside(1, {}))
    chosen: dict[int, bool] = {}
    for at, on_sides, with_zeros in product(range(min(census.inputs, MOST_INPUTS)), (all, any), (True, False)):
        if at not in chosen and on_sides(gradient_changes(run, {at: with_zeros}) is not None for run in (1, -1)):
            chosen[at] = with_zeros
    runs = [gradient_changes(sign * each, chosen) for each in range(1, PAIRS + 1) for sign in (1, -1)]
    for at in (at for at, with_zeros in chosen.items() if not with_zeros):  # zeros may still move to one side
        runs += [gradient_changes(run, {at: True}) for run in (1, -1)]
    return [_Sides(own, [each[at] for each in runs if each]) for at, own in enumerate(true[-count:])]


@np.errstate(all="ignore")
def with_subgradients(
    outputs: Sequence[Output], count: int, evaluate: Evaluation, judge: Callable[[Sequence[Output]], Outcome]
) -> Outcome:
    """`judge`, for outputs of which the last `count` are gradients.

    The subgradients lie between the gradients at points nearby, where the inputs have moved by next to nothing and the
    function has not. An element that takes two values there may lie between them. One that takes more, and jumps by up
    to d, may be off by 2d. Where the jumps always add up to zero along an axis, as among tied maxima, the result's
    must too. All this holds to √u of the largest jump, and what is left over is judged as usual.

    A tie of many has more sides than there are runs, which shows in elements that jump in less than a quarter of them.
    A gradient that then still misfits is unchecked.
    """
    outcome = judge(outputs)
    if not outcome.judgement.problems or any(each.kind is Kind.WRONG_METADATA for each in outcome.judgement.problems):
        return outcome
    mended, open_ended, is_mended, adds_up = list(outputs[:-count]), set(), False, False
    for output, sides in zip(outputs[-count:], _kinks(evaluate, count), strict=True):
        if (got := output.value) is None:
            mended.append(output)
            continue
        jump, u = finite(np.real(widen(got) - sides.true)), (format_of(got.dtype) or FLOAT32).u
        lawful = sides.nearest(jump, u)
        mended.append(replace(output, value=np.where(lawful != 0, (widen(got) - lawful).astype(got.dtype), got)))
        is_mended = is_mended or bool(lawful.any())
        if sides.is_open_ended:
            open_ended.add(output.name)
            adds_up = adds_up or sides.adds_up(jump, u)  # over sides that no run has shown
    if not (is_mended or adds_up):
        return outcome
    outcome = judge(mended)
    if not outcome.judgement.problems:
        return replace(outcome, judgement=replace(outcome.judgement, verdict=Verdict.ROUNDING))
    measure = outcome.judgement.problems[0].measure
    if outcome.is_suspect or measure is None or measure.name not in open_ended:
        return outcome
    forward = judge([*outputs[:-count], *(replace(each, value=None) for each in outputs[-count:])])
    if forward.judgement.verdict is Verdict.BUG:
        return forward
    reason = f"these inputs have ties, where {measure.name} has more valid values than could be tried"
    return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, reason))
