"""The private interfaces of back ends that need starting, or that compute lazily."""

from __future__ import annotations

import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial, wraps
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from ulprit.frontends.torch.runtime.schema import ADDRESSES_STORAGE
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
# What computes them past the dispatcher, and whether that ends a step. Printing switches every mode off.
_COMPUTING = (
    ("torch", "_C._lazy", "_mark_step", True),
    ("torch", "_tensor_str", "_str", False),
    ("torch_xla", "_XLAC", "_xla_step_marker", True),
    ("torch_xla", "_XLAC", "_xla_sync_multi", False),
    ("torch_xla", "_XLAC", "_xla_get_cpu_tensors", False),
)
_XLA_TRACERS = (
    *("torch_xla._dynamo", "torch_xla.stablehlo", "torch_xla.core.xla_builder"),
    *(f"torch_xla.experimental.{each}" for each in ("scan", "assume_pure", "fori_loop", "gradient_accumulation")),
)
_XLA_NARROWING = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
_IS_COMPUTED = re.compile(r"^IR: (None|.* xla::device_data)", re.MULTILINE)
_MOVES_NOTHING = re.compile(r"::(device_data|detach_copy|alias_copy)\(")
_MEMORY = re.compile(r"Data Handle: (\d+)")


def materialise(tensors: Iterable[torch.Tensor]) -> None:
    """A lazy tensor is a graph. Unless its value is kept, each later read runs that again, random draws and all."""
    pending = [each for each in tensors if each.device.type in keys.LAZY_DEVICES]
    if pending and pending[0].device.type == "lazy":
        _C._lazy._sync_multi(pending, [], wait=True, sync_ltc_data=True)
    elif pending and pending[0].device.type == "xla":  # Gaudi keeps every value as soon as one is read
        # With `sync_xla_data` it would give away the old buffer of a written tensor, which other graphs may still need.
        inspect.unwrap(_xla()._xla_sync_multi)(pending, [], wait=True, sync_xla_data=False)


def around_computing(around: Callable[[list[torch.Tensor] | None], AbstractContextManager[None]]) -> None:
    """When the program has lazy tensors computed past the dispatcher. `around` gets them, or None for a step's end."""

    def wrap(package: str, path: str, name: str, ends_a_step: bool) -> None:
        owner = attrgetter(path)(sys.modules[package])
        computing = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            given = args[0] if args else kwargs.get("tensors", ())
            with around(None if ends_a_step else [given] if isinstance(given, torch.Tensor) else list(given)):
                return computing(*args, **kwargs)

        setattr(owner, name, wraps(computing)(watched))

    for entrance in _COMPUTING:
        once_imported(entrance[0], partial(wrap, *entrance))


def _xla() -> Any:
    return sys.modules["torch_xla"]._XLAC


def with_its_index(device: torch.device) -> torch.device:
    """Where it has none, this thread's own."""
    if device.index is not None or device.type not in SYNCS:
        return device
    return torch.device(_xla()._xla_get_default_device() if device.type == "xla" else f"{device.type}:0")


def may_address_a_base(op: str, device: torch.device) -> bool:
    """On XLA a slice is a copy, but `as_strided` goes back to its base, which cannot be seen."""
    return device.type == "xla" and op in ADDRESSES_STORAGE


def against_any_check(device: torch.device) -> str | None:
    if device.type != "xla":
        return None
    if name := next(filter(_is_set, _XLA_NARROWING), None):
        return f"{name} keeps its tensors in a narrower dtype than they show: cast the model instead"
    if any(frame.f_globals.get("__name__", "").startswith(_XLA_TRACERS) for frame, _ in traceback.walk_stack(None)):
        return "torch_xla traces these ops into a function, as for scan, its GRU or openxla, so they have no values"
    return None


def against_single_ops(device: torch.device) -> str | None:
    """Why an op's result must not be computed by itself. An attempt would spoil it, or fix its sharding."""
    if device.type == "xla" and not _xla()._get_allow_execution():
        return "under full_graph=True no single op may be computed. --depth steps judges most"
    if device.type == "xla" and _is_set("XLA_USE_SPMD"):
        return "under SPMD no single op may be computed. --depth steps judges most"
    return None


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


def has_lost_its_values(tensor: torch.Tensor) -> bool:
    """XLA gives the memory of a tensor that has been written to its new value. Old views may still lead there."""
    if tensor.device.type != "xla" or not _xla()._is_placecholder(tensor):
        return False
    _xla()._xla_wait_device_ops([])
    return bool(_xla()._is_placecholder(tensor))


def is_readable(tensor: torch.Tensor) -> bool:
    if tensor.device.type != "xla":
        return True
    if has_lost_its_values(tensor) or "manual" in _xla()._get_xla_sharding_spec(tensor):
        return False
    return State.of(tensor).op is None or against_single_ops(tensor.device) is None


def awaits_ops_on_data(tensor: torch.Tensor) -> bool:
    """A constant, like what `empty` gives, is a graph too."""
    if tensor.device.type == "xla":
        graph = _xla()._get_xla_tensors_text([tensor]) if State.of(tensor).op else ""
    else:
        graph = "" if tensor.is_cpu else _C._lazy._get_tensors_text([torch._to_functional_tensor(unwrapped(tensor))])
    return "device_data" in graph and graph.count(" = ") > len(_MOVES_NOTHING.findall(graph))


class State(NamedTuple):
    """The last op of a tensor's graph, or its memory. torch_xla's own functions change them past the dispatcher."""

    op: str | None = None
    memory: str | None = None

    @staticmethod
    def of(tensor: torch.Tensor) -> State:
        if tensor.device.type != "xla":
            return State()
        if not _IS_COMPUTED.search(_xla()._get_xla_tensor_debug_info(tensor)):
            return State(op=_xla()._unique_id_for_ir_and_data(tensor))
        found = not has_lost_its_values(tensor) and _MEMORY.search(_xla()._get_xla_tensor_debug_info(tensor))
        return State(memory=found[1] if found else None)

    def shows_a_write_since(self, before: State) -> bool:
        if self.op is not None:
            return self.op != before.op
        return None not in (self.memory, before.memory) and self.memory != before.memory


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """A new lazy tensor as the ops that take it will get it: without the wrapper that tracks its views."""
    return torch._from_functional_tensor(tensor) if torch._is_functional_tensor(tensor) else tensor
