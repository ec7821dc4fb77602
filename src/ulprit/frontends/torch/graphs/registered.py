"""The references that users give for their custom ops and Triton kernels."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ulprit.errors import UsageError
from ulprit.frontends.torch.graphs import xla_ops
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.schema import Schema


@dataclass(frozen=True)
class KernelReference:
    function: Callable[..., Any]
    scratch: frozenset[str]

    def is_scratch(self, name: str) -> bool:
        """A tuple's items are named like "buffers[0]"."""
        return name.partition("[")[0] in self.scratch


_REGISTERED: dict[str, Callable[..., Any]] = dict(xla_ops.REFERENCES)
_OF_KERNELS: dict[Callable[..., Any], KernelReference] = {}  # not by name, which many kernels share


def kernel_function(kernel: Any) -> Callable[..., Any] | None:
    """The Python function under `triton.jit` and any decorators above that, or None if it is no kernel."""
    if not any(each.__module__.startswith("triton.runtime.") for each in type(kernel).__mro__):
        return None
    while kernel is not None and not inspect.isfunction(kernel):
        kernel = getattr(kernel, "fn", None)
    return kernel


def kernel_reference(function: Callable[..., Any]) -> KernelReference | None:
    return _OF_KERNELS.get(function)


def _register_for_a_kernel(function: Callable[..., Any], reference: Callable[..., Any], scratch: Sequence[str]) -> None:
    if not callable(reference) or kernel_function(reference) is not None:
        raise UsageError(f"the reference for {function.__name__} must be a function in PyTorch, not {reference!r}")
    if unknown := [each for each in scratch if each not in inspect.signature(function).parameters]:
        raise UsageError(f"scratch: {function.__name__} has no parameter {unknown[0]!r}")
    _OF_KERNELS[function] = KernelReference(reference, frozenset(scratch))


def register(op: Any, reference: Callable[..., Any], scratch: Sequence[str] = ()) -> None:
    if (function := kernel_function(op)) is not None:
        _register_for_a_kernel(function, reference, scratch)
        return
    if scratch:
        raise UsageError("scratch is for Triton kernels. A custom op's schema says what it writes")
    name = op if isinstance(op, str) else hooks.qualified_name(op)
    parts = (name or "").replace("::", ".").split(".")
    if len(parts) < 2 or not all(parts):
        raise UsageError(f"expected a custom op or a name like 'mylib::my_op', or a Triton kernel, not {op!r}")
    if parts[0] == "aten":
        raise UsageError(f"{name} is one of PyTorch's own ops; references are registered for custom ops")
    if not callable(reference):
        raise UsageError(f"the reference for {name} must be a function, not {reference!r}")
    _REGISTERED[".".join(parts[:2])] = reference


def registered_reference(schema: Schema) -> Callable[..., Any] | None:
    return _REGISTERED.get(schema.name.rpartition(".")[0])
