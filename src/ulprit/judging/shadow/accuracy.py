"""How far a side's real results are from its true ones, and whether its dtypes account for that."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ulprit.judging.shadow.casts import in_its_dtype
from ulprit.judging.shadow.comparison import Comparison, Side
from ulprit.judging.shadow.likeness import as_numbers, gap, tamed
from ulprit.judging.shadow.program import Term
from ulprit.judging.shadow.recording import Place, Result
from ulprit.judging.shadow.values import one_pass
from ulprit.numerics.formats import Array, Format
from ulprit.numerics.spread import MASKING

APART, JUMP = 4, 16  # chosen: factors by which an error exceeds the other side's, or those of a step's inputs
OUT_OF_STEP = 16  # chosen: times the other side's error, each counted in its own roundings
BEYOND_A_MODEL = 16  # chosen: times the error of one rounding for each step, which leaves out those within a sum


@dataclass(frozen=True)
class Accuracy:
    """`error` is the gap of the worst result. Where it is large, `expected` is that of one rounding a step."""

    result: str
    format: Format
    error: float
    largest: float
    expected: float | None = None
    overflow: Place | None = None  # the first step that is not finite, where its true value is
    is_finite: bool = True
    is_exact: bool = False
    unstable: Place | None = (
        None  # where it loses most, if it loses half of its digits and far more than the other side
    )

    @property
    def is_explained(self) -> bool:
        return self.is_finite and (
            self.expected is None or self.error <= BEYOND_A_MODEL * max(self.expected, self.format.u)
        )


class _Error(NamedTuple):
    gap: float
    largest: float
    peak: float  # the largest, over the size of a typical element


class Measured:
    """A side's real results against its true ones."""

    def __init__(self, side: Side, results: Iterable[Result]) -> None:
        self.side, named = side, {each.name: each for each in results}
        self.results = [each for each in named.values() if each.value.format and each.real.size]
        gradients = (tamed(side.true(each.name)) for each in self.results if each.of is not None)
        self._least = max((float(np.linalg.norm(each)) / math.sqrt(each.size) for each in gradients), default=0.0) / 64
        self.errors = {each.name: self.error(each, each.real) for each in self.results}
        formats = [side.program.working, *(each.value.format for each in self.results if each.value.format)]
        self.format = min(formats, key=lambda each: each.bits)

    @staticmethod
    def both(found: Comparison) -> tuple[Measured, Measured]:
        own, other = [each.own for each in found.pairs], [each.other for each in found.pairs]
        return Measured(found.own, own), Measured(found.other, other)

    def error(self, result: Result, values: Array) -> _Error:
        """A gradient that is zero in truth is all error, so each counts as at least a small part of the largest."""
        true = tamed(self.side.true(result.name))
        errors = np.abs(tamed(values) - true)
        size = max(float(np.linalg.norm(true)), self._least * (result.of is not None) * math.sqrt(true.size))
        norm, largest = float(np.linalg.norm(errors)), float(errors.max())
        return _Error(norm / (size or norm or 1), largest, largest * math.sqrt(true.size) / (size or norm or 1))

    @property
    def roundings(self) -> float:
        return max((each.gap for each in self.errors.values()), default=0.0) / self.format.u

    @property
    def peak(self) -> float:
        return max((each.peak for each in self.errors.values()), default=0.0) / self.format.u

    def is_suspect(self, other: Measured) -> bool:
        """Whether its real run gives reason to check its kernels one by one."""
        is_apart = self.roundings > APART * max(other.roundings, 1) or self.peak > APART * max(other.peak, 1)
        return is_apart or self.roundings**2 * self.format.u > 1 or _largest_jump(self.side)[0] > JUMP


def accuracies(sides: tuple[Measured, Measured], follows: bool) -> list[Accuracy | None]:
    """None for a side that returns only integers."""
    return [_accuracy(own, other, follows) if own.results else None for own, other in (sides, sides[::-1])]


def _accuracy(own: Measured, other: Measured, follows: bool) -> Accuracy:
    side, worst = own.side, max(own.results, key=lambda each: own.errors[each.name].gap)
    largest = own.errors[worst.name].largest
    found = Accuracy(worst.name, own.format, own.errors[worst.name].gap, largest)
    for result in own.results:
        if not np.isfinite(result.real).all() and np.any(
            ~np.isfinite(as_numbers(result.real)) & np.isfinite(true := side.true(result.name)) & (true.real > -1e30)
        ):
            return Accuracy(result.name, own.format, math.inf, math.inf, None, _first_overflow(side), is_finite=False)
    if found.error <= own.format.u and all(
        np.array_equal(e.real, side.true(e.name).astype(e.real.dtype)) for e in own.results
    ):
        return Accuracy(found.result, found.format, found.error, largest, is_exact=True)
    if found.error <= math.sqrt(own.format.u) and own.roundings <= OUT_OF_STEP * max(other.roundings, 1):
        return found
    is_unstable = found.error > math.sqrt(own.format.u) and own.roundings > OUT_OF_STEP * max(other.roundings, 1)
    term, jump = side.program.results[worst.name], _largest_jump(side)
    with side.program.recording.graph.around():
        modelled = one_pass(side.program, [term], follows, in_its_dtype).kept[term]
    return Accuracy(
        found.result,
        found.format,
        found.error,
        largest,
        own.error(worst, modelled).gap,
        unstable=jump[1] if is_unstable else None,
    )


def _first_overflow(side: Side) -> Place | None:
    def overflows(term: Term) -> bool:
        true = side.lifted.samples.get(term)
        return (
            term.sample is not None
            and true is not None
            and bool(np.any(~np.isfinite(term.sample) & (np.abs(true) < 1e30)))
        )

    return next((step.place for step in side.program.steps if any(map(overflows, step.results))), None)


def _largest_jump(side: Side) -> tuple[float, Place | None]:
    """The step whose sampled error is furthest above those of its inputs, and by what factor."""
    errors: dict[Term, float] = {}
    largest: tuple[float, Place | None] = 0.0, None
    for step in side.program.steps:
        before = max((errors.get(each, 0.0) for each in step.inputs), default=0.0)
        for term in (each for each in step.results if not each.is_given):
            errors[term] = before
            if term.format and term.sample is not None and not step.rearranges:
                true = side.lifted.samples[term]
                is_lost = np.any(np.isfinite(true) & (true.real > MASKING) & ~np.isfinite(term.sample))
                errors[term] = max(before, math.inf if is_lost else gap(term.sample, true))
                factor = errors[term] / (before + max(term.format.u, side.program.working.u))
                largest = (factor, step.place) if factor > largest[0] and not term.is_a_table else largest
    return largest
