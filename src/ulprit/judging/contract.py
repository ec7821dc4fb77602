"""What every op promises about memory and types, whatever it computes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulprit.numerics.bits import bits_of
from ulprit.numerics.comparison import Measure
from ulprit.numerics.formats import Array
from ulprit.verdicts import Kind, Problem, Verdict


def _changes(kind: Kind, summary: str, name: str, before: Array, after: Array, changed: Array) -> Problem:
    measure = Measure(name, after, before, changed.astype(np.float64), np.zeros(changed.shape))
    return Problem(Verdict.BUG, kind, summary, replace(measure.example(), error=None, allowance=None), measure=measure)


def mutated_input(name: str, before: Array, after: Array) -> Problem | None:
    """An argument that the op only reads must keep every bit."""
    changed = np.asarray(bits_of(before) != bits_of(after))
    if not changed.any():
        return None
    summary = f"it overwrote {np.count_nonzero(changed):,} of {changed.size:,} elements of its input {name}"
    return _changes(Kind.MUTATED_INPUT, summary, name, before, after, changed)


def stray_write(name: str, before: Array, after: Array, writable: Array) -> Problem | None:
    """In a stretch of memory around an output, only the output's own elements may change."""
    changed = (bits_of(before) != bits_of(after)) & ~writable
    if not changed.any():
        return None
    count = int(np.count_nonzero(changed))
    summary = f"it wrote {count:,} element{'s' * (count > 1)} outside its output {name}"
    return _changes(Kind.STRAY_WRITE, summary, f"{name}'s surrounding memory", before, after, changed)


def wrong_type(name: str, got: str, expected: str) -> Problem | None:
    if got == expected:
        return None
    return Problem(Verdict.BUG, Kind.WRONG_METADATA, f"{name} is {got}, where the op defines {expected}")
