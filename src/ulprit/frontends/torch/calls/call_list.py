"""calls.jsonl: each different call of a run, described well enough for `ulprit qualify --from` to make it again."""

from __future__ import annotations

import json
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ulprit.frontends.torch.runtime import devices
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.signatures import signature_of
from ulprit.frontends.torch.runtime.tensors import dtype_name, read, tensors_in
from ulprit.numerics.formats import widen
from ulprit.report.folder import is_foreign

MOST_CALLS, MOST_TENSORS, SAMPLED = 2000, 16, 4096  # chosen: so that listing adds little to a run
LARGEST_READ = 2**20  # chosen: elements


class CallList:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._seen: set[Hashable] = set()

    def note(self, op: Op, arguments: dict[str, Any], device: torch.device) -> None:
        """A backward op needs what its forward op has saved, so it is replayed by way of that."""
        schema = describe_op(op)
        if len(self._seen) >= MOST_CALLS or schema.namespace != "aten" or "backward" in schema.base:
            return
        tensors, signature = list(tensors_in(arguments)), signature_of(op, arguments)
        if signature is None or signature in self._seen or len(tensors) > MOST_TENSORS or devices.is_capturing(device):
            return
        self._seen.add(signature)
        with suppress(Exception):  # the call is still checked, but cannot be replayed
            line = json.dumps({"op": schema.name, "arguments": _described(arguments, tensors, device)})
            self._file.parent.mkdir(exist_ok=True)
            if not is_foreign(self._file):
                with self._file.open("a" if len(self._seen) > 1 else "w") as file:
                    file.write(line + "\n")


def _described(value: Any, tensors: list[torch.Tensor], device: torch.device) -> Any:
    """Not a closure: one that calls itself is a cycle, which would keep the tensors alive."""
    if isinstance(value, dict):
        names = (name for name in value if name not in ("generator", "pin_memory"))
        return {name: _described(value[name], tensors, device) for name in names}
    if isinstance(value, list | tuple):
        return [_described(each, tensors, device) for each in value]
    if isinstance(value, torch.Tensor):
        same = next(at for at, each in enumerate(tensors) if each is value)
        return {"tensor": same, "is_on_host": value.device != device, **_tensor(value)}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"constant": str(value).removeprefix("torch.")}
    return {"device": value == device} if isinstance(value, torch.device) else value


def _tensor(tensor: torch.Tensor) -> dict[str, Any]:
    """Of the values only the range is kept, and for floats only two digits of it."""
    part = tensor
    while part.numel() > LARGEST_READ:
        part = part.narrow(axis := part.shape.index(max(part.shape)), 0, -(-part.shape[axis] // 2))
    values = read(part, keep=False)
    is_exact = values.dtype.kind in "biu"
    values = widen(values.ravel() if is_exact else values.flat[:: 1 + values.size // SAMPLED]).real
    finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    low, high = (int(each) if is_exact else float(f"{each:.2g}") for each in (finite.min(), finite.max()))
    return {
        "dtype": dtype_name(tensor.dtype),
        "shape": list(tensor.shape),
        "strides": list(tensor.stride()),
        "low": low,
        "high": high,
        "ascends": bool(is_exact and np.all(values[1:] >= values[:-1])),
        "has_gradient": tensor.requires_grad,
    }
