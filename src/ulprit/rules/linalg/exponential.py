"""The matrix exponential."""

from __future__ import annotations

import math

import numpy as np
from scipy import linalg

from ulprit.numerics.arithmetic import Arithmetic, arithmetic, shortcut
from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import Array, widen
from ulprit.numerics.sums import contract
from ulprit.rules.linalg.audit import Audit
from ulprit.rules.linalg.bounds import drift, roundoff, scatter, spread, underflow_level
from ulprit.rules.linalg.matrices import peak
from ulprit.rules.rule import Expected, Outputs, rule
from ulprit.verdicts import Cause

# chosen: the range of 1-norms to which kernels halve A for a polynomial or a Padé quotient. PyTorch goes up to 3.01.
SMALLEST_SCALED_NORM, LARGEST_SCALED_NORM = 0.5, 3.1
# chosen: to cover the scaled additions of an economised polynomial of degree 18, which takes five products.
POLYNOMIAL_STEPS = 25
DRAWS = 4  # chosen: sign patterns of the errors; more would find a worse one, at two products a squaring each
NO_DIGIT = "the exponential is so ill-conditioned here that rounding may leave no digit"


def _scaled_and_squared(a: Array) -> tuple[Array, Array, Array]:
    """The exponential, the largest error that a sound kernel leaves in any element, and the largest intermediate.

    SciPy is given only the scaled matrix, since at larger norms its Padé quotient cancels by thousands of ULP.

    Each squaring turns an error E into X·E + E·X and adds its own. Norms would overstate that by orders
    of magnitude for a non-normal matrix, so a few fixed sign patterns are carried through instead. A
    polynomial's error, ε·exp(|A|), enters at the coarsest scaling that is lawful, and that of a plain
    product at every finer one. It is first order, and holds while the result keeps a correct digit.
    """
    n, is_complex, signs = a.shape[-1], np.iscomplexobj(a), np.random.default_rng(0)
    size = peak(np.sum(np.abs(a), -2, keepdims=True))
    most, fewest = (
        np.ceil(np.log2(np.maximum(size / limit, 1))) for limit in (SMALLEST_SCALED_NORM, LARGEST_SCALED_NORM)
    )
    x, terms = linalg.expm(a / 2**most), linalg.expm(np.abs(a) / 2**fewest)
    errors, largest = np.zeros((DRAWS, *a.shape), a.dtype), peak(x)
    for level in range(int(most.max()), -1, -1):
        squared = level < most
        # chosen: half of the band, since the errors of many products and levels are combined.
        fresh = np.where(squared, scatter(n, is_complex) / 2 * spread(x, x), 0.0)
        fresh += np.where(level == fewest, scatter(n + POLYNOMIAL_STEPS, is_complex) * terms, 0.0)
        errors = np.where(squared, x @ errors + errors @ x, errors) + fresh * signs.choice([-1, 1], errors.shape)
        x = np.where(squared, x @ x, x)
        largest = np.maximum(largest, peak(x))
    # Errors of one sign, truncation among them, scale the whole result, and each squaring doubles them.
    bias = 2**most * roundoff(is_complex) + 2**fewest * drift(n, is_complex)
    return x, peak(errors).max(0) + bias * peak(x), largest


@rule("linalg_matrix_exp")
def matrix_exp(a: Array, *, got: Outputs) -> list[Expected]:
    """Normwise: series are cut off where the rest is negligible beside the identity, not beside each element."""
    audit = Audit(a)
    if audit.is_empty:
        return [a]
    (a,), current, storage = audit.inputs, arithmetic(), arithmetic().storage
    too_large = peak(a) * Arithmetic.sound(storage).steps.u > 1
    a = np.where(too_large, 0.0, a)
    # A float64 result that is a little off is not thereby computed in float32, unless it is a float32 number.
    plausible = current.steps == storage or current.steps.holds(widen(got[0])).all()
    with (current if plausible else Arithmetic.sound(storage)).applied():
        value, error, largest = _scaled_and_squared(a)
    audit.excuse(too_large[..., 0, 0], NO_DIGIT)
    audit.excuse(~(largest < storage.largest / 2)[..., 0, 0], "the exponential overflows, which spoils every element")
    if storage == current.steps and current.is_narrow:
        if not shortcut(f"it scales and squares in {storage.name}", Cause.INTERMEDIATES):
            error = np.minimum(error, math.sqrt(storage.u) * peak(value))  # half of the digits must survive
    else:
        audit.excuse((error > peak(value) + storage.smallest_normal)[..., 0, 0], NO_DIGIT)
    error = error + 2 * a.shape[-1] * storage.u * underflow_level()
    return [audit.output(Ball(value, np.where(np.isnan(error), np.inf, error))), *audit.properties()]


@rule("_compute_linear_combination")
def linear_combination(matrices: Ball, coefficients: Ball) -> Ball:
    return contract(lambda c, m: np.tensordot(c, m, 1), coefficients, matrices, coefficients.shape[-1])
