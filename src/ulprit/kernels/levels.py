"""Rows far below zero, which show a softmax that subtracts another maximum than the row's own."""

from __future__ import annotations

import math

import numpy as np

from ulprit.core.formats import Array, is_float, widen
from ulprit.kernels.inputs import only_sign

LOWEST = -112  # its exponential vanishes in float32, and bfloat16 still holds halves there
MASKS_FROM = 1000


def variants(given: Array, draws: np.random.Generator) -> tuple[Array, Array, Array] | None:
    """The same rows lowered, about zero, and doubled. None for an argument of one sign, which may be its domain."""
    if not is_float(given) or np.iscomplexobj(given) or given.itemsize < 2:
        return None
    rows, old = given.shape[:-1], widen(given)
    if only_sign(given) or not old.any():
        return None
    levels = np.linspace(LOWEST, 0, math.prod(rows)).round().reshape(*rows, 1)
    plain = np.asarray(draws.integers(-4, 5, given.shape) / 2)

    def masked(values: Array) -> Array:
        return np.asarray(np.where(np.abs(old) < MASKS_FROM, values, old), given.dtype)

    return masked(plain + levels), masked(plain), masked(2 * plain)


def are_due(lowered: Array, plain: Array, doubled: Array) -> bool:
    """By the true results of the variants: whether a kernel has to cope with such rows.

    Its function must ignore the level. One that also scales with a power of its input is a norm, a centring or a
    variance. Their usual 16-bit forms overflow or cancel at a mean that no network gives them.
    """
    is_a_power = any(np.linalg.norm(doubled - each * plain) < np.linalg.norm(plain) / 100 for each in (1 / 2, 1, 2, 4))
    return np.allclose(lowered, plain, atol=0) and not is_a_power
