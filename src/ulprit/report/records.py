"""Dataclasses from JSON, with every type checked: a saved report may have been edited or cut."""

from __future__ import annotations

import dataclasses
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

Record = TypeVar("Record")

_fields_of = cache(get_type_hints)


def from_json(kind: type[Record], data: object, place: str = "") -> Record:
    """Unknown fields are passed over, since later releases may add some. Raises ValueError, naming the place."""
    record: Record = _converted(kind, data, place)
    return record


def _converted(kind: Any, data: Any, place: str) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if data is None and NoneType in parts else _converted(parts[0], data, place)
    if origin is list and isinstance(data, list):
        return [_converted(parts[0], item, f"{place}[{at}]") for at, item in enumerate(data)]
    if origin is tuple and isinstance(data, list) and len(data) == len(parts):
        return tuple(_converted(part, item, place) for part, item in zip(parts, data, strict=True))
    if origin is dict and isinstance(data, dict):
        return {name: _converted(parts[1], item, f"{place}.{name}") for name, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _record(kind, data, place)
    if origin is None and isinstance(kind, type) and issubclass(kind, Enum) and data in list(kind):
        return kind(data)
    if kind is Any or type(data) is kind or (kind is float and type(data) is int):
        return data
    raise ValueError(f"{place.lstrip('.') or 'it'} cannot be {data!r:.40}")


def _record(kind: Any, data: dict[str, Any], place: str) -> Any:
    for field in dataclasses.fields(kind):
        if field.name not in data and field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{f'{place}.{field.name}'.lstrip('.')} is missing")
    known = {name: part for name, part in _fields_of(kind).items() if name in data}
    return kind(**{name: _converted(part, data[name], f"{place}.{name}") for name, part in known.items()})
