"""The row in what a function returns, alone and in its batch. A trace has only samples, and no views or NumPy."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np

from ulprit.commands.diff.comparison import UNLIKE, Comparison, relative_difference
from ulprit.commands.diff.sources import rounding_of
from ulprit.frontends.arrays import framework_of, to_host
from ulprit.numerics.formats import Array, widen
from ulprit.session.trace.format import Batch

SMALLEST_MASK = 1e4  # chosen: equal values from this size on would hide any difference among the others
LARGEST_LABEL = 2**20  # chosen: above any vocabulary, and below where every float32 is whole

# None stands for what has no numbers that can be read.
Result: TypeAlias = "Array | float | str | list[Result] | dict[Any, Result] | None"


class Rest(Enum):
    """A part of the result in which no row is compared."""

    UNREAD = auto()  # an object, or a figure of the whole call
    UNLIKE = auto()  # it has other keys, lengths or words, or other values and no batch's axis


@dataclass(frozen=True)
class Returned:
    sizes: list[tuple[str, float]]  # the dtype and the relative difference of each array in which the row is found
    rest: set[Rest]

    def doubts(self, comparison: Comparison) -> Iterator[str]:
        traced = float(comparison.size[comparison.outputs_differ & (comparison.parts != UNLIKE)].max(initial=0))
        for dtype, size in sorted(self.sizes, key=lambda each: -each[1]):
            roundoff, factor = rounding_of([dtype])
            if size > factor * max(traced, roundoff) * comparison.outputs_differ.any():
                yield f"The returned row differs by {size:.1g} of its largest value, which no op is shown to explain."
                return
        if not self.sizes and self.rest:
            yield "The row was not found in what the function returns, so only its ops were compared."
        elif Rest.UNLIKE in self.rest:
            yield "A part of the result is not the same alone and in the batch, and cannot be matched row by row."

    @property
    def is_close(self) -> bool:
        """Whether the row is found, and differs by no more than rounding usually does."""
        return bool(self.sizes) and all(size <= math.prod(rounding_of([dtype])) for dtype, size in self.sizes)

    @property
    def rules_out_mixing(self) -> bool:
        """Labels are mostly equal in spite of a leak between rows, and 16 bits leave room for one."""
        floats = [(dtype, size) for dtype, size in self.sizes if "float" in dtype or "complex" in dtype]
        return bool(floats) and not any(size for dtype, size in floats if dtype.endswith("16"))

    @property
    def is_equal(self) -> bool:
        return not self.rest and not any(size for _, size in self.sizes)

    @property
    def agreement(self) -> str:
        if size := max(size for _, size in self.sizes):
            said = f"differs by {size:.1g} of its largest value, which rounding may or may not explain"
        else:
            said = "has the same values alone and in its batch"
        return f"{said}, but a part of the result could not be compared" if self.rest else said


def on_the_host(value: Any) -> Result:
    """A copy, since the next call may reuse a buffer."""
    if is_dataclass(value) and not isinstance(value, Mapping | type):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, Mapping):
        return {name: on_the_host(item) for name, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        value = value.tolist()
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, list | tuple):
        return [on_the_host(item) for item in value or ()]
    if framework_of(value) or isinstance(value, np.generic):
        with suppress(Exception):  # it has no values to read, as a meta tensor has none
            return None if (array := np.array(to_host(value))).dtype.kind in "OUSMm" else array
    return value if isinstance(value, int | float) else None


def compared(alone: Result, in_a_batch: Result, row: int, rows: int) -> Returned:
    found = list(_sizes(alone, in_a_batch, (row, rows)))
    sizes = [each for each in found if not isinstance(each, Rest)]
    return Returned(sizes, {each for each in found if isinstance(each, Rest)})


def _sizes(own: Result, whole: Result, batch: Batch) -> Iterator[tuple[str, float] | Rest]:
    """`batch` is None inside the row, once that is found."""
    if (first := _as_array(own)) is not None and (second := _as_array(whole)) is not None:
        dtype = first.dtype.name if first is own or first.dtype.kind != "f" else "float32"  # `tolist` hides it
        if first.size or second.size:
            yield from _of_arrays("int64" if _are_labels(first, second) else dtype, first, second, batch)
    elif isinstance(own, dict) and isinstance(whole, dict) and own.keys() == whole.keys():
        for name, item in own.items():
            yield from _sizes(item, whole[name], batch)
    elif isinstance(whole, list):
        items = own if isinstance(own, list) else [own]
        if batch is not None and len(whole) == batch[1] * len(items):
            whole, batch = whole[batch[0] * len(items) :][: len(items)], None
        if len(items) != len(whole):
            yield Rest.UNLIKE
        else:
            for pair in zip(items, whole, strict=True):
                yield from _sizes(*pair, batch)
    elif isinstance(own, str) and isinstance(whole, str):
        yield from [Rest.UNREAD if batch else Rest.UNLIKE] * (own != whole)
    else:
        yield Rest.UNREAD if own is None and whole is None else Rest.UNLIKE


def _as_array(result: Result) -> Array | None:
    if isinstance(result, np.ndarray):
        return result
    with suppress(ValueError):  # its lists have unequal lengths
        if _is_plain(result) and (array := np.array(result)).dtype.kind != "O":
            return array
    return None


def _are_labels(*arrays: Array) -> bool:
    """Small whole numbers, in whatever dtype."""
    return all(((each == np.rint(each)) & (np.abs(each) < LARGEST_LABEL)).all() for each in map(widen, arrays))


def _is_plain(result: Result) -> bool:
    return all(map(_is_plain, result)) if isinstance(result, list) else isinstance(result, int | float)


def _of_arrays(dtype: str, own: Array, whole: Array, batch: Batch) -> Iterator[tuple[str, float] | Rest]:
    """The batch may lie along any axis that has grown with it. The row alone may have lost that axis.

    What has not grown is no row: a constant, or a figure of the whole call, like its loss or its time.
    """
    if batch is not None and whole.size == batch[1] * own.size:
        (row, rows), lengths = batch, own.shape if own.ndim == whole.ndim else [1] * whole.ndim
        axes = [axis for axis, each in enumerate(lengths) if whole.shape[axis] == rows * each]
        sizes = [_difference(own, np.split(whole, rows, axis)[row]) for axis in axes]
        yield (dtype, min(sizes)) if sizes else Rest.UNLIKE
    elif own.shape != whole.shape:
        yield Rest.UNLIKE
    elif batch is None:
        yield dtype, _difference(own, whole)
    elif _difference(own, whole):
        yield Rest.UNLIKE if own.size > 1 else Rest.UNREAD


def _difference(own: Array, other: Array) -> float:
    first, second = (np.ravel(widen(each)) for each in (own, other))
    if first.dtype.kind in "biu" and second.dtype.kind in "biu":  # they do not round, however large they are
        return float((first != second).any() and max(_difference(first * 1.0, second * 1.0), 2.0**-53))
    is_masked = (first == second) & (np.abs(first) >= SMALLEST_MASK)
    return float(relative_difference(np.where(is_masked, 0, first), np.where(is_masked, 0, second)))
