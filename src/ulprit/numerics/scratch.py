"""Host memory that is used again and again. Fresh pages cost several times as much as the copy into them."""

from __future__ import annotations

import sys
import threading

import numpy as np

from ulprit.numerics.formats import Array

SMALLEST, KEPT = 2**16, 3 * 2**26  # chosen: bytes
MOST_BUFFERS = 16  # chosen: more than one call holds at a time
ALIGNMENT = 64  # as PyTorch's own, since kernels pick their path by an address's low bits

_buffers = threading.local()


def borrowed(count: int) -> Array:
    """So many bytes of any content. They return by themselves when no array or tensor views them any more."""
    kept: list[Array] = vars(_buffers).setdefault("kept", [])
    free = [at for at in range(len(kept)) if sys.getrefcount(kept[at]) == 2]
    fitting = [kept[at] for at in free if len(kept[at]) >= count + ALIGNMENT]
    buffer = min(fitting, key=len) if fitting else np.empty(count + ALIGNMENT, np.uint8)
    if not fitting and len(buffer) <= KEPT:
        while sum(map(len, kept)) + len(buffer) > KEPT or len(kept) >= MOST_BUFFERS:
            del kept[free.pop() if free else 0]
        kept.append(buffer)
    start = -buffer.ctypes.data % ALIGNMENT
    return buffer[start : start + count]
