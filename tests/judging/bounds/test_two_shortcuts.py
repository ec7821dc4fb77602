import torch
from checking import checked, checked_with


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
        return op(x * (x.abs() >= torch.finfo(x.dtype).tiny), axes)

    def sparing_the_bias(op, bias, a, b):
        return op(bias, a * (a.abs() >= torch.finfo(a.dtype).tiny), b)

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
