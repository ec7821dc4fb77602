"""Arrays that carry their own error bound.

A `Ball` is a true value and a radius: how far an implementation that follows the same formula,
under the current `Arithmetic`, may land from it. Writing an op's definition with balls therefore
gives its allowance, cancellation included (running error analysis).

A radius of infinity means "no bound here": any result is accepted for that element. A value that is
NaN or infinite with a finite radius must be matched. Integer balls are exact and wrap at 64 bits.
An infinity that is float64's own overflow has the radius `OVERFLOWN`, and nothing computed from it has a bound.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from ulprit.numerics import error_free
from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.formats import FLOAT64, Array, format_of, widen

Radius: TypeAlias = "Array | float"
Operand: TypeAlias = "Ball | Array | np.generic | complex"

DIVISION_ULPS = 2.5  # OpenCL, Metal and WGSL; CUDA's fast division has 2
# A complex product takes four multiplications and two additions: √2·γ₂ of the modulus.
COMPLEX_PRODUCT_STEPS = 3
OVERFLOWN = FLOAT64.largest


@dataclass(frozen=True, eq=False)
class Ball:
    """True values in float64, complex128 or int64, and radii that broadcast against them.

    An input of 2⁶³ or more stays uint64, since it wraps only when it meets another integer.
    """

    value: Array
    radius: Radius = 0.0

    __array_ufunc__ = None  # makes `array + ball` come to __radd__

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.value)

    @property
    def ndim(self) -> int:
        return np.ndim(self.value)

    @property
    def size(self) -> int:
        return np.size(self.value)

    @property
    def is_exact(self) -> bool:
        return isinstance(self.radius, float) and self.radius == 0

    @property
    def is_integer(self) -> bool:
        return self.value.dtype.kind in "biu"

    @property
    def is_complex(self) -> bool:
        return np.iscomplexobj(self.value)

    @property
    def radii(self) -> Array:
        """The radius of every element."""
        return np.broadcast_to(self.radius, self.shape)

    @property
    def magnitude(self) -> Array:
        return np.asarray(np.abs(self.value))

    @property
    def reach(self) -> Radius:
        """The radius, for evaluating something at the ball's ends. The reference's own may be too small to add."""
        if self.is_exact or not arithmetic().is_reference:
            return self.radius
        return np.where(self.radii > 0, self.radius + FLOAT64.ulp(self.value), 0.0)

    def moved(self, move: Callable[[Array], Array]) -> Ball:
        """The result of a function that only selects, repeats, zero-pads or rearranges elements."""
        return Ball(np.asarray(move(self.value)), 0.0 if self.is_exact else np.asarray(move(self.radii)))

    def __getitem__(self, index: Any) -> Ball:
        return self.moved(lambda array: array[index])

    def reshape(self, shape: Sequence[int]) -> Ball:
        return self.moved(lambda array: array.reshape(shape))

    def broadcast_to(self, shape: Sequence[int]) -> Ball:
        return self.moved(lambda array: np.broadcast_to(array, shape))

    def swapaxes(self, first: int = -1, second: int = -2) -> Ball:
        return self.moved(lambda array: np.swapaxes(array, first, second))

    def conj(self) -> Ball:
        return Ball(np.conj(self.value), self.radius) if self.is_complex else self

    @property
    def real(self) -> Ball:
        return Ball(self.value.real, self.radius)

    @property
    def imag(self) -> Ball:
        return Ball(self.value.imag, self.radius)

    def widened(self, error: Radius) -> Ball:
        """This ball with a further term of error, which applies where the value is finite."""
        if math.isfinite(abs(np.sum(self.value)) + np.sum(error)) and np.ndim(error) <= self.ndim:
            radius = np.asarray(self.radius + error)
            if radius.shape == self.shape:
                return Ball(self.value, radius)
        return Ball(self.value, self.radius + np.where(np.isfinite(self.value) & ~np.isnan(error), error, 0.0))

    def unbounded(self, mask: Array | bool) -> Ball:
        """This ball with no bound where the op's result is unspecified."""
        return Ball(self.value, np.where(mask, np.inf, self.radii)) if mask is not False and np.any(mask) else self

    def or_else(self, other: Operand) -> Ball:
        """A ball that also accepts `other`, for results that have two lawful conventions."""
        other = ball(other)
        return Ball(self.value, np.maximum(self.radii, distance(self.value, other.value) + other.radius))

    def __neg__(self) -> Ball:
        return Ball(np.asarray(-self.value), self.radius)

    def __abs__(self) -> Ball:
        if self.is_complex:
            return rounded(self.magnitude, self.radius, [self], arithmetic().ulps(4))  # hypot, in OpenCL
        return Ball(self.magnitude, self.radius)

    def __add__(self, other: Operand) -> Ball:
        other = ball(other)
        value = np.add(*_alike(self, other))
        return rounded(value, self.radius + other.radius, [self, other], lost=error_free.lost_in_a_sum)

    def __sub__(self, other: Operand) -> Ball:
        other = ball(other)
        value = np.subtract(*_alike(self, other))
        return rounded(value, self.radius + other.radius, [self, other], lost=_lost_in_a_difference)

    def __mul__(self, other: Operand) -> Ball:
        if isinstance(other, int | float) and other == 1:
            return self
        other = ball(other)
        carried: Radius = 0.0
        if not other.is_exact:
            carried = self.magnitude * other.radius
        if not self.is_exact:
            carried = carried + self.radius * (other.magnitude + other.radius)
        value = np.multiply(*_alike(self, other))
        if self.is_complex or other.is_complex:
            return rounded(value, carried, [self, other], COMPLEX_PRODUCT_STEPS * arithmetic().step)
        return rounded(value, carried, [self, other], lost=error_free.lost_in_a_product)

    def __truediv__(self, other: Operand) -> Ball:
        """Radius (ra + |a/b|·rb) / (|b| − rb), with no bound where the divisor may be zero."""
        top, bottom = floating(self), floating(other)
        quotient = top.value / bottom.value
        carried: Radius = 0.0
        if not (top.is_exact and bottom.is_exact):
            carried = (top.radius + np.abs(quotient) * bottom.radius) / np.maximum(bottom.magnitude - bottom.radius, 0)
        current = arithmetic()
        # A narrow quotient may be a product with a rounded reciprocal.
        error = 2 * current.step if current.is_narrow else current.ulps(DIVISION_ULPS)
        if top.is_complex or bottom.is_complex:
            return rounded(quotient, carried, [top, bottom], error + 2 * COMPLEX_PRODUCT_STEPS * current.step)
        return rounded(quotient, carried, [top, bottom], error, error_free.lost_in_a_quotient)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Ball:
        return ball(other) - self

    def __rtruediv__(self, other: Operand) -> Ball:
        return ball(other) / self

    # A comparison is a ball of booleans, with radius 1 where the answer depends on rounding.
    def __lt__(self, other: Operand) -> Ball:
        return _compared(np.less, self, other)

    def __le__(self, other: Operand) -> Ball:
        return _compared(np.less_equal, self, other)

    def __gt__(self, other: Operand) -> Ball:
        return _compared(np.greater, self, other)

    def __ge__(self, other: Operand) -> Ball:
        return _compared(np.greater_equal, self, other)

    def equals(self, other: Operand) -> Ball:
        return _compared(np.equal, self, other)

    def __and__(self, other: Ball) -> Ball:
        return Ball(np.asarray(self.value & other.value), np.maximum(self.radius, other.radius))

    def __or__(self, other: Ball) -> Ball:
        return Ball(np.asarray(self.value | other.value), np.maximum(self.radius, other.radius))

    def __invert__(self) -> Ball:
        return Ball(np.asarray(~self.value), self.radius)

    def __bool__(self) -> bool:
        raise TypeError("a ball has no truth value; use where()")


class OneStep(Ball):
    """The result of a single step on exact operands, in which nothing can cancel."""


class Nearest(OneStep):
    """The same for a step that IEEE 754 rounds correctly, so that the value is the true one in float64."""


def _lost_in_a_difference(a: Array, b: Array) -> Array:
    return error_free.lost_in_a_sum(a, -b)


def ball(source: Operand) -> Ball:
    """An input as a ball: exact, unless it has to be converted to the working format first."""
    if isinstance(source, Ball):
        return source
    array = np.asarray(source)
    value, own, current = widen(array), format_of(array.dtype), arithmetic()
    if own is None:
        return Ball(array if array.dtype == np.uint64 and np.any(value < 0) else value)
    radius: Radius = 0.0
    is_wider = own.bits > current.steps.bits or own.largest > current.steps.largest
    if is_wider and not (current.has_exact_inputs and array.ndim):
        radius = _conversion_error(value)
    if current.flushes:
        radius = radius + np.where(np.abs(value) < current.underflow, np.abs(value), 0.0)
    return Ball(value, radius)


def _alike(first: Ball, second: Ball) -> tuple[Array, Array]:
    """Their values. NumPy would take uint64 beside int64 to float64."""
    if first.is_integer and second.is_integer and np.uint64 in (first.value.dtype, second.value.dtype):
        return widen(first.value), widen(second.value)
    return first.value, second.value


def floating(source: Operand) -> Ball:
    """A ball of floating-point values, to which integers are converted with rounding."""
    source = ball(source)
    if not source.is_integer:
        return source
    value = source.value.astype(np.float64)
    return Ball(value, source.radius + _conversion_error(value))


def _conversion_error(value: Array) -> Radius:
    current = arithmetic()
    fits = current.steps.holds(value)
    if fits.all():
        return 0.0
    size = np.abs(value)
    return np.where(fits, 0.0, current.step * size + np.minimum(size, current.underflow))


def distance(first: Array, second: Array) -> Array:
    """|first − second|: zero where both are NaN or the same infinity, infinite where only one is."""
    if first.dtype.kind in "biu" and second.dtype.kind in "biu":
        low, high = np.minimum(widen(first), widen(second)), np.maximum(widen(first), widen(second))
        return np.asarray(high - low).astype(np.uint64).astype(np.float64)
    gap = np.asarray(np.abs(first - second))
    undefined = np.isnan(gap)
    if undefined.any():
        same = (first == second) | (np.isnan(first) & np.isnan(second))
        gap = np.where(same, 0.0, np.where(undefined, np.inf, gap))
    return gap


def rounded(
    value: Array,
    carried: Radius,
    operands: Sequence[Ball],
    error: float | None = None,
    lost: Callable[..., Array] | None = None,
) -> Ball:
    """One step's result: radius = carried + error·(|value| + carried) + underflow.

    `carried` is the error that the operands bring; `error` is the step's own relative error, by
    default one rounding. A non-finite value stays binding unless an operand's sign is in doubt.
    `lost` takes the operands' values, and gives the error that the reference itself made in this step.
    """
    value, current = np.asarray(value), arithmetic()
    if value.dtype.kind in "biu":
        return Ball(value, carried)
    if current.is_reference and lost is not None:
        return measured(value, carried, operands, lost)
    error = current.step if error is None else error
    size, carries = np.abs(value), not (isinstance(carried, float) and carried == 0)
    if current.is_fast_path:
        radius = size
        radius *= error
        if carries:
            radius += carried
    else:
        radius = np.minimum(size, current.underflow)
        if current.flushes:  # only a result that may be subnormal is at risk
            radius = np.where(size * (1 - error) - carried < current.underflow, radius, 0.0)
            if current.storage == FLOAT64:  # the reference may have underflowed itself
                radius = np.where((size == 0) & ~_is_at_a_limit(operands), current.underflow, radius)
        size *= error
        radius += size
        if carries:
            radius += carried * (1 + error)
    kind = Ball if carries else OneStep if lost is None else Nearest
    for operand in operands:
        if operand.is_integer and not current.steps.holds(operand.value.astype(np.float64)).all():
            radius += current.step * (np.abs(value) + operand.magnitude)  # it was converted first
            kind = Ball
    if not math.isfinite(radius.max(initial=0.0)):
        in_doubt = _any_of((each.radius >= OVERFLOWN) | may_be_zero(each) for each in operands)
        finite_part = np.where(np.isnan(radius), np.inf, radius)
        radius = np.where(np.isfinite(value), finite_part, np.where(in_doubt, np.inf, 0.0))
        if current.storage == FLOAT64 and operands:
            radius = np.where(np.isinf(value) & ~in_doubt & ~_is_at_a_limit(operands), OVERFLOWN, radius)
        if current.is_reference:  # it may have overflowed on the way
            radius = np.where(np.isfinite(value) | _is_at_a_limit(operands), radius, np.inf)
    return kind(value, radius).unbounded(overflowed(operands))


def measured(value: Array, carried: Radius, operands: Sequence[Ball], lost: Callable[..., Array]) -> Ball:
    """A step with the reference's own error for its radius: carried + lost, and no bound where it overflows."""
    converted = [floating(each) for each in operands]
    radius = np.asarray(carried + lost(*(each.value for each in converted)))
    if any(each.is_integer and not own.is_exact for each, own in zip(operands, converted, strict=True)):
        return Ball(value, np.inf)
    if not np.isfinite(np.sum(radius) + np.sum(value)):
        is_usual = np.isfinite(radius) & np.isfinite(value)
        radius = np.where(is_usual, radius, np.where(np.isnan(value) | _is_at_a_limit(operands), 0.0, np.inf))
        radius = np.where(_any_of(np.isinf(each.radius) for each in operands), np.inf, radius)
    return Ball(value, radius if radius.any() else 0.0)


def _is_at_a_limit(operands: Sequence[Ball]) -> Array:
    """Where an operand is exactly zero, infinite or NaN, so that IEEE 754 says what the step gives."""
    return _any_of(((each.value == 0) & (each.radius == 0)) | ~np.isfinite(each.value) for each in operands)


def may_be_zero(x: Ball) -> Array:
    """Where rounding or flushing leaves the sign in doubt."""
    return np.asarray((x.radii > 0) & (x.radii >= x.magnitude))


def overflowed(operands: Sequence[Ball]) -> Array | bool:
    """Where an intermediate result is beyond the working range, if the arithmetic allows for that."""
    current = arithmetic()
    if not current.overflows:
        return False
    beyond = (np.isfinite(each.value) & (each.magnitude + each.radius > current.steps.largest) for each in operands)
    return _any_of(beyond) | _any_of(each.radii == OVERFLOWN for each in operands)


def _any_of(masks: Iterable[Array]) -> Array:
    return reduce(lambda found, mask: found | mask, masks, np.asarray(False))


def _compared(relation: Callable[[Array, Array], Array], left: Ball, right: Operand) -> Ball:
    right = ball(right)
    if left.is_integer != right.is_integer:
        left, right = floating(left), floating(right)
    truth = np.asarray(relation(left.value, right.value))
    if left.is_exact and right.is_exact:
        return Ball(truth)
    slack = left.radius + right.radius
    doubtful = (slack > 0) & (distance(left.value, right.value) <= slack)
    return Ball(truth, doubtful.astype(np.float64) if doubtful.any() else 0.0)


def where(condition: Ball | Array, if_true: Operand, if_false: Operand) -> Ball:
    """Elementwise choice. Where the condition depends on rounding, both answers are accepted."""
    condition = condition if isinstance(condition, Ball) else Ball(np.asarray(condition))
    yes, no = ball(if_true), ball(if_false)
    value = np.where(condition.value, *_alike(yes, no))
    radius: Radius = 0.0
    if not (yes.is_exact and no.is_exact):
        radius = np.where(condition.value, yes.radius, no.radius)
    if np.any(condition.radius):
        either = distance(yes.value, no.value) + np.maximum(yes.radius, no.radius)
        radius = np.where(condition.radii > 0, either, radius)
    return Ball(value, radius)


def maximum(first: Operand, second: Operand) -> Ball:
    """The larger value, or NaN if either is."""
    return _extreme(np.maximum, ball(first), ball(second))


def minimum(first: Operand, second: Operand) -> Ball:
    """The smaller value, or NaN if either is."""
    return _extreme(np.minimum, ball(first), ball(second))


def _extreme(pick: Callable[[Array, Array], Array], first: Ball, second: Ball) -> Ball:
    are_unsigned = first.value.dtype == second.value.dtype == np.uint64
    value = np.asarray(pick(first.value, second.value) if are_unsigned else pick(*_alike(first, second)))
    if first.is_exact and second.is_exact:
        return Ball(value)
    high = pick(first.value + first.reach, second.value + second.reach)
    low = pick(first.value - first.reach, second.value - second.reach)
    return Ball(value, np.maximum(distance(high, value), distance(low, value)))


def concatenate(parts: Sequence[Ball], axis: int = 0) -> Ball:
    value = np.concatenate([part.value for part in parts], axis)
    if all(part.is_exact for part in parts):
        return Ball(value)
    return Ball(value, np.concatenate([part.radii for part in parts], axis))


def stack(parts: Sequence[Ball], axis: int = 0) -> Ball:
    return concatenate([part.moved(lambda array: np.expand_dims(array, axis)) for part in parts], axis)
