"""Factories whose elements follow a formula: ranges, grids, index lists and windows."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import Ball, Operand, ball, floating, maximum
from ulprit.numerics.formats import Array, is_float
from ulprit.numerics.functions import Function, cos, sqrt
from ulprit.rules.movement.conversion import nearest, require_shape
from ulprit.rules.reductions.norms import POW_ULPS
from ulprit.rules.rule import Outputs, rule
from ulprit.verdicts import Kind

_bessel_i0 = Function(special.i0, 16)  # chosen: covers an exponential times a series; CUDA documents 6


def _progression(start: float, step: float, count: int, got: Array) -> Ball | Array:
    """start + i·step. Vector kernels restart from a rounded element, which adds one rounding at the size of start."""
    if is_float(got):
        values = floating(start) + floating(np.arange(count)) * floating(step)
        return values.widened(arithmetic().step * abs(start))
    if start != int(start) or step != int(step):
        raise NoJudgement("an integer range with a fractional start or step is unspecified", Kind.INCONCLUSIVE)
    return int(start) + np.arange(count) * int(step)


@rule("arange")
def arange(first: float, end: float | None = None, step: float = 1, *, got: Outputs) -> Ball | Array:
    start, end = (0, first) if end is None else (first, end)
    count = math.ceil((end - start) / step)
    if not is_float(got[0]) and int(step):  # the bounds may be converted to integers first
        whole = len(range(int(start), int(end), int(step)))
        is_counted_exactly = isinstance(start + end + step, int) and abs(end - start) < 2**63
        count = whole if got[0].size == whole or is_counted_exactly else count
    return _progression(start, step, count, got[0])


@rule("range")
def closed_range(start: float, end: float, step: float = 1, *, got: Outputs) -> Ball | Array:
    return _progression(start, step, math.floor((end - start) / step) + 1, got[0])


def evenly_spaced(start: Operand, end: Operand, count: int) -> Ball:
    """Each point may be counted from either end, and vector kernels restart from a rounded point."""
    start, end = floating(start), floating(end)
    if count < 2:
        return start.broadcast_to([count])
    step, index = (end - start) / (count - 1), np.arange(count)
    points = (start + step * floating(index)).or_else(end - step * floating(index[::-1]))
    return points.widened(arithmetic().step * np.maximum(start.magnitude, end.magnitude))


def _spaced(shape: Callable[[Ball], Ball], start: Ball, end: Ball, count: int, got: Array) -> Ball | Array:
    """Integer results are cut toward zero, and their ends may have been cut beforehand."""
    points = shape(evenly_spaced(start, end, count))
    if is_float(got):
        return points
    require_shape(got, [count])
    accepted = np.zeros(count, bool)
    for each in (points, shape(evenly_spaced(np.trunc(start.value), np.trunc(end.value), count))):
        low, high = np.trunc(each.value - each.radius), np.trunc(each.value + each.radius)
        limits = np.iinfo(got.dtype)
        accepted |= ((low <= got) & (got <= high)) | ~((low >= limits.min) & (high <= limits.max))
    return np.where(accepted, got, nearest(points.value, got.dtype))


@rule("linspace")
def linspace(start: Ball, end: Ball, count: int, *, got: Outputs) -> Ball | Array:
    return _spaced(lambda points: points, start, end, count, got[0])


@rule("logspace")
def logspace(start: Ball, end: Ball, count: int, base: float, *, got: Outputs) -> Ball | Array:
    """A base that is rounded by a relative ε changes baseˣ by |x|·ε of itself."""

    def raised(x: Ball) -> Ball:
        power = Function(lambda exponent: np.power(base, exponent), POW_ULPS)(x)
        return power.widened(power.magnitude * x.magnitude * ball(base).radii / abs(base))

    return _spaced(raised, start, end, count, got[0])


@rule("eye")
def eye(rows: int, columns: int | None = None, *, got: Outputs) -> Array:
    return nearest(np.eye(rows, columns, dtype=bool), got[0].dtype)


@rule("tril_indices")
def tril_indices(rows: int, columns: int, offset: int) -> Array:
    return _row_spans(np.zeros(rows, int), np.clip(np.arange(rows) + offset + 1, 0, columns))


@rule("triu_indices")
def triu_indices(rows: int, columns: int, offset: int) -> Array:
    return _row_spans(np.clip(np.arange(rows) + offset, 0, columns), np.full(rows, columns))


def _row_spans(starts: Array, ends: Array) -> Array:
    lengths = ends - starts
    rows = np.repeat(np.arange(lengths.size), lengths)
    return np.stack([rows, np.arange(rows.size) + (ends - np.cumsum(lengths))[rows]])


def _window(shape: Callable[[Ball], Ball], length: int, periodic: bool) -> Ball:
    """`shape` takes the position in the window, from 0 to 2."""
    if length < 2:
        return Ball(np.ones(length))
    return shape(floating(np.arange(length)) * (ball(2.0) / (length - (not periodic))))


@rule("hamming_window")
def hamming_window(length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46) -> Ball:
    return _window(lambda x: alpha - beta * cos(math.pi * x), length, periodic)


@rule("hann_window")
def hann_window(length: int, periodic: bool = True) -> Ball:
    return hamming_window(length, periodic, 0.5, 0.5)


@rule("blackman_window")
def blackman_window(length: int, periodic: bool = True) -> Ball:
    return _window(lambda x: 0.08 * cos(2 * math.pi * x) - 0.5 * cos(math.pi * x) + 0.42, length, periodic)


@rule("bartlett_window")
def bartlett_window(length: int, periodic: bool = True) -> Ball:
    return _window(lambda x: 1 - abs(x - 1), length, periodic)


@rule("kaiser_window")
def kaiser_window(length: int, periodic: bool = True, beta: float = 12.0) -> Ball:
    def shape(x: Ball) -> Ball:
        return _bessel_i0(beta * sqrt(maximum(1 - (x - 1) * (x - 1), 0.0))) / _bessel_i0(beta)

    return _window(shape, length, periodic)
