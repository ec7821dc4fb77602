"""Where copies, joins, lookups and scatters can be cut into independent parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ulprit.rules.call import Call
from ulprit.rules.movement.gathering import is_mask
from ulprit.rules.parts import Split, letters
from ulprit.rules.splits import along, places, planes, splits, uniform

MOVED_GRAIN = 2**22  # chosen: moving takes no wide temporaries

splits("clone fill full_like zero zeros_like ones_like full zeros ones")(uniform)
splits("alias_copy detach_copy lift lift_fresh_copy _lazy_clone _pin_memory _conj_copy _neg_view_copy")(uniform)
splits("gather scatter.src scatter.value scatter_add scatter_reduce")(along(1))
splits("tril triu")(planes(2))
splits("pixel_shuffle pixel_unshuffle")(planes(3))


@splits("new_zeros new_ones new_full")
def _new_constant(call: Call) -> list[Split]:
    """The first argument only lends its dtype."""
    [split] = uniform(call, position=1)
    return [Split(split.args, split.outputs, streams=True, grain=split.grain)]


@splits("constant_pad_nd")
def _padding(call: Call) -> Sequence[Split]:
    return planes(len(call.args[1]) // 2)(call)


@splits("cat")
def _concatenation(call: Call) -> list[Split]:
    ranks = {each.ndim for each in call.args[0]}
    labels = letters(max(ranks), [call.args[1]])
    return [Split([labels], [labels], streams=True, grain=MOVED_GRAIN)] * (len(ranks) == 1)


@splits("_chunk_cat")
def _chunks_side_by_side(call: Call) -> list[Split]:
    parts, axis, chunks = call.args
    width = sum(-(-len(each) // chunks) * math.prod(each.shape[1:]) for each in parts)
    return [Split(["", "j"], [".j"], fixed={1: places(width)}, streams=True, grain=2**20)] * (axis % parts[0].ndim == 0)


@splits("split_with_sizes_copy")
def _pieces(call: Call) -> list[Split]:
    """Each result alone. It is all that is left of the input, after so many empty pieces."""
    x, sizes, axis = call.args
    labels = letters(x.ndim)
    return [
        Split([labels], [*[None] * at, labels, *[None] * len(sizes)], fixed={0: piece, 1: [0] * (at + 1)}, grain=2**21)
        for at, piece in enumerate(np.split(x, np.cumsum(sizes[:-1], dtype=int), axis))
    ]


@splits("stack")
def _stacking(call: Call) -> list[Split]:
    labels = letters(call.args[0][0].ndim + 1, [call.args[1]])
    return [Split([labels.replace(".", "")], [labels], streams=True, grain=MOVED_GRAIN)]


def _mixing(call: Call, position: int) -> list[Split]:
    """The argument at `position` lists the axes along which elements move. For a roll, none means all."""
    labels = letters(call.args[0].ndim, call.args[position])
    return [Split([labels], [labels], streams=True, grain=MOVED_GRAIN)] * bool(call.args[position])


splits("flip")(partial(_mixing, position=1))
splits("roll")(partial(_mixing, position=2))


@splits("repeat")
def _tiling(call: Call) -> list[Split]:
    counts = call.args[1]
    labels = letters(len(counts), [axis for axis, count in enumerate(counts) if count != 1])
    return [Split([labels], [labels], streams=True, grain=MOVED_GRAIN)]


@splits("slice_backward select_backward")
def _view_gradient(call: Call) -> list[Split]:
    g, shape, axis = call.args[:3]
    labels = letters(len(shape), [axis])
    own = labels if g.ndim == len(shape) else labels.replace(".", "")
    return [Split([own, labels], [labels], streams=True, grain=MOVED_GRAIN)]


@splits("slice_scatter select_scatter")
def _view_replacement(call: Call) -> list[Split]:
    x, part, axis = call.args[:3]
    labels = letters(x.ndim, [axis])
    own = labels if part.ndim == x.ndim else labels.replace(".", "")
    return [Split([labels, own], [labels], streams=True, grain=MOVED_GRAIN)]


@splits("embedding")
def _lookup(call: Call) -> list[Split]:
    labels = letters(call.args[1].ndim)
    return [Split(["", labels], [f"{labels}."], streams=True, grain=MOVED_GRAIN)]


@splits("embedding_dense_backward")
def _lookup_gradient(call: Call) -> list[Split]:
    return [Split(["j"], ["j"], grain=2**22)]


@splits("index_select")
def _selection(call: Call) -> list[Split]:
    labels = "i" + "." * (call.args[0].ndim - 1 - call.args[1] % max(call.args[0].ndim, 1))
    return [Split(["", "", "i"], [labels], streams=True, grain=MOVED_GRAIN)]


def _axes_after_the_indices(call: Call) -> str:
    x, indices = call.args[:2]
    return letters(x.ndim - sum(each.ndim if each is not None and is_mask(each) else 1 for each in indices))


@splits("index _unsafe_index")
def _indexing(call: Call) -> list[Split]:
    """Integer indices into leading axes give the result its first axes. Else only the axes after them can be cut."""
    indices, rest = call.args[1], _axes_after_the_indices(call)
    if any(each is None or is_mask(each) for each in indices):
        return [Split([rest], [rest], streams=True, grain=MOVED_GRAIN)] * bool(rest)
    labels = letters(max(each.ndim for each in indices))
    return [Split(["", labels], [labels + "." * len(rest)], streams=True, grain=MOVED_GRAIN)]


@splits("index_put _index_put_impl _unsafe_index_put")
def _indexed_update(call: Call) -> list[Split]:
    rest = _axes_after_the_indices(call)
    return [Split([rest, "", rest], [rest], grain=2**20)] * bool(rest)


@splits("index_add index_copy index_reduce")
def _slice_update(call: Call) -> list[Split]:
    x, axis, _, source = call.args[:4]
    labels = letters(x.ndim, [axis])
    return [Split([labels, "", "", labels], [labels], grain=2**20)] * (x.ndim == source.ndim)
