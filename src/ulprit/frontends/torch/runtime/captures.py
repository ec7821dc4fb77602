"""Device graphs that any thread is capturing. A read of the device breaks a capture, even from another thread."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

GRAPH_CLASSES = {"cuda": "CUDAGraph", "xpu": "XPUGraph"}

_under_way: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


def is_under_way(device_type: str) -> bool:
    return bool(_under_way) and device_type in list(_under_way.values())


def follow(graph_class: Any, device_type: str, between_checks: Callable[[], AbstractContextManager[Any]]) -> None:
    begin, end = graph_class.capture_begin, graph_class.capture_end

    @wraps(begin)
    def capture_begin(graph: object, *args: Any, **kwargs: Any) -> None:
        with between_checks():
            begin(graph, *args, **kwargs)
            _under_way[graph] = device_type

    @wraps(end)
    def capture_end(graph: object, *args: Any, **kwargs: Any) -> None:
        try:
            end(graph, *args, **kwargs)
        finally:
            _under_way.pop(graph, None)

    graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end
