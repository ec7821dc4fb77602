"""Fused optimizer steps, from the algorithms in the documentation of torch.optim.

Fused kernels work in float32 or wider, hyperparameters included: in bfloat16, 1 − β₂ would be zero.
All that 16-bit tensors may add is one rounding of each value that is stored and then used again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeAlias

import numpy as np

from ulprit.numerics.arithmetic import Arithmetic, arithmetic
from ulprit.numerics.ball import Ball, ball, maximum
from ulprit.numerics.formats import Array
from ulprit.numerics.functions import sqrt
from ulprit.rules.elementwise.formulas import power
from ulprit.rules.rule import Expected, rule

Setting: TypeAlias = "float | Array"  # a number, or a tensor with one element
Step: TypeAlias = Callable[..., list[Expected]]


def _setting(value: Setting) -> Ball:
    return ball(np.asarray(value).flat[0])


def _is_skipped(found_inf: Array | None) -> bool:
    return found_inf is not None and bool(np.any(found_inf == 1))


def _stored(x: Ball) -> Ball:
    current = arithmetic()
    return x.widened(current.storage.u * x.magnitude) if current.storage.bits < current.steps.bits else x


def _fused(*ops: str) -> Callable[[Step], Step]:
    def register(step: Step) -> Step:
        @wraps(step)
        def in_working_precision(*args: Any, **options: Any) -> list[Expected]:
            current = arithmetic()
            with replace(current, steps=Arithmetic.sound(current.steps).steps).applied():
                return step(*args, **options)

        return rule(*ops, elementwise=True, each_tensor=True)(in_working_precision)

    return register


def _gradients(grad: Array, scale: Array | None, maximize: bool) -> tuple[Ball | Array, Ball]:
    """The gradient that is left in its tensor, and the one to descend along."""
    if scale is None:
        return grad, -ball(grad) if maximize else ball(grad)
    unscaled = ball(grad) / _setting(scale)
    return unscaled, _stored(-unscaled if maximize else unscaled)


def _decayed(g: Ball, weight: Ball, decay: float) -> Ball:
    return g + weight * decay if decay else g


@_fused("_fused_sgd")
def sgd(
    parameter: Array,
    grad: Array,
    velocity: Array | None,
    *,
    weight_decay: float,
    momentum: float,
    lr: Setting,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Array | None,
    found_inf: Array | None,
) -> list[Expected]:
    if _is_skipped(found_inf):
        return [parameter, grad, velocity]
    weight, (left, g) = ball(parameter), _gradients(grad, grad_scale, maximize)
    g = _decayed(g, weight, weight_decay)
    if velocity is None or not momentum:
        return [weight - _setting(lr) * g, left, velocity]
    moved = g if is_first_step else ball(velocity) * momentum + (1 - ball(dampening)) * g
    direction = g + _stored(moved) * momentum if nesterov else _stored(moved)
    return [weight - _setting(lr) * direction, left, moved]


def _moving_average(old: Array, new: Ball, beta: Ball) -> Ball:
    """As a weighted sum or as a lerp. At an infinite value the first gives infinity and the second NaN."""
    start, rate = ball(old), 1 - beta
    weighted = beta * start + rate * new
    # A lerp rounds new − old and its product with the rate, each at up to the size of old.
    return weighted.widened(2 * arithmetic().step * start.magnitude).unbounded(
        np.isinf(start.value) | np.isinf(new.value)
    )


def _adam(decoupled: bool) -> Step:
    def step(
        parameter: Array,
        grad: Array,
        mean: Array,
        square: Array,
        largest: Array | None,
        count: Array,
        *,
        lr: Setting,
        beta1: Setting,
        beta2: Setting,
        weight_decay: float,
        eps: float,
        amsgrad: bool,
        maximize: bool,
        grad_scale: Array | None,
        found_inf: Array | None,
    ) -> list[Expected]:
        if _is_skipped(found_inf):
            return [parameter, grad, mean, square, largest]
        rate, first, second, steps = map(_setting, (lr, beta1, beta2, count))
        weight, (left, g) = ball(parameter), _gradients(grad, grad_scale, maximize)
        if not decoupled:
            g = _decayed(g, weight, weight_decay)
        elif weight_decay:
            weight = weight * (1 - rate * weight_decay)
        new_mean = _moving_average(mean, g, first)
        new_square = second * ball(square) + ((1 - second) * g * g).or_else((1 - second) * (g * g))
        peak = maximum(largest, new_square) if amsgrad and largest is not None else new_square
        denominator = sqrt(_stored(peak)) / sqrt(1 - power(second, steps)) + eps
        update = rate / (1 - power(first, steps)) * _stored(new_mean) / denominator
        return [weight - update, left, new_mean, new_square, peak if amsgrad else largest]

    return step


_fused("_fused_adam")(_adam(decoupled=False))
_fused("_fused_adamw")(_adam(decoupled=True))


@_fused("_fused_adagrad")
def adagrad(
    parameter: Array,
    grad: Array,
    squares: Array,
    count: Array,
    *,
    lr: Setting,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: Array | None,
    found_inf: Array | None,
) -> list[Expected]:
    if _is_skipped(found_inf):
        return [parameter, grad, squares, count]
    weight, (left, g) = ball(parameter), _gradients(grad, grad_scale, maximize)
    g = _decayed(g, weight, weight_decay)
    summed = ball(squares) + g * g
    rate = _setting(lr) / (1 + (_setting(count) - 1) * lr_decay)
    return [weight - rate * g / (sqrt(_stored(summed)) + eps), left, summed, count]
