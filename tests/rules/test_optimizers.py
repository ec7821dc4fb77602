"""Fused optimizers and the gradient scaler."""

import math

import pytest
import torch
from checking import assert_caught, assert_sound
from hypothesis import given, settings
from hypothesis import strategies as st

aten = torch.ops.aten
ADAM = {"lr": 0.01, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.1, "eps": 1e-8, "amsgrad": True, "maximize": False}
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "dampening": 0.2}
SETTINGS = {
    "_fused_sgd_": (3, SGD | {"nesterov": False, "maximize": False, "is_first_step": False}),
    "_fused_adam_": (5, ADAM),
    "_fused_adamw_": (5, ADAM),
    "_fused_adagrad_": (3, {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "eps": 1e-10, "maximize": False}),
}


def step(name, dtype=torch.float32, device="sim", size=1.0, count=3.0, **changes):
    """A program that takes one step on three tensors."""
    torch.manual_seed(0)
    lists, options = SETTINGS[name]
    shapes = [(3, 25), (), (0,)]
    args = [[(torch.rand(shape) * size).to(dtype).to(device) for shape in shapes] for _ in range(lists)]
    if name != "_fused_sgd_":
        args.append([torch.tensor(count).to(device) for _ in shapes])
    return lambda: getattr(aten, name)(*args, **options | changes)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_sound_steps_pass(name, dtype):
    if name == "_fused_sgd_" and dtype.itemsize == 2:
        pytest.skip("PyTorch's CPU kernel is wrong for these types")
    scale = torch.tensor(3.0)
    for changes in ({}, {"maximize": True, "grad_scale": scale}, {"grad_scale": scale, "found_inf": torch.ones(())}):
        assert_sound(step(name, dtype, "cpu", **changes))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("_fused_sgd_", {"dampening": 0.201}),
        ("_fused_sgd_", {"nesterov": True}),
        ("_fused_sgd_", {"is_first_step": True}),
        ("_fused_adam_", {"amsgrad": False}),
        ("_fused_adam_", {"beta2": 0.9991}),
        ("_fused_adamw_", {"weight_decay": 0.11}),
        ("_fused_adagrad_", {"lr_decay": 0.101}),
    ],
    ids=str,
)
def test_a_wrong_setting_is_caught(name, wrong):
    def kernel(op, *args, **options):
        unused = [[]] if "amsgrad" in wrong else args[4:5]
        return op(*args[:4], *unused, *args[5:], **options | wrong)

    assert_caught({name: kernel}, step(name))


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(SETTINGS)), st.integers(-25, 10), st.integers(1, 100_000), st.floats(1e-6, 1))
def test_steps_pass_at_any_scale(name, exponent, count, lr):
    assert_sound(step(name, device="cpu", size=10.0**exponent, count=float(count), lr=lr))


@pytest.mark.parametrize("last", [2.0, math.inf, math.nan])
def test_the_flag_of_the_scaler_is_right_both_ways(last):
    name = "_amp_foreach_non_finite_check_and_unscale_"
    grads = [torch.ones(5).to("sim"), torch.tensor([1.0, last]).to("sim")]

    def inverting(op, grads, flag, scale):
        op(grads, flag, scale)
        flag.copy_(1 - flag)

    flags, scale = torch.zeros(2, 1).to("sim").unbind(), torch.tensor([0.3]).to("sim")
    assert_sound(getattr(aten, name), grads, flags[0], scale)
    assert_caught({name: inverting}, getattr(aten, name), grads, flags[1], scale)


@pytest.mark.parametrize(("scale", "successes", "found"), [(8.0, 0, 0.0), (8.0, 2, 0.0), (3e38, 2, 0.0), (8.0, 1, 1.0)])
def test_scale_updates(scale, successes, found):
    state = torch.tensor(scale), torch.tensor(successes, dtype=torch.int32), torch.tensor(found)
    assert_sound(aten._amp_update_scale_, *state, 2.0, 0.5, 3)
