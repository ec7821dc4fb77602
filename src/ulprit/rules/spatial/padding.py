"""Reflection and replication padding, with gradients. Negative padding crops."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import Array
from ulprit.rules.rule import rule
from ulprit.rules.spatial.taps import Taps, plain_sum
from ulprit.rules.spatial.windows import SUMMED, Sizes


def replicated(positions: Array, size: int) -> Array:
    return np.asarray(np.clip(positions, 0, size - 1))


def reflected(positions: Array, size: int, repeat_edge: bool = False) -> Array:
    period = max(2 * size if repeat_edge else 2 * size - 2, 1)
    folded = positions % period
    return np.where(folded < size, folded, period - repeat_edge - folded)


def _register(name: str, into_range: Callable[[Array, int], Array]) -> None:
    def sources(x: Array, padding: Sizes) -> list[Array]:
        """For each padded axis in order. `padding` starts with the last."""
        axes = zip(x.shape[::-1], padding[::2], padding[1::2], strict=False)
        return [into_range(np.arange(-before, size + after), size) for size, before, after in axes][::-1]

    @rule(*(f"{name}_pad{axes}d" for axes in (1, 2, 3)))
    def pad(x: Array, padding: Sizes) -> Array:
        for axis, table in enumerate(sources(x, padding), -(len(padding) // 2)):
            x = np.take(x, table, axis)
        return x

    @rule(*(f"{name}_pad{axes}d_backward" for axes in (1, 2, 3)), witness=SUMMED)
    def pad_backward(g: Ball, x: Array, padding: Sizes) -> Ball:
        tables = enumerate(sources(x, padding), -(len(padding) // 2))
        maps = [Taps.from_table(table[:, None], True, x.shape[axis]).transposed for axis, table in tables]
        return plain_sum(maps, g, in_place=True)


_register("reflection", reflected)
_register("replication", replicated)
