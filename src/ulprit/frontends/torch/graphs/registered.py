"""The references that users give for their custom ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ulprit.errors import UsageError
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.schema import Schema

_REGISTERED: dict[str, Callable[..., Any]] = {}


def register(op: Any, reference: Callable[..., Any]) -> None:
    name = op if isinstance(op, str) else hooks.qualified_name(op)
    parts = (name or "").replace("::", ".").split(".")
    if len(parts) < 2 or not all(parts):
        raise UsageError(f"expected a custom op or a name like 'mylib::my_op', not {op!r}")
    if parts[0] == "aten":
        raise UsageError(f"{name} is one of PyTorch's own ops; references are registered for custom ops")
    if not callable(reference):
        raise UsageError(f"the reference for {name} must be a function, not {reference!r}")
    _REGISTERED[".".join(parts[:2])] = reference


def registered_reference(schema: Schema) -> Callable[..., Any] | None:
    return _REGISTERED.get(schema.name.rpartition(".")[0])
