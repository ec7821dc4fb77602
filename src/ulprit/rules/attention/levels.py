"""The shapes and bases in which kernels save their log-sum-exps."""

from __future__ import annotations

import math

import numpy as np

from ulprit.numerics.ball import Ball, distance
from ulprit.numerics.comparison import WrongShapeError
from ulprit.numerics.formats import Array, widen


def levels_of(saved: Array, heads: tuple[int, ...], queries: range, sequence: int | None) -> Array:
    """One sequence's as [batch, heads, length], without padding or a last axis of one. It is a view where it can be.

    A packed `sequence` has them in [heads, all queries] in newer kernels, and in [sequences, heads, longest] in others.
    """
    if sequence is not None and saved.ndim == 2:
        own = saved[None, :, queries.start : queries.stop]
    else:
        own = saved if sequence is None else saved[sequence : sequence + 1]
        own = own.reshape(*own.shape[:2], math.prod(own.shape[2:]))[..., : len(queries)]
    if own.shape != (*heads, len(queries)):
        raise WrongShapeError("the log-sum-exp", saved.shape, (*heads, len(queries)))
    return own


def in_its_base(levels: Ball, got: Array) -> Ball:
    """In base 2 if the kernel keeps them so, as some ROCm kernels do."""
    binary = Ball(levels.value / math.log(2), levels.radius / math.log(2))
    is_binary = np.all(distance(widen(got), binary.value) <= binary.radius) and got[np.isfinite(levels.radii)].any()
    return binary if is_binary else levels
