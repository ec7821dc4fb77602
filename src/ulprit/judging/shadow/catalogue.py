"""Finds a term's values among the other side's, as a whole or row by row."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache

import numpy as np

from ulprit.judging.shadow.likeness import SAME, Sums, rows_of, tamed
from ulprit.judging.shadow.program import Term
from ulprit.judging.shadow.values import Values
from ulprit.numerics.formats import Array

SHORTEST_ROW = 4  # chosen: elements


class BySums:
    def __init__(self, sums: Mapping[Term, Sums]) -> None:
        self._sums, self._by_size = sums, defaultdict[int, list[tuple[float, int, Term]]](list)
        for term, each in sums.items():
            self._by_size[each.size].append((each.squares, term.number, term))
        for entries in self._by_size.values():
            entries.sort()

    def like(self, sums: Sums) -> list[Term]:
        """In the program's order."""
        entries = self._by_size.get(sums.size, [])
        low, high = (bisect.bisect(entries, (sums.squares * (1 + way * SAME), way * np.inf)) for way in (-1, 1))
        alike = (term for _, _, term in entries[low:high] if sums.are_like(self._sums[term]))
        return sorted(alike, key=lambda each: each.number)


@cache
def _direction(length: int) -> Array:
    return np.random.default_rng(length).standard_normal(length)


def _marks(array: Array) -> tuple[Array, Array]:
    """One number for each row, and how far float64's rounding may move it."""
    rows = rows_of(tamed(array).real)
    return rows @ _direction(rows.shape[1]), SAME * np.sqrt(np.einsum("ij,ij->i", rows, rows))


def has_rows(term: Term) -> bool:
    return term.format is not None and bool(term.shape) and term.shape[-1] >= SHORTEST_ROW


class ByRows:
    """Only larger terms are asked."""

    def __init__(self, values: Values, terms: list[Term]) -> None:
        self._values, self._by_length = values, defaultdict[int, list[Term]](list)
        for term in filter(has_rows, terms):
            self._by_length[term.shape[-1]].append(term)
        self._sorted = cache(self._sort)

    def _sort(self, length: int, smallest: int) -> tuple[Array, list[Term], Array]:
        terms = [each for each in self._by_length[length] if each.size > smallest]
        marks = np.concatenate([np.zeros(0), *(_marks(self._values[each])[0] for each in terms)])
        order = np.argsort(marks, kind="stable")
        return marks[order], terms, np.repeat(np.arange(len(terms)), [each.size // length for each in terms])[order]

    def holding(self, array: Array) -> list[Term]:
        """If the other side has all of its rows: the terms with any, those with most first. Zeros say nothing."""
        known, terms, owners = self._sorted(array.shape[-1], array.size)
        marks, slack = _marks(array) if terms else (known, known)
        marks, slack = marks[slack > 0], slack[slack > 0]
        low, high = np.searchsorted(known, marks - slack), np.searchsorted(known, marks + slack, "right")
        spans = zip(low, high, strict=True) if np.all(high > low) else ()
        counts = Counter(terms[each] for start, end in spans for each in set(owners[start:end].tolist()))
        return sorted(counts, key=lambda each: (-counts[each], each.number))
