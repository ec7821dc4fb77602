"""Faults that every element hides, and shortcuts that have to be shown."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scoreboard import fused
from scoreboard.kernels import catalogue
from scoreboard.stepwise import stepwise_case

import ulprit
from ulprit.frontends.kernels import judged
from ulprit.judging.jitter import band
from ulprit.rules.call import Output

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SMALLEST = [(torch.float32, 1.004), (torch.float16, 1.01), (torch.bfloat16, 1.04)]


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def attention_in(library):
    def attention(q, k, v):
        scores = q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
        weights = library.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    return attention


@pytest.mark.slow
@pytest.mark.parametrize("language", ["torch", "numpy", "jax.numpy"])
@pytest.mark.parametrize(("dtype", "factor"), SMALLEST)
def test_a_wrong_temperature_or_factor_is_a_bug(language, dtype, factor):
    reference = F.scaled_dot_product_attention if language == "torch" else attention_in(pytest.importorskip(language))
    args = tuple(normal(3, 1, 2, 32, 32, dtype=dtype))
    ulprit.assert_correct(F.scaled_dot_product_attention(*args), reference, args)
    for wrong in (
        F.scaled_dot_product_attention(*args, scale=factor / 32**0.5),
        F.scaled_dot_product_attention(*args) / factor,
    ):
        with pytest.raises(AssertionError, match=r"^bug"):
            ulprit.assert_correct(wrong, reference, args)


def test_a_bfloat16_loss_that_counts_its_padding_is_caught():
    x, labels = normal(32, 1000, dtype=torch.bfloat16), torch.arange(32).masked_fill(torch.arange(32) < 4, -100)
    ulprit.assert_correct(F.cross_entropy(x, labels), F.cross_entropy, (x, labels), strict=True)
    with pytest.raises(AssertionError, match=r"^(bug|unchecked)"):
        ulprit.assert_correct(F.cross_entropy(x, labels, reduction="none").mean(), F.cross_entropy, (x, labels))


def test_one_row_with_a_wrong_factor_is_named():
    x = normal(12, 200, dtype=torch.bfloat16)
    result = x.softmax(-1)
    result[7] *= 1.04
    with pytest.raises(AssertionError, match=r"result\[7, :\] errs as if it were (3\.9|4|4\.1)% larger"):
        ulprit.assert_correct(result, catalogue.softmax, (x,))


def block(x, w, eps=1e-5, approximate="none", cast=lambda each: each):
    return cast(F.gelu(F.layer_norm(x @ w, (64,), eps=eps), approximate=approximate)) @ w


def test_a_wrong_epsilon_is_no_cut_of_the_factors():
    args = normal(12, 64), normal(64, 64) / 8
    with pytest.raises(AssertionError, match=r"(?s)^bug.*a guess: \d+% .* constant 1e-05 .* 0.00(09\d|1) larger"):
        ulprit.assert_correct(block(*args, eps=1e-3), block, args)


@pytest.mark.slow
def test_another_formula_is_not_called_imprecise():
    args = normal(12, 64), normal(64, 64) / 8
    with pytest.raises(AssertionError, match=r"^(bug|unchecked)"):
        ulprit.assert_correct(block(*args, approximate="tanh"), block, args)
    assert ulprit.verify(lambda x, w: block(x, w, approximate="tanh"), block, args, quiet=True).verdict == "bug"


def gelu_with(constant):
    return lambda x: x / 2 * (1 + (0.7978845608 * (x + constant * x**3)).tanh())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        *((gelu_with(each), lambda x: F.gelu(x, approximate="tanh")) for each in (0.044175, 0.044751)),
        (lambda x: (x + 1.571).sin(), torch.cos),
        (lambda x: x.cos() + 3e-4, torch.cos),
        (lambda x: (3.1416 * x).sin(), lambda x: (torch.pi * x).sin()),
    ],
)
def test_a_mistyped_constant_is_not_called_fast_math(kernel, reference):
    with pytest.raises(AssertionError, match=r"^(bug|unchecked)"):
        ulprit.assert_correct(kernel(normal(4096)), reference, (normal(4096),))
    assert ulprit.verify(kernel, reference, (normal(512),), quiet=True).verdict in ("bug", "unchecked")


def test_a_function_from_a_table_is_fast_math():
    with pytest.warns(UserWarning, match="fast-math"):
        ulprit.assert_correct(((normal(4096) * 4096).round() / 4096).sin(), torch.sin, (normal(4096),))


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_a_narrow_step_is_reproduced_and_named(narrow):
    x = normal(12, 64)
    with pytest.warns(UserWarning, match=f"rounded to {str(narrow).removeprefix('torch.')}"):
        ulprit.assert_correct(x.exp().to(narrow).float().sin(), lambda x: x.exp().sin(), (x,))


def test_cut_factors_that_cannot_be_reproduced_depend_on_the_device():
    """Scaling first changes every rounding."""
    a, b = normal(3, 40).numpy(), normal(40, 3).numpy()
    cut = [(each * np.float32(1.3)).astype(np.float16).astype(np.float32) for each in (a, b)]
    outputs = [Output("the result", cut[0] @ cut[1] / np.float32(1.69))]
    places = [torch.empty(0, device=each) for each in ("cpu", "meta")]
    verdicts = [judged(outputs, lambda a, b: [a @ b], [a, b], actual=each).judgement.verdict for each in places]
    assert verdicts == ["bug", "unchecked"]


def test_a_lost_tail_is_no_narrow_accumulator():
    a, b = normal(40, 1030, dtype=torch.bfloat16), normal(1030, 50, dtype=torch.bfloat16)
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(a[:, :-8] @ b[:-8], torch.mm, (a, b))


def test_a_few_lost_terms_of_many_are_no_narrow_accumulator():
    a, b = normal(32, 4100, dtype=torch.bfloat16), normal(4100, 32, dtype=torch.bfloat16)
    with pytest.raises(AssertionError, match=r"^(bug|unchecked)"):
        ulprit.assert_correct((a[:, 4:].float() @ b[4:].float()).bfloat16(), torch.mm, (a, b))


def test_roundings_that_pile_up_are_told_from_a_wrong_divisor():
    def in_sequence(x):
        return torch.from_numpy(x.numpy().cumsum(-1)[:, -1]) / x.shape[-1]

    x = torch.full((32, 2**15), 0.1)
    with pytest.raises(AssertionError, match=r"^unchecked"):
        ulprit.assert_correct(x.sum(-1) / (2**15 - 16), lambda x: x.mean(-1), (x,))
    report = ulprit.verify(in_sequence, lambda x: x.mean(-1), (x,), quiet=True)
    assert report.verdict in ("rounding", "imprecise"), str(report)


@pytest.mark.parametrize("axis", [0, 1])
def test_verify_finds_a_norm_without_its_last_elements(axis):
    def norm(x, lost=0):
        return x * (x.narrow(axis, 0, x.shape[axis] - lost).square().sum(axis, True) / x.shape[axis] + 1e-6).rsqrt()

    x = normal(2, 2051, dtype=torch.bfloat16).transpose(1, axis)
    assert ulprit.verify(lambda x: norm(x.float(), 3).to(x.dtype), norm, (x,), quiet=True).verdict == "bug"
    assert ulprit.verify(lambda x: norm(x.float()).to(x.dtype), norm, (x,), quiet=True).verdict == "rounding"


@pytest.mark.parametrize("language", ["torch", "numpy", "jax.numpy"])
def test_jumps_are_found_without_luck(language, monkeypatch):
    library = pytest.importorskip(language)
    monkeypatch.setattr(band, "MIRRORED_PAIRS", 0)
    x = np.arange(1, 400, dtype=np.float32) / np.float32(2.5)
    for jump in (library.floor, lambda y: library.where(y < 57, y, -y)):
        below = np.nextafter(np.arange(1, 400, dtype=np.float32), 0)
        got = np.floor(below) if jump is library.floor else np.where(below < 57, below, -below)
        ulprit.assert_correct(got, lambda x, jump=jump: jump(x * 2.5), (library.asarray(x),))


@pytest.mark.slow
def test_kernels_that_round_or_truncate_every_step_pass():
    assert fused.false_alarms([*range(60), 163, 676, 820, 1010], stepwise_case) == ([], 0)


@pytest.mark.parametrize("seed", range(3))
def test_another_gelu_is_not_taken_for_cut_factors(seed):
    torch.manual_seed(seed)
    x, w, v = torch.randn(32, 64), torch.randn(64, 256) / 8, torch.randn(256, 64) / 16
    with pytest.raises(AssertionError, match=r"^(bug|unchecked)"):
        ulprit.assert_correct(F.gelu(x @ w, approximate="tanh") @ v, lambda x, w, v: F.gelu(x @ w) @ v, (x, w, v))


def test_another_window_is_not_taken_for_a_rounded_constant():
    def spectrum(x, periodic=True):
        return torch.stft(x, 1024, window=torch.hann_window(1024, periodic), return_complex=True).abs()

    x = torch.randn(8000, generator=torch.Generator().manual_seed(0))
    with pytest.raises(AssertionError, match=r"^(bug|unchecked)"):
        ulprit.assert_correct(spectrum(x, periodic=False), spectrum, (x,))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_another_eps_is_not_taken_for_a_convolution_in_a_short_format(seed):
    torch.manual_seed(seed)
    x, first, second = torch.randn(4, 3, 16, 16), torch.nn.Conv2d(3, 16, 3), torch.nn.Conv2d(16, 16, 3)

    def network(x, eps=1e-5):
        return second(F.batch_norm(first(x), torch.zeros(16), torch.ones(16), eps=eps).relu()).relu().mean((2, 3))

    assert ulprit.verify(lambda x: network(x, 1e-3), network, (x,), quiet=True).verdict in ("bug", "unchecked")


def test_another_activation_is_not_taken_for_a_narrow_accumulator():
    torch.manual_seed(0)
    x, w, v = torch.randn(32, 128).half(), (torch.randn(128, 512) / 11).half(), (torch.randn(512, 128) / 22).half()
    hidden = x @ w
    with pytest.raises(AssertionError, match=r"^(bug|unchecked)"):
        ulprit.assert_correct(hidden * torch.sigmoid(1.702 * hidden) @ v, lambda x, w, v: F.gelu(x @ w) @ v, (x, w, v))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_scale_beyond_any_bias_is_no_pass_though_chance_could_add_the_rest(seed):
    def reference(q, k, v):
        return (q @ k.mT / 32**0.5).masked_fill(torch.ones(32, 32).triu(1) > 0, -torch.inf).softmax(-1) @ v

    args = tuple(torch.randn(3, 2, 32, 32, generator=torch.Generator().manual_seed(seed)).bfloat16())
    ulprit.assert_correct(reference(*args), reference, args, strict=True)
    with pytest.raises(AssertionError, match="as if"):
        ulprit.assert_correct(
            F.scaled_dot_product_attention(*args, is_causal=True, scale=1.03 / 32**0.5), reference, args
        )


@pytest.mark.parametrize("seed", range(8))
def test_one_row_may_share_one_rounding(seed):
    x = torch.randn(1, 64, generator=torch.Generator().manual_seed(seed)).bfloat16()
    ulprit.assert_correct((x - x.logsumexp(-1, keepdim=True)).exp(), lambda x: x.softmax(-1), (x,), strict=True)


def test_one_query_shows_a_wrong_scale():
    def reference(q, k, v):
        return (q @ k.mT / 128**0.5).softmax(-1) @ v

    k, v = torch.randn(2, 1, 256, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    q = v[:, :1].flip(-1)
    with pytest.raises(AssertionError, match="as if"):
        ulprit.assert_correct(F.scaled_dot_product_attention(q, k, v, scale=1.04 / 128**0.5), reference, (q, k, v))
