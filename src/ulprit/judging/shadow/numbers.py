"""How two constants or two weights differ, in words, and whether that is only by rounding."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ulprit.judging.shadow.floor import is_short
from ulprit.judging.shadow.given import beyond_a_cast
from ulprit.judging.shadow.likeness import as_numbers, gap, tamed
from ulprit.judging.shadow.program import Term
from ulprit.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Array, Format, format_of
from ulprit.verdicts import Verdict

TABLE_ULPS = 2**10  # chosen: angles of some hundreds, each rounded twice


def number(value: Any, digits: int = 7) -> str:
    return f"{value:.{digits}g}".replace("e-0", "e-").replace("e+0", "e") if isinstance(value, float) else repr(value)


def both(own: Any, other: Any) -> str:
    digits = next((each for each in (7, 10) if number(own, each) != number(other, each)), 17)
    return f"{number(own, digits)} here, {number(other, digits)} there"


def are_one_constant(own: float, other: float, stored: Format) -> bool:
    """Equal once they are rounded, or two stand-ins for −∞."""
    is_near = math.isclose(own, other, rel_tol=stored.u) and not (is_short(own) and stored != FLOAT32)
    return is_near or max(own, other) <= -FLOAT16.largest


def follow_their_dtypes(own: float, other: float, mine: Format, theirs: Format) -> bool:
    """Whether each is the same property of its side's dtype, like a default eps."""
    properties = zip(*((2 * each.u, each.smallest_normal, each.largest) for each in (mine, theirs)), strict=True)
    return (own > 0) == (other > 0) and (abs(own), abs(other)) in properties


def of_other_values(term: Term, mine: Array, theirs: Array) -> tuple[str, Verdict]:
    far, (a, b) = beyond_a_cast(mine, theirs), (as_numbers(mine), as_numbers(theirs))
    own = min(filter(None, (format_of(mine.dtype), format_of(theirs.dtype))), key=lambda e: e.bits, default=None)
    if not far.any() or (own and mine.size == 1 and are_one_constant(a.real.item(), b.real.item(), FLOAT32)):
        return "differs from the reference's by a cast", Verdict.ROUNDING
    for narrow in (BFLOAT16, FLOAT16) if own and own.bits >= FLOAT32.bits and mine.size > 1 else ():
        for side, x, y in (("here", a, b), ("there", b, a)):
            if narrow.holds(x).all() and np.all(np.abs(x - y) <= narrow.ulp(y) / 2) and not is_short(x):
                return f"has been rounded to {narrow.name} {side}", Verdict.IMPRECISE
    error = np.where(far, np.nan_to_num(np.abs(a - b), nan=np.inf), -1)
    index, count = np.unravel_index(np.argmax(error), error.shape), int(np.count_nonzero(far))
    if own is not None and own.bits >= FLOAT32.bits and count > mine.size / 8 > 1 and not term.origin.is_a_weight:
        sizes = np.abs(tamed(b))
        sizes = sizes.max() if b.real.min() < 0 < b.real.max() else sizes  # sines err alike, however small they are
        if np.all(error <= 4 * own.u * sizes):
            return "differs from the reference's in its last bits", Verdict.ROUNDING
        if np.all(error <= TABLE_ULPS * 2 * own.u * sizes):
            return f"differs by up to {error.max():.1g}, as a table may that is computed in two ways", Verdict.IMPRECISE
    values = both(*(float(each[index].real) if own else int(each[index].real) for each in (a, b)))
    if mine.size == 1:
        return f"is {values}", Verdict.BUG
    factor = float(np.vdot(tamed(b), tamed(a)).real / (np.vdot(tamed(b), tamed(b)).real or 1))
    if own and count > mine.size / 4 and gap(a, factor * b) <= min(2 * own.u, gap(a, b) / 3) and factor:
        return f"is {number(factor, 3 if own.bits < FLOAT32.bits else 6)} times the reference's", Verdict.BUG
    turned = term.origin.is_transposed
    place = list(map(int, index[::-1] if turned and mine.ndim == 2 else index))
    return f"differs in {count:,} of {mine.size:,} elements: at {place} it is {values}", Verdict.BUG
