"""Another activation hides neither in a 16-bit band nor behind a shortcut, and rounding is not taken for one."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F

import ulprit
from ulprit.commands.verify.assertion import complaint

pytestmark = pytest.mark.filterwarnings("ignore:imprecise")
REFERENCES = {
    "alone": lambda activation, x, w, v: activation(x),
    "after a product": lambda activation, x, w, v: activation(x @ w),
    "between two": lambda activation, x, w, v: activation(x @ w) @ v,
}


def jax():
    return pytest.importorskip("jax")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def quick(x):
    return x * torch.sigmoid(1.702 * x)


def in_steps(x):
    x = x.bfloat16()
    return (0.5 * x * (1 + torch.erf(x * 0.5**0.5))).float()


def truncating(x):
    def cut(x):
        return (x.view(torch.int32) & -(1 << 16)).view(torch.float32)

    return cut(cut(x) / 2 * cut(1 + cut(torch.erf(cut(cut(x) * 0.70703125)))))


def outcome(layers, activation, dtype, x):
    args = tuple(each.to(dtype) for each in (x, normal(128, 64) / 11, normal(64, 48) / 8))
    result = layers(activation, *(each.bfloat16().float() for each in args)).to(dtype)
    return complaint(result, lambda *args: layers(F.gelu, *args), args)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("place", REFERENCES)
def test_quick_gelu_is_not_bfloat16s_rounding_of_gelu(place, dtype):
    verdict, text = outcome(REFERENCES[place], lambda x: quick(x.bfloat16()).float(), dtype, normal(32, 128))
    assert verdict in ("bug", "unchecked") and "gelu were another function" in text


@pytest.mark.parametrize("activation", [F.gelu, in_steps, truncating])
@pytest.mark.parametrize("x", [normal(32, 128), normal(32, 128) * 8, normal(32, 128).sign() * 2.3])
@pytest.mark.parametrize("place", REFERENCES)
def test_rounding_is_no_other_function(place, x, activation):
    assert outcome(REFERENCES[place], activation, torch.bfloat16, x)[0] == "rounding"


@pytest.mark.parametrize(
    ("reference", "array"),
    [
        (lambda x: x / 2 * (1 + scipy.special.erf(x * 0.5**0.5)), np.asarray),
        (lambda x: jax().nn.gelu(x, approximate=True), lambda x: jax().numpy.asarray(x)),
    ],
)
def test_in_other_languages(reference, array):
    x = normal(4096).bfloat16().float()
    result, given = (array(each.numpy().astype(ml_dtypes.bfloat16)) for each in (quick(x), x))
    assert complaint(result, reference, (given,))[0] in ("bug", "unchecked")


def test_a_lost_soft_cap_is_no_fast_math():
    def reference(q, k, v):
        return (30 * torch.tanh(q @ k.mT / 8 / 30)).softmax(-1) @ v

    q, k, v = normal(3, 4, 64, 64) * 0.6
    with pytest.raises(AssertionError):
        ulprit.assert_correct(F.scaled_dot_product_attention(q, k, v), reference, (q, k, v))


@pytest.mark.slow
def test_a_shortcut_on_other_inputs_does_not_answer_for_the_given_ones():
    def kernel(x, w):
        return quick(x.bfloat16().float() @ w.bfloat16().float())

    report = ulprit.verify(kernel, lambda x, w: F.gelu(x @ w), (normal(32, 128), normal(128, 64) / 11), quiet=True)
    assert report.verdict in ("bug", "unchecked") and "gelu were another function" in str(report)
