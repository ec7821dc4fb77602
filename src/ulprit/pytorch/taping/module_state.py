"""Running statistics, which trials on made-up inputs must not stay in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ulprit.pytorch.tensors import is_dense


class ModuleState:
    """The buffers of a module and its parts.

    They are put back only if nothing else has changed. An attribute may describe them, as the length of a cache does,
    and a buffer may describe the parameters, as a flag that they are scaled does.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._rest = module, list(_rest_of(module))
        self._buffers = [
            (part, name, buffer, buffer.detach().clone())
            for part in module.modules()
            for name, buffer in part._buffers.items()
            if buffer is not None and _has_values(buffer)
        ]

    def restore(self) -> None:
        rest = list(_rest_of(self._module))
        if len(rest) != len(self._rest) or not all(map(_is_the_same, rest, self._rest)):
            return
        for part, name, buffer, values in self._buffers:
            part._buffers[name] = buffer
            if buffer.shape == values.shape and ((buffer != values) & ((buffer == buffer) | (values == values))).any():
                buffer.data.copy_(values)


def _rest_of(module: torch.nn.Module) -> Iterator[Any]:
    for part in module.modules():
        for value in vars(part).values():
            yield from (value, len(value) if isinstance(value, dict | list | set) else 0)
    for each in filter(_has_values, module.parameters()):
        yield from (each, each.data_ptr(), 0 if each.is_inference() else each._version)


def _is_the_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) is int and first == second)


def _has_values(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and is_dense(tensor) and not tensor.is_meta
