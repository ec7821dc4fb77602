"""Losses that have one term for each element."""

from __future__ import annotations

import math

import numpy as np

from ulprit.numerics.arithmetic import arithmetic, shortcut
from ulprit.numerics.ball import Ball, floating, maximum, minimum, where
from ulprit.numerics.formats import Array
from ulprit.numerics.functions import log, log1p
from ulprit.rules.elementwise.formulas import sigmoid, softplus
from ulprit.rules.losses.reduction import gradient, reduced
from ulprit.rules.reductions.moments import squared_size
from ulprit.rules.rule import Witness, rule
from ulprit.verdicts import Cause

DIFFERENCES = Witness(factors=(0,), zeros=(1,))
LOWEST_LOGARITHM = -100.0  # documented for binary cross entropy
LOWEST_DENOMINATOR = 1e-12  # what PyTorch's kernels use in its derivative, on every device
UNWEIGHTED = np.ones(())


@rule("mse_loss", witness=DIFFERENCES)
def mse(x: Array, target: Array, reduction: int) -> Ball:
    return reduced(lambda x, target: squared_size(floating(x) - target), [x, target], reduction)


@rule("mse_loss_backward")
def mse_backward(g: Array, x: Array, target: Array, reduction: int) -> Ball:
    return gradient(lambda x, target: 2.0 * (x - target), g, [x, target], reduction)


@rule("smooth_l1_loss", witness=DIFFERENCES)
def smooth_l1(x: Array, target: Array, reduction: int, beta: Ball) -> Ball:
    def term(x: Ball, target: Ball) -> Ball:
        gap = abs(floating(x) - target)
        return where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta) if beta.value else gap

    return reduced(term, [x, target], reduction)


@rule("huber_loss", witness=DIFFERENCES)
def huber(x: Array, target: Array, reduction: int, delta: Ball) -> Ball:
    def term(x: Ball, target: Ball) -> Ball:
        gap = abs(floating(x) - target)
        return where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta))

    return reduced(term, [x, target], reduction)


def _clipped(x: Ball, limit: Ball) -> Ball:
    return minimum(maximum(x, -limit), limit)


@rule("smooth_l1_loss_backward")
def smooth_l1_backward(g: Array, x: Array, target: Array, reduction: int, beta: Ball) -> Ball:
    def slope(x: Ball, target: Ball) -> Ball:
        gap = x - target
        # With beta = 0 there is a kink, at which any slope between −1 and 1 is right.
        return _clipped(gap, beta) / beta if beta.value else Ball(np.sign(gap.value), (gap.value == 0) * 1.0)

    return gradient(slope, g, [x, target], reduction)


@rule("huber_loss_backward")
def huber_backward(g: Array, x: Array, target: Array, reduction: int, delta: Ball) -> Ball:
    return gradient(lambda x, target: _clipped(x - target, delta), g, [x, target], reduction)


def _or_unweighted(weight: Array | None) -> Array:
    return UNWEIGHTED if weight is None else weight


@rule("binary_cross_entropy")
def binary_cross_entropy(x: Array, target: Array, weight: Array | None, reduction: int) -> Ball:
    subtracts_first = shortcut("it computes log(1 − x) from the rounded difference, which loses small x")

    def term(x: Ball, target: Ball, weight: Ball) -> Ball:
        hit = maximum(log(x), LOWEST_LOGARITHM)
        miss = maximum(log(1 - x) if subtracts_first else log1p(-x), LOWEST_LOGARITHM)
        return ((target - 1) * miss - target * hit) * weight

    return reduced(term, [x, target, _or_unweighted(weight)], reduction)


@rule("binary_cross_entropy_backward")
def binary_cross_entropy_backward(g: Array, x: Array, target: Array, weight: Array | None, reduction: int) -> Ball:
    def slope(x: Ball, target: Ball, weight: Ball) -> Ball:
        return (x - target) / maximum((1 - x) * x, LOWEST_DENOMINATOR) * weight

    return gradient(slope, g, [x, target, _or_unweighted(weight)], reduction)


@rule("binary_cross_entropy_with_logits")
def with_logits(x: Array, target: Array, weight: Array | None, pos_weight: Array | None, reduction: int) -> Ball:
    """(1 − t)·x + (1 + (pos_weight − 1)·t)·softplus(−x), the usual form, whose error is absolute for negative x.

    An infinite logit has a loss of zero or infinity, of which that form can make NaN.
    """

    def term(x: Ball, target: Ball, weight: Ball, positive: Ball) -> Ball:
        factor = 1 if pos_weight is None else 1 + (positive - 1) * target
        loss = (1 - target) * x + softplus(-x) * factor
        if pos_weight is None:  # the same as max(x, 0) − t·x + log(1 + exp(−|x|))
            loss = loss.widened(arithmetic().step * np.abs(target.value * x.value))
        infinite = np.isinf(x.value)
        if infinite.any():
            share = np.where(x.value > 0, 1 - target.value, target.value * positive.value)
            limit = Ball(np.where(share == 0, 0.0, share * np.inf))
            loss = where(infinite, limit.unbounded(shortcut("its formula makes NaN of an infinite logit")), loss)
        return loss * weight

    return reduced(term, [x, target, _or_unweighted(weight), _or_unweighted(pos_weight)], reduction)


def _exp_overflows(z: Ball) -> Array:
    taken = shortcut("it forms exp(−target·input), which overflows although the result does not", Cause.OVERFLOW)
    return np.asarray(taken & (z.value + z.radius > math.log(arithmetic().steps.largest)))


@rule("soft_margin_loss")
def soft_margin(x: Array, target: Array, reduction: int) -> Ball:
    def term(x: Ball, target: Ball) -> Ball:
        z = -(x * target)
        return softplus(z).unbounded(_exp_overflows(z))

    return reduced(term, [x, target], reduction)


@rule("soft_margin_loss_backward")
def soft_margin_backward(g: Array, x: Array, target: Array, reduction: int) -> Ball:
    def slope(x: Ball, target: Ball) -> Ball:
        z = -(x * target)
        return (-target * sigmoid(z)).unbounded(_exp_overflows(z + np.log(np.maximum(target.magnitude, 1))))

    return gradient(slope, g, [x, target], reduction)
