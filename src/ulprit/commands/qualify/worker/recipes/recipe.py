"""One way to call an op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ulprit.commands.qualify.worker.draw import Draw

FLOATS = ("float32", "bfloat16", "float16")
ALL_FLOATS = (*FLOATS, "float64")
WIDE = ("float32", "float64")
ANY = (*FLOATS, "bool", "int32")


@dataclass(frozen=True)
class Recipe:
    """`call` gets its tensors and options from the draw, and returns its results.

    `repeats` says when a sound kernel has to give the same bits every time: "always", or "on integers" for sums,
    which atomics may add in any order. A common op comes first, gets more rounds, and is soaked.
    """

    name: str
    call: Callable[[Draw], Any]
    dtypes: tuple[str, ...] = FLOATS
    gradients: bool = False
    repeats: Literal["always", "on integers"] | None = None
    is_common: bool = False
    needs_finite_values: bool = False
