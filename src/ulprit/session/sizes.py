"""Classes of sizes, so that a sequence that grows by one in each step is not new to the check each time."""

from __future__ import annotations

EDGE_BITS = 3  # chosen: leading bits of an edge, which gives four from one power of two to the next


def size_class(size: int) -> int:
    """Kernels change their path at powers of two and at the edges of tiles.

    So each edge (64, 80, 96, 112, 128 and so on) is a class, and so are the sizes between two edges.
    """
    step = 1 << max(0, size.bit_length() - EDGE_BITS)
    return size if size < 0 or size % step == 0 else size // step * step + 1
