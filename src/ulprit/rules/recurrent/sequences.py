"""Ops that run a recurrent network over whole sequences: oneDNN, cuDNN, MIOpen and MPS."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import Array, widen
from ulprit.rules.recurrent.network import Cell, Network
from ulprit.rules.recurrent.steps import estimate
from ulprit.rules.rule import Outputs, rule


@dataclass(frozen=True)
class _Layout:
    """How an op arranges sequences. Packed ones have a row for each sequence still running, step after step."""

    batch_first: bool = False
    batch_sizes: Sequence[int] = ()

    @property
    def _running(self) -> Array:
        return np.asarray(np.arange(self.batch_sizes[0]) < np.array(self.batch_sizes)[:, None])

    def padded(self, x: Array) -> Array:
        if not self.batch_sizes:
            return widen(np.swapaxes(x, 0, 1) if self.batch_first else x)
        result = np.zeros((*self._running.shape, x.shape[-1]))
        result[self._running] = widen(x)
        return result

    def restored(self, x: Ball) -> Ball:
        return x[self._running] if self.batch_sizes else x.swapaxes(0, 1) if self.batch_first else x

    def active(self, padded: Array) -> Array:
        return self._running[..., None] if self.batch_sizes else np.ones((*padded.shape[:2], 1), bool)


@dataclass(frozen=True)
class _Call:
    cell: int
    x: Array
    h: Array
    c: Array | None
    weights: Sequence[Array]
    directions: tuple[bool, ...]
    layout: _Layout
    dropout: float = 0.0

    @property
    def _is_stacked(self) -> bool:
        return len(self.h) > len(self.directions)

    def _network(self, output: Array | None) -> Network:
        if self.dropout and self._is_stacked:
            raise NoJudgement("it draws dropout masks between its layers; with a rate of 0 it can be checked")
        x, each = self.layout.padded(self.x), len(self.weights) // len(self.h)
        weights = [list(map(widen, self.weights[at : at + each])) for at in range(0, len(self.weights), each)]
        c = widen(self.c) if self.cell == Cell.LSTM and self.c is not None else np.zeros(self.h.shape)
        observed = None if output is None else self.layout.padded(output)
        return Network(Cell(self.cell), x, self.layout.active(x), widen(self.h), c, weights, self.directions, observed)

    def forward(self, output: Array) -> list[Ball | None]:
        """As a step of a longer reference, it has no output of its own to start each time step from."""
        y, h, c = estimate(self._network(None if arithmetic().has_exact_inputs else output).forward)
        return [self.layout.restored(y), h, c if self.cell == Cell.LSTM else None]

    def backward(self, output: Array | None, g: Array | None, dh: Array | None, dc: Array | None) -> list[Any]:
        if self.cell == Cell.RELU and self._is_stacked:
            raise NoJudgement("the gradient depends on which side of the kink its hidden layers were rounded to")
        network = self._network(output)
        output_shape = (*network.x.shape[:2], self.h.shape[-1] * len(self.directions))
        gradients = [np.zeros(output_shape) if g is None else self.layout.padded(g)]
        for gradient, state in ((dh, network.h), (dc, network.c)):
            is_given = gradient is not None and gradient.size == state.size
            gradients.append(widen(np.asarray(gradient).reshape(state.shape)) if is_given else np.zeros(state.shape))
        dx, d_h, d_c, *d_weights = estimate(lambda run: network.backward(run, *gradients))
        return [self.layout.restored(dx), d_h, d_c if self.cell == Cell.LSTM else None, *d_weights]


def _directions(bidirectional: bool) -> tuple[bool, ...]:
    return (False, True) if bidirectional else (False,)


def _onednn_layer(inputs: Sequence[Array], reverse: bool, cell: int, has_biases: bool) -> _Call:
    """Its input has time first whatever `batch_first` says."""
    x, *weights, h, c = inputs
    if cell != Cell.LSTM:
        raise NoJudgement("PyTorch uses this op only for LSTMs")
    h, c = (state.reshape(1, *state.shape[-2:]) for state in (h, c))
    return _Call(cell, x, h, c, weights[: 4 if has_biases else 2], (reverse,), _Layout())


@rule("mkldnn_rnn_layer")
def onednn(*args: Any, got: Outputs) -> list[Ball | None]:
    reverse, _, cell, _, _, has_biases, *_ = args[7:]
    y, *states = _onednn_layer(args[:7], reverse, cell, has_biases).forward(got[0])
    return [y, *(each.reshape(like.shape) for each, like in zip(states, args[5:7], strict=True) if each is not None)]


@rule("mkldnn_rnn_layer_backward")
def onednn_backward(*args: Any) -> list[Ball | None]:
    output, _, _, g, dh, dc, reverse, cell, _, _, has_biases, *_ = args[7:]
    dx, dh, dc, *weights = _onednn_layer(args[:7], reverse, cell, has_biases).backward(output, g, dh, dc)
    return [dx, *weights, *[None] * (4 - len(weights)), dh.reshape(args[5].shape), dc.reshape(args[6].shape)]


def _vendor_call(
    x: Array, weights: Sequence[Array], h: Array, c: Array | None, cell: int, rest: Sequence[Any]
) -> _Call:
    batch_first, dropout, train, bidirectional, batch_sizes = rest
    return _Call(cell, x, h, c, weights, _directions(bidirectional), _Layout(batch_first, batch_sizes), dropout * train)


@rule("_cudnn_rnn")
def cudnn(*args: Any, got: Outputs) -> list[Ball | None]:
    x, weights, _, _, h, c, cell, *_ = args
    return _vendor_call(x, weights, h, c, cell, args[-6:-1]).forward(got[0])


@rule("miopen_rnn")
def miopen(*args: Any, got: Outputs) -> list[Ball | None]:
    x, weights, _, h, c, cell, *_ = args
    return _vendor_call(x, weights, h, c, cell, args[-6:-1]).forward(got[0])


@rule("_cudnn_rnn_backward", "miopen_rnn_backward")
def vendor_backward(*args: Any) -> list[Ball | None]:
    x, weights, _, _, h, c, output, g, dh, dc, cell, *_, wanted = args
    gradients = _vendor_call(x, weights, h, c, cell, args[-8:-3]).backward(output, g, dh, dc)
    return [each if wanted[min(at, 3)] else None for at, each in enumerate(gradients)]


def _mps_call(x: Array, states: Sequence[Array], weights: Sequence[Array], *rest: Any) -> _Call:
    _, _, dropout, train, bidirectional, batch_first = rest
    h, c = states
    return _Call(Cell.LSTM, x, h, c, weights, _directions(bidirectional), _Layout(batch_first), dropout * train)


@rule("_lstm_mps")
def mps(*args: Any, got: Outputs) -> list[Ball | None]:
    return _mps_call(*args).forward(got[0])


@rule("lstm_mps_backward")
def mps_backward(*args: Any) -> list[Ball | None]:
    g, dh, dc, _, _, x, _, *rest = args
    return _mps_call(x, *rest).backward(None, g, dh, dc)
