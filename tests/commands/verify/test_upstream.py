"""A backward is tried on the gradients that a real model would hand it."""

import pytest
import torch
import torch.nn.functional as F

import ulprit


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def with_backward(function, gradient):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return function(x)

        @staticmethod
        def backward(context, above):
            return gradient(*context.saved_tensors, above)

    return Kernel.apply


def verified(function, gradient, x, **options):
    return ulprit.verify(with_backward(function, gradient), function, (x,), gradients=True, quiet=True, **options)


def test_a_backward_has_to_heed_the_strides_of_its_gradient():
    def by_address(x, above):
        return 2 * x * above.as_strided(above.shape, (above.shape[1], 1))

    x = normal(16, 32)
    sound = verified(torch.square, lambda x, above: by_address(x, above.contiguous()), x, layouts=True)
    assert sound.verdict == "rounding"
    report = verified(torch.square, by_address, x, layouts=True)
    assert report.verdict == "bug" and "the gradient from above transposed" in report.findings[0].triggers


def test_a_backward_must_not_write_into_its_gradient():
    report = verified(torch.square, lambda x, above: above.mul_(2 * x), normal(16, 32))
    assert report.verdict == "bug" and "the gradient from above" in report.findings[0].summary


@pytest.mark.slow
@pytest.mark.parametrize(("share", "verdict"), [(1, "rounding"), (0, "bug")])
def test_a_lost_mean_of_the_gradient_shows_in_16_bits(share, verdict):
    def norm(x):
        return F.layer_norm(x, x.shape[-1:])

    def gradient(x, above):
        wide, above = x.float(), above.float()
        centred = above - share * above.mean(-1, True) - norm(wide) * (above * norm(wide)).mean(-1, True)
        return (centred * (wide.var(-1, False, True) + 1e-5).rsqrt()).to(x.dtype)

    assert verified(norm, gradient, normal(4, 4096).bfloat16()).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize("rows", [128, 512])
def test_the_gradient_from_above_does_not_stall_the_sums_of_a_stock_layer(rows):
    layers = [torch.nn.LayerNorm(64, dtype=torch.bfloat16) for _ in range(2)]
    assert ulprit.verify(*layers, (normal(rows, 64).bfloat16(),), gradients=True, quiet=True).verdict != "bug"


@pytest.mark.slow
def test_a_positive_gradient_is_judged_at_kinks_beside_a_weight():
    def kernel(x, weight):
        return x.clamp(min=0) * weight

    args = normal(16, 32).round(), normal(32)
    report = ulprit.verify(kernel, lambda x, weight: x.relu() * weight, args, gradients=True, quiet=True)
    assert report.verdict == "rounding" and "unchecked" not in str(report)


def test_gradients_of_complex_arguments_are_listed_as_not_judged():
    z = torch.complex(normal(30), normal(30) + 1)
    report = ulprit.verify(torch.mul, torch.mul, (z, z + 1), gradients=True, quiet=True)
    assert report.verdict == "unchecked" and "complex arguments are not judged" in str(report)
