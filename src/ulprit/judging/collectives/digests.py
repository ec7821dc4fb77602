"""What a rank keeps of an array that it gives to a collective or gets from one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash

from ulprit.numerics.formats import Array, DType, format_of, widen
from ulprit.verdicts import Word

# Chosen, so that the digests of one tensor take about 8 kB. A tensor that is cut into parts shares them out.
WHOLE, SAMPLED, BLOCKS, FEWEST = 1024, 128, 256, 8
LONGEST_BLOCK = 2**20  # chosen: elements, which bounds the table of signs
SHIFTS = 1021  # chosen: successive calls start at other places in that table
AT_A_TIME = 2**15  # chosen: elements that are widened at once, and stay in the cache
GOLDEN = 0.6180339887498949  # steps of the golden ratio fall into no pattern of rows or columns


class Reduction(Word):
    SUM = "sum"
    AVG = "avg"
    PRODUCT = "product"
    MIN = "min"
    MAX = "max"
    BAND = "band"
    BOR = "bor"
    BXOR = "bxor"


class Place(NamedTuple):
    """Names one piece of a call alike on every rank. Ranks are those within the group."""

    tensor: int  # of a coalesced call
    sender: int | None  # None: reduced over all ranks
    receiver: int | None  # None: every rank gets it


@dataclass(frozen=True)
class Digest:
    """Moved data has only its size, in bytes, its fingerprint and its dtype.

    `blocks` has a column for each block: its signed sum, and for floats its 2-norm and its largest magnitude.
    """

    size: int
    fingerprint: int
    dtype: DType
    sample: Array | None = None
    blocks: Array | None = None

    @property
    def is_whole(self) -> bool:
        return self.sample is None or len(self.sample) == self.size


def of_moved(flat: Array) -> Digest:
    return Digest(flat.nbytes, _fingerprint(flat), flat.dtype)


def of_reduced(flat: Array, reduction: Reduction, parts: int, seed: int) -> Digest:
    """`seed` picks the sample and the signs, so all ranks need the same."""
    flat = np.ascontiguousarray(flat)
    flat = flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat
    flat = flat.view(np.uint8) != 0 if flat.dtype.kind == "b" else flat
    is_small = flat.size <= max(WHOLE // parts, FEWEST)
    sample = np.array(widen(flat if is_small else flat[places(flat.size, max(SAMPLED // parts, FEWEST), seed)]))
    blocks = None
    if not is_small and reduction in (Reduction.SUM, Reduction.AVG) and flat.dtype.kind != "b":
        blocks = _blocks(flat, max(BLOCKS // parts, FEWEST, -(-flat.size // LONGEST_BLOCK)), seed)
    if format_of(flat.dtype) is not None and (blocks is None or not np.isfinite(blocks[2]).all()):
        # A NaN's payload depends on the order of the operands, and so does the sign of the larger of two zeros.
        flat = np.where(flat != flat, np.array(np.nan, flat.dtype), np.where(flat == 0, np.zeros((), flat.dtype), flat))
    return Digest(flat.size, _fingerprint(flat), flat.dtype, sample, blocks)


def places(size: int, count: int, seed: int) -> Array:
    """Of the sample. It has both ends, where chunks are cut."""
    if count == size:
        return np.arange(size)
    inner = (np.arange(count - 2) + seed % 2**20 * count) * GOLDEN % 1 * size
    return np.concatenate([[0], np.sort(inner.astype(np.int64)), [size - 1]])


def block_length(size: int, count: int) -> int:
    return -(-size // count)


def _fingerprint(flat: Array) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(flat).view(np.uint8).data)


@cache
def _signs() -> Array:
    """From the generator's raw bits, which NumPy keeps the same in every release."""
    raw = np.random.PCG64(0).random_raw((LONGEST_BLOCK + SHIFTS) // 64 + 1).astype("<u8")
    return np.asarray(1 - 2 * np.unpackbits(raw.view(np.uint8)).astype(np.int8))


def _blocks(flat: Array, count: int, seed: int) -> Array:
    length = block_length(flat.size, count)
    is_float, step = format_of(flat.dtype) is not None, max(AT_A_TIME // length, 1) * length
    signs = _signs()[seed % SHIFTS :][:length].astype(np.float64 if is_float else np.int64)
    columns = []
    for start in range(0, flat.size, step):
        run = widen(flat[start : start + step])
        rows = (np.pad(run, (0, -run.size % length)) if run.size % length else run).reshape(-1, length)
        sums = np.einsum("ij,j->i", rows, signs)
        columns.append([sums, *_sizes(rows, flat.itemsize == 8)] if is_float else [sums])
    found = np.concatenate(columns, axis=1)
    return np.pad(found, ((0, 0), (0, count - found.shape[1])))


def _sizes(rows: Array, may_overflow: bool) -> tuple[Array, Array]:
    """Only the squares of float64 can leave its range."""
    peaks = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    scales = np.where(peaks > 0, peaks, 1.0) if may_overflow else np.ones(len(rows))
    scaled = rows / scales[:, None] if may_overflow else rows
    return np.sqrt(np.einsum("ij,ij->i", scaled, scaled)) * scales, peaks
