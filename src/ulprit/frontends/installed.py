"""Which frameworks are installed."""

from __future__ import annotations

import importlib.util
import sys

from ulprit.errors import UsageError


def require_pytorch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise UsageError(f"PyTorch is not installed for {sys.executable}. Install ulprit where your program runs.")


def require_a_framework() -> None:
    if importlib.util.find_spec("jax") is None:
        require_pytorch()
