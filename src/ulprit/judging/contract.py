"""What every op promises about memory and types, whatever it computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ulprit.numerics.bits import bits_of
from ulprit.numerics.comparison import Measure
from ulprit.numerics.formats import Array
from ulprit.verdicts import Circumstance, Judgement, Kind, Problem, Verdict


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


def returned_input(name: str) -> Problem:
    summary = f"it returns the memory of its input {name}, so a write to either one will change the other"
    return Problem(Verdict.BUG, Kind.ALIASED_OUTPUT, summary)


def returned_result() -> Problem:
    summary = "it returns the memory of an earlier result that is still in use, and so overwrites that one"
    return Problem(Verdict.BUG, Kind.ALIASED_OUTPUT, summary, circumstance=Circumstance.EARLIER_RESULT)


def unwritten_read(names: list[str], elements: int, origins: Sequence[str] = ()) -> Problem:
    summary = f"it computes with memory of {' and '.join(names)} that was allocated but never written"
    evidence = (
        f"{elements:,} of the result's elements {'depends' if elements == 1 else 'depend'} on it, "
        "and no later op discards them. Either too little was written, or too much is read"
    )
    return Problem(Verdict.BUG, Kind.UNINITIALIZED_READ, summary, evidence=[evidence, *filter(None, origins)])


def faulty_transfer(op: str, sent: Array, received: Array) -> Judgement:
    changed = (bits_of(sent) != bits_of(received)).astype(np.float64)
    measure = Measure("the result", received, sent, changed, np.zeros(sent.shape))
    summary = f"a copy of {sent.size:,} {sent.dtype} elements to the device and back does not keep their bits"
    evidence = "ulprit made this copy itself, to test how it reads the results of the line shown"
    fault = Problem(Verdict.BUG, Kind.WRONG_RESULT, summary, None, [evidence], culprit=op, measure=measure)
    doubt = Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, "it looks wrong, but copies from its device are faulty")
    return Judgement(Verdict.UNCHECKED, (fault, doubt))
