"""Running statistics, which trials on made-up inputs must not stay in."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import torch

from ulprit.frontends.arrays import STATISTICS
from ulprit.frontends.torch.runtime.tensors import is_dense


class ModuleState:
    """The buffers of a module and its parts.

    Only the statistics of norms and observers are known to depend on nothing else, so only they are put back. Another
    buffer may be a cache whose length is kept elsewhere, or a flag that the parameters have been scaled.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._values = {path: buffer.detach().clone() for path, _, buffer in _buffers_of(module)}
        self._numbers = {path: _numbers_of(part) for path, part, _ in _buffers_of(module)}

    def restore(self) -> None:
        left = []
        for path, part, buffer in _buffers_of(self._module):
            if (values := self._values.get(path)) is not None and not _differ(buffer, values):
                continue
            if values is None or not _is_a_statistic(path, part) or _numbers_of(part) != self._numbers[path]:
                left.append(path)
            elif values.shape == buffer.shape:
                buffer.data.copy_(values)
            else:  # an observer learns the number of channels from its first input
                buffer.data = values
        if names := ", ".join(left):
            warnings.warn(f"ulprit's calls changed {names}, for good. Give it a copy of the module.", stacklevel=1)


def _buffers_of(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, torch.Tensor]]:
    for path, part in module.named_modules(prefix=type(module).__name__):
        for name, buffer in part.named_buffers(recurse=False):
            if not torch.nn.parameter.is_lazy(buffer) and is_dense(buffer) and not buffer.is_meta:
                yield f"{path}.{name}", part, buffer


def _numbers_of(part: torch.nn.Module) -> dict[str, float]:
    """A count or a flag that is kept in Python belongs with the statistics."""
    return {name: each for name, each in vars(part).items() if isinstance(each, int | float) and name != "training"}


def _is_a_statistic(path: str, part: torch.nn.Module) -> bool:
    return path.endswith(STATISTICS) or type(part).__module__.startswith("torch.ao.quantization.")


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return True
    return bool(((first != second) & ((first == first) | (second == second))).any())
