"""Rows far below zero, which show a softmax that subtracts another maximum than the row's own, or pads with 0."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from ulprit.commands.verify.inputs import is_symmetric, only_sign
from ulprit.judging.jitter.runs import Quiet
from ulprit.numerics.ball import Radius
from ulprit.numerics.formats import Array, is_float, widen
from ulprit.numerics.noise import Model, Sharing, finite
from ulprit.rules.call import Output

LOWEST = -112  # its exponential vanishes in float32, and bfloat16 still holds halves there
MOST_ARGUMENTS = 8  # chosen: each takes several runs of the reference
# Chosen: far above such rows and below any mask in use; a change that no rounding makes.
MASKS_FROM, NEARLY_ALL = 1000, 3 / 4
_EXPONENTIAL, _OF_A_NORM = re.compile("softmax|^exp2?$|logsumexp"), re.compile("norm|sqrt|pow|^var|^std")


def variants(given: Array, draws: np.random.Generator) -> tuple[Array, Array] | None:
    """The same rows lowered, and about zero. None where one sign or symmetry may be the domain."""
    if not is_float(given) or np.iscomplexobj(given) or given.itemsize < 2:
        return None
    rows, old = given.shape[:-1], widen(given)
    if only_sign(given) or is_symmetric(old) or not old.any():
        return None
    levels = np.linspace(LOWEST, 0, math.prod(rows)).round().reshape(*rows, 1)
    plain = np.asarray(draws.integers(-4, 5, given.shape) / 2)

    def masked(values: Array) -> Array:
        return np.asarray(np.where(np.abs(old) < MASKS_FROM, values, old), given.dtype)

    return masked(plain + levels), masked(plain)


class Softmaxes(Quiet):
    """Finds a reference that takes exponentials and has no norm, nor a root or a power that may be one.

    The usual 16-bit forms of a norm overflow or cancel on such rows, whose mean no network gives them.
    """

    def __init__(self) -> None:
        super().__init__(Model())
        self._names: set[str] = set()

    def step(self, value: Array, radius: Radius, sharing: Sharing = Sharing.NONE) -> Array:
        self._names.add(self.name)
        return value

    @property
    def are_found(self) -> bool:
        return any(map(_EXPONENTIAL.search, self._names)) and not any(map(_OF_A_NORM.search, self._names))


def unmasked(*results: Array) -> list[Array]:
    """With zeros where the last has a mask's size, as a log_softmax keeps it. A large loss is no mask."""
    is_mask = np.abs(results[-1]) >= MASKS_FROM
    return [each if is_mask.all() else np.where(is_mask, 0, each) for each in results]


def spoil(lowered: Sequence[Output], plain: Sequence[Output]) -> bool:
    """Whether lowering has made more results NaN or infinite, or has changed the first by nearly its own size.

    Smaller changes may be a sound kernel's, which rounds a scaled score or a logsumexp near −100 to bfloat16.
    """

    def count(outputs: Sequence[Output]) -> int:
        return sum(int(np.sum(~np.isfinite(widen(each.value)))) for each in outputs if each.value is not None)

    moved, usual = unmasked(*(widen(np.asarray(each[0].value)) for each in (lowered, plain)))
    with np.errstate(invalid="ignore"):
        change, size = (np.abs(finite(each)).max(initial=0) for each in (moved - usual, usual))
    return count(lowered) > count(plain) or bool(change > NEARLY_ALL * size)
