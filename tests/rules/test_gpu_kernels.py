"""Simulated kernels that round as those of GPUs do are no bug, and small faults in them are."""

import math

import pytest
import stand_ins
import torch
import torch.nn.functional as F
from checking import checked_with
from stand_ins import FLOAT8
from torch.utils._pytree import tree_map_only

from ulprit.simulator import variations
from ulprit.simulator.gpus import Gpu

aten = torch.ops.aten
LAWFUL = ("exact", "rounding")
HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def report_on(op, kernel, *args, **options):
    args, options = tree_map_only(torch.Tensor, lambda each: each.to("sim"), (args, options))
    return checked_with({op.overloadpacket.__name__: kernel}, op, *args, **options)


def assert_verdict(verdicts, *args, **options):
    report = report_on(*args, **options)
    assert report.verdict in verdicts, str(report)
    assert not [each for each in report.findings if each.verdict == "unchecked"], str(report)


def _outliers(*shape):
    return torch.randn(shape) * torch.where(torch.rand(shape) < 0.01, 100, 1)


def _padded(*shape):
    return torch.randn(shape) * (torch.arange(shape[0]) % 2)[:, None]


def _skewed(*shape):
    """Many small terms of one sign, which a few large ones cancel."""
    return torch.where(torch.rand(shape) < 1 / 64, -63.0, 1.0) * (1 + torch.rand(shape))


FACTORS = {
    "normal": (torch.randn, torch.randn),
    "positive": (torch.rand, torch.rand),
    "constant": (lambda *shape: torch.full(shape, 1.125),) * 2,
    "outliers": (_outliers, _outliers),
    "padded": (_padded, torch.randn),
    "runs": (lambda rows, terms: torch.rand(rows, terms) * torch.linspace(1, -1, terms).sign(), torch.rand),
    "skewed": (_skewed, lambda *shape: 1 + torch.rand(shape)),
}


def float8_factors(name, terms):
    return [
        draw(*shape).clamp(-448, 448).to(FLOAT8)
        for draw, shape in zip(FACTORS[name], [(16, terms), (terms, 16)], strict=True)
    ]


def scaled_kernel(multiply):
    def kernel(op, a, b, rows, columns, bias, _, dtype, is_fast=False):
        return stand_ins.scaled_product(a, b, rows, columns.T, bias, multiply).to(dtype)

    return kernel


@pytest.mark.parametrize("name", FACTORS)
@pytest.mark.parametrize(
    ("dtype", "block", "blocks"), [(torch.float32, 16, 1), (torch.bfloat16, 32, 1), (torch.float16, 32, 32)], ids=str
)
def test_float8_sums_of_13_bits_are_never_a_bug(name, dtype, block, blocks):
    scales = torch.rand(16, blocks) / 16, torch.rand(blocks, 16) / 16
    kernel = scaled_kernel(lambda a, b: stand_ins.tensor_core(a, b, block))
    verdicts = ("imprecise",) if dtype is torch.float32 else ("imprecise", *LAWFUL)  # 16 bits may hide the loss
    assert_verdict(
        verdicts, aten._scaled_mm.default, kernel, *float8_factors(name, 4096), *scales, None, None, dtype, True
    )


@pytest.mark.parametrize(("name", "terms"), [("skewed", 64), ("positive", 16384)])
def test_nor_are_they_where_most_are_exact_or_all_stall(name, terms):
    args = *float8_factors(name, terms), torch.rand(16, 1), torch.rand(1, 16), None, None, torch.float32
    assert_verdict(["imprecise"], aten._scaled_mm.default, scaled_kernel(stand_ins.tensor_core), *args)


def test_13_bits_excuse_no_lone_error_that_spares_small_integers():
    def kernel(op, a, *rest):
        result = scaled_kernel(stand_ins.exact_product)(op, a, *rest)
        result[3, 4] += 0.5 * (a.float().abs().max() > 1)  # of a typical 45
        return result

    args = *float8_factors("normal", 2048), torch.ones(16, 1), torch.ones(1, 16), None, None, torch.float32
    assert_verdict(["bug"], aten._scaled_mm.default, kernel, *args)


@pytest.mark.parametrize("name", FACTORS)
def test_float8_sums_of_24_bits_that_are_cut_are_rounding(name):
    kernel, scales = (
        scaled_kernel(lambda a, b: stand_ins.tensor_core(a, b, 16, 23)),
        (torch.rand(16, 1), torch.rand(1, 16)),
    )
    assert_verdict(
        LAWFUL, aten._scaled_mm.default, kernel, *float8_factors(name, 4096), *scales, None, None, torch.float32
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fault", ["lost term", "wrong factor", "stale scale"])
def test_13_bits_excuse_no_fault(dtype, fault):
    def kernel(op, a, b, rows, *rest):
        a = torch.cat([a[:, :-1].float(), torch.zeros(16, 1)], 1).to(FLOAT8) if fault == "lost term" else a
        rows = {"wrong factor": rows * 1.02, "stale scale": torch.cat([rows[:-1], rows[-2:-1]])}.get(fault, rows)
        return scaled_kernel(stand_ins.tensor_core)(op, a, b, rows, *rest)

    scales = torch.linspace(1, 2, 16)[:, None], torch.rand(1, 16)
    assert_verdict(
        ["bug"], aten._scaled_mm.default, kernel, *float8_factors("normal", 2048), *scales, None, None, dtype
    )


def test_grouped_float8_sums_of_13_bits_are_imprecise():
    def kernel(op, *args):
        return stand_ins.grouped_product(*args[:5], stand_ins.tensor_core).bfloat16()

    a, b = torch.rand(32, 2048).to(FLOAT8), torch.rand(2, 2048, 16).to(FLOAT8)
    args = (
        a,
        b,
        torch.rand(32),
        torch.rand(2, 16),
        torch.tensor([16, 32], dtype=torch.int32),
        None,
        None,
        torch.bfloat16,
    )
    assert_verdict(["imprecise"], aten._scaled_grouped_mm.default, kernel, *args)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("is_rounded", [False, True])
def test_a_float32_result_of_16_bit_factors_keeps_its_digits(dtype, is_rounded):
    def kernel(op, a, b, out_dtype):
        result = variations.truncating_product(16)(aten.mm, a.float(), b.float())
        return result.to(dtype).float() if is_rounded else result

    args = torch.rand(16, 512).to(dtype), torch.rand(512, 16).to(dtype), torch.float32
    assert_verdict(["imprecise"] if is_rounded else LAWFUL, aten.mm.dtype, kernel, *args)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("size", [1, 3])
def test_a_bias_may_be_added_after_the_convolution_was_rounded(dtype, size):
    def kernel(op, x, weight, bias, *rest):
        return op(x.float(), weight.float(), None, *rest).to(x.dtype) + bias[:, None, None]

    x, weight = torch.randn(2, 32, 8, 8).relu().to(dtype), torch.randn(32, 32, size, size).to(dtype)
    bias = -F.conv2d(x, weight).mean((0, 2, 3))  # so that the two cancel
    assert_verdict(LAWFUL, aten.convolution.default, kernel, x, weight, bias, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("size", [1, 3])
def test_tf32_in_only_one_gradient_is_imprecise(which, size):
    def kernel(op, *args):
        results = list(op(*args))
        results[which] = variations.cut_operands(positions=(0, 1, 2))(op, *args)[which]
        return tuple(results)

    tensors = torch.randn(4, 16, 14, 14) * 1e-4, torch.randn(4, 16, 14, 14).relu(), torch.randn(16, 16, size, size)
    geometry = [1, 1], [size // 2] * 2, [1, 1], False, [0, 0], 1
    assert_verdict(["imprecise"], aten.convolution_backward.default, kernel, *tensors, [16], *geometry, [True] * 3)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_int8_weights_may_be_scaled_after_the_sums_were_rounded(dtype):
    args = (
        torch.randn(4, 256).to(dtype),
        torch.randint(-127, 128, (32, 256), dtype=torch.int8),
        torch.rand(32).to(dtype),
    )
    assert_verdict(
        LAWFUL, aten._weight_int8pack_mm.default, lambda op, x, q, scales: x @ q.to(x.dtype).T * scales, *args
    )


def test_packed_weights_are_refused_for_their_layout_at_any_size():
    args = torch.zeros(1, 1024).bfloat16(), torch.zeros(256, 8, 32, 4).int(), 32, torch.zeros(32, 2048, 2).bfloat16()
    report = report_on(aten._weight_int4pack_mm.default, lambda op, x, *_: x.new_zeros(1, 2048), *args)
    assert [(each.verdict, each.kind) for each in report.findings] == [("unchecked", "no-reference")]


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("fault", [None, "scale", "rate"])
def test_fused_dropout_and_its_gradient(dtype, fault):
    def forward(op, x, keep, generator=None):
        mask = torch.rand(x.shape) < keep + 0.05 * (fault == "rate")
        return (x.float() * mask * (1 / keep + 0.05 * (fault == "scale"))).to(dtype), mask.byte()

    def backward(op, g, mask, scale):
        return (g.float() * mask * (scale + 0.05 * bool(fault))).to(dtype)

    x, verdicts = _outliers(100, 200).to(dtype), ["bug"] if fault else LAWFUL
    assert_verdict(verdicts, aten._fused_dropout.default, forward, x, 0.9)
    assert_verdict(verdicts, aten._masked_scale.default, backward, x, torch.randint(2, x.shape).byte(), 1 / 0.9)


@pytest.mark.parametrize("name", ["_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"])
@pytest.mark.parametrize("fault", [None, "lr", "grad_scale", "found_inf"])
def test_fused_steps_of_large_tensors_with_a_scale_and_a_tensor_lr(name, fault):
    def kernel(op, *args, **options):
        wrong = {"lr": options["lr"] * 1.01, "grad_scale": options["grad_scale"] * 1.01, "found_inf": torch.zeros(())}
        return op(*args, **options | ({fault: wrong[fault]} if fault else {}))

    lists, steps = [[torch.rand(3), torch.rand(50_000)] for _ in range(4)], [torch.tensor(2.0), torch.tensor(2.0)]
    args, options = {
        "_fused_sgd_": (lists[:3], {"momentum": 0.9, "dampening": 0.0, "nesterov": True, "is_first_step": False}),
        "_fused_adagrad_": ([*lists[:3], steps], {"lr_decay": 0.1, "eps": 1e-10}),
    }.get(name, ([*lists, [], steps], {"beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "amsgrad": False}))
    options |= {"lr": torch.tensor(0.1), "weight_decay": 0.1, "maximize": False, "grad_scale": torch.tensor(1024.0)}
    options["found_inf"] = torch.tensor(float(fault == "found_inf"))
    assert_verdict(["bug"] if fault else LAWFUL, getattr(aten, name).tensor_lr, kernel, *args, **options)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_gradients_of_fused_kernels_on_hostile_data(dtype):
    x, g = _outliers(64, 96).to(dtype), (_padded(64, 96) * 1e-3).to(dtype)
    g[5, 7] = math.nan
    rstd = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    args = g, x, [96], rstd, torch.randn(96).to(dtype), [True] * 2
    assert_verdict(LAWFUL, aten._fused_rms_norm_backward.default, stand_ins.rms_norm_backward, *args)
    args = x, g, torch.randn(96, 96).to(dtype), [True] * 3
    assert_verdict(LAWFUL, aten.linear_backward.default, stand_ins.linear_backward, *args)
    args = g, g.flip(0), x, x.flip(0), _outliers(64, 384).sigmoid().to(dtype), True
    assert_verdict(LAWFUL, aten._thnn_fused_lstm_cell_backward_impl.default, stand_ins.lstm_cell_backward, *args)


def test_a_float8_product_whose_kernel_refuses_the_repeat_in_float32():
    a, b = ((100 * torch.randn(n, 128)).clamp(-448, 448).to(torch.float8_e4m3fn).to("sim") for n in (16, 32))
    one = torch.ones(()).to("sim")
    report = checked_with(Gpu("H100").kernels(), torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    assert [each.verdict for each in report.findings] == ["imprecise"], str(report)
