"""One way to call an op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ulprit.commands.qualify.worker.draw import Draw

FLOATS = ("float32", "bfloat16", "float16")
ALL_FLOATS = (*FLOATS, "float64")
WIDE = ("float32", "float64")
ANY = (*FLOATS, "bool", "int32")


class Repeats(Enum):
    """When a sound kernel has to give the same bits every time."""

    ALWAYS = auto()
    ON_INTEGERS = auto()  # as a sum does, whose terms atomics may add in any order


@dataclass(frozen=True)
class Recipe:
    """`call` gets its tensors and options from the draw, and returns its results.

    A common op comes first, gets more rounds, and is soaked.
    """

    name: str
    call: Callable[[Draw], Any]
    dtypes: tuple[str, ...] = FLOATS
    gradients: bool = False
    repeats: Repeats | None = None
    is_common: bool = False
    needs_finite_values: bool = False
