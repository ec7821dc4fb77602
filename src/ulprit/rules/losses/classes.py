"""Losses whose targets are class indices."""

from __future__ import annotations

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import Ball, ball, maximum, where
from ulprit.numerics.formats import Array
from ulprit.numerics.sums import Axes, accumulate
from ulprit.rules.losses.reduction import MEAN, NONE, reduced
from ulprit.rules.reductions.blocks import Formula, itself, squeezed, total_of
from ulprit.rules.rule import Expected, Outputs, Witness, rule
from ulprit.verdicts import Kind


def _checked(target: Array, classes: int) -> Array:
    if np.any((target < 0) | (target >= classes)):
        raise NoJudgement("a target is no valid class, so the result is unspecified", Kind.INCONCLUSIVE)
    return target


def _rows(x: Array) -> Array:
    """Scores as (batch, class, …), where one sample may come without a batch axis."""
    return np.atleast_2d(x)


def _weighted_targets(x: Array, target: Array, weight: Array | None, ignored: int) -> tuple[Array, Array, Ball]:
    """Each sample's class, whether it counts, and its weight, with length one on the class axis."""
    target = target.astype(np.int64).reshape(x.shape[0], 1, *x.shape[2:])
    counts = target != ignored
    _checked(target[counts], x.shape[1])
    target = np.where(counts, target, 0)
    return target, counts, where(counts, 1.0 if weight is None else ball(weight.reshape(-1)[target]), 0.0)


@rule("nll_loss_forward", "nll_loss2d_forward", witness=Witness(factors=(0,), addends=(2,)))
def nll(x: Array, target: Array, weight: Array | None, reduction: int, ignored: int) -> list[Expected]:
    """Only a mean defines the total weight. The CPU keeps a few levels of partial sums in the output's type.

    Without weights the total is a count, which only CUDA's kernel for images adds up in that type. A count that the
    type holds is exact in any order.
    """
    rows = _rows(x)
    classes, counts, weights = _weighted_targets(rows, target, weight, ignored)
    scores = np.take_along_axis(rows, classes, 1) if rows.size else np.zeros(classes.shape)
    terms = where(counts, -ball(scores) * weights, 0.0)
    if reduction == NONE:
        return [terms.reshape(target.shape if x.ndim > 1 else ()), None]
    loss = squeezed(total_of(itself, [terms], in_place=True), None)
    total_weight = squeezed(total_of(itself, [weights], in_place=weight is not None or x.ndim > 2), None)
    if weight is None and np.count_nonzero(counts) <= 2 ** arithmetic().storage.bits:
        total_weight = Ball(total_weight.value)
    return [loss / total_weight, total_weight] if reduction == MEAN else [loss, None]


@rule("nll_loss_backward", "nll_loss2d_backward")
def nll_backward(
    g: Ball, x: Array, target: Array, weight: Array | None, reduction: int, ignored: int, total_weight: Ball
) -> Ball:
    classes, counts, weights = _weighted_targets(_rows(x), target, weight, ignored)
    g = g.reshape(classes.shape if reduction == NONE else ())
    slopes = where(counts, -(g / total_weight.reshape(()) if reduction == MEAN else g) * weights, 0.0)

    def scattered(values: Array) -> Array:
        dense = np.zeros(_rows(x).shape)
        if dense.size:
            np.put_along_axis(dense, classes, values, 1)
        return dense.reshape(x.shape)

    return slopes.moved(scattered)


def _shortfall(margin: Ball, right: Ball, other: Ball) -> Ball:
    """margin − right + other, in either order."""
    return (margin - right + other).widened(arithmetic().step * margin.magnitude)


def _sample_losses(losses: Ball, reduction: int, got: Array) -> Ball:
    """A single sample's loss has shape () or (1,), depending on how its target was given."""
    result = reduced(itself, [losses.reshape((losses.shape[0],))], reduction)
    return result.reshape(got.shape) if result.size == got.size == 1 else result


def _sample_gradients(g: Ball, rows: Array, reduction: int) -> Ball:
    """Both margin losses divide by the number of classes."""
    return g.reshape((-1, 1)) / (rows.size if reduction == MEAN else rows.shape[1])


def _margins(rows: Array, target: Array, margin: Ball, weight: Array | None) -> tuple[Ball, Array, Ball]:
    """The shortfall against every class, which class is the target, and the target's weight."""
    classes = _checked(target.reshape(-1, 1), rows.shape[1])
    shortfalls = _shortfall(margin, ball(np.take_along_axis(rows, classes, 1)), ball(rows))
    return shortfalls, np.arange(rows.shape[1]) == classes, ball(1.0 if weight is None else weight[classes])


@rule("multi_margin_loss")
def multi_margin(
    x: Array, target: Array, p: float, margin: Ball, weight: Array | None, reduction: int, *, got: Outputs
) -> Ball:
    rows = _rows(x)
    shortfalls, is_target, weights = _margins(rows, target, margin, weight)
    hinges = _hinge(shortfalls)
    terms = where(is_target, 0.0, (hinges if p == 1 else hinges * hinges) * weights)
    return _sample_losses(total_of(itself, [terms], 1, in_place=True) / rows.shape[1], reduction, got[0])


def _hinge(shortfalls: Ball) -> Ball:
    """Kernels add a term only if it is positive, which leaves NaN out, as C's fmax does. Others pass it on."""
    undefined = np.isnan(shortfalls.value)
    return where(undefined, 0.0, maximum(shortfalls, 0.0)).unbounded(undefined)


def _step(shortfalls: Ball) -> Ball:
    """The slope of a hinge. It has none at NaN."""
    return where(shortfalls > 0.0, 1.0, 0.0).unbounded(np.isnan(shortfalls.value))


@rule("multi_margin_loss_backward")
def multi_margin_backward(
    g: Ball, x: Array, target: Array, p: float, margin: Ball, weight: Array | None, reduction: int
) -> Ball:
    rows = _rows(x)
    shortfalls, is_target, weights = _margins(rows, target, margin, weight)
    slopes = _step(shortfalls) if p == 1 else (2.0 * maximum(shortfalls, 0.0)).unbounded(np.isnan(shortfalls.value))
    slopes = where(is_target, 0.0, slopes * (_sample_gradients(ball(1.0), rows, reduction) * weights))
    result = where(is_target, -total_of(itself, [slopes], 1, in_place=True), slopes) * g.reshape((-1, 1))
    return result.reshape(x.shape)


class _Labels:
    """Each sample's labels, which end at its first negative entry. Arrays are (batch, label, class)."""

    def __init__(self, x: Array, target: Array) -> None:
        self.rows, labels = _rows(x), _rows(target)
        listed = np.logical_and.accumulate(labels >= 0, 1)
        _checked(labels[listed], self.rows.shape[1])
        longest = int(np.max(listed.sum(1), initial=0))
        labels, listed = np.where(listed, labels, 0)[:, :longest], listed[:, :longest]
        self.places = np.nonzero(listed)[0], labels[listed]
        self.listed, self.is_target = listed, np.zeros(self.rows.shape, bool)
        self.is_target[self.places] = True
        right = np.take_along_axis(self.rows, labels, 1)
        self._operands = [right[:, :, None], self.rows[:, None, :], listed[:, :, None], ~self.is_target[:, None, :]]

    def total(self, of_shortfall: Formula, axes: Axes) -> Ball:
        """A sum over pairs of a label and a class that is no label."""

        def term(right: Ball, other: Ball, is_listed: Ball, is_other: Ball) -> Ball:
            return where(is_listed & is_other, of_shortfall(_shortfall(ball(1.0), right, other)), 0.0)

        return squeezed(total_of(term, self._operands, axes, in_place=True), axes)


@rule("multilabel_margin_loss_forward")
def multilabel_margin(x: Array, target: Array, reduction: int, *, got: Outputs) -> list[Expected]:
    labels = _Labels(x, target)
    losses = labels.total(_hinge, (1, 2)) / labels.rows.shape[1]
    return [_sample_losses(losses, reduction, got[0]), labels.is_target.astype(x.dtype).reshape(target.shape)]


@rule("multilabel_margin_loss_backward")
def multilabel_margin_backward(g: Ball, x: Array, target: Array, reduction: int, is_target: object) -> Ball:
    labels = _Labels(x, target)
    share = _sample_gradients(ball(1.0), labels.rows, reduction)[0, 0]

    def slope(shortfall: Ball) -> Ball:
        return _step(shortfall) * share

    def at_their_classes(values: Array) -> Array:
        dense = np.zeros(labels.rows.shape)
        np.add.at(dense, labels.places, values[labels.listed])
        return dense

    of_labels = accumulate(at_their_classes, labels.total(slope, 2), labels.listed.shape[1])
    return ((labels.total(slope, 1) - of_labels) * g.reshape((-1, 1))).reshape(x.shape)
