"""The two kernels of the gradient scaler for mixed precision."""

from __future__ import annotations

from typing import Any

import numpy as np

from ulprit.numerics.ball import Ball, ball
from ulprit.numerics.formats import Array
from ulprit.rules.rule import Expected, Outputs, rule


@rule("_amp_foreach_non_finite_check_and_unscale")  # not tensor by tensor, because they share one flag
def unscale(grads: list[Any], found_inf: Array, inverse_scale: Ball, *, got: Outputs) -> list[Expected]:
    """A part of a large call has only some of the outputs, and only the gradients that those depend on."""
    factor = inverse_scale.reshape([])
    unscaled = [None if own is None else ball(grad) * factor for grad, own in zip(grads, got, strict=False)]
    found = got[-1] is not None and any(not np.isfinite(grad).all() for grad in grads)
    return [*unscaled, np.ones_like(found_inf) if found else found_inf]


@rule("_amp_update_scale")
def update_scale(
    scale: Array, successes: Array, found_inf: Array, growth: float, backoff: float, interval: int
) -> tuple[Ball | Array, Array]:
    """The scale does not grow to infinity."""
    if found_inf.any():
        return ball(scale) * backoff, np.zeros_like(successes)
    if successes.item() + 1 != interval:
        return scale, np.asarray(successes + 1)
    grown = ball(scale) * growth
    return grown if np.isfinite(grown.value.astype(scale.dtype)).all() else scale, np.zeros_like(successes)
