"""Discrete Fourier transforms. Each mixes its whole signal, so errors are relative to the transform's norm."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from scipy import fft

from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import COMPLEX_PRODUCT_STEPS, Ball, floating
from ulprit.numerics.formats import Array, widen
from ulprit.rules.linalg.audit import shaped
from ulprit.rules.linalg.bounds import chain_error, roundoff, underflow_level
from ulprit.rules.linalg.matrices import norm, peak
from ulprit.rules.rule import Expected, Outputs, Property, rule

# chosen: libraries are taken to have butterflies for primes up to the first, and to add term by term up to the second.
SMALL_RADIX, LARGEST_RADIX = 7, 150
STEPS_PER_PASS = COMPLEX_PRODUCT_STEPS + 1  # a product with a rounded twiddle factor


def _steps(length: int) -> int:
    """The roundings between an input and an output: a pass for each prime factor.

    With a large prime, Bluestein's method may be used: three transforms of up to four times the length.
    """
    steps, rest = STEPS_PER_PASS, length  # the first is for normalising, or for unpacking a real signal
    has_large_prime = False
    for radix in range(2, LARGEST_RADIX):
        while rest > 1 and rest % radix == 0:
            steps, rest = steps + STEPS_PER_PASS + radix - 1, rest // radix
            has_large_prime = radix > SMALL_RADIX
    if has_large_prime or rest > 1:
        steps += 3 * _steps(4 << length.bit_length() - 1)
    return steps


def _scale(lengths: Sequence[int], normalization: int) -> float:
    """ATen's modes 0, 1 and 2 divide by 1, √n and n."""
    return float(math.prod(lengths) ** (-normalization / 2))


def _expectations(
    x: Array, true: Array, dims: Sequence[int], lengths: Sequence[int], scale: float, got: Array, unseen: Array | float
) -> list[Expected]:
    """With s steps, the error's norm is at most (2√s + s/8)·u·‖y‖, and no element's is above (4√s + s/2)·u·max|y|.

    The second covers a pure tone, whose error gathers in a few places. Both assume twiddle factors good
    to about an ULP, and that no two signals of a batch share a transform. `unseen` is the peak of any
    part that the transform carries along and then drops.
    """
    current, axes, count = arithmetic(), tuple(dims), math.prod(lengths)
    steps, y = sum(map(_steps, lengths)), shaped("the result", got, *true.shape)
    floor = underflow_level() * max(1.0, scale * math.sqrt(count)) * math.sqrt(count)
    typical = scale * norm(x, axes) + floor
    largest = np.maximum(peak(true, axes), typical) + unseen
    # Beyond the range, one infinity turns its neighbours into NaN. Bluestein's convolution is n times larger.
    spoiled = ~(largest < current.storage.largest / 2)
    if current.overflows:
        spoiled |= largest / scale * 4 * count > current.storage.largest
    # chosen: a norm averages over elements, so it gets half of one element's scatter and a quarter of its drift.
    error = (2 * math.sqrt(steps) + steps / 8) * roundoff() + current.storage.u
    distance = norm(y - true, axes)
    expectations: list[Expected] = [
        Ball(true, chain_error(steps, is_complex=False) * largest).unbounded(spoiled),
        Property(
            "the norm of each transform's error",
            distance,
            Ball(np.zeros(distance.shape), error * typical * math.sqrt(2 * count)).unbounded(spoiled),
        ),
    ]
    poisoned = ~np.isfinite(x.real).all(axes)
    if poisoned.any():
        survives = np.asarray(~np.isfinite(y).all(axes))
        expectations.append(
            Property("NaN or infinity reaching the result", survives, Ball(poisoned).unbounded(~poisoned | survives))
        )
    return expectations


@rule("_fft_c2c")
def complex_to_complex(x: Array, dims: list[int], normalization: int, forward: bool, *, got: Outputs) -> list[Expected]:
    if not dims:
        return [x]
    x, lengths = widen(x), [x.shape[dim] for dim in dims]
    scale = _scale(lengths, normalization)
    true = fft.fftn(x, axes=dims) if forward else fft.ifftn(x, axes=dims, norm="forward")
    return _expectations(x, scale * true, dims, lengths, scale, got[0], 0.0)


@rule("_fft_r2c")
def real_to_complex(x: Array, dims: list[int], normalization: int, onesided: bool, *, got: Outputs) -> list[Expected]:
    x, lengths = widen(x), [x.shape[dim] for dim in dims]
    scale = _scale(lengths, normalization)
    true = fft.rfftn(x, axes=dims) if onesided else fft.fftn(x, axes=dims)
    return _expectations(x, scale * true, dims, lengths, scale, got[0], 0.0)


@rule("_fft_c2r")
def complex_to_real(x: Array, dims: list[int], normalization: int, length: int, *, got: Outputs) -> list[Expected]:
    """As PyTorch documents, imaginary parts that a Hermitian signal cannot have are ignored."""
    *others, last = dims
    x = np.take(widen(x), range(min(length // 2 + 1, x.shape[last])), last)
    lengths = [*(x.shape[dim] for dim in others), length]
    scale = _scale(lengths, normalization)
    half = fft.ifftn(x, axes=others, norm="forward") if others else x
    true = fft.irfft(half, length, last, norm="forward")
    return _expectations(x, scale * true, dims, lengths, scale, got[0], scale * peak(half, tuple(dims)))


@rule("fft_fftfreq")
def frequencies(n: int, spacing: Ball) -> Ball:
    cycles = np.arange(n)
    return floating(np.where(2 * cycles < n, cycles, cycles - n)) / (n * floating(spacing))


@rule("fft_rfftfreq")
def real_frequencies(n: int, spacing: Ball) -> Ball:
    return floating(np.arange(n // 2 + 1)) / (n * floating(spacing))
