"""What it means when two launches of one kernel leave different results."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ulprit.judging.launches.footprint import changes
from ulprit.numerics.comparison import Measure
from ulprit.numerics.formats import Array, format_of, widen
from ulprit.verdicts import Kind, Problem, Verdict


@dataclass(frozen=True)
class Freedom:
    """What lets a sound kernel's results depend on the order of its work."""

    has_atomics: bool
    has_indices: bool  # among equal ones, any store may win


def differences(first: Array, second: Array, freedom: Freedom) -> Array:
    """Elements that differ by more than another order of atomic additions is taken to give.

    That is √u·(|x| + mean |x|): half of the digits, normwise. Without atomics it is any bit. This is a screen and no
    bound. Sums that cancel or stall can lawfully exceed it, so that alone never makes a kernel with atomics a `bug`.
    """
    differ = changes(first, second)
    if (own := format_of(first.dtype)) is None or not differ.any():
        return differ
    a, b = widen(first), widen(second)
    differ &= ~(np.isnan(a) & np.isnan(b))
    if not freedom.has_atomics:
        return differ
    size = np.where(np.isfinite(a), np.abs(a), 0)
    usual = size[size > 0].mean() if size.any() else 0.0
    return np.asarray(differ & ~(np.abs(a - b) <= math.sqrt(own.u) * (size + usual)))


def _measure(name: str, first: Array, second: Array, differ: Array) -> Measure:
    return Measure(name, second, first, differ.astype(np.float64), np.zeros(differ.shape))


def _share(name: str, differ: Array) -> str:
    return f"{np.count_nonzero(differ):,} of {differ.size:,} elements of {name}"


def unrepeatable(name: str, first: Array, second: Array, differ: Array, freedom: Freedom, how: str) -> Problem:
    """`how` says in what the two launches differed, if in anything."""
    measure = _measure(name, first, second, differ)
    example = replace(measure.example(), error=None, allowance=None)
    summary = f"two launches on the same inputs differ in {_share(name, differ)}"
    if not differences(first, second, replace(freedom, has_atomics=True)).any():
        summary = f"{summary}, in their last bits, though it has no atomics. Several threads may write one element"
        return Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, summary)
    if not (freedom.has_atomics or freedom.has_indices):
        evidence = "it has no atomics and takes no indices, so this is a race between its threads, or a faulty device"
        evidences = [evidence, *[how] * bool(how), "one launch's value is shown as the expected one"]
        return Problem(Verdict.BUG, Kind.WRONG_RESULT, summary, example, evidences, measure=measure)
    lawful = "the order of its atomics" if freedom.has_atomics else "stores through equal indices"
    summary = f"{summary}, by more than their last bits" if freedom.has_atomics else summary
    summary = f"{summary}. That may be a race, or come from {lawful}"
    # Counters and indices are handed out in any order, which is too common to cast doubt on a whole report.
    shown = None if freedom.has_indices else example
    return Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, summary, shown, [how] * bool(how))


def reads_beyond(name: str, first: Array, second: Array, differ: Array, sources: list[str], launches: int) -> Problem:
    """The two results have each recurred with the same contents around the tensors."""
    measure = _measure(name, first, second, differ)
    summary = f"{_share(name, differ)} depend on memory outside {' and '.join(sources) or 'its tensors'}"
    evidence = f"in {launches} launches on copies, they followed what lay around the storages"
    example = replace(measure.example(), error=None, allowance=None)
    shown = "the value with other surroundings is shown as the expected one"
    return Problem(Verdict.BUG, Kind.UNINITIALIZED_READ, summary, example, [evidence, shown], measure=measure)
