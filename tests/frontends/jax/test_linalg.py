"""Factorisations, solves and transforms, on the rules that PyTorch's ops have."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from checking import checked

jax = pytest.importorskip("jax")
jnp, lax, linalg = jax.numpy, jax.lax, pytest.importorskip("jax.scipy.linalg")

from jax.experimental import io_callback  # noqa: E402

from ulprit.frontends.jax.executable import Executable  # noqa: E402
from ulprit.judging.judge import Judge  # noqa: E402

PASSED = ("exact", "rounding")
DRAWS = np.random.default_rng(0)
GENERAL = DRAWS.standard_normal((2, 7, 7)) + 1j * DRAWS.standard_normal((2, 7, 7))
DEFINITE = GENERAL @ GENERAL.conj().mT + np.eye(7) + GENERAL / 50  # not quite Hermitian


def verdict(function, *args, change=lambda *results: results):
    results = change(*map(np.array, jax.tree.leaves(jax.jit(function)(*args))))
    ran = Executable("", jax.make_jaxpr(function)(*args), args, None).ran(args, results, "cpu")
    return Judge().of_graph(replace(ran, again=None)).judgement.verdict


def cast(a, dtype="float32"):
    return (a if dtype.startswith("complex") else a.real).astype(dtype)


def spoiled(position, *results):
    each = results[position]
    each[np.unravel_index(np.argmax(abs(each)), each.shape)] *= 1.003
    return results


def solved(**options):
    return partial(lax.linalg.triangular_solve, **options), DEFINITE, GENERAL


CALLS = {
    "qr": (jnp.linalg.qr, GENERAL[..., :4]),
    "complete qr": (partial(jnp.linalg.qr, mode="complete"), GENERAL[..., :4]),
    "only r": (partial(jnp.linalg.qr, mode="r"), GENERAL[:, :4]),
    "only the complete r": (lambda a: lax.linalg.qr(a)[1], GENERAL[..., :4]),
    "svd": (partial(jnp.linalg.svd, full_matrices=False), GENERAL[:, :4]),
    "svdvals": (jnp.linalg.svdvals, GENERAL),
    "eigh": (jnp.linalg.eigh, GENERAL),
    "eigh of one triangle": (partial(jnp.linalg.eigh, UPLO="U", symmetrize_input=False), GENERAL),
    "eigvalsh": (jnp.linalg.eigvalsh, GENERAL),
    "cholesky": (jnp.linalg.cholesky, DEFINITE),
    "upper cholesky": (linalg.cholesky, DEFINITE),
    "lu": (lax.linalg.lu, GENERAL[..., :4]),
    "lu_factor": (linalg.lu_factor, GENERAL),
    "a vector's solve": (partial(linalg.solve_triangular, trans="C"), DEFINITE[0], GENERAL[0, 0]),
    "right solve": solved(lower=True, conjugate_a=True),
    "unit solve": solved(left_side=True, transpose_a=True, unit_diagonal=True),
    "fft": (jnp.fft.fft, GENERAL),
    "ifft2": (jnp.fft.ifft2, GENERAL),
    "rfft2": (jnp.fft.rfft2, GENERAL.real),
    "irfft2": (partial(jnp.fft.irfft2, s=(7, 13)), GENERAL),
    "cumlogsumexp": (partial(lax.cumlogsumexp, axis=1, reverse=True), GENERAL.real),
    "a solve among other steps": (lambda a, b: 2 * solved(conjugate_a=True)[0](a, b), DEFINITE, GENERAL),
}


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_both_ways(call, dtype):
    function, *args = call
    args = [cast(each, dtype if np.iscomplexobj(each) else np.finfo(dtype).dtype.name) for each in args]
    with jax.enable_x64(dtype == "float64"):
        assert verdict(function, *args) in PASSED
        for at, each in enumerate(jax.tree.leaves(jax.eval_shape(function, *args))):
            assert each.dtype.kind == "i" or verdict(function, *args, change=partial(spoiled, at)) == "bug"


@pytest.mark.parametrize("name", ["qr", "svd", "eigh", "cholesky", "lu", "fft"])
def test_hostile_matrices_are_no_bug(name):
    a, scales = DEFINITE.real, np.logspace(-6, 6, 7)
    for each in (0 * a, 0 * a + 1, -a, a > 0, a * scales * scales[:, None], a * 1e-39, a * 1e37, a[:0], a[:, :0, :0]):
        assert (name == "fft" and not each.size) or verdict(CALLS[name][0], cast(each)) != "bug"
    assert verdict(CALLS[name][0], cast(np.where(a > 9, np.nan, a))) != "bug"


def test_eager_calls_are_judged_by_rules():
    a = jnp.asarray(cast(DEFINITE))
    functions = jnp.linalg.qr, jnp.linalg.svd, jnp.linalg.eigh, jnp.linalg.cholesky, jnp.fft.rfft
    report = checked(lambda: [*(each(a) for each in functions), linalg.solve_triangular(a, a)])
    assert not report.findings and report.coverage.references["rule"] == 6, str(report)


def test_other_signs_pass_alone_and_are_not_judged_among_other_steps():
    a = cast(GENERAL)
    assert verdict(jnp.linalg.qr, a, change=lambda q, r: (-q, -r)) == "rounding"
    assert verdict(jnp.linalg.qr, a, change=lambda q, r: (-q, r)) == "bug"
    for function in (
        lambda a: jnp.linalg.qr(a)[0],
        lambda a: jnp.linalg.qr(a)[1] + a,
        lambda a: jnp.tril(jnp.linalg.svd(a)[0]),
        lambda a: jnp.linalg.eigh(a / 3),
        lambda a: (a, *jnp.linalg.eigh(a)),
        partial(lax.linalg.qr, pivoting=True),
    ):
        assert verdict(function, a) == "unchecked"


def test_nan_stands_only_for_a_failure_that_may_happen():
    a, failed = cast(DEFINITE), np.tril(np.full((2, 7, 7), np.nan, np.float32))
    assert verdict(jnp.linalg.cholesky, np.stack([a[0], -a[1]])) in PASSED
    assert verdict(jnp.linalg.cholesky, a, change=lambda _: [failed]) == "bug"
    assert verdict(jnp.linalg.svdvals, a, change=lambda values: [values * np.nan]) == "unchecked"


def test_the_bare_primitive_leaves_one_triangle_as_it_was():
    a, bare = cast(DEFINITE), lax.linalg.cholesky_p.bind
    assert verdict(bare, a) == verdict(lambda a: 2 * bare(a), a) == "rounding"


def test_a_mask_and_a_permutation_are_checked():
    a = cast(DEFINITE)
    assert verdict(jnp.linalg.cholesky, a, change=lambda low: [low + np.eye(7, k=1, dtype="f")]) == "bug"
    assert verdict(lax.linalg.lu, a, change=lambda packed, pivots, order: [packed, pivots, order[:, ::-1]]) == "bug"


@pytest.mark.parametrize("seed", range(4))
def test_equal_pivots_are_no_bug(seed):
    a = np.random.default_rng(seed).integers(2, size=(12, 12)).astype(np.float32)
    assert verdict(linalg.lu_factor, a) in PASSED and verdict(linalg.lu, a) != "bug"
    assert verdict(lambda each: lax.map(linalg.lu, each), a[None]) != "bug"


def test_equal_pivots_hide_no_fault_of_a_solve():
    assert verdict(jnp.linalg.inv, np.tri(5, dtype=np.float32), change=partial(spoiled, 0)) == "bug"


def test_a_nan_spreads_only_as_far_as_substitution_takes_it():
    a = cast(DEFINITE[0])
    a[2, 3] = np.nan
    assert verdict(lambda a, b: 2 * linalg.solve_triangular(a, b, trans=1), a, cast(GENERAL[0])) != "bug"


def test_polygamma_takes_an_order_for_each_element():
    args = np.float32([[0], [1], [2], [5]]) * np.ones(4, "f"), np.float32([0, 0.3, 2, 40]) * np.ones((4, 1), "f")
    assert verdict(lax.polygamma, *args) in PASSED
    assert verdict(lax.polygamma, *args, change=lambda y: [y[::-1]]) == "bug"


TIED, LINE = DRAWS.integers(2, size=(12, 12)).astype(np.float32), np.linspace(-1, 1, 7, dtype=np.float32)
BESIDE = {
    "tied pivots": lambda a: linalg.lu(TIED),
    "other ties": lambda a: (jnp.linalg.solve(a, LINE), lax.top_k(jnp.round(a[0]), 3)),
    "a callback that is not reached": lambda a: lax.cond(
        jnp.isnan(a).any(), lambda: io_callback(print, None, a), lambda: None
    ),
}


@pytest.mark.parametrize("beside", BESIDE.values(), ids=BESIDE)
def test_a_fault_is_found_beside(beside):
    def function(a):
        return jnp.tanh(a), beside(a)

    assert verdict(function, cast(GENERAL[0]), change=partial(spoiled, 0)) == "bug"
    assert verdict(function, cast(GENERAL[0])) != "bug"


def test_a_mask_may_be_returned_beside_a_factor():
    def function(a):
        return jnp.linalg.cholesky(a), jnp.tri(7, dtype=bool)

    assert verdict(function, cast(DEFINITE)) in PASSED
    assert verdict(function, cast(DEFINITE), change=lambda factor, mask: (factor, ~mask)) == "bug"


@pytest.mark.parametrize("seed", range(6))
def test_lu_of_a_repeated_row_or_of_nan_is_no_bug(seed):
    a = np.random.default_rng(seed).standard_normal((8, 8)).astype(np.float32)
    repeated, poisoned = a.copy(), a.copy()
    repeated[3], poisoned[2, 3] = a[2], np.nan
    assert "bug" not in (verdict(linalg.lu, repeated), verdict(linalg.lu, poisoned))


def test_pivots_of_opposite_signs_hide_no_fault_of_a_determinant():
    a = np.float32([[3, 1, 2, 0], [-3, 2, 1, 1], [1, -2, 3, 2], [3, 0, -1, 3]])
    assert verdict(jnp.linalg.det, a) in PASSED
    assert verdict(jnp.linalg.det, a, change=lambda result: [np.array(result * np.float32(1.05))]) == "bug"


def test_lu_of_nan_hides_no_fault_in_another_result():
    a, x = np.float32([[1, 2], [np.nan, 3]]), np.linspace(1, 2, 8, dtype=np.float32)

    def function(a, x):
        return jnp.linalg.inv(a), jnp.tanh(x)

    inverse, curve = map(np.array, jax.jit(function)(a, x))
    executable = Executable("", jax.make_jaxpr(function)(a, x), [a, x], None)
    assert Judge().of_graph(executable.ran([a, x], [inverse, 2 * curve], "cpu")).judgement.verdict == "bug"
