"""Several of XLA's liberties in one function."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

import ulprit
from ulprit.judging import judge as judging
from ulprit.judging.judge import Judge
from ulprit.simulator.matrix_units import UNITS
from ulprit.simulator.variations import cut_to

jax = pytest.importorskip("jax")
jnp = jax.numpy

from ulprit.frontends.jax.executable import Executable  # noqa: E402

X = np.random.default_rng(0).standard_normal((16, 16), np.float32)
HALVES = np.linspace(7500, 30000, 256, dtype=np.float16)
WEIGHTS = np.random.default_rng(1).standard_normal((16, 256)).astype(np.float16)
LIBERTIES = {
    "a flushed comparison": (lambda a: jnp.where(a * a > 0, 1.0, -1.0), X * np.float32(1e-20)),
    "a reciprocal": (lambda a: a / 48000, HALVES),
    "joined addends": (lambda a: jnp.log(1 - a + 1e-8), np.minimum(abs(X), 1)),
    "joined divisions": (lambda a: a / (a * 2) / (a * 3), (abs(X) + 1) * np.float32(1e20)),
    "a selection": (lambda a: (a > 0) * jnp.log(a), X),
    "a NaN that is replaced": (lambda a: jnp.nan_to_num(jnp.floor(a.clip(0, 1)) * jnp.log(a) + 1), X),
    "a selection in a sum that is infinite": (lambda a: ((a < 2) * jnp.log(a % 2)).sum(), np.float32([0.5, 0, 2])),
    "a product of replaced NaN": (
        lambda a: jnp.nan_to_num(jnp.floor(a.clip(0, 1)) * jnp.log(a) + a + 1) @ WEIGHTS,
        X.astype(np.float16),
    ),
    "a float mask times joined addends": (lambda a: jnp.floor(1 - a) * jnp.log(1 - a + 1e-8), np.float32([0, 1, 0.5])),
    "a selection and a NaN that is replaced, in one sum": (
        lambda a: ((a > 0) * jnp.log(a)).mean() + jnp.nanmean(jnp.floor(a.clip(0, 1)) * jnp.log(a)),
        X,
    ),
    "the sign of a zero": (lambda a: 1 / (a * -0.0).sum(1), abs(X)),
}
USUAL = {"a flushed comparison", "a reciprocal", "a selection"}
PAIRS = [pair for pair in itertools.combinations(LIBERTIES, 2) if USUAL.intersection(pair)]


def judged(function, results, *inputs):
    ran = Executable("", jax.make_jaxpr(function)(*inputs), inputs, None).ran(inputs, results, "cpu")
    return Judge().of_graph(ran).judgement


@pytest.mark.slow
@pytest.mark.parametrize("pair", PAIRS, ids=" and ".join)
def test_two_liberties_are_no_bug_and_hide_none(pair):
    (first, x), (second, y) = map(LIBERTIES.get, pair)

    def function(x, y, z):
        return first(x), second(y), jnp.sin(z)

    *results, sine = map(np.asarray, jax.jit(function)(x, y, X))
    assert judged(function, [*results, sine], x, y, X).verdict != "bug"
    assert judged(function, [*results, np.where(X[3, 3] == X, -sine, sine)], x, y, X).verdict == "bug"


@pytest.mark.parametrize("wrong", [np.nan, -np.inf])
def test_a_nan_that_a_selection_could_remove_excuses_no_other(wrong):
    x, mask = np.float32([0, 2]), np.float32([0, 1])
    results = [np.float32([np.nan, np.log(2)]), np.float32([1, wrong])]
    assert judged(lambda x, mask: (mask * jnp.log(x), jnp.exp(500 * x)), results, x, mask).verdict == "bug"


def test_a_liberty_whose_errors_each_fit_does_not_hide_a_shortcut_beside_it():
    cut = ((X.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)  # to TF32
    results = [cut @ cut * 2, np.asarray(jax.jit(lambda h: h / 48000)(HALVES))]
    assert judged(lambda x, h: (x @ x * 2, h / 48000), results, X, HALVES).verdict == "imprecise"


def test_a_negligible_liberty_costs_no_second_verdict(monkeypatch):
    """Flushing changes the second result by far less than its rounding."""
    verdicts, judge = [], judging.judge_function
    monkeypatch.setattr(judging, "judge_function", lambda *args, **more: verdicts.append(1) or judge(*args, **more))

    def function(a):
        return {"sine": jnp.sin(2 * a), "zero": jnp.sin(a) - jnp.sin(a) + a * a * 1e-20 * a * 1e-20}

    [problem] = judged(function, [np.sin(2 * X) * np.float32(1.01), np.zeros_like(X)], X).problems
    assert problem.verdict == "bug" and len(verdicts) == 1
    assert "result 0 is the function's result['sine']" in problem.evidence


def _replaced(product):
    return jnp.nan_to_num(product + 1)


SELECTIONS = {
    "an infinity that the mask lets through": lambda x, m: jnp.exp(jnp.einsum("ij,ij->i", jnp.log(abs(x) // 1), m)),
    "the sign of a masked zero": lambda x, m: jnp.exp(-1 / (x * m)),
    "the signs of two": lambda x, m: jnp.exp(-1 / (x * m)).clip(0, 3) + jnp.tanh(1 / (x * m[:, :1])),
    "two that matter only together": lambda x, m: (
        jnp.fmax(m * jnp.log(x) + m * jnp.sqrt(x), m[:, :1] * jnp.log(x) + m[:, :1] * jnp.sqrt(x)).clip(-9)
        + _replaced(m[:, :1] * jnp.log(2 * x))
    ),
    "a boolean mask and a float one": lambda x, m: _replaced(m * jnp.log(x)) + _replaced((x.clip(0) // 9) * x**0.5),
    "a full mask and a broadcast one": lambda x, m: (m * jnp.log(x)).mean() + jnp.nanmean(m[:, :1] * jnp.log(x)),
    "two boolean masks, replaced": lambda x, m: _replaced(m[:, :1] * jnp.log(x)) + _replaced(m * jnp.sqrt(x)),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_any_choice_of_selections_is_no_bug_and_hides_none(name):
    x = np.float32([[2, -0.5, 3], [-0.5, 1.5, 4], [3, 2, 0.5]])
    function, inputs = SELECTIONS[name], (x, x > 0)
    result = np.asarray(jax.jit(function)(*inputs))
    assert judged(function, [result], *inputs).verdict != "bug"
    assert judged(function, [np.asarray(result + 7)], *inputs).verdict == "bug"


def test_too_many_masked_products_to_try_leave_no_verdict():
    def function(x, m):
        return sum(_replaced((m[:, :1] if at % 2 else m) * jnp.log(x * at)) for at in range(1, 9))

    inputs = X[:4, :4], X[:4, :4] > 0
    assert judged(function, [np.asarray(jax.jit(function)(*inputs))], *inputs).verdict == "unchecked"


@pytest.mark.parametrize("spoil", [lambda r: r + 1, lambda r: r.at[-1].set(0)])
def test_no_flush_is_named_where_nothing_is_tiny(spoil):
    def angle(x):
        return jnp.arctan2(x * (x > 0), -1.0)

    x = jnp.asarray(-abs(X))
    with pytest.raises(AssertionError):
        ulprit.assert_correct(spoil(jax.jit(angle)(x)), angle, [x])


@pytest.mark.parametrize("layers", [0, 7])
def test_selections_that_cancel_are_no_bug_beside_any_number_of_ordinary_masks(layers):
    def function(x, rows, full):
        hidden = x
        for _ in range(layers):
            hidden = jnp.tanh(hidden + x) * full
        return jnp.nan_to_num(rows * jnp.log(x), nan=3.0) - jnp.nan_to_num(full * jnp.log(x), nan=3.0) + hidden

    rows = np.arange(4)[:, None] % 2 == 0
    inputs = X[:4, :6], rows, np.tile(rows, (1, 6))
    result = np.asarray(jax.jit(function)(*inputs))
    assert judged(function, [result], *inputs).verdict != "bug"
    assert judged(function, [result + 100 * ~rows], *inputs).verdict == "bug"


def test_a_choice_of_selections_that_is_left_untried_accuses_nothing():
    def function(x, m):
        idle = sum(jnp.where(x > 0, m * jnp.log(k * x), 0) for k in range(1, 8))
        return idle + _replaced(m * jnp.log(x))

    inputs = X[:4, :4], X[:4, :4] > 0
    [problem] = judged(function, [np.asarray(jax.jit(function)(*inputs)) + 7], *inputs).problems
    assert problem.verdict == "unchecked" and "too many products" in problem.summary


def _with_tf32(x, w):
    """On an A100's matrix unit, forward and backward."""

    def product(a, b):
        def on_the_unit(a, b):
            a, b = (cut_to(11, torch.tensor(np.asarray(each))) for each in (a, b))
            return UNITS["A100"][torch.float32].multiply(a, b).numpy()

        return jax.pure_callback(on_the_unit, jax.ShapeDtypeStruct((len(a), b.shape[1]), a.dtype), a, b)

    hidden = jax.nn.relu(product(x, w))
    return [np.asarray(each) for each in (jnp.mean(hidden**2), product(x.T, 2 * hidden / hidden.size))]


def test_a_gpus_default_tf32_is_no_bug_in_a_loss_or_its_gradient():
    inputs = [X, np.random.default_rng(2).standard_normal((16, 16), np.float32)]
    step = jax.make_jaxpr(jax.value_and_grad(lambda x, w: jnp.mean(jax.nn.relu(x @ w) ** 2), 1))(*inputs)
    executable = Executable("", step, inputs, _with_tf32)
    executable.code = replace(executable.code, may_cut=True)
    loss, gradient = _with_tf32(*inputs)
    verdicts = [
        Judge().of_graph(executable.ran(inputs, [loss, each], "gpu")).judgement.verdict
        for each in (gradient, gradient * np.float32(1.05))
    ]
    assert verdicts == ["imprecise", "bug"]
