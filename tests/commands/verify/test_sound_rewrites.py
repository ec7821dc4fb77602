"""Code that computes the same function in another way is no bug, and its errors are not blamed on what it lacks."""

import math

import numpy as np
import pytest
import scipy.signal
import torch
from torch.nn import functional as F

import ulprit


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def attention(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def covariance(x):
    centred = x - x.mean(1, keepdims=True)
    return centred @ centred.T / (x.shape[1] - 1)


def moving_average(x):
    sums = F.pad(x.cumsum(0), (1, 0))
    return (sums[8:] - sums[:-8]) / 8


@pytest.mark.parametrize(
    ("kernel", "reference", "args"),
    [
        (covariance, np.cov, (normal(8, 300).numpy(),)),
        (scipy.signal.fftconvolve, np.convolve, (normal(300).numpy(), normal(30, seed=1).numpy())),
        (moving_average, lambda x: x.unfold(0, 8, 1).mean(1), (normal(2000),)),
    ],
)
def test_a_formula_that_amplifies_rounding_is_called_that(kernel, reference, args):
    report = ulprit.verify(kernel, reference, args, quiet=True)
    assert report.verdict in ("rounding", "imprecise"), str(report)
    assert {each.kind for each in report.findings if each.verdict == "imprecise"} <= {"unstable-algorithm"}


def test_noise_that_changes_from_run_to_run_is_not_amplified_rounding():
    draws = torch.Generator().manual_seed(0)

    def noisy(x):
        return x * 3 * (1 + 1e-3 * torch.randn(x.shape, generator=draws))

    assert ulprit.verify(noisy, lambda x: x * 3, (normal(500),), quiet=True).verdict in ("bug", "unchecked")


@pytest.mark.slow
def test_attention_with_16_bit_scores_is_imprecise_at_worst():
    args = tuple((normal(1, 1, 256, 64, seed=each) * 3).half() for each in range(3))
    with pytest.warns(UserWarning, match="rounds its scores"):
        ulprit.assert_correct(attention(*args), F.scaled_dot_product_attention, args)
    args = tuple(normal(1, 2, 64, 32, seed=each).bfloat16() for each in range(3))
    assert ulprit.verify(attention, F.scaled_dot_product_attention, args, gradients=True, quiet=True).verdict != "bug"


@pytest.mark.slow
def test_a_loop_that_adds_one_constant_rounds_the_same_way_in_every_turn():
    def clock(t, step=0.001):
        for _ in range(400):
            t = t + step
        return t

    start = torch.ones(1)
    ulprit.assert_correct(clock(start), clock, (start,), strict=True)
    with pytest.raises(AssertionError, match=r"^(bug|unchecked)"):
        ulprit.assert_correct(clock(start) + 0.001, clock, (start,))


@pytest.mark.parametrize("op", ["segment_sum", "cumsum"])
def test_long_bfloat16_sums_in_jax_are_no_bug(op):
    jax = pytest.importorskip("jax")
    x = jax.numpy.asarray(normal(4, 4096).numpy() + 1, "bfloat16")
    with ulprit.check(quiet=True, diagnose=0) as report:
        jax.ops.segment_sum(x[0], np.arange(4096) % 3, 3) if op == "segment_sum" else jax.numpy.cumsum(x, 1)
    assert report.verdict != "bug", str(report)


def test_a_faulty_bit_trick_is_not_excused_as_amplified_rounding():
    def flipping(x):
        bits = (x * 3).contiguous().view(torch.int32)
        return (bits ^ ((bits & 1) << 19)).view(torch.float32)

    assert ulprit.verify(flipping, lambda x: x * 3, (normal(64, 64),), quiet=True).verdict in ("bug", "unchecked")


@pytest.mark.slow
def test_amplified_rounding_in_one_output_does_not_excuse_another():
    def reference(x):
        return x.unfold(0, 8, 1).mean(1), x * 1

    report = ulprit.verify(lambda x: (moving_average(x), x * 1.0001), reference, (normal(20000) + 3,), quiet=True)
    assert report.verdict == "bug"


@pytest.mark.slow
def test_narrow_inputs_are_not_taken_for_roundings_that_pile_up():
    report = ulprit.verify(lambda x: x.bfloat16().float().sum(1), lambda x: x.sum(1), (normal(64, 4096),), quiet=True)
    assert report.findings and all(each.kind == "reduced-precision" for each in report.findings), str(report)


def test_only_xla_may_stall_in_a_16_bit_sum():
    halved = torch.compile(lambda x: x.sum(1), backend=lambda graph, inputs: lambda x: (x[:, :512].sum(1),))
    x = (normal(16, 1024) + 1).bfloat16()
    with ulprit.check(quiet=True, diagnose=0) as report:
        halved(x)
    assert report.verdict == "bug"


def test_rows_in_which_the_reference_would_overflow_are_not_passed_blindly():
    def rms_norm(x):
        return x * (x * x).mean(-1, keepdim=True).add(1e-6).rsqrt()

    x = normal(64, 64).half()
    x[:3] *= 300
    result = rms_norm(x.float()).half()
    ulprit.assert_correct(result, rms_norm, (x,))
    result[:3] *= -1
    with pytest.raises(AssertionError, match=r"^(bug|unchecked)"):
        ulprit.assert_correct(result, rms_norm, (x,))


def angles(length, width, base=10000):
    return torch.outer(torch.arange(length).float(), torch.exp(-np.log(base) * torch.arange(0, width, 2) / width))


def rotated(x, cos, sin):
    return x[:, ::2] * cos - x[:, 1::2] * sin


@pytest.mark.parametrize("language", [np, torch])
def test_sines_whose_angles_were_rounded_otherwise_are_no_bug(language):
    exact = np.outer(np.arange(1024), 10000.0 ** -(np.arange(0, 32, 2) / 32))
    cos, sin = (language.asarray(each(exact), dtype=language.float32) for each in (np.cos, np.sin))
    x = normal(1024, 32)
    for base, verdict in ((10000, "unchecked.*sines"), (10100, "bug")):
        result = rotated(x, angles(1024, 32, base).cos(), angles(1024, 32, base).sin())
        with pytest.raises(AssertionError, match=f"^{verdict}"):
            ulprit.assert_correct(result, lambda x: rotated(x, cos, sin), (language.asarray(x),))


def test_a_textbook_dft_is_no_bug():
    waves = np.exp(-2j * np.pi * np.outer(np.arange(256), np.arange(256)) / 256)
    x = normal(256).double().numpy()
    assert ulprit.verify(lambda x: waves @ x, np.fft.fft, (x,), quiet=True).verdict != "bug"
    assert ulprit.verify(lambda x: waves @ x * (1 + 1e-9), np.fft.fft, (x,), quiet=True).verdict == "bug"


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "width"), [(torch.float16, 512), (torch.bfloat16, 64)])
def test_a_wrong_divisor_is_not_blamed_on_cancellation_where_nothing_cancels(dtype, width):
    x = normal(32, width).to(dtype)
    wide = x.float()
    result = ((wide - wide.mean(-1, True)) / (wide.var(-1, keepdim=True) + 1e-5).sqrt()).to(dtype)
    with pytest.raises(AssertionError, match=r"^(bug|unchecked)"):
        ulprit.assert_correct(result, lambda x: F.layer_norm(x, (width,)), (x,))


def test_saturated_inputs_are_no_table_of_sines():
    chances = (4 * normal(16, 4096)).sigmoid()
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(chances.clamp(1e-3, 1 - 1e-3) * 2, lambda each: each * 2, (chances,))


def test_a_divisor_that_rounds_to_zero_is_no_bug():
    def ratio(x):
        return x / (x * 1.1 + 0.3)

    x = normal(64, 256).bfloat16()
    result = ratio(x)
    with pytest.raises(AssertionError, match=r"^unchecked"):
        ulprit.assert_correct(result, ratio, (x,))
    result[x > 2] = torch.inf
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(result, ratio, (x,))


def test_another_form_of_a_filter_is_no_bug():
    sections, (b, a) = scipy.signal.butter(6, 0.1, output="sos"), scipy.signal.butter(6, 0.1)
    x = normal(2000).double().numpy()

    def verdict(gain):
        return ulprit.verify(
            lambda x: scipy.signal.sosfilt(sections, x) * gain,
            lambda x: scipy.signal.lfilter(b, a, x),
            (x,),
            quiet=True,
        ).verdict

    assert (verdict(1), verdict(1 + 1e-8)) == ("unchecked", "bug")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("decay", [0.9, 0.99, 0.999])
def test_an_equal_formula_with_larger_terms_is_no_bug(dtype, decay):
    def verdict(kernel):
        args = tuple(normal(2, 32, 256).to(dtype))
        return ulprit.verify(kernel, lambda old, new: decay * old + (1 - decay) * new, args, quiet=True).verdict

    assert verdict(lambda old, new: new + decay * (old - new)) != "bug"
    assert verdict(lambda old, new: new + (decay - 0.05) * (old - new)) == "bug"


def test_a_kernel_may_be_finite_where_its_reference_is_not():
    def textbook(x, y):
        return -(y * x.sigmoid().log() + (1 - y) * (1 - x.sigmoid()).log())

    def careful(x, y):
        return F.binary_cross_entropy_with_logits(x, y, reduction="none")

    args = normal(16, 64), (normal(64, 16).T > 0).float()
    assert ulprit.verify(careful, textbook, args, quiet=True).verdict != "bug"
    assert ulprit.verify(textbook, careful, args, quiet=True).verdict == "bug"
    for second, verdict in ((0.0, "unchecked"), (0.5, "bug")):
        with pytest.raises(AssertionError, match=f"^{verdict}"):
            ulprit.assert_correct(torch.tensor([0.0, second]), lambda x: x * x.log(), (torch.tensor([0.0, 1.0]),))
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(torch.zeros(2), torch.sin, (torch.tensor([0.0, torch.nan]),))


@pytest.mark.parametrize("then", [torch.clone, lambda x: x * 2, lambda x: x.log_softmax(-1)])
@pytest.mark.parametrize(
    "mask",
    [
        lambda x: torch.arange(64) == 5,
        lambda x: torch.ones(16, 64).tril() == 0,
        lambda x: ~torch.ones(16, 64).tril().bool(),
        lambda x: x.softmax(-1).cumsum(-1) <= 0.1,
    ],
)
def test_an_infinity_that_the_reference_means_has_to_be_there(then, mask):
    def masked(x):
        return then(x.masked_fill(mask(x), -torch.inf))

    x = normal(16, 64)
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(masked(x).nan_to_num(neginf=0.5), masked, (x,))


def test_a_kernel_that_misses_some_of_a_pole_does_not_pass():
    mask = torch.ones(8, 64).tril()

    def reference(x):
        return x + mask[:, : x.shape[1]].log()

    def whole_blocks(x):
        end = x.shape[1] // 16 * 16
        return torch.cat([reference(x)[:, :end], x[:, end:]], 1)

    assert ulprit.verify(whole_blocks, reference, (normal(8, 32),), sizes={32: [33]}, quiet=True).verdict == "unchecked"


def test_a_reference_may_loop_until_it_converges():
    def balanced(p):
        for _ in range(1000):
            if np.abs(p.sum(1) - 1).max() < 1e-4:
                return np.log(p)
            p = p / p.sum(1, keepdims=True)
        raise RuntimeError("no convergence")

    p = np.array([[0, 1, 3], [1, 1, 2]], np.float32)
    with np.errstate(divide="ignore"), pytest.raises(AssertionError, match="finite where the reference"):
        ulprit.assert_correct(np.maximum(balanced(p), -100), balanced, (p,))


def test_an_overflow_of_a_sum_or_a_pole_at_the_end_of_a_range_is_not_meant():
    def scores(x):
        return x @ x.T / 0.07

    x = F.normalize(normal(8, 768))
    report = ulprit.verify(lambda x: scores(x).logsumexp(1), lambda x: scores(x).exp().sum(1).log(), (x,), quiet=True)
    assert report.verdict != "bug"
    with pytest.raises(AssertionError, match=r"^unchecked"):
        ulprit.assert_correct(torch.tensor([-100.0, 0.0]), torch.log, (torch.tensor([0.0, 1.0]),))


@pytest.mark.parametrize("library", [torch, np])
def test_the_signs_of_singular_vectors_are_free(library):
    def factors(x):
        return library.linalg.svd(x, full_matrices=False)[::2]

    x = library.asarray(normal(20, 8))
    left, right = factors(x)
    with pytest.raises(AssertionError, match=r"^unchecked.*signs"):
        ulprit.assert_correct(library.concatenate([left[:, :1], -left[:, 1:]], 1), lambda x: factors(x)[0], (x,))
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(1.1 * left @ right, lambda x: library.matmul(*factors(x)), (x,))
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(math.nan * left, lambda x: factors(x)[0], (x,))


@pytest.mark.parametrize("library", [torch, np])
def test_signs_are_free_one_by_one(library):
    def projected(x, form, signs=1.0):
        vectors = library.linalg.svd(x, full_matrices=False)[2].T * signs
        return vectors.T @ form @ vectors

    args = library.asarray(normal(20, 8)), library.asarray(normal(8, 8))
    with pytest.raises(AssertionError, match=r"^unchecked.*signs"):
        ulprit.assert_correct(projected(*args, library.asarray(normal(8).sign())), projected, args)


def test_a_transform_may_leave_noise_on_whole_numbers():
    args = normal(300).double().numpy(), normal(31).double().numpy()
    assert ulprit.verify(scipy.signal.fftconvolve, np.convolve, args, quiet=True).verdict != "bug"


@pytest.mark.parametrize("error", [1e-3, 1])
def test_noise_on_whole_numbers_hides_no_wrong_element(error):
    x, taps = np.eye(300)[150], normal(31).sign().double().numpy()
    result = scipy.signal.fftconvolve(x, taps)
    with pytest.raises(AssertionError, match=r"^unchecked"):
        ulprit.assert_correct(result, np.convolve, (x, taps))
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(result + error * (np.arange(result.size) == 200), np.convolve, (x, taps))


def welford(x):
    mean, scatter = torch.zeros(len(x)), torch.zeros(len(x))
    for count, column in enumerate(x.T, 1):
        step = column - mean
        mean += step / count
        scatter += step * (column - mean)
    return scatter / (x.shape[1] - 1)


@pytest.mark.parametrize("rows", [4, 16, 64])
@pytest.mark.parametrize(("length", "mean", "deviation"), [(100, 1013, 0.5), (50, 5000, 1), (365, 288, 10)])
def test_a_running_variance_hides_no_wrong_divisor(rows, length, mean, deviation):
    x = normal(rows, length) * deviation + mean
    for data in (x, x.sort().values):
        ulprit.assert_correct(welford(data), lambda x: x.var(-1), (data,), strict=True)
    for wrong in (x.var(-1, correction=0), x.var(-1) * 1.5):
        with pytest.raises(AssertionError):
            ulprit.assert_correct(wrong, lambda x: x.var(-1), (x,))


@pytest.mark.parametrize("shape", [(100,), (1, 100), (3, 100)])
def test_a_running_variance_hides_none_in_a_few_values(shape):
    x = normal(*shape) / 2 + 1013
    ulprit.assert_correct(x.var(-1), lambda x: x.var(-1), (x,), strict=True)
    with pytest.raises(AssertionError):
        ulprit.assert_correct(x.var(-1, correction=0), lambda x: x.var(-1), (x,))


def test_a_running_variance_hides_none_in_a_moving_average():
    x, old = normal(16, 100) / 2 + 1013, normal(16).abs()

    def reference(x, old):
        return 0.9 * old + 0.1 * x.var(-1)

    ulprit.assert_correct(0.9 * old + 0.1 * welford(x), reference, (x, old), strict=True)
    with pytest.raises(AssertionError):
        ulprit.assert_correct(0.9 * old + 0.1 * x.var(-1, correction=0), reference, (x, old))


@pytest.mark.slow
def test_a_wrong_rank_is_no_long_sum():
    x = normal(16, 4096).numpy()
    report = ulprit.verify(lambda x: np.sort(abs(x), 1)[:, 2048], lambda x: np.median(abs(x), 1), (x,), quiet=True)
    assert report.verdict in ("bug", "unchecked") and all(each.verdict != "imprecise" for each in report.findings)
