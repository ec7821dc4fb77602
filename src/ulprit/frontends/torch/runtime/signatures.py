"""What makes two calls take the same path through a kernel. It is computed for every op, so it has to be quick."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any

import torch

from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.tensors import is_dense
from ulprit.frontends.torch.runtime.transparency.keys import LAZY_DEVICES
from ulprit.session.sizes import size_class

VECTOR = 16  # chosen: elements, by whose multiples kernels tell aligned memory
_OPTIONS = frozenset({bool, str, torch.dtype, torch.device, torch.memory_format})
_Layout = Callable[[torch.Tensor], Hashable]
_Size = Callable[[int], Hashable]
_is_plain: dict[int, bool] = {}  # by a tensor's dispatch keys


class _UnscreenableError(Exception):
    pass


class Signer:
    """For one op's calls. It gives None where a tensor is not plain memory that holds its values as they are."""

    def __init__(self, op: Op) -> None:
        raw, rule = hooks.schema_of(op).arguments, describe_op(op).rule
        # In these arguments a number is a value to compute with.
        self._is_data = {each.name: "number" in str(each.type) or "Tensor" in str(each.type) for each in raw}
        self._by_position = list(self._is_data.values())
        self._has_a_matrix_unit = rule is not None and rule.witness is not None and rule.witness.matrix_unit

    def exact(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
        return self._signed(args, kwargs, _exactly, int)

    def by_size_class(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
        """Equal also for calls whose sizes are close, with no edge of a tile between them."""
        return self._signed(args, kwargs, _roughly, size_class)

    def _signed(self, args: Sequence[Any], kwargs: dict[str, Any], layout: _Layout, size: _Size) -> Hashable:
        parts: list[Hashable] = [self._has_a_matrix_unit and hooks.operand_precisions()]
        storages: list[int] = []
        try:
            _describe(zip(args, self._by_position, strict=False), parts, storages, layout, size)
            if kwargs:
                parts += kwargs
                _describe([(each, self._is_data[name]) for name, each in kwargs.items()], parts, storages, layout, size)
        except _UnscreenableError:
            return None
        if len(storages) > 1 and len(set(storages)) < len(storages):
            first: dict[int, int] = {}
            parts += [first.setdefault(each, len(first)) for each in storages]
        return tuple(parts)


signer_of = cache(Signer)


def signature_of(op: Op, arguments: dict[str, Any]) -> Hashable:
    own = signer_of(op).exact((), arguments)
    return own and (op, own)


def _describe(
    values: Iterable[tuple[Any, bool]], parts: list[Hashable], storages: list[int], layout: _Layout, size: _Size
) -> None:
    for value, is_data in values:
        kind: Any = type(value)
        if kind is int:
            parts.append(int if is_data else size(value))
        elif kind is float and not is_data:  # a rate of zero, as of dropout, takes another path
            parts.append(value == 0)
        elif kind is list or kind is tuple:
            parts.append(len(value))
            _describe([(each, is_data) for each in value], parts, storages, layout, size)
        elif kind is torch.Tensor or isinstance(value, torch.Tensor):
            if not (
                _is_plain.get(keys := hooks.keys_of(value).raw_repr())
                or _is_plain.setdefault(keys, _holds_values(value))
            ):
                raise _UnscreenableError
            parts.append((value.dtype, value.device, value.requires_grad, layout(value)))
            storages.append(hooks.storage_key(value))
        else:
            parts.append(value if kind in _OPTIONS and not is_data else kind)


def _holds_values(tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg() or hooks.has_no_memory(tensor) or tensor.device.type in LAZY_DEVICES
    return is_dense(tensor) and not (is_lazy or tensor.is_meta)


def _exactly(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.storage_offset() % VECTOR


def _roughly(tensor: torch.Tensor) -> Hashable:
    """With the order of its axes in memory, and which of them are broadcast or without gaps."""
    strides = tensor.stride()
    order = sorted((at for at, size in enumerate(tensor.shape) if size > 1), key=strides.__getitem__)
    steps = tuple([(at, min(strides[at], 2)) for at in order])
    return tuple(map(size_class, tensor.shape)), steps, tensor.is_contiguous(), tensor.storage_offset() % VECTOR == 0
