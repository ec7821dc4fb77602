"""Inputs that make faults large, and the sizes and layouts at which kernels go wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ulprit.frontends.upstream import Placement
from ulprit.numerics.formats import Array, format_of, is_float, widen

Shape: TypeAlias = tuple[int, ...]
Draws: TypeAlias = np.random.Generator
LARGE = 100  # its exponential overflows float32, which ends at e⁸⁹


def _one_hot(draws: Draws, shape: Shape) -> Array:
    return np.asarray(np.arange(shape[-1]) == draws.integers(max(shape[-1], 1), size=(*shape[:-1], 1)), np.float64)


def _large(draws: Draws, shape: Shape) -> Array:
    """Even a small array gets a value whose exponential overflows float32."""
    values = draws.normal(0, 32, shape)
    values.flat[np.argmax(values)] = max(values.max(), LARGE)
    return values


def _rising(draws: Draws, shape: Shape) -> Array:
    ramps = [np.linspace(0.1, 1.7, size).reshape(-1, *[1] * back) for back, size in enumerate(shape[::-1][:2])]
    return np.asarray(draws.normal(size=shape) * np.prod(np.broadcast_arrays(*ramps), 0))


def _heavy_ends(draws: Draws, shape: Shape) -> Array:
    """The last element of every line outweighs all others together, so no rounding hides its loss."""
    values = draws.normal(0, max(0.5 / np.sqrt(max(shape)), 2.0**-6), shape)
    for axis in (axis for axis, size in enumerate(shape) if size > 2 or axis == len(shape) - 1):
        ends = np.moveaxis(values, axis, 0)[-1:]
        ends[...] = draws.uniform(1, 2, ends.shape) * draws.choice([-1, 1], ends.shape)
    return values


# What each is for, in order: a lost term; a lost epsilon; a maximum that is not subtracted; a tail that is read as
# zeros; a narrow accumulator; a missing rescale; a wrong index; a tail that a mean or a norm leaves out.
VALUES: dict[str, Callable[[Draws, Shape], Array]] = {
    "small integers": lambda draws, shape: draws.choice([-1.0, 1.0], shape),
    "small values": lambda draws, shape: draws.normal(0, 2.0**-9, shape),
    "large values": _large,
    "negative values": lambda draws, shape: -draws.uniform(1, 5, shape),
    "positive values": lambda draws, shape: draws.uniform(0.5, 1.5, shape),
    "values that grow along the rows and columns": _rising,
    "one-hot rows": _one_hot,
    "rows and columns with a large last element": _heavy_ends,
}


SIGNS = {"negative values": -1, "positive values": 1}


def only_sign(given: Array) -> int:
    """±1 if no value has the other sign, which may then be outside the kernel's domain. Else 0."""
    if not is_float(given) or np.iscomplexobj(given):
        return 0
    values = widen(given)
    return int(np.any(values > 0)) - int(np.any(values < 0))


def is_symmetric(values: Array) -> bool:
    is_mirrored = values.ndim > 1 and np.array_equal(values, values.swapaxes(-1, -2))
    return is_mirrored and bool(np.any(values != values.flat[:1]))


def hostile(given: Array, kind: str, draws: Draws, valid: tuple[float, float] | None) -> Array:
    """Without a valid range, what the given values suggest is kept: one sign, zeros among others, a mask, symmetry."""
    own = format_of(given.dtype)
    if own is None or not given.ndim or given.size <= 1:
        return given
    old, new = widen(given), VALUES[kind](draws, given.shape)
    if np.iscomplexobj(old):
        return np.asarray(new + 1j * VALUES[kind](draws, given.shape), given.dtype)
    if valid is not None:
        low, high = max(valid[0], -own.largest), min(valid[1], own.largest)
        reach = -low if new.max() < 0 else high if new.min() > 0 else 0  # values of one sign keep it if they can
        new = new * min(1, reach / np.abs(new).max()) if reach > 0 else new
        inside = np.clip(np.where(new < low, 2 * low - new, new), low, high)
        rounded = inside.astype(given.dtype)
        return np.asarray(np.where((widen(rounded) < low) | (widen(rounded) > high), given, rounded))
    if np.unique(old.flat[:4096]).size == 2 == np.unique(old).size:
        return given
    if sign := only_sign(given):
        new = np.copysign(np.where(new == 0, 2.0**-4, new), sign)
        new = new / max(1.0, np.abs(new).max()) if np.abs(old).max() < 1 else new  # they may be probabilities
    if is_symmetric(old):
        return given
    is_structure = ~np.isfinite(old) | (np.abs(old) > own.largest / 4) | ((old == 0) & old.any())
    return np.asarray(np.where(is_structure, old, np.clip(new, -own.largest, own.largest)), given.dtype)


def with_a_row_of_zeros(given: Array, valid: tuple[float, float] | None) -> Array | None:
    """None where zero may be outside the domain, or a row of them would break a symmetry."""
    has_zero = not only_sign(given) if valid is None else valid[0] <= 0 <= valid[1]
    if not (is_float(given) and given.ndim > 1 and given.size and has_zero) or is_symmetric(widen(given)):
        return None
    values = given.copy()
    values[(-1,) * (given.ndim - 1)] = 0
    return values


def across(given: Array, valid: tuple[float, float], draws: Draws) -> Array | None:
    """For a declared range that reaches beyond the large values. One that is far wider only stands for a sign."""
    own, reach = format_of(given.dtype), max(map(abs, valid))
    if own is None or np.iscomplexobj(given) or not LARGE < reach < min(own.largest, 2.0**40):
        return None
    values = np.asarray(draws.uniform(*valid, given.shape), given.dtype)
    return np.where((widen(values) < valid[0]) | (widen(values) > valid[1]), given, values)


def nudged(given: Array, share: float, draws: Draws, valid: tuple[float, float] | None) -> Array:
    """Each value a little nearer to zero, so that it is rounded anew."""
    new = np.asarray(widen(given) * (1 - share * draws.random(given.shape)), given.dtype)
    return new if valid is None else np.where((widen(new) < valid[0]) | (widen(new) > valid[1]), given, new)


def sizes_near(length: int) -> list[int]:
    below = 1 << (length.bit_length() - 1)
    return sorted({1, 7, below - 1, below, below + 1, length - 1, length + 1, 2 * below, 2 * below + 1} - {0, length})


def resized(given: Array, length: int, new_length: int, draws: Draws, valid: tuple[float, float] | None) -> Array:
    """Every axis of this length gets the new one, and the values are drawn from the given ones."""
    shape = tuple(new_length if size == length else size for size in given.shape)
    if shape == given.shape or not is_float(given):
        return given
    if is_symmetric(given):
        # Copies along the diagonal, and halved ones beside them, keep it symmetric, and definite if it was.
        places = np.ix_(*(np.arange(new) % old for new, old in zip(shape, given.shape, strict=True)))
        blocks = np.arange(shape[-1]) // given.shape[-1]
        halves = np.asarray(widen(given) / 2, given.dtype)
        if np.unique(widen(given)).size == 2:  # a mask or a multiple of the identity, and it has to stay one
            halves = np.where(np.eye(given.shape[-1], dtype=bool), given[..., :1, -1:], given)
        beside = halves if valid is None else np.where(widen(halves) == np.clip(widen(halves), *valid), halves, given)
        return np.where(blocks[:, None] == blocks, given[places], beside[places])
    return np.asarray(draws.choice(given.ravel(), shape))


def dense_strides(shape: Sequence[int], order: Sequence[int], padding: int = 0, step: int = 1) -> tuple[int, ...]:
    """`order` lists the axes from the fastest to the slowest."""
    strides = [0] * len(shape)
    for axis in order:
        strides[axis], step = step, step * max(shape[axis], 1) + padding
    return tuple(strides)


def other_layouts(shape: Shape) -> Iterator[tuple[Placement, tuple[int, ...], int]]:
    """With their strides and offsets."""
    usual = list(range(len(shape)))[::-1]
    if len(shape) > 1:
        yield Placement.TRANSPOSED, dense_strides(shape, [usual[1], usual[0], *usual[2:]]), 0
        yield Placement.PADDED, dense_strides(shape, usual, padding=3), 0
    yield Placement.STEPPED, dense_strides(shape, usual, step=2), 0
    yield Placement.UNALIGNED, dense_strides(shape, usual), 1
