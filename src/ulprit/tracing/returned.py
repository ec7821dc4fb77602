"""The row in what a function returns, alone and in its batch."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from ulprit.core.formats import Array, widen
from ulprit.kernels.frameworks import framework_of, to_host
from ulprit.tracing.comparison import relative_difference

SMALLEST_MASK = 1e4  # equal values from this size on would hide any difference among the others


def on_the_host(leaves: list[Any]) -> list[Array]:
    """Copies, since the next call may reuse a buffer."""
    arrays = []
    for leaf in (each for each in leaves if framework_of(each) or isinstance(each, int | float)):
        with suppress(Exception):  # it has no values to read, as a meta tensor has none
            arrays.append(np.array(to_host(leaf)))
    return [each for each in arrays if each.size and each.dtype.kind not in "OUSMm"]


def differences(alone: list[Array], in_a_batch: list[Array], row: int, rows: int) -> list[tuple[str, float]] | None:
    """The dtype and the relative difference of each array in which the row is found. None if it is found in none."""
    if alone and len(in_a_batch) == rows * len(alone):  # a list of rows
        in_a_batch = in_a_batch[row * len(alone) :][: len(alone)]
    if len(alone) != len(in_a_batch):
        return None
    if alone and not any(each.ndim for each in alone + in_a_batch):  # as from `tolist`, which leaves the dtype unknown
        alone, in_a_batch = [np.array(alone, np.float32)], [np.array(in_a_batch, np.float32)]
    found = [
        (own.dtype.name, min(sizes))
        for own, whole in zip(alone, in_a_batch, strict=True)
        if (sizes := [_difference(own, each) for each in _candidates(own, whole, row, rows)])
    ]
    return found or None


def _candidates(own: Array, whole: Array, row: int, rows: int) -> list[Array]:
    """The batch may lie along any axis that has grown with it. The row alone may have lost that axis."""
    if whole.size != rows * own.size:
        return [whole] * (whole.shape == own.shape)
    lengths = own.shape if own.ndim == whole.ndim else [1] * whole.ndim
    return [np.split(whole, rows, axis)[row] for axis, each in enumerate(lengths) if whole.shape[axis] == rows * each]


def _difference(own: Array, other: Array) -> float:
    first, second = (np.ravel(widen(each)) * 1.0 for each in (own, other))
    is_masked = (first == second) & (np.abs(first) >= SMALLEST_MASK)
    return float(relative_difference(np.where(is_masked, 0, first), np.where(is_masked, 0, second)))
