"""What does not survive an op's way from C++ to Python and back."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NoReturn

import torch

_C: Any = torch._C
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


@cache
def _strict_tensors(op: Any) -> list[int]:
    namespace, _, name = op._schema.name.partition("::")
    if namespace == "prims" or (namespace == "aten" and _C._should_allow_numbers_as_tensors(name)):
        return []
    return [at for at, each in enumerate(op._schema.arguments) if str(each.type) in ("Tensor", "Optional[Tensor]")]


def with_tensors_for_numbers(op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """C++ wraps a number in a tensor, and a mode gets the number. Only arithmetic takes it back that way."""
    for at in _strict_tensors(op):
        if at < len(args) and (dtype := _NUMBERS.get(type(args[at]))) is not None:
            with _C._DisableTorchDispatch():
                args = (*args[:at], torch.scalar_tensor(args[at], dtype=dtype, device="cpu"), *args[at + 1 :])
    return args


class Failure:
    """A result that raises the op's error as soon as PyTorch looks at it.

    An error that a mode raises stays pending while C++ unwinds. TorchScript then loses its message, and in a backward
    pass a device that is written in Python aborts the process. An error in converting the result is carried properly.
    """

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def _fail(self, *unused: object) -> NoReturn:
        raise self._error

    __str__ = __repr__ = __len__ = __getitem__ = _fail

    @staticmethod
    def is_needed(op: Any, args: Sequence[Any]) -> bool:
        """In place of other results than tensors it may give another error, so there only to avoid the abort."""
        if op._schema.returns and all(str(each.type) == "Tensor" for each in op._schema.returns):
            return True
        plugin = _C._get_privateuse1_backend_name()
        return _C._current_autograd_node() is not None and any(
            isinstance(each, torch.Tensor) and each.device.type == plugin
            for arg in args
            for each in (arg if isinstance(arg, list) else [arg])
        )


def call_with_own_warnings(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Warnings from C++ are kept for the innermost call that can raise them, which would be the program's."""
    return _C._disabled_torch_function_impl(op, (), tuple(args), kwargs)
