"""Which call of one trace is which of the other."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache

import numpy as np

from ulprit.commands.diff.reader import Trace
from ulprit.numerics.formats import Array
from ulprit.session.trace.format import Signature

ANCHOR = 2  # chosen: calls in a row that have to match before two traces count as together again
SMALL_GAP = 64  # chosen: calls of a gap that is searched for further matches, in quadratic time


def op_name(signature: Signature) -> str:
    """Without namespace and overload, and the same in place."""
    return signature.op.split(".")[1 if "." in signature.op else 0].removesuffix("_")


def _tokens(traces: Sequence[Trace], kept: Sequence[Array], key: Callable[[Trace, Signature], Hashable]) -> list[Array]:
    numbers: dict[Hashable, int] = {}
    tables = [[numbers.setdefault(key(own, each), len(numbers)) for each in own.signatures] for own in traces]
    triples = zip(tables, traces, kept, strict=True)
    return [np.array(table, np.int64)[own.columns["signature"][calls]] for table, own, calls in triples]


def _by_line(trace: Trace, signature: Signature) -> Hashable:
    """Paths and line numbers differ between machines and versions."""
    where, module = trace.places[signature.place]
    return op_name(signature), where.code, module


def _by_shape(trace: Trace, signature: Signature) -> Hashable:
    return _by_line(trace, signature), str((signature.inputs, signature.outputs[:1]))


def _with_extras_apart(by_line: list[Array], by_shape: list[Array]) -> list[Array]:
    """Where a line runs an op more often on one side, as in a backward pass, shapes may tell which calls are extra."""
    lines, apart = 1 + max(int(each.max(initial=0)) for each in by_line), []
    for own, other in ((0, 1), (1, 0)):
        is_shared = np.isin(by_shape[own], by_shape[other])
        shared, there = (np.bincount(each, minlength=lines) for each in (by_line[own][is_shared], by_line[other]))
        is_extra = ~is_shared & ((shared == there) & (there > 0))[by_line[own]]
        apart.append(np.where(is_extra, lines + by_shape[own], by_line[own]))
    return apart


def align(first: Trace, second: Trace) -> tuple[Array, Array]:
    """The numbers of the calls that correspond, ascending. Copies are left out: a device needs more than a CPU."""
    traces = first, second
    kept = [np.flatnonzero(each.matters) for each in traces]
    strict, loose = _tokens(traces, kept, _by_line), _tokens(traces, kept, lambda _, each: op_name(each))
    is_one_program = max(np.isin(a, b).sum() / max(a.size, 1) for a, b in (strict, strict[::-1])) > 0.5
    tokens = _with_extras_apart(strict, _tokens(traces, kept, _by_shape)) if is_one_program else loose
    a, b = (each.tolist() for each in tokens)
    names = [each.tolist() for each in loose]
    found, i, j = np.zeros((2, min(len(a), len(b))), np.int64), 0, 0
    count = 0
    for start_a, start_b, length in _runs(a, b):
        if 0 < start_a - i <= SMALL_GAP and 0 < start_b - j <= SMALL_GAP:
            for x, y in _within_a_gap(tuple(a[i:start_a]), tuple(b[j:start_b])) or _within_a_gap(
                tuple(names[0][i:start_a]), tuple(names[1][j:start_b]), is_loose=True
            ):
                found[:, count], count = (i + x, j + y), count + 1
        found[:, count : count + length] = np.arange(length) + np.array([[start_a], [start_b]])
        count, i, j = count + length, start_a + length, start_b + length
    return kept[0][found[0, :count]], kept[1][found[1, :count]]


@lru_cache(maxsize=4096)
def _within_a_gap(a: tuple[int, ...], b: tuple[int, ...], is_loose: bool = False) -> list[tuple[int, int]]:
    """By names alone only an edited line is matched. One op out of a decomposition is not the same call."""
    blocks = SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks() if a == b or not is_loose else []
    return [(x + at, y + at) for x, y, length in blocks for at in range(length)]


def _runs(a: list[int], b: list[int]) -> Iterator[tuple[int, int, int]]:
    """Stretches that are equal, and an empty one at the ends."""
    i = j = 0
    while i < len(a) and j < len(b):
        length, most = 0, min(len(a) - i, len(b) - j)
        while length < most and a[i + length] == b[j + length]:
            length += 1
        yield i, j, length
        i, j = _rejoined(a, b, i + length, j + length)
    yield len(a), len(b), 0


def _rejoined(a: list[int], b: list[int], i: int, j: int) -> tuple[int, int]:
    """The nearest common point, in time that grows only with its distance."""
    seen_a: dict[tuple[int, ...], int] = {}
    seen_b: dict[tuple[int, ...], int] = {}
    found = []
    for step in range(max(len(a) - i, len(b) - j) if i < len(a) and j < len(b) else 0):
        next_a, next_b = tuple(a[i + step : i + step + ANCHOR]), tuple(b[j + step : j + step + ANCHOR])
        seen_a.setdefault(next_a, step)
        seen_b.setdefault(next_b, step)
        found += [(step, seen_b[next_a])] if next_a and next_a in seen_b else []
        found += [(seen_a[next_b], step)] if next_b and next_b in seen_a else []
        if found and step >= min(map(sum, found)):
            break
    x, y = min(found, key=sum, default=(len(a) - i, len(b) - j))
    return i + x, j + y
