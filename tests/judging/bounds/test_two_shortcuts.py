import numpy as np
import pytest
import torch
from checking import checked, checked_with
from fused_attention import FLASH, inputs, kernels

from ulprit.commands.compare.operations import Given, readings
from ulprit.judging.judge import Judge
from ulprit.judging.saved import judge_saved
from ulprit.rules import RULES
from ulprit.rules.call import Call, Output


def backward(device):
    draws = torch.Generator().manual_seed(0)
    x, above = torch.randn(512, 16, generator=draws).bfloat16(), torch.rand(512, 16, generator=draws).bfloat16() + 0.5
    above[3, :4] = 3e38
    weight = torch.ones(16).bfloat16()
    _, mean, scale = torch.native_layer_norm(x, [16], weight, weight, 1e-5)
    above, x, mean, scale, weight = (each.to(device) for each in (above, x, mean, scale, weight))
    torch.ops.aten.native_layer_norm_backward(above, x, [16], mean, scale, weight, weight, [True] * 3)


def test_an_overflow_beside_narrow_sums_is_no_bug_and_hides_none():
    def doubled(op, *args):
        x, weight, bias = op(*args)
        return x, weight, 2 * bias

    assert checked(backward, "cpu").verdict == "imprecise"
    assert checked_with({"native_layer_norm_backward": doubled}, backward, "sim").verdict == "bug"


def test_small_float16_terms_are_called_flushed_only_if_they_are():
    def in_sequence(op, x, axes):
        return sum(x)

    def flushing(op, x, axes):
        return op(flushed(x), axes)

    def sparing_the_bias(op, bias, a, b):
        return op(bias, flushed(a), b)

    terms = (1e-4 * torch.randn(512, 64, generator=torch.Generator().manual_seed(0))).half()
    reports = (
        checked_with({"sum.dim_IntList": each}, lambda: terms.to("sim").sum(0)) for each in (in_sequence, flushing)
    )
    assert [each.findings[0].cause for each in reports] == ["narrow-accumulator", "flush-to-zero"]
    tiny = (terms.abs() / 16).clamp(max=5e-5)
    assert (
        checked_with({"sum.dim_IntList": in_sequence}, lambda: tiny.to("sim").sum(0)).findings[0].cause
        == "narrow-accumulator"
    )
    bias, weights = torch.full((8,), 1e-5).half(), torch.ones(64, 8).half()
    factors = (each.to("sim") for each in (bias, terms.abs() * 0.5 + (torch.arange(64) > 3) * 2**-9, weights))
    report = checked_with({"addmm": sparing_the_bias}, lambda: torch.addmm(*(each.half() for each in factors)))
    assert report.findings[0].cause == "flush-to-zero"


def flushed(x):
    return x * (x.abs() >= torch.finfo(x.dtype).tiny)


def test_so_are_the_factors_beside_a_large_share_of_subnormal_biases():
    def kernel(op, bias, a, b):
        return op(bias.float(), flushed(a).float(), flushed(b).float()).to(a.dtype)

    def program():
        torch.manual_seed(0)
        sizes = (3e-5, (64,)), (3e-5, (64, 256)), (1e-2, (256, 64))
        torch.addmm(*((scale * torch.randn(shape)).half().to("sim") for scale, shape in sizes))

    assert [each.cause for each in checked_with({"addmm": kernel}, program).findings] == ["flush-to-zero"]


def test_and_the_values_of_attention():
    name, (q, k, v, _) = f"{FLASH}.default", inputs(torch.float16, batch=1, lengths=(40, 40))
    small = (v.cpu() * 1e-4).to("sim")
    flushing = {name: lambda op, q, k, v, *rest: kernels()[name](op, q, k, flushed(v), *rest)}
    report = checked_with(flushing, getattr(torch.ops.aten, FLASH), q, k, small)
    assert [each.cause for each in report.findings] == ["flush-to-zero"], str(report)


@pytest.mark.parametrize("factor", [2, 0.25, -1])
def test_a_mistake_on_subnormal_numbers_is_not_called_a_flush(factor):
    def scaling(op, x, axes):
        return op(factor * (x - flushed(x)) + flushed(x), axes)

    terms = (1e-5 * torch.rand(8, 64, generator=torch.Generator().manual_seed(0))).half()
    report = checked_with({"sum.dim_IntList": scaling}, lambda: terms.to("sim").sum(0))
    assert [each.verdict for each in report.findings] in (["unchecked"], ["bug"]), str(report)


@pytest.mark.parametrize(("factor", "is_flushed"), [(0, True), (2, False)])
def test_nor_is_it_in_a_saved_result(factor, is_flushed):
    a, b = np.random.default_rng(0).uniform(0.5, 1, (2, 16, 16))
    a, b = np.where(np.arange(16) < 15, 1e-5 * a, 1e-4).astype(np.float16), b.astype(np.float16)
    result = (np.where(a < 2**-14, factor * a, a).astype(float) @ b).astype(np.float16)
    judgement = Judge().of_call(Call("mm", (a, b), (Output("the result", result),), is_saved=True), RULES["mm"])
    assert ("flush-to-zero" in [each.cause for each in judgement.problems]) == is_flushed, judgement


def saved_product(a, b, result):
    [reading] = readings("matmul", Given([a, b], [result.astype(np.float16)], None, False))
    return judge_saved(reading.call, reading.rule, reading.doubt)


@pytest.mark.parametrize(("terms", "error"), [(512, 0), (512, 1), (4096, 0)])
def test_a_saved_result_may_have_flushed_inputs_and_narrow_sums(terms, error):
    draws = np.random.default_rng(0)
    a, b = (2e-4 * draws.random((32, terms))).astype(np.float16), draws.random((terms, 16)).astype(np.float16)
    result = sum(np.outer(column, row) for column, row in zip(np.where(a < 2**-14, 0, a).T, b, strict=True))
    result[3, 4] += error
    judgement = saved_product(a, b, result)
    assert (judgement.verdict == "bug") == bool(error) and judgement.problems, judgement


def test_a_flush_that_did_not_happen_excuses_no_wrong_element():
    draws = np.random.default_rng(1)
    a, b = (1e-3 * draws.normal(size=(32, 256))).astype(np.float16), draws.normal(size=(256, 32)).astype(np.float16)
    result = a.astype(float) @ b
    result[3, 4] += 1e-3
    assert saved_product(a, b, result).verdict == "bug"


def test_a_kernel_that_flushes_its_products_is_not_accused():
    def kernel(op, a, b):
        return flushed(a[:, :, None] * b).float().sum(1).to(a.dtype)

    draws = torch.Generator().manual_seed(0)
    a, b = ((5e-3 * torch.randn(32, 32, generator=draws)).half().to("sim") for _ in range(2))
    assert checked_with({"mm": kernel}, torch.mm, a, b).verdict != "bug"
