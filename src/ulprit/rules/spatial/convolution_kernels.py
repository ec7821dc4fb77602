"""The three bilinear maps of a convolution, as matrix products on plain arrays.

Images are [batch, channels, *size], features [batch, filters, *count] and weights
[filters, channels / groups, *kernel].
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

import numpy as np

from ulprit.numerics.formats import Array
from ulprit.rules.spatial.windows import Windows

# chosen: unfolding multiplies an image's size by the kernel's, so it is done for about this many elements at a time.
BLOCK_ELEMENTS = 2**20


def _grouped(array: Array, groups: int, axis: int) -> Array:
    """`axis` split into [groups, rest], and all later axes joined."""
    shape = array.shape
    return array.reshape(*shape[:axis], groups, shape[axis] // groups, prod(shape[axis + 1 :]))


def _blocks(length: int, elements_each: int) -> list[slice]:
    step = max(1, BLOCK_ELEMENTS // max(elements_each, 1))
    return [slice(start, start + step) for start in range(0, length, step)]


def _columns(windows: Windows, groups: int, image: Array) -> Iterator[tuple[tuple[slice, ...], Array]]:
    """Parts of the features, each with its windows as [batch, groups, channels · taps, positions]."""
    row = image.shape[1] * windows.taps * prod(windows.count[1:])
    for items in _blocks(len(image), row * windows.count[0]):
        view = windows.unfold(image[items])
        for rows in _blocks(windows.count[0], row):
            part = view[(slice(None),) * (2 + windows.axes) + (rows,)]
            shape = len(part), groups, image.shape[1] // groups * windows.taps, prod(part.shape[-windows.axes :])
            yield (items, slice(None), rows), part.reshape(shape)


def to_features(windows: Windows, groups: int, image: Array, weight: Array) -> Array:
    features = np.empty((len(image), len(weight), *windows.count), np.result_type(image, weight))
    filters = _grouped(weight, groups, 0)
    for part, columns in _columns(windows, groups, image):
        features[part] = (filters @ columns).reshape(features[part].shape)
    return features


def to_image(windows: Windows, groups: int, features: Array, weight: Array) -> Array:
    channels = weight.shape[1] * groups
    image = np.empty((len(features), channels, *windows.size), np.result_type(features, weight))
    filters = _grouped(weight, groups, 0).swapaxes(1, 2)
    multiply = np.multiply if filters.shape[-1] == 1 else np.matmul  # BLAS is slow at outer products
    for items in _blocks(len(features), channels * windows.taps * prod(windows.count)):
        columns = multiply(filters, _grouped(features[items], groups, 1))
        image[items] = windows.fold(columns.reshape(len(columns), channels, *windows.kernel, *windows.count))
    return image


def to_weight(windows: Windows, groups: int, image: Array, features: Array) -> Array:
    weight = np.zeros((features.shape[1], image.shape[1] // groups, *windows.kernel), np.result_type(image, features))
    filters = _grouped(weight, groups, 0)
    for part, columns in _columns(windows, groups, image):
        # The batch joins the positions, so that small images still make one large product.
        left, right = (np.concatenate(list(each), -1) for each in (_grouped(features[part], groups, 1), columns))
        filters += left @ right.swapaxes(1, 2)
    return weight
