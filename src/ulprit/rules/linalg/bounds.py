"""How far rounding can move a sound factorisation or solve."""

from __future__ import annotations

import math

import numpy as np

from ulprit.numerics.arithmetic import REFERENCE_U, Arithmetic, Sums, arithmetic
from ulprit.numerics.formats import FLOAT32, FLOAT64, Array
from ulprit.numerics.sums import BAND_WIDTH
from ulprit.rules.linalg.matrices import divisor, peak, singular_values

# Besides its sum, an element goes through a division or a square root, of up to 3 ULP (OpenCL), which is 6u.
LAST_STEP = 6
# Iterations stop once what is left is below this many u of the norm (the largest tolerance of LAPACK's bdsqr).
DEFLATION = 100
# chosen: to cover GPUs' Jacobi methods, which rotate every column against every other in each sweep.
JACOBI_SWEEPS = 10
QR_SWEEPS = 2  # chosen: about as many as the shifted QR iteration takes for each value


def roundoff(is_complex: bool = False) -> float:
    """The u of one step, with the reference's own. A complex step takes two real ones for each part.

    Wide data is never granted 16-bit steps: hundreds of those would explain any result at all.
    """
    current = arithmetic()
    steps = current.steps if current.steps.bits >= min(current.storage.bits, FLOAT32.bits) else None
    return ((steps or Arithmetic.sound(current.storage).steps).u + REFERENCE_U) * (2 if is_complex else 1)


def underflow_level() -> float:
    """The size below which a value's error stops shrinking with it."""
    current = arithmetic()
    return current.storage.smallest_normal / (current.storage.u if current.flushes else 0.5)


def scatter(steps: int, is_complex: bool) -> float:
    """The relative error of independent roundings: (4·√steps + 6)·u."""
    return (BAND_WIDTH * math.sqrt(steps) + LAST_STEP) * roundoff(is_complex)


def drift(steps: int, is_complex: bool) -> float:
    """The relative error of roundings that all go one way, as on repeated entries: steps·u/2.

    As for plain sums, it is lawful only while half of the digits survive.
    """
    current, u = arithmetic(), roundoff(is_complex)
    if steps * u / 2 <= math.sqrt(u):
        return steps * u / 2
    current.notes.longest_sum = max(current.notes.longest_sum, steps)
    return steps * u / 2 if current.sums is Sums.WORST else math.sqrt(u)


def chain_error(steps: int, is_complex: bool) -> float:
    """The error of so many steps, relative to the largest intermediate result."""
    return scatter(steps, is_complex) + drift(steps, is_complex)


def reflection_error(a: Array) -> float:
    """The error of Householder QR, relative to each column's norm: min(m, n) reflections, each a sum of m terms."""
    return 2 * chain_error(a.shape[-2] + min(a.shape[-2:]), np.iscomplexobj(a))  # chosen: twice, as H = I − 2·v·vᵀ


def iteration_error(a: Array, sweeps: int = JACOBI_SWEEPS) -> float:
    """The error of an eigenvalue or singular value iteration, relative to the matrix's 2-norm."""
    is_complex = np.iscomplexobj(a)
    steps = max(a.shape[-2:]) + sweeps * min(a.shape[-2:])
    return chain_error(steps, is_complex) + DEFLATION * roundoff()


def spread(a: Array, b: Array) -> Array:
    """√Σ|a·b|² for each element of a·b: the size of its partial sums, where the terms' signs are mixed.

    It follows any scaling of rows and columns, which a norm of the whole matrix would not.
    """
    a, b, floor = np.abs(a), np.abs(b), underflow_level()
    a, b = a + floor, b + floor
    rows, columns = peak(a, -1), peak(b, -2)
    squares = np.square(a / rows) @ np.square(b / columns)
    return np.asarray(np.sqrt(squares + FLOAT64.smallest_normal) * rows * columns + floor)


def may_break_down(a: Array, size_of_b: Array | float = 1.0) -> Array:
    """For each matrix, whether rounding may make it singular, or a solve with it may overflow.

    Rows and columns are equilibrated first, because bad scaling alone does elimination no harm.
    """
    columns = divisor(peak(a, -2))
    rows = divisor(peak(a / columns, -1))
    values = singular_values(a / columns / rows)
    singular = values[..., -1] <= chain_error(max(a.shape[-2:]), np.iscomplexobj(a)) * values[..., 0]
    gain = (peak(1 / rows) * np.maximum(peak(1 / columns), 1.0))[..., 0, 0] / values[..., -1]
    return np.asarray(singular | (gain * np.maximum(size_of_b, 1.0) * a.shape[-1] > arithmetic().storage.largest))
