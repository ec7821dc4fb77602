"""Hashes of an array's elements in their logical order, so that neither layout nor device changes them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import xxhash

from ulprit.numerics.formats import Array
from ulprit.session.trace.format import IN_THE_ROW, PARTS, SAMPLED, Batch, divisions

Fingerprint = tuple[int, list[int]]
NOTHING: Fingerprint = (0, [0] * PARTS)
PIECE = 2**22  # chosen: elements that are copied at a time
REMEMBERED = 4096  # chosen: fingerprints of arrays that come again


def _pieces(array: Array) -> Iterator[Array]:
    if array.size <= PIECE or array.flags.c_contiguous:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    elif len(array) == 1:
        yield from _pieces(array[0])
    else:
        for half in np.array_split(array, 2):
            yield from _pieces(half)


def _hashed(array: Array, batch: Batch) -> Fingerprint:
    counts, hashes, running, start = divisions(len(array), batch), {}, xxhash.xxh3_64(), 0
    for count in sorted(counts, reverse=True):
        length = len(array) // count
        if batch and count > 1:
            hashes[count] = _hashed(array[batch[0] * length :][:length], None)[0]
            continue
        for piece in _pieces(array[start:length]):
            running.update(piece.data)
        hashes[count], start = running.intdigest(), length
    return hashes[1], [hashes[count] & 0xFFFF for count in counts] + [0] * (PARTS - len(counts))


class Fingerprinter:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._transposed: dict[Hashable, Fingerprint] = {}

    def of(self, array: Array) -> Fingerprint:
        """Reordering a transposed weight takes far longer than to recognise its memory."""
        array = np.atleast_1d(array)
        if array.size < 2**16 or array.flags.c_contiguous or not array.flags.f_contiguous:
            return _hashed(array, self._batch)
        key = array.shape, _hashed(array.T, None)[0]
        if key not in self._transposed:
            self._transposed = self._transposed if len(self._transposed) < REMEMBERED else {}
            self._transposed[key] = _hashed(array, self._batch)
        return self._transposed[key]

    def sample(self, array: Array) -> Array:
        array = np.atleast_1d(array)
        if not array.size:
            return np.zeros(SAMPLED)
        return np.asarray(array[_places(array.shape, self._batch)].real, np.float64)


def in_slots(fingerprints: Sequence[Fingerprint], slots: int) -> list[Fingerprint]:
    if len(fingerprints) <= slots:
        return [*fingerprints, *[NOTHING] * (slots - len(fingerprints))]
    rest = xxhash.xxh3_64_intdigest(np.array([each[0] for each in fingerprints[slots - 1 :]], "<u8").tobytes())
    return [*fingerprints[: slots - 1], (rest, NOTHING[1])]


@lru_cache(maxsize=REMEMBERED)
def _places(shape: tuple[int, ...], batch: Batch) -> tuple[Array, ...]:
    """Steps of the golden ratio fall into no pattern of rows or columns. A short array is taken whole."""

    def spread(count: int, size: int) -> Array:
        return np.arange(count) % size if size <= count else (np.arange(count) * 0.618034 % 1 * size).astype(np.int64)

    size = int(np.prod(shape))
    first = batch[0] * (size // batch[1]) if batch and shape[0] % batch[1] == 0 else 0
    places = [first + spread(IN_THE_ROW, size // shape[0]), spread(SAMPLED - IN_THE_ROW, size)]
    return np.unravel_index(np.concatenate(places), shape)
