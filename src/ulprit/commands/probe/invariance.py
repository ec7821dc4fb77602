"""Whether results repeat, and whether a row's result depends on what should not matter."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from ulprit.commands.probe.inputs import digest, noise
from ulprit.numerics.formats import Array, DType
from ulprit.session.device import Change, Device, LackingError
from ulprit.session.trace.probe import Invariance

REPEATS = 4  # chosen: runs that have to agree; each takes little time
# Only the first array has a batch.
SHAPES: dict[str, list[list[tuple[int, ...]]]] = {
    "matmul": [[(32, 768), (768, 256)], [(4, 16384), (16384, 16)]],
    "convolution": [[(8, 32, 14, 14), (32, 32, 3, 3)], [(8, 3, 20, 20), (8, 3, 3, 3)]],
    "sum": [[(32, 1000)], [(2, 2**17)]],
    "cumsum": [[(8, 4096)]],
    "softmax": [[(32, 1000)]],
    "layer_norm": [[(32, 768)]],
    "index_add": [[(256, 64)]],
    "scatter_add": [[(256, 64)]],
    "convolution_backward": [[(16, 8, 16, 16), (8, 8, 3, 3)]],
}
WITHOUT_ROWS = ("index_add", "scatter_add", "convolution_backward")


def invariance(device: Device, dtype: DType) -> dict[str, Invariance]:
    found = {}
    for op, calls in SHAPES.items():
        with suppress(LackingError):
            chosen = calls[:1] if device.compiles and dtype != np.float32 else calls  # to save time
            trials = [_trial(device, op, [noise(dtype, *shape) for shape in shapes]) for shapes in chosen]
            changes = sorted({each for _, own in trials for each in own})
            found[op] = Invariance(changes, digest(np.concatenate([result.ravel() for result, _ in trials])))
    return found


def _trial(device: Device, op: str, arrays: list[Array]) -> tuple[Array, list[Change]]:
    result = device.compute(op, *arrays)

    def differs(other: Array) -> bool:
        return other.tobytes() != result[: len(other)].tobytes()

    if any(differs(device.compute(op, *arrays)) for _ in range(REPEATS - 1)):
        return result, [Change.RUN]
    changes = [each for each in device.variations if differs(device.compute(op, *arrays, variation=each))]
    if op not in WITHOUT_ROWS and differs(device.compute(op, arrays[0][:1], *arrays[1:])):
        changes.append(Change.BATCH_SIZE)
    return result, changes
