"""Stacked recurrent layers and backpropagation through time, on padded arrays of [steps, batch, features]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from scipy.special import expit

from ulprit.numerics.formats import Array
from ulprit.rules.recurrent.steps import JitteredRun


class Cell(IntEnum):
    """As cuDNN, MIOpen and oneDNN's bridge number them."""

    RELU = 0
    TANH = 1
    LSTM = 2
    GRU = 3


@dataclass(frozen=True)
class _Step:
    """What the backward pass needs of one time step."""

    h_before: Array
    c_before: Array
    gates: Sequence[Array]
    unprojected: Array


@dataclass
class Pass:
    """One direction of one layer in one run. `weights` are input, hidden, maybe two biases, and maybe a projection."""

    run: JitteredRun
    cell: Cell
    weights: Sequence[Array]
    x: Array
    active: Array  # [steps, batch, 1]: which sequences are still running
    reverse: bool
    _steps: dict[int, _Step] = field(default_factory=dict)

    @property
    def _biases(self) -> Sequence[Array]:
        return self.weights[2:4] if len(self.weights) >= 4 else ()

    @property
    def _projection(self) -> Array | None:
        return self.weights[-1] if len(self.weights) % 2 else None

    def forward(self, h: Array, c: Array, observed: Array | None, keep: bool) -> tuple[Array, Array, Array]:
        """The outputs and the last states. Each step starts from the op's own previous output, where that is
        `observed`, so that errors do not feed back and even a chaotic network is judged sharply.
        """
        run, last = self.run, h
        input_bias, hidden_bias = self._biases or (0.0, 0.0)
        from_input = run.stored(run.product(_rows(self.x), self.weights[0].T) + input_bias)
        from_input = from_input.reshape(*self.x.shape[:2], len(self.weights[0]))
        outputs = np.zeros((len(self.x), *h.shape))
        for t in range(len(self.x))[:: -1 if self.reverse else 1]:
            from_hidden = run.stored(run.product(h, self.weights[1].T) + hidden_bias)
            unprojected, new_c, gates = self._advance(from_input[t], from_hidden, h, c)
            if keep:
                self._steps[t] = _Step(h, c, gates, unprojected)
            new_h = (
                unprojected if self._projection is None else run.stored(run.product(unprojected, self._projection.T))
            )
            active = self.active[t]
            outputs[t], last, c = (
                np.where(active, new_h, 0.0),
                np.where(active, new_h, last),
                np.where(active, new_c, c),
            )
            h = last if observed is None else np.where(active, run.stored(observed[t]), h)
            if keep and observed is not None and self.cell is Cell.RELU:
                self._steps[t] = _Step(self._steps[t].h_before, c, [observed[t]], unprojected)
        return outputs, last, c

    def _advance(self, from_input: Array, from_hidden: Array, h: Array, c: Array) -> tuple[Array, Array, list[Array]]:
        run = self.run
        if self.cell is Cell.GRU:
            (input_r, input_z, input_n), (hidden_r, hidden_z, hidden_n) = (
                np.split(each, 3, -1) for each in (from_input, from_hidden)
            )
            r, z = run.activated(expit(input_r + hidden_r)), run.activated(expit(input_z + hidden_z))
            n = run.activated(np.tanh(run.rounded(input_n + r * hidden_n)))
            return run.stored(n + z * run.rounded(h - n)), c, [r, z, n, hidden_n]
        summed = run.rounded(from_input + from_hidden)
        if self.cell is not Cell.LSTM:
            new_h = run.activated(np.tanh(summed)) if self.cell is Cell.TANH else run.stored(np.maximum(summed, 0))
            return new_h, c, [new_h]
        parts = np.split(summed, 4, -1)
        parts = [function(part) for function, part in zip((expit, expit, np.tanh, expit), parts, strict=True)]
        i, f, g, o = run.activated(np.stack(parts))
        new_c = run.stored(run.rounded(f * c) + run.rounded(i * g))
        squashed = run.activated(np.tanh(new_c))
        return run.stored(o * squashed), new_c, [i, f, g, o, squashed]

    def backward(self, g: Array, dh: Array, dc: Array) -> tuple[Array, Array, Array, list[Array]]:
        """Gradients of the input, of both first states, and of the weights."""
        run, steps = self.run, [self._steps[t] for t in range(len(self.x))]
        d_input, d_hidden = np.zeros((2, *self.x.shape[:2], len(self.weights[0])))
        d_outputs = np.zeros(g.shape)
        for t in range(len(steps))[:: 1 if self.reverse else -1]:
            active = self.active[t]
            d_outputs[t] = d_new = np.where(active, run.stored(g[t] + dh), 0.0)
            if self._projection is not None:
                d_new = run.stored(run.product(d_new, self._projection))
            input_share, hidden_share, direct, new_dc = self._retreat(steps[t], d_new, dc)
            d_input[t], d_hidden[t] = np.where(active, input_share, 0.0), np.where(active, hidden_share, 0.0)
            dh = np.where(active, run.stored(run.product(d_hidden[t], self.weights[1]) + direct), dh)
            dc = np.where(active, new_dc, dc)
        d_input, d_hidden = _rows(d_input), _rows(d_hidden)
        pairs = [(d_input, self.x), (d_hidden, np.stack([step.h_before for step in steps]))]
        gradients = [run.product(d.T, _rows(x)) for d, x in pairs]
        gradients += [run.total(d.T)[:, 0] for d, _ in pairs if self._biases]
        if self._projection is not None:
            gradients.append(run.product(_rows(d_outputs).T, np.concatenate([step.unprojected for step in steps])))
        dx = run.stored(run.product(d_input, self.weights[0])).reshape(self.x.shape)
        return dx, dh, dc, [run.stored(gradient) for gradient in gradients]

    def _retreat(self, step: _Step, dh: Array, dc: Array) -> tuple[Array, Array, Array | float, Array]:
        """Gradients of the two products, of the earlier h where it bypasses them, and of the earlier c."""
        run = self.run
        if self.cell is Cell.GRU:
            r, z, n, hidden_n = step.gates
            dn = run.stored(dh * (1 - z) * (1 - run.rounded(n * n)))
            dr, dz = run.stored(dn * hidden_n * r * (1 - r)), run.stored(dh * (step.h_before - n) * z * (1 - z))
            return np.hstack([dr, dz, dn]), np.hstack([dr, dz, run.stored(dn * r)]), run.rounded(dh * z), dc
        if self.cell is not Cell.LSTM:
            (h,) = step.gates
            d = run.stored(dh * (1 - run.rounded(h * h))) if self.cell is Cell.TANH else np.where(h <= 0, 0.0, dh)
            return d, d, 0.0, dc
        i, f, g, o, squashed = step.gates
        dc = run.rounded(dc + dh * o * (1 - run.rounded(squashed * squashed)))
        parts = (
            dc * g * i * (1 - i),
            dc * step.c_before * f * (1 - f),
            dc * i * (1 - g * g),
            dh * squashed * o * (1 - o),
        )
        d = run.stored(run.rounded(np.hstack(parts)))
        return d, d, 0.0, run.stored(dc * f)


def _rows(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1], x.shape[2])


@dataclass(frozen=True)
class Network:
    """One call's inputs. States and weights have an entry for each direction of each layer."""

    cell: Cell
    x: Array
    active: Array
    h: Array
    c: Array
    weights: Sequence[Sequence[Array]]
    directions: tuple[bool, ...]  # whether each runs in reverse
    observed: Array | None  # the op's own output

    def forward(self, run: JitteredRun, passes: list[Pass] | None = None) -> list[Array]:
        x, count, states = self.x, len(self.directions), []
        for first in range(0, len(self.weights), count):
            is_last, outputs = first + count == len(self.weights), []
            for side, reverse in enumerate(self.directions):
                at = first + side
                observed = np.split(self.observed, count, -1)[side] if is_last and self.observed is not None else None
                each = Pass(run, self.cell, self.weights[at], x, self.active, reverse)
                output, *last = each.forward(self.h[at], self.c[at], observed, keep=passes is not None)
                outputs.append(output)
                states.append(last)
                if passes is not None:
                    passes.append(each)
            x = np.concatenate(outputs, -1)
        return [x, *(np.stack(state) for state in zip(*states, strict=True))]

    def backward(self, run: JitteredRun, g: Array, dh: Array, dc: Array) -> list[Array]:
        """Gradients of the input, both first states and every weight."""
        passes: list[Pass] = []
        self.forward(run, passes)
        count, dh, dc = len(self.directions), dh.copy(), dc.copy()
        gradients: dict[int, list[Array]] = {}
        for first in reversed(range(0, len(passes), count)):
            shares = []
            for at, part in enumerate(np.split(g, count, -1), first):
                dx, dh[at], dc[at], gradients[at] = passes[at].backward(part, dh[at], dc[at])
                shares.append(dx)
            g = run.rounded(np.sum(shares, 0))
        return [g, dh, dc, *(gradient for at in range(len(passes)) for gradient in gradients[at])]
