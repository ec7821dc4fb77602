"""Which of one side's weights, tables and arguments are the other's: cast, transposed, joined or split."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial

import numpy as np

from ulprit.judging.shadow.likeness import Alignment, as_numbers, gap, in_layout, sampled
from ulprit.judging.shadow.program import Program, Term
from ulprit.judging.shadow.values import given
from ulprit.numerics.formats import BFLOAT16, Array, format_of

MOST_BLOCKS = 16  # chosen: that are joined into one weight


def alignments(source: Array, target: Array, largest_gap: float) -> Iterator[Alignment]:
    """Under which a sample of the two is this close. One may be a block of the other, as q is of a joined qkv."""
    if source.size == target.size:
        yield from (each for each in [in_layout(source, target)] if each.gap <= largest_gap)
        return
    for is_turned in (False, True)[: source.ndim] if source.ndim == target.ndim <= 2 else ():
        own = source.T if is_turned else source
        small, large = sorted((own, target), key=np.size)
        for block in _blocks(small.shape, large.shape):
            if (found := gap(sampled(small), sampled(large[block]))) <= largest_gap:
                yield Alignment(partial(_with_block, is_turned, block), found)


def _blocks(small: tuple[int, ...], large: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """At multiples of its length from either end, since grouped keys and values are shorter than the queries."""
    axes = [axis for axis, sizes in enumerate(zip(small, large, strict=True)) if sizes[0] != sizes[1]]
    if len(axes) == 1 and 0 < (length := small[axes[0]]) < (whole := large[axes[0]]) <= MOST_BLOCKS * length:
        for start in sorted({*range(0, whole - length + 1, length), *range(whole - length, -1, -length)}):
            yield (slice(None),) * axes[0] + (slice(start, start + length),)


def _with_block(is_turned: bool, block: tuple[slice, ...], source: Array, target: Array) -> Array:
    source = source.T if is_turned else source
    if source.size > target.size:
        return source[block]
    result = np.array(target, source.dtype if source.itemsize > target.itemsize else target.dtype)
    result[block] = source
    return result


def beyond_a_cast(first: Array, second: Array) -> Array:
    """Elements that are not roundings of one number, each to its own dtype."""
    narrow, wide = sorted((first, second), key=lambda each: getattr(format_of(each.dtype), "bits", 64))
    far = np.asarray(wide.astype(narrow.dtype) != narrow)
    if far.any() and (formats := [own for each in (narrow, wide) if (own := format_of(each.dtype))]):
        a, b = as_numbers(narrow[far]), as_numbers(wide[far])
        slack = sum(each.ulp(b) / 2 for each in formats) * (narrow.dtype != wide.dtype)
        are_lowest = (a.real <= -0.99 * formats[0].largest) & (b.real <= a.real)
        far[far] = ~((np.abs(a - b) <= slack) | are_lowest | (np.isnan(a) & np.isnan(b)))
    return far


def counterparts(term: Term, others: Sequence[Term]) -> Iterator[tuple[Term, Alignment]]:
    """Those that hold its values, or a block of them, but for a cast. Many are alike at first, so a name counts."""
    own = given(term)
    for other in sorted(others, key=lambda each: (each.name != term.name, each.size != term.size)):
        values = given(other) if max(term.size, other.size) <= MOST_BLOCKS * min(term.size, other.size) else None
        for way in alignments(values, own, 2 * BFLOAT16.u) if values is not None and term.size else ():
            if values is not None and not beyond_a_cast(own, way.of(values, own)).any():
                yield other, way


def unify(first: Program, second: Program) -> set[Term]:
    """Gives each side the other's values, where its own are a cast of those. Returns the terms that have changed."""
    changed = set[Term]()
    for own, other in ((first, second), (second, first)):
        waiting = [each for each in other.given if each.format]
        for term in (each for each in own.given if each.format):
            bits = term.format.bits if term.format else 0
            found: list[tuple[Term, Alignment]] = []
            for pair in counterparts(term, [each for each in waiting if each.format and each.format.bits > bits]):
                found.append(pair)
                if sum(each.size for each, _ in found) >= term.size:
                    break
            if found and not _has_its_equal(term, other):
                term.read = partial(_assembled, copy(term), [(copy(each), way) for each, way in found])
                changed.add(term)
                waiting.sort(key=lambda each, taken=found: any(each is one for one, _ in taken))  # type: ignore[misc]
    return changed


def _has_its_equal(term: Term, other: Program) -> bool:
    alike = [each for each in other.given if (each.dtype, each.size) == (term.dtype, term.size)]
    return next(counterparts(term, alike), None) is not None


def _assembled(narrow: Term, parts: Sequence[tuple[Term, Alignment]]) -> Array:
    array = given(narrow)
    for wider, way in parts:
        array = way.of(given(wider), array)
    return array
