"""Convolution and its gradients, under each backend's name and order of arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import Ball, ball, maximum
from ulprit.numerics.formats import Array, is_float, widen
from ulprit.numerics.sums import accumulate, accumulation_error, finite_sizes
from ulprit.rules.rule import Outputs, Witness, rule
from ulprit.rules.spatial.convolution_bounds import Convolution
from ulprit.rules.spatial.convolution_kernels import to_features, to_image, to_weight
from ulprit.rules.spatial.convolution_parts import as_a_forward_call, is_a_tile, of_a_tile, of_some_filters
from ulprit.rules.spatial.windows import Sizes, Windows, per_axis


def _with_bias(result: Ball, bias: Ball | None, terms: int) -> Ball:
    """Kernels may start the sum from the bias, so that every addition rounds at its size."""
    if bias is None:
        return result
    column = bias.reshape((bias.size, *[1] * (result.ndim - 2)))
    if result.is_integer or arithmetic().is_reference:
        return result + column
    return (result + column).widened(accumulation_error(terms, column.value, lambda power: column.magnitude**power))


def _spread(windows: Windows, groups: int, features: Ball, weight: Ball, got: Array | None) -> tuple[Ball, int]:
    """The transposed convolution, and how many terms it adds. Overlapping windows may be added up in the output."""
    terms = weight.shape[0] // groups * windows.overlap
    return Convolution(to_image, windows, groups)(features, weight, terms, got, windows.overlap > 1), terms


def convolve(
    x: Ball,
    weight: Ball,
    bias: Ball | None = None,
    stride: Sizes | int = 1,
    padding: Sizes | int = 0,
    dilation: Sizes | int = 1,
    transposed: bool = False,
    output_padding: Sizes | int = 0,
    groups: int = 1,
    *,
    got: Outputs,
    in_place: bool = False,
) -> Ball:
    if x.ndim < weight.ndim:  # no batch axis
        settings = stride, padding, dilation, transposed, output_padding, groups
        return convolve(x[None], weight, bias, *settings, got=[got[0][None]])[0]
    if not x.shape[1] and not got[0].size:  # backends disagree on how many channels come of none
        return Ball(np.zeros(got[0].shape))
    windows = Windows.over(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    if transposed:
        reach = (windows.size - 1) * windows.stride + (windows.kernel - 1) * windows.dilation + 1
        size = reach - 2 * windows.padding + per_axis(output_padding, windows.axes)
        windows = replace(windows, size=size, count=windows.size)

    seen = got[0]
    if bias is not None and seen is not None and is_float(seen) and seen.shape[1:2] == bias.shape:
        seen = widen(seen) - bias.value.reshape(-1, *[1] * (seen.ndim - 2))  # the bounds are for the products alone

    def of(x: Ball, weight: Ball, bias: Ball | None) -> Ball:
        if transposed:
            result, terms = _spread(windows, groups, x, weight, seen)
        else:
            terms = prod(weight.shape[1:])
            result = Convolution(to_features, windows, groups)(x, weight, terms, seen, in_place)
        return _with_bias(result, bias, terms)

    result = of(x, weight, bias)
    if bias is None or result.is_integer or not arithmetic().overflows:
        return result
    sizes = of(
        *(Ball(finite_sizes(each.value)) for each in (x, weight, bias))
    ).value  # of sums that start from the bias
    return result.unbounded((sizes > arithmetic().accumulator.largest) & ~np.isnan(result.value))


def convolve_and_rectify(z: Ball | None = None, alpha: float | None = None, **arguments: Any) -> Ball:
    """relu(convolution + alpha·z). Whether NaN passes the activation is a setting of the library."""
    result = convolve(**arguments)
    if z is not None:
        result = result + z * (1 if alpha is None else alpha)
    return maximum(result, 0.0).unbounded(np.isnan(result.value))


def gradients(
    g: Ball,
    x: Ball,
    weight: Ball,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes | int = 1,
    transposed: bool = False,
    groups: int = 1,
    wanted: Sequence[bool] = (True, True, True),
    *,
    got: Outputs,
) -> list[Ball | None]:
    """Of the input, the weight and the bias. The last two may be added up in the output, one image at a time."""
    results: list[Ball | None] = [None] * len(wanted)
    if not x.size:
        shapes = x.shape, weight.shape, (weight.shape[1] * groups if transposed else weight.shape[0],)
        return [Ball(np.zeros(shape)) if asked else None for shape, asked in zip(shapes, wanted, strict=False)]
    image, features = (g, x) if transposed else (x, g)
    windows = Windows.over(image.shape[2:], weight.shape[2:], stride, padding, dilation)
    windows = replace(windows, count=np.array(features.shape[2:]))
    if wanted[0] and transposed:
        results[0] = Convolution(to_features, windows, groups)(g, weight, prod(weight.shape[1:]), got[0])
    elif wanted[0]:
        results[0], _ = _spread(windows, groups, g, weight, got[0])
    if wanted[1]:
        terms = features.shape[0] * prod(features.shape[2:])
        results[1] = Convolution(to_weight, windows, groups)(image, features, terms, got[1], in_place=True)
    if any(wanted[2:]):
        results[2] = accumulate(lambda array: array.sum((0, *range(2, g.ndim))), g, g.size // g.shape[1], in_place=True)
    return results


@dataclass(frozen=True)
class Schema:
    """The names of an op's leading arguments in order, and the settings that its own name implies."""

    names: Sequence[str]
    implied: dict[str, Any] = field(default_factory=dict)

    def bound(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=False)) | self.implied


SCHEMAS: dict[str, Schema] = {}


def _register(define: Callable[..., Any], ops: str, arguments: str, **fixed: Any) -> None:
    """`arguments` names the ops' leading arguments in order. Those that `define` lacks only choose an algorithm."""
    names = arguments.split()
    known = {*inspect.signature(define).parameters, *inspect.signature(convolve).parameters}
    known -= {"output_padding"} if define is gradients else set()  # the shapes already say it

    def by_name(*values: Any, got: Outputs) -> Any:
        given = {name: value for name, value in zip(names, values, strict=False) if name in known}
        if isinstance(given.get("groups"), np.ndarray):
            return of_some_filters(gradients, given, got)
        if is_a_tile(given) and define is gradients:
            return of_a_tile(convolve, as_a_forward_call(given | fixed), got[0])
        if is_a_tile(given):
            return of_a_tile(define, given | fixed, got[0])
        arrays = {name: ball(value) for name, value in given.items() if isinstance(value, np.ndarray)}
        return define(**{**given, **arrays}, **fixed, got=got)

    # The gradient comes last, because it is a factor of every sum and so the one to thin out.
    factors, addends = (
        tuple(names.index(name) for name in group if name in names) for group in (("x", "weight", "g"), ("bias", "z"))
    )
    rule(*ops.split(), witness=Witness(factors, addends, matrix_unit=True, transforms=True))(by_name)
    SCHEMAS.update(dict.fromkeys(ops.split(), Schema(names, fixed)))


_GEOMETRY = "stride padding dilation transposed output_padding groups"
_DIRECT = "padding stride dilation groups"
_TRANSPOSED = "padding output_padding stride dilation groups"

_register(convolve, "convolution _convolution convolution_overrideable", f"x weight bias {_GEOMETRY}")
_register(convolve, "cudnn_convolution", f"x weight {_DIRECT}")
_register(convolve, "miopen_convolution miopen_depthwise_convolution", f"x weight bias {_DIRECT}")
_register(convolve, "mkldnn_convolution _mps_convolution", f"x weight bias {_DIRECT}")
_register(convolve, "_nnpack_spatial_convolution", "x weight bias padding stride")
_register(convolve, "_slow_conv2d_forward", "x weight kernel bias stride padding")
_register(convolve, "slow_conv_dilated2d slow_conv_dilated3d", "x weight kernel bias stride padding dilation")
_register(
    convolve, "cudnn_convolution_transpose _mps_convolution_transpose", f"x weight {_TRANSPOSED}", transposed=True
)
_register(convolve, "miopen_convolution_transpose", f"x weight bias {_TRANSPOSED}", transposed=True)
_register(
    convolve,
    "slow_conv_transpose2d slow_conv_transpose3d",
    "x weight kernel bias stride padding output_padding dilation",
    transposed=True,
)
_register(
    convolve_and_rectify,
    "cudnn_convolution_relu miopen_convolution_relu",
    "x weight bias stride padding dilation groups",
)
_register(
    convolve_and_rectify,
    "cudnn_convolution_add_relu miopen_convolution_add_relu",
    "x weight z alpha bias stride padding dilation groups",
)
_register(gradients, "convolution_backward", f"g x weight bias_sizes {_GEOMETRY} wanted")
_register(gradients, "convolution_backward_overrideable", f"g x weight {_GEOMETRY} wanted")
_register(gradients, "_slow_conv2d_backward", "g x weight kernel stride padding wanted")
_register(gradients, "mps_convolution_backward", f"x g weight {_DIRECT} wanted")
_register(gradients, "mps_convolution_transpose_backward", f"x g weight {_TRANSPOSED} wanted", transposed=True)


_WITHOUT_GROUPS = "_conv_depthwise2d", "conv_depthwise3d", "slow_conv3d_forward"
SCHEMAS.update(dict.fromkeys(_WITHOUT_GROUPS, Schema(["x", "weight", "kernel", "bias"])))


@rule(*_WITHOUT_GROUPS, witness=Witness((0, 1), (3,), matrix_unit=True, transforms=True))
def with_groups_from_shapes(
    x: Ball,
    weight: Ball,
    kernel: Sizes,
    bias: Ball | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes | int = 1,
    *,
    got: Outputs,
) -> Ball:
    groups = x.shape[1 - weight.ndim] // weight.shape[1]
    return convolve(x, weight, bias, stride, padding, dilation, groups=groups, got=got)


@rule("conv_tbc", witness=Witness((0, 1), (2,), matrix_unit=True, transforms=True))
def time_batch_channel(x: Ball, weight: Ball, bias: Ball, padding: int, *, got: Outputs) -> Ball:
    """It adds one matrix product for each tap into its output."""
    x, outputs = x.moved(lambda array: array.transpose(1, 2, 0)), [got[0].transpose(1, 2, 0)]
    result = convolve(x, weight.swapaxes(0, 2), bias, padding=padding, got=outputs, in_place=True)
    return result.moved(lambda array: array.transpose(2, 0, 1))
