"""Draws from continuous distributions: every element lies in the support, and together they follow the CDF."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import FLOAT64, Array, format_of, widen
from ulprit.numerics.sums import total
from ulprit.rules.movement.conversion import require_shape
from ulprit.rules.movement.copies import shape_given
from ulprit.rules.random.statistics import Parameter, blur, follows, within
from ulprit.rules.rule import Expected, Outputs, Property, rule

# chosen: tails are cut where one draw in 10²³ lies beyond, so no tensor that fits in memory has a sound draw there.
TAIL = 53.0  # the exponent of that probability
NORMAL_TAIL = math.sqrt(2 * TAIL)


def _by_parts(got: Array, test: Callable[[Array], list[Expected]]) -> list[Expected]:
    """A complex draw is two real ones."""
    if got.dtype.kind != "c":
        return test(got)
    parts, *properties = test(np.stack([got.real, got.imag], -1))
    return [np.ascontiguousarray(parts, got.real.dtype).view(got.dtype)[..., 0], *properties]


@rule("uniform", "rand", "rand_like")
def uniform(size: Array | Sequence[int], low: float = 0.0, high: float = 1.0, *, got: Outputs) -> list[Expected]:
    """[0, 1) is held to the letter. Other bounds are rounded, and scaling to them may round up to the upper one."""
    require_shape(got[0], shape_given(size))
    own, scale = format_of(got[0].dtype) or FLOAT64, max(abs(low), abs(high))

    def test(draws: Array) -> list[Expected]:
        bottom = low if own.holds(np.asarray(low)) else low - own.ulp(np.asarray(low))
        top = 1 - own.u if (low, high) == (0, 1) else high + blur(draws, scale)
        shape = follows(draws, lambda x: np.clip((x - low) / (high - low), 0, 1), offset=low)
        return [within(draws, bottom, top), *shape]

    return _by_parts(got[0], test)


def _normal(draws: Array, mean: Parameter, deviation: Parameter) -> list[Expected]:
    reach = NORMAL_TAIL * deviation
    reach = reach + blur(draws, np.abs(mean) + reach)
    shape = follows(draws, lambda x, mean, scale: special.ndtr((x - mean) / scale), mean, deviation, offset=mean)
    return [within(draws, mean - reach, mean + reach), *shape]


@rule("normal")
def normal(mean: Parameter, deviation: Parameter, size: Sequence[int] | None = None, *, got: Outputs) -> list[Expected]:
    """The parts of a complex draw share the variance. A plain number as its mean may be added to both."""
    require_shape(got[0], np.broadcast_shapes(np.shape(mean), np.shape(deviation)) if size is None else size)
    centre, scale = widen(np.asarray(mean)), widen(np.asarray(deviation))
    if got[0].dtype.kind != "c":
        return _normal(got[0], centre, scale)
    imaginary = centre.imag
    if not isinstance(mean, np.ndarray) and abs(got[0].imag.mean() - mean) < abs(got[0].imag.mean()):
        imaginary = centre
    centre = np.stack([centre.real, imaginary], -1) if centre.any() else np.zeros(())
    return _by_parts(got[0], lambda draws: _normal(draws, centre, scale[..., None] / math.sqrt(2)))


@rule("normal.default", "normal.out", "normal_functional", "randn", "randn_like")
def normal_fill(size: Array | Sequence[int], mean: float = 0.0, scale: float = 1.0, *, got: Outputs) -> list[Expected]:
    return normal(mean, scale, shape_given(size), got=got)


def _keyed(op: str, define: Callable[..., list[Expected]]) -> None:
    @rule(op)
    def draw(x: Array, key: Array, *parameters: float, got: Outputs) -> list[Expected]:
        """A batch may hold one key twice, so only the draws of a single key are known to be independent."""
        return define(x, *parameters, got=got)[: None if key.ndim == 1 else 1]


_keyed("_philox_uniform", uniform)
_keyed("_philox_normal", normal_fill)


@rule("log_normal")
def log_normal(x: Array, mean: float, deviation: float, *, got: Outputs) -> list[Expected]:
    """The normal variate may be rounded before it is exponentiated, which moves F by its blur times the density."""
    draws, reach = got[0], NORMAL_TAIL * deviation
    require_shape(draws, x.shape)
    slack = float(blur(draws, abs(mean) + deviation)) / deviation / math.sqrt(2 * math.pi)
    top = np.exp(mean + reach + blur(draws, abs(mean) + reach + 1))
    shape = follows(draws, lambda x: special.ndtr((np.log(np.maximum(x, 0)) - mean) / deviation), slack=slack)
    return [within(draws, 0.0, top + blur(draws, 0.0)), *shape]


@rule("exponential")
def exponential(x: Array, rate: float, *, got: Outputs) -> list[Expected]:
    require_shape(got[0], x.shape)
    shape = follows(got[0], lambda x: -np.expm1(-rate * np.maximum(x, 0)))
    return [within(got[0], 0.0, TAIL / rate + blur(got[0], 0.0)), *shape]


@rule("cauchy")
def cauchy(x: Array, median: float, scale: float, *, got: Outputs) -> list[Expected]:
    require_shape(got[0], x.shape)
    shape = follows(got[0], lambda x: 0.5 + np.arctan((x - median) / scale) / np.pi, offset=median)
    return [within(got[0], -np.inf, np.inf), *shape]


@rule("_standard_gamma")
def gamma(concentration: Array, generator: object, *, got: Outputs) -> list[Expected]:
    """P(X > a + √(2at) + t) ≤ e⁻ᵗ, the sub-gamma tail bound."""
    require_shape(got[0], concentration.shape)
    a = widen(concentration)
    top = a + np.sqrt(2 * a * TAIL) + TAIL
    shape = follows(got[0], lambda x, a: np.asarray(special.gammainc(a, np.maximum(x, 0))), a)
    return [within(got[0], 0.0, top + blur(got[0], top)), *shape]


@rule("_sample_dirichlet")
def dirichlet(concentration: Array, generator: object, *, got: Outputs) -> list[Expected]:
    """Each row adds up to one, and one component of each, taken in turn, has its beta distribution."""
    require_shape(got[0], concentration.shape)
    if not concentration.size:
        return [got[0]]
    width = concentration.shape[-1] if concentration.ndim else 1
    a, draws = widen(concentration).reshape(-1, width), got[0].reshape(-1, width)
    turn = np.arange(len(a)), np.arange(len(a)) % width
    shape = follows(draws[turn], lambda x, a, b: special.betainc(a, b, np.clip(x, 0, 1)), a[turn], a.sum(1) - a[turn])
    sums = total(draws, 1)
    one = Ball(np.ones(len(a)), sums.radius + widen(blur(draws, widen(draws))).sum(1)).unbounded(~np.isfinite(a.sum(1)))
    return [within(got[0], 0.0, 1.0), Property("each row's sum", sums.value, one), *shape]
