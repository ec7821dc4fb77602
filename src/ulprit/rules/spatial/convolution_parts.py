"""Parts of a convolution that overlap in their inputs. Each gets those whole, and crops them itself.

`given` has the arguments by the names in `convolution.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ulprit.numerics.arithmetic import Sums, arithmetic
from ulprit.numerics.ball import Ball, ball, concatenate
from ulprit.numerics.formats import Array, widen
from ulprit.rules.rule import Outputs
from ulprit.rules.spatial.convolution_bounds import TILE_REACH
from ulprit.rules.spatial.windows import per_axis
from ulprit.rules.splits import span_of

FFT_TILE = 32  # the side of cuDNN's tiles, over which its FFT kernel for large images spreads errors


def of_some_filters(gradients: Callable[..., Any], given: dict[str, Any], got: Outputs) -> list[Ball | None]:
    """The gradient of a grouped convolution's weight, where `groups` has the group of each filter."""
    g, x, weight, groups = (given[name] for name in ("g", "x", "weight", "groups"))
    width, parts = weight.shape[1], []
    for group in np.unique(groups):
        own, channels = groups == group, slice(group * width, (group + 1) * width)
        alone = {"g": ball(g[:, own]), "x": ball(x[:, channels]), "weight": ball(weight[own]), "groups": 1}
        parts.append(gradients(**given | alone, got=[None if each is None else each[own] for each in got]))
    return [None if each[0] is None else concatenate(each) for each in zip(*parts, strict=True)]


def is_a_tile(given: dict[str, Any]) -> bool:
    """Whether `stride` is followed by the places of some images, and of some of the result along each axis."""
    return isinstance(stride := given.get("stride"), list) and any(isinstance(each, np.ndarray) for each in stride)


def _geometry(given: dict[str, Any]) -> tuple[Array, Array, Array]:
    """Along each axis: the stride, the padding, and the length that a window covers."""
    kernel = np.array(given["weight"].shape[2:])
    stride, padding, dilation = (
        per_axis(each, len(kernel)) for each in (given["stride"][0], given["padding"], given.get("dilation", 1))
    )
    return stride, padding, (kernel - 1) * dilation + 1


def as_a_forward_call(given: dict[str, Any]) -> dict[str, Any]:
    """The gradient of the input is the other kind of convolution, direct or transposed, of the incoming gradient."""
    (stride, padding, reach), g = _geometry(given), given["g"]
    left_over = np.array(given["x"].shape[2:]) - ((np.array(g.shape[2:]) - 1) * stride + reach - 2 * padding)
    kept = {name: value for name, value in given.items() if name not in ("g", "wanted")}
    return kept | {"x": g, "transposed": not given.get("transposed"), "output_padding": left_over.tolist()}


def of_a_tile(convolve: Callable[..., Ball], given: dict[str, Any], got: Array) -> Ball:
    """The same op on the inputs that reach the tile, of whose result only the tile is kept.

    A margin takes in what a transform may mix into it: a Winograd tile's inputs, and on a second look an FFT tile's.
    """
    (stride, padding, reach), x = _geometry(given), given["x"]
    images, *spans = (span_of(each.ravel()) for each in given["stride"][1:])
    first, last = np.array([(each.start, each.stop) for each in spans]).T
    is_first_look = arithmetic().sums in (Sums.TYPICAL, Sums.WITNESS)
    margin = TILE_REACH if is_first_look or len(spans) > 2 else FFT_TILE
    if given.get("transposed"):
        start = np.maximum((first - reach) // stride - margin, 0)
        stop = np.minimum((last + 2 * padding) // stride + 2 + margin, x.shape[2:])
        start = np.maximum(np.minimum(start, stop - 1 - 2 * padding), 0)
        extra = per_axis(given.get("output_padding", 0), len(spans))
        offset, size = start * stride, (stop - start - 1) * stride + reach - 2 * padding + extra
    else:
        offset = np.maximum(first - padding - margin, 0)
        start, stop = offset * stride, np.minimum((last + margin) * stride + reach, x.shape[2:])
        size = (stop - start + 2 * padding - reach) // stride + 1
    tile = (slice(None), slice(None), *map(slice, first - offset, last - offset))

    def in_its_place(values: Array, elsewhere: float) -> Array:
        whole = np.full((*values.shape[:2], *size), elsewhere, np.result_type(widen(values), float))
        whole[tile] = values
        return whole

    cropped = given | {"x": x[(images, slice(None), *map(slice, start, stop))], "stride": stride.tolist()}
    if given.get("z") is not None:
        cropped["z"] = in_its_place(given["z"], 0).astype(given["z"].dtype)
    arrays = {name: ball(value) for name, value in cropped.items() if isinstance(value, np.ndarray)}
    return convolve(**cropped | arrays, got=[in_its_place(got, np.nan)])[tile]
