"""How far a side's real results are from its true ones, and whether its dtypes account for that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulprit.judging.shadow.casts import in_its_dtype
from ulprit.judging.shadow.comparison import Comparison, Side
from ulprit.judging.shadow.likeness import as_numbers, gap, tamed
from ulprit.judging.shadow.program import Term
from ulprit.judging.shadow.recording import Place, Result
from ulprit.judging.shadow.values import one_pass
from ulprit.numerics.formats import Array, Format

OUT_OF_STEP = 16  # chosen: times the other side's error, each counted in its own roundings
BEYOND_A_MODEL = 16  # chosen: times the error of one rounding for each step, which leaves out those within a sum


@dataclass(frozen=True)
class Accuracy:
    """`error` is the gap of the worst result. Where that is large, one rounding for each step is `expected` to give so much."""

    result: str
    format: Format
    error: float
    largest: float
    expected: float | None = None
    overflow: Place | None = None  # the first step that is not finite, where its true value is
    is_finite: bool = True
    is_exact: bool = False

    @property
    def is_explained(self) -> bool:
        return self.is_finite and (
            self.expected is None or self.error <= BEYOND_A_MODEL * max(self.expected, self.format.u)
        )


def _error(real: Array, true: Array, least: float) -> float:
    """A gradient that is zero in truth is all error, so each counts as at least a small part of the largest."""
    size = max(float(np.linalg.norm(tamed(true))), least * math.sqrt(true.size))
    return float(np.linalg.norm(tamed(real) - tamed(true))) / size if size else gap(real, true)


class _Measured:
    def __init__(self, side: Side, results: Sequence[Result]) -> None:
        self.side, self.results = side, [each for each in results if each.value.format and each.real.size]
        gradients = (tamed(side.true(each.name)) for each in self.results if each.of is not None)
        self._least = max((float(np.linalg.norm(each)) / math.sqrt(each.size) for each in gradients), default=0.0) / 64
        self.errors = {each.name: self.error(each, each.real) for each in self.results}
        formats = [side.program.working, *(each.value.format for each in self.results if each.value.format)]
        self.format = min(formats, key=lambda each: each.bits)

    def error(self, result: Result, values: Array) -> float:
        return _error(values, self.side.true(result.name), self._least * (result.of is not None))

    @property
    def roundings(self) -> float:
        return max(self.errors.values(), default=0.0) / self.format.u


def accuracies(found: Comparison) -> list[Accuracy | None]:
    """The candidate's and the reference's. None for a side that returns only integers."""
    with np.errstate(all="ignore"):
        own = _Measured(found.own, list({each.own.name: each.own for each in found.pairs}.values()))
        other = _Measured(found.other, list({each.other.name: each.other for each in found.pairs}.values()))
        return [_accuracy(a, b, found.follows) if a.results else None for a, b in ((own, other), (other, own))]


def _accuracy(own: _Measured, other: _Measured, follows: bool) -> Accuracy:
    side, worst = own.side, max(own.results, key=lambda each: own.errors[each.name])
    largest = float(np.max(np.abs(tamed(worst.real) - tamed(side.true(worst.name)))))
    found = Accuracy(worst.name, own.format, own.errors[worst.name], largest)
    for result in own.results:
        if np.any(
            ~np.isfinite(as_numbers(result.real)) & np.isfinite(true := side.true(result.name)) & (true.real > -1e30)
        ):
            return Accuracy(result.name, own.format, math.inf, math.inf, None, _first_overflow(side), is_finite=False)
    if found.error <= own.format.u and all(
        np.array_equal(e.real, side.true(e.name).astype(e.real.dtype)) for e in own.results
    ):
        return Accuracy(found.result, found.format, found.error, largest, is_exact=True)
    if found.error <= math.sqrt(own.format.u) and own.roundings <= OUT_OF_STEP * max(other.roundings, 1):
        return found
    term = side.program.results[worst.name]
    with side.program.recording.graph.around():
        modelled = one_pass(side.program, [term], follows, in_its_dtype).kept[term]
    return Accuracy(found.result, found.format, found.error, largest, own.error(worst, modelled))


def _first_overflow(side: Side) -> Place | None:
    def overflows(term: Term) -> bool:
        true = side.lifted.samples.get(term)
        return (
            term.sample is not None
            and true is not None
            and bool(np.any(~np.isfinite(term.sample) & (np.abs(true) < 1e30)))
        )

    return next((step.place for step in side.program.steps if any(map(overflows, step.results))), None)
