"""Copies, casts, transfers between devices, constant tensors, and tests of whether two tensors agree."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulprit.numerics.ball import Ball, floating
from ulprit.numerics.formats import Array
from ulprit.rules.elementwise.answers import readings
from ulprit.rules.movement.conversion import Scalar, constant, converted, filled, same
from ulprit.rules.rule import Outputs, rule


@rule("clone", "_lazy_clone", "_pin_memory", "alias_copy", "detach_copy", "lift", "lift_fresh_copy")
def unchanged(x: Array, device: object = None) -> Array:
    return x


@rule("_to_copy", elementwise=True)
def cast(x: Array, *, got: Outputs) -> Array:
    return converted(x, got[0])


@rule("copy", elementwise=True)
def copy(target: Array, source: Array, non_blocking: bool, *, got: Outputs) -> Array:
    return converted(np.broadcast_to(source, target.shape), got[0])


@rule("_local_scalar_dense")
def item(x: Array) -> Array:
    return np.asarray(x.flat[0])


@rule("equal")
def equal(a: Array, b: Array, *, got: Outputs) -> Array:
    answers = [np.array_equal(left, right) for left, right in readings(a, b)] if a.shape == b.shape else [False]
    return got[0] if bool(got[0]) in answers else np.asarray(answers[0])


@rule("allclose")
def allclose(a: Ball, b: Ball, relative: Ball, absolute: Ball, nan_is_equal: bool, *, got: Outputs) -> Array:
    """|a − b| ≤ atol + rtol·|b| everywhere. Where that depends on rounding, it may count either way."""
    identical = same(a.value, b.value) if nan_is_equal else a.value == b.value
    gap = abs(floating(a) - b)
    close = gap <= absolute + relative * abs(floating(b))
    is_close, in_doubt = close.value & np.isfinite(gap.value), (close.radii > 0) & np.isfinite(gap.value)
    surely, perhaps = np.all(identical | (is_close & ~in_doubt)), np.all(identical | is_close | in_doubt)
    return np.asarray(surely | (perhaps & got[0]))


@rule("fill", "full_like")
def fill(x: Array, value: Scalar, *, got: Outputs) -> Array:
    return constant(x.shape, value, got[0])


@rule("masked_fill", elementwise=True)
def masked_fill(x: Array, mask: Array, value: Scalar, *, got: Outputs) -> Array:
    return filled(x, mask, value, got[0])


@rule("full")
def full(size: Sequence[int], value: Scalar, *, got: Outputs) -> Array:
    return constant(size, value, got[0])


@rule("new_full")
def new_full(x: Array, size: Sequence[int], value: Scalar, *, got: Outputs) -> Array:
    return constant(size, value, got[0])


@rule("scalar_tensor")
def scalar_tensor(value: Scalar, *, got: Outputs) -> Array:
    return constant((), value, got[0])


@rule("zero", "zeros", "zeros_like", "new_zeros")
def zeros(*args: Array | Sequence[int], got: Outputs) -> Array:
    return np.broadcast_to(np.zeros((), got[0].dtype), shape_given(args[-1]))


@rule("ones", "ones_like", "new_ones")
def ones(*args: Array | Sequence[int], got: Outputs) -> Array:
    return constant(shape_given(args[-1]), 1, got[0])


@rule("_new_zeros_with_same_feature_meta")
def batched_zeros(x: Array, other: Array, *, self_num_batch_dims: int) -> Array:
    return np.zeros(x.shape[:self_num_batch_dims] + other.shape, other.dtype)


def shape_given(size: Array | Sequence[int]) -> tuple[int, ...]:
    """A factory's shape, which is either listed or that of another tensor."""
    return size.shape if isinstance(size, np.ndarray) else tuple(size)
