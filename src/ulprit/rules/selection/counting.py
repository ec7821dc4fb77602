"""Counts and histograms. A value that is within rounding of a bin's edge may count on either side of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import Ball, ball, floating
from ulprit.numerics.formats import FLOAT32, FLOAT64, Array, format_of, widen
from ulprit.numerics.sums import total
from ulprit.rules.movement.conversion import require_shape
from ulprit.rules.movement.groups import Groups
from ulprit.rules.movement.sequences import evenly_spaced
from ulprit.rules.rule import Expected, Outputs, Property, Witness, rule
from ulprit.verdicts import Kind

BIN_ROUNDINGS = 4  # two differences, a product and a quotient, in (x − low)·bins / (high − low)
UNORDERED_EDGES = "edges that do not ascend leave the result unspecified"


@rule("bincount", witness=Witness(factors=(1,)))
def bincount(x: Array, weights: Ball | None, shortest: int) -> Ball | Array:
    groups = Groups(widen(x), max(int(x.max()) + 1 if x.size else 0, shortest))
    return groups.sizes(1) if weights is None else groups.total(floating(weights))


def _edges(x: Array, bins: int, limits: Sequence[float] | None, margin: float) -> Ball:
    """Even bins over the limits, or else over the data. A range without width gets a margin.

    An edge is binding where each step towards it, and from a value on it to its bin, is exact. The reference
    cannot tell that in its own format, so float64 steps have to fit into float32.
    """
    low, high = limits or ((x.min(), x.max()) if x.size else (0.0, 1.0))
    if not (math.isfinite(low) and math.isfinite(high)):
        raise NoJudgement("bins over a range that is not finite are unspecified", Kind.INCONCLUSIVE)
    low, high = (low - margin, high + margin) if low == high else (float(low), float(high))
    edges, span = evenly_spaced(low, high, bins + 1), high - low
    offsets = np.arange(bins + 1) * (span / bins)
    storage = arithmetic().storage
    holds = (FLOAT32 if storage == FLOAT64 else storage).holds
    is_exact = holds(np.array([low, high, span, span / bins, bins])).all() & (math.fmod(span, span / bins) == 0)
    radius = np.where(is_exact & holds(offsets) & holds(offsets * bins) & holds(low + offsets), 0.0, edges.radii)
    values = np.concatenate([low + offsets[:-1], [high]])
    radius[[0, -1]] = np.where(storage.holds(values[[0, -1]]), 0.0, storage.ulp(values[[0, -1]]))
    return Ball(values, radius)


def _reach(edges: Ball, by_division: bool) -> tuple[Array, Array]:
    """The lowest and the highest place of each edge.

    Finding a bin as (x − low)·bins / (high − low) moves an inner edge by four roundings of its distance from
    `low`. Rounding is monotonic, so an exact edge still binds the values on and above it.
    """
    blur = BIN_ROUNDINGS * arithmetic().step * (edges.value - edges.value[0]) if by_division else np.zeros(edges.shape)
    blur[-1] = 0
    lowest = edges.value - np.maximum(edges.radii, blur)
    highest = edges.value + np.maximum(edges.radii, blur * (edges.radii > 0))
    return np.minimum.accumulate(lowest[::-1])[::-1], np.maximum.accumulate(highest)


def _bins_of(x: Array, edges: Array) -> Array:
    """Counted from 1, so that 0 and the number of edges stand for outside. The last bin includes its end."""
    return np.asarray(np.searchsorted(edges, x, "right") - (x == edges[-1]))


def _histogram(
    points: Array, edges: Sequence[Ball], weights: Ball | None, density: bool, got: Array, by_division: bool = False
) -> list[Expected]:
    """A point adds its weight to the radius of each bin that it may or may not be in."""
    sizes = [each.size + 1 for each in edges]
    inner = tuple(slice(1, -1) for _ in edges)
    require_shape(got, [size - 2 for size in sizes])
    axes = list(zip(widen(points).T, edges, strict=True))
    usual = [_bins_of(x, each.value) for x, each in axes]
    last, first = (np.stack([_bins_of(x, _reach(each, by_division)[end]) for x, each in axes], 1) for end in (0, 1))
    doubtful = np.any(first != last, axis=1)
    terms = Ball(np.ones(len(points))) if weights is None else floating(weights).reshape([len(points)])
    boxes, labels = np.unique(np.stack([first, last + 1], -1)[doubtful], axis=0, return_inverse=True)
    doubt = np.zeros(sizes)
    for box, weight in zip(boxes, np.bincount(labels.ravel(), terms.magnitude[doubtful]), strict=True):
        doubt[tuple(slice(*ends) for ends in box)] += weight
    sums = Groups(np.ravel_multi_index(usual, sizes), math.prod(sizes)).total(terms).reshape(sizes)
    own = format_of(got.dtype)
    counts_exactly = weights is None and (own is None or sums.value[inner].max(initial=0) + doubt.max() <= 2**own.bits)
    result = Ball(sums.value, doubt + (0.0 if counts_exactly else sums.radius))[inner]
    if density:
        widths = (each[1:] - each[:-1] for each in edges)
        return [result / reduce(lambda volume, width: volume[..., None] * width, widths, total(result))]
    if not counts_exactly:
        return [result]
    if not result.radii.any():
        return [result.value]
    surely, perhaps = (
        np.all((a > 0) & (b < np.array(sizes) - 1), axis=1).sum() for a, b in ((first, last), (last, first))
    )
    counted = widen(got).sum()
    return [result, Property("how many values it counted", np.asarray(counted), np.clip(counted, surely, perhaps))]


@rule("histc")
def histc(x: Array, bins: int, low: float, high: float, *, got: Outputs) -> list[Expected]:
    edges = _edges(widen(x), bins, None if low == high and x.size else (low, high), margin=1)
    return _histogram(x.reshape(-1, 1), [edges], None, False, got[0], by_division=True)


@rule("histogram")
def histogram(
    x: Array,
    bins: int | Array,
    *,
    range: Sequence[float] | None = None,
    weight: Ball | None,
    density: bool,
    got: Outputs,
) -> list[Expected]:
    """The counts have to agree with the edges that it returns."""
    edges: Ball | Array = bins if isinstance(bins, np.ndarray) else _edges(widen(x), bins, range, margin=0.5)
    require_shape(got[1], edges.shape)
    if not np.all(got[1][1:] >= got[1][:-1]):
        if isinstance(bins, np.ndarray):
            raise NoJudgement(UNORDERED_EDGES, Kind.INCONCLUSIVE)
        return [None, edges]
    counts, *properties = _histogram(x.reshape(-1, 1), [Ball(widen(got[1]))], weight, density, got[0])
    return [counts, edges, *properties]


@rule("_histogramdd_bin_edges")
def histogram_edges(
    x: Array, bins: Sequence[int], *, range: Sequence[float] | None, weight: object = None, density: bool = False
) -> list[Ball]:
    columns = widen(x).reshape(-1, len(bins)).T
    return [
        _edges(columns[axis], count, range and range[2 * axis : 2 * axis + 2], margin=0.5)
        for axis, count in enumerate(bins)
    ]


@rule("_histogramdd_from_bin_cts")
def histogram_of_even_bins(
    x: Array, bins: Sequence[int], *, range: Sequence[float] | None, weight: Ball | None, density: bool, got: Outputs
) -> list[Expected]:
    return _histogram(x.reshape(-1, len(bins)), histogram_edges(x, bins, range=range), weight, density, got[0])


@rule("_histogramdd_from_bin_tensors")
def histogram_of_given_bins(
    x: Array, edges: Sequence[Array], *, weight: Ball | None, density: bool, got: Outputs
) -> list[Expected]:
    if not all(np.all(each[1:] >= each[:-1]) for each in edges):
        raise NoJudgement(UNORDERED_EDGES, Kind.INCONCLUSIVE)
    return _histogram(x.reshape(-1, len(edges)), [ball(each) for each in edges], weight, density, got[0])
