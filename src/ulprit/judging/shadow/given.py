"""Which of one side's weights, tables and arguments are the other's: cast, transposed, joined or split."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial

import numpy as np

from ulprit.judging.shadow.likeness import Alignment, as_numbers, gap, in_layout, places, sampled
from ulprit.judging.shadow.program import Program, Term
from ulprit.judging.shadow.values import given
from ulprit.numerics.formats import BFLOAT16, FLOAT16, Array, format_of

MOSTLY = 0.75  # chosen: of a weight's elements: with so many equal, it is the other's weight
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
        slack = slack + FLOAT16.ulp(b) / 2 * (formats[0] == BFLOAT16 and narrow.dtype != wide.dtype)  # on its way
        are_lowest = (a.real <= -0.99 * formats[0].largest) & (b.real <= a.real)
        far[far] = ~((np.abs(a - b) <= slack) | are_lowest | (np.isnan(a) & np.isnan(b)))
    return far


def _may_hold(term: Term, others: Sequence[Term]) -> list[Term]:
    """The likeliest first. Many weights are alike at first, so a name counts."""
    fitting = (each for each in others if 0 < max(term.size, each.size) <= MOST_BLOCKS * min(term.size, each.size))
    return sorted(fitting, key=lambda each: (each.name != term.name, each.size != term.size))


def counterparts(term: Term, others: Sequence[Term]) -> Iterator[tuple[Term, Alignment]]:
    """Those that hold its values, or a block of them, but for a cast. Those with a few other elements come last."""
    own, mistaken = given(term), list[tuple[Term, Alignment]]()
    for other in _may_hold(term, others):
        for way in alignments(values := given(other), own, 0.5):
            both = (each[places(each.shape)] for each in map(np.atleast_1d, (own, way.of(values, own))))
            if not (share := beyond_a_cast(*both).mean()):
                yield other, way
            elif share <= (1 - MOSTLY) * min(1, values.size / own.size):
                mistaken.append((other, way))
    yield from mistaken


def share_in(other: Program, term: Term) -> float:
    """Of a given term's sampled elements, which the other side is given too. Each block of a joined weight counts."""
    if term not in other.shares:
        own = given(term)
        found, blank = np.zeros(sampled(own).shape, bool), np.broadcast_to(np.asarray(np.nan, own.dtype), own.shape)
        for each in _may_hold(term, [each for each in other.every_given if each.format]):
            for way in alignments(values := given(each), own, 0.5):
                found |= sampled(way.of(values, blank)) == sampled(own)
            if found.all():
                break
        other.shares[term] = float(found.mean())
    return other.shares[term]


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
                narrow, parts = copy(term), [(copy(each), way) for each, way in found]
                far = beyond_a_cast(given(narrow), _assembled(narrow, parts))
                term.read = partial(_assembled, narrow, parts, far if far.any() else None)
                changed.add(term)
                waiting.sort(key=lambda each, taken=found: any(each is one for one, _ in taken))  # type: ignore[misc]
    return changed


def _has_its_equal(term: Term, other: Program) -> bool:
    alike = [each for each in other.given if (each.dtype, each.size) == (term.dtype, term.size)]
    return next(counterparts(term, alike), None) is not None


def _assembled(narrow: Term, parts: Sequence[tuple[Term, Alignment]], differing: Array | None = None) -> Array:
    array = given(narrow)
    for wider, way in parts:
        array = way.of(given(wider), array)
    return array if differing is None else np.where(differing, given(narrow), array)
