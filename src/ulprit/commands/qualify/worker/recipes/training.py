"""Losses, optimizers and random numbers."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from ulprit.commands.qualify.worker.draw import Draw, Values
from ulprit.commands.qualify.worker.recipes.recipe import Recipe

aten = torch.ops.aten


def _classify(d: Draw) -> Any:
    classes, samples = d.rows()
    weights, reduction = d.constant(classes, values=Values.POSITIVE), d.in_turn("mean", "sum", "sum", "none")
    return F.nll_loss(d.tensor(samples, classes), d.indices(classes, samples), weights, None, 0, None, reduction)


def _regress(d: Draw, name: str, **options: Any) -> Any:
    shape = d.shape()
    return getattr(F, name)(d.tensor(*shape), d.constant(*shape), reduction=d.in_turn("mean", "none"), **options)


def _binary(d: Draw, has_logits: bool) -> Any:
    shape = d.shape()
    targets, chances = d.constant(*shape, values=Values.POSITIVE), d.values(shape, Values.POSITIVE)
    if has_logits:
        return F.binary_cross_entropy_with_logits(d.tensor(*shape), targets, reduction=d.in_turn("none", "mean"))
    return F.binary_cross_entropy(d.tensor(*shape, values=d.in_turn(chances, chances.round())), targets)


def _transcribe(d: Draw) -> Any:
    frames = 24 + d.length(40)
    chances = d.tensor(frames, 3, 7, values=Values.NORMAL).log_softmax(2)
    return F.ctc_loss(chances, d.indices(7, 3, 9, low=1), [frames, frames - 9, 25], [9, 4, 7])  # type: ignore[arg-type]


def _state(d: Draw, *kinds: Values) -> list[list[torch.Tensor]]:
    sizes = d.length(), 7
    return [[d.constant(size, values=kind) for size in sizes] for kind in kinds]


def _adam(d: Draw) -> Any:
    state = _state(d, Values.NORMAL, Values.NORMAL, Values.NORMAL, Values.POSITIVE)
    steps = [d.place(np.asarray(4.0), torch.float32) for _ in range(2)]
    rates = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.5, "eps": 1e-8}
    op = d.in_turn(aten._fused_adamw_, aten._fused_adam_)
    return op(*state, [], steps, **rates, amsgrad=False, maximize=d.flag())


def _descend(d: Draw) -> Any:
    rates = {"weight_decay": 0.1, "momentum": 0.9, "lr": 0.25, "dampening": 0.0}
    state = _state(d, Values.NORMAL, Values.NORMAL, Values.NORMAL)
    return aten._fused_sgd_(*state, **rates, nesterov=d.flag(), maximize=False, is_first_step=False)


def _each(d: Draw) -> Any:
    weights, gradients, squares = _state(d, Values.NORMAL, Values.NORMAL, Values.POSITIVE)
    aten._foreach_lerp_(weights, gradients, 0.1)
    aten._foreach_addcdiv_(weights, gradients, squares, -0.1)
    return aten._foreach_norm(weights)


def _unscale(d: Draw) -> Any:
    [gradients] = _state(d, Values.NORMAL)
    gradients[d.in_turn(1, 0)][-1] = torch.inf
    found, scale = (d.constant(1, values=Values.POSITIVE, dtype=torch.float32) for _ in range(2))
    return aten._amp_foreach_non_finite_check_and_unscale_(gradients, found.zero_(), scale)


def _drawn(d: Draw, name: str, *args: Any) -> Any:
    return getattr(d.target(*d.shape(), values=Values.POSITIVE), name)(*args)


def _pick(d: Draw) -> Any:
    rows, length = 8 * d.few(), d.length(512)
    chances = d.values((rows, length), Values.POSITIVE) + 0.1
    chances[:, 10:] = 0
    return torch.multinomial(d.tensor(rows, length, values=chances), d.in_turn(1, 3), d.flag())


RECIPES = [
    Recipe("nll_loss", _classify, gradients=True),
    Recipe("mse_loss", partial(_regress, name="mse_loss"), gradients=True),
    Recipe("huber_loss", partial(_regress, name="huber_loss", delta=1.25), gradients=True),
    Recipe("smooth_l1_loss", partial(_regress, name="smooth_l1_loss", beta=0.5), gradients=True),
    Recipe("binary_cross_entropy", partial(_binary, has_logits=False), gradients=True),
    Recipe("binary_cross_entropy_with_logits", partial(_binary, has_logits=True)),
    Recipe("margin_loss", lambda d: F.multilabel_margin_loss(d.tensor(8, 6), d.indices(6, 8, 6, low=-1)), ("float32",)),
    Recipe("ctc_loss", _transcribe, ("float32",), gradients=True),
    Recipe("adam", _adam),
    Recipe("sgd", _descend),
    Recipe("foreach", _each),
    Recipe("unscale", _unscale),
    Recipe("uniform", lambda d: _drawn(d, "uniform_")),
    Recipe("normal", lambda d: _drawn(d, "normal_", 1, 0.8)),
    Recipe("bernoulli", lambda d: _drawn(d, "bernoulli_", 0.9)),
    Recipe("randint", lambda d: _drawn(d, "random_", 0, 10)),
    Recipe("dropout", lambda d: torch.native_dropout(d.tensor(*d.shape()), 0.1, True), gradients=True),
    Recipe("multinomial", _pick),
]
