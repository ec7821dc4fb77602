"""Where a launch has written. A kernel gets pointers and no shapes, so a view may stand for its whole storage."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulprit.judging import contract
from ulprit.numerics.bits import bits_of
from ulprit.numerics.formats import Array
from ulprit.verdicts import Kind, Problem, Verdict

SMALLEST_BLOCK = 8  # chosen: smaller powers of two are mostly flags and counts
ON_PURPOSE = "Only a reference can tell whether that is on purpose: see ulprit.register_reference"


@dataclass(frozen=True)
class Place:
    """An argument's elements in a flat array."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (reach + 1 if self.size else 0)

    def of(self, flat: Array) -> Array:
        strides = [stride * flat.itemsize for stride in self.strides]
        start = self.offset * flat.itemsize if self.size else 0
        return np.ndarray(self.shape, flat.dtype, flat.view(np.uint8), start, strides)


def covered(places: Sequence[Place], length: int) -> Array:
    mask = np.zeros(max(length, *(each.end for each in places)), bool)
    for place in places:
        place.of(mask)[...] = True
    return mask[:length]


def changes(before: Array, after: Array) -> Array:
    return np.asarray(bits_of(before) != bits_of(after))


def blocks_among(integers: Collection[int]) -> list[int]:
    """Triton's blocks are powers of two."""
    return [each for each in integers if each >= SMALLEST_BLOCK and each.bit_count() == 1]


def beyond_the_storage(name: str, before: Array, after: Array, storage: slice) -> Problem | None:
    """Of a copy between two guards. No kernel has a right to that memory."""
    below, above = (changes(before[part], after[part]) for part in (slice(storage.start), slice(storage.stop, None)))
    if not (below.any() or above.any()):
        return None
    first = int(np.argmax(below)) if below.any() else storage.start
    past = int(np.flatnonzero(above)[-1]) + 1 if above.any() else 0
    own = np.zeros(before.size, bool)
    own[storage] = True
    shown = slice(first, storage.stop + past)
    problem = contract.stray_write(name, before[shown], after[shown], own[shown])
    assert problem is not None
    reach = [f"{storage.start - first:,} before its start"] * (first < storage.start)
    reach += [f"{past:,} past its end"] * bool(past)
    length = storage.stop - storage.start
    evidence = f"on a copy of the {length:,} elements of {name}'s storage, the writes reach {' and '.join(reach)}"
    return replace(problem, evidence=[evidence])


def outside_the_views(
    places: Sequence[Place], before: Array, after: Array, integers: Collection[int], advice: str = ON_PURPOSE
) -> Problem | None:
    """Writes into the rest of a storage. `integers` are the kernel's other arguments.

    They are a bug only in two shapes that a mistake gives and a purpose does not: see the two functions below.
    """
    changed, own = changes(before, after), covered(places, before.size)
    if (problem := contract.stray_write(places[0].name, before, after, own)) is None:
        return None
    outside, is_padding = changed & ~own, False
    for place in places:
        named = contract.stray_write(place.name, before, after, own) or problem
        if _ignores_the_strides(place, changed, outside, integers):
            evidence = f"it writes {place.name} as if it were contiguous, and no argument gives it the strides"
            return replace(named, evidence=[f"{evidence} {place.strides}"])
        for block, padded in _overruns(place, outside, integers):
            # A storage that just holds the whole blocks may have been padded for them.
            if padded.end == before.size:
                is_padding = True
            else:
                evidence = f"it writes on to the end of a block of {block:,}, as a store without a mask does"
                return replace(named, evidence=[evidence])
    count = int(np.count_nonzero(outside))
    summary = f"it writes {count:,} element{'s' * (count > 1)} of {places[0].name}'s storage outside its arguments"
    summary += ", up to the end of a block" * is_padding
    example = problem.example if is_padding else None
    return Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, f"{summary}. {advice}", example)


def _ignores_the_strides(place: Place, changed: Array, outside: Array, integers: Collection[int]) -> bool:
    """It fills the view's gaps, stops where as many contiguous elements would end, and is not told of a gap."""
    end, reach, jumps = place.offset + place.size, 1, []
    for stride, size in sorted(pair for pair in zip(place.strides, place.shape, strict=True) if pair[1] > 1):
        jumps += [stride] * (stride > reach)
        reach += (size - 1) * stride
    if not jumps or jumps[0] in integers or outside[: place.offset].any() or outside[end:].any():
        return False
    rest = covered([place], changed.size)[end:]
    return bool(changed[end - 1] and not (changed[end:] & rest).any())


def _overruns(place: Place, outside: Array, integers: Collection[int]) -> Iterator[tuple[int, Place]]:
    """Blocks that explain every write outside: an axis ends within one, and the writes go on just to its end.

    An argument that equals the excess may be the length of a further part, so that block explains nothing. Nor
    does one that holds the axis several times, unless the kernel is told its length: a first row may stand for more.
    """
    is_dense = place.end - place.offset == place.size
    for view in [place, *[replace(place, shape=(place.size,), strides=(1,))] * is_dense]:
        for axis, size in enumerate(view.shape):
            for block in blocks_among(integers):
                if not (excess := -size % block) or excess in integers or size == 1:
                    continue
                if not block % size and size not in integers:
                    continue
                padded = replace(view, shape=(*view.shape[:axis], size + excess, *view.shape[axis + 1 :]))
                is_at_its_end = padded.end <= outside.size and outside[padded.end - 1]
                if is_at_its_end and not (outside & ~covered([padded], outside.size)).any():
                    yield block, padded
