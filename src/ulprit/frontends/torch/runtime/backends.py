"""The private interfaces of back ends that need starting, or that compute lazily."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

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
_XLA_TRACERS = (
    *("torch_xla._dynamo", "torch_xla.stablehlo", "torch_xla.core.xla_builder"),
    *(f"torch_xla.experimental.{each}" for each in ("scan", "assume_pure", "fori_loop", "gradient_accumulation")),
)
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
        _xla()._xla_sync_multi(pending, [], wait=True, sync_xla_data=False)


def around_each_step(before: Callable[[], None], after: Callable[[], None]) -> None:
    """When the program has all of its lazy tensors computed. `before` also comes when it has only some computed."""

    def wrap(package: str, path: str, name: str, after: Callable[[], None]) -> None:
        owner = attrgetter(path)(sys.modules[package])
        ending = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> None:
            before()
            ending(*args, **kwargs)
            after()

        setattr(owner, name, watched)

    for package, (path, name) in _STEP_ENDS.items():
        once_imported(package, partial(wrap, package, path, name, after))
    once_imported("torch_xla", partial(wrap, "torch_xla", "_XLAC", "_xla_sync_multi", lambda: None))


def _xla() -> Any:
    return sys.modules["torch_xla"]._XLAC


def is_being_traced(device: torch.device) -> bool:
    """Whether torch_xla is making a function of the ops. Their tensors may have no values, and must stay graphs."""
    frames = traceback.walk_stack(None) if device.type == "xla" else ()
    return any(frame.f_globals.get("__name__", "").startswith(_XLA_TRACERS) for frame, _ in frames)


def may_compute(device: torch.device) -> bool:
    """`torch_xla.compile(full_graph=True)` forbids it, and an attempt would spoil the tensor."""
    return device.type != "xla" or bool(_xla()._get_allow_execution())


def has_lost_its_values(tensor: torch.Tensor) -> bool:
    """XLA gives the memory of a tensor that has been written to its new value. Old views may still lead there."""
    if tensor.device.type != "xla" or not _xla()._is_placecholder(tensor):
        return False
    _xla()._xla_wait_device_ops([])
    return bool(_xla()._is_placecholder(tensor))


def is_readable(tensor: torch.Tensor) -> bool:
    return not has_lost_its_values(tensor) and (may_compute(tensor.device) or State.of(tensor).op is None)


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
