"""Sound kernels on the inputs of a run that has diverged, or that lie outside an op's domain."""

import math

import pytest
import torch
import torch.nn.functional as F
from checking import accusations, checked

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


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_nothing_is_accused(program):
    report = checked(program)
    assert not accusations(report), str(report)
