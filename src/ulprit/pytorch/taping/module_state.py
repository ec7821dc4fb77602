"""Running statistics, which trials on made-up inputs must not stay in."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from ulprit.core.rule import NoJudgement
from ulprit.pytorch.tensors import is_dense, read

DEEPEST = 4  # containers within an attribute that are looked into
SUMMED = 4096  # elements of each parameter
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class ModuleState:
    """The buffers of a module and its parts.

    A norm's statistics depend on nothing else. The others are put back only if nothing else has changed: an
    attribute may describe them, as the length of a cache does, and a buffer may describe the parameters, as a flag
    that they are scaled does.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._buffers = {key: (buffer, buffer.detach().clone()) for key, buffer in _buffers_of(module)}
        self._rest = list(_rest_of(module)) if self._buffers else []

    def restore(self) -> None:
        rest = list(_rest_of(self._module)) if self._buffers else []
        is_unchanged = len(rest) == len(self._rest) and all(map(_is_the_same, rest, self._rest))
        is_unchanged &= dict(_buffers_of(self._module)).keys() == self._buffers.keys()
        parts = dict(self._module.named_modules())
        for (path, name), (buffer, values) in self._buffers.items():
            if path in parts and (is_unchanged or name in STATISTICS):
                parts[path]._buffers[name] = buffer
                if buffer.shape == values.shape and _differ(buffer, values):
                    buffer.data.copy_(values)
        left = (
            f"{path or type(self._module).__name__}.{name}"
            for (path, name), now in _buffers_of(self._module)
            if (path, name) not in self._buffers or _differ(now, self._buffers[path, name][1])
        )
        if names := ", ".join(left):
            warnings.warn(f"ulprit's calls changed {names}, and that cannot be undone. Give it a copy.", stacklevel=1)


def _buffers_of(module: torch.nn.Module) -> Iterator[tuple[tuple[str, str], torch.Tensor]]:
    for path, part in module.named_modules():
        for name, buffer in part._buffers.items():
            if buffer is not None and _has_values(buffer):
                yield (path, name), buffer


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return True
    return bool(((first != second) & ((first == first) | (second == second))).any())


def _rest_of(module: torch.nn.Module) -> Iterator[Any]:
    for part in module.modules():
        yield from _contents({name: value for name, value in vars(part).items() if name != "_buffers"}, DEEPEST)
    for each in filter(_has_values, module.parameters()):
        yield from (each, 0 if each.is_inference() else each._version, _checksum(each))


def _checksum(parameter: torch.Tensor) -> int | None:
    """Of its first elements. A write through `.data` leaves no other mark."""
    if type(values := parameter.data) is not torch.Tensor or not values.untyped_storage().size():
        return None
    try:
        return zlib.crc32(read(values.flatten()[:SUMMED], keep=False).tobytes())
    except NoJudgement:
        return None


def _contents(container: Any, depth: int) -> Iterator[Any]:
    for value in container.values() if isinstance(container, dict) else container:
        yield value
        if depth and isinstance(value, dict | list | set | tuple):
            yield from _contents(value, depth - 1)


def _is_the_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in (int, float, str) and first == second)


def _has_values(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and is_dense(tensor) and not tensor.is_meta
