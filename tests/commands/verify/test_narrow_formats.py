"""Kernels that really work in a narrow format are no bugs, and mistakes of the same size do not pass for them."""

import re

import pytest
import torch
import torch.nn.functional as F

import ulprit

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def truncated(x, bits=13):
    return (x.view(torch.int32) & -(1 << bits)).view(torch.float32)


def attention(q, k, v):
    return (q @ k.mT / 32**0.5).softmax(-1) @ v


@pytest.mark.parametrize("bits", [13, 16])
@pytest.mark.parametrize("signs", [torch.clone, torch.abs])
def test_truncated_factors_add_up_over_products(bits, signs):
    def network(x, w, v):
        return (x @ w).relu() @ v

    x, w, v = args = [signs(each) for each in (normal(32, 256), normal(256, 256) / 16, normal(256, 64) / 16)]
    result = truncated((truncated(x, bits) @ truncated(w, bits)).relu(), bits) @ truncated(v, bits)
    with pytest.warns(UserWarning, match="its factors are cut"):
        ulprit.assert_correct(result, network, args)
    result[3, 5] += result.abs().max() / 2
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(result, network, args)


NARROW_ATTENTION = {
    "TF32": lambda q, k, v: truncated((truncated(q) @ truncated(k).mT / 32**0.5).softmax(-1)) @ truncated(v),
    "bfloat16": lambda q, k, v: ((q @ k.mT).bfloat16().float() / 32**0.5).softmax(-1) @ v,
    "float16": lambda q, k, v: ((q @ k.mT).half().float() / 32**0.5).softmax(-1) @ v,
}


@pytest.mark.slow
@pytest.mark.parametrize("narrow", NARROW_ATTENTION)
@pytest.mark.parametrize("reference", [attention, F.scaled_dot_product_attention])
def test_hostile_inputs_do_not_turn_a_shortcut_into_a_bug(narrow, reference):
    report = ulprit.verify(NARROW_ATTENTION[narrow], reference, tuple(normal(3, 1, 4, 64, 32)), quiet=True)
    assert report.verdict == "imprecise" and re.search(f" ({narrow}|16 bits$)", report.findings[0].summary)


@pytest.mark.slow
@pytest.mark.parametrize("narrow", NARROW_ATTENTION)
def test_a_shortcut_does_not_excuse_a_fault_on_other_inputs(narrow):
    def kernel(q, k, v):
        return NARROW_ATTENTION[narrow](q, k, v.clamp(-5, 5))

    args = tuple(normal(3, 1, 4, 64, 32))
    report = ulprit.verify(kernel, F.scaled_dot_product_attention, args, ranges={0: (-5, 5), 1: (-5, 5)}, quiet=True)
    assert report.verdict == "bug"


def test_fused_attention_is_a_reference_for_whole_numbers_too():
    report = ulprit.verify(attention, F.scaled_dot_product_attention, tuple(normal(3, 1, 2, 16, 32)), quiet=True)
    assert report.verdict == "rounding" and not report.findings


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_lost_bias_is_no_narrow_step(dtype):
    x, w, b = (each.to(dtype) for each in (normal(2, 16, 12, 12), normal(8, 16, 3, 3) / 12, normal(8) / 20))
    with pytest.raises(AssertionError, match=r"^(bug|unchecked)"):
        ulprit.assert_correct(F.conv2d(x, w), F.conv2d, (x, w, b))


def test_a_bias_is_missed_in_a_few_rows_too():
    x, w, b = (each.bfloat16() for each in (normal(8, 256), normal(64, 256) / 16, normal(64) / 20))
    with pytest.raises(AssertionError, match=r"^(bug|unchecked)"):
        ulprit.assert_correct(F.linear(x, w), F.linear, (x, w, b))


@pytest.mark.slow
@pytest.mark.parametrize("function", [lambda x: x.softmax(-1), lambda x: F.layer_norm(x, (64,))])
def test_rounded_inputs_are_not_blamed_on_the_other_format(function):
    report = ulprit.verify(lambda x: function(x.bfloat16().float()), function, (normal(64, 64),), quiet=True)
    assert report.verdict == "imprecise" and " float16" not in report.findings[0].summary


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "words"), [(lambda y: y + 1e6, "BUG"), (torch.zeros_like, "may be a bug")])
def test_a_shortcut_gives_no_all_clear_where_it_could_hide_anything(fault, words):
    def kernel(q, k, v):
        result = NARROW_ATTENTION["bfloat16"](q, k, v)
        return fault(result) if q.abs().max() > 50 else result

    report = ulprit.verify(kernel, F.scaled_dot_product_attention, tuple(normal(3, 1, 2, 64, 32)), quiet=True)
    assert words in str(report).partition("\n")[0]


def rms_norm(x, narrow=None):
    return x * x.to(narrow).square().mean(-1, True).rsqrt()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (lambda x: rms_norm(x, torch.float32), rms_norm),
        (
            lambda x: (x - x.mean(-1, True)) * (x.float().var(-1, False, True) + 1e-5).rsqrt(),
            lambda x: F.layer_norm(x, (64,)),
        ),
        (
            lambda x: (x @ x.T / 64).softmax(-1, dtype=torch.float32).double() @ x,
            lambda x: (x @ x.T / 64).softmax(-1) @ x,
        ),
    ],
)
def test_statistics_in_float32_are_no_bug_of_a_float64_kernel(kernel, reference):
    x = normal(48, 64).double() / 3
    assert ulprit.verify(kernel, reference, (x,), quiet=True).verdict == "imprecise"
    assert ulprit.verify(lambda x: kernel(x) * (1 + 1e-4), reference, (x,), quiet=True).verdict == "bug"


@pytest.mark.slow
@pytest.mark.parametrize("offset", [3, 30])
def test_a_wrong_pick_is_not_blamed_on_a_narrow_format(offset):
    x = normal(16, 2048) + offset
    report = ulprit.verify(lambda x: x.median(-1).values, lambda x: x.quantile(0.5, -1), (x,), quiet=True)
    assert report.verdict in ("bug", "unchecked") and "imprecise" not in [each.verdict for each in report.findings]


@pytest.mark.slow
@pytest.mark.parametrize("back", [torch.clone, torch.Tensor.float])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_kernel_that_casts_is_judged_as_one_of_that_format(dtype, back):
    def verified(temperature):
        def kernel(x):
            return back((x.to(dtype) * temperature).softmax(-1))

        return ulprit.verify(kernel, lambda x: x.softmax(-1), (normal(16, 512),), quiet=True)

    report = verified(1)
    assert report.verdict == "imprecise" and f" {str(dtype)[6:]}" in report.findings[0].summary
    assert "accumulates" not in str(report) and verified(1.05).verdict == "bug"


def test_results_that_any_format_holds_show_no_cast():
    x = normal(16, 64).sign()
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(x, lambda x: F.rms_norm(x, (64,), eps=1e-3), (x,))


def test_a_lost_bias_is_not_taken_for_a_narrow_accumulator():
    x, weight, bias = normal(64, 768), normal(128, 768) / 48, normal(128) / 48
    with pytest.raises(AssertionError):
        ulprit.assert_correct(F.linear(x.bfloat16(), weight.bfloat16()).float(), F.linear, (x, weight, bias))


def test_a_quantiser_shows_no_cast():
    def quantised(x, highest=127):
        return (x * 32).round().clamp(-128, highest) / 32

    x = normal(64, 64) * 3
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(quantised(x, 128), quantised, (x,))


@pytest.mark.parametrize("back", [torch.clone, torch.Tensor.float])
@pytest.mark.parametrize(
    ("function", "x", "dtype"),
    [
        (lambda x: F.layer_norm(x, (64,)), normal(16, 64) * 1e5, torch.float16),
        (lambda p: (-p).log1p(), (normal(16, 64) * 3).sigmoid().clamp(max=0.9999), torch.bfloat16),
    ],
)
def test_a_cast_excuses_no_nan_or_infinity(function, x, dtype, back):
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(back(function(x.to(dtype))), function, (x,))


def test_a_declared_range_is_tried_to_its_ends():
    def verdict(dtype):
        def kernel(x):
            return (x * (x.to(dtype).square().mean(-1, True) + 1e-6).rsqrt()).half()

        x, ranges = normal(16, 512).half(), {0: (-2000, 2000)}
        return ulprit.verify(kernel, lambda x: F.rms_norm(x, (512,), eps=1e-6), (x,), ranges=ranges, quiet=True).verdict

    assert (verdict(torch.float32), verdict(torch.float16)) == ("rounding", "bug")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("lost", ["bias", "key"])
def test_what_one_row_has_lost_is_no_narrow_step(lost, seed):
    torch.manual_seed(seed)
    if lost == "bias":
        layer, x = torch.nn.Linear(1024, 256).bfloat16().requires_grad_(False), torch.randn(1, 1024).bfloat16()
        reference, args, result = F.linear, (x, layer.weight, layer.bias), x @ layer.weight.T
    else:
        q, k, v = args = tuple(torch.randn(1, 8, length, 64).bfloat16() for length in (1, 512, 512))
        reference = F.scaled_dot_product_attention
        result = reference(q.float(), k[..., :-1, :].float(), v[..., :-1, :].float()).bfloat16()
    with pytest.raises(AssertionError, match=r"^(bug|unchecked)"):
        ulprit.assert_correct(result, reference, args)


def test_one_number_reproduces_no_cut():
    def loss(x, weights):
        return (x @ weights).logsumexp(-1).mean()

    args = torch.randn(2, 64, 64, generator=torch.manual_seed(0)) / 4
    with pytest.warns(match="probably because its factors"):
        ulprit.assert_correct(loss(*args.bfloat16().float()), loss, tuple(args))


def test_the_few_bits_that_cancellation_leaves_prove_no_cast():
    x = torch.randn(64, 256, generator=torch.manual_seed(0)) + 100
    with pytest.warns(match="probably because"):
        ulprit.assert_correct((x * x).mean(-1) - x.mean(-1) ** 2, lambda x: x.var(-1, correction=0), (x,))


def test_a_cast_is_a_fact_only_where_it_gives_the_same_bits():
    def variance(x):
        return (x - x.mean(-1, keepdim=True)).square().mean(-1)

    x = normal(64, 256) + 100
    with pytest.warns(match="probably because"):
        ulprit.assert_correct((x * x).mean(-1) - x.mean(-1) ** 2, variance, (x,))
    with pytest.warns(match="bits because its result is rounded to float16"):
        ulprit.assert_correct(variance(x).half().float(), variance, (x,))


@pytest.mark.parametrize(
    ("kernel", "reference", "x"),
    [
        (lambda x: 1 - x.cos(), lambda x: 2 * (x / 2).sin() ** 2, normal(512) / 256),
        (lambda x: 1 - (-x).exp(), lambda x: -(-x).expm1(), normal(512).abs() / 2**15),
        (lambda x: 1 - x.tanh(), lambda x: 2 * (-2 * x).sigmoid(), torch.linspace(5, 7, 512)),
    ],
)
def test_the_grid_of_a_difference_from_one_is_no_proof_of_float16(kernel, reference, x):
    summaries = [each.summary for each in ulprit.verify(kernel, reference, (x,), quiet=True).findings]
    assert summaries and not any("bits because its result" in each for each in summaries)
