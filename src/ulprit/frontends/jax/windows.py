"""XLA's gather, scatter, padding, convolution and pooling in NumPy, from their specification."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ulprit.numerics.formats import Array


def padded(x: Array, value: Any, config: Sequence[Sequence[int]]) -> Array:
    """By axis: before, after and between the elements. A negative amount cuts."""
    for axis, (low, high, between) in enumerate(config):
        if low or high or between:
            places = low + np.arange(x.shape[axis]) * (between + 1)
            size = low + high + max(0, x.shape[axis] * (between + 1) - between)
            inside = (places >= 0) & (places < size)
            result = np.full((size, *np.delete(x.shape, axis)), value, x.dtype)
            result[places[inside]] = np.moveaxis(x, axis, 0)[inside]
            x = np.moveaxis(result, 0, axis)
    return x


def windows(x: Array, fill: Any, sizes: Any, strides: Any, padding: Any, spread: Any, dilation: Any) -> Array:
    """One axis for each of `x`, along which the windows start, and then one for each within a window."""
    x = padded(x, fill, [(low, high, each - 1) for (low, high), each in zip(padding, spread, strict=True)])
    reach = tuple((size - 1) * each + 1 for size, each in zip(sizes, dilation, strict=True))
    view = np.lib.stride_tricks.sliding_window_view(x, reach)
    return np.asarray(view[tuple(slice(None, None, step) for step in (*strides, *dilation))])


def convolution(x: Array, w: Array, p: dict[str, Any]) -> Array:
    x_axes, w_axes, out_axes = p["dimension_numbers"]
    x, w = x.transpose(x_axes), w.transpose(w_axes)
    groups, by_batch = p["feature_group_count"] * p["batch_group_count"], p["batch_group_count"] > 1
    geometry = w.shape[2:], p["window_strides"], p["lhs_dilation"], p["rhs_dilation"]
    sizes, strides, spread, dilation = ((1, 1, *each) for each in geometry)
    results, taps = [], list(range(x.ndim + 2, 2 * x.ndim))
    for part, kernel in zip(np.split(x, groups, 0 if by_batch else 1), np.split(w, groups), strict=True):
        view = windows(part, 0, sizes, strides, ((0, 0), (0, 0), *p["padding"]), spread, dilation)
        summed = np.tensordot(view, kernel, ([1, *taps], list(range(1, w.ndim))))
        results.append(np.moveaxis(summed[..., 0, 0, :], -1, 1))
    return np.concatenate(results, 1).transpose(np.argsort(out_axes))


def addressed(
    shape: Sequence[int], indices: Array, numbers: Sequence[Any], sizes: Sequence[int]
) -> tuple[Array, Array]:
    """For each element that a gather reads: its flat position, and whether its window lay inside before clamping."""
    window_axes, collapsed, started, batched, batch_sources = numbers
    ndim = indices.ndim - 1 + len(window_axes)
    outer = [axis for axis in range(ndim) if axis not in window_axes]
    kept = [axis for axis in range(len(shape)) if axis not in (*collapsed, *batched)]

    def counting(size: int, axis: int) -> Array:
        return np.arange(size).reshape([size if each == axis else 1 for each in range(ndim)])

    flat, inside = np.expand_dims(np.zeros(indices.shape[:-1], np.int64), tuple(window_axes)), np.asarray(True)
    for axis, size in enumerate(shape):
        at: Any = counting(sizes[axis], window_axes[kept.index(axis)]) if axis in kept else 0
        if axis in started:
            start = np.expand_dims(indices[..., started.index(axis)].astype(np.int64), tuple(window_axes))
            inside = inside & (start >= 0) & (start <= size - sizes[axis])
            at = at + np.clip(start, 0, size - sizes[axis])
        if axis in batched:
            at = counting(size, outer[batch_sources[batched.index(axis)]])
        flat = flat * size + at
    return flat, np.broadcast_to(inside, flat.shape)


def scattered(
    shape: Sequence[int], indices: Array, updates: Sequence[int], numbers: Sequence[Any]
) -> tuple[Array, Array]:
    """Like `addressed`, for updates of this shape."""
    sizes = iter(updates[axis] for axis in numbers[0])
    window = [1 if axis in (*numbers[1], *numbers[3]) else next(sizes) for axis in range(len(shape))]
    return addressed(shape, indices, numbers, window)


def pooled(p: dict[str, Any], x: Array, fill: Any) -> tuple[Array, tuple[int, ...]]:
    geometry = [p.get(name, (1,) * x.ndim) for name in ("base_dilation", "window_dilation")]
    view = windows(x, fill, p["window_dimensions"], p["window_strides"], p["padding"], *geometry)
    return view, tuple(range(x.ndim, 2 * x.ndim))
