"""The bounds hold for real float32 arithmetic, and are tight enough to notice small faults."""

import operator
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ulprit.numerics import functions
from ulprit.numerics.arithmetic import Arithmetic, Sums
from ulprit.numerics.ball import Ball, ball, maximum, where
from ulprit.numerics.comparison import measure
from ulprit.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, format_of
from ulprit.numerics.sums import matmul, total

SOUND = Arithmetic.sound(FLOAT32)
MODERATE = st.floats(2.0**-20, 2.0**20, width=32) | st.floats(-(2.0**20), -(2.0**-20), width=32) | st.just(0.0)
OPERATIONS = st.sampled_from([operator.add, operator.sub, operator.mul, operator.truediv])


def fits(got, expected):
    return not measure("result", np.asarray(got), expected).wrong.any()


@given(arrays(np.float32, (4, 16), elements=MODERATE), st.lists(OPERATIONS, min_size=3, max_size=3))
def test_any_formula_in_float32_stays_inside_its_ball(x, steps):
    def formula(a, b, c, d):
        return steps[2](steps[0](a, b), steps[1](c, d))

    with SOUND.applied():
        assert fits(formula(*x), formula(*map(ball, x)))


@given(arrays(np.float32, (2, 16), elements=st.floats(width=32)), OPERATIONS)
def test_one_operation_on_any_values_stays_inside_its_ball(x, step):
    with SOUND.applied():
        assert fits(step(*x), step(*map(ball, x)))


@given(arrays(np.float32, st.integers(1, 2000), elements=MODERATE))
def test_sequential_sum_stays_inside_the_one_sided_bound(x):
    with replace(SOUND, sums=Sums.ONE_SIDED).applied():
        assert fits(np.cumsum(x)[-1], total(x))


@pytest.mark.parametrize("step", [operator.add, operator.mul])
def test_three_ulps_are_too_many_for_one_basic_operation(step):
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 100)).astype(np.float32)
    got = step(a, b)
    with SOUND.applied():
        assert measure("result", got + 3 * np.spacing(got), step(ball(a), ball(b))).wrong.all()


def test_dropped_term_lies_between_the_statistical_band_and_the_worst_case():
    a, b = np.full((1, 8192), 0.9, np.float32), np.random.default_rng(0).uniform(0.5, 1, (8192, 8)).astype(np.float32)
    got = a[:, 1:] @ b[1:]
    for sums, expected in [(Sums.TYPICAL, False), (Sums.WORST, True)]:
        with replace(SOUND, sums=sums).applied():
            assert fits(got, matmul(a, b)) == expected


def test_cancellation_widens_the_allowance_but_expm1_is_not_excused():
    x = np.float32([1e-6])
    with SOUND.applied():
        assert fits(np.exp(x) - 1, functions.exp(x) - 1)
        assert not fits(np.exp(x) - 1, functions.expm1(x))


def test_condition_that_depends_on_rounding_accepts_both_branches():
    with SOUND.applied():
        chosen = where(Ball(np.array([1.0, 2.0]), 1e-7) > 1, 5.0, 7.0)
        assert fits(np.float32([5, 5]), chosen) and fits(np.float32([7, 5]), chosen)
        assert not fits(np.float32([5, 7]), chosen)


def test_non_finite_values_must_be_matched():
    with SOUND.applied():
        expected = maximum(np.float32([np.nan, np.inf, 3e38]), 0.0) * 2
        assert fits(np.float32([np.nan, np.inf, np.inf]), expected)
        for got in ([0, np.inf, np.inf], [np.nan, -np.inf, np.inf], [np.nan, np.inf, 3e38]):
            assert not fits(np.float32(got), expected)


def test_integers_are_exact_beyond_float64_and_wrap():
    with SOUND.applied():
        assert not fits(np.int64([2**60]), ball(np.int64([2**60])) + 1)
        assert fits(np.int8([-128]), ball(np.int8([127])) + 1)


def test_formats_match_their_dtypes():
    from ml_dtypes import bfloat16

    dtypes = map(np.dtype, (np.float64, np.complex64, np.float16, bfloat16, np.int32))
    assert list(map(format_of, dtypes)) == [FLOAT64, FLOAT32, FLOAT16, BFLOAT16, None]
