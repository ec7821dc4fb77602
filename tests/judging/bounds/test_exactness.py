"""`exact` is the true result, rounded once. Rational arithmetic says what that is."""

from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch
from checking import checked

import ulprit
from ulprit.commands.compare.judging import by_its_op
from ulprit.commands.compare.operations import Given
from ulprit.numerics import error_free

DRAWS = np.random.default_rng(0)
A, B = DRAWS.standard_normal((2, 8, 200)) * np.exp2(DRAWS.integers(-20, 20, (2, 8, 200)))
rational = np.vectorize(Fraction, [object])


def verdict(op, inputs, result):
    return by_its_op(op, Given(inputs, [np.asarray(result, inputs[0].dtype)], None, False), "it").judgement.verdict


def precisely(function):
    return np.vectorize(mpmath.workprec(200)(lambda x: float(function(float(x)))))


TRUE = {
    "matmul": ([A, B.T], lambda a, b: rational(a) @ rational(b)),
    "dot": ([A[0], B[0]], lambda a, b: rational(a) @ rational(b)),
    "sum": ([A], lambda a: rational(a).sum(1)),
    "cumsum": ([A], lambda a: rational(a).cumsum(1)),
    "conv": ([A[0], B[0, :9]], lambda a, b: np.convolve(rational(a), rational(b))),
    "add": ([A, B], np.add),
    "mul": ([A, B], np.multiply),
    "div": ([A, B], np.divide),
    "sqrt": ([abs(A)], np.sqrt),
    "sin": ([A[0]], precisely(mpmath.sin)),
}


@pytest.mark.parametrize("op", TRUE)
def test_a_saved_float64_result_is_exact_only_if_it_is_the_true_one(op):
    inputs, function = TRUE[op]
    true = np.array(function(*inputs), np.float64)
    off = true.copy()
    off.flat[-1] = np.nextafter(off.flat[-1], 0)
    assert (verdict(op, inputs, true), verdict(op, inputs, off)) == ("exact", "rounding")


def test_the_references_own_product_is_not_exact():
    assert verdict("matmul", [A, B.T], A @ B.T) == "rounding"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_term_that_the_reference_loses_too_is_noticed(dtype):
    x = np.array([1e30, 1, -1e30], dtype)
    assert (verdict("sum", [x], 0), verdict("sum", [x], 1)) == ("rounding", "exact")
    assert checked(torch.cumsum, torch.from_numpy(x), 0).verdict == "rounding"
    past_a_tie = np.array([1, np.finfo(dtype).eps / 2, 1e-35], dtype)
    assert verdict("sum", [past_a_tie], 1) == "rounding"


@pytest.mark.parametrize("repeats", [1, 200], ids=["whole", "in parts"])
def test_single_ops_in_float64(repeats):
    a, b = (torch.from_numpy(each).repeat(repeats, 1) for each in (A, B))
    signs = a.sign()
    for program in (lambda: a + b, lambda: a / b, lambda: a.flip(0), lambda: signs @ signs[:8].T, lambda: signs.sum(1)):
        assert checked(program).verdict == "exact"
    for program in (lambda: a.cumsum(1), lambda: a @ b[:8].T, a.tanh, lambda: torch.addcmul(a, a, b)):
        assert checked(program).verdict == "rounding"


def test_a_residual_that_vanishes_in_float64_proves_nothing_about_float64():
    a, b = torch.tensor([[3.0]]).double(), torch.ones(1).double()
    assert checked(torch.linalg.solve, a, b).verdict == "rounding"


def test_fused_code_in_float64():
    assert ulprit.verify(lambda x: x.cumsum(1), lambda x: x.cumsum(1), (A,), quiet=True).verdict == "rounding"
    assert ulprit.verify(lambda x: x.T.copy(), lambda x: x.T, (A,), quiet=True).verdict == "exact"


def test_lost_parts_are_the_true_ones():
    a, b = A[0] * 2.0**300, B[0] * 2.0**-700
    for lost, step in ((error_free.lost_in_a_product, np.multiply), (error_free.lost_in_a_quotient, np.divide)):
        true = abs(step(rational(b), rational(B[1])) - rational(step(b, B[1]))).astype(float)
        np.testing.assert_allclose(lost(b, B[1]), true, 1e-15)
    value, error = error_free.sum_of_products(np.dot, [a, b], a.size)
    assert abs(rational(a) @ rational(b) - Fraction(float(value))) <= error


FORMULAS = {
    "addcmul": (lambda a, b: torch.addcmul(a[0], a[1], b[0]), lambda a, b: a[0] + a[1] * b[0]),
    "lerp": (lambda a, b: torch.lerp(a[0], a[1], b[0]), lambda a, b: a[0] + b[0] * (a[1] - a[0])),
    "mean": (lambda a, b: a.mean(), lambda a, b: a.sum() / 3),
    "dot": (torch.dot, np.dot),
    "mse_loss": (torch.nn.functional.mse_loss, lambda a, b: ((a - b) ** 2).sum() / 3),
}


@pytest.mark.parametrize(("program", "formula"), FORMULAS.values(), ids=FORMULAS)
def test_a_formula_that_is_called_exact_is(program, formula):
    for a, b in np.random.default_rng(1).random((40, 2, 3)):
        args = torch.from_numpy(a), torch.from_numpy(b)
        if checked(program, *args).verdict == "exact":
            assert program(*args).item() == float(formula(rational(a), rational(b)))
