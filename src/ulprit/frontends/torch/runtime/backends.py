"""The private interfaces of back ends that need starting, or that compute lazily."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from ulprit.frontends.torch.runtime.transparency import keys
from ulprit.session.blind_spots import once_imported

_C: Any = torch._C
ACTIVATIONS = {
    "lazy": [
        "import torch._lazy.ts_backend",
        'torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "Lazy") or torch._lazy.ts_backend.init()',
    ],
    "xla": ["import torch_xla"],
    "jax": ["import torchax", "torchax.default_env().enabled or torchax.enable_globally()"],
}
# By device: the code that computes a list of lazy tensors in one graph, and what ends a step.
SYNCS = {
    "lazy": "torch._C._lazy._sync_multi([{}], [])",
    "xla": "torch_xla._XLAC._xla_sync_multi([{}], [], sync_xla_data=False)",
}
_STEP_ENDS = {"torch": ("_C._lazy", "_mark_step"), "torch_xla": ("_XLAC", "_xla_step_marker")}


def materialise(tensors: Iterable[torch.Tensor]) -> None:
    """A lazy tensor is a graph. Unless its value is kept, each later read runs that again, random draws and all."""
    pending = [each for each in tensors if each.device.type in keys.LAZY_DEVICES]
    if pending and pending[0].device.type == "lazy":
        _C._lazy._sync_multi(pending, [], wait=True, sync_ltc_data=True)
    elif pending and pending[0].device.type == "xla":  # Gaudi keeps every value as soon as one is read
        # With `sync_xla_data` it would give away the old buffer of a written tensor, which other graphs may still need.
        sys.modules["torch_xla"]._XLAC._xla_sync_multi(pending, [], wait=True, sync_xla_data=False)


def after_each_step(action: Callable[[], None]) -> None:
    """When the program has had all of its lazy tensors computed."""

    def wrap(package: str) -> None:
        path, name = _STEP_ENDS[package]
        owner = attrgetter(path)(sys.modules[package])
        ending = getattr(owner, name)

        def followed(*args: Any, **kwargs: Any) -> None:
            ending(*args, **kwargs)
            action()

        setattr(owner, name, followed)

    for package in _STEP_ENDS:
        once_imported(package, partial(wrap, package))


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """A new lazy tensor as the ops that take it will get it: without the wrapper that tracks its views."""
    return torch._from_functional_tensor(tensor) if torch._is_functional_tensor(tensor) else tensor
