"""A trace on disk. Both files only grow, so whatever a crash leaves of them can be read.

trace.bin has one `RECORD` for each call. trace.jsonl has a line for each thing that records refer to by number.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from ulprit.verdicts import Cause, Verdict, Word

FORMAT = 1  # of a trace, which fixes the numbers below
INPUTS, OUTPUTS = 5, 3  # chosen: any further ones share the last fingerprint
PARTS = 12  # chosen: of an array that get a hash of their own
IN_THE_ROW, SAMPLED = 8, 20  # chosen: values of the first output: from the row that two batches share, and in all
# In place of the call that wrote an input.
OUTSIDE, SEVERAL = -1, -2
VERDICTS = (Verdict.UNCHECKED, Verdict.EXACT, Verdict.ROUNDING, Verdict.IMPRECISE, Verdict.BUG)
SHORTCUTS = (None, Cause.OPERANDS, Cause.ACCUMULATOR, Cause.INTERMEDIATES, Cause.FLUSH, Cause.ROUNDING_MODE)

FINGERPRINT = np.dtype([("whole", "<u8"), ("parts", "<u2", PARTS)])
RECORD = np.dtype(
    [
        ("signature", "<u4"),
        ("state", "<u4"),
        ("verdict", "u1"),
        ("shortcut", "u1"),
        ("is_copy", "?"),
        ("is_initial", "?"),  # it runs while a module is being built
        ("options", "<u8"),  # a hash of the arguments that are no arrays
        ("generator", "<u8"),  # a hash of its state before a random op, and for any other of its inputs' views
        ("writers", "<i4", INPUTS),
        ("inputs", FINGERPRINT, INPUTS),
        ("outputs", FINGERPRINT, OUTPUTS),
        ("sample", "<f8", SAMPLED),
    ]
)
Typed: TypeAlias = tuple[str, list[int]]  # a dtype and a shape
Batch: TypeAlias = tuple[int, int] | None  # the row of interest, and how many rows there are


class Mark(Word):
    """What a call's state may say of it, besides the settings."""

    NON_FINITE = "has_non_finite_results"
    SCREENED = "is_screened"
    OTHER_THREAD = "is_in_another_thread"


class Role(Word):
    RANDOM = "random"
    DRAW = "draw"  # random, and a decision
    DECISION = "decision"
    ELEMENTWISE = "elementwise"
    FUSED = "fused"
    OTHER = "other"


@dataclass(frozen=True, slots=True)
class Signature:
    op: str
    device: str
    place: int
    role: Role
    inputs: list[Typed]
    outputs: list[Typed]


@lru_cache(maxsize=4096)
def divisions(length: int, batch: Batch) -> tuple[int, ...]:
    """Into how many parts a first axis is divided. One part of each division gets a fingerprint, the first as a rule.

    A smaller batch is a part of a larger one, whatever the axes that have been merged with the batch's.
    """
    counts = [1, batch[1]] if batch else [*(2**power for power in range(9)), *range(3, 257)]
    return tuple(count for count in dict.fromkeys(counts) if length % count == 0)[:PARTS]
