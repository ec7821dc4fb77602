"""A kernel that has its constants in float32 is no bug, and that excuses no mistake."""

from functools import partial

import numpy as np
import pytest
import torch

import ulprit
from ulprit.commands.verify.assertion import complaint
from ulprit.frontends.torch.graphs.tape import Tape

DRAWS = np.random.default_rng(0)
STATE = [DRAWS.standard_normal(512, np.float32) * size for size in (0.02, 0.01, 0.003)]
STATE.append(DRAWS.random(512, np.float32) * 1e-6)
MAGNIFIED = r"probably because its constants are rounded to float32, and 1 − 0\.9+ magnifies"


def adam(p, g, m, v, decay=0.999, step=10, lr=1e-3, eps=1e-8, weight_decay=0.01):
    m, v = 0.9 * m + (1 - 0.9) * g, decay * v + (1 - decay) * g * g
    p = p * (1 - lr * weight_decay)
    return p - lr * (m / (1 - 0.9**step)) / ((v / (1 - decay**step)) ** 0.5 + eps), m, v


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
@pytest.mark.parametrize(("decay", "step"), [(0.999, 1), (0.999, 1000), (0.99, 10), (0.9999, 10)])
def test_a_float32_decay_is_imprecise(library, decay, step):
    library = pytest.importorskip(library)
    result = adam(*STATE, np.float32(decay), step)
    with pytest.warns(match=MAGNIFIED):
        ulprit.assert_correct(result, partial(adam, decay=decay, step=step), list(map(library.asarray, STATE)))


@pytest.mark.parametrize(
    "mistake", [{"step": 11}, {"lr": 1.004e-3}, {"eps": 1e-6}, {"weight_decay": 0}, {"decay": np.float32(0.9990002)}]
)
def test_it_hides_no_mistake(mistake):
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(adam(*STATE, **{"decay": np.float32(0.999), **mistake}), adam, STATE)


@pytest.mark.parametrize("foreach", [False, True])
def test_pytorchs_optimiser_is_a_reference_whose_steps_are_seen(foreach):
    def reference(p, g, weight_decay=0.01):
        p = p.clone()
        p.grad = g
        torch.optim.AdamW([p], weight_decay=weight_decay, foreach=foreach).step()
        return p

    p, g = torch.from_numpy(STATE[0] * 50), torch.from_numpy(STATE[1])
    ulprit.assert_correct(adam(p, g, 0, 0, step=1)[0], reference, (p, g), strict=True)
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(reference(p, g, weight_decay=0), reference, (p, g))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("steps", [1, 12])
def test_a_float32_decay_is_no_bug_beside_pytorchs_optimiser_either(options, steps):
    def reference(p, g):
        p = p.clone()
        p.grad, optimiser = g, torch.optim.AdamW([p], **options)
        for _ in range(steps):
            optimiser.step()
        return p, optimiser.state[p]["exp_avg"], optimiser.state[p]["exp_avg_sq"]

    def verdict(**mistake):
        state = STATE[0], 0, 0
        for step in range(1, steps + 1):
            state = adam(state[0], STATE[1], *state[1:], np.float32(0.999), step, **mistake)
        return complaint(state, reference, list(map(torch.from_numpy, STATE[:2])))[0]

    assert verdict() != "bug" and verdict(lr=1.01e-3) == "bug"


def test_in_float64_a_decay_excuses_nothing():
    state = [each.astype(float) for each in STATE]
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(adam(*state, step=8001), partial(adam, step=8000), state)


@pytest.mark.slow
def test_many_float32_constants_in_float64_code_are_no_bug():
    def decayed(x, number=float, first=1):
        for step in range(first, first + 40):
            x = x * number(0.9 + step / 1000) + number(step / 700)
        return x

    x = STATE[0].astype(float)
    assert complaint(decayed(x, lambda value: float(np.float32(value))), decayed, [x])[0] == "unchecked"
    assert complaint(decayed(x, first=2), decayed, [x])[0] == "bug"


def test_a_whole_number_that_was_computed_is_no_count():
    with (tape := Tape()).recording():
        x = torch.ones(4)
        candidates = torch.tensor(1.0) + 1, x.sum() + 1, x[0], torch.tensor(4.59375, dtype=torch.bfloat16).exp()
    assert list(map(tape.may_be_a_count, candidates)) == [True, False, False, False]


def test_the_reference_may_show_only_the_complement():
    decay, args = torch.tensor(0.9999), (torch.zeros(512), torch.from_numpy(STATE[0]))
    report = ulprit.verify(
        lambda mean, x: mean * decay + (1 - decay) * x, lambda mean, x: mean.lerp(x, 1 - 0.9999), args, quiet=True
    )
    assert report.verdict == "imprecise" and "1 − 0.9999" in report.findings[0].summary


def test_a_lost_decay_is_no_rounded_one():
    mean, x = STATE[:2]
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(mean + (1 - 0.9999) * x, lambda mean, x: 0.9999 * mean + (1 - 0.9999) * x, (mean, x))


def test_a_small_literal_is_no_complement():
    x = STATE[0]
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(x * (1 - np.float32(0.9999)), lambda x: x * 1e-4, (x,))


def test_a_float32_constant_in_float64_code_is_imprecise_and_a_shorter_one_is_a_bug():
    def gelu(x, factor=(2 / np.pi) ** 0.5):
        return x / 2 * (1 + np.tanh(factor * (x + 0.044715 * x**3)))

    x = np.random.default_rng(0).standard_normal(512)
    with pytest.warns(match="its constants are rounded to float32"):
        ulprit.assert_correct(gelu(x, float(np.float32((2 / np.pi) ** 0.5))), gelu, (x,))
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(gelu(x, 0.797885), gelu, (x,))


def test_a_float32_constant_in_a_maximum_of_numpys_is_no_bug():
    x = np.random.default_rng(0).standard_normal(1024)
    with pytest.warns(UserWarning, match="constants are rounded to float32"):
        ulprit.assert_correct(np.maximum(x, float(np.float32(0.1))), lambda x: np.maximum(x, 0.1), (x,))
