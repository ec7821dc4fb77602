"""Plain data as JSON, with its arrays in a second file. Reading makes only the types that are named here."""

from __future__ import annotations

import math
from collections import namedtuple
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import xxhash

from ulprit.containment.files import AppendedFile
from ulprit.judging.graph import Value, View
from ulprit.judging.shadow.recording import Note, Place, Result
from ulprit.numerics.formats import Array, DType
from ulprit.report.findings import Where

BEGINNING = b"ulprit shadow\n"
ALIGNMENT, PIECE = 64, 2**24  # chosen: bytes: where arrays begin, and how many are written at a time
RECORDS: dict[str, Any] = {each.__name__: each for each in (Value, View, Note, Place, Result, Where)}
COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "dict": dict}


@dataclass(frozen=True)
class Written:
    """An array in the file."""

    offset: int
    shape: tuple[int, ...]
    dtype: str


class Encoder:
    def __init__(self, path: Path) -> None:
        self._file, self._hash, self.size = AppendedFile(path), xxhash.xxh3_64(), 0
        self.places: dict[Place, int] = {}  # each is stored once
        self._append(BEGINNING)

    def _append(self, data: bytes) -> None:
        self._file.append(data)
        self._hash.update(data)
        self.size += len(data)

    def written(self, array: Array) -> Written:
        self._append(bytes(-self.size % ALIGNMENT))
        offset, flat = self.size, np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, flat.size, PIECE):
            self._append(flat[start : start + PIECE].tobytes())
        return Written(offset, array.shape, array.dtype.name)

    def close(self) -> str:
        """Returns the checksum."""
        self._file.close()
        return self._hash.hexdigest()

    def __call__(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return {"array" if isinstance(value, np.ndarray) else "scalar": _items(self.written(np.asarray(value)))}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, list):
            return list(map(self, value))
        if isinstance(value, Place):
            return {"place": self.places.setdefault(value, len(self.places))}
        tag, items = _taken_apart(value)
        return {tag: items if isinstance(value, Written) else self(items)}

    def of_places(self) -> list[Any]:
        return [self(_items(each)) for each in self.places]


def _items(record: Any) -> list[Any]:
    return [getattr(record, each.name) for each in fields(record)]


def _taken_apart(value: Any) -> tuple[str, list[Any]]:
    if isinstance(value, Written) or type(value) in RECORDS.values():
        return "array" if isinstance(value, Written) else type(value).__name__, _items(value)
    if isinstance(value, np.dtype):
        return "dtype", [value.name]
    if isinstance(value, complex):
        return "complex", [value.real, value.imag]
    if isinstance(value, SimpleNamespace):
        return "attributes", [vars(value)]
    if isinstance(value, dict):
        return "dict", [list(each) for each in value.items()]
    if isinstance(value, tuple | set):
        names = getattr(value, "_fields", None)
        return ("named", [names, list(value)]) if names else ("set" if isinstance(value, set) else "tuple", list(value))
    raise TypeError(f"a {type(value).__name__} cannot be stored")


class Decoder:
    """For `json.loads`, as its `object_hook`. The places come first. Raises ValueError and its likes on damage."""

    def __init__(self, path: Path, checksum: str) -> None:
        self._memory = np.asarray(np.memmap(path, np.uint8, "c"))
        self.places: list[Place] = []
        if xxhash.xxh3_64_hexdigest(self._memory.data) != checksum:
            raise ValueError(f"{path.name} is not the file that was written with it")

    def __call__(self, tagged: dict[str, Any]) -> Any:
        [(tag, items)] = tagged.items()
        if tag in RECORDS or tag == "complex":
            return RECORDS.get(tag, complex)(*items)
        if tag in ("array", "scalar"):
            (offset, shape, _), dtype = items, _dtype(items[2])
            array = self._memory[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
            return array if tag == "array" else array[()]
        if tag == "named":
            return _named(items[0])(*items[1])
        if tag == "attributes":
            return SimpleNamespace(**items[0])
        return self.places[items] if tag == "place" else _dtype(*items) if tag == "dtype" else COLLECTIONS[tag](items)


@cache
def _named(names: tuple[str, ...]) -> Any:
    return namedtuple("Named", names)


def _dtype(name: str) -> DType:
    dtype: DType = np.dtype(getattr(ml_dtypes, name) if name.startswith(("bfloat", "float8")) else name)
    if dtype.hasobject:
        raise ValueError("it has an array of objects")
    return dtype
