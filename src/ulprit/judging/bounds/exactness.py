"""Whether a result is the true one, rounded once, where a plain float64 reference cannot tell."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.bounds.expectations import expectations
from ulprit.numerics.arithmetic import Arithmetic
from ulprit.numerics.ball import Ball, distance
from ulprit.numerics.comparison import Comparison, is_residual_telling
from ulprit.numerics.formats import FLOAT64, Array, Format, format_of, widen
from ulprit.rules.call import Call
from ulprit.rules.parts import size_of
from ulprit.rules.rule import Reference, Rule

LARGEST_PROOF = 2**22  # chosen: elements of all arrays of a call, or of one of its parts
LARGEST_IN_MPMATH = 2**13  # chosen: elements, each of which takes up to a millisecond


def is_exact(call: Call, rule: Rule, comparison: Comparison) -> bool:
    """For a comparison that fits. A saved result is worth a proof even where it differs from the plain reference."""
    if call.is_saved:
        return is_proved_exact(call, rule)
    return comparison.is_exact or (comparison.matches and is_proved_exact(call, rule))


def is_proved_exact(call: Call, rule: Rule) -> bool:
    """The rule is evaluated once more, with radii that bound only the reference's own error.

    Basic operations and sums then measure what they lose, and every other step keeps a float64 device's radius.
    False therefore means "not known".
    """
    size = size_of(call)
    if rule.reference is not Reference.RULE or size > LARGEST_PROOF:
        return False
    in_mpmath = call.is_saved and call.storage == FLOAT64 and rule.elementwise and size <= LARGEST_IN_MPMATH
    try:
        with replace(Arithmetic.sound(FLOAT64), storage=call.storage, is_reference=True, precise=in_mpmath).applied():
            return all(
                _is_rounded_once(got, expected, is_property=output is None)
                for _, got, expected, output in expectations(call, rule)
            )
    except NoJudgement:
        return False


def _is_rounded_once(got: Array, expected: Ball | Array, is_property: bool) -> bool:
    expected = expected if isinstance(expected, Ball) else Ball(np.asarray(expected))
    if is_property and is_residual_telling():
        return not distance(widen(got), widen(expected.value)).any()
    own, value = format_of(got.dtype), expected.value
    if own is None:
        return np.array_equal(got, value.astype(got.dtype) if expected.is_integer else value)
    value = value.astype(np.float64) if expected.is_integer else widen(value)
    pairs = [(got.real, value.real), (got.imag, value.imag)] if np.iscomplexobj(got) else [(got, value.real)]
    return all(_is_nearest(stored, true, expected.radii, own) for stored, true in pairs)


def _is_nearest(got: Array, value: Array, radius: Array, own: Format) -> bool:
    """Whether all of the ball rounds to `got`: |got − value| + radius is at most half of the gap to a neighbour."""
    wide, is_certain = widen(got), radius == 0
    gap = own.ulp(np.nextafter(wide, 0))
    is_inside = np.isfinite(wide) & (radius <= gap / 2 - np.abs(wide - value))
    return bool(np.all(np.where(is_certain, distance(wide, widen(value.astype(got.dtype))) == 0, is_inside)))
