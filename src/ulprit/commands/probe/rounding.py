"""Rounding mode, flushing and FMA of elementwise arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from ulprit.commands.probe.inputs import format_for
from ulprit.numerics.formats import Array, DType, widen
from ulprit.session.device import Device
from ulprit.session.trace.probe import Elementwise, RoundingMode

ELEMENTS = 2**20  # chosen: enough for every worker thread to get a share
# A quarter and three quarters of an ULP, added to 1 and subtracted from −1.
SIGNS, FRACTIONS = np.array([1.0, 1.0, -1.0, -1.0]), np.array([0.25, 0.75, 0.25, 0.75])
# By which of those four are rounded away from zero.
MODES = {
    0b1010: RoundingMode.NEAREST,
    0b0011: RoundingMode.UPWARD,
    0b1100: RoundingMode.DOWNWARD,
    0: RoundingMode.TOWARD_ZERO,
}


def mode_of(moved: Array) -> RoundingMode:
    """From groups of the four sums."""
    codes = np.unique(moved.reshape(-1, 4) @ (1 << np.arange(4)))
    return MODES.get(int(codes[0]), RoundingMode.MIXED) if codes.size == 1 else RoundingMode.MIXED


def square_with_a_tail(dtype: DType) -> float:
    """1 + e, whose square 1 + 2e + e² loses its last term when it is rounded to nearest."""
    return float(1 + 2.0 ** -(format_for(dtype).bits // 2 + 1))


def elementwise(device: Device, dtype: DType) -> Elementwise:
    own = format_for(dtype)

    def tiled(values: Any) -> Array:
        return np.tile(np.asarray(values, dtype), ELEMENTS // np.size(values))

    ones = tiled(SIGNS)
    moved = device.compute("add", ones, tiled(SIGNS * FRACTIONS * 2 * own.u)) != ones
    halved = device.compute("mul", tiled(own.smallest_normal), tiled(0.5))
    raised = device.compute("mul", tiled(own.smallest_normal / 2), tiled(4.0))
    flushed = (widen(halved) == 0) | (widen(raised) == 0)
    factor = square_with_a_tail(dtype)
    factors, addend = np.full(256, factor, dtype), np.full(256, 1 - 2 * factor, dtype)
    tails = {op: widen(device.compute(op, addend, factors, factors)) for op in ("multiply_add", "scaled_add")}
    not_to_nearest = float(np.mean((moved.reshape(-1, 4) != (FRACTIONS > 0.5)).any(1)))
    fused = [op for op, tail in tails.items() if np.all(tail == (factor - 1) ** 2)]
    return Elementwise(mode_of(moved), not_to_nearest, float(flushed.mean()), fused)
