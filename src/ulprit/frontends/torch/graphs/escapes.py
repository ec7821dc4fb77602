"""Values that leave PyTorch where no op shows it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

WAYS_OUT = frozenset({"numpy", "__array__", "__dlpack__", "tolist", "item", "__float__"})


class Escapes(TorchFunctionMode):
    """Tells of each tensor before it leaves."""

    def __init__(self, tell: Callable[[torch.Tensor], object]) -> None:
        super().__init__()
        self._tell = tell

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in WAYS_OUT:
            self._tell(args[0])
        return func(*args, **(kwargs or {}))
