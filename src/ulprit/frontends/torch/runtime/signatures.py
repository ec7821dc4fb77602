"""What makes two calls take the same path through a kernel. It is computed for every op, so it has to be quick."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from typing import Any

import torch

from ulprit.frontends.torch.runtime import hooks, switches
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.tensors import is_dense
from ulprit.frontends.torch.runtime.transparency.keys import LAZY_DEVICES


class _UnscreenableError(Exception):
    pass


def signature_of(op: Op, arguments: dict[str, Any]) -> Hashable:
    """None where a tensor is not plain memory that holds its values as they are."""
    storages: dict[int, int] = {}

    def described(value: Any, is_data: bool) -> object:
        if isinstance(value, torch.Tensor):
            if not is_dense(value) or value.is_conj() or value.is_neg() or hooks.has_no_memory(value):
                raise _UnscreenableError
            if value.device.type in LAZY_DEVICES:
                raise _UnscreenableError
            shares_with = storages.setdefault(hooks.storage_key(value), len(storages))
            alignment = value.storage_offset() % 16
            return value.dtype, value.shape, value.stride(), alignment, value.device, value.requires_grad, shares_with
        if isinstance(value, list | tuple):
            return tuple([described(item, is_data) for item in value])
        is_plain = isinstance(value, int | str | torch.dtype | torch.device | torch.memory_format)
        return value if is_plain and not is_data else type(value)

    data, depends_on_switches = _traits(op)
    try:
        shapes = tuple([described(value, name in data) for name, value in arguments.items()])
    except _UnscreenableError:
        return None
    return op, shapes, torch.is_grad_enabled(), depends_on_switches and switches.operand_precisions()


@cache
def _traits(op: Op) -> tuple[frozenset[str], bool]:
    """The arguments in which a number is a value to compute with, and whether a matrix unit may take part."""
    data = (
        each.name for each in hooks.schema_of(op).arguments if "number" in str(each.type) or "Tensor" in str(each.type)
    )
    rule = describe_op(op).rule
    return frozenset(data), rule is not None and rule.witness is not None and rule.witness.matrix_unit
