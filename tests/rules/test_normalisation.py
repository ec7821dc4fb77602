import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import accusations, assert_caught, assert_sound, checked
from hypothesis import given
from hypothesis import strategies as st

from ulprit.judging.judge import Judge
from ulprit.rules import RULES
from ulprit.rules.call import Call, Output
from ulprit.simulator import faults

aten = torch.ops.aten
EPS = 1e-5


def train(x):
    """Every layer, forward and backward, on (batch, channel, width)."""
    _, channels, width = x.shape
    x = x.detach().requires_grad_()
    weight, bias, row_weight = (torch.randn(n, dtype=x.dtype).requires_grad_() for n in (channels, channels, width))
    running = torch.zeros_like(weight), torch.ones_like(weight)
    results = [
        x.softmax(1),
        x.log_softmax(2),
        F.layer_norm(x, (width,), row_weight),
        F.group_norm(x, 1, weight, bias),
        F.batch_norm(x, *running, weight, bias, training=True),
        F.batch_norm(x, *(each.clone() for each in running), weight, bias),
    ]
    torch.autograd.backward(results, [torch.randn_like(each) for each in results])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("special", [0.0, 100.0, math.nan, -math.inf])
def test_special_values_pass(dtype, special):
    x = torch.randn(3, 4, 19).to(dtype)
    x[1, 2, 5] = special
    assert not accusations(checked(train, x))


def test_arrays_larger_than_a_block_pass():
    assert not accusations(checked(train, torch.randn(2, 6, 6000)))


@given(st.integers(2, 70), st.sampled_from([0, 50, 1e4]), st.sampled_from([1e-3, 1, 30]))
def test_any_width_offset_and_scale_passes(width, offset, scale):
    x = torch.randn(3, width, generator=torch.Generator().manual_seed(width)) * scale + offset
    assert_sound(lambda: (x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.logcumsumexp(1), F.layer_norm(x, (width,))))


def test_masked_rows_pass():
    x = torch.tensor([[-math.inf] * 3, [1, -math.inf, 2], [torch.finfo().min] * 3])
    assert_sound(lambda: (aten._safe_softmax(x, 1), x.softmax(1), x.logsumexp(1), aten._masked_softmax(x, x < 0, 1, 2)))


def test_one_pass_variance_is_imprecise_only_when_it_cancels():
    x = torch.randn(2, 8, 24, 24).contiguous(memory_format=torch.channels_last)
    assert checked(F.group_norm, x + 1, 2).verdict == "rounding"
    assert checked(F.group_norm, x + 1000, 2).verdict == "imprecise"


def one_pass_in_sequence(op, x, weight, bias, batch, channels, area, groups, eps):
    rows = x.reshape(batch * groups, -1)
    mean, squares = (torch.from_numpy(np.cumsum(each.numpy(), 1)[:, -1:]) / rows.shape[1] for each in (rows, rows**2))
    rstd = ((squares - mean**2).clamp(min=0) + eps).rsqrt()
    return ((rows - mean) * rstd).view(x.shape), mean.view(batch, groups), rstd.view(batch, groups)


@pytest.mark.parametrize("value", [114 / 255, 0.3, 0.9])
def test_a_one_pass_variance_of_long_sums_is_imprecise_on_a_blank_frame(value):
    frame = torch.full((1, 2, 320, 320), value).to("sim")
    assert_caught({"native_group_norm": one_pass_in_sequence}, F.group_norm, frame, 2, verdict="imprecise")


def test_a_black_frame_in_a_channels_last_batch_is_no_bug():
    torch.manual_seed(0)
    frames = torch.rand(2, 3, 256, 256).contiguous(memory_format=torch.channels_last)
    frames[-1] = 0
    features = torch.nn.Conv2d(3, 16, 1)(frames).detach()
    assert checked(F.group_norm, features, 16).verdict != "bug"


def test_both_shortcuts_together_excuse_no_fault_of_large_values():
    kernels = {"native_group_norm": lambda op, x, *rest: faults.scaled(1.5 if x.max() > 100 else 1)(op, x, *rest)}
    assert_caught(kernels, F.group_norm, (torch.rand(1, 2, 768, 768) * 255).to("sim"), 2)


def test_both_shortcuts_together_excuse_no_error_that_comes_once():
    kernels = iter([faults.scaled(2)])
    once = {"native_group_norm": lambda op, *args: next(kernels, lambda op, *args: op(*args))(op, *args)}
    assert_caught(once, F.group_norm, torch.rand(1, 3, 512, 512).to("sim"), 1)


@pytest.mark.parametrize("offset", [2, 5])
@pytest.mark.parametrize("factor", [1.2, -1])
def test_both_shortcuts_together_excuse_no_wrong_factor(offset, factor):
    frame = (torch.randn(1, 2, 320, 320) + offset).to("sim")
    assert_caught({"native_group_norm": faults.scaled(factor)}, F.group_norm, frame, 2)


@pytest.mark.parametrize(
    "op, run",
    [
        ("_softmax", lambda x: x.softmax(1)),
        ("_log_softmax", lambda x: x.log_softmax(1)),
        ("logsumexp", lambda x: x.logsumexp(1)),
        ("native_layer_norm", lambda x: F.layer_norm(x, (40,))),
        ("native_group_norm", lambda x: F.group_norm(x, 2)),
    ],
)
def test_error_of_one_part_in_ten_thousand_is_caught(op, run):
    assert_caught({op: faults.scaled(1.0001)}, run, torch.randn(16, 40).to("sim"))


def accelerator_calls():
    """Ops that have no CPU kernel, with outputs put together from ops that have one."""
    x, g = torch.randn(2, 6, 4, 10)
    weight, bias, old_mean, old_var = torch.rand(4, 4)
    new_mean, new_var = old_mean.clone(), old_var.clone()
    y, mean, rstd = aten.native_batch_norm(x, weight, bias, new_mean, new_var, True, 0.1, EPS)
    grads = aten.native_batch_norm_backward(g, x, weight, None, None, mean, rstd, True, EPS, [True] * 3)
    forward, reserve = (x, weight, bias, old_mean, old_var, True, 0.1, EPS), torch.zeros(7, dtype=torch.uint8)
    yield "cudnn_batch_norm", forward, (y, mean, rstd, reserve, new_mean, new_var)
    yield "miopen_batch_norm", forward, (y, mean, rstd, new_mean, new_var)
    yield "cudnn_batch_norm_backward", (x, g, weight, None, None, mean, rstd, EPS, reserve), grads
    yield "batch_norm_stats", (x, EPS), (mean, rstd)
    yield "batch_norm_elemt", (x, weight, bias, mean, rstd, EPS), (y,)
    parts, counts = x.split([2, 4]), torch.tensor([20.0, 40.0])
    means = torch.stack([part.mean((0, 2)) for part in parts])
    rstds = torch.stack([(part.var((0, 2), correction=0) + EPS).rsqrt() for part in parts])
    gathered = x, means, rstds, old_mean, old_var, 0.1, EPS, counts
    yield "batch_norm_gather_stats_with_counts", gathered, (mean, rstd, new_mean, new_var)
    sums = grads[2], grads[1] / rstd
    yield "batch_norm_backward_reduce", (g, x, mean, rstd, weight, True, True, True), (*sums, *grads[1:])
    yield "batch_norm_backward_elemt", (g, x, mean, rstd, weight, *sums, counts.int()), grads[:1]

    leaves = x.clone().requires_grad_(), torch.rand(10, requires_grad=True)
    y, rstd = F.rms_norm(leaves[0], (10,), leaves[1], EPS), (x.square().mean(2, True) + EPS).rsqrt()
    yield "_fused_rms_norm", (x, [10], leaves[1], EPS), (y, rstd)
    yield "_fused_rms_norm_backward", (g, x, [10], rstd, leaves[1], [True, True]), torch.autograd.grad(y, leaves, g)


def verdict(op, args, outputs):
    def plain(value):
        return np.asarray(value.detach()) if isinstance(value, torch.Tensor) else value

    results = tuple(Output(f"result {at}", plain(each)) for at, each in enumerate(outputs))
    return Judge().of_call(Call(op, tuple(map(plain, args)), results), RULES[op]).verdict


def test_accelerator_ops_pass_and_fail_when_any_output_is_off():
    for op, args, outputs in accelerator_calls():
        assert verdict(op, args, outputs) == "rounding", op
        for at in (at for at, output in enumerate(outputs) if output.is_floating_point()):
            assert verdict(op, args, (*outputs[:at], outputs[at] * 1.1, *outputs[at + 1 :])) == "bug", (op, at)


def test_flushing_does_not_excuse_a_small_but_normal_float16_probability():
    x = torch.zeros(2, 1024, dtype=torch.float16).to("sim")
    assert_caught({"_softmax": faults.wrong_tail(1, 1.05)}, torch.softmax, x, 1)


@pytest.mark.parametrize("eps", [1e-6, 1e-7, 1e-8])
def test_group_norm_that_rounds_its_eps_to_float16_is_named(eps):
    """As CUDA's does. Another eps is no such shortcut."""
    x = torch.zeros(2, 8, 16, dtype=torch.float16).to("sim")
    rounding = faults.with_arguments(lambda *args: (*args[:-1], torch.tensor(eps, dtype=args[0].dtype).item()))
    arguments = aten.native_group_norm, x, None, None, 2, 8, 16, 2, eps
    assert "its eps is" in assert_caught({"native_group_norm": rounding}, *arguments, verdict="imprecise").summary
    assert_caught({"native_group_norm": faults.with_arguments(lambda *args: (*args[:-1], 1e-5))}, *arguments)
