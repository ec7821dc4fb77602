"""Two results without their inputs. Their difference can be described, but neither can be called right."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ulprit.commands.compare.operations import fitted
from ulprit.diagnosis.location import describe_location
from ulprit.judging.jitter.verdict import narrowest
from ulprit.numerics.ball import distance
from ulprit.numerics.formats import Array, widen

PIECE = 2**22  # chosen: elements at a time, 32 MiB in float64
LARGEST_SHIFT = 2  # chosen: places by which a misaligned copy is looked for


@dataclass(frozen=True)
class Difference:
    """`size` is the largest difference over the largest value."""

    elements: int
    differing: int
    size: float
    lines: list[str]

    def __str__(self) -> str:
        if not self.differing:
            return "equal in every element"
        share = "NaN or infinity" if math.isinf(self.size) else f"up to {self.size:.2g} of the largest value"
        return f"{self.differing:,} of {self.elements:,} elements differ, by {share}"


def difference(first: Array, second: Array) -> Difference | None:
    """None if their shapes do not match."""
    aligned = fitted(second, first.shape)
    if aligned is None:
        is_transposed = first.shape == second.shape[::-1] and _are_close(first, second.T)
        return (
            Difference(first.size, first.size, 1.0, ["One is a transposed copy of the other."])
            if is_transposed
            else None
        )
    first, second, own = np.atleast_1d(first), np.atleast_1d(aligned), narrowest([first, second])
    gaps, largest, ulps, misplaced = np.zeros(first.shape, np.float32), 0.0, [np.zeros(0)], 0
    step = max(1, PIECE * len(first) // max(first.size, 1))
    with np.errstate(all="ignore"):
        cuts = [slice(start, start + step) for start in range(0, len(first), step)]
        for cut in cuts:
            sizes = np.abs(widen(first[cut]))
            largest = max(largest, float(np.max(sizes, where=np.isfinite(sizes), initial=0)))
        for cut in cuts:
            a, b = widen(first[cut]), widen(second[cut])
            gap = distance(a, b)
            gaps[cut] = np.where(gap > 0, np.maximum(gap / (largest or 1), np.finfo(np.float32).tiny), 0)
            misplaced += int(np.count_nonzero(np.isinf(gap)))
            steps = (gap / own.ulp(np.maximum(np.abs(a), np.abs(b))) if own else gap)[(gap > 0) & np.isfinite(gap)]
            ulps.append(np.append(steps[:: 1 + first.size // PIECE], steps.max(initial=0)) if steps.size else steps)
    differing, size = int(np.count_nonzero(gaps)), float(gaps.max(initial=0))
    lines = [f"They are {first.dtype.name} and {second.dtype.name}."] * (first.dtype != second.dtype)
    if differing:
        index = np.unravel_index(np.argmax(gaps), gaps.shape)
        lines.append(f"The largest difference is at {list(map(int, index))}: {first[index]} against {second[index]}.")
        lines += [f"In {misplaced:,} elements only one has NaN or infinity."] * bool(misplaced)
        if own and (found := np.concatenate(ulps)).size:
            lines.append(
                f"Where they differ it is by {np.median(found):.3g} ULP as a rule, and by {found.max():.3g} at most."
            )
        if own and not misplaced:
            bits = min(own.bits, max(0, math.floor(-math.log2(size))))
            lines.append(f"At the scale of the largest value, {bits} of {own.name}'s {own.bits} bits agree everywhere.")
        lines.append(f"The large differences: {describe_location(gaps >= size / 100)}.")
        lines += _copies(first, second) if size > 2**-6 else []
    return Difference(first.size, differing, size, lines)


def _are_close(first: Array, second: Array) -> bool:
    """By a corner of each, to within the coarsest format."""
    a, b = (widen(each[(slice(256),) * each.ndim]) for each in (first, second))
    with np.errstate(all="ignore"):
        return bool(a.size > 2 and np.linalg.norm(np.ravel(a - b)) < 2**-7 * np.linalg.norm(np.ravel(a - a.mean())))


def _copies(first: Array, second: Array) -> list[str]:
    if _are_close(first, second):
        return []
    found = {"a transposed copy of the other": second.T} if first.shape == second.shape[::-1] else {}
    found["the other, read in the other memory order"] = (
        second.ravel("F").reshape(second.shape) if second.size <= PIECE else second
    )
    found["the other's complex conjugate"] = np.conj(second) if np.iscomplexobj(second) else second
    lines = [f"One looks like {words}." for words, other in found.items() if _are_close(first, other)]
    for axis in range(first.ndim):
        for shift in range(1, LARGEST_SHIFT + 1):
            early, late = ((slice(None),) * axis + (cut,) for cut in (slice(-shift), slice(shift, None)))
            if _are_close(first[early], second[late]) or _are_close(first[late], second[early]):
                lines.append(f"One looks like a copy of the other, shifted by {shift} along axis {axis}.")
    return lines[:1]
