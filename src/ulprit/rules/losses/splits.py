"""Where losses can be cut into independent parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ulprit.rules.call import Call
from ulprit.rules.losses.reduction import MEAN, NONE, MeanOf
from ulprit.rules.parts import Split, elementwise_split
from ulprit.rules.splits import splits, streamed

splits("nll_loss_forward nll_loss2d_forward")(streamed)


@splits("nll_loss_backward")
def _class_loss_gradient(call: Call) -> list[Split]:
    return [Split(["n", "n.", "n"], ["n."], grain=2**19)] * (call.args[1].ndim == 2)


@splits("nll_loss2d_backward")
def _pixel_loss_gradient(call: Call) -> list[Split]:
    return [Split(["nhw", "n.hw", "nhw"], ["n.hw"], grain=2**19)]


def _pointwise(position: int, call: Call) -> Sequence[Split]:
    """`position` is that of the reduction."""
    return elementwise_split(call) if call.args[position] == NONE else streamed(call)


def _pointwise_gradient(position: int, call: Call) -> list[Split]:
    [split], count = elementwise_split(call), math.prod(np.broadcast_shapes(call.args[1].shape, call.args[2].shape))
    return [replace(split, fixed={position: MeanOf(count)} if call.args[position] == MEAN else {})]


splits("mse_loss smooth_l1_loss huber_loss soft_margin_loss")(partial(_pointwise, 2))
splits("mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward")(
    partial(_pointwise_gradient, 3)
)
splits("binary_cross_entropy")(partial(_pointwise, 3))
splits("binary_cross_entropy_backward")(partial(_pointwise_gradient, 4))
splits("binary_cross_entropy_with_logits")(partial(_pointwise, 4))


@splits("_ctc_loss _ctc_loss_backward _cudnn_ctc_loss miopen_ctc_loss")
def _alignments(call: Call) -> list[Split]:
    """Each sample alone. Its lengths become arrays, and its targets a padded row, so that they can be cut."""
    is_backward = call.args[0].ndim < call.args[1].ndim == 3
    targets, frames, lengths = map(np.asarray, call.args[1 + is_backward : 4 + is_backward])
    if targets.ndim == 1:
        rows = np.zeros((len(lengths), lengths.max(initial=0)), targets.dtype)
        rows[np.arange(rows.shape[1]) < lengths[:, None]] = targets[: lengths.sum()]
        targets = rows
    fixed, args = dict(enumerate((targets, frames, lengths), 1 + is_backward)), ["n.", "n.", "n", "n"]
    if is_backward:
        return [Split(["n", *args, "n", "n.."], ["n."], fixed=fixed)]
    has_gradient = len(call.args) > 6  # the libraries' second result; PyTorch's own is scratch memory
    return [Split(args, ["n", "n." if has_gradient else None], fixed=fixed)]
