"""The errors of a made-up LU factorisation. Its result holds L below the diagonal, and U from there up."""

from __future__ import annotations

import numpy as np

from ulprit.numerics.formats import Array
from ulprit.numerics.noise import Noise, finite
from ulprit.rules.linalg.lu import unpacked


def _terms(packed: Array) -> Array:
    return np.asarray(np.matmul(*unpacked(np.abs(finite(packed)))))


def disturbed(matrix: Array, packed: Array, order: Array, noise: Noise) -> Array:
    """LU is exact for a matrix that is off by some u·|L|·|U| (Wilkinson), which is far more than u·|A| after fill-in.

    Equal sizes move alike, so that pivots stay tied.
    """
    size = np.take_along_axis(_terms(packed), np.argsort(order)[..., None], -2)
    return np.asarray(matrix + (noise.hidden_input(size) - size) * np.where(matrix.real < 0, -1, 1))


def jittered(packed: Array, noise: Noise) -> Array:
    """L has no scale. An element of U errs by a share of its terms, even where they cancel."""
    terms, lower = np.triu(_terms(packed)), np.tril(noise.hidden_result(np.tril(packed, -1)), -1)
    return np.asarray(lower + np.triu(packed + (noise.hidden_result(terms) - terms)))
