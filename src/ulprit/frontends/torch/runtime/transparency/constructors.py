"""`MyTensor(data)` fails under any mode: its tensor has been in Python by then, and so has a class already."""

from __future__ import annotations

import sys
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import torch

_C: Any = torch._C


class _Constructor:
    """Takes our modes off while a subclass is constructed. That only allocates or makes a view."""

    def __init__(self, mode_class: type) -> None:
        self._mode_class, self._original = mode_class, torch.Tensor.__new__

    def __get__(self, instance: object, owner: type) -> Any:
        """Dynamo knows the constructor by its identity."""
        asker = sys._getframe().f_back
        is_dynamo = asker is not None and str(asker.f_globals.get("__name__")).startswith("torch._dynamo")
        return self._construct if self._is_on_top() and not is_dynamo else self._original

    def _is_on_top(self) -> bool:
        modes = _C._len_torch_dispatch_stack()
        return bool(modes) and isinstance(_C._get_dispatch_stack_at(modes - 1), self._mode_class)

    def _construct(self, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        own, caller = [], sys._getframe(1)
        call = FunctionType(_call_at(caller.f_code.co_filename, caller.f_lineno), caller.f_globals)
        while cls is not torch.Tensor and self._is_on_top():
            own.append(_C._pop_torch_dispatch_stack(None))
        try:
            return call(self._original, (cls, *args), kwargs)
        finally:
            for mode in reversed(own):
                _C._push_on_torch_dispatch_stack(mode)


@lru_cache(256)
def _call_at(filename: str, line: int) -> CodeType:
    """The constructor's warnings name the innermost frame, which has to pass for the program's."""
    code = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
    code = code.replace(co_filename=filename, co_firstlineno=line)
    if (dynamo := sys.modules.get("torch._dynamo.eval_frame")) is not None:
        dynamo.skip_code(code)
    return code


def keep_working_under(mode_class: type) -> None:
    torch.Tensor.__new__ = _Constructor(mode_class)  # type: ignore[method-assign, assignment]


def keep_dynamo_out() -> None:
    for function in (_Constructor.__get__, _Constructor._is_on_top, _Constructor._construct, _call_at.__wrapped__):
        sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)
    _call_at.cache_clear()
