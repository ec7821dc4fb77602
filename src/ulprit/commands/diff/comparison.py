"""Corresponding calls side by side: which inputs and outputs are equal, and how far apart the others are."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from ulprit.commands.diff.alignment import align
from ulprit.commands.diff.reader import Trace, pieces
from ulprit.numerics.formats import Array
from ulprit.session.trace.format import IN_THE_ROW, INPUTS, OUTPUTS, Batch, Signature, Typed, divisions

WHOLE, UNLIKE = -1, -2  # in place of a part that two arrays share


@dataclass(frozen=True)
class Comparison:
    """Every array has a row for each pair of calls."""

    traces: tuple[Trace, Trace]
    calls: tuple[Array, Array]
    inputs_differ: Array  # for each input
    options_differ: Array
    outputs_differ: Array
    first_output_differs: Array
    size: Array  # of the difference, from the samples
    views_differ: Array  # or are not known
    has_other_dtype: Array  # such results count as equal if their samples are
    parts: Array  # which rows of the first results are compared, or else `WHOLE` or `UNLIKE`

    @property
    def has_other_batches(self) -> bool:
        return bool(np.any(self.parts >= 0))


def shared_parts(first: Typed | None, second: Typed | None, batches: tuple[Batch, Batch]) -> tuple[int, int]:
    if first is None or second is None or first[0] != second[0]:
        return (WHOLE, WHOLE) if first is second else (UNLIKE, UNLIKE)
    a, b = first[1] or [1], second[1] or [1]
    if math.prod(a) == math.prod(b):
        return WHOLE, WHOLE
    if a[1:] == b[1:] and a[0] and b[0]:
        rows = math.gcd(a[0], b[0])
        counts = [(own[0] // rows, divisions(own[0], batch)) for own, batch in zip((a, b), batches, strict=True)]
        if all(count in known for count, known in counts):
            return counts[0][1].index(counts[0][0]), counts[1][1].index(counts[1][0])
    return UNLIKE, UNLIKE


def _plan(first: Signature, second: Signature, batches: tuple[Batch, Batch]) -> list[tuple[int, int]]:
    """A kernel on another device may have further outputs, which are passed over."""
    inputs = [shared_parts(a, b, batches) for a, b, _ in zip_longest(first.inputs, second.inputs, range(INPUTS))]
    outputs = [shared_parts(a, b, batches) for a, b in zip(first.outputs, second.outputs, strict=False)]
    return [*inputs[:INPUTS], *[*outputs, *[(UNLIKE, WHOLE)] * OUTPUTS][:OUTPUTS]]


def _differ_only_in_dtype(first: Signature, second: Signature) -> bool:
    return any(a[0] != b[0] and a[1] == b[1] for a, b in zip(first.outputs[:1], second.outputs[:1], strict=False))


def _updates_statistics(signature: Signature) -> bool:
    """Such a call has results that the trace lacks. A batch norm returns a mean only if it has taken one."""
    is_a_norm = "batch_norm" in signature.op and "backward" not in signature.op and len(signature.inputs) >= 3
    return is_a_norm and any(math.prod(shape) for _, shape in signature.outputs[1:2])


def _differ(first: Array, second: Array, plan: Array) -> Array:
    parts = [
        np.take_along_axis(own["parts"], np.maximum(plan[..., side, None], 0), -1)[..., 0]
        for side, own in enumerate((first, second))
    ]
    differ = np.where(plan[..., 0] == WHOLE, first["whole"] != second["whole"], parts[0] != parts[1])
    return np.asarray(np.where(plan[..., 0] == UNLIKE, plan[..., 1] == UNLIKE, differ))


def relative_difference(first: Array, second: Array) -> Array:
    """Along the last axis. A NaN or infinity on one side only counts as 1."""
    with np.errstate(all="ignore"):
        gaps = np.where((first == second) | (np.isnan(first) & np.isnan(second)), 0, np.abs(first - second))
        largest = np.nan_to_num(np.maximum(np.abs(first), np.abs(second)), posinf=0).max(-1)
        return np.asarray(np.where(gaps.any(-1), np.fmin(gaps.max(-1) / largest, 1), 0))


def compare(first: Trace, second: Trace) -> Comparison:
    calls = align(first, second)
    count, width = len(calls[0]), len(second.signatures)
    keys = first.columns["signature"][calls[0]].astype(np.int64) * width + second.columns["signature"][calls[1]]
    unique, which = np.unique(keys, return_inverse=True)
    pairs = [(first.signatures[key // width], second.signatures[key % width]) for key in unique.tolist()]
    has_other_dtype = np.array([_differ_only_in_dtype(*pair) for pair in pairs], bool)[which]
    plans = np.array([_plan(*pair, (first.batch, second.batch)) for pair in pairs], np.int8)
    inputs, outputs = np.zeros((count, INPUTS), bool), np.zeros((count, OUTPUTS), bool)
    options, views, size = np.zeros(count, bool), np.ones(count, bool), np.zeros(count, np.float32)
    for piece in pieces(count):
        a, b, plan = first.records(calls[0][piece]), second.records(calls[1][piece]), plans[which[piece]]
        inputs[piece] = _differ(a["inputs"], b["inputs"], plan[:, :INPUTS])
        outputs[piece] = _differ(a["outputs"], b["outputs"], plan[:, INPUTS:])
        options[piece] = (a["options"] != b["options"]) & np.all(plan[..., 1] == WHOLE, 1)  # sizes are options too
        if first.has_marks and second.has_marks:
            views[piece] = (a["generator"] != b["generator"]) & np.all(plan[..., 1] == WHOLE, 1)
        of_the_row, of_all = (
            relative_difference(a["sample"][:, part], b["sample"][:, part])
            for part in (slice(IN_THE_ROW), slice(IN_THE_ROW, None))
        )
        size[piece] = np.where(plan[:, INPUTS, 0] >= 0, of_the_row, of_all)
    outputs[has_other_dtype & (size == 0)] = False
    outputs[:, -1] |= options & np.array([all(map(_updates_statistics, pair)) for pair in pairs], bool)[which]
    differ = np.asarray(outputs.any(1))
    parts = plans.reshape(-1, INPUTS + OUTPUTS, 2)[:, INPUTS, 0][which]
    return Comparison(
        (first, second), calls, inputs, options, differ, outputs[:, 0], size, views, has_other_dtype, parts
    )
