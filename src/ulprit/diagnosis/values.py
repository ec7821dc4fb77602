"""What operands are filled with: a NumPy expression that a repro can print, or the program's own values."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ulprit.diagnosis.trial import Operand, Shape, Trial
from ulprit.numerics.formats import Array, is_float, widen

ONES = "np.ones({shape})"
ZEROS = "np.zeros({shape})"
SIGNS = "rng.choice([-1, 1], {shape})"
SMALL_INTEGERS = "rng.randint(1, 9, {shape})"
NORMAL = "rng.standard_normal({shape})"
RAMP = "np.linspace(1, 2, {size}).reshape({shape})"
DOMINANT_DIAGONAL = "np.ones({shape}) + {columns} * np.eye({rows}, {columns})"
COMPLEX_NORMAL = "rng.standard_normal({shape}) + 1j * rng.standard_normal({shape})"
BITS = "rng.randint(0, 2, {shape})"
# From the top, so that the largest index is always there. For a whole row it is a permutation.
COUNTDOWN = "({last} - np.arange({size}).reshape({shape})) % {limit}"
COUNT_UP = "np.arange({size}).reshape({shape})"
INDICES = "rng.randint(0, {limit}, {shape})"
SPECIAL_FIRST = "np.where(np.arange({size}).reshape({shape}) == 0, SPECIAL, rng.standard_normal({shape}))"

WHOLE_NUMBERS = (ONES, SIGNS, SMALL_INTEGERS)
SPECIAL_VALUES: dict[str, tuple[str, Callable[[Array], Array]]] = {
    "NaN": ("np.nan", np.isnan),
    "infinity": ("np.inf", np.isposinf),
    "-infinity": ("-np.inf", np.isneginf),
}
FILLER = (101, -103)  # chosen: around and between the elements, so that most stray reads and writes change something
SAMPLED = 2**16  # chosen: elements from which a fill's range is taken


def candidates(operand: Operand, own: Array, distinct: bool) -> list[str]:
    """Synthetic fills, the simplest first. With `distinct`, those that have no ties come first."""
    if operand.dtype == "bool":
        return [ONES, ZEROS, BITS]
    if operand.limit is not None:
        return [COUNTDOWN, INDICES, ZEROS]
    sample = widen(own.flat[:: max(1, own.size // SAMPLED)])
    if not operand.is_float:
        low, high = (int(sample.min()), int(sample.max())) if sample.size else (0, 0)
        return [ONES, *[f"rng.randint({low}, {high + 1}, {{shape}}, np.int64)"] * (high < 2**63 - 1)]
    generic = [COMPLEX_NORMAL if np.iscomplexobj(own) else NORMAL, RAMP]
    if operand.is_matrix:
        generic.append(DOMINANT_DIAGONAL)
    ordered = [*generic, *WHOLE_NUMBERS] if distinct else [*WHOLE_NUMBERS, *generic]
    return list(dict.fromkeys([*ordered, ZEROS, *_like(sample.real, value_at_anchor(operand, own).real)]))


def _like(sample: Array, at_fault: float) -> Iterator[str]:
    """Fills that keep only the data's range, rounded to three digits at most, or its special values."""
    for digits in (1, 2, 3) if math.isfinite(at_fault) else ():
        yield f"np.full({{shape}}, {_rounded(at_fault, digits)})"
    for spelling, is_special in SPECIAL_VALUES.values():
        if is_special(sample).any():
            yield f"np.full({{shape}}, {spelling})"
            yield SPECIAL_FIRST.replace("SPECIAL", spelling)
    finite = sample[np.isfinite(sample)]
    if finite.size > 1 and np.ptp(finite) < math.inf:
        yield f"rng.normal({_rounded(finite.mean(), 2)}, {_rounded(finite.std(), 1)}, {{shape}})"
        yield f"rng.uniform({_rounded(finite.min(), 3)}, {_rounded(finite.max(), 3)}, {{shape}})"


def _rounded(value: float, digits: int) -> str:
    return f"{float(f'{value:.{digits}g}'):g}"


def value_at_anchor(operand: Operand, own: Array) -> complex:
    return complex(widen(np.asarray(own[operand.anchor]))) if own.size else 0j


def stored_shape(members: list[Operand]) -> Shape:
    """Of the array that holds a memory's contents: the first operand's, unless it has gaps or neighbours."""
    length = max(each.end for each in members)
    return members[0].shape if length == members[0].size else (length,)


def expression(members: list[Operand]) -> str | None:
    """The NumPy code for a memory's contents, or None where they are the program's own."""
    first, shape = members[0], stored_shape(members)
    if first.fill is None:
        return None
    rows, columns = (1, 1, *shape)[-2:]
    text = repr(shape[0] if len(shape) == 1 else shape)
    filled = first.fill.format(
        shape=text, size=math.prod(shape), limit=first.limit, last=(first.limit or 1) - 1, rows=rows, columns=columns
    )
    return filled.replace(f".reshape({text})", "") if len(shape) == 1 else filled


def own_contents(trial: Trial, originals: Mapping[str, Array]) -> dict[str, Array]:
    """Each memory that holds the program's values, under its first operand's name, in types that NumPy can save."""
    contents = {}
    for members in trial.memories.values():
        if members[0].fill is not None:
            continue
        parts = [_storable(_window(each, originals[each.name], trial.seed)) for each in members]
        shape = stored_shape(members)
        memory = np.tile(np.array(FILLER).astype(parts[0].dtype), math.prod(shape) // 2 + 1)[: math.prod(shape)]
        for each, part in zip(members, parts, strict=True):
            strides = [stride * memory.itemsize for stride in each.strides]
            view = np.lib.stride_tricks.as_strided(memory[each.offset :], each.shape, strides)
            view[...] = np.conj(part) if each.is_conjugate else part
        contents[members[0].name] = memory.reshape(shape)
    return contents


def _window(operand: Operand, own: Array, seed: int) -> Array:
    """The program's values cropped around the anchor, or repeated, to the operand's shape."""
    for axis, (size, anchor) in enumerate(zip(operand.shape, operand.anchor, strict=True)):
        first = max(0, anchor + 1 - size) + seed * size
        if first + size <= own.shape[axis]:
            own = own[(*[slice(None)] * axis, slice(first, first + size))]
        elif size != own.shape[axis]:
            own = np.take(own, first + np.arange(size), axis, mode="wrap")
    if operand.limit is not None and np.any(own >= operand.limit):
        # Offsets have to stay in order.
        is_sorted = bool(np.all(np.diff(own.ravel()) >= 0))
        return np.asarray(np.minimum(own, operand.limit - 1) if is_sorted else own % operand.limit)
    return own


def _storable(values: Array) -> Array:
    is_numpy_type = values.dtype.type.__module__ == "numpy"
    return values.astype(np.float32) if is_float(values) and not is_numpy_type else values


def seeding(trial: Trial, lines: list[str]) -> list[str]:
    """These statements, after one that makes `rng` if they draw from it."""
    draws = any(re.search(r"\brng\.", line) for line in lines)
    return [f"rng = np.random.RandomState({trial.seed})"] * draws + lines
