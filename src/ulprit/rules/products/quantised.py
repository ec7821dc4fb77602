"""Products whose weights are stored as integers of 8 or 4 bits, with scales."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.ball import Ball, distance, floating
from ulprit.numerics.formats import Array, widen
from ulprit.numerics.sums import matmul
from ulprit.rules.rule import Outputs, Witness, rule

INT4_LAYOUTS: Sequence[tuple[int, bool]] = ((64, True), (32, True), (32, False), (16, False))
TELLING_ROWS, TELLING_OUTPUTS = 16, 256  # chosen: enough to tell the layouts apart, and whole blocks of each
OPAQUE = "_weight_int4pack_mm", "_weight_int4pack_mm_with_scales_and_zeros", "_dyn_quant_matmul_4bit"


@rule("_weight_int8pack_mm", witness=Witness(factors=(0, 2)))
def int8_weights(x: Ball, weights: Ball, scales: Ball) -> Ball:
    """The scales may be applied to the weights or to the sums."""
    return matmul(x, (floating(weights) * scales[:, None]).swapaxes())


def _unpacked(packed: Array, block: int, halves_together: bool) -> Array:
    """The CPU's layouts: for each block of outputs, a row of bytes for each term.

    A byte holds two neighbouring outputs or, in the full blocks of vectorised kernels, one from each half.
    """
    parts = []
    for start in range(0, len(packed), block):
        chunk = packed[start : start + block]
        rows = chunk.reshape(-1, len(chunk) // 2)
        axis = 1 if halves_together and len(chunk) == block else 2
        parts.append(np.stack([rows & 15, rows >> 4], axis).reshape(-1, len(chunk)))
    return np.concatenate(parts, 1).view(np.int8) - 8


def int4_steps(x: Array, packed: Array, group: int, scales_and_zeros: Array, got: Array) -> Array:
    """q − 8 as int8, by term and output. The layout depends on the instruction set, so the one that fits is taken."""
    rows, outputs = np.argsort(np.count_nonzero(x, 1))[::-1][:TELLING_ROWS], slice(TELLING_OUTPUTS)
    rows = rows[: max(1, np.count_nonzero(x[rows].any(1)))]  # rows of padding fit every layout
    scales, zeros = (np.repeat(widen(scales_and_zeros[:, outputs, at]), group, 0) for at in (0, 1))
    left, seen = widen(x[rows]), widen(got[:, outputs][rows])

    def misfit(layout: tuple[int, bool]) -> float:
        return float(np.median(distance(left @ (_unpacked(packed[outputs], *layout) * scales + zeros), seen)))

    return _unpacked(packed, *min(INT4_LAYOUTS, key=misfit))


@rule("_weight_int4pack_mm_for_cpu", witness=Witness(factors=(0, 3)))
def int4_weights(x: Ball, packed: Array, group: int, scales_and_zeros: Ball, *, got: Outputs) -> Ball:
    """A weight is (q − 8)·scale + zero. A part of a large call gets its weights unpacked."""
    steps = packed if packed.dtype == np.int8 else int4_steps(x.value, packed, group, scales_and_zeros.value, got[0])
    scales, zeros = (scales_and_zeros[..., at].moved(lambda array: np.repeat(array, group, 0)) for at in (0, 1))
    return matmul(x, Ball(steps.astype(np.float64)) * scales + zeros)


@rule(*OPAQUE)
def opaque_weights(*_: object) -> NoReturn:
    raise NoJudgement("its weights are packed in a layout that only the kernel knows")
