"""Ops that put elements in other places: joins, flips, padding, and the inverses of views."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import linalg

from ulprit.numerics.formats import Array, widen
from ulprit.rules.movement.conversion import Scalar, converted, filled, require_shape
from ulprit.rules.rule import Outputs, rule
from ulprit.rules.splits import span_of


def moves(move: Callable[..., Any], *ops: str) -> None:
    """Register a function of plain arrays. A lambda given to `rule` itself would receive balls."""
    rule(*ops)(lambda *args: move(*args))


def _in_one_type(parts: Sequence[Array]) -> Sequence[Array]:
    return parts if len({part.dtype for part in parts}) == 1 else [widen(part) for part in parts]


@rule("cat")
def cat(parts: Sequence[Array], dim: int, *, got: Outputs) -> Array:
    kept = [part for part in parts if part.shape != (0,)]  # an empty vector goes with any shape
    return converted(np.concatenate(_in_one_type(kept), dim) if kept else parts[0], got[0])


@rule("stack", "_stack")
def stack(parts: Sequence[Array], dim: int, *, got: Outputs) -> Array:
    return converted(np.stack(_in_one_type(parts), dim), got[0])


@rule("block_diag")
def block_diag(parts: Sequence[Array], *, got: Outputs) -> Array:
    return converted(linalg.block_diag(*map(widen, parts)), got[0])


def _columns_of_chunks(parts: Sequence[Array], columns: slice, chunks: int) -> Array:
    pieces, start = [], 0
    for x in parts:
        width = -(-len(x) // chunks) * math.prod(x.shape[1:])
        own = np.arange(max(columns.start - start, 0), min(columns.stop - start, width))
        if own.size:
            at = np.arange(chunks)[:, None] * width + own
            pieces.append(np.where(at < x.size, x.flat[np.minimum(at, x.size - 1)], np.zeros((), x.dtype)))
        start += width
    return np.concatenate(_in_one_type(pieces), 1)


@rule("_chunk_cat")
def chunk_cat(parts: Sequence[Array], dim: int | Array, chunks: int, *, got: Outputs) -> Array:
    """A part of a large call along axis 0 gets the places of its columns instead of that axis."""
    if isinstance(dim, np.ndarray):
        return converted(_columns_of_chunks(parts, span_of(dim), chunks), got[0])
    dim %= parts[0].ndim
    padded = [np.pad(x, [(0, -n % chunks * (axis == dim)) for axis, n in enumerate(x.shape)]) for x in parts]
    return converted(np.concatenate([x.reshape(*x.shape[:dim], chunks, -1) for x in padded], -1), got[0])


@rule("roll")
def roll(x: Array, shifts: Sequence[int], dims: Sequence[int]) -> Array:
    return np.roll(x, shifts, dims or None) if x.size > 1 else x


@rule("constant_pad_nd")
def constant_pad(x: Array, pad: Sequence[int], value: Scalar, *, got: Outputs) -> Array:
    """`pad` has a pair for each axis from the last one backwards, and a negative amount crops."""
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    shape = [size + before + after for size, (before, after) in zip(x.shape, pairs, strict=True)]
    kept = x[(*(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs), ...)]
    place = tuple(slice(max(before, 0), max(before, 0) + n) for n, (before, _) in zip(kept.shape, pairs, strict=True))
    result, padding = np.zeros(shape, x.dtype), np.ones(shape, bool)
    result[place], padding[place] = kept, False
    return filled(result, padding, value, got[0])


@rule("pixel_shuffle")
def pixel_shuffle(x: Array, factor: int) -> Array:
    *batch, channels, height, width = x.shape
    channels //= factor**2
    cells = np.moveaxis(x.reshape(*batch, channels, factor, factor, height, width), (-4, -3), (-3, -1))
    return cells.reshape(*batch, channels, height * factor, width * factor)


@rule("pixel_unshuffle")
def pixel_unshuffle(x: Array, factor: int) -> Array:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    cells = np.moveaxis(x.reshape(*batch, channels, height, factor, width, factor), (-3, -1), (-4, -3))
    return cells.reshape(*batch, channels * factor**2, height, width)


@rule("channel_shuffle", "native_channel_shuffle")
def channel_shuffle(x: Array, groups: int) -> Array:
    return x[:, np.arange(x.shape[1]).reshape(groups, -1).T.ravel()]


@rule("_pack_padded_sequence")
def pack_padded_sequence(x: Array, lengths: Array, batch_first: bool) -> tuple[Array, Array]:
    present = np.arange(lengths[0])[:, None] < lengths
    return (x.swapaxes(0, 1) if batch_first else x)[: lengths[0]][present], present.sum(1)


def _triangle(x: Array, diagonal: int) -> Array:
    rows, columns = x.shape[-2:]
    return np.tri(rows, columns, min(max(diagonal, -rows), columns), dtype=bool)


moves(lambda x, diagonal: np.where(_triangle(x, diagonal), x, np.zeros((), x.dtype)), "tril")
moves(lambda x, diagonal: np.where(_triangle(x, diagonal - 1), np.zeros((), x.dtype), x), "triu")
moves(lambda x, dims: np.flip(x, dims) if x.ndim else x, "flip")
moves(np.rot90, "rot90")
moves(np.tile, "repeat")


def sliced(x: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)]


def selected(x: Array, dim: int, index: int) -> Array:
    return np.moveaxis(x, dim, 0)[index, ...]


def diagonal(x: Array, offset: int, first: int, second: int) -> Array:
    view = np.diagonal(x, offset, first, second)
    view.flags.writeable = x.flags.writeable
    return view


def unfolded(x: Array, dim: int, size: int, step: int) -> Array:
    if x.ndim == 0:
        return x.reshape(1)[:size]
    return sliced(np.lib.stride_tricks.sliding_window_view(x, size, dim), dim % x.ndim, None, None, step)


def _with_part(view: Callable[..., Array], whole: Array, part: Array, where: Sequence[Any], got: Array) -> Array:
    require_shape(got, whole.shape)
    target = view(whole, *where)
    target[...] = converted(np.broadcast_to(part, target.shape), view(got, *where))
    return whole


def _view_family(name: str, view: Callable[..., Array]) -> None:
    """The op that replaces a viewed part, and the gradient, which is zero outside that part."""

    @rule(f"{name}_scatter")
    def scatter(x: Array, part: Array, *where: Any, got: Outputs) -> Array:
        return _with_part(view, x.copy(), part, where, got[0])

    @rule(f"{name}_backward")
    def backward(grad: Array, size: Sequence[int], *where: Any, got: Outputs) -> Array:
        return _with_part(view, np.zeros(size, grad.dtype), grad, where, got[0])


_view_family("slice", sliced)
_view_family("select", selected)
_view_family("diagonal", diagonal)


@rule("diag_embed")
def diag_embed(x: Array, offset: int, first: int, second: int) -> Array:
    side = x.shape[-1] + abs(offset)
    result = np.zeros((*x.shape[:-1], side, side), x.dtype)
    diagonal(result, offset, -2, -1)[...] = x
    return np.moveaxis(result, (-2, -1), (first, second))
