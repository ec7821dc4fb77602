"""The row in what a function returns, alone and in its batch. A trace has only samples, and no views or NumPy."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulprit.core.formats import Array, widen
from ulprit.kernels.frameworks import framework_of, to_host
from ulprit.tracing.comparison import UNLIKE, Comparison, relative_difference
from ulprit.tracing.sources import rounding_of

SMALLEST_MASK = 1e4  # equal values from this size on would hide any difference among the others


@dataclass(frozen=True)
class Returned:
    sizes: list[tuple[str, float]]  # the dtype and the relative difference of each array in which the row is found
    is_whole: bool  # nothing else is returned

    def doubts(self, comparison: Comparison) -> Iterator[str]:
        traced = float(comparison.size[comparison.outputs_differ & (comparison.parts != UNLIKE)].max(initial=0))
        for dtype, size in sorted(self.sizes, key=lambda each: -each[1]):
            roundoff, factor = rounding_of([dtype])
            if size > factor * max(traced, roundoff) * comparison.outputs_differ.any():
                yield f"The returned row differs by {size:.1g} of its largest value, which no op is shown to explain."
                return
        if not self.sizes and not self.is_whole:
            yield "The row was not found in what the function returns, so only its ops were compared."

    @property
    def is_close(self) -> bool:
        """Whether the row is found, and differs by no more than rounding usually does."""
        return bool(self.sizes) and all(size <= math.prod(rounding_of([dtype])) for dtype, size in self.sizes)

    @property
    def is_equal(self) -> bool:
        return self.is_whole and not any(size for _, size in self.sizes)

    @property
    def agreement(self) -> str:
        if size := max(size for _, size in self.sizes):
            said = f"differs by {size:.1g} of its largest value, which rounding may or may not explain"
        else:
            said = "has the same values alone and in its batch"
        return said if self.is_whole else f"{said}, but a part of the result could not be compared"


def on_the_host(leaves: list[Any]) -> list[Array | None]:
    """None stands for what has no numbers that can be read."""
    return [own for each in leaves if each is not None and ((own := _copy(each)) is None or own.size)]


def _copy(leaf: Any) -> Array | None:
    """The next call may reuse a buffer."""
    if framework_of(leaf) or isinstance(leaf, int | float | np.number):
        with suppress(Exception):  # it has no values to read, as a meta tensor has none
            return None if (array := np.array(to_host(leaf))).dtype.kind in "OUSMm" else array
    return None


def compared(alone: list[Array | None], in_a_batch: list[Array | None], row: int, rows: int) -> Returned:
    if alone and len(in_a_batch) == rows * len(alone):  # a list of rows
        in_a_batch = in_a_batch[row * len(alone) :][: len(alone)]
    if len(alone) != len(in_a_batch):
        return Returned([], is_whole=False)
    pairs = [(a, b) for a, b in zip(alone, in_a_batch, strict=True) if a is not None and b is not None]
    is_read = len(pairs) == len(alone)
    if pairs and not any(each.ndim for pair in pairs for each in pair):  # as from `tolist`, which hides the dtype
        return Returned([("float32", _difference(*np.array(pairs).T))], is_read)
    sizes = [
        (own.dtype.name, min(found))
        for own, whole in pairs
        if (found := [_difference(own, each) for each in _candidates(own, whole, row, rows)])
    ]
    return Returned(sizes, len(sizes) == len(alone))


def _candidates(own: Array, whole: Array, row: int, rows: int) -> list[Array]:
    """The batch may lie along any axis that has grown with it. The row alone may have lost that axis."""
    if whole.size != rows * own.size:
        return [whole] * (whole.shape == own.shape)
    lengths = own.shape if own.ndim == whole.ndim else [1] * whole.ndim
    return [np.split(whole, rows, axis)[row] for axis, each in enumerate(lengths) if whole.shape[axis] == rows * each]


def _difference(own: Array, other: Array) -> float:
    first, second = (np.ravel(widen(each)) for each in (own, other))
    if first.dtype.kind in "biu" and second.dtype.kind in "biu":  # they do not round, however large they are
        return float((first != second).any() and max(_difference(first * 1.0, second * 1.0), 2.0**-53))
    is_masked = (first == second) & (np.abs(first) >= SMALLEST_MASK)
    return float(relative_difference(np.where(is_masked, 0, first), np.where(is_masked, 0, second)))
