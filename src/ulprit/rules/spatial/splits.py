"""Where convolutions, pooling, padding and resampling can be cut into independent parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ulprit.numerics.formats import Array
from ulprit.rules.call import Call
from ulprit.rules.parts import Split, letters
from ulprit.rules.spatial.convolution import SCHEMAS, Schema
from ulprit.rules.splits import places, planes, splits

LARGE_IMAGE = 2**22  # chosen: elements of one image, beyond which it is cut into tiles
TILE_ELEMENTS = 2**20  # chosen: of a tile's input or result, whichever has more channels
WIDENING = 256  # chosen: products that take as long as reading one input element does


def _axes_of_weight(given: dict[str, Any]) -> tuple[str, str, str]:
    """The letters of the input's channels, of the output's, and of the weight's first two axes."""
    x, weight = given["x"], given["weight"]
    groups = given.get("groups", x.shape[1] // max(weight.shape[1], 1) if not given.get("transposed") else 1)
    if groups == 1:
        return "c", "o", "co" if given.get("transposed") else "oc"
    is_depthwise = groups == x.shape[1] == weight.shape[0] and weight.shape[1] == 1
    return ("g", "g", "g.") if is_depthwise else (".", ".", "..")


def _labels(schema: Schema, given: dict[str, Any], batch: str, summed: str) -> dict[str, str]:
    """For each argument's name. The channels called `summed` stay whole."""
    space = "." * (given["weight"].ndim - 2)
    inputs, outputs, weight = (each.replace(summed, ".") for each in _axes_of_weight(given))
    image, features = f"{batch}{inputs}{space}", f"{batch}{outputs}{space}"
    known = {"x": image, "g": features, "z": features, "weight": weight + space, "bias": outputs}
    return dict.fromkeys(schema.names, "") | known | {"groups": "g" * (inputs == "g")}


def _by_tile(schema: Schema, given: dict[str, Any], source: Array, result: Array | None) -> Split | None:
    """For images of which even one is too large. Parts learn their places through the stride."""
    if result is None or "stride" not in schema.names or max(source.size, result.size) <= LARGE_IMAGE * len(source):
        return None
    axes = letters(result.ndim - 1)
    where = np.ix_(*map(places, (result.shape[0], *result.shape[2:])))
    labels = {"stride": axes, "z": f"{axes[0]}.{axes[1:]}"}
    inputs, outputs = source.shape[1], result.shape[1]
    return Split(
        [labels.get(name, "") for name in schema.names],
        [labels["z"], None, None],
        fixed={schema.names.index("stride"): [tuple(given["stride"]), *where]},
        grain=outputs * max(TILE_ELEMENTS // max(inputs, outputs), 1),
        terms=(2 * given["weight"].size + WIDENING * inputs) // outputs,  # tiles overlap, which about doubles the work
        streams=True,
    )


def _convolution(schema: Schema, call: Call) -> list[Split]:
    given = schema.bound(call.args)
    weight = given["weight"]
    if given["x"].ndim != weight.ndim:
        return []
    if by_tile := _by_tile(schema, given, given["x"], call.outputs[0].value):
        return [by_tile]
    labels = _labels(schema, given, "n", "c")
    terms = max(math.prod(weight.shape[1:]), 2)
    return [Split([labels[name] for name in schema.names], [labels["g"]], grain=2**20, terms=terms)]


def _by_filter_of_a_group(schema: Schema, given: dict[str, Any], whole: Split) -> Split:
    """Each part gets all of the input, and reads only the channels of its filters' groups."""
    filters, space = given["weight"].shape[0], "." * (given["weight"].ndim - 2)
    labels = {"g": f"o{space}", "weight": f"o.{space}", "groups": "o"}
    groups = {schema.names.index("groups"): places(filters) // (filters // given["groups"])}
    args, outputs = [labels.get(name, "") for name in schema.names], [None, labels["weight"], None]
    return replace(whole, args=args, outputs=outputs, fixed={**whole.fixed, **groups}, grain=2**22, streams=True)


def _gradients(schema: Schema, call: Call) -> list[Split]:
    given, mask = schema.bound(call.args), schema.names.index("wanted")
    g, weight, wanted = given["g"], given["weight"], given["wanted"]
    if given["x"].ndim != weight.ndim:
        return []
    of_image, of_filter = _labels(schema, given, "n", "o"), _labels(schema, given, ".", ".")
    by_image = Split(
        [of_image[name] for name in schema.names],
        [of_image["x"], None, None],
        fixed={mask: [True, False, False]},
        grain=2**20,
        terms=max(weight.size // max(weight.shape[1], 1), 2),
    )
    by_filter = Split(
        [of_filter[name] for name in schema.names],
        [None, of_filter["weight"], None],
        fixed={mask: [False, True, False]},
        grain=2**23,
        terms=max(g.size // max(g.shape[1], 1), 2),
    )
    by_image = _by_tile(schema, given, g, call.outputs[0].value) or by_image
    if of_filter["bias"] == "." and not given.get("transposed") and "groups" in given:
        by_filter = _by_filter_of_a_group(schema, given, by_filter)
    unread = {schema.names.index(name): given[name][:1, :1] for name in ("x", "weight")}
    by_bias = Split(
        [f"o{'.' * (g.ndim - 2)}" * (name == "g") for name in schema.names],
        [None, None, "o"],
        fixed={mask: [False, False, True], **unread},
        grain=2**22,
        terms=2,
    )
    return [split for split, asked in zip((by_image, by_filter, by_bias), wanted, strict=False) if asked]


for _op, _schema in SCHEMAS.items():
    splits(_op)(partial(_gradients if "g" in _schema.names else _convolution, _schema))


def _resampling_gradient(axes: int, call: Call) -> Sequence[Split]:
    """The third argument lists the result's shape."""
    labels = letters(call.args[0].ndim, range(-axes, 0))
    return [Split([labels, "", labels], [labels])]


_POOLS = "max_pool#d_with_indices adaptive_max_pool#d avg_pool#d _adaptive_avg_pool#d adaptive_avg_pool#d"
splits("max_pool2d max_pool2d_backward")(planes(2))
splits("max_pool3d")(planes(3))
_RESAMPLINGS = {
    1: "upsample_linear1d",
    2: "upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa",
    3: "upsample_trilinear3d",
}
for _axes, _smooth in _RESAMPLINGS.items():
    for _op in f"{_POOLS * (_axes > 1)} reflection_pad#d replication_pad#d".replace("#", str(_axes)).split():
        splits(f"{_op} {_op}_backward")(planes(_axes))
    for _op in f"{_smooth} upsample_nearest{_axes}d _upsample_nearest_exact{_axes}d".split():
        splits(_op)(planes(_axes))
        splits(f"{_op}_backward")(partial(_resampling_gradient, _axes))


@splits("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def _grid_sampling(call: Call) -> list[Split]:
    axes = call.args[0].ndim - 2
    return [Split(["nc" + "." * axes, "n" + "." * (axes + 1)], ["nc" + "." * axes])]


@splits(
    "grid_sampler_2d_backward grid_sampler_3d_backward cudnn_grid_sampler_backward "
    "cudnn_affine_grid_generator_backward cudnn_affine_grid_generator"
)
def _by_image(call: Call) -> list[Split]:
    """The gradient of a grid is a sum over the channels. The ops that make a grid are told the batch's size next."""

    def labels(value: Any) -> str:
        return "n" + "." * (value.ndim - 1) if hasattr(value, "ndim") else ""

    args = [labels(each) or "n" * (at == 1) for at, each in enumerate(call.args)]
    return [Split(args, [labels(each.value) for each in call.outputs])]
