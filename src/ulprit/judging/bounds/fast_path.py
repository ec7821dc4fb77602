"""The usual case, at a fraction of the cost: every element is finite and well inside its allowance.

The rule is evaluated with radii that may come out too small but never too large, so whatever fits here fits
the true allowance. Anything else is left to `ulprit.numerics.comparison`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from ulprit.judging.bounds.expectations import expectations
from ulprit.numerics.arithmetic import Arithmetic
from ulprit.numerics.ball import Ball
from ulprit.numerics.comparison import doubt_of, is_known, measure
from ulprit.numerics.formats import Array, format_of
from ulprit.rules.call import Call
from ulprit.rules.rule import Rule


@dataclass
class QuickFit:
    """`ratios` are errors over allowances, by output. They may be too large, but none is above one."""

    matches: bool  # the reference's values, rounded once
    is_known: bool = True  # that those are the true ones
    closeness: float = 0.0
    ratios: dict[str, Array] = field(default_factory=dict)


def quick_fit(call: Call, rule: Rule, assumed: Arithmetic, asks_if_exact: bool) -> QuickFit | None:
    seen, has_a_bound = QuickFit(asks_if_exact), False
    with replace(assumed, is_fast_path=True).applied():
        for name, got, expected, _ in expectations(call, rule):
            if not got.size:
                continue
            radius = expected.radii.flat[0] if isinstance(expected, Ball) and expected.size else 0.0
            has_a_bound = has_a_bound or math.isfinite(radius)
            if not _fits(name, got, expected, assumed, seen):
                return None
    return seen if has_a_bound else None


def _fits(name: str, got: Array, expected: Ball | Array, assumed: Arithmetic, seen: QuickFit) -> bool:
    own = format_of(got.dtype)
    is_usual = isinstance(expected, Ball) and expected.value.dtype == np.float64 and expected.shape == got.shape
    if own is None or got.dtype.kind == "c" or not isinstance(expected, Ball) or not is_usual or not got.ndim:
        found = measure(name, got, expected)
        seen.matches = seen.matches and found.matches
        seen.is_known = seen.is_known and seen.matches and found.is_exact
        return found.is_identical or not found.wrong.any()
    if seen.matches or expected.is_exact:
        if np.array_equal(expected.value.astype(got.dtype), got):
            seen.is_known = seen.is_known and is_known(got, expected.value, doubt_of(got, expected))
            return True
        seen.matches = False
    ratio = got.astype(np.float64)
    ratio -= expected.value
    np.abs(ratio, out=ratio)
    ratio /= expected.radius + (own.ulp(expected.value) if own.bits < assumed.steps.bits else own.smallest)
    closeness = float(ratio.max())
    seen.closeness, seen.ratios[name] = max(seen.closeness, closeness), ratio
    return closeness <= 0.5 or (closeness <= 1 and own.bits < assumed.steps.bits) or _fits_its_radius(ratio, expected)


def _fits_its_radius(ratio: Array, expected: Ball) -> bool:
    """The smallest step that kept 0/0 out of the ratios must not have let an element pass."""
    return bool(ratio.max() < 1 - 2.0**-20 and np.all(expected.radii[ratio > 0.5] > 2.0**-100))
