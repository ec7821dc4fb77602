"""A PyTorch device for the probe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ulprit.frontends.torch.runtime import devices
from ulprit.frontends.torch.runtime.environment import describe_environment
from ulprit.frontends.torch.runtime.host_state import HostState
from ulprit.frontends.torch.runtime.tensors import read, to_tensor
from ulprit.numerics.formats import Array
from ulprit.session.device import Change, LackingError


def _targets(x: torch.Tensor) -> torch.Tensor:
    return (torch.arange(len(x), device="cpu") % 4).to(x.device)


def _weight_gradient(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    gradient: torch.Tensor = functional.grad.conv2d_weight(x, weight.shape, x, padding=1)  # type: ignore[attr-defined]
    return gradient


def _float8_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """It takes the second factor by columns."""
    one = torch.ones((), dtype=torch.float32, device="cpu").to(a.device)
    product: torch.Tensor = torch.ops.aten._scaled_mm(a, b.T.contiguous().T, one, one, None, None, torch.float32)
    return product


OPS: dict[str, Callable[..., torch.Tensor]] = {
    "multiply_add": torch.addcmul,
    "scaled_add": lambda c, a, b: torch.add(c, a, alpha=b[0].item()),
    "float8_matmul": _float8_product,
    "convolution": functional.conv2d,
    "convolution_backward": _weight_gradient,
    "sum": lambda x: x.sum(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[-1:]),
    "index_add": lambda x: x[:4].index_add(0, _targets(x), x),
    "scatter_add": lambda x: x[:4].scatter_add(0, _targets(x)[:, None].expand(x.shape), x),
    "gelu": functional.gelu,
    "silu": functional.silu,
}


class Probed:
    """Its ops run under the rounding mode and the flushing that this thread has now."""

    compiles = False

    def __init__(self, name: str | None) -> None:
        self._device, self._host = devices.named(name), HostState.current()
        self.name = str(self._device)
        self.variations: tuple[Change, ...] = (Change.LAYOUT, Change.THREAD_COUNT)[
            : 2 if self._device.type == "cpu" else 1
        ]

    def own_arithmetic(self) -> Any:
        return self._host.set_aside()

    def compute(self, op: str, *arrays: Array, variation: Change | None = None) -> Array:
        threads = torch.get_num_threads()
        try:
            tensors = [to_tensor(each).to(self._device) for each in arrays]
            if variation is Change.LAYOUT:
                tensors = [each.movedim(1, -1 if each.ndim > 2 else 0) for each in tensors]
                tensors = [each.contiguous().movedim(-1 if each.ndim > 2 else 0, 1) for each in tensors]
            with self._host.restored(), torch.no_grad():
                if variation is Change.THREAD_COUNT:
                    torch.set_num_threads(1 if threads > 1 else 2)
                result = (OPS.get(op) or getattr(torch, op))(*tensors)
            return np.array(read(result, keep=False))
        except (RuntimeError, TypeError) as error:
            raise LackingError from error
        finally:
            if variation is Change.THREAD_COUNT:
                torch.set_num_threads(threads)

    def environment(self) -> dict[str, Any]:
        return describe_environment(dict.fromkeys([devices.HOST, self._device]))
