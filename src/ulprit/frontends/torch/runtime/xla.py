"""What torch_xla's private interfaces say of a tensor or a mode. On other devices nothing is amiss."""

from __future__ import annotations

import os
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

_TRACERS = (
    *("torch_xla._dynamo", "torch_xla.stablehlo", "torch_xla.core.xla_builder"),
    *(f"torch_xla.experimental.{each}" for each in ("scan", "assume_pure", "fori_loop", "gradient_accumulation")),
)
AFTER_ABS = "it follows the abs of a complex tensor, whose dtype torch_xla gets wrong. Call .float() right after it"
_NARROWING = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
_IS_COMPUTED = re.compile(r"^IR: (None|.* xla::device_data)", re.MULTILINE)
_IN_AUTOGRAD = re.compile(r"^IR: .*?::((einsum|max_pool3d)\w*),", re.MULTILINE)
_MEMORY = re.compile(r"Data Handle: (\d+)")


def native() -> Any:
    return sys.modules["torch_xla"]._XLAC


def against_the_op(op: str, device: torch.device) -> str | None:
    if device.type == "xla" and op in ("as_strided", "as_strided_copy"):
        return "as_strided counts from a view's base, and neither that nor the view's own strides can be seen"
    return None


def against_any_check(device: torch.device) -> str | None:
    if device.type != "xla":
        return None
    if name := next(filter(_is_set, _NARROWING), None):
        return f"{name} keeps its tensors in a narrower dtype than they show: cast the model instead"
    if any(frame.f_globals.get("__name__", "").startswith(_TRACERS) for frame, _ in traceback.walk_stack(None)):
        return "torch_xla traces these ops into a function, as for scan, its GRU or openxla, so they have no values"
    return None


def against_single_ops(device: torch.device) -> str | None:
    """Why an op's result must not be computed by itself. An attempt would spoil it, or fix its sharding."""
    if device.type == "xla" and not native()._get_allow_execution():
        return "under full_graph=True no single op may be computed. --depth steps judges most"
    if device.type == "xla" and _is_set("XLA_USE_SPMD"):
        return "under SPMD no single op may be computed. --depth steps judges most"
    return None


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


def is_mislabelled(tensor: torch.Tensor) -> bool:
    """It calls the `abs` of complex numbers complex, and infers what follows from that. Once computed, that fails."""
    return tensor.is_complex() and _is_pending(tensor) and _has_a_complex_abs(tensor)


def _is_pending(tensor: torch.Tensor) -> bool:
    return State.of(tensor).op is not None


def _has_a_complex_abs(tensor: torch.Tensor) -> bool:
    return bool(re.search(r"= c\d+\S* aten::abs\(", native()._get_xla_tensors_text([tensor])))


class ComplexLabels:
    """Finds the inputs whose dtype it has got wrong.

    That takes the text of a tensor's whole graph. So it waits for a complex tensor, and passes an answer on.
    """

    def __init__(self) -> None:
        self._has_met_one, self._after_abs = False, set[int]()

    def note(self, inputs: Iterable[torch.Tensor]) -> None:
        self._has_met_one = self._has_met_one or any(each.is_complex() for each in inputs)

    def against(self, inputs: Iterable[torch.Tensor]) -> str | None:
        for each in (each for each in inputs if each.device.type == "xla"):
            number = native()._xla_get_tensor_id(each)
            if self._has_met_one and _is_pending(each) and (number in self._after_abs or _has_a_complex_abs(each)):
                return AFTER_ABS
            self._after_abs.discard(number)
            if not each.is_complex() and "XLA Shape: c" in native()._get_xla_tensor_debug_info(each):
                return "torch_xla calls one of its complex inputs real, as after a division, so that cannot be read"
        return None

    def put_right_by(self, op: str, obstacle: str, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Those results of an unchecked op that can be computed now: a cast to a real dtype ends the mistake."""
        own = [each for each in results if each.device.type == "xla" and obstacle == AFTER_ABS]
        if op == "_to_copy" and not any(each.is_complex() for each in own):
            return own
        self._after_abs.update(map(native()._xla_get_tensor_id, own))
        return []


def unseen_maker(tensor: torch.Tensor) -> str | None:
    """Some ops are computed in torch_xla's autograd kernels, forward and backward, where no mode sees them."""
    found = tensor.device.type == "xla" and _IN_AUTOGRAD.search(native()._get_xla_tensor_debug_info(tensor))
    return f"aten.{found[1]}.default" if found else None


def wait_for_steps(device: torch.device) -> None:
    """While one runs, a tensor may still show memory that is about to be given away."""
    if device.type == "xla":
        native()._xla_wait_device_ops(native()._xla_real_devices([str(device)]))  # another may be waiting for this


def has_lost_its_values(tensor: torch.Tensor) -> bool:
    """XLA gives the memory of a tensor that has been written to its new value. Old views may still lead there."""
    if tensor.device.type != "xla" or not native()._is_placecholder(tensor):
        return False
    wait_for_steps(tensor.device)
    return bool(native()._is_placecholder(tensor))


def is_readable(tensor: torch.Tensor) -> bool:
    if tensor.device.type != "xla":
        return True
    if has_lost_its_values(tensor) or "manual" in native()._get_xla_sharding_spec(tensor):
        return False
    return State.of(tensor).op is None or against_single_ops(tensor.device) is None


class State(NamedTuple):
    """The last op of a tensor's graph, or its memory. torch_xla's own functions change them past the dispatcher."""

    op: str | None = None
    memory: str | None = None

    @staticmethod
    def of(tensor: torch.Tensor) -> State:
        if tensor.device.type != "xla":
            return State()
        if not _IS_COMPUTED.search(native()._get_xla_tensor_debug_info(tensor)):
            return State(op=native()._unique_id_for_ir_and_data(tensor))
        found = not has_lost_its_values(tensor) and _MEMORY.search(native()._get_xla_tensor_debug_info(tensor))
        return State(memory=found[1] if found else None)

    def shows_a_write_since(self, before: State) -> bool:
        if self.op is not None:
            return self.op != before.op
        return None not in (self.memory, before.memory) and self.memory != before.memory
