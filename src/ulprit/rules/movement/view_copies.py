"""Copied views, which lazy devices dispatch in place of views. A part of a large one is a region of its result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ulprit.numerics.formats import Array, DType
from ulprit.rules.call import Call
from ulprit.rules.movement.rearranging import diagonal, moves, selected, sliced, unfolded
from ulprit.rules.parts import EVERYWHERE, WIDE_BYTES, Region, Split, Tiling, letters
from ulprit.rules.rule import rule
from ulprit.rules.splits import splits

REGION = 2**20  # chosen: elements of the result in a part


def regions(call: Call, shape: Sequence[int]) -> list[Split]:
    """Of a result that should have this shape, as runs of its last axes. One with another shape stays whole."""
    if getattr(call.outputs[0].value, "shape", None) != tuple(shape):
        return []
    labels = letters(len(shape))
    lengths = {label: max(REGION // max(math.prod(shape[at + 1 :]), 1), 1) for at, label in enumerate(labels)}
    tiling = Tiling(dict(zip(labels, shape, strict=True)), lengths, max(math.prod(shape), 1), REGION * WIDE_BYTES)
    return [Split((), [labels], tiling=tiling)]


def spans(region: Region, shape: Sequence[int]) -> list[range]:
    return list(map(region.along, letters(len(shape)), shape))


def _within(region: Region, view: Array) -> Array:
    cuts = tuple(slice(each.start, each.stop) for each in spans(region, view.shape))
    return view[cuts] if cuts else view


def _copied(op: str, view: Callable[..., Array]) -> None:
    """`view` must copy nothing, since every part takes it anew."""

    @rule(op)
    def define(*args: Any, region: Region = EVERYWHERE, implicit: bool = False) -> Array:
        return _within(region, view(*args))

    splits(op)(lambda call: regions(call, view(*call.args).shape))


def _expanded(x: Array, size: Sequence[int]) -> Array:
    return np.broadcast_to(x, [x.shape[axis - len(size)] if n == -1 else n for axis, n in enumerate(size)])


def _squeezed(x: Array, dims: int | Sequence[int] | None = None) -> Array:
    if dims is None or x.ndim == 0:
        return x.squeeze()
    return x.squeeze(tuple(dim for dim in np.ravel(dims).tolist() if x.shape[dim] == 1))


_copied("slice_copy", sliced)
_copied("select_copy", selected)
_copied("diagonal_copy", diagonal)
_copied("unfold_copy", unfolded)
_copied("expand_copy", _expanded)
_copied("squeeze_copy", _squeezed)
_copied("unsqueeze_copy", np.expand_dims)
_copied("t_copy", np.transpose)
_copied("permute_copy", lambda x, dims: x.transpose(dims))
_copied("transpose_copy", lambda x, first, second: x.swapaxes(first, second) if x.ndim else x)
_copied("narrow_copy", lambda x, dim, start, length: sliced(sliced(x, dim, start, None, 1), dim, None, length, 1))


def _resolved(x: Array, size: Sequence[int]) -> tuple[int, ...]:
    return np.broadcast_to(False, x.size).reshape(size).shape


@rule("view_copy", "_reshape_copy")
def reshaped(x: Array, size: Sequence[int], *, region: Region = EVERYWHERE) -> Array:
    if x.flags.c_contiguous or not region.cuts:
        return _within(region, x.reshape(size))
    shape = _resolved(x, size)  # reshaping would copy all of it for each part
    return np.asarray(x.flat[np.ravel_multi_index(np.ix_(*spans(region, shape)), shape)])


splits("view_copy _reshape_copy")(lambda call: regions(call, _resolved(*call.args)))


@rule("view_copy.dtype")
def reinterpreted(x: Array, dtype: DType) -> Array:
    return (x if dtype.itemsize == x.itemsize else np.ascontiguousarray(x)).view(dtype)


@splits("view_copy.dtype")
def _reinterpretation(call: Call) -> list[Split]:
    x, dtype = call.args
    labels = letters(x.ndim, [-1] * (dtype.itemsize != x.itemsize))
    return [Split([labels], [labels], grain=REGION)]


moves(np.conj, "_conj_copy")
moves(np.negative, "_neg_view_copy")
moves(lambda x, dim: [selected(x, dim, index) for index in range(x.shape[dim])], "unbind_copy")
moves(lambda x, size, dim: np.split(x, range(size, x.shape[dim], size or 1), dim), "split_copy")
moves(lambda x, sizes, dim: np.split(x, np.cumsum(sizes[:-1], dtype=int), dim), "split_with_sizes_copy")
moves(lambda x: np.stack([x.real, x.imag], -1), "view_as_real_copy")
moves(lambda x: np.ascontiguousarray(x).view(f"c{2 * x.itemsize}")[..., 0], "view_as_complex_copy")


def _across_pieces(call: Call, keeps_the_axis: bool) -> list[Split]:
    labels = letters(call.args[0].ndim, call.args[-1:])
    own = labels if keeps_the_axis else labels.replace(".", "")
    return [Split([labels], [own] * len(call.outputs), streams=True, grain=REGION)]


splits("split_copy")(partial(_across_pieces, keeps_the_axis=True))
splits("unbind_copy")(partial(_across_pieces, keeps_the_axis=False))


@splits("view_as_real_copy")
def _as_pairs(call: Call) -> list[Split]:
    labels = letters(call.args[0].ndim)
    return [Split([labels], [f"{labels}."], grain=REGION)]


@splits("view_as_complex_copy")
def _of_pairs(call: Call) -> list[Split]:
    labels = letters(call.args[0].ndim - 1)
    return [Split([f"{labels}."], [labels], grain=REGION)]
