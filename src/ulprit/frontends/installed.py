"""The frameworks that have a frontend. None is imported before it is needed."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

from ulprit.errors import UsageError

FRAMEWORKS = {"torch": "PyTorch", "jax": "JAX"}  # each has a folder here
WATCHED = (*FRAMEWORKS, "torchax")  # which has only a watcher


def require_pytorch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise UsageError(f"PyTorch is not installed for {sys.executable}. Install ulprit where your program runs.")


def require_a_framework() -> None:
    if not any(map(importlib.util.find_spec, FRAMEWORKS)):
        require_pytorch()


def part_of(framework: str, part: str) -> Any:
    """A frontend's module: "watcher" for the check, "arrays" for `verify`, or "probed". This imports the framework."""
    return importlib.import_module(f"ulprit.frontends.{framework}.{part}")
