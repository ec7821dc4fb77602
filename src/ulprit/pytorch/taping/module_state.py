"""Running statistics, which trials on made-up inputs must not stay in."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase

from ulprit.pytorch.tensors import is_dense, read

DEEPEST = 4  # containers within an attribute that are looked into


class ModuleState:
    """The buffers of a module and its parts.

    Those of PyTorch's norms depend on nothing else. The others are put back only if nothing else has changed: an
    attribute may describe them, as the length of a cache does, and a buffer may describe the parameters, as a flag
    that they are scaled does.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._buffers = [
            (part, name, buffer, buffer.detach().clone())
            for part in module.modules()
            for name, buffer in part._buffers.items()
            if buffer is not None and _has_values(buffer)
        ]
        self._rest = list(_rest_of(module)) if self._buffers else []

    def restore(self) -> None:
        rest, left = list(_rest_of(self._module)) if self._buffers else [], []
        is_unchanged = len(rest) == len(self._rest) and all(map(_is_the_same, rest, self._rest))
        for part, name, buffer, values in self._buffers:
            if is_unchanged or isinstance(part, _NormBase):
                part._buffers[name] = buffer
                if buffer.shape == values.shape and _differ(buffer, values):
                    buffer.data.copy_(values)
            if (now := part._buffers.get(name)) is None or _differ(now, values):
                left.append(f"{type(part).__name__}.{name}")
        if left:
            names = ", ".join(dict.fromkeys(left))
            warnings.warn(f"ulprit's calls changed {names}, and that cannot be undone. Give it a copy.", stacklevel=1)


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return True
    return bool(((first != second) & ((first == first) | (second == second))).any())


def _rest_of(module: torch.nn.Module) -> Iterator[Any]:
    for part in module.modules():
        yield from _contents({name: value for name, value in vars(part).items() if name != "_buffers"}, DEEPEST)
    for each in filter(_has_values, module.parameters()):  # a write through `.data` leaves no other mark
        yield zlib.crc32(read(each.detach(), keep=False).tobytes()) if type(each) is torch.nn.Parameter else each


def _contents(container: Any, depth: int) -> Iterator[Any]:
    for value in container.values() if isinstance(container, dict) else container:
        yield value
        if depth and isinstance(value, dict | list | set | tuple):
            yield from _contents(value, depth - 1)


def _is_the_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in (int, float, str) and first == second)


def _has_values(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and is_dense(tensor) and not tensor.is_meta
