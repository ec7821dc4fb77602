import math

import pytest
import torch
import torch.nn.functional as F
from checking import accusations, assert_caught, checked
from hypothesis import given
from hypothesis import strategies as st

from ulprit.judging.judge import Judge
from ulprit.rules import RULES
from ulprit.rules.call import Call, Output
from ulprit.simulator import faults

REDUCTIONS = ["none", "mean", "sum"]


def like(x):
    return torch.rand(x.shape, dtype=x.dtype).to(x.device)


def classes(x, shape, lowest=0):
    return torch.randint(lowest, x.shape[1], shape).to(x.device)


LOSSES = {
    "mse_loss": lambda x, how: F.mse_loss(x, like(x), reduction=how),
    "huber_loss": lambda x, how: F.huber_loss(x, like(x), reduction=how, delta=0.7),
    "smooth_l1_loss": lambda x, how: F.smooth_l1_loss(x, like(x), reduction=how, beta=0.3),
    "binary_cross_entropy": lambda x, how: F.binary_cross_entropy(x.sigmoid(), like(x), like(x), reduction=how),
    "binary_cross_entropy_with_logits": lambda x, how: F.binary_cross_entropy_with_logits(
        x, like(x), pos_weight=like(x), reduction=how
    ),
    "soft_margin_loss": lambda x, how: F.soft_margin_loss(x, like(x).round() * 2 - 1, reduction=how),
    "nll_loss_forward": lambda x, how: F.nll_loss(
        x - 3, classes(x, x.shape[:1]), like(x[0]), ignore_index=1, reduction=how
    ),
    "multi_margin_loss": lambda x, how: F.multi_margin_loss(x, classes(x, x.shape[:1]), 2, reduction=how),
    "multilabel_margin_loss_forward": lambda x, how: F.multilabel_margin_loss(
        x, classes(x, x.shape, -1), reduction=how
    ),
}


def train(name, x, how):
    LOSSES[name](x.requires_grad_(), how).sum().backward()


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("how", REDUCTIONS)
def test_loss_and_gradient_pass(name, how):
    assert not checked(train, name, 8 * torch.randn(9, 7), how).findings


@pytest.mark.parametrize("name", LOSSES)
def test_error_of_one_part_in_a_thousand_is_caught(name):
    assert_caught({name: faults.scaled(1.001)}, LOSSES[name], torch.randn(9, 7).to("sim"), "mean")


@pytest.mark.parametrize("name", [name for name in LOSSES if not name.endswith("logits")])
def test_error_in_the_gradient_is_caught(name):
    backward = name.removesuffix("_forward") + "_backward"
    assert_caught({backward: faults.scaled(1.001)}, train, name, torch.randn(9, 7).to("sim"), "mean")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ignored_samples_are_not_read(dtype):
    x = torch.tensor([[math.nan, math.inf], [-1, -2]], dtype=dtype, requires_grad=True)
    for target in ([-100, 1], [-100, -100]):
        assert not checked(lambda target: F.nll_loss(x, torch.tensor(target)).backward(), target).findings


@pytest.mark.slow
@given(st.integers(1, 30), st.integers(0, 8), st.booleans(), st.sampled_from([1, 10]))
def test_ctc_passes_for_any_lengths(frames, length, zero_infinity, scale):
    torch.manual_seed(frames)
    log_probs, targets = (
        (scale * torch.randn(frames, 2, 4)).log_softmax(2).requires_grad_(),
        torch.randint(1, 4, (2, 8)),
    )
    lengths = [frames, frames // 2], [length, length // 2]
    report = checked(lambda: F.ctc_loss(log_probs, targets, *lengths, zero_infinity=zero_infinity).backward())
    assert not accusations(report), str(report)


@pytest.mark.parametrize(
    "loss_factor, gradient_factor, verdict", [(1, 1, "rounding"), (1.001, 1, "bug"), (1, 1.01, "bug")]
)
def test_library_ctc_is_judged_on_loss_and_gradient(loss_factor, gradient_factor, verdict):
    log_probs, targets = torch.randn(12, 2, 5).log_softmax(2).requires_grad_(), torch.randint(1, 5, (7,))
    losses = F.ctc_loss(log_probs, targets, [12, 12], [3, 4], reduction="none")
    (gradient,) = torch.autograd.grad(losses.sum(), log_probs)
    args = log_probs.detach().numpy(), targets.numpy(), [12, 12], [3, 4], 0, True, False
    outputs = (
        Output("loss", losses.detach().numpy() * loss_factor),
        Output("gradient", gradient.numpy() * gradient_factor),
    )
    assert Judge().of_call(Call("_cudnn_ctc_loss", args, outputs), RULES["_cudnn_ctc_loss"]).verdict == verdict
