import warnings

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from scoreboard import fused

import ulprit
from ulprit.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def numpy_softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / np.sum(weights, -1, keepdims=True)


SOFTMAXES = {
    "torch": lambda x: x.softmax(-1),
    "torch in float64": lambda x: x.double().softmax(-1),
    "numpy": numpy_softmax,
    "scipy, which hides its steps": lambda x: scipy.special.softmax(x, -1),
    "out of torch and back": lambda x: torch.from_numpy(numpy_softmax(x.numpy())),
}


@pytest.mark.parametrize("reference", SOFTMAXES.values(), ids=SOFTMAXES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_softmax_over_a_vocabulary_passes_and_zeros_do_not(reference, dtype):
    x = torch.randn(2, 20_000).to(dtype)
    ulprit.assert_correct(x.softmax(-1), reference, (x,))
    with pytest.raises(AssertionError, match=r"(?s)elements of the result are wrong.*times the allowance.*all zero"):
        ulprit.assert_correct(torch.zeros_like(x), reference, (x,))


@pytest.mark.slow
@pytest.mark.parametrize("reference", [torch.mm, np.matmul, np.dot, lambda a, b: np.einsum("ik,kj->ij", a, b)])
def test_a_long_product_passes_and_one_lost_term_in_one_row_does_not(reference):
    a, b = torch.rand(20, 8192), torch.rand(8192, 30)
    product = a @ b
    ulprit.assert_correct(product.numpy(), reference, (a.numpy(), b.numpy()))
    product[7] = a[7, 1:] @ b[1:]
    with pytest.raises(AssertionError, match="row 7 of 20"):
        ulprit.assert_correct(product, reference, (a, b))


def test_cut_operands_warn_and_fail_only_when_strict():
    a, b = torch.randn(40, 300), torch.randn(300, 40)
    product = a.half().float() @ b.half().float()
    with pytest.warns(UserWarning, match="TF32"):
        ulprit.assert_correct(product, torch.mm, (a, b))
    with pytest.raises(AssertionError, match="imprecise"):
        ulprit.assert_correct(product, torch.mm, (a, b), strict=True)


@pytest.mark.parametrize(
    ("wrong", "reference"),
    [
        (lambda x: x.softmax(-1) * 1.001, lambda x: x.softmax(-1)),
        (lambda x: F.layer_norm(x, (256,), eps=1e-3), lambda x: F.layer_norm(x, (256,))),
        (lambda x: x[:, 1:] @ x[:, 1:].T, lambda x: x @ x.T),
        (lambda x: x.T, lambda x: x + 0),
        (lambda x: x.exp().index_fill(1, torch.tensor([3]), torch.nan), torch.exp),
        (lambda x: x.argmin(1), lambda x: x.argmax(1)),
    ],
)
def test_small_faults_are_bugs_and_not_imprecision(wrong, reference):
    x = torch.randn(32, 256)
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(wrong(x), reference, (x,))


def test_any_winner_of_a_tie_passes():
    x = torch.randint(3, (50, 9)).float()
    ulprit.assert_correct(8 - x.flip(1).argmax(1), lambda x: x.argmax(1), (x,))


def test_a_result_that_cannot_be_judged_fails():
    with pytest.raises(AssertionError, match=r"unchecked.*random"):
        ulprit.assert_correct(torch.ones(3), F.dropout, (torch.ones(3),))


def test_weak_inputs_warn():
    with pytest.warns(UserWarning, match="too weak"):
        ulprit.assert_correct(torch.zeros(4), torch.relu, (-torch.ones(4),))


def test_arguments_and_the_random_stream_stay_as_they_were():
    x, state = torch.ones(5), torch.get_rng_state()
    ulprit.assert_correct({"twice": x * 2, "sum": 5.0}, lambda x: {"sum": x.sum(), "twice": x.mul_(2)}, (x,))
    assert x.eq(1).all() and torch.equal(state, torch.get_rng_state())


def test_bad_usage_is_named():
    with pytest.raises(UsageError, match="reference must be a function"):
        ulprit.assert_correct(torch.ones(3), torch.ones(3), ())
    with pytest.raises(ZeroDivisionError):
        ulprit.assert_correct(torch.ones(3), lambda x: 1 // 0, (torch.ones(3),))


@pytest.mark.slow
def test_random_sound_functions_pass():
    with warnings.catch_warnings():
        assert fused.false_alarms([*range(300), 432, 1086, 2241, 3919]) == ([], 0)
