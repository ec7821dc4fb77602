"""Finding the rows and columns of a product that are most likely wrong, in time proportional to its data."""

from __future__ import annotations

import numpy as np

from ulprit.numerics.formats import Array, is_float
from ulprit.rules.call import Call
from ulprit.rules.parts import Cuts, letters

VECTORS = 2  # chosen: errors that cancel under one vector of signs may show under the other
SUSPECTS = 2  # chosen: rows, and as many columns; each is then judged in full, which takes time
PIECE = 2**19  # chosen: elements that are widened at a time, 4 MiB of float64


def suspect_lines(call: Call, has_addend: bool) -> list[Cuts]:
    """Those with the largest residual in Freivalds' test, C·r against A·(B·r), relative to the size of the line."""
    a, b = call.args[has_addend : has_addend + 2]
    got = call.outputs[0].value
    if got is None or not is_float(a) or a.dtype.kind == "c":
        return []
    alpha, beta = call.options.get("alpha", 1), call.options.get("beta", 0)
    addend = np.broadcast_to(call.args[0], got.shape) if has_addend and beta else None
    suspects: list[Cuts] = []
    # The columns of a factor that all batches share would have to be tested once for each.
    for label, left, right, is_flipped in [("i", a, b, False), ("j", b, a, True)][: 1 + (a.ndim == b.ndim)]:
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (got.shape[-2 if is_flipped else -1], VECTORS))
        sums, sizes = _times(got, signs, is_flipped, with_sizes=True)
        expected = alpha * _times(left, _times(right, signs, is_flipped)[0], is_flipped)[0]
        if addend is not None:
            expected += beta * _times(addend, signs, is_flipped)[0]
        residuals = np.abs(sums - expected).max(-1) / (sizes + np.finfo(float).tiny)
        for at in np.argsort(np.nan_to_num(residuals, nan=np.inf), axis=None)[-SUSPECTS:]:
            index = np.unravel_index(at, residuals.shape)
            labels = letters(len(index) - 1) + label
            suspects.append({name: slice(int(each), int(each) + 1) for name, each in zip(labels, index, strict=True)})
    return suspects


def _times(matrix: Array, vectors: Array, is_flipped: bool, with_sizes: bool = False) -> tuple[Array, Array]:
    """matrix @ vectors, or its transpose's, and the norms of its lines."""
    if matrix.ndim == 2 and matrix.strides[0] < matrix.strides[1]:  # pieces of rows would be scattered in memory
        matrix, is_flipped = matrix.T, not is_flipped
    *batch, rows, columns = matrix.shape
    lines = columns if is_flipped else rows
    products, squares = np.zeros((*batch, lines, VECTORS)), np.zeros((*batch, lines))
    step = max(1, PIECE * rows // max(matrix.size, 1))
    for start in range(0, rows, step):
        cut = slice(start, start + step)
        piece = matrix[(*[slice(None)] * len(batch), cut, slice(None))].astype(np.float64)
        piece, place = (piece.swapaxes(-1, -2), slice(None)) if is_flipped else (piece, cut)
        products[..., place, :] += piece @ (vectors[..., cut, :] if is_flipped else vectors)
        if with_sizes:
            squares[..., place] += np.einsum("...ij,...ij->...i", piece, piece)
    return products, np.sqrt(squares)
