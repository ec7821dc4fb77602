"""A transform computed as it is defined, one sum for each frequency. That errs by more than any FFT."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum

import numpy as np
from scipy import fft

from ulprit.numerics.formats import Array, format_of, widen
from ulprit.numerics.sums import BAND_WIDTH
from ulprit.rules.linalg.matrices import norm, peak

ANGLE_ROUNDINGS = 4  # of 2π, and of its products with j, k and 1/n
LEAST_SHARE = 1 / 100  # chosen: of the usual bound: one rounding of each angle gives several times as much


class Transform(Enum):
    FORWARD = "fft"
    INVERSE = "ifft"


@np.errstate(all="ignore")
def doubt(x: Array, axes: Sequence[int], way: Transform, result: Array) -> str | None:
    """Why a result that no FFT gives may still be right, if its errors are those of rounded angles in size and spread.

    A sum of n terms errs by 4·√n·u·(‖x‖ + |yₖ|). The angle 2π·j·k/n is rounded four times, which moves yₖ by
    4u·(2πk/n)·‖j·x‖. No element may exceed that in the 1-norm, which a tone comes near, nor ∛u of the largest
    result. The upper quartile has to lie between a hundredth of it and all of it in the 2-norm. Several axes add up.
    It does not hold for twiddle factors that come from powers or from a recurrence.
    """
    own, x, along = format_of(result.dtype), widen(x), tuple(axes)
    assert own is not None
    count = math.prod(x.shape[axis] for axis in axes)
    scale, true = (1, fft.fftn(x, axes=axes)) if way is Transform.FORWARD else (1 / count, fft.ifftn(x, axes=axes))
    usual = worst = BAND_WIDTH * math.sqrt(count) * (scale * norm(x, along) + np.abs(true))
    for axis in axes:
        places = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
        turns = ANGLE_ROUNDINGS * scale * 2 * math.pi * places / x.shape[axis]
        usual = usual + turns * norm(places * x, along)
        worst = worst + turns * np.abs(places * x).sum(along, keepdims=True)
    errors = np.abs(widen(result) - true) / own.u
    worst = np.minimum(worst, peak(true, along) / own.u ** (2 / 3))
    if np.all(errors <= worst) and LEAST_SHARE <= np.nanquantile(errors / usual, 0.75) <= 1:
        return "it errs by more than an FFT, and as a plain sum with rounded angles may. A fault could look the same"
    return None
