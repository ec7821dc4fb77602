"""Sound kernels on the inputs of a run that has diverged, or that lie outside an op's domain."""

import itertools
import math

import extremes
import pytest
import torch
import torch.nn.functional as F
from checking import accusations, assert_caught, checked, checked_with

from ulprit.simulator import faults

aten = torch.ops.aten


def with_gradient(function, x):
    result = function(x.requires_grad_())
    result.backward(torch.randn_like(result))


def batch_norm_of_unit_variance():
    x, one = torch.tensor([[-1.0], [1.0]], dtype=torch.bfloat16), torch.ones(1, dtype=torch.bfloat16)
    aten.native_batch_norm_backward(x * 3, x, one, None, None, one * 0, one, True, 1e-5, [True] * 3)


PROGRAMS = {
    "sine of huge numbers": lambda: with_gradient(torch.sin, 1e9 * torch.randn(400)),
    "clamped slope": lambda: with_gradient(
        lambda x: F.binary_cross_entropy(x, torch.full((25,), 0.5)), 1e-15 * torch.rand(25)
    ),
    "slope at infinity": lambda: with_gradient(lambda x: torch.atan2(torch.tensor([1, math.inf]), x), torch.ones(())),
    "failed factorisation": lambda: with_gradient(lambda x: torch.linalg.cholesky_ex(x + x.T).L, torch.randn(5, 5)),
    "unused triangle": lambda: with_gradient(torch.cholesky_inverse, torch.rand(4, 4) + torch.eye(4)),
    "unnormalised frames": lambda: with_gradient(
        lambda x: F.ctc_loss(x, torch.tensor([[1, 2]]), [6], [2]), torch.randn(6, 1, 4)
    ),
    "shrinking by nothing": lambda: with_gradient(lambda x: F.hardshrink(x, 0), torch.tensor([0.0, 1.0])),
    "overflowing product": lambda: torch.tensor([[1e30, 1e30]]) @ torch.tensor([[3e30], [-1e30]]),
    "hinge of NaN": lambda: F.multi_margin_loss(torch.tensor([[1, math.nan, 2]]), torch.tensor([0])),
    "gamma outside its domain": lambda: torch.mvlgamma(1e-15 * torch.rand(9), 3),
    "incomplete gamma of tiny a": lambda: torch.igamma(1e-15 * torch.rand(200), torch.rand(200)),
    "saved exponential": lambda: with_gradient(F.logsigmoid, (4 * torch.randn(4000)).half()),
    "saved spread of one": batch_norm_of_unit_variance,
}
UNSPECIFIED = {"overflowing product", "hinge of NaN", "gamma outside its domain"}


@pytest.mark.parametrize("name", PROGRAMS)
def test_they_are_judged_and_not_accused(name):
    report = checked(PROGRAMS[name])
    assert not accusations(report) and not report.own_failures, str(report)
    assert {each.kind for each in report.findings} <= {"inconclusive"}, str(report)
    assert report.coverage.unchecked == (name in UNSPECIFIED), str(report)


@pytest.mark.parametrize("name", sorted(set(extremes.WITH_A_SCALAR) - {"alpha"}))  # PyTorch's sub negates that wrongly
def test_scalars_beyond_int64(name):
    for dtype in (torch.float32, torch.int32, torch.bool):
        assert not extremes.scalar_alarms(name, dtype, extremes.LARGE_INTEGERS[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["mm", "scaled addmm", "cross", "conv1d", "bilinear resize", "glu", "softmax of rows", "group_norm"]
)
def test_the_edges_of_each_format(name):
    for seed, case in enumerate(itertools.product(extremes.DTYPES[:3], extremes.palettes(torch.float32))):
        assert not extremes.extreme_alarms(name, *case, seed), case


def product_with(first, second, dtype=torch.float32, device="cpu"):
    a, b = torch.ones(40, 20, dtype=dtype), torch.ones(20, 40, dtype=dtype)
    a[0, :3], b[0, 0] = torch.tensor(first, dtype=dtype), second
    return a.to(device) @ b.to(device)


NAN_FIRST = {"mm": faults.spoiled(lambda y: y[0, 0].sub_(y[0, 0] if y[0, 0].isinf() else 0))}


@pytest.mark.parametrize(
    ("first", "second", "is_lawful"),
    [
        ([3e38, 3e38, -math.inf], 1, True),
        ([3e37, 3e37, -math.inf], 1, False),
        ([math.inf, 1, 1], 1e-39, True),
        ([math.inf, 1, 1], 1e-37, False),
    ],
)
def test_nan_for_an_infinite_product_takes_an_overflow_or_a_subnormal(first, second, is_lawful):
    assert checked(product_with, first, second, torch.bfloat16).verdict != "bug"
    assert (checked_with(NAN_FIRST, product_with, first, second, device="sim").verdict != "bug") == is_lawful


def test_a_scalar_beyond_int64_must_not_wrap():
    wraps = {"mul": lambda op, x, scalar: op(x, scalar - 2**64)}
    assert_caught(wraps, lambda: torch.rand(4).to("sim") * 2**63)


def test_a_gradient_may_be_infinite_or_nan_but_not_finite():
    def program():
        x = torch.randn(2, 4).to("sim").requires_grad_()
        F.layer_norm(x, (4,)).backward(torch.full((2, 4), math.inf).to("sim"))

    def tamed(op, *args):
        return tuple(each if each is None else each.nan_to_num(0, 0, 0) for each in op(*args))

    assert not accusations(checked(program))
    assert_caught({"native_layer_norm_backward": tamed}, program)
