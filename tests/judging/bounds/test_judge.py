"""The zones, on kernels written in NumPy: the core needs no framework."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

from ulprit.judging.judge import Judge
from ulprit.numerics.functions import MP, Function
from ulprit.rules import RULES
from ulprit.rules.call import Call, Output
from ulprit.rules.rule import Rule


def judged(op, kernel, *args, rule=None):
    def run(args, same_memory=True):
        return Call(op, tuple(args), (Output("the result", np.asarray(kernel(*args))),), rerun=run)

    return Judge().of_call(run(args), rule or RULES[op])


def uniform(*shape, dtype=np.float32, low=0):
    return np.random.default_rng(shape).uniform(low, 1, shape).astype(dtype)


def dropping_a_term(a, b):
    result = a.astype(np.float64) @ b.astype(np.float64)
    result[3] -= a[3, -1].astype(np.float64) * b[-1].astype(np.float64)
    return result.astype(a.dtype)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, bfloat16])
def test_dropped_term_is_a_bug_even_where_the_output_rounds_it_away(dtype):
    judgement = judged("mm", dropping_a_term, uniform(8, 8192, dtype=dtype), uniform(8192, 64, dtype=dtype))
    assert judgement.verdict == "bug"
    assert judgement.problems[0].example.index[0] == 3


def test_fault_on_one_call_inside_the_worst_case_is_caught_by_the_repeat():
    calls = itertools.count()
    judgement = judged(
        "mm",
        lambda a, b: a @ b - (next(calls) == 0) * np.eye(8, dtype=np.float32) / 2,
        uniform(8, 8192),
        uniform(8192, 8),
    )
    assert judgement.verdict == "bug"
    assert "intermittent" in judgement.problems[0].evidence[0]


@pytest.mark.parametrize(("terms", "verdict"), [(5000, "rounding"), (2_000_000, "imprecise")])
def test_sequential_sum_of_constant_data(terms, verdict):
    assert judged("sum", lambda x: np.cumsum(x)[-1], np.full(terms, 0.1, np.float32)).verdict == verdict


def test_exact_means_rounded_once():
    a, b = uniform(100), uniform(100, 1)
    assert judged("mul", np.multiply, a, b).verdict == "exact"
    assert judged("exp", lambda x: np.nextafter(np.exp(x), np.float32(9)), a).verdict == "rounding"


@pytest.mark.parametrize(
    ("kernel", "verdict"),
    [
        (lambda x: np.exp(x.astype(np.float16)).astype(np.float32), "imprecise"),
        (lambda x: np.exp(x.astype(bfloat16).astype(np.float32)), "imprecise"),
        (lambda x: np.exp(x) * np.float32(1.0003), "bug"),
        (lambda x: np.exp(x) * np.where(np.arange(x.size) == 7, 1.0003, 1).astype(np.float32), "bug"),
    ],
    ids=["float16", "bfloat16 input", "constant factor", "one element"],
)
def test_shape_of_the_error_tells_a_narrow_format_from_a_fault(kernel, verdict):
    assert judged("exp", kernel, uniform(4096, low=-1) * 3).verdict == verdict


def test_small_fault_that_bfloat16_steps_could_explain_is_a_bug_if_it_persists_in_float32():
    def softmax(x, *_):
        powers = np.exp(x.astype(np.float32))
        return (1.012 * powers / powers.sum(-1, keepdims=True)).astype(x.dtype)

    assert judged("_softmax", softmax, uniform(8, 100, dtype=bfloat16), 1, False).verdict == "bug"


def test_error_of_the_reference_library_is_not_blamed_on_the_device():
    sloppy = Function(lambda x: np.exp(x) * (1 + 1e-12), 4, MP.exp)
    assert (
        judged("exp", np.exp, uniform(500, dtype=np.float64), rule=Rule(lambda x: sloppy(x), elementwise=True)).verdict
        == "rounding"
    )


def test_one_wrong_element_in_a_late_block_is_located():
    def negate(x):
        result = -x
        result[2, 70_000] = 0
        return result

    assert judged("neg", negate, uniform(3, 80_000)).problems[0].example.index == [2, 70_000]


@pytest.mark.parametrize(
    ("total", "verdict"),
    [
        (lambda powers: powers.astype(np.float16).sum(-1, np.float16, keepdims=True), "imprecise"),
        (lambda powers: powers[:, :-1].sum(-1, keepdims=True), "bug"),
    ],
    ids=["float16 sum", "lost term"],
)
def test_error_that_survives_a_nudge_is_no_narrow_format(total, verdict):
    x = uniform(32, 65, low=-1)
    assert judged("_softmax", lambda x, *_: np.exp(x) / total(np.exp(x)), x, 1, False).verdict == verdict


def test_nan_is_no_narrow_format():
    x = uniform(64) * np.float32(2.0**100)
    assert judged("fmod", lambda a, b: a * np.float32(np.nan), x, 1 / x).verdict == "bug"


def added_up(accumulator=np.float64, lost=lambda: 0):
    """Rows' sums, one term at a time, of which a share gets lost."""
    draws = np.random.default_rng(0)

    def kernel(x, *_):
        kept = np.where(draws.random(x.shape) < lost(), np.zeros_like(x), x)
        return np.cumsum(kept.astype(accumulator), -1, accumulator)[:, -1].astype(x.dtype)

    return kernel


@pytest.mark.parametrize(
    "values", [np.ones((2, 20_000), np.float32), uniform(2, 20_000, low=-1)], ids=["ones", "signs"]
)
def test_lost_updates_are_no_narrow_accumulator(values):
    assert judged("sum", added_up(lost=lambda: 5e-4), values, [1], False).verdict == "bug"


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_updates_lost_in_one_call_are_no_narrow_accumulator(dtype):
    shares = iter([0.002])
    x = uniform(20, 5000, dtype=dtype, low=-1)
    assert judged("sum", added_up(lost=lambda: next(shares, 0)), x, [1], False).verdict == "bug"


@pytest.mark.parametrize(
    ("dtype", "terms", "verdict"),
    [
        (np.float32, 200, "imprecise"),
        (np.float32, 3000, "bug"),
        (bfloat16, 200, "imprecise"),
        (bfloat16, 3000, "imprecise"),
    ],
)
def test_only_an_accumulator_of_the_results_own_dtype_excuses_a_stall(dtype, terms, verdict):
    def kernel(x, *_):
        return added_up(bfloat16 if x.dtype == dtype else np.float32)(x)

    [problem] = judged("sum", kernel, uniform(20, terms, dtype=dtype), [1], False).problems
    assert problem.verdict == verdict and "it accumulates in" in " ".join([problem.summary, *problem.evidence])
