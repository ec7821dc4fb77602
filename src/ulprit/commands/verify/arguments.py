"""A kernel's arguments, each a private copy in the middle of memory that shows reads and writes beyond it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ulprit.frontends.arrays import NUMPY, Framework, to_host
from ulprit.judging import contract
from ulprit.numerics.formats import Array, is_float
from ulprit.verdicts import Problem

ALIGNMENT, NARROWEST_GUARD, WIDEST_GUARD = 256, 2**13, 2**20  # chosen: elements


@dataclass(frozen=True)
class Argument:
    """`like` is the caller's own array, and `strides` are None where the framework has none."""

    name: str
    values: Array
    framework: Framework
    like: Any
    strides: tuple[int, ...] | None
    offset: int = 0


def filler(dtype: Any) -> Any:
    """NaN spreads to whatever reads it. An integer may be used as an index, so it has to be a harmless one."""
    return np.nan if is_float(np.empty(0, dtype)) else 0


class Placed:
    def __init__(self, argument: Argument) -> None:
        self.argument, values, framework = argument, argument.values, argument.framework
        self._flat: Any = None
        with framework.unwatched():
            if argument.strides is None or not values.size:
                self.array, self.before = framework.new(values, argument.like), values
                return
            length = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, argument.strides, strict=True))
            guard = min(max(length, NARROWEST_GUARD), WIDEST_GUARD) // ALIGNMENT * ALIGNMENT
            self._layout = values.shape, argument.strides, guard + argument.offset
            self._memory = np.full(length + 2 * guard, filler(values.dtype), values.dtype)
            NUMPY.view(self._memory, *self._layout)[...] = values
            self.before = NUMPY.view(self._memory, *self._layout)  # elements that overlap have one value
            self._flat = framework.new(self._memory, argument.like)
            self.array = framework.view(self._flat, *self._layout)

    def broken_contracts(self, is_written: bool) -> list[Problem]:
        name, problems = self.argument.name, []
        if not is_written and not getattr(self.array, "is_deleted", bool)():  # JAX may be told to consume it
            problems.append(contract.mutated_input(name, self.before, to_host(self.array)))
        if self._flat is not None:
            own = np.zeros(self._memory.shape, bool)
            NUMPY.view(own, *self._layout)[...] = True
            problems.append(contract.stray_write(name, self._memory, to_host(self._flat), own))
        return list(filter(None, problems))
