"""What a module remembers of its calls, so that trials on made-up inputs leave no trace in it."""

from __future__ import annotations

from typing import Any, TypeGuard

import torch

from ulprit.pytorch.tensors import is_dense


class ModuleState:
    """Its own attributes and buffers. They go back together, since one may describe the other, as in a cache.

    Objects of other classes are not looked into. A lazy module stays as its first call has made it.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        attributes = vars(module)
        containers = [attributes, *(each for each in attributes.values() if isinstance(each, dict | list | set))]
        tensors = [each for each in (*attributes.values(), *module._buffers.values()) if _has_values(each)]
        is_lazy = isinstance(module, torch.nn.modules.lazy.LazyModuleMixin)
        self._containers: list[tuple[Any, Any]] = [] if is_lazy else [(each, each.copy()) for each in containers]
        self._tensors = [(each, each.detach().clone()) for each in tensors]

    def restore(self) -> None:
        for container, contents in self._containers:
            if isinstance(container, list):
                container[:] = contents
                continue
            for key in [each for each in container if each not in contents]:
                container.pop(key) if isinstance(container, dict) else container.remove(key)
            container.update(contents)
        for tensor, values in self._tensors:
            if tensor.shape == values.shape and not torch.equal(tensor, values):
                tensor.data.copy_(values)


def _has_values(value: Any) -> TypeGuard[torch.Tensor]:
    is_tensor = isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
    return is_tensor and is_dense(value) and not value.is_meta
