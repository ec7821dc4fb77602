"""The elementwise part of one LSTM or GRU step, which accelerators fuse. The workspace holds the activated gates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ulprit.numerics.ball import Ball, ball, concatenate
from ulprit.numerics.formats import Array
from ulprit.numerics.functions import tanh
from ulprit.numerics.sums import total
from ulprit.rules.elementwise.formulas import sigmoid
from ulprit.rules.rule import Outputs, rule

Slopes: TypeAlias = Callable[..., list[Ball]]

UNITS_AT_ONCE = 2**15  # chosen: over all of the batch, so that the gates' temporaries stay small


def _gates(x: Ball, count: int, bias: Ball | None = None) -> list[Ball]:
    x, size = x if bias is None else x + bias, x.shape[-1] // count
    return [x[..., at * size : (at + 1) * size] for at in range(count)]


def _in_any_order(*terms: Ball | None) -> Ball:
    """A sum of a few terms, none of whose partial sums exceeds Σ|t|."""
    first, *others = (term for term in terms if term is not None)
    sizes = sum(map(abs, others), abs(first))
    return Ball(sum((term.value for term in others), first.value)).widened(sizes.radius)


@rule("_thnn_fused_lstm_cell")
def lstm(from_input: Ball, from_hidden: Ball, c: Ball, input_bias: Ball | None, hidden_bias: Ball | None) -> list[Ball]:
    i, f, g, o = _gates(_in_any_order(from_input, from_hidden, input_bias, hidden_bias), 4)
    i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
    new_c = f * c + i * g
    return [o * tanh(new_c), new_c, concatenate([i, f, g, o], -1)]


def _with_bias_gradients(
    slopes: Slopes, sources: Sequence[Array | None], has_bias: bool, got: Outputs
) -> list[Ball | None]:
    """The gates' gradients, the state's, and the sum of each of the former over the batch.

    A part of a large call that has only the sums takes a few units at a time.
    """
    if got[0] is not None:
        *gates, state = slopes(*(None if each is None else ball(each) for each in sources))
        return [*gates, state, *(total(each, 0) if has_bias else None for each in gates)]
    batch, size = next(each for each in sources if each is not None).shape
    step, sums = max(1, UNITS_AT_ONCE // batch), []
    for start in range(0, size, step):
        blocks = (
            each if each is None else each.reshape(batch, -1, size)[..., start : start + step] for each in sources
        )
        *gates, _ = slopes(*(None if each is None else ball(each.reshape(batch, -1)) for each in blocks))
        sums.append([total(each, 0).reshape((-1, min(step, size - start))) for each in gates])
    joined = [concatenate(each, -1).reshape((-1,)) for each in zip(*sums, strict=True)]
    return [*[None] * (len(joined) + 1), *joined]


def _lstm_slopes(dh: Ball | None, dc: Ball | None, c: Ball, new_c: Ball, workspace: Ball) -> list[Ball]:
    dh, dc = (Ball(np.zeros(c.shape)) if gradient is None else gradient for gradient in (dh, dc))
    i, f, g, o = _gates(workspace, 4)
    squashed = tanh(new_c)
    dc = dh * o * (1 - squashed * squashed) + dc
    parts = [dc * g * (1 - i) * i, dc * c * (1 - f) * f, dc * i * (1 - g * g), dh * squashed * (1 - o) * o]
    return [concatenate(parts, -1), dc * f]


@rule("_thnn_fused_lstm_cell_backward_impl")
def lstm_backward(
    dh: Array | None, dc: Array | None, c: Array, new_c: Array, workspace: Array, has_bias: bool, *, got: Outputs
) -> list[Ball | None]:
    return _with_bias_gradients(_lstm_slopes, [dh, dc, c, new_c, workspace], has_bias, got)


@rule("_thnn_fused_gru_cell")
def gru(from_input: Ball, from_hidden: Ball, h: Ball, input_bias: Ball | None, hidden_bias: Ball | None) -> list[Ball]:
    r, z, _ = map(sigmoid, _gates(_in_any_order(from_input, from_hidden, input_bias, hidden_bias), 3))
    hidden_n = _gates(from_hidden, 3, hidden_bias)[2]
    n = tanh(
        _in_any_order(r * hidden_n, *(_gates(each, 3)[2] for each in (from_input, input_bias) if each is not None))
    )
    return [(n + z * (h - n)).or_else((1 - z) * n + z * h), concatenate([r, z, n, h, hidden_n], -1)]


def _gru_slopes(dh: Ball, workspace: Ball) -> list[Ball]:
    r, z, n, h, hidden_n = _gates(workspace, 5)
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * hidden_n * (1 - r) * r, dh * (h - n) * (1 - z) * z
    return [concatenate([dr, dz, dn], -1), concatenate([dr, dz, dn * r], -1), dh * z]


@rule("_thnn_fused_gru_cell_backward")
def gru_backward(dh: Array, workspace: Array, has_bias: bool, *, got: Outputs) -> list[Ball | None]:
    return _with_bias_gradients(_gru_slopes, [dh, workspace], has_bias, got)
