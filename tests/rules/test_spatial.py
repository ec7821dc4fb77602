"""Convolution, pooling, resampling and padding: sound kernels pass, and small faults do not."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import accusations, assert_caught, assert_sound, checked
from hypothesis import given, settings
from hypothesis import strategies as st

from ulprit.judging.bounds.expectations import compare
from ulprit.numerics.arithmetic import Arithmetic
from ulprit.numerics.formats import FLOAT64
from ulprit.rules import RULES
from ulprit.rules.call import Call, Output
from ulprit.rules.spatial import convolution_kernels
from ulprit.simulator import faults

aten = torch.ops.aten
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def assert_passes(function, *inputs):
    """Forward and backward, with every op of the program judged by a rule."""
    inputs = [each.detach().requires_grad_(each.is_floating_point() or each.is_complex()) for each in inputs]
    example = function(*inputs)
    upstream = torch.randn_like(example) if example.requires_grad else None

    def program():
        result = function(*inputs)
        if upstream is not None:
            torch.autograd.grad(result, [each for each in inputs if each.requires_grad], upstream)

    report = checked(program)
    assert not report.findings, str(report)


def weights(x, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1)).to(x.dtype).to(x.device)


def resize(mode, size=(13, 5), **options):
    return lambda x: F.interpolate(x, size, mode=mode, **options)


def sampling(mode, padding, corners=False):
    return lambda x: F.grid_sample(x, weights(x, 2, 5, 6, 2), mode, padding, corners)


# Programs on an image of shape [2, 4, 9, 8], by the op that they run.
PROGRAMS = {
    "convolution": lambda x: F.conv2d(x, weights(x, 6, 2, 3, 2), weights(x, 6), (2, 1), (1, 2), (1, 2), groups=2),
    "avg_pool2d": lambda x: F.avg_pool2d(x, (3, 4), (2, 3), 1, ceil_mode=True),
    "_adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, (4, 11)),
    "max_pool2d_with_indices": lambda x: F.max_pool2d(x, 3, 2, 1, (1, 2), ceil_mode=True),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, (4, 3)),
    "fractional_max_pool2d": lambda x: F.fractional_max_pool2d(
        x, 2, (5, 4), _random_samples=torch.linspace(0, 0.9, 16).view(2, 4, 2).to(x.device, x.dtype)
    ),
    "upsample_nearest2d": resize("nearest", (15, 6)),
    "_upsample_nearest_exact2d": resize("nearest-exact", (6, 12)),
    "upsample_bilinear2d": resize("bilinear", align_corners=True),
    "upsample_bicubic2d": resize("bicubic"),
    "reflection_pad2d": lambda x: F.pad(x, (3, -2, 1, 8), "reflect"),
    "replication_pad2d": lambda x: F.pad(x, (-1, 4, 2, 0), "replicate"),
    "im2col": lambda x: F.unfold(x, (2, 3), (2, 1), 1, (1, 2)),
}
WIDE_PROGRAMS = {
    "_upsample_bilinear2d_aa": resize("bilinear", (4, 11), antialias=True),
    "_upsample_bicubic2d_aa": resize("bicubic", (2, 5), antialias=True),
    "grid_sampler_2d": sampling("bicubic", "reflection"),
}
ALL_PROGRAMS = PROGRAMS | WIDE_PROGRAMS


def with_specials(x):
    x.view(-1)[[3, 100, 200, 431]] = torch.tensor([torch.nan, torch.inf, -torch.inf, torch.inf], dtype=x.dtype)
    return x


HOSTILE = {
    "non-finite": with_specials,
    "huge": lambda x: x * (torch.finfo(x.dtype).max / 1e3),
    "tiny": lambda x: x * torch.finfo(x.dtype).tiny,
    "offset": lambda x: x + 1000,
    "ties": lambda x: x.round(),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", PROGRAMS)
def test_ordinary_data_is_rounding(op, dtype):
    assert_passes(PROGRAMS[op], torch.randn(2, 4, 9, 8).to(dtype))


@pytest.mark.parametrize("op", ALL_PROGRAMS)
def test_hostile_data_passes(op):
    for change in HOSTILE.values():
        assert_passes(ALL_PROGRAMS[op], change(torch.randn(2, 4, 9, 8)))


@pytest.mark.parametrize("op", PROGRAMS)
def test_empty_batch(op):
    if op != "fractional_max_pool2d":
        assert_passes(PROGRAMS[op], torch.randn(0, 4, 9, 8))


@pytest.mark.parametrize("op", ALL_PROGRAMS)
def test_a_tenth_of_a_percent_is_caught(op):
    assert_caught({op: faults.scaled(1.001)}, ALL_PROGRAMS[op], torch.randn(2, 4, 9, 8).to("sim"))


@pytest.mark.parametrize("op", sorted(set(ALL_PROGRAMS) - {"im2col"}))
def test_a_tenth_of_a_percent_is_caught_in_the_gradient(op):
    x = torch.randn(2, 4, 9, 8).to("sim").requires_grad_()
    result = ALL_PROGRAMS[op](x)
    upstream = torch.randn(result.shape).to("sim")
    assert_caught({f"{op}_backward": faults.scaled(1.001)}, torch.autograd.grad, result, x, upstream)


@pytest.mark.parametrize("op", ["convolution", "avg_pool2d", "upsample_bilinear2d", "grid_sampler_2d"])
def test_lost_nan_is_caught(op):
    x = torch.randn(2, 4, 9, 8).index_fill(3, torch.tensor([3, 4]), torch.nan).to("sim")
    assert_caught({op: faults.spoiled(torch.Tensor.nan_to_num_)}, ALL_PROGRAMS[op], x)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_winograd_does_not_excuse_one_element_that_is_wrong_only_on_real_data(dtype):
    def kernel(op, x, *args):
        result = op(x, *args)
        result[0, 0, 3, 3] += 2.0 * bool(x.abs().max() > 3)
        return result

    x, weight = (torch.randn(shape).to("sim", dtype) for shape in [(2, 16, 10, 10), (4, 16, 3, 3)])
    assert_caught({"convolution": kernel}, F.conv2d, x, weight)
    assert_caught({"convolution": kernel}, F.conv2d, x, weight, torch.full((4,), 3.0).to(x))


def test_a_maximum_outside_the_window_is_no_valid_index():
    def kernel(op, *args):
        values, indices = op(*args)
        return values, indices * 0

    assert_caught({"max_pool2d_with_indices": kernel}, F.max_pool2d, torch.ones(1, 1, 4, 4).to("sim"), 2)


def test_unpooling_keeps_one_of_the_duplicates_and_not_their_sum():
    x, indices = torch.tensor([[[[1.0, 2.0]]]]), torch.tensor([[[[3, 3]]]])
    assert not checked(aten.max_unpool2d, x, indices, [2, 2]).findings
    added = {"max_unpool2d": faults.spoiled(lambda result: result.masked_fill_(result != 0, 3))}
    assert_caught(added, aten.max_unpool2d, x.to("sim"), indices.to("sim"), [2, 2])


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [False, True])
def test_sampling_between_on_and_far_from_pixels(mode, padding, corners):
    identity = F.affine_grid(torch.eye(2, 3)[None], [1, 3, 5, 7], corners)
    halves = torch.randint(-20, 20, identity.shape) / 10
    grid = torch.cat([identity, halves, torch.randn_like(identity) * 30])
    assert_passes(lambda *inputs: F.grid_sample(*inputs, mode, padding, corners), torch.randn(3, 3, 5, 7), grid)


def test_sampling_in_bfloat16_on_the_cpu_names_its_cause():
    x, grid = torch.randn(1, 2, 32, 32).bfloat16(), torch.rand(1, 8, 8, 2).bfloat16()
    (finding,) = accusations(checked(F.grid_sample, x, grid, align_corners=False))
    assert finding.verdict == "imprecise" and "positions" in finding.summary


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_affine_grid(dtype):
    theta = torch.randn(2, 3, 4).to(dtype)
    assert not checked(F.affine_grid, theta, [2, 1, 3, 1, 50], False).findings
    assert not checked(F.affine_grid, theta[:, :2, :3], [2, 1, 7, 50], True).findings


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
def test_resizing_bytes(mode, antialias):
    x = torch.randint(0, 2, (1, 3, 40, 30), dtype=torch.uint8) * 255
    assert_passes(resize(mode, (13, 47), antialias=antialias), x)
    shifted = {f"_upsample_{mode}2d_aa" if antialias else f"upsample_{mode}2d": faults.spoiled(lambda y: y.add_(4))}
    assert_caught(shifted, resize(mode, (13, 47), antialias=antialias), (x // 8 + 100).to("sim"))


def test_integers_and_complex_numbers():
    integers = torch.randint(-99, 99, (2, 4, 9, 8))
    assert_passes(lambda x, weight: F.conv_transpose2d(x, weight, stride=2), integers, integers.transpose(0, 1))
    for op in ("avg_pool2d", "max_pool2d_with_indices", "reflection_pad2d"):
        assert_passes(PROGRAMS[op], integers)
    for op in ("replication_pad2d", "im2col"):
        assert_passes(PROGRAMS[op], torch.randn(2, 4, 9, 8, dtype=torch.complex64))


def test_infinite_weight_may_or_may_not_meet_the_padding():
    weight = torch.randn(2, 3, 3, 3)
    weight[0, 0, 0, 0] = torch.inf
    for dtype in (torch.float32, torch.float64):  # oneDNN skips the padding, and the plain kernel does not
        assert_passes(lambda *both: F.conv2d(*both, padding=1), torch.rand(2, 3, 6, 6).to(dtype), weight.to(dtype))


def test_a_large_bias_rounds_every_addition():
    x, weight = torch.randn(2, 64, 5, 5) / 1e3, torch.randn(16, 64, 1, 1)
    assert_passes(F.conv2d, x, weight, torch.full((16,), 777.7))


def test_convolution_in_blocks(monkeypatch):
    monkeypatch.setattr(convolution_kernels, "BLOCK_ELEMENTS", 500)
    assert_passes(lambda *both: F.conv2d(*both, padding=1), torch.randn(3, 4, 9, 8), torch.randn(5, 4, 3, 3))


def test_backend_forms_on_the_cpu():
    x, weight, bias = torch.randn(2, 4, 7, 6), torch.randn(4, 4, 3, 2), torch.randn(4)
    volume, cube = torch.randn(2, 4, 5, 5, 5), torch.randn(4, 4, 2, 2, 2)
    calls = [
        (aten._slow_conv2d_forward, x, weight, [3, 2], bias, [2, 1], [1, 0]),
        (aten._slow_conv2d_backward, x[..., :5, :5], x, weight, [3, 2], [1, 1], [0, 0], [True] * 3),
        (aten.slow_conv3d_forward, volume, cube, [2, 2, 2], bias, [2, 1, 1], [0, 1, 0]),
        (aten.slow_conv_dilated2d, x[0], weight, [3, 2], bias, [2, 1], [1, 0], [1, 2]),
        (aten.slow_conv_transpose2d, x, weight, [3, 2], bias, [2, 1], [1, 0], [1, 1], [1, 2]),
        (aten.conv_tbc, torch.randn(9, 2, 3), torch.randn(2, 3, 4), bias, 1),
    ]
    for op, *args in calls:
        report = checked(op, *args)
        assert not report.findings and set(report.coverage.references) == {"rule"}, str(report)


X, W, B = (torch.randn(shape, dtype=torch.float64) for shape in [(2, 4, 7, 6), (4, 2, 3, 2), (4,)])
GEOMETRY = {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 2], "groups": 2}
Y = F.conv2d(X, W, B, **GEOMETRY)
SPREAD = F.conv_transpose2d(X, W, None, output_padding=[1, 0], **GEOMETRY)
PLAIN_GRADIENTS = aten.convolution_backward(Y, X, W, [4], [2, 1], [1, 0], [1, 2], False, [0, 0], 2, [True] * 3)
ACCELERATOR_FORMS = {
    "cudnn_convolution": [F.conv2d(X, W, **GEOMETRY)],
    "cudnn_convolution_transpose": [SPREAD],
    "cudnn_convolution_relu": [Y.relu()],
    "cudnn_convolution_add_relu": [(Y + 0.5 * Y.flip(0)).relu()],
    "miopen_convolution": [Y],
    "miopen_convolution_transpose": [SPREAD + B[:, None, None]],
    "miopen_convolution_add_relu": [(Y + 0.5 * Y.flip(0)).relu()],
    "mkldnn_convolution": [Y],
    "_mps_convolution": [Y],
    "_mps_convolution_transpose": [SPREAD],
    "_conv_depthwise2d": [Y],
    "convolution_overrideable": [Y],
    "convolution_backward_overrideable": PLAIN_GRADIENTS,
    "mps_convolution_backward": PLAIN_GRADIENTS,
}


def fits(op, values, results):
    """Judges results that were computed another way, with the arguments put in the order of the op's schema."""
    args = [values.get(each.name, False) for each in getattr(aten, op).default._schema.arguments]
    args = tuple(each.numpy() if isinstance(each, torch.Tensor) else each for each in args)
    outputs = tuple(Output(str(at), np.asarray(each)) for at, each in enumerate(results))
    return compare(Call(op, args, outputs), RULES[op], Arithmetic.sound(FLOAT64)).fits


@pytest.mark.parametrize("op", ACCELERATOR_FORMS)
def test_accelerator_forms_read_their_arguments_in_order(op):
    values = {"self": X, "input": X, "weight": W, "bias": B, "z": Y.flip(0), "alpha": 0.5, "grad_output": Y}
    values |= {**GEOMETRY, "output_padding": [1, 0], "output_mask": [True] * 3}
    assert fits(op, values, ACCELERATOR_FORMS[op])
    assert not fits(op, values, [each * 1.000001 for each in ACCELERATOR_FORMS[op]])


def test_pooling_gradient_without_indices_may_go_to_any_tie():
    x = torch.tensor([[[[1.0, 1.0, 0.0, 2.0]]]], dtype=torch.float64)
    values = {"grad_output": x[..., :2] * 3, "self": x, "kernel_size": [1, 2], "stride": [], "padding": [0]}
    values["dilation"] = [1]
    for gradient, valid in [([3, 0, 0, 3], True), ([0, 3, 0, 3], True), ([3, 0, 3, 0], False)]:
        assert fits("max_pool2d_backward", values, [x.new_tensor(gradient).view_as(x)]) == valid


@settings(max_examples=20)
@given(st.data())
def test_any_geometry_of_convolution(data):
    axes, groups, transposed = (data.draw(each) for each in (st.integers(1, 3), st.integers(1, 2), st.booleans()))
    kernel, stride, dilation = (data.draw(st.tuples(*[st.integers(1, 3)] * axes)) for _ in range(3))
    padding = data.draw(st.tuples(*[st.integers(0, 2)] * axes))
    extra = [transposed * data.draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)]
    x, weight = torch.randn(2, 2 * groups, *[7] * axes), torch.randn(2 * groups, 2, *kernel)
    geometry = stride, padding, dilation, transposed, extra, groups
    assert_passes(lambda *inputs: torch.convolution(*inputs, *geometry), x, weight, torch.randn(2 * groups))


@given(
    st.sampled_from(["nearest", "nearest-exact", "linear", "area"]),
    st.integers(4, 300),
    st.sampled_from([0.3, 0.5, 2 / 3, 1.001, 1.1, 2.001, 3]),
)
def test_any_scale_factor(mode, size, scale):
    assert_passes(lambda x: F.interpolate(x, scale_factor=scale, mode=mode), torch.randn(1, 2, size))


def test_fractional_pooling_with_samples_outside_the_unit_interval_is_unchecked():
    x, samples = torch.randn(1, 1, 16, 16), torch.tensor([[[-3.3, 0.5]]])
    assert checked(torch.ops.aten.fractional_max_pool2d, x, [1, 1], [8, 8], samples).verdict == "unchecked"


def test_float16_input_gradient_may_round_each_product_before_it_adds():
    x, weight, g = (torch.randn(shape).half() for shape in [(64, 4, 5, 5), (4, 1, 2, 2), (64, 4, 3, 3)])
    geometry = [1, 1], [0, 0], [2, 2], False, [0, 0], 4
    assert_sound(torch.ops.aten.convolution_backward, g, x, weight, None, *geometry, [True, False, False])


def test_lone_error_on_the_witness_is_no_transform_noise():
    x, weight = torch.randn(2, 32, 16, 16).to("sim"), torch.randn(16, 32, 3, 3).to("sim")
    assert_caught({"convolution": faults.spoiled(lambda result: result[0, 0, 5, 5].add_(2e-4))}, F.conv2d, x, weight)


def test_nan_may_reach_the_edge_of_a_resized_image_through_a_weight_of_zero():
    image = torch.randn(1, 1, 6, 6)
    image[0, 0, 1, 1] = torch.nan
    assert_sound(torch.nn.functional.interpolate, image, scale_factor=1.7, mode="bilinear")
