"""What a call may change in a module without writing any memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.tensors import is_dense


@contextmanager
def keeping_attributes(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Names that are bound anew, containers that grow, and a weight's `data`. A lazy module is meant to change."""
    parts = [each for module in modules for each in module.modules()]
    parts = [each for each in parts if not any(map(torch.nn.parameter.is_lazy, each.parameters(recurse=False)))]
    owned = [each for part in parts for each in (vars(part), *vars(part).values())]
    containers: list[tuple[Any, Any]] = [
        (each, _contents(each)) for each in owned if isinstance(each, dict | list | set)
    ]
    tensors = (each for part in parts for each in (*part.parameters(recurse=False), *part.buffers(recurse=False)))
    with hooks.unobserved():
        data = [
            (each, each.data) for each in tensors if type(each) in (torch.Tensor, torch.nn.Parameter) and is_dense(each)
        ]
    try:
        yield
    finally:
        for container, before in (each for each in containers if not _are_the_same(_contents(each[0]), each[1])):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(_as_items(container, before))
        with hooks.unobserved():
            for tensor, values in data:
                if (hooks.storage_key(tensor), tensor.shape) != (hooks.storage_key(values), values.shape):
                    tensor.data = values


def _contents(container: Any) -> list[Any]:
    return [each for item in container.items() for each in item] if isinstance(container, dict) else list(container)


def _as_items(container: Any, contents: list[Any]) -> Any:
    return dict(zip(contents[::2], contents[1::2], strict=True)) if isinstance(container, dict) else contents


def _are_the_same(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))
