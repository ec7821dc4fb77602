"""The backward error of elimination and substitution, element by element."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np
from scipy import linalg

from ulprit.numerics.arithmetic import arithmetic, shortcut
from ulprit.numerics.error_shape import EVEN_SPREAD
from ulprit.numerics.formats import FLOAT16, FLOAT32, TF32, Array
from ulprit.numerics.sums import BAND_WIDTH
from ulprit.rules.linalg.audit import Test
from ulprit.rules.linalg.bounds import chain_error, drift, scatter, spread
from ulprit.rules.linalg.matrices import MATRIX, diagonal, divisor, each_matrix, identity_like, is_finite, norm, peak

INVERTED_BLOCK = 128  # chosen: to cover the largest diagonal block that GPU libraries invert


def multiplied(factors: Sequence[Array], x: Array) -> tuple[Array, Array]:
    """F₁·…·Fₖ·x, and the size of the partial sums behind each of its elements."""
    size = np.abs(x)
    by_inverses = shortcut(
        "it multiplies by inverted diagonal blocks, which is unstable where they are ill-conditioned"
    )
    for factor in reversed(factors):
        size = spread(factor, size) + (_size_through_inverses(factor, x) if by_inverses else 0.0)
        x = factor @ x
        size = np.hypot(size, np.abs(x))
    return x, size


def _size_through_inverses(factor: Array, x: Array) -> Array | float:
    """Solving D·x = c as D⁻¹·c leaves a residual of order u·|D|·|D⁻¹|·|c|, for each triangular block D."""
    upper = not np.tril(factor, -1).any()
    if factor.size == 0 or not (upper or not np.triu(factor, 1).any()):
        return 0.0
    size = np.zeros((*np.broadcast_shapes(factor.shape[:-2], x.shape[:-2]), factor.shape[-2], x.shape[-1]))
    for start in range(0, min(factor.shape[-2:]), INVERTED_BLOCK):
        span = slice(start, min(start + INVERTED_BLOCK, *factor.shape[-2:]))
        block = factor[..., span, span]
        size[..., span, :] = spread(block, spread(triangular_inverse(block, upper), block @ x[..., span, :]))
    return np.where(np.isfinite(size), size, 0.0)


def triangular_inverse(a: Array, upper: bool) -> Array:
    """The inverse of each triangular matrix, and NaN for a singular one."""

    def invert(matrix: Array) -> Array:
        if not diagonal(matrix).all():
            return np.full_like(matrix, np.nan)
        return np.asarray(linalg.solve_triangular(matrix, identity_like(matrix), lower=not upper, check_finite=False))

    return each_matrix(invert, a)


def factorises(name: str, factors: Sequence[Array], a: Array) -> Test:
    """|F₁·…·Fₖ − A| ≤ (4√n + 6 + n/2)·u·(√Σt² + |A|), where t are the terms of each element.

    This is Wilkinson's n·u·|L|·|U| with partial sums of their usual size, whatever the blocking. It
    could fail only where the terms' signs follow their order and all roundings also go one way.
    """
    product, size = multiplied(factors[:-1], factors[-1])
    return Test(name, product, a, chain_error(factors[-1].shape[-2], np.iscomplexobj(a)) * (size + np.abs(a)))


def solves(factors: Sequence[Array], x: Array, b: Array, a: Array | None = None) -> list[Test]:
    """The residual of a solve by substitution with each factor in turn, under the bound of `factorises`.

    Where the op also found the factors, `a` is the matrix that they stand for.
    """
    product, size = multiplied(factors, x)
    a, product = (reduce(np.matmul, factors), product) if a is None else (a, a @ x)
    return residual_tests(a, x, product, b, size + np.abs(b))


def residual_tests(a: Array, x: Array, product: Array, b: Array, size: Array) -> list[Test]:
    """A·x against b, given the size of each element's partial sums.

    A wrong factor in x leaves a residual along b, which can hide in every single element. Independent
    roundings average out in that direction, so there only their drift adds up.
    """
    n, is_complex = x.shape[-2], np.iscomplexobj(x)
    b = np.broadcast_to(b, product.shape)
    cut = _operand_error(a, product - b, x)
    weights = np.conj(b) / divisor(size)
    weights = weights / divisor(peak(weights))
    along_b = np.sum(weights * (product - b) / divisor(size), MATRIX, keepdims=True)
    drifting = np.abs(weights) * np.minimum((spread(a, x) + np.abs(b)) / size, 1.0)
    allowance = (scatter(n, is_complex) + cut) * norm(weights, MATRIX)
    allowance += drift(n, is_complex) * np.sum(drifting, MATRIX, keepdims=True)
    return [
        Test("A·x = b", product, b, (chain_error(n, is_complex) + cut) * size),
        Test("the solution's overall scale", along_b, 0.0, allowance),
    ]


def _operand_error(a: Array, residual: Array, x: Array) -> float:
    """What TF32 factors add, where the judge tries 11 bits: BLAS may use them inside a triangular solve.

    One wrong element of x also spreads over the whole residual, so x's own error has to be even.
    """
    current = arithmetic()
    if (current.storage, current.steps) != (FLOAT32, FLOAT16) or not np.all(is_finite(a) & is_finite(residual)):
        return 0.0
    error = np.abs(np.linalg.pinv(a) @ residual) / divisor(norm(x))
    # chosen: the upper quartile stands for the bulk, which a few wrong elements cannot move.
    return BAND_WIDTH * TF32.u if error.max() <= EVEN_SPREAD * np.quantile(error, 0.75) else 0.0
