"""Where each op can be cut into independent parts. Elementwise ops need no entry, and an op without one stays whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from ulprit.numerics.sums import axes_of
from ulprit.rules.call import Call, is_array
from ulprit.rules.parts import Split, letters
from ulprit.rules.products.suspects import suspect_lines
from ulprit.rules.rule import RULES

Splitter: TypeAlias = Callable[[Call], Sequence[Split]]

SPLITS: dict[str, Splitter] = {}
# chosen: every grain and count of terms in this file trades a part's memory against the overhead of more parts.
TILE = 512  # chosen: rows and columns of a product's part, so that widening its factors costs little beside the product
LARGEST_TILE = 9 * 2**20  # chosen: elements; caps the memory of a part with very long sums
RANDOM_GRAIN = 2**22  # chosen: more draws than a test of their distribution reads


def splits(ops: str) -> Callable[[Splitter], Splitter]:
    def register(splitter: Splitter) -> Splitter:
        SPLITS.update(dict.fromkeys(ops.split(), splitter))
        return splitter

    return register


def attach() -> None:
    for op, splitter in SPLITS.items():
        RULES[op] = replace(RULES[op], splits=splitter)


def _same_for_all(call: Call, labels: str, **settings: int) -> list[Split]:
    """For ops whose arrays all have the same axes."""
    args = [labels if is_array(value) else "" for value in call.args]
    return [Split(args, [labels] * len(call.outputs), **settings)]  # type: ignore[arg-type]


@splits("mm bmm addmm baddbmm")
def _product(call: Call) -> list[Split]:
    has_addend = is_array(call.args[2]) if len(call.args) > 2 else False
    terms = call.args[has_addend].shape[-1]
    batch = "a" * (call.args[has_addend].ndim - 2)
    args = [f"{batch}ij"] * has_addend + [f"{batch}i.", f"{batch}.j"]
    grain = min(2 * TILE * terms + min(TILE**2, 2**9 * terms), LARGEST_TILE)
    suspects = partial(suspect_lines, has_addend=has_addend)
    return [Split(args, [f"{batch}ij"], grain=max(grain, 2**17), terms=max(terms, 2), suspects=suspects)]


@splits("mv addmv")
def _matrix_by_vector(call: Call) -> list[Split]:
    return [Split(["i", "i.", ""][-len(call.args) :], ["i"], terms=max(call.args[-1].size, 2), grain=2**20)]


@splits("convolution _convolution convolution_overrideable")
def _convolution(call: Call) -> list[Split]:
    x, weight, is_transposed, groups = *call.args[:2], call.args[6], call.args[8]
    space, filters = "." * (weight.ndim - 2), "o" if groups == 1 and not is_transposed else "."
    args = [f"n.{space}", f"{filters}.{space}", filters]
    split = Split(args, [f"n{filters}{space}"], grain=2**20, terms=max(math.prod(weight.shape[1:]), 2))
    return [split] * (x.ndim == weight.ndim)


@splits("convolution_backward")
def _convolution_gradients(call: Call) -> list[Split]:
    g, _, weight = call.args[:3]
    space, wanted = "." * (weight.ndim - 2), call.args[10]
    inputs, filters = "co" if call.args[9] == 1 and not call.args[7] else ".."
    by_image = Split([f"n.{space}"] * 2, [f"n.{space}", None, None], fixed={10: [True, False, False]})
    by_filter = Split(
        [f"{filters}{space}", f"{inputs}{space}", f"{filters}{inputs}{space}"],
        [None, f"{filters}{inputs}{space}", filters],
        fixed={10: [False, *wanted[1:]]},
    )
    return [
        *[replace(by_image, grain=2**20, terms=max(weight.size // max(weight.shape[1], 1), 2))] * wanted[0],
        *[replace(by_filter, grain=2**23, terms=max(g.size // max(g.shape[1], 1), 2))] * any(wanted[1:]),
    ]


def _along(position: int) -> Splitter:
    """Each line along the axis that this argument names is a call of its own."""

    def splitter(call: Call) -> list[Split]:
        arrays = [each for each in call.args if is_array(each)]
        labels = letters(arrays[0].ndim, [call.args[position]])
        alike = all(each.ndim == len(labels) for each in arrays) and all(
            len({each.shape[axis] for each in arrays}) == 1 for axis, label in enumerate(labels) if label != "."
        )
        return _same_for_all(call, labels) * alike

    return splitter


splits("_softmax _log_softmax _safe_softmax cumsum cumprod logcumsumexp _logcumsumexp sort.default gather")(_along(1))
splits("scatter.src scatter.value scatter_add scatter_reduce")(_along(1))
splits("_softmax_backward_data _log_softmax_backward_data topk")(_along(2))


def _reduction(position: int, streams: bool) -> Splitter:
    def splitter(call: Call) -> list[Split]:
        ndim, axes = call.args[0].ndim, call.args[position] if position < len(call.args) else None
        if axes is not None and not isinstance(axes, int | list):
            return []
        labels = letters(ndim, axes_of(ndim, axes))
        kept = [labels if getattr(each.value, "ndim", 0) == ndim else labels.replace(".", "") for each in call.outputs]
        return [Split([labels], kept, streams=streams, grain=2**20 if streams else 2**17)]

    return splitter


splits("sum mean nansum var var_mean std std_mean amax amin max.default min.default")(_reduction(1, streams=True))
splits("linalg_vector_norm")(_reduction(2, streams=True))
splits("max.dim min.dim argmax argmin logsumexp prod")(_reduction(1, streams=False))


@splits("native_layer_norm _fused_rms_norm")
def _layer_norm(call: Call) -> list[Split]:
    labels = letters(call.args[0].ndim, range(-len(call.args[1]), 0))
    return [Split([labels], [labels] * len(call.outputs))]


@splits("native_layer_norm_backward")
def _layer_norm_gradients(call: Call) -> list[Split]:
    ndim, normalised, wanted = call.args[0].ndim, len(call.args[2]), call.args[7]
    rows, columns = letters(ndim, range(-normalised, 0)), letters(normalised)
    by_row = Split([rows, rows, "", rows, rows], [rows, None, None], fixed={7: [True, False, False]})
    by_column = Split(
        [columns, columns, columns, "", "", columns, columns],
        [None, columns, columns],
        fixed={7: [False, *wanted[1:]]},
        grain=2**20,
        streams=True,
    )
    return [by_row] * wanted[0] + [by_column] * any(wanted[1:])


@splits(
    "native_batch_norm miopen_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "cudnn_batch_norm native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward"
)
def _by_channel(call: Call) -> list[Split]:
    def labels(value: object) -> str:
        is_data = is_array(value) and value.dtype != np.uint8
        return "c" + "." * (np.ndim(value) - 2) if is_data else ""  # type: ignore[arg-type]

    return [Split([labels(each) for each in call.args], [labels(each.value) for each in call.outputs])]


@splits("native_group_norm")
def _group_norm(call: Call) -> list[Split]:
    labels = "n" + "." * (call.args[0].ndim - 1)
    return [Split([labels, "", "", "n"], [labels, "n.", "n."])]


def _planes(axes: int) -> Splitter:
    return lambda call: _same_for_all(call, letters(call.args[0].ndim, range(-axes, 0)))


for _axes in (2, 3):
    _pools = "max_pool#d_with_indices adaptive_max_pool#d avg_pool#d _adaptive_avg_pool#d reflection_pad#d"
    for _op in [*_pools.replace("#", str(_axes)).split(), f"replication_pad{_axes}d"]:
        splits(f"{_op} {_op}_backward")(_planes(_axes))
splits("upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d tril triu")(_planes(2))


@splits("constant_pad_nd")
def _padding(call: Call) -> Sequence[Split]:
    return _planes(len(call.args[1]) // 2)(call)


@splits("cat")
def _concatenation(call: Call) -> list[Split]:
    ranks = {each.ndim for each in call.args[0]}
    labels = letters(max(ranks), [call.args[1]])
    return [Split([labels], [labels], streams=True, grain=2**22)] * (len(ranks) == 1)


@splits("embedding")
def _lookup(call: Call) -> list[Split]:
    labels = letters(call.args[1].ndim)
    return [Split(["", labels], [f"{labels}."], streams=True, grain=2**22)]


@splits("index_select")
def _selection(call: Call) -> list[Split]:
    labels = "i" + "." * (call.args[0].ndim - 1 - call.args[1] % max(call.args[0].ndim, 1))
    return [Split(["", "", "i"], [labels], streams=True, grain=2**22)]


@splits("embedding_dense_backward")
def _lookup_gradient(call: Call) -> list[Split]:
    return [Split(["j"], ["j"], grain=2**22)]


@splits("nll_loss_forward")
def _class_loss(call: Call) -> list[Split]:
    return [Split((), (), streams=True)]


@splits("nll_loss_backward")
def _class_loss_gradient(call: Call) -> list[Split]:
    return [Split(["n", "n.", "n"], ["n."], grain=2**19)] * (call.args[1].ndim == 2)


def _uniform(call: Call, grain: int = 2**21) -> list[Split]:
    """The first argument has the result's shape, or lists it."""
    first = call.args[0]
    labels = letters(first.ndim if is_array(first) else len(first))
    return [Split([labels], [labels], grain=grain)]


splits("clone fill full_like zero zeros_like ones_like full zeros ones")(_uniform)
splits("uniform rand rand_like randn randn_like normal.default exponential")(partial(_uniform, grain=RANDOM_GRAIN))


@splits("bernoulli")
def _coin_flips(call: Call) -> list[Split]:
    return _same_for_all(call, letters(call.args[0].ndim), grain=RANDOM_GRAIN)
