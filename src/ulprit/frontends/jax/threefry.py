"""JAX's default random keys and bits, from Threefry-2x32 with 20 rounds (Salmon and others).

A key is held as one uint64, high word first, so that whatever moves elements moves keys too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ulprit.numerics.formats import Array

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)  # from the paper, as is the next
_PARITY = np.uint32(0x1BD11BDA)


def is_threefry(value: Any) -> bool:
    """Of an array or its type."""
    return str(getattr(value, "dtype", "")) == "key<fry>"


def joined(high: Array, low: Array) -> Array:
    return np.asarray(high.astype(np.uint64) << np.uint64(32) | low)


def _words(x: Array) -> tuple[Array, Array]:
    return np.asarray(x >> np.uint64(32)).astype(np.uint32), x.astype(np.uint32)


def _hashed(key_high: Array, key_low: Array, a: Array, b: Array) -> list[Array]:
    keys = key_high, key_low, key_high ^ key_low ^ _PARITY
    a, b = a + keys[0], b + keys[1]
    for block in range(1, 6):
        for by in _ROTATIONS[1 - block % 2]:
            a = a + b
            b = (b << np.uint32(by) | b >> np.uint32(32 - by)) ^ a
        a, b = a + keys[block % 3], b + keys[(block + 1) % 3] + np.uint32(block)
    return [np.asarray(a), np.asarray(b)]


def _counters(shape: Sequence[int]) -> tuple[Array, Array]:
    return _words(np.arange(math.prod(shape), dtype=np.uint64).reshape(shape))


def _by_place(keys: Array, count: int) -> list[Array]:
    return _hashed(*_words(keys[..., None]), *_counters([count]))


def _stream(keys: Array, count: int) -> Array:
    """So many words from each key, as they are drawn without `jax_threefry_partitionable`."""
    counts = np.append(np.arange(count), [0] * (count % 2)).astype(np.uint32)
    return np.concatenate(_hashed(*_words(keys[..., None]), *np.split(counts, 2)), -1)[..., :count]


def _is_partitionable() -> bool:
    return bool(jax.config.jax_threefry_partitionable)  # type: ignore[attr-defined]


def _split(p: dict[str, Any], keys: Array) -> Array:
    count = math.prod(p["shape"])
    if _is_partitionable():
        return joined(*_by_place(keys, count)).reshape(p["result_shape"])
    words = _stream(keys, 2 * count)
    return joined(words[..., ::2], words[..., 1::2]).reshape(p["result_shape"])


def _bits(p: dict[str, Any], keys: Array) -> Array:
    count, width = math.prod(p["shape"]), p["bit_width"]
    if _is_partitionable():
        high, low = _by_place(keys, count)
        bits = joined(high, low) if width == 64 else high ^ low
    else:
        words = _stream(keys, -(-count * width // 32))
        pieces = np.ascontiguousarray(words, "<u4")
        bits = joined(*np.split(words, 2, -1)) if width == 64 else pieces.view(f"<u{width // 8}")[..., :count]
    return bits.astype(f"u{width // 8}").reshape(p["result_shape"])


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "threefry2x32": lambda p, *words: _hashed(*words),
    "iota_2x32_shape": lambda p: list(_counters(p["shape"])),
    "random_seed": lambda p, seed: seed.astype(f"u{seed.itemsize}"),
    "random_wrap": lambda p, words: joined(words[..., 0], words[..., 1]),
    "random_unwrap": lambda p, keys: np.stack(_words(keys), -1),
    "random_clone": lambda p, keys: keys,
    "random_fold_in": lambda p, keys, data: joined(
        *_hashed(*_words(keys), *_words(data.astype(np.uint32).astype("u8")))
    ),
    "random_split": _split,
    "random_bits": _bits,
}
