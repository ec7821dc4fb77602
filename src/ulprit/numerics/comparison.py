"""Measuring outputs against expectations. This gives ratios of error to allowance, never verdicts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulprit.numerics.arithmetic import Arithmetic, arithmetic
from ulprit.numerics.ball import Ball, Nearest, OneStep, Radius, distance
from ulprit.numerics.bits import same_bits
from ulprit.numerics.formats import FLOAT32, FLOAT64, Array, format_of, widen
from ulprit.verdicts import Example


class WrongShapeError(Exception):
    """An output's name and shape, and the shape that it should have."""

    def against(self, source: str) -> str:
        name, got, expected = self.args
        return f"{name} has shape {list(got)}, where {source} {list(expected)}"


@dataclass(frozen=True)
class Frame:
    """Where a measured part lies in a large output, and what is known of the rest."""

    shape: tuple[int, ...]
    origin: tuple[int, ...]
    wrong: int
    is_counted: bool = False  # or else `wrong` is only the part's own number
    ratios: Array | None = None  # error over allowance everywhere, to a few bits


@dataclass(frozen=True)
class Measure:
    """One output against its expectation. `ratio` is error over allowance, and above 1 where it does not fit."""

    name: str
    got: Array
    expected: Array
    error: Array
    allowance: Array
    before: Array | None = None
    is_property: bool = False
    assumed: Arithmetic | None = None
    frame: Frame | None = None
    is_identical: bool = False  # known to be, without a look at `error`
    doubt: Radius = 0.0  # as `doubt_of` gives it

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole output."""
        return self.got.shape if self.frame is None else self.frame.shape

    @property
    def wrong_count(self) -> int:
        return int(np.count_nonzero(self.wrong)) if self.frame is None else self.frame.wrong

    def place(self, index: Sequence[int | np.integer]) -> tuple[int, ...]:
        """An element's index in the whole output."""
        origin = [0] * len(index) if self.frame is None else self.frame.origin
        return tuple(int(start + at) for start, at in zip(origin, index, strict=True))

    @cached_property
    def ratio(self) -> Array:
        with np.errstate(all="ignore"):
            return np.where((self.error == 0) | np.isinf(self.allowance), 0.0, self.error / self.allowance)

    @cached_property
    def wrong(self) -> Array:
        return np.asarray(self.error > self.allowance)

    @property
    def is_exact(self) -> bool:
        """Whether every element is the true value, rounded once, as far as this reference can know."""
        return self.matches and is_known(self.got, self.expected, self.doubt)

    @cached_property
    def matches(self) -> bool:
        """Whether every element is the reference's value, rounded once."""
        if self.is_identical or not self.error.any():
            return True
        if self.is_property or format_of(self.got.dtype) is None:
            return False
        expected = self.expected if np.iscomplexobj(self.got) else self.expected.real
        with np.errstate(all="ignore"):
            return not distance(widen(self.got), widen(expected.astype(self.got.dtype))).any()

    def holds_at_its_worst(self, condition: Array) -> bool:
        return bool(np.broadcast_to(condition, self.ratio.shape).flat[np.argmax(self.ratio)])

    def example(self) -> Example:
        index = np.unravel_index(np.argmax(self.ratio), self.ratio.shape)
        own = format_of(self.got.dtype)
        digits = math.ceil(own.bits * math.log10(2)) + 1 if own else 0
        # An infinity is measured from where the format overflows, which would only puzzle a reader.
        is_finite = np.isfinite(widen(np.asarray(self.got[index])))
        return Example(
            self.name,
            list(self.place(index)),
            _as_text(self.got[index], digits),
            _as_text(self.expected[index], digits),
            self.wrong_count,
            math.prod(self.shape),
            _if_finite(self.error[index]) if is_finite else None,
            _if_finite(self.allowance[index]),
            _if_finite(self.ratio[index]) if is_finite else None,
        )


def _as_text(value: np.generic, digits: int) -> str:
    if format_of(value.dtype) is None:
        return str(value.item())
    number = widen(np.asarray(value)).item()
    return f"{number:.{digits}g}" if 0 < digits < 17 else str(number).removesuffix(".0")


def _if_finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


@dataclass(frozen=True)
class Comparison:
    """All outputs of one call against one rule, under one arithmetic."""

    measures: list[Measure]

    @property
    def fits(self) -> bool:
        return all(measure.is_identical or not measure.wrong.any() for measure in self.measures)

    @property
    def is_exact(self) -> bool:
        return all(measure.is_exact for measure in self.measures)

    @property
    def matches(self) -> bool:
        return all(measure.matches for measure in self.measures)

    @property
    def closeness(self) -> float:
        """The largest error over allowance. Elements with no error or no bound divide to NaN, and are passed over."""
        inexact = (each for each in self.measures if not each.is_identical)
        peaks = (np.fmax.reduce(each.error / each.allowance, None, initial=0.0) for each in inexact)
        return float(max(peaks, default=0.0))

    @property
    def is_vacuous(self) -> bool:
        """Whether there were elements to judge, and none of them had a bound."""
        filled = [measure for measure in self.measures if measure.got.size]
        return bool(filled) and all(
            math.isinf(measure.allowance.flat[0]) and np.isinf(measure.allowance).all() for measure in filled
        )

    @property
    def worst(self) -> Measure:
        return max(self.measures, key=lambda measure: np.max(measure.ratio, initial=0.0))


def doubt_of(got: Array, expected: Ball | Array) -> Radius:
    """The radius that the reference's own error goes with, or 0.0 where that error cannot matter."""
    own = format_of(got.dtype)
    if own is None or not isinstance(expected, Ball) or isinstance(expected, Nearest if own == FLOAT64 else OneStep):
        return 0.0
    return expected.radius


def is_residual_telling() -> bool:
    """Whether a property that float64 finds to hold without error is more than the outputs' own rounding gives."""
    return arithmetic().storage != FLOAT64


def is_known(got: Array, value: Array, doubt: Radius) -> bool:
    """Whether a float64 reference is precise enough to say how the true value rounds to the type of `got`.

    For float64 it is only if it took no inexact step. For a narrower type it errs by 2⁻²⁹ of a float32 radius. That
    is below 1/32 ULP while the radius is below the value, so short of a total cancellation. A true value still nearer
    to a tie than the reference's error can be misjudged.
    """
    if isinstance(doubt, float) and doubt == 0:
        return True
    return format_of(got.dtype) != FLOAT64 and bool(np.all(doubt <= np.abs(value) + FLOAT32.smallest_normal))


def measure(
    name: str, got: Array, expected: Ball | Array, before: Array | None = None, is_property: bool = False
) -> Measure:
    value = np.asarray(expected.value if isinstance(expected, Ball) else expected)
    if value.shape != got.shape:
        raise WrongShapeError(name, got.shape, value.shape)
    if format_of(got.dtype) is None and format_of(value.dtype) is None:
        value = value.astype(got.dtype, copy=False)  # integer arithmetic wraps
    if (
        value.dtype == got.dtype
        and same_bits(got, value)
        and not (isinstance(expected, Ball) and not expected.is_exact)
    ):
        zeros = np.broadcast_to(0.0, got.shape)
        return Measure(name, got, value, zeros, zeros, before, is_property, is_identical=True)
    error = _error(got, widen(value))
    allowance = np.broadcast_to(_allowance(got, expected) if isinstance(expected, Ball) else 0.0, got.shape)
    doubt = 0.0 if is_property and is_residual_telling() else doubt_of(got, expected)
    return Measure(name, got, value, error, allowance, before, is_property, arithmetic(), doubt=doubt)


def _error(got: Array, value: Array) -> Array:
    wide, own = widen(got), format_of(got.dtype)
    error = distance(wide, value)
    if own is None or np.isfinite(np.sum(error)):
        return error
    if np.iscomplexobj(wide) or np.iscomplexobj(value):
        # Libraries disagree on which part of a complex result becomes infinite and which NaN.
        return np.where(~np.isfinite(wide) & ~(np.abs(value) <= own.largest), 0.0, error)
    # An infinity stands for everything beyond the largest finite number on its side.
    shortfall = np.maximum(own.largest - np.sign(wide) * value, 0.0)
    return np.where(np.isinf(wide) & np.isfinite(value), shortfall, error)


def _allowance(got: Array, expected: Ball) -> Array | float:
    """The ball's radius, and one ULP for storing it, which covers every rounding direction.

    Where the output has the working format, the radius already holds that last rounding.
    """
    own, current = format_of(got.dtype), arithmetic()
    if own is None:
        return expected.radius
    last = own.ulp(expected.value) * (math.sqrt(2) if expected.is_complex else 1)
    if current.flushes:
        last = np.where(expected.magnitude < own.smallest_normal, own.smallest_normal, last)
    if own.bits < current.steps.bits:
        return np.asarray(expected.radius + last)
    return np.asarray(np.maximum(expected.radius, last))
