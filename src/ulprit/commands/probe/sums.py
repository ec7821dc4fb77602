"""The inside of products and sums: operand bits, accumulator, and the order of the additions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from ulprit.commands.probe.inputs import digest, format_for, noise
from ulprit.commands.probe.rounding import FRACTIONS, SIGNS, mode_of, square_with_a_tail
from ulprit.numerics.formats import FLOAT16, Array, DType, widen
from ulprit.session.device import Device
from ulprit.session.trace.probe import ProbedProduct, ProbedSum, RoundingMode

TERMS, COLUMNS = 256, 64  # chosen: libraries leave small products to other kernels
MOST_BITS, MOST_SPLITS = 64, 8  # chosen: limits of the searches, beyond any known accumulator and split
# Where three terms go. Some orders cancel the large ones first, and would hide a narrow accumulator.
PLACES = [*itertools.permutations((0, 1, 2)), *itertools.permutations((0, TERMS // 2, TERMS - 1))]
# The sum of each row's terms, each multiplied by one factor.
RowSums = Callable[[Array, float], Array]


def row_sums(device: Device, op: str, dtype: DType) -> RowSums:
    def sums(rows: Array, factor: float) -> Array:
        a = np.pad(rows, ((0, -len(rows) % COLUMNS), (0, 0))).astype(dtype)
        # cuBLAS takes e5m2 for only one of the factors.
        b = np.full((COLUMNS, a.shape[1]), factor, ml_dtypes.float8_e4m3fn if dtype.itemsize == 1 else dtype)
        if op == "convolution":
            result = device.compute(op, a.T.reshape(1, a.shape[1], -1, 8), b[:, :, None, None])[0, 0].ravel()
        else:
            result = device.compute(op, a) if op == "sum" else device.compute(op, a, b.T)[:, 0]
        return widen(result)[: len(rows)]

    return sums


def first_false(kept: Array) -> int:
    return int(np.argmin(np.append(kept, False)))


def _operand_bits(sums: RowSums, dtype: DType) -> int:
    rows = np.zeros((format_for(dtype).bits - 1, TERMS))
    rows[:, 0] = 1 + 0.5 ** np.arange(1, len(rows) + 1)
    return 1 + first_false(sums(rows, 1) == rows[:, 0])


def _survivors(sums: RowSums, large: Array, small: Array) -> Array:
    """large + small − large, for each of the places."""
    rows = np.zeros((len(PLACES), len(small), TERMS))
    for own, places in zip(rows, PLACES, strict=True):
        own[:, list(places)] = np.stack(np.broadcast_arrays(large, small, -large), 1)
    return sums(rows.reshape(-1, TERMS), 1).reshape(len(PLACES), -1)


def _accumulator(sums: RowSums, dtype: DType) -> tuple[int, RoundingMode | None]:
    large = 2.0**15
    small = large * 0.5 ** np.arange(1, MOST_BITS)
    small = small[small >= format_for(dtype).smallest_normal]
    bits = 1 + first_false(np.all(_survivors(sums, np.asarray(large), small) == small, 0))
    if bits > len(small):
        return bits, None
    small = SIGNS * FRACTIONS * large * 2.0 ** (1 - bits)
    found = _survivors(sums, SIGNS * large, small)
    rounded = found[np.all(found != small, 1) & [places[0] < places[2] for places in PLACES]]  # or the signs swap
    return bits, mode_of(np.abs(rounded) > np.abs(small)) if rounded.size else None


def _keeps_products_exact(sums: RowSums, dtype: DType) -> bool:
    """x·x − x·x leaves a rounding error only if one of the products is fused. Both have to lie in one lane."""
    factor, rows = square_with_a_tail(dtype), np.zeros((8, TERMS))
    rows[:, 0], rows[np.arange(8), 2 ** np.arange(8)] = factor, -factor
    return bool(sums(rows, factor).any())


def _order(sums: RowSums, dtype: DType) -> str | None:
    """Among ones, a huge first term and its negative at place j swallow every term that meets either before they
    meet each other. What is missing from the sum is the size of the smallest partial sum that has both."""
    own = format_for(dtype)
    length = min(2048, 2**own.bits // (8 if own == FLOAT16 else 1))
    unit, huge = (own.smallest, 2.0**15) if own == FLOAT16 else (1.0, 2.0**100)
    rows = np.full((length - 1, length), unit)
    rows[:, 0], rows[np.arange(length - 1), np.arange(1, length)] = huge, -huge
    sizes = length - sums(rows, 1) / unit
    is_readable = np.all((sizes == np.rint(sizes)) & (sizes >= 2)) and sizes.min() < length
    return describe_order(sizes.astype(int)) if is_readable else None


def describe_order(sizes: Array) -> str:
    """`sizes[j - 1]` counts the terms of the smallest partial sum that has terms 0 and j."""
    length, step, lanes = len(sizes) + 1, int(sizes.min()), int(sizes.argmin()) + 1
    if step > 2:
        return f"{step} terms at once"
    lane = sizes[lanes - 1 :: lanes]
    run = 1 + first_false(lane == np.arange(2, len(lane) + 2))
    prefix, later = f"{lanes} lanes, each " * (lanes > 1), np.unique(lane[run - 1 :])
    if run > len(lane) or (lanes > 1 and later[0] >= length - lanes):
        return f"{prefix}sequential"
    if run == 2 and len(later) <= math.log2(length):
        return f"{prefix}pairwise"
    if run == 2:
        return f"{prefix}pairs, then sequential"
    parts = math.ceil(length / (run * lanes))
    return f"{prefix}split in {parts} parts" if parts <= MOST_SPLITS else f"{prefix}in blocks of {run}"


def product(device: Device, op: str, dtype: DType) -> ProbedProduct:
    sums = row_sums(device, op, dtype)
    operand_bits, (bits, mode) = _operand_bits(sums, dtype), _accumulator(sums, dtype)
    fma = _keeps_products_exact(sums, dtype) if operand_bits == bits == format_for(dtype).bits else None
    shapes = [(2, 32, 12, 12), (16, 32, 3, 3)] if op == "convolution" else [(64, 1024), (1024, 64)]
    order, result = _order(sums, dtype), device.compute(op, *(noise(dtype, *shape) for shape in shapes))
    return ProbedProduct(operand_bits, bits, mode, fma, order, digest(result))


def total(device: Device, dtype: DType) -> ProbedSum:
    sums = row_sums(device, "sum", dtype)
    results = [device.compute("sum", noise(dtype, *shape)) for shape in ((64, 1000), (1, 2**18))]
    return ProbedSum(*_accumulator(sums, dtype), _order(sums, dtype), digest(np.concatenate(results)))
