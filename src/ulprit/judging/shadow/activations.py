"""Recognises an activation by its values, however a side spells it."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import scipy.special

from ulprit.judging.shadow.likeness import gap, sampled
from ulprit.judging.shadow.values import Stretch
from ulprit.numerics.formats import Array

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "erf GELU": lambda x: x * scipy.special.ndtr(x),
    "tanh GELU": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "quick GELU": lambda x: x * scipy.special.expit(1.702 * x),
    "SiLU": lambda x: x * scipy.special.expit(x),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "ReLU": lambda x: np.maximum(x, 0),
    "squared ReLU": lambda x: np.maximum(x, 0) ** 2,
    "tanh": np.tanh,
    "sigmoid": scipy.special.expit,
}


def _found_in(stretch: Stretch) -> tuple[str, list[str]] | None:
    """Its name, and the ops that follow it. A stretch may also end at the gate for its input."""
    for source in (each for each in stretch.inputs if each.format and not each.is_a_table):
        x, steps = sampled(stretch.values[source]).real, stretch.computing
        for at in (at for at in reversed(range(len(steps))) if steps[at].results[0].shape == source.shape):
            y, later = sampled(stretch.values[steps[at].results[0]]), [each.name for each in steps[at + 1 :]]
            for values, rest in ((y, later), (x * y, [*later, "gate"]), (x * y / 2, [*later, "gate"])):
                # Literals in 16 bits leave a GELU between its variants, so only a clear winner is named.
                best, second = sorted((gap(values, each(x)), name) for name, each in ACTIVATIONS.items())[:2]
                if best[0] <= min(second[0] / 100, 1e-6):
                    return best[1], rest
    return None


def difference(own: Stretch, other: Stretch) -> str | None:
    mine, theirs = _found_in(own), _found_in(other)
    if mine is None or theirs is None or mine[0] == theirs[0] or mine[1] != theirs[1]:
        return None
    return f"the activation is {mine[0]} here, {theirs[0]} there"
