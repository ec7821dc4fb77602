"""Code that computes the same function in another way is no bug, and its errors are not blamed on what it lacks."""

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


def test_attention_with_16_bit_scores_is_imprecise_at_worst():
    args = tuple((normal(1, 1, 256, 64, seed=each) * 3).half() for each in range(3))
    with pytest.warns(UserWarning, match="rounds its scores"):
        ulprit.assert_correct(attention(*args), F.scaled_dot_product_attention, args)
    args = tuple(normal(1, 2, 64, 32, seed=each).bfloat16() for each in range(3))
    assert ulprit.verify(attention, F.scaled_dot_product_attention, args, gradients=True, quiet=True).verdict != "bug"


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
