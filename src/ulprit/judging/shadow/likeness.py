"""Whether two lifted arrays hold the same values, and in which order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ulprit.numerics.formats import FLOAT16, Array, widen
from ulprit.numerics.spread import MASKING

SAMPLED = 256  # chosen: elements, which give an error's size to about a tenth
# A float64 run of a deep model errs by about 2⁻⁴⁸. Where it errs by more than this, its floor is measured.
SAME = 2.0**-36
MOST_AXES = 5  # chosen: that are tried in every order
EQUAL_ROWS = 1e-6  # chosen: a gap
MOST_ROW_PAIRS = 2**24  # chosen: whose distances are taken


@lru_cache(maxsize=4096)
def places(shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Steps of the golden ratio fall into no pattern of rows or columns."""
    size = math.prod(shape)
    flat = np.arange(size) if size <= SAMPLED else (np.arange(SAMPLED) * 0.6180339887498949 % 1 * size).astype(np.int64)
    return tuple(np.unravel_index(flat, shape)) if size else (flat,) * len(shape)


def sampled(array: Array) -> Array:
    array = np.atleast_1d(array)
    return as_numbers(array[places(array.shape)])


def as_numbers(array: Array) -> Array:
    return widen(np.asarray(array)) if np.iscomplexobj(array) else np.asarray(array, np.float64)


def tamed(array: Array) -> Array:
    """Without what a mask has hidden, which would drown all else. That lies far below the rest."""
    array = as_numbers(array)
    if array.size > SAMPLED and array.dtype.kind == "f" and array.min() > 0.99 * MASKING and array.max() < np.inf:
        return array
    is_low = array.real <= 0.99 * MASKING
    if is_low.all() or np.any(~is_low & (array.real < MASKING / 10)):
        is_low = array.real < -1e30
    return np.where(np.isfinite(array) & ~is_low, array, 0)


def gap(own: Array, other: Array) -> float:
    """The norm of their difference, over that of the larger."""
    own, other = tamed(own), tamed(other)
    size = max(float(np.linalg.norm(own)), float(np.linalg.norm(other)))
    return float(np.linalg.norm(own - other)) / size if size else 0.0


def small_size(array: Array) -> float:
    """The lower octile of its sizes. An element below that has cancelled, and errs as larger ones do."""
    sizes = np.sort(np.abs(tamed(sampled(array))))
    sizes = sizes[sizes > 0]
    return float(sizes[sizes.size // 8]) if sizes.size else 0.0


def differing(own: Array, other: Array) -> Array:
    """Which elements differ beyond float64's rounding. Each dtype's lowest number is as good as −∞."""
    if own.dtype.kind in "biu" and other.dtype.kind in "biu":
        return np.asarray(own != other)
    own, other = as_numbers(own), as_numbers(other)
    limit = np.minimum(np.abs(own), np.abs(other))
    far = np.asarray(~(np.abs(own - other) <= SAME * (limit + small_size(other))) | np.isinf(limit))
    if far.any():
        a, b = own[far], other[far]
        are_masked = (np.maximum(a.real, b.real) <= -0.99 * FLOAT16.largest) & (np.minimum(a.real, b.real) < -1e30)
        far[far] = ~((a == b) | (np.isnan(a) & np.isnan(b)) | are_masked)
    return far


def agree(own: Array, other: Array) -> bool:
    if own.shape != other.shape or differing(sampled(own), sampled(other)).any():
        return False
    if own.size > SAMPLED**2 * 4 and (longest := int(np.argmax(own.shape))) >= 0:  # in pieces that stay in the cache
        count = min(own.shape[longest], own.size // SAMPLED**2)
        pieces = zip(*(np.array_split(each, count, longest) for each in (own, other)), strict=True)
        return not any(differing(*each).any() for each in pieces)
    return not differing(own, other).any()


@dataclass(frozen=True)
class Sums:
    """What no layout changes."""

    size: int
    total: float
    squares: float

    @staticmethod
    def of(array: Array) -> Sums:
        flat = as_numbers(array).ravel("K")
        flat = flat.view(np.float64) if np.iscomplexobj(flat) else flat
        if not (squares := float(flat @ flat)) < MASKING**2 / 2 and not (squares < np.inf and flat.min() > MASKING / 2):
            flat = tamed(flat)
            squares = float(flat @ flat)
        return Sums(flat.size, float(flat.sum()), squares)

    def are_like(self, other: Sums) -> bool:
        if self.size != other.size or not abs(self.squares - other.squares) <= SAME * self.squares:
            return False
        return abs(self.total - other.total) <= SAME * math.sqrt(self.size * self.squares)


def hold_the_same(own: Array, other: Array) -> bool:
    """In any order."""
    if own.size != other.size:
        return False
    if agree(own, other) or agree(own, in_layout(other, own).of(other, own)):
        return True
    return agree(np.sort(as_numbers(own), None), np.sort(as_numbers(other), None))


@dataclass(frozen=True)
class Alignment:
    """`of` gives an array like the source in the target's shape. It takes that, and the target for what is left over.

    `gap` is the one that remains, on a sample.
    """

    of: Callable[[Array, Array], Array]
    gap: float
    is_plain: bool = False  # the elements keep their order
    rows: tuple[int, ...] = ()  # of the larger, that the smaller has


PLAIN = Alignment(lambda source, target: source.reshape(target.shape), 0.0, is_plain=True)


def aligned(source: Array, target: Array) -> Alignment | None:
    if source.size == target.size:
        return in_layout(source, target)
    return by_rows(source, target)


def in_layout(source: Array, target: Array) -> Alignment:
    """The order of either one's axes under which they come closest. One's axes may be joined in the other."""
    orders, indices = _layouts(source.shape, target.shape)
    own, others = tamed(sampled(target)), tamed(np.atleast_1d(source)[indices])
    gaps = np.linalg.norm(others - own, axis=1) / (max(np.linalg.norm(own), np.linalg.norm(others[0])) or 1.0)
    best = int(np.argmin(gaps))
    best = 0 if gaps[0] <= 1.5 * gaps[best] else best  # among unrelated values, some order wins by chance
    return Alignment(partial(_laid_out, *orders[best]), float(gaps[best]), is_plain=not best)


def _long(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(each for each in shape if each != 1) or (1,)


def _laid_out(of_source: tuple[int, ...], of_target: tuple[int, ...], source: Array, target: Array) -> Array:
    turned = source.reshape(_long(source.shape)).transpose(of_source)
    shape = [_long(target.shape)[axis] for axis in of_target]
    return turned.reshape(shape).transpose(np.argsort(of_target)).reshape(target.shape)


@lru_cache(maxsize=256)
def _layouts(source: tuple[int, ...], target: tuple[int, ...]) -> tuple[list[Any], tuple[Array, ...]]:
    """Pairs of orders, the plain one first, and for each the source's indices of the target's sample."""
    shapes = _long(source), _long(target)
    own, other = (
        list(itertools.permutations(range(len(each)))) if len(each) <= MOST_AXES else [tuple(range(len(each)))]
        for each in shapes
    )
    orders, wanted, rows = (
        [*((each, other[0]) for each in own), *((own[0], e) for e in other[1:])],
        places(shapes[1]),
        [],
    )
    for first, second in orders:
        flat = np.ravel_multi_index([wanted[axis] for axis in second], [shapes[1][axis] for axis in second])
        turned = np.unravel_index(flat, [shapes[0][axis] for axis in first])
        rows.append(np.ravel_multi_index([turned[axis] for axis in np.argsort(first)], shapes[0]))
    return orders, tuple(np.unravel_index(np.array(rows), source or (1,)))


def rows_of(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def by_rows(source: Array, target: Array) -> Alignment | None:
    """Each row of the smaller goes with the nearest of the larger, as a decoded token does with its place in a text."""
    if not (source.ndim and target.ndim and source.size and target.size) or source.shape[-1] != target.shape[-1]:
        return None
    if source.shape[-1] < 2 or source.size * target.size > MOST_ROW_PAIRS * source.shape[-1] ** 2:
        return None
    columns = slice(None, None, 1 + source.shape[-1] // SAMPLED)
    own, other = (tamed(rows_of(each)[:, columns]).real for each in (source, target))
    small, large = sorted((own, other), key=len)
    distances = np.square(large).sum(1) - 2 * small @ large.T
    nearest = np.argmin(distances, 1)
    for at in range(1, len(small)):  # of equal rows, the next one
        if nearest[at] <= nearest[at - 1] < len(large) - 1:
            later = nearest[at - 1] + 1 + np.argmin(distances[at, nearest[at - 1] + 1 :])
            nearest[at] = later if gap(large[later], large[nearest[at]]) < EQUAL_ROWS else nearest[at]
    taken, put = (nearest, np.arange(len(other))) if small is other else (np.arange(len(own)), nearest)

    def of(source: Array, target: Array) -> Array:
        result = np.array(rows_of(target), np.result_type(widen(source[..., :0]), widen(target[..., :0])))
        result[put] = rows_of(source)[taken]
        return result.reshape(target.shape)

    return Alignment(of, gap(small, large[nearest]), rows=tuple(nearest.tolist()))
