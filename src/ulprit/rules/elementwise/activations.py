"""Activation functions and their derivatives.

Where an infinite input makes the formula ∞·0, kernels give NaN or the limit, and the result has no bound.
A piecewise derivative has no defined value at NaN.
"""

from __future__ import annotations

import math

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import arithmetic, shortcut
from ulprit.numerics.ball import Ball, concatenate, floating, maximum, minimum, where
from ulprit.numerics.formats import Array
from ulprit.numerics.functions import exp, expm1, log, tanh
from ulprit.rules.elementwise.answers import beyond, binary, exactly, intermediate, pointwise, unary
from ulprit.rules.elementwise.formulas import (
    GELU_CUBIC,
    gelu,
    gelu_tanh_argument,
    normal_cdf,
    saturated,
    sigmoid,
    softplus,
)
from ulprit.rules.rule import rule


def _piecewise(x: Ball, condition: Ball, if_true: Ball, if_false: Ball) -> Ball:
    return where(condition, if_true, if_false).unbounded(np.isnan(x.value))


def _gated(g: Ball, x: Ball, passes: Ball) -> Ball | Array:
    """g or zero. Kernels select, or multiply by a mask, which turns a blocked infinity into NaN."""
    undefined = np.isnan(x.value) | (~passes.value & ~np.isfinite(g.value))
    return exactly(where(passes, g, 0).unbounded(undefined))


def _self_gated(x: Ball, gate: Ball) -> Ball:
    return (x * gate).unbounded(np.isinf(x.value) if x.is_complex else np.isneginf(x.value))


def _hard_gate(x: Ball) -> Ball:
    """Kernels compute (x + 3) / 6 or x / 6 + 1/2, and the second cancels near −3."""
    return minimum(maximum(x / 6 + 0.5, 0), 1)


unary(sigmoid, "sigmoid")
unary(lambda x: exactly(maximum(x, 0)), "relu")
unary(lambda x: _self_gated(x, sigmoid(x)), "silu")
unary(lambda x: _self_gated(x, tanh(softplus(x))), "mish")
unary(_hard_gate, "hardsigmoid")
unary(lambda x: _self_gated(x, _hard_gate(x)).unbounded(beyond(x.value, lambda top: top / 6)), "hardswish")
unary(lambda x: (-softplus(-x), None), "log_sigmoid_forward")
binary(lambda g, y: g * intermediate((1 - y) * y, y).conj(), "sigmoid_backward")
binary(lambda g, y: g * (1 - intermediate(y * y, y)).conj(), "tanh_backward")
binary(lambda x, slope: where(x > 0, x, x * slope), "leaky_relu", "_prelu_kernel")
pointwise("threshold_backward")(lambda g, x, threshold: _gated(g, x, x > threshold))
pointwise("hardtanh_backward")(lambda g, x, low, high: _gated(g, x, (x > low) & (x < high)))
pointwise("hardshrink_backward", "softshrink_backward")(lambda g, x, width: _gated(g, x, abs(x) > width))
pointwise("hardsigmoid_backward")(lambda g, x: _gated(g / 6, x, abs(x) < 3))
pointwise("hardshrink")(lambda x, width: exactly(where(abs(x) <= width, 0, x)))
pointwise("softshrink")(lambda x, width: where(abs(x) <= width, 0, where(x > 0, x - width, x + width)))


@pointwise("gelu")
def gelu_forward(x: Ball, *, approximate: str) -> Ball:
    return gelu(x, approximate)


@pointwise("gelu_backward")
def gelu_backward(g: Ball, x: Ball, *, approximate: str) -> Ball:
    near = saturated(x)
    if approximate == "tanh":
        t = tanh(gelu_tanh_argument(near))
        inner_slope = math.sqrt(2 / math.pi) * (1 + 3 * GELU_CUBIC * (near * near))
        slope = (0.5 * (1 + t) + 0.5 * near * (1 - t * t) * inner_slope).unbounded(beyond(x.magnitude, math.sqrt))
    else:
        slope = normal_cdf(x) + near * (exp(-0.5 * (near * near)) * (1 / math.sqrt(2 * math.pi)))
    return (g * slope).unbounded(np.isinf(x.value))


@pointwise("silu_backward")
def silu_backward(g: Ball, x: Ball) -> Ball:
    if x.is_complex:
        raise NoJudgement("autograd defines no derivative of silu for complex numbers")
    s = sigmoid(x)
    return (g * s * (1 + x * (1 - s))).unbounded(np.isinf(x.value))


@pointwise("mish_backward")
def mish_backward(g: Ball, x: Ball) -> Ball:
    t = tanh(softplus(x))
    return (g * (t + x * sigmoid(x) * (1 - t * t))).unbounded(np.isinf(x.value))


@pointwise("hardswish_backward")
def hardswish_backward(g: Ball, x: Ball) -> Ball:
    """Releases of PyTorch differ on which side's slope the kinks at ±3 take."""
    inner, outer = g * (x / 3 + 0.5), where(x > 0, g, 0)
    result = where(abs(x) < 3, inner, outer).or_else(where(abs(x) <= 3, inner, outer))
    return result.unbounded(np.isnan(x.value) | ((x.value <= -3) & ~np.isfinite(g.value)))


@rule("log_sigmoid_backward")  # not elementwise to the judge, because the buffer is empty on GPUs
def log_sigmoid_backward(g: Ball, x: Ball, buffer: Array) -> Ball:
    """The buffer holds z = exp(−|x|), rounded to the tensor's own format. The slope moves by δz / (1 + z)²."""
    z = np.exp(-x.magnitude)
    return (g * sigmoid(-x)).widened(g.magnitude * arithmetic().storage.ulp(z) / (1 + z) ** 2)


@pointwise("threshold")
def threshold(x: Ball, limit: Ball, value: Ball) -> Ball | Array:
    """NaN is not above the limit, so the documented formula replaces it, while most kernels keep it."""
    return exactly(_piecewise(x, x > limit, x, value))


@pointwise("leaky_relu_backward")
def leaky_relu_backward(g: Ball, x: Ball, slope: Ball, is_result: bool = False) -> Ball:
    return _piecewise(x, x > 0, g, g * slope)


@pointwise("_prelu_kernel_backward")
def prelu_backward(g: Ball, x: Ball, slope: Ball) -> tuple[Ball, Ball]:
    for_slope = where(x > 0, 0, x * g).unbounded((x.value > 0) & ~np.isfinite(g.value))
    return leaky_relu_backward(g, x, slope), for_slope


@rule("rrelu_with_noise_backward")  # outside training the noise may have any shape
def rrelu_backward(g: Ball, x: Ball, noise: Ball, low: float, high: float, training: bool, is_result: bool) -> Ball:
    return g * noise if training else leaky_relu_backward(g, x, floating((low + high) / 2))


@pointwise("elu")
def elu(x: Ball, alpha: Ball, scale: Ball, input_scale: Ball) -> Ball:
    below = expm1(x * input_scale)
    if shortcut("exp(x) − 1 is used in place of expm1, which cancels for small x"):
        below = below.or_else(exp(x * input_scale) - 1)
    return where(x > 0, x * scale, below * (floating(alpha) * scale))


@pointwise("celu")
def celu(x: Ball, alpha: Ball) -> Ball:
    return elu(x, alpha, floating(1.0), 1 / alpha)


@pointwise("elu_backward")
def elu_backward(g: Ball, alpha: Ball, scale: Ball, input_scale: Ball, is_result: bool, x: Ball) -> Ball:
    alpha = floating(alpha)
    below = x + alpha * scale if is_result else alpha * scale * exp(x * input_scale)
    result = _piecewise(x, x > 0, g * scale, (g * input_scale * below).or_else(g * (input_scale * below)))
    factor = max(1.0, float(np.abs(input_scale.value * alpha.value * scale.value)))
    return result.unbounded(beyond(g.magnitude, lambda top: top / factor))


def _exp_overflows(exponent: Array) -> Array | bool:
    """Kernels rely on softplus's threshold to keep exp(x) finite, and a caller may raise that."""
    return beyond(exponent, lambda top: math.log(top / 2))


@pointwise("softplus")
def softplus_forward(x: Ball, beta: Ball, limit: Ball) -> Ball:
    scaled = x * beta
    return where(scaled > limit, x, (softplus(scaled) / beta).unbounded(_exp_overflows(scaled.value)))


@pointwise("softplus_backward")
def softplus_backward(g: Ball, x: Ball, beta: Ball, limit: Ball) -> Ball:
    scaled = x * beta
    overflows = _exp_overflows(scaled.value + np.log(np.maximum(g.magnitude, 1)))
    return where(scaled > limit, g, (g * sigmoid(scaled)).unbounded(overflows))


@pointwise("logit")
def logit(argument: Ball, eps: float | None = None) -> Ball:
    """Above 1/2, eps makes the documented cases overlap, and either may win."""

    def log_odds(p: Ball) -> Ball:
        return log(p / (1 - p))

    x = floating(argument)
    if eps is None or eps < 0:
        return log_odds(x)
    low, high = floating(eps), 1 - floating(eps)
    result = log_odds(minimum(maximum(x, low), high))
    return result.or_else(log_odds(where(x < low, low, minimum(x, high)))) if eps > 0.5 else result


@pointwise("logit_backward")
def logit_backward(g: Ball, x: Ball, eps: float | None = None) -> Ball:
    slope = (g / (x * (1 - x))).unbounded((x.value == 0) & np.signbit(x.value))  # either infinity
    if eps is None or eps < 0:
        return where((x < 0) | (x > 1), np.nan, slope)
    return _piecewise(x, (x < eps) | (x > 1 - floating(eps)), floating(0.0), slope)


def _halves(x: Ball, dim: int) -> tuple[Ball, Ball]:
    return x.moved(lambda array: np.split(array, 2, dim)[0]), x.moved(lambda array: np.split(array, 2, dim)[1])


@rule("glu")
def glu(x: Ball, dim: int) -> Ball:
    a, b = _halves(x, dim)
    return a * sigmoid(b)


@rule("glu_backward")
def glu_backward(g: Ball, x: Ball, dim: int) -> Ball:
    a, b = _halves(x, dim)
    s = sigmoid(b)
    return concatenate([g * s, (1 - s) * s * g * a], dim)


@rule("glu_jvp")
def glu_jvp(result: Ball, x: Ball, dx: Ball, dim: int) -> Ball:
    s = sigmoid(_halves(x, dim)[1])
    da, db = _halves(dx, dim)
    return da * s + result * (db - s * db)


@rule("glu_backward_jvp")
def glu_backward_jvp(grad_x: Ball, g: Ball, x: Ball, dg: Ball, dx: Ball, dim: int) -> Ball:
    (a, b), (da, db), grad_a = _halves(x, dim), _halves(dx, dim), _halves(grad_x, dim)[0]
    s = sigmoid(b)
    d_grad_a = dg * s + grad_a * (db - db * s)
    return concatenate([d_grad_a, d_grad_a * (a - a * s) + grad_a * (da - da * s - (a - a * s) * s * db)], dim)
