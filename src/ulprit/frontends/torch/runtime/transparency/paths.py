"""Some of PyTorch's formulas take another path under any mode, which rounds differently. These keep the plain one.

They are caught at the key that only a mode or a subclass switches on, so a program without the check never gets here.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from ulprit.frontends.torch.runtime.transparency.keys import CAN_WRAP_KERNELS
from ulprit.session import blind_spots
from ulprit.verdicts import Judgement, Kind

_C: Any = torch._C
_KEY = "PythonTLSSnapshot"
_UNSEEN = Judgement.unchecked(Kind.NOT_OBSERVABLE, "PyTorch would use another formula if its ops were watched")
_IN_FORWARD_MODE = (
    *("native_layer_norm", "native_group_norm", "native_batch_norm", "_native_batch_norm_legit"),
    *("_native_batch_norm_legit.no_stats", "_batch_norm_with_update", "prod", "prod.dim_int"),
    *("linalg_svdvals", "linalg_eigvalsh"),
)


def keep_the_plain_ones(mode_class: type) -> None:
    _catch(tuple(_PATHS), mode_class)


def prepare_for_forward_mode(mode_class: type) -> None:
    """Only once it is in use, since these ops are common and catching them takes time."""
    _catch(tuple(each for each in _IN_FORWARD_MODE if each not in _PATHS), mode_class)


@cache
def _catch(names: tuple[str, ...], mode_class: type) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")  # the kernels last as long as this object
    for name in names if CAN_WRAP_KERNELS else ():
        original = torch.library.get_kernel(f"aten::{name}", _KEY)
        library.impl(name, partial(_kernel, name, mode_class, original), _KEY, with_keyset=True)
    return library


def _kernel(name: str, mode_class: type, original: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    return chosen(name, mode_class, partial(original.call_boxed, keys, *args, **kwargs), args, kwargs)


def chosen(name: str, mode_class: type, usual: Callable[[], Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """With a subclass, a transform or a mode of the program's, the plain run takes the other path too."""
    name, is_in_forward_mode = name.removeprefix("aten::"), torch.autograd.forward_ad._current_level >= 0
    if name not in (_IN_FORWARD_MODE if is_in_forward_mode else _PATHS):
        return usual()
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    is_special = any(each.is_meta or _C._dispatch_keys(each).has(_C.DispatchKey.Python) for each in tensors)
    if is_special or _C._are_functorch_transforms_active() or not _is_alone(mode_class):
        return usual()
    if not is_in_forward_mode:
        return _PATHS[name](usual, mode_class, *args, **kwargs)
    base, _, overload = name.partition(".")
    modes = _taken_off(mode_class, f"aten.{base} in forward mode")
    try:
        return getattr(getattr(torch.ops.aten, base), overload or "default")(*args, **kwargs) if modes else usual()
    finally:
        _put_back(modes)


def _taken_off(mode_class: type, unseen: str) -> list[Any]:
    modes = []
    while _C._len_torch_dispatch_stack() and _is_alone(mode_class):
        modes.append(_C._pop_torch_dispatch_stack(None))
    if modes:
        blind_spots.note(unseen, _UNSEEN)
    return modes


def _put_back(modes: list[Any]) -> None:
    while modes:
        _C._push_on_torch_dispatch_stack(modes.pop())


def _is_alone(mode_class: type) -> bool:
    modes = map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack()))
    return all(isinstance(each, mode_class) for each in modes)


def _may_leave_out_vectors(matrix: torch.Tensor) -> bool:
    """Autocast calls the op once more, after its casts."""
    return not (torch.is_grad_enabled() and matrix.requires_grad) and not torch.is_autocast_enabled(matrix.device.type)


def _singular_values(usual: Callable[[], Any], mode_class: type, matrix: torch.Tensor, driver: Any = None) -> Any:
    if not _may_leave_out_vectors(matrix):
        return usual()
    return torch.ops.aten._linalg_svd.default(matrix, False, False, driver=driver)[1]


def _eigenvalues(usual: Callable[[], Any], mode_class: type, matrix: torch.Tensor, triangle: str = "L") -> Any:
    return (
        torch.ops.aten._linalg_eigh.default(matrix, triangle, False)[0] if _may_leave_out_vectors(matrix) else usual()
    )


def _product(usual: Callable[[], Any], mode_class: type, *unused: Any, **options: Any) -> Any:
    """Its gradient is a formula in C++, so the mode has to be off while that runs."""
    result, modes = usual(), list[Any]()

    def take_off(*gradients: object) -> None:
        modes[:] = _taken_off(mode_class, "the gradient of aten.prod")

    if result.grad_fn is not None:
        result.grad_fn.register_prehook(take_off)
        result.grad_fn.register_hook(lambda *gradients: _put_back(modes))  # after an error, autograd does that
    return result


_PATHS: dict[str, Callable[..., Any]] = {
    "linalg_svdvals": _singular_values,
    "linalg_eigvalsh": _eigenvalues,
    "prod": _product,
    "prod.dim_int": _product,
}


def keep_dynamo_out() -> None:
    for function in (_kernel, chosen, _taken_off, _put_back, _is_alone, _may_leave_out_vectors, *_PATHS.values()):
        sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)
