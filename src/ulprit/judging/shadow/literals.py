"""JAX rounds a Python number to the dtype of the array that it meets. Some can be recognised, and restored."""

from __future__ import annotations

import math

import numpy as np

from ulprit.judging.shadow.floor import is_short, scalars_of, with_scalars
from ulprit.judging.shadow.program import Program
from ulprit.numerics.formats import FLOAT32, NARROW_DTYPES

# Those of the activations, and of changing a logarithm's base.
WELL_KNOWN = (
    *(math.sqrt(0.5), math.sqrt(2), math.sqrt(2 / math.pi), 2 / math.sqrt(math.pi), 0.044715, 1.702),
    *(math.pi, 2 * math.pi, math.log(2), 1 / math.log(2)),
)


def restore_literals(own: Program, other: Program) -> None:
    """In 16 bits, a number of the other side's stays rounded, so that its cost is told."""
    theirs = {each for step in other.steps for each in scalars_of(step)}
    theirs = set() if other.recording.rounds_literals else theirs
    for step in own.steps if own.recording.rounds_literals else ():
        formats = [each.format for each in (*step.inputs, *step.results) if each.format in NARROW_DTYPES]
        if not formats or not (literals := [each for each in scalars_of(step) if not is_short(each)]):
            continue
        stored = min(formats, key=lambda each: each.bits)
        restored = {}
        for value in literals:
            known = (sign * each for each in WELL_KNOWN for sign in (1, -1))
            written, usual = (
                [e for e in own if float(np.asarray(e).astype(NARROW_DTYPES[stored])) == value]
                for own in (theirs, known)
            )
            if meant := (written if stored == FLOAT32 else []) or (usual if set(written) <= set(usual) else []):
                restored[value] = meant[0]
        changed = with_scalars(step, restored)
        step.args, step.options = changed.args, changed.options
