"""The private interfaces of back ends that need starting, or that compute lazily."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial, wraps
from operator import attrgetter
from typing import Any

import torch

from ulprit.frontends.torch.runtime import xla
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
# By device: the code that computes a list of lazy tensors in one graph.
SYNCS = {
    "lazy": "torch._C._lazy._sync_multi([{}], [])",
    "xla": "torch_xla._XLAC._xla_sync_multi([{}], [], sync_xla_data=False)",
}
# What computes them past the dispatcher, and the device whose step that ends. Printing switches every mode off.
_COMPUTING = (
    ("torch", "_C._lazy", "_mark_step", "lazy"),
    ("torch", "_tensor_str", "_str", None),
    ("torch_xla", "_XLAC", "_xla_step_marker", "xla"),
    ("torch_xla", "_XLAC", "_xla_sync_multi", None),
    ("torch_xla", "_XLAC", "_xla_get_cpu_tensors", None),
)
_MOVES_NOTHING = re.compile(r"::(device_data|detach_copy|alias_copy)\(")


def materialise(tensors: Iterable[torch.Tensor]) -> None:
    """A lazy tensor is a graph. Unless its value is kept, each later read runs that again, random draws and all."""
    pending = [each for each in tensors if each.device.type in keys.LAZY_DEVICES and not xla.is_mislabelled(each)]
    if pending and pending[0].device.type == "lazy":
        _C._lazy._sync_multi(pending, [], wait=True, sync_ltc_data=True)
    elif pending and pending[0].device.type == "xla":  # Gaudi keeps every value as soon as one is read
        # With `sync_xla_data` it would give away the old buffer of a written tensor, which other graphs may still need.
        inspect.unwrap(xla.native()._xla_sync_multi)(pending, [], wait=True, sync_xla_data=False)


def fetched(tensor: torch.Tensor) -> torch.Tensor:
    materialise([tensor])
    return (tensor.clone() if xla.is_mislabelled(tensor) else tensor).to("cpu")


def around_computing(
    around: Callable[[set[torch.device], list[torch.Tensor] | None], AbstractContextManager[None]],
) -> None:
    """When the program has lazy tensors computed past the dispatcher. A step's end names a device and no tensors."""

    def wrap(package: str, path: str, name: str, ends: str | None) -> None:
        owner = attrgetter(path)(sys.modules[package])
        computing = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            given = args[0] if args else kwargs.get("tensors", ())
            tensors = None if ends else [given] if isinstance(given, torch.Tensor) else list(given)
            named = ends and torch.device(given if isinstance(given, str) and given.startswith(ends) else ends)
            with around({named} if named else {each.device for each in tensors or ()}, tensors):
                return computing(*args, **kwargs)

        setattr(owner, name, wraps(computing)(watched))

    for entrance in _COMPUTING:
        once_imported(entrance[0], partial(wrap, *entrance))


def with_its_index(device: torch.device) -> torch.device:
    """Where it has none, this thread's own."""
    if device.index is not None or device.type not in SYNCS:
        return device
    return torch.device(xla.native()._xla_get_default_device() if device.type == "xla" else f"{device.type}:0")


def awaits_ops_on_data(tensor: torch.Tensor) -> bool:
    """A constant, like what `empty` gives, is a graph too."""
    if tensor.device.type == "xla":
        graph = xla.native()._get_xla_tensors_text([tensor]) if xla.State.of(tensor).op else ""
    else:
        graph = "" if tensor.is_cpu else _C._lazy._get_tensors_text([torch._to_functional_tensor(unwrapped(tensor))])
    return "device_data" in graph and graph.count(" = ") > len(_MOVES_NOTHING.findall(graph))


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """A new lazy tensor as the ops that take it will get it: without the wrapper that tracks its views."""
    return torch._from_functional_tensor(tensor) if torch._is_functional_tensor(tensor) else tensor
