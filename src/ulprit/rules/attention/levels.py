"""The shapes and bases in which kernels save their log-sum-exps."""

from __future__ import annotations

import math

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.ball import Ball, distance
from ulprit.numerics.comparison import WrongShapeError
from ulprit.numerics.formats import Array, widen
from ulprit.rules.attention.definition import as_slice


def levels_of(saved: Array, heads: tuple[int, ...], queries: range, sequence: int | None) -> Array:
    """One sequence's as [batch, heads, length], without padding or a last axis of one. It is a view where it can be.

    A packed `sequence` has them in [heads, all queries] in newer kernels, and in [sequences, heads, longest] in others.
    """
    if sequence is None:
        length, rest = divmod(saved.size, max(math.prod(heads), 1))
        if rest or (length < len(queries) and math.prod(heads)):
            raise WrongShapeError("the log-sum-exp", saved.shape, (*heads, len(queries)))
        return saved.reshape(*heads, max(length, len(queries)))[..., : len(queries)]
    own = saved[None, :, as_slice(queries)] if saved.ndim == 2 else saved[sequence : sequence + 1, ..., : len(queries)]
    if own.shape != (*heads, len(queries)):
        raise NoJudgement("its packed log-sum-exps have a layout that is not known")
    return own


def in_its_base(levels: Ball, got: Array) -> Ball:
    """In base 2 if the kernel keeps them so, as some ROCm kernels do."""
    binary = Ball(levels.value / math.log(2), levels.radius / math.log(2))
    is_binary = np.all(distance(widen(got), binary.value) <= binary.radius) and got[np.isfinite(levels.radii)].any()
    return binary if is_binary else levels
