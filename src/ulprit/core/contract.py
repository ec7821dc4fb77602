"""What every op promises about memory and types, whatever it computes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulprit.core.comparison import Measure, bits_of
from ulprit.core.formats import Array
from ulprit.verdicts import Example, Kind, Problem, Verdict


def _changes(name: str, before: Array, after: Array, changed: Array) -> Example:
    example = Measure(name, after, before, changed.astype(np.float64), np.zeros(changed.shape)).example()
    return replace(example, error=None, allowance=None)


def mutated_input(name: str, before: Array, after: Array) -> Problem | None:
    """An argument that the op only reads must keep every bit."""
    changed = np.asarray(bits_of(before) != bits_of(after))
    if not changed.any():
        return None
    example = _changes(name, before, after, changed)
    summary = f"it overwrote {example.wrong:,} of {example.elements:,} elements of its input {name}"
    return Problem(Verdict.BUG, Kind.MUTATED_INPUT, summary, example)


def stray_write(name: str, before: Array, after: Array, writable: Array) -> Problem | None:
    """In a stretch of memory around an output, only the output's own elements may change."""
    changed = (bits_of(before) != bits_of(after)) & ~writable
    if not changed.any():
        return None
    example = _changes(f"the memory around {name}", before, after, changed)
    summary = f"it wrote {example.wrong:,} element{'s' * (example.wrong > 1)} outside its output {name}"
    return Problem(Verdict.BUG, Kind.STRAY_WRITE, summary, example)


def wrong_type(name: str, got: str, expected: str) -> Problem | None:
    if got == expected:
        return None
    return Problem(Verdict.BUG, Kind.WRONG_METADATA, f"{name} is {got}, where the op defines {expected}")
