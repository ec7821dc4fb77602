"""How a loss's terms become its result, and how a gradient comes back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ulprit.numerics.ball import Ball
from ulprit.rules.reductions.blocks import Formula, Source, blockwise, count_of, squeezed, total_of

NONE, MEAN, SUM = range(3)  # the values of `reduction`


@dataclass(frozen=True)
class MeanOf:
    """The `reduction` of a part of a large call, which cannot see how many terms the mean has."""

    count: int


def reduced(term: Formula, operands: Sequence[Source], reduction: int) -> Ball:
    if reduction == NONE:
        return blockwise(term, operands)
    result = squeezed(total_of(term, operands), None)
    return result / count_of(operands, None) if reduction == MEAN else result


def gradient(slope: Formula, g: Source, operands: Sequence[Source], reduction: int | MeanOf) -> Ball:
    """g·slope(*operands), shared out over the terms of a mean."""
    count = count_of(operands, None)
    if isinstance(reduction, MeanOf):
        count, reduction = reduction.count, MEAN

    def formula(g: Ball, *parts: Ball) -> Ball:
        return slope(*parts) * (g / count if reduction == MEAN else g)

    return blockwise(formula, [g, *operands])
