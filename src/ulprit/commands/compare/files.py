"""Arrays from files. Nothing in a file is run, and no size that it claims is believed before it is checked."""

from __future__ import annotations

import importlib.util
import json
import math
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from ulprit.commands.compare import workspaces
from ulprit.commands.compare.reading import (
    DEEPEST,
    TEXT,
    Contents,
    UnreadableError,
    reading,
    require_size,
)
from ulprit.errors import UsageError
from ulprit.numerics.formats import Array, DType

_SAFETENSORS = {
    "F64": "f8",
    "F32": "f4",
    "F16": "f2",
    "C64": "c8",
    "BOOL": "?",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    **{f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
}


def contents_of(path: Path) -> Contents:
    readers = {".npy": _npy, ".npz": _npz, ".safetensors": _safetensors, ".mat": workspaces.mat_file}
    readers |= dict.fromkeys((".pt", ".pth", ".ckpt"), _pytorch) | dict.fromkeys(
        (".h5", ".hdf5", ".hdf"), workspaces.hdf5_file
    )
    suffix = path.suffix.lower()
    with reading(path):
        if not path.stat().st_size:
            raise UnreadableError("it is empty")
        if suffix in (".csv", ".tsv", ".txt", ".json"):
            raise UnreadableError(TEXT)
        if suffix in (".pkl", ".pickle"):
            raise UnreadableError("a pickle can run code, so it is never opened. Save the array with numpy.save")
        if suffix not in readers:
            raise UnreadableError(
                f"it is none of {', '.join(readers)}. For raw binary, write {path.name}:float32,64x32"
            )
        return readers[suffix](path)


def _checked_npy(file: IO[bytes], length: int) -> None:
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise UnreadableError("it holds pickled objects, which are never opened. Save a plain numeric array")
    require_size(shape, dtype.itemsize)
    if math.prod(shape) * dtype.itemsize > length - file.tell():
        raise EOFError(f"its header claims {dtype}{list(shape)}")


def _npy(path: Path) -> Contents:
    with path.open("rb") as file:
        _checked_npy(file, path.stat().st_size)
    return {"": partial(np.load, path, mmap_mode="r")}


def _npz(path: Path) -> Contents:
    archive = zipfile.ZipFile(path)

    def member(info: zipfile.ZipInfo) -> Array:
        with archive.open(info) as file:
            _checked_npy(file, info.file_size)
            file.seek(0)
            return np.lib.format.read_array(file)

    return {each.filename.removesuffix(".npy"): partial(member, each) for each in archive.infolist()}


def _safetensors(path: Path) -> Contents:
    data = np.memmap(path, mode="r")
    start = 8 + int(data[:8].view("<u8")[0])
    if start > min(data.size, 2**27):
        raise UnreadableError("it is truncated, or its header claims more than the limit of 128 MiB")

    def tensor(entry: dict[str, Any]) -> Array:
        if entry["dtype"] not in _SAFETENSORS:
            raise UnreadableError(f"its type {entry['dtype']!r:.20} is not supported")
        dtype, (first, last) = np.dtype(_SAFETENSORS[entry["dtype"]]), entry["data_offsets"]
        require_size(entry["shape"], dtype.itemsize)
        return np.asarray(data[start + first : start + last].view(dtype).reshape(entry["shape"]))

    header = json.loads(data[8:start].tobytes())
    return {name: partial(tensor, entry) for name, entry in header.items() if name != "__metadata__"}


def _pytorch(path: Path) -> Contents:
    if importlib.util.find_spec("torch") is None:
        raise UnreadableError("this format needs PyTorch. Install it, or save the tensors as .safetensors")
    import pickle

    import torch

    from ulprit.frontends.torch.runtime.tensors import read

    def tensor(value: Any) -> Array:
        require_size(value.shape, value.element_size())
        return read(value.detach().to_dense())

    def tensors(value: Any, names: tuple[str, ...]) -> Iterator[tuple[str, Callable[[], Array]]]:
        if len(names) > DEEPEST:
            raise UnreadableError(f"it is nested more than {DEEPEST} levels deep")
        if isinstance(value, torch.Tensor):
            yield ".".join(names), partial(tensor, value)
        for name, item in (
            value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
        ):
            yield from tensors(item, (*names, str(name)))

    try:
        return dict(tensors(torch.load(path, "cpu", weights_only=True), ()))
    except pickle.UnpicklingError:
        raise UnreadableError(
            "it holds pickled objects besides tensors. Save only tensors, like a state_dict()"
        ) from None


def raw_array(path: Path, description: str) -> Array | None:
    """For a description like "float32,64x32", ">f8,100" or "bfloat16,8x8,F". None if it is no such thing."""
    if (found := re.fullmatch(r"([<>]?)(\w+),(\d{1,18}(?:x\d{1,18})*)(?:,([CF]))?", description, re.ASCII)) is None:
        return None
    order, name, sizes, layout = found.groups()
    try:
        dtype: DType = np.dtype(getattr(ml_dtypes, name) if name.startswith(("bfloat", "float8")) else name)
    except (TypeError, AttributeError):
        raise UsageError(f"{name} is no dtype. Write {path.name}:float32,64x32, for example.") from None
    shape = list(map(int, sizes.split("x")))
    with reading(path):
        require_size(shape, dtype.itemsize)
        if (size := path.stat().st_size) != math.prod(shape) * dtype.itemsize:
            raise UnreadableError(
                f"it has {size:,} bytes, and {description} takes {math.prod(shape) * dtype.itemsize:,}"
            )
        flat = np.asarray(np.memmap(path, mode="r")).view(dtype)
        return (flat.byteswap() if order == ">" else flat).reshape(shape, order="F" if layout == "F" else "C")
