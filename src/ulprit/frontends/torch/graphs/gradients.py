"""The gradients by which a kernel or a compiled graph is judged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ulprit.frontends.upstream import Upstream


def gradients_of(results: Sequence[Any], leaves: list[torch.Tensor], upstream: Upstream) -> list[torch.Tensor]:
    places = [at for at, each in enumerate(results) if isinstance(each, torch.Tensor) and each.requires_grad]
    roots = [results[at] for at in places]
    above = [
        upstream.placed(torch.from_numpy(upstream.values(results[at].shape, at)).to(results[at]), at) for at in places
    ]
    found = torch.autograd.grad(roots, leaves, above, allow_unused=True) if roots and leaves else [None] * len(leaves)
    return [torch.zeros_like(leaf) if each is None else each for leaf, each in zip(leaves, found, strict=True)]
