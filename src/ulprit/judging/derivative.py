"""A derivative formula against the slope of the function that it belongs to.

Along a random direction v, the slope of each output comes from central differences in float64. Their
error e is measured, not assumed: it is the disagreement between the two sides and between two step
sizes, plus the rounding of the outputs. Where e is not small the function has a kink, a jump or the edge
of its domain, and any derivative is a convention. The other outputs, under random weights w, must give

    |Σ w·slope − formula| ≤ 8·√Σ(w·e)² + precision·√Σ(w·slope)².

This holds for a formula evaluated to `precision`; it misses an error that is smaller than the
differences' own, any error at a point where the function is not smooth, and one that needs extreme inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ulprit.numerics.formats import FLOAT64, Array
from ulprit.verdicts import Circumstance, Example, Kind, Problem, Verdict, Word

Arrays: TypeAlias = "dict[str, Array]"

STEP = 2.0**-18  # relative; near the cube root of u, where a central difference is at its best
SMOOTH = 2.0**-8  # chosen: the largest e, relative to the slope, at which a slope is believed
BAND_WIDTH = 8  # chosen: times the slopes' own error
MODERATE = 2.0**10  # chosen: sizes between this and its reciprocal are tested as they are
FINEST_STEP = 2.0**-28  # chosen: it still leaves half of float64's digits
# Chosen. Evenly spaced jumps can pass for a slope at one step size, so a mismatch has to recur at finer ones.
CONFIRMING_STEPS = (2.0**-23, FINEST_STEP)


class Direction(Word):
    BACKWARD = "backward"
    FORWARD = "forward-mode"


@dataclass(frozen=True)
class Differentiable:
    """A function at one point, with the framework's derivative there. Arrays are float64 or complex128."""

    point: Arrays  # the inputs that are differentiated
    evaluate: Callable[[Arrays], list[Array]]
    # (direction, weights of the outputs) -> the terms of Σ w·(J·v), by backward or by forward mode
    formula: Callable[[Arrays, Sequence[Array]], list[Array]]
    within_domain: Callable[[str, Array], Array]  # makes a direction one in which the op is defined
    precision: float
    has_finite_inputs: bool = True  # those that are not differentiated included


@dataclass(frozen=True)
class _Mismatch:
    formula: float
    slope: float
    allowance: float


def wrong_derivative(function: Differentiable, mode: Direction) -> Problem | None:
    """A mismatch has to recur in new directions before it counts."""
    random = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        if _mismatch(function, list(function.point), random, STEP) is None:
            return None
        for name in function.point:
            trials = [_mismatch(function, [name], random, step) for step in CONFIRMING_STEPS]
            if trials[0] is not None and all(trials):
                return _problem(name, mode, trials[0])
    return None


def _problem(name: str, mode: Direction, found: _Mismatch) -> Problem:
    error = abs(found.formula - found.slope)
    figures = (error, found.allowance, error / found.allowance) if np.isfinite(error) and found.allowance else ()
    example = Example(
        "the derivative along a random direction", [], f"{found.formula:.9g}", f"{found.slope:.9g}", 1, 1, *figures
    )
    summary = f"its {mode} derivative with respect to {name} is not the slope of the function that it computes"
    evidence = "compared with central differences in float64, away from kinks and within the op's domain"
    circumstance = Circumstance.FORWARD_MODE if mode is Direction.FORWARD else None
    return Problem(Verdict.BUG, Kind.WRONG_GRADIENT, summary, example, [evidence], circumstance=circumstance)


def _mismatch(function: Differentiable, names: list[str], random: np.random.Generator, step: float) -> _Mismatch | None:
    direction = {name: function.within_domain(name, _direction(function.point[name], random)) for name in names}

    def moved(share: float) -> list[Array]:
        return function.evaluate(
            {**function.point, **{name: function.point[name] + share * step * direction[name] for name in names}}
        )

    weights, terms, errors, all_smooth = [], [], [], True
    for values in zip(*map(moved, (0, 1, -1, 1 / 3, -1 / 3)), strict=True):
        slope, error, smooth = _slopes(step, *values)
        weights.append(np.where(smooth, _normal(slope, random), 0.0))
        terms.append(np.where(smooth, (np.conj(weights[-1]) * slope).real, 0.0))
        errors.append(np.where(smooth, np.abs(weights[-1]) * error, 0.0))
        all_smooth = all_smooth and bool(smooth.all())
    if not any(term.any() for term in terms):
        return None  # a flat function's derivative is a convention too, like a straight-through estimator's
    parts = function.formula(direction, weights)
    formula, slope_sum = sum(float(np.sum(part)) for part in parts), sum(float(np.sum(term)) for term in terms)
    if not np.isfinite(formula) and not (all_smooth and function.has_finite_inputs):
        return None  # zero weight times an infinite slope
    allowance = BAND_WIDTH * _norm(errors) + function.precision * max(
        _norm(terms), np.nan_to_num(_norm(parts), posinf=0.0)
    )
    return None if abs(formula - slope_sum) <= allowance else _Mismatch(formula, slope_sum, allowance)


def _slopes(
    step: float, here: Array, ahead: Array, behind: Array, near_ahead: Array, near_behind: Array
) -> tuple[Array, Array, Array]:
    slope = (ahead - behind) / (2 * step)
    bend = np.abs(ahead - 2 * here + behind) / step
    step_dependence = np.abs(slope - (near_ahead - near_behind) * 3 / (2 * step))
    error = bend + step_dependence + 4 * FLOAT64.u * np.abs(here) / step
    size = np.abs(slope)
    usual = np.median(size[np.isfinite(size)]) if np.isfinite(size).any() else 0.0
    return slope, error, np.asarray(np.isfinite(error) & (error <= SMOOTH * (size + usual)))


def _direction(x: Array, random: np.random.Generator) -> Array:
    """Each element moves in proportion to its size, which keeps it on its side of zero. Zeros move too."""
    size = np.where(np.isfinite(x), np.abs(x), 0.0)
    usual = np.median(size[size > 0]) if size.any() else 1.0
    return np.asarray(_normal(x, random) * np.where(x == 0, usual, size))


def tamed(x: Array) -> Array:
    """The same signs and zeros at moderate sizes. At extreme ones, formulas clamp or cancel and differences alias."""
    size, spread = np.abs(x), 1 + np.random.default_rng(2).random(x.shape)
    is_extreme = np.isfinite(x) & (x != 0) & ((size > MODERATE) | (size < 1 / MODERATE))
    target = np.where(size > 1, MODERATE / spread, spread / MODERATE)
    with np.errstate(all="ignore"):
        return np.where(is_extreme, x / size * target, x)


def without_ties(x: Array) -> Array:
    """A nearby point whose equal elements are many steps apart."""
    return np.asarray(x + 2**10 * STEP * _direction(x, np.random.default_rng(1)))


def _normal(like: Array, random: np.random.Generator) -> Array:
    values = random.standard_normal(np.shape(like))
    return np.asarray(values + 1j * random.standard_normal(np.shape(like)) if np.iscomplexobj(like) else values)


def _norm(arrays: Sequence[Array]) -> float:
    """Its squares could underflow."""
    return float(np.hypot.reduce([np.hypot.reduce(np.abs(array), None, initial=0.0) for array in arrays], initial=0.0))
