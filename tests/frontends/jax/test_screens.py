"""Repeated executables past the warm-up. The faults are simulated, by changing what an executable returns."""

import itertools

import numpy as np
import pytest

import ulprit
from ulprit.session import cadence, course, screens

jax = pytest.importorskip("jax")
jnp = jax.numpy

from jax._src.interpreters import pxla  # noqa: E402

from ulprit.frontends.jax import resident  # noqa: E402
from ulprit.frontends.jax.watcher import frontend  # noqa: E402

X = np.random.default_rng(0).standard_normal((16, 16), np.float32) / 8


@pytest.fixture(autouse=True)
def past_the_warm_up(monkeypatch):
    monkeypatch.setattr(screens, "AUDIT_PERCENT", 1e-9)
    monkeypatch.setattr(cadence, "FREE", 0)


@pytest.fixture
def kernel(monkeypatch):
    """Its `change` gets the first result and the first argument of each execution, ulprit's own included."""
    run = pxla.ExecuteReplicated.__call__

    def kernel(executable, *args):
        if "lambda" not in executable.name:
            return run(executable, *args)
        given, (first, *rest) = np.array(args[0]), run(executable, *args)
        return [jax.device_put(kernel.change(np.array(first), given)), *rest]

    kernel.change = lambda result, _: result
    monkeypatch.setattr(pxla.ExecuteReplicated, "__call__", kernel)
    return kernel


def wrong(result, _):
    result[3, 5] += 0.01
    return result


def every_other(change):
    turns = itertools.count()
    return lambda result, given: result if next(turns) % 2 else change(result, given)


def methods(report):
    return {each.method: each.calls for each in report.screens}


step = jax.jit(lambda x: jnp.tanh(x @ X + X), donate_argnums=0)


def stepped(count):
    x = jax.device_put(X)
    for _ in range(count):
        x = step(x)
    return np.asarray(x)


def test_sound_steps_with_donated_buffers_are_screened_and_give_the_same():
    with ulprit.check(quiet=True) as report:
        result = stepped(200)
    assert report.verdict == "rounding" and report.coverage.full == 1 and not report.coverage.unchecked
    assert 5 < methods(report)["repeat"] < 20 and methods(report)["between"] > 170
    assert np.array_equal(result, stepped(200))
    assert "could have gone unseen" in str(report)


@pytest.mark.parametrize("sound_steps", [3, 90])
@pytest.mark.parametrize("options", [{}, {"budget": 1000}])
@pytest.mark.parametrize("fault", [lambda: wrong, lambda: every_other(wrong)], ids=["always", "alternating"])
def test_a_fault_that_begins_late_is_found_within_100_calls(kernel, fault, sound_steps, options):
    with ulprit.check(quiet=True, diagnose=0, **options) as report:
        stepped(sound_steps)
        kernel.change = fault()
        stepped(100)
    assert report.verdict == "bug"


def test_a_special_function_takes_its_turns_under_a_budget_as_one_signature():
    with ulprit.check(quiet=True, budget=1000):
        for _ in range(5):
            jax.scipy.special.gammaln(X + 2)
        assert len(frontend().sessions.budget._turns) == 1


def test_a_fault_that_only_larger_values_set_off_is_found(kernel):
    kernel.change = lambda result, given: wrong(result, given) if given.max() > 20 else result
    with ulprit.check(quiet=True, diagnose=0) as report:
        for scale in [1] * 5 + [100] * 40:
            step(jax.device_put(X * scale))
    assert report.verdict == "bug"


def test_a_lawful_variation_raises_no_alarm_and_hides_no_later_fault(kernel):
    kernel.change = every_other(lambda result, _: np.nextafter(result, np.float32(2)))
    with ulprit.check(quiet=True, diagnose=0) as report:
        stepped(400)
        assert report.verdict == "rounding" and report.coverage.full < 6
        kernel.change = wrong
        stepped(100)
    assert report.verdict == "bug"


def test_calls_are_unchecked_while_the_host_has_no_time_for_a_suspicion(monkeypatch):
    monkeypatch.setattr(course, "REPEATS_PERCENT", 1e-9)
    with ulprit.check(quiet=True) as report:
        for scale in [1, 100, *[100] * 40, *[1e4] * 100]:
            step(jax.device_put(X * np.float32(scale)))
    assert report.coverage.skipped > 60


def test_a_function_with_a_callback_is_not_repeated():
    seen = []
    noting = jax.jit(lambda x: (jax.debug.callback(seen.append, x[0, 0]), x + 1)[1])
    with ulprit.check(quiet=True):
        for _ in range(50):
            noting(X)
    jax.effects_barrier()
    assert len(seen) == 50


@pytest.mark.parametrize(
    "function",
    [
        lambda: jax.random.split(jax.random.key(0)),
        lambda: jnp.asarray(X) * 2.5 + 1,
        lambda: jnp.fft.fft(jnp.asarray(X)),
        lambda: jnp.asarray(X).astype(jnp.bfloat16).sum().astype(jnp.float8_e4m3fn),
        lambda: jnp.asarray(X[:0]) * 2,
        lambda: jnp.log(jnp.asarray(X)).argmax(0) > 3,
    ],
)
def test_every_kind_of_array_can_be_screened(function):
    with ulprit.check(quiet=True) as report:
        for _ in range(100):
            function()
    assert not report.findings and not report.coverage.unchecked and methods(report)["between"] > 80


@pytest.mark.parametrize(
    ("first", "second", "least", "most"),
    [
        ([1, np.nan, np.inf], [1, np.nan, np.inf], 0, 0),
        ([1, 1e-40], [1, 0], 1e-45, 1e-30),
        ([2, -0.0], [2, 0.0], 1e-45, 1e-30),
        ([4, 2], [4, 1], 0.25, 0.25),
        ([4, np.nan], [4, 1], 1e30, np.inf),
    ],
)
def test_a_gap_is_zero_only_for_the_same_bits(first, second, least, most):
    with jax.debug_nans(True), jax.numpy_dtype_promotion("strict"):
        assert least <= resident._gap(np.float32(first), np.float32(second)) <= most


def test_a_job_of_several_processes_repeats_nothing(kernel, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    executions, function = [], jax.jit(lambda x: jnp.sin(x) + 1)
    kernel.change = lambda result, _: executions.append(1) or result
    with ulprit.check(quiet=True) as report:
        for _ in range(5):
            function(X)
    assert len(executions) == 5 and not report.coverage.screened


def test_one_call_of_nan_does_not_replace_the_known_answer(kernel):
    function = jax.jit(lambda x: jnp.tanh(x * x + x))
    with ulprit.check(quiet=True, diagnose=0) as report:
        function(X), function(X * np.nan)
        kernel.change = lambda result, _: result * np.float32(1.25)
        for _ in range(100):
            function(X)
    assert report.verdict == "bug"
