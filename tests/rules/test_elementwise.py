"""Pointwise rules: sound kernels pass on hostile inputs, and small faults do not."""

import math

import mpmath
import numpy as np
import pytest
import torch
from checking import assert_caught, assert_sound, checked_with
from hypothesis import given, settings
from hypothesis import strategies as st
from releases import ELU_CANCELS

from ulprit.rules import RULES
from ulprit.rules.elementwise.answers import common_type
from ulprit.simulator import faults, variations

aten = torch.ops.aten
FLOATS = [torch.float64, torch.float32, torch.bfloat16]


def hostile(dtype, seed=0):
    """Special values, and ordinary ones over many orders of magnitude, in a strided tensor."""
    draws = np.random.default_rng(seed)
    special = [0, 0.5, 1, 3, 20, 100, 1e-30, 1e12, torch.finfo(dtype).tiny, math.inf, math.nan]
    sizes = np.concatenate([special, special, np.exp(draws.uniform(-8, 4, 60))])
    values = draws.permutation(sizes * np.resize([1, -1], sizes.size))
    return torch.tensor(values.repeat(2)).to(dtype)[::2]


def ordinary(dtype=torch.float32, low=0.1, high=0.9, seed=0):
    return torch.tensor(np.random.default_rng(seed).uniform(low, high, 200)).to(dtype).to("sim")


UNARY = [
    *("sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos"),
    *("atan", "sinh", "cosh", "tanh", "asinh", "atanh", "erfc", "erfinv", "sinc", "sigmoid", "silu", "mish", "elu"),
    *("celu", "softplus", "logit", "lgamma", "digamma", "hardswish", "hardsigmoid", "leaky_relu", "softshrink"),
    *("reciprocal", "frac", "neg", "abs", "relu", "deg2rad", "special_i1e", "special_entr"),
]
BINARY = [
    *("add", "sub", "mul", "div", "pow", "atan2", "hypot", "xlogy", "logaddexp", "logaddexp2", "maximum", "fmin"),
    *("copysign", "nextafter", "sigmoid_backward", "tanh_backward", "gelu_backward", "silu_backward"),
    *("mish_backward", "hardswish_backward", "logit_backward"),
]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_sound_kernels_pass_on_hostile_inputs(dtype):
    x, y = hostile(dtype), hostile(dtype, seed=1)

    def program():
        for name in [*UNARY, "floor", "round", "sign", "frexp", "nan_to_num", "hardshrink", "log_sigmoid_forward"]:
            if not (ELU_CANCELS and name in ("elu", "celu")):
                getattr(aten, name)(x)
        for name in [*BINARY, "eq", "lt", "logical_xor", "heaviside"]:
            getattr(aten, name)(x, y)
        for weight in (0.25, 0.9):
            x.lerp(y, weight)
        x.addcmul(y, y, value=0.1), x.clamp(-1, 0.1), x.div(y, rounding_mode="trunc"), x.remainder(0.1), x > 0.1

    assert_sound(program)


COMPOSITE_ON_THE_SIMULATOR = ("celu", "deg2rad", "silu_backward", "mish_backward")
LOOSE_IN_FAST_MATH = ("sin", "cos", "tan", "tanh", "sinc", "mish")
PLANTED = [*UNARY, *BINARY, "erf", "gelu", "special_erfcx", "special_ndtri", "igamma"]


@pytest.mark.parametrize("name", [name for name in PLANTED if name not in COMPOSITE_ON_THE_SIMULATOR])
def test_a_slightly_wrong_factor_is_caught(name):
    operands = [ordinary(seed=seed) for seed in range(1 if name not in (*BINARY, "igamma") else 2)]
    assert_caught({name: faults.scaled(1.01 if name in LOOSE_IN_FAST_MATH else 1.0001)}, getattr(aten, name), *operands)


@pytest.mark.parametrize("name", [name for name in RULES if "polynomial" in name or "bessel" in name])
def test_special_functions_both_ways(name):
    x = ordinary(low=0.05, high=1.9)
    operands = (x, torch.arange(200.0).remainder(25).to("sim")) if "polynomial" in name else (x,)
    assert_sound(getattr(aten, name), *operands)
    assert_caught({name: faults.scaled(1.0001)}, getattr(aten, name), *operands)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64], ids=str)
def test_integers_wrap_and_keep_every_digit(dtype):
    top = torch.iinfo(dtype).max
    x, y = torch.tensor([top, top - 1, 7, 0, 12], dtype=dtype), torch.tensor([3, top, 2, 5, 1], dtype=dtype)
    wide = torch.empty(5, dtype=torch.float64)
    assert_sound(lambda: (x + y, x * y, x**3, x // y, x % y, x.gcd(y), x << 1, ~x, x > y, x / y, x.maximum(y)))
    assert_sound(torch.add, x, y, out=wide)
    assert_caught(
        {"remainder": faults.spoiled(lambda result: result[:1].add_(1))}, torch.remainder, x.to("sim"), y.to("sim")
    )


def test_common_type_is_pytorchs():
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.float32, torch.float64]
    tensors = [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in ((), (2,))]
    for x in tensors:
        for y in [*tensors, True, 2, 2.5]:
            found = common_type(x.numpy(), y.numpy() if isinstance(y, torch.Tensor) else y)
            assert f"torch.{found}" == str(torch.result_type(x, y))


def test_empty_and_zero_dimensional_tensors():
    for x in (torch.tensor(0.75), torch.ones(0, 3)):
        assert_sound(lambda x=x: [getattr(aten, name)(x) for name in UNARY])
        assert_sound(lambda x=x: [getattr(aten, name)(x, x) for name in [*BINARY, "floor_divide", "fmod", "ge"]])


def test_foreach_forms_share_the_rules():
    xs, ys = [torch.rand(3, 5) + 1, torch.rand(())], [torch.rand(3, 5) + 1, torch.rand(()) + 1]
    factors = torch.tensor([0.5, 3.0])

    def program():
        torch._foreach_add(xs, ys, alpha=0.3), torch._foreach_sub(xs, [1, 2.5]), torch._foreach_div(xs, ys[1])
        torch._foreach_pow(2.0, xs), torch._foreach_pow(xs, [2, 0.5]), torch._foreach_maximum(xs, 1.3)
        torch._foreach_addcmul_(xs, ys, ys, factors), torch._foreach_addcdiv_(xs, ys, ys, [0.1, 0.2])
        torch._foreach_lerp_(xs, ys, 0.1), torch._foreach_sqrt_(xs), torch._foreach_round(xs), torch._foreach_sign(xs)

    assert_sound(program)


def test_gated_linear_units_and_their_derivatives():
    x, g = torch.randn(3, 8), torch.randn(3, 4)
    y, grad = aten.glu(x), aten.glu_backward(g, x, 1)
    assert_sound(lambda: (aten.glu(x), aten.glu_backward(g, x, 1), aten.glu_jvp(y, x, grad, 1)))
    assert_sound(aten.glu_backward_jvp, grad, g, x, y, x.flip(0), 1)
    assert_caught({"glu_backward": faults.wrong_tail(1, 1.001)}, aten.glu_backward, g.to("sim"), x.to("sim"), 1)


def test_a_floored_quotient_is_not_excused_by_rounding():
    x, y = torch.tensor([1.0, 7.0]).to("sim"), torch.tensor([0.1, 2.0]).to("sim")
    naive = {"floor_divide": lambda op, a, b: (a / b).floor()}
    assert "quotient is rounded" in assert_caught(naive, torch.floor_divide, x, y, verdict="imprecise").summary
    assert_caught({"floor_divide": lambda op, a, b: (a / b).round()}, torch.floor_divide, x, y)


def test_a_result_that_needs_no_rounding_must_keep_its_last_bit():
    assert_caught({"relu": faults.flipped_bit(22)}, torch.relu, ordinary())


def test_the_sign_of_zero_counts_for_copysign():
    zeros = torch.zeros(4).to("sim")
    assert_caught({"copysign": lambda op, x, sign: x.clone()}, torch.copysign, zeros, -1.0)


def test_lost_nan_is_a_bug():
    x = torch.tensor([1.0, math.nan]).to("sim")
    finding = assert_caught({"relu": lambda op, x: torch.where(x > 0, x, 0)}, torch.relu, x)
    assert finding.kind == "non-finite"


def test_expm1_may_not_cancel():
    report = checked_with({"expm1": lambda op, x: x.exp() - 1}, torch.expm1, ordinary(low=1e-7, high=1e-6))
    assert report.verdict in ("bug", "imprecise")


def test_flushing_is_imprecise():
    x = ordinary(low=1e-40, high=1e-39)
    assert_caught({"abs": variations.flushing_subnormals}, torch.abs, x, verdict="imprecise")


def test_tails_agree_with_mpmath():
    """A kernel that is right where PyTorch's own overflows must pass."""
    x = torch.tensor([711.0, 713.5], dtype=torch.float64).to("sim")
    kernel = {"i0": lambda op, x: torch.tensor([float(mpmath.besseli(0, each)) for each in x.tolist()], dtype=x.dtype)}
    assert checked_with(kernel, torch.i0, x).verdict in ("exact", "rounding")


def test_fake_quantization_both_ways():
    x, scale, zero = ordinary(low=-3, high=3).view(4, 50), torch.full((4,), 0.1), torch.arange(4.0)
    scale, zero = scale.to("sim"), zero.to("sim")
    state = [torch.tensor([value]).to("sim") for value in (1, 1, -1.0, 1.0, 1.0)] + [zero[:1].int()]
    calls = {
        "fake_quantize_per_tensor_affine_cachemask": (x, 0.1, 3, -16, 15),
        "fake_quantize_per_channel_affine_cachemask": (x, scale, zero.int(), 0, -16, 15),
        "_fake_quantize_learnable_per_tensor_affine": (x, scale[:1], zero[1:2], -16, 15),
        "_fake_quantize_learnable_per_tensor_affine_backward": (x, x, scale[:1], zero[1:2], -16, 15, 0.5),
        "_fake_quantize_learnable_per_channel_affine": (x, scale, zero, 0, -16, 15),
        "_fake_quantize_learnable_per_channel_affine_backward": (x, x, scale, zero, 0, -16, 15, 0.5),
        "_fused_moving_avg_obs_fq_helper": (x, *state, 0.1, 0, 255, 0),
    }
    for name, args in calls.items():
        assert_sound(getattr(aten, name), *args)
        assert_caught({name: faults.scaled(1.001)}, getattr(aten, name), *args)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["add", "mul", "div", "atan2", "hypot", "logaddexp", "maximum", "pow", "floor_divide", "fmod"]),
    st.lists(st.tuples(st.floats(width=32), st.floats(width=32)), min_size=1, max_size=8),
)
def test_the_rounded_float64_result_is_never_accused(name, pairs):
    x, y = torch.tensor(pairs).to("sim").T
    report = checked_with({name: lambda op, a, b: op(a.double(), b.double()).float()}, getattr(aten, name), x, y)
    assert report.verdict not in ("bug", "imprecise"), str(report)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_log_sigmoid_gradient_comes_from_a_rounded_buffer(dtype):
    x, g = (torch.randn(2, 20_000) * 4).to(dtype)
    buffer = aten.log_sigmoid_forward(x)[1]
    assert_sound(aten.log_sigmoid_backward, g, x, buffer)
    on_device = [each.to("sim") for each in (g, x, buffer)]
    assert_caught({"log_sigmoid_backward": faults.scaled(1.03)}, aten.log_sigmoid_backward, *on_device)


@pytest.mark.parametrize(
    ("name", "dtype", "factor"),
    [("silu", torch.bfloat16, 0.97), ("mish", torch.float32, 0.9999), ("tanh", torch.float32, 0.9999)],
)
def test_dropped_factor_is_not_excused_as_a_known_formula(name, dtype, factor):
    x = torch.randn(500).to(dtype).to("sim")
    assert_caught({name: faults.scaled(factor)}, getattr(torch.ops.aten, name), x)


def test_an_overflow_that_saturates_is_imprecise_but_a_clamp_below_it_is_a_bug():
    x = torch.tensor([300.0, -2.0, 200.0], dtype=torch.float16).to("sim")
    assert_caught({"mul": lambda op, a, b: op(a, b).clamp(max=65504)}, torch.mul, x, x, verdict="imprecise")
    assert_caught({"mul": lambda op, a, b: op(a, b).clamp(max=50000)}, torch.mul, x, x)
