"""Copies, gathers and scatters."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional as F

from ulprit.commands.qualify.worker.draw import Draw, Placing
from ulprit.commands.qualify.worker.recipes.recipe import ANY, Recipe, Repeats
from ulprit.frontends.torch.runtime.tensors import to_tensor


def _scatter(d: Draw) -> Any:
    rows = d.rows()
    return d.tensor(*rows).scatter(1, d.permutation(*rows), d.tensor(*rows))


def _colliding(d: Draw, op: str, *args: Any, **options: Any) -> Any:
    """Few targets, so that many updates meet in each."""
    length, targets = d.length(), d.in_turn(16, 50, 2)
    return getattr(d.tensor(targets), op)(0, d.indices(targets, length), d.tensor(length), *args, **options)


def _by_rows(d: Draw, op: str) -> Any:
    width, length = d.rows()
    index = d.indices(length, min(length, 200)) if op == "index_add" else d.permutation(length)[: min(length, 200)]
    return getattr(d.tensor(length, width), op)(0, index, d.tensor(len(index), width))


def _put(d: Draw) -> Any:
    width, length = d.rows()
    return d.target(length, width).index_put_([d.indices(length, 40)], d.tensor(40, width), accumulate=True)


def _words(d: Draw) -> tuple[torch.Tensor, torch.Tensor]:
    width, words = d.rows()
    return d.indices(words, 20, 5), d.tensor(words, width)


def _bags(d: Draw) -> Any:
    mode = d.in_turn("sum", "mean", "max")
    return F.embedding_bag(*_words(d), mode=mode, scale_grad_by_freq=mode != "max" and d.round % 2 == 0)


def _transfers(d: Draw) -> Any:
    host = to_tensor(d.values((d.few() * (1 if d.is_huge else 9), d.length()))).to(d.dtype)
    there = (host if d.scenario.layout is Placing.CONTIGUOUS else host.T).to(d.device, copy=True)
    return there, d.tensor(*d.rows()).to("cpu", copy=True)


def _fill(d: Draw) -> Any:
    return d.target(*d.rows()).fill_(1), d.target(d.length()).fill_(1), d.target(*d.rows()).zero_()


def _cat(d: Draw) -> Any:
    rows = d.rows()
    return torch.cat([d.tensor(*rows), d.tensor(*rows), d.tensor(*rows)], d.in_turn(0, 1))


RECIPES = [
    Recipe("scatter", _scatter, ANY, repeats=Repeats.ALWAYS, is_common=True),
    Recipe("gather", lambda d: (x := d.tensor(*d.rows())).gather(1, d.indices(x.shape[1], *x.shape)), ANY, True),
    Recipe("copy", lambda d: d.target(*(rows := d.rows())).copy_(d.tensor(*rows)), ANY, False, Repeats.ALWAYS, True),
    Recipe("cat", _cat, repeats=Repeats.ALWAYS, is_common=True),
    Recipe("transfer", _transfers, is_common=True),
    Recipe("cast", lambda d: d.tensor(*d.shape()).to(d.in_turn(torch.bfloat16, torch.float16, torch.float32))),
    Recipe("index_select", lambda d: (x := d.tensor(*d.rows()[::-1])).index_select(0, d.indices(len(x), 99))),
    Recipe("index", lambda d: (x := d.tensor(*d.rows()))[:, d.indices(x.shape[1], 99)], gradients=True),
    Recipe("index_add", lambda d: _by_rows(d, "index_add")),
    Recipe("index_copy", lambda d: _by_rows(d, "index_copy"), repeats=Repeats.ALWAYS),
    Recipe("index_put", _put),
    Recipe("scatter_add", lambda d: _colliding(d, "scatter_add")),
    Recipe(
        "scatter_reduce",
        lambda d: _colliding(d, "scatter_reduce", d.in_turn("mean", "amax", "sum"), include_self=d.round % 2 == 1),
    ),
    Recipe(
        "masked_fill", lambda d: (x := d.target(*d.rows())).masked_fill_(d.mask(*x.shape), -100), repeats=Repeats.ALWAYS
    ),
    Recipe(
        "masked_select", lambda d: (x := d.tensor(*d.rows())).masked_select(d.mask(*x.shape)), repeats=Repeats.ALWAYS
    ),
    Recipe(
        "where", lambda d: torch.where(d.mask(*(s := d.shape())), d.tensor(*s), d.tensor(*s)), repeats=Repeats.ALWAYS
    ),
    Recipe("fill", _fill, ANY),
    Recipe("roll", lambda d: d.tensor(*d.rows()).roll(d.one_of(1, -5, 64), d.in_turn(1, 0)), repeats=Repeats.ALWAYS),
    Recipe("flip", lambda d: d.tensor(*d.rows()).flip(d.in_turn(1, 0)), repeats=Repeats.ALWAYS),
    Recipe("repeat", lambda d: d.tensor(*d.shape()).repeat(1, 2), repeats=Repeats.ALWAYS),
    Recipe("triu", lambda d: d.in_turn(torch.triu, torch.tril)(d.tensor(*d.rows()), d.one_of(0, 1, -2))),
    Recipe("arange", lambda d: torch.arange(3, d.length(2000), 1.5, dtype=d.dtype, device=d.device)),
    Recipe("embedding", lambda d: F.embedding(*(own := _words(d)), d.in_turn(len(own[1]) - 1, None)), gradients=True),
    Recipe("embedding_bag", _bags, gradients=True),
]
