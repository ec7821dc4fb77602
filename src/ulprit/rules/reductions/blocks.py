"""Formulas evaluated on large arrays a block at a time, so that their temporaries stay small.

Operands broadcast against each other. Reduced axes are kept, with length one, until `squeezed` drops them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import OVERFLOWN, Ball, ball, distance, rounded
from ulprit.numerics.bits import BLOCK_ELEMENTS
from ulprit.numerics.formats import Array
from ulprit.numerics.sums import Axes, accumulation_error, axes_of, count_along, total

Source: TypeAlias = "Ball | Array"
Formula: TypeAlias = "Callable[..., Ball]"
Index: TypeAlias = "tuple[slice, ...]"
Shape: TypeAlias = "tuple[int, ...]"


def itself(x: Ball) -> Ball:
    return x


def shape_of(operands: Sequence[Source]) -> Shape:
    return np.broadcast_shapes(*(operand.shape for operand in operands))


def _blocks(shape: Shape, cut_axes: Iterable[int]) -> Iterator[Index]:
    cuts, size = [[slice(None)] for _ in shape], math.prod(shape)
    for axis in cut_axes:
        if size > BLOCK_ELEMENTS:
            size //= shape[axis]
            length = max(BLOCK_ELEMENTS // size, 1)
            cuts[axis] = [slice(start, start + length) for start in range(0, shape[axis], length)]
            size *= length
    return itertools.product(*cuts)


def _within(shape: Shape, index: Index) -> Index:
    """A block's place in an array that broadcasts to the whole."""
    own = index[len(index) - len(shape) :]
    return tuple(slice(None) if length == 1 else cut for length, cut in zip(shape, own, strict=True))


def _evaluated(formula: Formula, operands: Sequence[Source], index: Index) -> Ball:
    return formula(*(ball(each[_within(each.shape, index)] if each.ndim else each) for each in operands))


def blockwise(formula: Formula, operands: Sequence[Source], whole: Sequence[int] = ()) -> Ball:
    """`formula(*operands)`, which has the operands' shape and mixes elements only along the axes in `whole`."""
    shape = shape_of(operands)
    if math.prod(shape) <= BLOCK_ELEMENTS:
        return formula(*map(ball, operands))
    value, radius = None, np.empty(shape)
    for index in _blocks(shape, (axis for axis in range(len(shape)) if axis not in whole)):
        part = _evaluated(formula, operands, index)
        value = np.empty(shape, part.value.dtype) if value is None else value
        value[index], radius[index] = part.value, part.radius
    return Ball(np.asarray(value), radius)


def _folded(
    fold: np.ufunc,
    start: float,
    parts_of: Callable[[Ball], Sequence[Array]],
    term: Formula,
    operands: Sequence[Source],
    axes: Axes,
) -> list[Array]:
    """Reduce each of the arrays that `parts_of` makes from the terms."""
    shape = shape_of(operands)
    along = axes_of(len(shape), axes)
    kept = tuple(1 if axis in along else length for axis, length in enumerate(shape))
    results: list[Array] = []
    for index in _blocks(shape, range(len(shape))):
        parts = parts_of(_evaluated(term, operands, index))
        results = results or [np.full(kept, start, part.dtype) for part in parts]
        place = _within(kept, index)
        for result, part in zip(results, parts, strict=True):
            result[place] = fold(result[place], fold.reduce(part, along, keepdims=True, initial=start))
    return results


def count_of(operands: Sequence[Source], axes: Axes) -> int:
    return count_along(shape_of(operands), axes)


def total_of(term: Formula, operands: Sequence[Source], axes: Axes = None, in_place: bool = False) -> Ball:
    """The sum of `term(*operands)`, with the bound of `ulprit.numerics.sums.total`.

    There is no bound where finite terms overflow float64, since another order may not.
    """
    # chosen: up to 64 blocks, the reference's terms are taken to fit in memory at once.
    shape, current = shape_of(operands), arithmetic()
    if (current.is_reference and math.prod(shape) <= 64 * BLOCK_ELEMENTS) or current.drifts():
        return total(term(*map(ball, operands)).broadcast_to(shape), axes, keepdims=True)

    def parts_of(terms: Ball) -> list[Array]:
        if terms.is_integer:
            return [terms.value.astype(np.int64, copy=False)]
        sizes = terms.magnitude
        return [terms.value, sizes, np.square(sizes), np.zeros((1,) * terms.ndim) if terms.is_exact else terms.radii]

    value, *sums = _folded(np.add, 0, parts_of, term, operands, axes)
    if not sums:
        return Ball(value)
    carried = sums[2]
    own = accumulation_error(count_of(operands, axes), value, lambda power: sums[power - 1], in_place)
    unbounded = carried >= OVERFLOWN
    if not np.isfinite(sums[0]).all():
        [excess] = _folded(np.add, 0, _sizes_but_infinities, term, operands, axes)
        # Partial sums that overflow turn an infinity of the other sign into NaN.
        largest = min(current.accumulator.largest, current.steps.largest) if current.overflows else OVERFLOWN
        unbounded = unbounded | (excess > largest)
    return rounded(value, carried + own, []).unbounded(unbounded)


def _sizes_but_infinities(terms: Ball) -> list[Array]:
    return [np.where(np.isinf(terms.value), 0.0, terms.magnitude)]


def mean_of(term: Formula, operands: Sequence[Source], axes: Axes = None) -> Ball:
    return total_of(term, operands, axes) / count_of(operands, axes)


def extreme_size_of(term: Formula, operands: Sequence[Source], axes: Axes, largest: bool) -> Ball:
    """The largest or the smallest of |term(*operands)|, or NaN if there is one."""

    def parts_of(terms: Ball) -> list[Array]:
        sizes = abs(terms)
        return [sizes.value, sizes.value - sizes.radius, sizes.value + sizes.radius]

    fold, start = (np.maximum, 0.0) if largest else (np.minimum, np.inf)
    value, low, high = _folded(fold, start, parts_of, term, operands, axes)
    return Ball(value, np.maximum(distance(low, value), distance(high, value)))


def squeezed(result: Ball, axes: Axes, keepdim: bool = False) -> Ball:
    return result if keepdim else result.moved(lambda array: np.squeeze(array, axes_of(array.ndim, axes)))
