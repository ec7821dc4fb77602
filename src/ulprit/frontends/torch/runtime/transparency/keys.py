"""The dispatch keys that a kernel would have had without the mode.

A mode runs with every layer above it switched off, and a kernel's inner calls rely on some of those. PyTorch keeps
only the state in which the program's outermost call began, so what has happened since is worked out here.
"""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Hashable, Sequence
from functools import cache, partial, reduce
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ulprit.containment.quiet import Silenced

_C: Any = torch._C
_HOOKS = __name__.rsplit(".", 2)[0]  # the package that has our own handler
# These record a graph instead of running ops, and their tensors have no addressable memory.
LAZY_DEVICES = {"xla", "lazy"}  # Gaudi joins them in its lazy mode


def _keys(names: Sequence[str]) -> Any:
    return reduce(operator.or_, (_C.DispatchKeySet(_C._dispatch_key_parse(name)) for name in names))


_AUTOCAST_KEYS = [
    name
    for name in (f"Autocast{each}" for each in ("CPU", "CUDA", "XPU", "MPS", "HPU", "IPU", "XLA", "PrivateUse1"))
    if _C._parse_dispatch_key(name) is not None
]
AUTOCAST = _keys(_AUTOCAST_KEYS)
# Without these a kernel would ignore a lazy conjugate or negation, or read a zero tensor's null pointer.
LAZY_VALUES = _keys(["Conjugate", "Negative", "ZeroTensor"])
_FUNCTIONALIZE = _keys(["Functionalize"])
_AUTOGRAD = _keys(["AutogradCPU", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"])
TRACER = _keys(["Tracer"])  # torch.jit.trace records a convolution by the op inside it
_RESTORED = LAZY_VALUES | AUTOCAST | TRACER
CAN_WRAP_KERNELS = hasattr(torch.library, "get_kernel")  # from PyTorch 2.9


class _Inside(threading.local):
    depth = 0


_autocast = _Inside()  # composite ops whose arguments autocast has cast
_wrapping = _Inside()  # copies whose result functionalization is about to wrap


_worked_out: dict[Hashable, Any] = {}  # the answers of the two functions below, which every op asks
_subclasses: set[bool] = set()


def expect_other_handlers() -> None:
    """A subclass has come, which leaves no other sign that its handler is running."""
    _subclasses.add(True)


def excluded_without_a_mode(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    excluded = _C._dispatch_tls_local_exclude_set()
    if (_subclasses or is_in_torch_dispatch_mode()) and _is_another_handler(sys._getframe()):
        return excluded
    with _C._RestorePythonTLSSnapshot():
        at_entry = _C._dispatch_tls_local_exclude_set()
    is_lazy, is_cast = "device" in kwargs and _makes_a_lazy_tensor(op, args, kwargs), _autocast.depth > 0
    if (found := _worked_out.get(key := (op, excluded.raw_repr(), at_entry.raw_repr(), is_lazy, is_cast))) is None:
        excluded = _as_at_entry(excluded, _RESTORED | _FUNCTIONALIZE if is_lazy else _RESTORED)
        found = _worked_out[key] = excluded | (AUTOCAST if is_cast else _cast_by(op))
    return found


def excluded_for_the_checker() -> Any:
    excluded = _C._dispatch_tls_local_exclude_set()
    if (found := _worked_out.get(key := excluded.raw_repr())) is None:
        found = _worked_out[key] = (excluded - LAZY_VALUES - TRACER) | AUTOCAST
    return found


def excluded_with_autocast() -> Any:
    return _as_at_entry(_C._dispatch_tls_local_exclude_set(), AUTOCAST)


def with_autograd() -> Any:
    """Factories like `torch.ones` have switched it off even before their call begins."""
    excluded = _C._dispatch_tls_local_exclude_set()
    excluded = excluded if torch.is_inference_mode_enabled() else excluded - _AUTOGRAD
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


def _as_at_entry(excluded: Any, keys: Any) -> Any:
    with _C._RestorePythonTLSSnapshot():
        at_entry = _C._dispatch_tls_local_exclude_set()
    return (excluded - keys) | (at_entry & keys)


def _is_another_handler(frame: FrameType | None) -> bool:
    """Below the program's own mode or subclass those layers are off anyway, and a bug may depend on that."""
    while frame is not None:
        if frame.f_code.co_name == "__torch_dispatch__" and frame.f_globals.get("__package__") != _HOOKS:
            return True
        frame = frame.f_back
    return False


def _makes_a_lazy_tensor(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Such a tensor gets the wrapper that tracks its views. Ops on one come here after that has been taken off."""
    device = kwargs.get("device")
    if not isinstance(device, torch.device):
        return False
    takes_one = any(isinstance(each, torch.Tensor) and each.device.type in LAZY_DEVICES for each in args)
    if takes_one and device.type == "cpu" and op is not torch.ops.aten._to_copy.default and CAN_WRAP_KERNELS:
        _mark_wrapped_copies()
    return device.type in LAZY_DEVICES and not takes_one and not _wrapping.depth


@cache
def _mark_wrapped_copies() -> torch.library.Library:
    """A CPU tensor from a lazy one's `new_ones` or the like has the wrapper too, and its upload must not get two."""
    library = torch.library.Library("aten", "IMPL")
    _mark(library, "aten::_to_copy", "Functionalize", _wrapping)
    return library


@cache
def _cast_by(op: Any) -> Any:
    """Autocast acts once: it is off inside an op for which it has a kernel."""
    if not CAN_WRAP_KERNELS and op.namespace == "aten":
        return AUTOCAST  # the usual way to such an op leads through a composite one
    own = [name for name in _AUTOCAST_KEYS if _has_kernel(op.name(), name)]
    return _keys(own) if own else AUTOCAST - AUTOCAST


def _has_kernel(op: str, key: str) -> bool:
    has_one = _C._dispatch_has_kernel(op) and _C._dispatch_has_kernel_for_dispatch_key(op, key)
    return bool(has_one and not _C._dispatch_kernel_for_dispatch_key_is_fallthrough(op, key))


def mark_autocast_composites() -> None:
    """`pinverse` is cast and `linalg.pinv` is not, and both arrive as one op. So the first has to leave a mark."""
    for key in _AUTOCAST_KEYS if CAN_WRAP_KERNELS else ():
        _mark_composites(key)


@cache
def _mark_composites(key: str) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")  # the kernels last as long as this object
    for name in _C._dispatch_get_registrations_for_dispatch_key(key):
        if name.startswith("aten::") and _has_kernel(name, key) and _has_kernel(name, "CompositeImplicitAutograd"):
            _mark(library, name, key, _autocast)
    return library


def _mark(library: torch.library.Library, name: str, key: str, inside: _Inside) -> None:
    with Silenced():  # about replacing a kernel
        kernel = partial(_marked, inside, torch.library.get_kernel(name, _C._dispatch_key_parse(key)))
        library.m.impl(name, key, kernel, True)  # type: ignore[union-attr]


def _marked(inside: _Inside, kernel: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    inside.depth += 1
    try:
        return kernel.call_boxed(keys, *args, **kwargs)
    finally:
        inside.depth -= 1


def keep_dynamo_out() -> None:
    sys.modules["torch._dynamo.eval_frame"].skip_code(_marked.__code__)
