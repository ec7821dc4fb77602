"""Moving values between tensors and NumPy arrays.

A device's memory is read as one flat run and taken apart on the host, so that a fault in its strided
copy is not blamed on other ops. `Tensor.numpy()` is avoided: it makes a storage unresizable for good.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.runtime import backends, hooks
from ulprit.frontends.torch.runtime.transparency.keys import LAZY_DEVICES
from ulprit.numerics import scratch
from ulprit.numerics.formats import Array, DType
from ulprit.rules.call import Unread
from ulprit.verdicts import Kind

# Chosen. A thin slice of a large tensor is copied by the device, when the flat run would be this much longer.
SPARSEST_RUN = 8
SHORT_RUN = 2**20  # chosen: elements, which are cheaper to fetch than to gather
_SEQUENCES, _COLLECTIONS, _NUMBERS = (list, tuple), (list, tuple, dict), {int, float, bool, type(None)}
LARGEST_FETCH = 2**28  # chosen: bytes


@cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    name = dtype_name(dtype)
    found = (
        getattr(ml_dtypes, name, None)
        if name.startswith(("bfloat", "float8"))
        else getattr(np, name + "_" * (name == "bool"), None)
    )
    if found is None or np.dtype(found).itemsize != dtype.itemsize:
        raise NoJudgement(f"the type {name} is not supported")
    result: DType = np.dtype(found)
    return result


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, _SEQUENCES) else (value,):
        if isinstance(item, _COLLECTIONS):
            yield from tensors_in(item) if item else ()
        elif type(item) not in _NUMBERS and isinstance(item, torch.Tensor):
            yield item


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [map_tensors(change, item) for item in value]
    if isinstance(value, dict):
        return {name: map_tensors(change, item) for name, item in value.items()}
    return change(value) if isinstance(value, torch.Tensor) else value


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie in its storage, in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def length(self) -> int:
        """Of the run from its first element to its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def end(self) -> int:
        return self.offset + self.length

    @property
    def may_overlap_itself(self) -> bool:
        reach = 1
        for stride, size in sorted(
            (stride, size) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1
        ):
            if stride < reach:
                return True
            reach += (size - 1) * stride
        return False

    def view(self, run: Array, start: int) -> Array:
        """The tensor's elements within a flat array that begins at element `start` of the storage."""
        strides = [stride * run.itemsize for stride in self.strides]
        return np.ndarray(self.shape, run.dtype, run.view(np.uint8), (self.offset - start) * run.itemsize, strides)

    def is_thin(self, elements: int) -> bool:
        return self.length > max(SPARSEST_RUN * elements, SHORT_RUN)


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def require_plain(tensor: torch.Tensor) -> None:
    if not is_dense(tensor):
        layout = str(tensor.layout).removeprefix("torch.").lstrip("_")
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else layout
        raise NoJudgement(f"{kind} tensors are not supported")
    numpy_dtype(tensor.dtype)


def is_addressable(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and tensor.device.type not in LAZY_DEVICES and not hooks.has_no_memory(tensor)


def storage_length(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def read_run(tensor: torch.Tensor, start: int, end: int, keep: bool) -> Array:
    """Elements `start` to `end` of a tensor's storage. Unless `keep`, the array may be the live memory."""
    if end > storage_length(tensor):
        raise NoJudgement("a tensor's memory has been freed", Kind.NOT_OBSERVABLE)
    if tensor.device.type != "cpu":
        whole = (start, end) == (tensor.storage_offset(), tensor.storage_offset() + tensor.numel())
        run = tensor if whole and tensor.is_contiguous() else tensor.as_strided((end - start,), (1,), start)
        return read_run(_as_stored(run).to("cpu"), 0, end - start, keep=False)
    size = tensor.element_size()
    memory = (ctypes.c_char * ((end - start) * size)).from_address(tensor.untyped_storage().data_ptr() + start * size)
    memory.owner = tensor  # type: ignore[attr-defined]
    array: Array = np.frombuffer(memoryview(memory), np.uint8).view(numpy_dtype(tensor.dtype))
    if not keep or array.nbytes < scratch.SMALLEST:
        return array.copy() if keep else array
    copy = scratch.borrowed(array.nbytes).view(array.dtype)
    copy[...] = array
    return copy


def _as_stored(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return hooks.negated_view(tensor) if tensor.is_neg() else tensor


def read(tensor: torch.Tensor, keep: bool = True) -> Array:
    """A tensor's values, read-only. Unless `keep`, they are valid only until the tensor is next written."""
    require_plain(tensor)
    layout = Layout.of(tensor)
    if tensor.numel() == 0 or hooks.has_no_memory(tensor):
        return np.zeros(layout.shape, numpy_dtype(tensor.dtype))
    on_host, thin = tensor.device.type == "cpu", layout.is_thin(tensor.numel())
    if not on_host and (thin or not is_addressable(tensor)):
        return read(backends.fetched(tensor), keep=False)
    values = layout.view(read_run(tensor, layout.offset, layout.end, keep and not thin), layout.offset)
    if keep and thin:
        values = values.copy()
    if tensor.is_conj():
        values = np.asarray(np.conj(values))
    if tensor.is_neg():
        values = np.asarray(-values)
    values.flags.writeable = False
    return values


def read_when_needed(tensor: torch.Tensor) -> Array | Unread:
    """Like `read` without `keep`, but a large result stays on its device until a part of it is judged."""
    require_plain(tensor)
    if tensor.device.type in ("cpu", *LAZY_DEVICES) or tensor.numel() * tensor.element_size() <= LARGEST_FETCH:
        return read(tensor, keep=False)
    return Unread(tuple(tensor.shape), numpy_dtype(tensor.dtype), lambda index: read(tensor[index], keep=False))


def to_tensor(array: Array) -> torch.Tensor:
    """A contiguous CPU tensor with a copy of these values."""
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    if array.size:
        read_run(tensor, 0, array.size, keep=False).reshape(array.shape)[...] = array
    return tensor


def describe(tensor: torch.Tensor) -> str:
    """Like "float32[8, 512]", with strides where they are not the usual ones."""
    if tensor.is_nested:
        return f"nested {dtype_name(tensor.dtype)}"
    unusual = tensor.layout is torch.strided and not tensor.is_contiguous()
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}{f' strides {tensor.stride()}' if unusual else ''}"


def wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


@dataclass(frozen=True)
class Span:
    """The bytes from a tensor's first element to its last."""

    memory: Hashable
    start: int
    end: int

    @staticmethod
    def of(tensor: torch.Tensor) -> Span:
        """Two storages may lie over one memory, as after two `from_numpy`. Elsewhere a pointer may be a handle."""
        layout, size = Layout.of(tensor), tensor.element_size()
        if tensor.is_cpu or tensor.is_cuda:
            return Span(tensor.device, tensor.data_ptr(), tensor.data_ptr() + layout.length * size)
        return Span(hooks.storage_key(tensor), layout.offset * size, layout.end * size)

    def overlaps(self, other: Span) -> bool:
        return self.memory == other.memory and self.start < other.end and other.start < self.end


def writes_across(members: Iterable[tuple[torch.Tensor, Hashable, bool]]) -> bool:
    """Whether a written tensor's span meets one of another group. Each comes with its group, and if it is written."""
    spans = [(Span.of(each), group, is_written) for each, group, is_written in members if is_addressable(each)]
    met: list[tuple[Span, Hashable, bool]] = []
    for span, group, is_written in sorted(spans, key=lambda each: (hash(each[0].memory), each[0].start)):
        met = [each for each in met if each[0].overlaps(span)]
        if any(other != group and (is_written or is_too) for _, other, is_too in met):
            return True
        met.append((span, group, is_written))
    return False
