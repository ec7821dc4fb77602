"""Device graphs that any thread is capturing. A read of the device breaks a capture, even from another thread."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch

_under_way: weakref.WeakSet[object] = weakref.WeakSet()


def is_under_way() -> bool:
    return bool(_under_way)


def graph_classes() -> list[Any]:
    """Those that this release has."""
    named = (torch.cuda, "CUDAGraph"), (torch.xpu, "XPUGraph"), (torch.accelerator, "Graph")
    return [getattr(*each) for each in named if hasattr(*each)]


def follow(graph_class: Any, between_checks: Callable[[], AbstractContextManager[Any]]) -> None:
    begin, end = graph_class.capture_begin, graph_class.capture_end

    @wraps(begin)
    def capture_begin(graph: object, *args: Any, **kwargs: Any) -> None:
        with between_checks():
            begin(graph, *args, **kwargs)
            _under_way.add(graph)

    @wraps(end)
    def capture_end(graph: object, *args: Any, **kwargs: Any) -> None:
        try:
            end(graph, *args, **kwargs)
        finally:
            _under_way.discard(graph)

    graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end
