"""The elementwise part of one LSTM or GRU step, which accelerators fuse. The workspace holds the activated gates."""

from __future__ import annotations

import numpy as np

from ulprit.numerics.ball import Ball, concatenate
from ulprit.numerics.functions import tanh
from ulprit.numerics.sums import total
from ulprit.rules.elementwise.formulas import sigmoid
from ulprit.rules.rule import rule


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


@rule("_thnn_fused_lstm_cell_backward_impl")
def lstm_backward(
    dh: Ball | None, dc: Ball | None, c: Ball, new_c: Ball, workspace: Ball, has_bias: bool
) -> list[Ball | None]:
    dh, dc = (Ball(np.zeros(c.shape)) if gradient is None else gradient for gradient in (dh, dc))
    i, f, g, o = _gates(workspace, 4)
    squashed = tanh(new_c)
    dc = dh * o * (1 - squashed * squashed) + dc
    parts = [dc * g * (1 - i) * i, dc * c * (1 - f) * f, dc * i * (1 - g * g), dh * squashed * (1 - o) * o]
    gates = concatenate(parts, -1)
    return [gates, dc * f, total(gates, 0) if has_bias else None]


@rule("_thnn_fused_gru_cell")
def gru(from_input: Ball, from_hidden: Ball, h: Ball, input_bias: Ball | None, hidden_bias: Ball | None) -> list[Ball]:
    r, z, _ = map(sigmoid, _gates(_in_any_order(from_input, from_hidden, input_bias, hidden_bias), 3))
    hidden_n = _gates(from_hidden, 3, hidden_bias)[2]
    n = tanh(
        _in_any_order(r * hidden_n, *(_gates(each, 3)[2] for each in (from_input, input_bias) if each is not None))
    )
    return [(n + z * (h - n)).or_else((1 - z) * n + z * h), concatenate([r, z, n, h, hidden_n], -1)]


@rule("_thnn_fused_gru_cell_backward")
def gru_backward(dh: Ball, workspace: Ball, has_bias: bool) -> list[Ball | None]:
    r, z, n, h, hidden_n = _gates(workspace, 5)
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * hidden_n * (1 - r) * r, dh * (h - n) * (1 - z) * z
    gates = [concatenate([dr, dz, dn], -1), concatenate([dr, dz, dn * r], -1)]
    return [*gates, dh * z, *(total(each, 0) if has_bias else None for each in gates)]
