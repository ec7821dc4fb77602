"""Waiting for streams without the lock on ops.

A stream may be waiting for another rank, and that rank for a collective of another thread here, which needs the lock.
Once the stream is empty, a wait under the lock is only for this thread's own op.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from enum import Enum, auto
from functools import cache
from typing import Any

import torch

from ulprit.frontends.torch.runtime import devices, hooks
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.tensors import tensors_in


class _Blocks(Enum):
    ALWAYS = auto()
    WITH_A_MASK = auto()
    ACROSS_DEVICES = auto()


_BY_NAME = {
    **dict.fromkeys(["index", "index_put", "_index_put_impl"], _Blocks.WITH_A_MASK),
    **dict.fromkeys(["copy", "_to_copy", "to"], _Blocks.ACROSS_DEVICES),
    **dict.fromkeys(["item", "is_nonzero", "_linalg_check_errors"], _Blocks.ALWAYS),
}


def wait_without(lock: threading.RLock, waited: Collection[torch.device]) -> None:
    """A device's error is left for the program's own op to meet."""
    with guarded(), ExitStack() as stack:
        if waited and not any(map(devices.is_capturing, waited)):
            with suppress(RuntimeError):  # this thread does not hold it
                lock.release()
                stack.callback(lock.acquire)
            devices.wait_on(waited)


@cache
def _blocks(op: Any) -> _Blocks | None:
    if not hooks.is_operator(op) or op.namespace != "aten":
        return None
    needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(op.tags)
    return _BY_NAME.get(describe_op(op).base, _Blocks.ALWAYS if needs_values else None)


def awaited_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> set[torch.device]:
    """The devices for which the program's own op makes the host wait. Asked outside of any guard."""
    with suppress(Exception):
        if (blocks := _blocks(op)) is not None:
            tensors = list(tensors_in([args, kwargs]))
            used = {each.device for each in tensors} | {torch.device(each) for each in [kwargs.get("device")] if each}
            if blocks is _Blocks.WITH_A_MASK:
                return used if any(each.dtype in (torch.bool, torch.uint8) for each in tensors[1:]) else set()
            if blocks is _Blocks.ALWAYS:
                return used
            if len(used) > 1 and devices.HOST in used and not describe_op(op).bind(args, kwargs).get("non_blocking"):
                return used
    return set()
