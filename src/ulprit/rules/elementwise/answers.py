"""Helpers for ops whose results are exact, jump, or depend on the type that operands are converted to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import Ball, distance
from ulprit.numerics.formats import FLOAT32, FLOAT64, Array, DType, format_of, is_float, widen
from ulprit.rules.rule import Definition, rule

Value: TypeAlias = "Array | complex"  # a tensor in its own dtype, or a Python number

_NUMBER_TYPES = (np.bool_, np.int64, np.float32, np.complex64)


def pointwise(*ops: str) -> Callable[[Definition], Definition]:
    return rule(*ops, elementwise=True)


def unary(function: Callable[[Ball], Any], *ops: str) -> None:
    pointwise(*ops)(lambda x: function(x))


def binary(function: Callable[[Ball, Ball], Any], *ops: str) -> None:
    pointwise(*ops)(lambda x, y: function(x, y))


def exactly(result: Ball) -> Ball | Array:
    """A result that needs no rounding has to match in every bit, where a ball would allow one ULP."""
    if result.is_integer or np.any(result.radius) or np.any(flushed(result.value)):
        return result
    return result.value if arithmetic().storage.holds(result.value).all() else result


def flushed(x: Value) -> Array:
    """Which elements the current arithmetic may read or write as zero."""
    current = arithmetic()
    if not (current.flushes and is_float(np.asarray(x))):
        return np.asarray(False)
    wide = widen(np.asarray(x))
    real, imag = ((part != 0) & (np.abs(part) < current.underflow) for part in (wide.real, wide.imag))
    return np.asarray(real | imag)


def beyond(size: Array, limit: Callable[[float], float]) -> Array | bool:
    """Where a finite input is so large that a kernel's intermediate overflows, if the arithmetic allows for that.

    `limit` gives the largest safe size from the working format's largest number.
    """
    current = arithmetic()
    return current.overflows and np.isfinite(size) & (size > limit(current.steps.largest))


def intermediate(result: Ball, *operands: Ball) -> Ball:
    """A step that overflows the reference's own float64 says nothing about a kernel that fuses or reorders it."""
    if arithmetic().storage != FLOAT64:
        return result
    finite = reduce(np.logical_and, (np.isfinite(operand.value) for operand in operands))
    return result.unbounded(finite & ~np.isfinite(result.value))


def stepped(function: Callable[[Array], Array], x: Ball) -> Ball:
    """A monotonic step function like floor. Where the ball holds a step, both sides are accepted."""
    if x.is_integer:
        return x
    value = np.asarray(function(x.value))
    if x.is_exact:
        return Ball(value)
    ends = (np.asarray(function(x.value + side * x.reach)) for side in (-1, 1))
    return Ball(value, np.maximum(*(distance(end, value) for end in ends)))


def nearest(got: Array, answers: Iterable[Ball]) -> Ball:
    """For each element, the lawful answer that `got` misses by least. What lies between them stays wrong."""

    def miss(answer: Ball) -> Array:
        return np.where(np.isinf(answer.radius), -np.inf, distance(widen(got), widen(answer.value)) - answer.radius)

    def better(best: Ball, other: Ball) -> Ball:
        if best.shape != got.shape:
            return best
        take = miss(other) < miss(best)
        return Ball(np.where(take, other.value, best.value), np.where(take, other.radius, best.radius))

    return reduce(better, answers)


def _category(dtype: DType) -> int:
    return {"b": 0, "i": 1, "u": 1, "c": 3}.get(dtype.kind, 2)


def common_type(*operands: Value) -> DType:
    """PyTorch's type promotion: within the highest category, arrays outrank 0-dim arrays, and those numbers."""
    ranked = [
        (_category(each.dtype), 1 + bool(each.ndim), each.dtype)
        if isinstance(each, np.ndarray)
        else (category := _category(np.asarray(each).dtype), 0, np.dtype(_NUMBER_TYPES[category]))
        for each in operands
    ]
    top = max(each[:2] for each in ranked)
    dtypes = {dtype for category, tier, dtype in ranked if (category, tier) == top}
    if len(dtypes) > 1 and top[0] == 2:  # NumPy cannot promote bfloat16 with float16
        return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)
    return np.result_type(*dtypes)


def promoted(*operands: Value) -> list[Array]:
    common = common_type(*operands)
    return [np.asarray(each).astype(common, copy=False) for each in operands]


def readings(*operands: Value) -> Iterator[list[Array]]:
    """The operands as a kernel may see them: in their common type, in float32 if that is wider, or unrounded.

    Kernels differ in this for Python numbers, which matters to an op that jumps.
    """
    converted = promoted(*operands)
    yield converted
    originals = [np.asarray(each) for each in operands]
    common = converted[0].dtype
    if all(
        old.dtype == common or np.array_equal(widen(old), widen(new))
        for old, new in zip(originals, converted, strict=True)
    ):
        return
    own = format_of(common)
    if own is not None and own.bits < FLOAT32.bits:
        yield [each.astype(np.float32) for each in originals]
    yield [each.astype(widen(converted[0]).dtype) for each in originals]


def wrapped(result: Ball, *operands: Value) -> Ball:
    """Integer results wrap in the operands' common type, even when the output is wider."""
    return Ball(widen(result.value.astype(common_type(*operands))), result.radius) if result.is_integer else result
