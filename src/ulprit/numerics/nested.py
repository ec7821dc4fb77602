"""Arguments that nest: in lists, tuples and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any


def leaves(kind: Any, value: Any) -> Iterator[Any]:
    """Those that are instances of `kind`."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(kind, item)
    elif isinstance(value, kind):
        yield value


def map_leaves(kind: Any, change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: map_leaves(kind, change, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return like(value, [map_leaves(kind, change, item) for item in value])
    return change(value) if isinstance(value, kind) else value


def like(sequence: Any, items: list[Any]) -> Any:
    """A list, tuple or named tuple of the same type."""
    return getattr(sequence, "_make", type(sequence))(items)
