"""Where the wrong elements of an array lie, in words."""

from __future__ import annotations

import math

import numpy as np

from ulprit.numerics.bits import bits_of
from ulprit.numerics.comparison import Measure
from ulprit.numerics.formats import Array

# Chosen. Within a faulty region, some elements come out right by chance or err by less than their allowance.
MOSTLY = 0.5
ALMOST_ALL = 0.9  # chosen: likewise
FEW = 3  # chosen: places that are named one by one
CONFINED = 0.125  # chosen: several wrong elements do not all fall into so small a part by chance


def located(measure: Measure) -> str:
    frame = measure.frame
    if frame is None:
        return describe_location(measure.wrong)
    if frame.ratios is not None:
        return describe_location(bits_of(frame.ratios) > bits_of(np.ones(1, frame.ratios.dtype)))
    spans = ", ".join(f"{start}:{start + size}" for start, size in zip(frame.origin, measure.got.shape, strict=True))
    return f"within [{spans}], the part that was looked at closely: {describe_location(measure.wrong)}"


def describe_location(wrong: Array) -> str:
    count = int(np.count_nonzero(wrong))
    if count == wrong.size:
        return "every element" if count > 1 else "the only element"
    positions = np.flatnonzero(wrong)
    if count == 1:
        return f"one element, at {_index(positions[0], wrong.shape)}"
    # Per axis, the indices at which anything is wrong.
    struck = [np.flatnonzero(wrong.any(tuple(set(range(wrong.ndim)) - {axis}))) for axis in range(wrong.ndim)]
    if (outline := _outline(wrong, count)) is not None:
        return outline
    region = _region(wrong, struck, count)
    is_unbroken = count == positions[-1] - positions[0] + 1 and count < math.prod(each.size for each in struck)
    found = (
        (is_unbroken and _run(wrong, positions)) or region or _run(wrong, positions) or _period(positions, wrong.size)
    )
    if found:
        return found
    if count <= FEW:
        return f"{count} elements, at {', '.join(str(_index(each, wrong.shape)) for each in positions)}"
    if count >= ALMOST_ALL * wrong.size:
        return "nearly every element"
    return (
        f"scattered over {100 * count / wrong.size:.2g}% of the elements, from {_index(positions[0], wrong.shape)} on"
    )


def _index(position: int | np.integer, shape: tuple[int, ...]) -> list[int]:
    return [int(each) for each in np.unravel_index(position, shape)]


def _outline(wrong: Array, count: int) -> str | None:
    """A diagonal or the border of the last two axes, as from a mask or a padding that is off by one."""
    if wrong.ndim < 2 or min(wrong.shape[-2:]) <= FEW or count <= FEW:
        return None
    plane = np.asarray(wrong.reshape(-1, *wrong.shape[-2:]).any(0))
    row, column = np.unravel_index(np.argmax(plane), plane.shape)
    offset = int(column) - int(row)
    diagonal = np.diagonal(plane, offset)
    if np.count_nonzero(diagonal) == np.count_nonzero(plane) > max(FEW, MOSTLY * diagonal.size):
        return f"the diagonal at offset {offset}" if offset else "the main diagonal"
    sides = plane[0, 1:-1], plane[-1, 1:-1], plane[1:-1, 0], plane[1:-1, -1]
    if not plane[1:-1, 1:-1].any() and all(side.mean() >= MOSTLY for side in sides):
        return "the border: the first and last rows and columns"
    return None


def _region(wrong: Array, struck: list[Array], count: int) -> str | None:
    """Rows, columns, tiles, tails and stripes: the product of a pattern along each axis."""
    parts, volume = {}, 1
    for axis, (indices, size) in enumerate(zip(struck, wrong.shape, strict=True)):
        text, covered = _along(indices, size, _noun(axis, wrong.shape))
        volume *= covered
        if text:
            parts[axis] = text
    is_confined = count > 2 * FEW and volume <= CONFINED * wrong.size
    if not parts or not (is_confined or count >= MOSTLY * volume):
        return None
    share = "" if count == volume else f" ({count:,} of those {volume:,} elements)"
    is_tile = len(parts) > 1 and all(struck[axis].size > 1 for axis in list(parts)[-2:])
    return f"{'a tile: ' * is_tile}{', '.join(parts.values())}{share}"


def _noun(axis: int, shape: tuple[int, ...]) -> str:
    if sum(size > 1 for size in shape) == 1:
        return "element"
    return {1: "column", 2: "row"}.get(len(shape) - axis, f"dim-{axis} slice")


def _along(indices: Array, size: int, noun: str) -> tuple[str | None, int]:
    """A description of these indices, or None if they are all over the axis, and how many it covers."""
    first, last = int(indices[0]), int(indices[-1])
    span, step = last - first + 1, math.gcd(*np.diff(indices).tolist())
    # Chance gaps at the ends are no larger than those in the middle.
    slack = int(np.diff(indices).max(initial=1)) - 1 if indices.size > FEW else 0
    if indices.size == size:
        return None, size
    if indices.size == 1:
        return f"the last {noun} of {size}" if last == size - 1 else f"{noun} {first} of {size}", 1
    if step > 1 and indices.size > FEW and indices.size >= ALMOST_ALL * span / step:
        return f"a period of {step}: {noun}s {first}, {first + step}, ... {last} of {size}", (span - 1) // step + 1
    if indices.size <= FEW and span > indices.size:
        return f"{noun}s {', '.join(map(str, indices))} of {size}", indices.size
    if (stripes := _stripes(indices, size)) is not None:
        return f"a period of {stripes[0]}: {noun}s {stripes[1]} to {stripes[2]} of every {stripes[0]}", indices.size
    from_start, to_end = first <= 2 * slack, last >= size - 1 - 2 * slack
    if from_start and to_end:
        return None, size
    if to_end:
        tail = f"a tail: the last {size - first} {noun}s of {size}, from {first} on"
        return tail if size - first <= min(64, size / 2) else f"every {noun} from {first} on, of {size}", size - first
    return f"the first {last + 1} {noun}s of {size}" if first == 0 else f"{noun}s {first} to {last} of {size}", span


def _stripes(indices: Array, size: int) -> tuple[int, int, int] | None:
    """A period that is a power of two, and the first and last place in it, if a band recurs with it."""
    for period in (2**exponent for exponent in range(2, (size // FEW).bit_length())):
        places = indices % period
        low, high = int(places.min()), int(places.max())
        if high - low + 1 < period and indices.size >= ALMOST_ALL * (high - low + 1) * size / period:
            return period, low, high
    return None


def _run(wrong: Array, positions: Array) -> str | None:
    """A stretch of memory that ignores the shape, as after an index has wrapped."""
    first, last = int(positions[0]), int(positions[-1])
    if positions.size < ALMOST_ALL * (last - first + 1) or last - first + 1 >= ALMOST_ALL * wrong.size > first * 10:
        return None
    if last >= wrong.size - FEW:
        return f"everything from flat index {first} on, which is {_index(first, wrong.shape)}"
    return f"flat indices {first} to {last}"


def _period(positions: Array, size: int) -> str | None:
    step = math.gcd(*np.diff(positions).tolist())
    if positions.size <= FEW or step == 1 or positions.size < MOSTLY * (positions[-1] - positions[0]) / step:
        return None
    return f"a period of {step}: flat indices {positions[0]}, {positions[0] + step}, ... {positions[-1]} of {size}"
