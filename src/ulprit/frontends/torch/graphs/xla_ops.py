"""References for the ops that torch_xla puts in the place of ATen's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten


def _max_pool2d_backward(
    gradient: torch.Tensor, x: torch.Tensor, size: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False
) -> Any:
    options = size, stride, padding, 1, ceil_mode
    return aten.max_pool2d_with_indices_backward(gradient, x, *options, aten.max_pool2d_with_indices(x, *options)[1])


REFERENCES: dict[str, Callable[..., Any]] = {
    "xla.max_pool2d_forward": aten.max_pool2d,
    "xla.max_pool2d_backward": _max_pool2d_backward,
}
