"""Sums, scans, sorts and searches."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ulprit.commands.qualify.worker.draw import Draw, Values
from ulprit.commands.qualify.worker.recipes.recipe import ALL_FLOATS, Recipe, Repeats


def _along(name: str, d: Draw, **options: Any) -> Any:
    """Along the long axis, which is the last or the first."""
    axis, op = d.in_turn(1, 1, 1, 1, 1, 0), getattr(torch.linalg if name == "vector_norm" else torch, name)
    return op(d.tensor(*d.rows()[:: 1 if axis else -1]), dim=axis, **options)


def _over_all(d: Draw) -> Any:
    x = d.tensor(d.length())
    return x.sum(), x.max(), x.argmax(), x.argmin(), x.median(), x.cumsum(0), torch.linalg.vector_norm(x)


def _search(d: Draw) -> Any:
    edges = d.constant(d.length(), values=Values.TIED).sort().values
    return torch.searchsorted(edges, d.constant(99, values=Values.TIED), right=d.in_turn(True, False))


def _distances(d: Draw) -> Any:
    width = d.length(1024)
    return torch.cdist(d.tensor(d.few(), width), d.tensor(d.few(), width), d.in_turn(2.0, 1.0))


RECIPES = [
    Recipe("sum", partial(_along, "sum"), ALL_FLOATS, repeats=Repeats.ON_INTEGERS, is_common=True),
    Recipe("whole", _over_all),
    *(Recipe(name, partial(_along, name)) for name in ["mean", "amax", "min", "argmax", "logsumexp", "cumsum"]),
    *(Recipe(name, partial(_along, name)) for name in ["cummax", "vector_norm", "median", "nansum"]),
    Recipe("var", lambda d: _along("var", d, correction=d.in_turn(1, 1, 0))),
    Recipe("cumprod", lambda d: (d.tensor(d.few(), d.length(32), values=Values.POSITIVE) + 0.5).cumprod(1)),
    Recipe("any", lambda d: (_along("any", d), _along("all", d), _along("sum", d)), ("bool",)),
    Recipe("sort", lambda d: _along("sort", d, stable=d.in_turn(True, False), descending=d.flag())),
    Recipe("topk", lambda d: (x := d.tensor(*d.rows())).topk(min(50, x.shape[1] // 4)), is_common=True),
    Recipe("kthvalue", lambda d: _along("kthvalue", d, k=5)),
    Recipe("searchsorted", _search),
    Recipe(
        "histc", lambda d: torch.histc(d.constant(d.length(), values=d.in_turn(Values.TIED, Values.NORMAL)), 11, -6, 5)
    ),
    Recipe("nonzero", lambda d: d.tensor(*d.rows(), values=Values.TIED).nonzero(), repeats=Repeats.ALWAYS),
    Recipe(
        "unique", lambda d: d.tensor(d.length(), values=Values.TIED).unique(return_inverse=True, return_counts=True)
    ),
    Recipe("bincount", lambda d: torch.bincount(d.indices(50, d.length())), ("int64",)),
    Recipe("cdist", _distances, ("float32",)),
]
