"""Comparing arrays bit for bit."""

from __future__ import annotations

import ctypes

import numpy as np

from ulprit.numerics.formats import Array

BLOCK_ELEMENTS = 2**16  # chosen: the temporaries of one block stay in the processor's cache
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def bits_of(array: Array) -> Array:
    """A view in which equal elements have equal bits, and NaN equals itself."""
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else f"V{array.itemsize}")


def same_bits(first: Array, second: Array) -> bool:
    """Large arrays are compared a piece at a time, with no temporary of their size."""
    if first.size <= BLOCK_ELEMENTS or first.shape != second.shape or first.itemsize != second.itemsize:
        return np.array_equal(bits_of(first), bits_of(second))
    order = np.argsort(first.strides)[::-1]
    first, second = first.transpose(order), second.transpose(order)
    if first.flags.c_contiguous and second.flags.c_contiguous:
        return same_bytes(first.ctypes.data, second.ctypes.data, first.nbytes)
    if len(first) == 1:
        return same_bits(first[0], second[0])
    step = max(1, 16 * BLOCK_ELEMENTS * len(first) // first.size)
    if step >= len(first):
        return np.array_equal(bits_of(first), bits_of(second))
    return all(same_bits(first[at : at + step], second[at : at + step]) for at in range(0, len(first), step))


def same_bytes(first: int, second: int, count: int) -> bool:
    """At two addresses of the host."""
    return not _memcmp(first, second, count)
