"""Max pooling, its gradients and unpooling. Any position of a window's maximum is a valid index."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.ball import Ball, ball, distance, floating
from ulprit.numerics.formats import Array, widen
from ulprit.numerics.sums import accumulate
from ulprit.rules.rule import Outputs, rule
from ulprit.rules.spatial.average_pooling import adaptive_ranges
from ulprit.rules.spatial.windows import SUMMED, Sizes, Windows, per_axis
from ulprit.verdicts import Kind


@dataclass(frozen=True)
class _Ranges:
    """Along one axis, each window's first and last element. They broadcast against the pooled array."""

    first: Array
    last: Array
    step: int = 1

    def holds(self, position: Array) -> Array:
        inside = (position >= self.first) & (position <= self.last)
        return np.asarray(inside if self.step == 1 else inside & ((position - self.first) % self.step == 0))


def _planes(array: Array, axes: int) -> Array:
    return array.reshape(prod(array.shape[:-axes]), prod(array.shape[-axes:]))


def _gathered(x: Array, indices: Array, axes: int) -> Array:
    return np.take_along_axis(_planes(x, axes), _planes(indices, axes), 1).reshape(indices.shape)


def _argmax(x: Array, ranges: Sequence[_Ranges]) -> Array:
    """Each window's first maximum or NaN, as an index into its plane. The axes are pooled one at a time."""
    size = x.shape[-len(ranges) :]
    indices = np.arange(prod(size)).reshape((1,) * (x.ndim - len(size)) + size)
    for axis, each in reversed(list(enumerate(ranges, x.ndim - len(ranges)))):
        first, last = (
            end.reshape((1,) * (x.ndim - end.ndim) + end.shape)[..., None] for end in (each.first, each.last)
        )
        offsets = np.arange(0, np.max(last - first, initial=0) + 1, each.step)
        table = np.clip(np.minimum(first + offsets, last), 0, x.shape[axis] - 1)
        best = np.take_along_axis(x[..., None], table, axis).argmax(-1)
        chosen = np.take_along_axis(table, best[..., None], -1)[..., 0]
        x, indices = np.take_along_axis(x, chosen, axis), np.take_along_axis(indices, chosen, axis)
    return indices


def _pooled(x: Ball, ranges: Sequence[_Ranges], got: Array | None = None) -> tuple[Ball, Ball]:
    """Values and indices, keeping the indices in `got` that are valid. A window in the padding has no maximum."""
    axes, indices = len(ranges), _argmax(x.value, ranges)
    values = x.moved(lambda array: _gathered(array, indices, axes))
    if got is not None and got.shape == indices.shape and got.size:
        claimed = np.clip(got, 0, prod(x.shape[-axes:]) - 1)
        theirs = x.moved(lambda array: _gathered(array, claimed, axes))
        valid = distance(theirs.value, values.value) <= theirs.radius + values.radius
        for each, position in zip(ranges, np.unravel_index(claimed, x.shape[-axes:]), strict=True):
            valid &= each.holds(position)
        indices = np.where(valid, claimed, indices)
    empty = sum(each.first > each.last for each in ranges) > 0
    return values.unbounded(empty), Ball(indices).unbounded(empty)


def _along(values: Array, axis: int, axes: int) -> Array:
    """The last axis of `values` moved to where spatial axis `axis` is."""
    return values.reshape(*values.shape[:-1], *(values.shape[-1] if each == axis else 1 for each in range(axes)))


def _fixed(windows: Windows) -> list[_Ranges]:
    ranges = []
    for axis, step in enumerate(windows.dilation):
        starts = np.arange(windows.count[axis]) * windows.stride[axis] - windows.padding[axis]
        first = np.where(starts < 0, starts % step, starts)
        last = starts + step * np.minimum(windows.kernel[axis] - 1, (windows.size[axis] - 1 - starts) // step)
        ranges.append(_Ranges(_along(first, axis, windows.axes), _along(last, axis, windows.axes), step))
    return ranges


def _windows(size: Sizes, kernel: Sizes, stride: Sizes, *settings: Any) -> Windows:
    return Windows.over(size, kernel, stride or kernel, *settings)


def _fractional_starts(samples: Ball, size: int, kernel: int, count: int) -> tuple[Array, Array]:
    """The least and greatest that ⌊(i + sample)·a⌋ − ⌊sample·a⌋ can come to in floating point (Graham's sequence).

    a is (size − kernel) / (count − 1), and the last window always ends with the array.
    """
    ratio = floating(size - kernel) / max(count - 1, 1)
    start, origin = (samples + np.arange(count)) * ratio, samples * ratio
    low, high = (
        np.floor(start.value + sign * start.radius) - np.floor(np.maximum(origin.value - sign * origin.radius, 0))
        for sign in (-1, 1)
    )
    low[..., -1:] = high[..., -1:] = size - kernel
    return np.clip(low, 0, size - kernel).astype(int), np.clip(high, 0, size - kernel).astype(int)


def _fractional(x: Ball, kernel: Array, counts: Array, samples: Ball, got: Outputs) -> tuple[Ball, Ball]:
    if not np.all((samples.value >= 0) & (samples.value <= 1)):
        raise NoJudgement("its windows are defined only for random samples between 0 and 1", Kind.INCONCLUSIVE)
    axes = len(kernel)
    samples = samples[: x.shape[0]] if x.ndim == axes + 2 else samples[0]
    order = (1, 0) if axes == 2 else (0, 1, 2)  # which sample belongs to which axis
    bounds = [
        _fractional_starts(samples[..., order[axis], None], size, int(kernel[axis]), int(counts[axis]))
        for axis, size in enumerate(x.shape[-axes:])
    ]
    indices = None
    for shifts in itertools.product(*(range(np.max(high - low, initial=0) + 1) for low, high in bounds)):
        starts = [_along(np.minimum(low + shifts[at], high), at, axes) for at, (low, high) in enumerate(bounds)]
        ranges = [_Ranges(first, first + taps - 1) for first, taps in zip(starts, kernel, strict=True)]
        found = _pooled(x, ranges, got[1])[1].value
        indices = found if indices is None or found.shape != got[1].shape else np.where(found == got[1], found, indices)
    chosen = np.asarray(indices)
    return x.moved(lambda array: _gathered(array, chosen, axes)), Ball(chosen)


def _flat_indices(indices: Array, size: Sizes) -> Array:
    """Indices into planes of this size as indices into the whole array."""
    if indices.size and not 0 <= indices.min() <= indices.max() < prod(size):
        raise NoJudgement("some of its indices are out of range")
    planes = _planes(indices, len(size))
    return np.asarray(planes + np.arange(len(planes))[:, None] * prod(size)).ravel()


def _scattered(g: Ball, indices: Array, shape: Sizes, axes: int) -> Ball:
    targets = _flat_indices(indices, shape[-axes:])

    def add_up(array: Array) -> Array:
        return np.bincount(targets, array.ravel(), prod(shape)).astype(np.float64, copy=False).reshape(shape)

    return accumulate(add_up, g, np.bincount(targets, minlength=prod(shape)).reshape(shape), in_place=True)


def _register(axes: int) -> None:
    @rule(f"max_pool{axes}d_with_indices")
    def with_indices(x: Ball, *settings: Any, got: Outputs) -> tuple[Ball, Ball]:
        return _pooled(x, _fixed(_windows(x.shape[-axes:], *settings)), got[1])

    @rule(f"max_pool{axes}d")
    def without_indices(x: Ball, *settings: Any) -> Ball:
        return _pooled(x, _fixed(_windows(x.shape[-axes:], *settings)))[0]

    @rule(f"adaptive_max_pool{axes}d")
    def adaptive(x: Ball, counts: Sizes, *, got: Outputs) -> tuple[Ball, Ball]:
        ends = map(adaptive_ranges, x.shape[-axes:], per_axis(counts, axes))
        ranges = [_Ranges(_along(start, at, axes), _along(stop - 1, at, axes)) for at, (start, stop) in enumerate(ends)]
        return _pooled(x, ranges, got[1])

    @rule(f"fractional_max_pool{axes}d")
    def fractional(x: Ball, kernel: Sizes, counts: Sizes, samples: Ball, *, got: Outputs) -> tuple[Ball, Ball]:
        return _fractional(x, per_axis(kernel, axes), per_axis(counts, axes), samples, got)

    @rule(
        f"max_pool{axes}d_with_indices_backward",
        f"adaptive_max_pool{axes}d_backward",
        f"fractional_max_pool{axes}d_backward",
        witness=SUMMED,
    )
    def backward(g: Ball, x: Array, *settings_and_indices: Any) -> Ball:
        return _scattered(g, settings_and_indices[-1], x.shape, axes)

    @rule(f"max_unpool{axes}d")
    def unpool(x: Array, indices: Array, size: Sizes, *unused: Sizes, got: Outputs) -> Array:
        """Where indices repeat, any one of their values may stay."""
        result, targets = np.zeros((*x.shape[:-axes], *size), x.dtype), _flat_indices(indices, size)
        result.flat[targets] = values = x.ravel()
        if got[0].shape == result.shape:
            kept = distance(widen(got[0].ravel()[targets]), widen(values)) == 0
            result.flat[targets[kept]] = values[kept]
        return result


_register(2)
_register(3)


@rule("max_pool2d_backward", witness=SUMMED)
def backward_without_indices(g: Ball, x: Array, *settings: Any) -> Ball:
    """The kernel finds the maxima again. Those that tie may each get anything from none to all of a gradient."""
    windows, values = _windows(x.shape[-2:], *settings), ball(x)
    maxima, indices = _pooled(values, _fixed(windows))
    at_maximum = distance(windows.unfold(values.value, -np.inf), maxima.value[..., None, None, :, :]) == 0
    ties = at_maximum & (at_maximum.sum((-4, -3), keepdims=True) > 1)
    in_doubt = windows.fold(np.where(ties, g.magnitude[..., None, None, :, :], 0.0))
    return _scattered(g, indices.value, x.shape, 2).widened(in_doubt).unbounded(~np.isfinite(in_doubt))
