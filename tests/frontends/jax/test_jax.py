import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from checking import checked

import ulprit
from ulprit.commands.verify.assertion import complaint
from ulprit.judging.jitter.evaluation import Jitter
from ulprit.judging.jitter.runs import ParameterKind, Probe
from ulprit.judging.judge import Judge
from ulprit.numerics.noise import Model
from ulprit.verdicts import Cause, Kind, Problem, Verdict

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from ulprit.frontends.jax.executable import Executable  # noqa: E402
from ulprit.frontends.jax.translation import graph_of  # noqa: E402
from ulprit.frontends.jax.watcher import frontend  # noqa: E402

DRAWS = np.random.default_rng(0)
X, IMAGES = DRAWS.standard_normal((12, 12), np.float32), DRAWS.standard_normal((2, 4, 9, 9), np.float32)
ROWS = np.array([3, 0, 3, 11, 40, -2])


def pooled(x):
    peaks = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")
    return lax.reduce_window(peaks, 0.0, lax.add, (1, 1, 2, 2), (1, 1, 1, 1), "VALID")


DIFFERENTIABLE = {
    "activations": lambda x: jax.nn.gelu(x) + jax.nn.softplus(x) * jax.nn.log_softmax(40 * x) - jax.nn.silu(x),
    "functions": lambda x: jnp.sin(x) * jnp.arctan2(x, 2) + jnp.abs(x) ** 1.5 + lax.erf(x) + jnp.expm1(x) % 3,
    "indexing": lambda x: x.at[ROWS].add(x[ROWS[:1]]).at[ROWS[1:4], 2].set(1)[ROWS] + jnp.take(x, ROWS % 12, 1).T,
    "vmap": lambda x: jax.vmap(lambda row, at: row[at] * lax.dynamic_slice(row, (at,), (3,)))(x, jnp.arange(12)),
    "moving": lambda x: jnp.pad(jnp.roll(x, 2, 0)[::-2], 1, "reflect").cumsum(1) + jnp.tril(x).mean(),
    "scan": lambda x: lax.scan(lambda state, row: (jnp.tanh(state @ x + row), state), x[0], x, reverse=True)[1],
    "cond": lambda x: lax.cond(x.sum() > 0, jnp.exp, jnp.cos, lax.fori_loop(0, 3, lambda _, y: y * 0.9, x)),
    "sorting": lambda x: jnp.sort(x)[:, :3] + lax.top_k(x, 3)[0] + x.argmax(1)[:, None] + x.var(),
    "convolution": lambda x: pooled(
        lax.conv_general_dilated(x[0, 0] * IMAGES, x[:6].reshape(4, 2, 3, 3), (2, 1), "SAME", feature_group_count=2)
    ),
    "solve": lambda x: jnp.linalg.solve(x, x.T) + jnp.linalg.cholesky(x @ x.T + jnp.eye(12)),
    "fft": lambda x: jnp.fft.irfft(jnp.fft.rfft(x) ** 2),
    "random": lambda x: (
        x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape) + jax.random.normal(jax.random.key(1), x.shape)
    ),
    "bfloat16": lambda x: jax.nn.softmax(x.astype(jnp.bfloat16) @ x.astype(jnp.bfloat16)).astype(jnp.float32),
}


@pytest.mark.slow
@pytest.mark.parametrize("function", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
def test_sound_functions_and_their_gradients_pass(function):
    def program():
        jax.jit(function)(X)
        jax.jit(jax.grad(lambda x: jnp.sin(function(x)).sum()))(X)

    report = checked(program)
    assert not report.findings and report.coverage.checked >= 2, str(report)


@pytest.mark.parametrize("function", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
def test_their_references_notice_one_wrong_element(function):
    result = np.array(jax.jit(function)(X))
    result.flat[np.argmax(np.abs(result))] *= 2
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(result, function, (jnp.asarray(X),))


def test_eager_primitives_are_seen_even_if_they_have_run_before():
    x = jnp.asarray(X)
    jnp.exp(x) @ x
    report = checked(lambda: [jnp.exp(x) @ x for _ in range(3)])
    assert not report.findings and report.coverage.checked == 6


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_transformers_training_step_passes_and_keeps_its_bits(dtype):
    def loss(weights, tokens):
        x = weights["table"][tokens[:, :-1]]
        for block in weights["blocks"]:
            q, k, v = (jax.nn.standardize(x) @ each for each in block[:3])
            heads = jax.nn.dot_product_attention(*(each.reshape(4, 16, 2, 16) for each in (q, k, v)), is_causal=True)
            x = x + jax.nn.gelu(heads.reshape(x.shape) @ block[3]) @ block[4]
        chances = jax.nn.log_softmax(x @ weights["table"].T)
        return -jnp.take_along_axis(chances, tokens[:, 1:, None], -1).mean()

    def update(weights, tokens):
        return jax.tree.map(
            lambda w, g: w - 0.01 * g / (jnp.sqrt(g * g) + 1e-3), weights, jax.grad(loss)(weights, tokens)
        )

    def train():
        draws = np.random.default_rng(0)
        weights = {"table": draws.normal(0, 0.3, (50, 32)), "blocks": list(draws.normal(0, 0.2, (2, 5, 32, 32)))}
        weights, step = jax.tree.map(lambda each: jnp.asarray(each, dtype), weights), jax.jit(update, donate_argnums=0)
        for _ in range(2):
            weights = step(weights, draws.integers(50, size=(4, 17)))
        return np.array(weights["table"])

    with ulprit.check(quiet=True) as report:
        table = train()
    assert not report.findings and np.array_equal(table, train()), str(report)


@pytest.mark.slow
def test_special_functions_are_held_to_their_definitions(monkeypatch):
    def program():
        for name in ("ndtr", "log_ndtr", "erfc", "expit", "i0e", "gammaln", "digamma", "exp1", "gamma"):
            getattr(jax.scipy.special, name)(3 * np.abs(X))

    report = checked(program)
    assert report.verdict != "bug" and not report.coverage.unchecked, str(report)
    monkeypatch.setattr("jax._src.scipy.special.lax.bessel_i0e", lax.bessel_i1e)
    assert [each.op for each in checked(jax.scipy.special.i0e, X).findings] == ["jax.scipy.special.i0e"]


@pytest.mark.slow
def test_verify_takes_jax_functions():
    def softmax(x):
        return jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True)

    x = jnp.asarray(X)
    assert (
        ulprit.verify(jax.jit(jax.nn.softmax), jax.nn.softmax, (x,), gradients=True, quiet=True).verdict == "rounding"
    )
    assert ulprit.verify(softmax, jax.nn.softmax, (x,), quiet=True).findings[0].triggers == ["large values"]


@pytest.mark.slow
@pytest.mark.skipif(not jax.__version__.startswith("0.10."), reason="this bug of XLA's is confirmed on JAX 0.10")
def test_a_real_fault_gets_its_rows_and_a_repro_without_pytorch(tmp_path):
    from scoreboard.reported import FOLDER

    (tmp_path / "torch.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "ulprit", "run", "--diagnose=90", FOLDER / "jax_vmap_matvec_norm.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "fails in a fresh process too" in done.stderr, done.stderr
    assert re.search("right up to 32768, wrong (from|at) 32769", done.stderr)
    assert "of 40000" in done.stderr and "dot_general at" in done.stderr and "REAL VALUES" not in done.stderr


def test_a_function_that_is_jitted_anew_is_seen_although_it_has_run():
    def square(x):
        return x * x

    x = jnp.ones(8)
    jax.jit(square)(x)
    with ulprit.check(quiet=True) as report:
        jax.jit(square)(x)
    assert report.coverage.checked == 1


@pytest.mark.parametrize("name", ["sinh", "cosh", "lgamma", "exp2", "erfc"])
def test_a_function_that_xla_expands_into_a_formula_is_no_bug(name):
    x = np.linspace(0.1, 88, 4000, dtype=np.float32)
    assert checked(getattr(lax, name), x).verdict in ("rounding", "imprecise")


def test_one_primitive_is_judged_by_its_rule():
    report = checked(lambda: [jnp.exp(X), jnp.matmul(X, X), lax.reduce_sum(X, (0,)), lax.max(X + 0j, X.T + 1j)])
    assert not report.findings and report.coverage.references["rule"] == 3


@pytest.mark.parametrize("function", [lambda m, r: m / r / r, lambda m, r: m / (r / m)])
def test_divisions_that_xla_joins_are_no_bug(function):
    m, r = jnp.full(8, 3000, jnp.float16), jnp.linspace(260, 400, 8, dtype=jnp.float16)
    with ulprit.check(quiet=True, diagnose=0) as report:
        jax.jit(function)(m, r)
    assert [(each.verdict, each.cause) for each in report.findings] in ([], [("imprecise", "intermediate-overflow")])


def test_mutable_arrays_and_integers_of_four_bits_are_unchecked_by_name():
    with ulprit.check(quiet=True) as report:
        array = jax.new_ref(jnp.ones((5, 3)))
        array[...] += 1
        assert array[0].astype(jnp.int4).tolist() == [2] * 3
    assert {each.kind for each in report.findings} == {"no-reference"}
    assert "mutable array" in str(report) and "int4" in str(report)


def test_a_truncated_normal_draw_is_judged():
    with ulprit.check(quiet=True) as report:
        jax.random.truncated_normal(jax.random.key(0), -2, 2, (40,))
    assert report.verdict == "rounding" and not report.findings


@pytest.mark.parametrize("beside", [lambda m, r: m / 300.0 / r, lambda m, r: (1 / r) * (1 / r)])
@pytest.mark.parametrize(("dtype", "m", "r"), [("float16", 3000, 260), ("float32", 1e30, 1e20)])
def test_joined_divisions_are_no_bug_beside_other_liberties(beside, dtype, m, r):
    with ulprit.check(quiet=True, diagnose=0) as report:
        jax.jit(lambda m, r: (m / r / r, beside(m, r)))(np.full(8, m, dtype), np.linspace(r, 1.5 * r, 8, dtype=dtype))
    assert report.verdict != "bug" and not report.own_failures


def by_hand(function, result, *inputs):
    """The verdict on a result that a simulated compiler has given."""
    executable = Executable("", jax.make_jaxpr(function)(*inputs), inputs, None)
    return Judge().of_graph(executable.ran(inputs, [result], "cpu")).judgement


@pytest.mark.parametrize("divisor", [48000, 60000])
def test_a_reciprocal_that_float16_cannot_hold_is_named_only_if_it_gives_the_result(divisor):
    x = np.linspace(7500, 30000, 256, dtype=np.float16)
    result = x * np.float16(1 / float(np.float16(divisor)))
    [problem] = by_hand(lambda a: a / divisor, result, x).problems
    assert problem.verdict == "imprecise" and "reciprocal" in problem.summary
    for factor in (1.02, 0, np.nan):
        wrong = np.where(np.arange(256) == 7, result * factor, result)
        assert by_hand(lambda a: a / divisor, wrong, x).verdict == "bug"


LARGE = np.random.default_rng(0).uniform(15000, 60000, (16, 64)).astype(np.float16)
REGROUPED = {
    "by a row's largest": (lambda a: a / a.max(1, keepdims=True), [LARGE]),
    "by a constant vector": (lambda a: a / np.linspace(40000, 60000, 64).astype(np.float16), [LARGE]),
    "by a broadcast": (lambda a, b: a / jnp.broadcast_to(b, a.shape), [LARGE, LARGE[0]]),
    "through other ops": (lambda a, b: a / abs(jnp.full_like(a, b)), [LARGE, np.float16(59000)]),
    "into a loop": (lambda a: lax.map(lambda row: row / np.full(64, 59000, np.float16), a), [LARGE]),
    "constants apart": (lambda a, b: a / b / 0.0457 / 0.000152, [np.float16([0.019, 0.03]), np.float16(3820)]),
    "a constant within": (lambda a, b: (b / a) / (a / 5.53e13), [np.float32([4e-17, 5e-17]), np.float32([3e-28] * 2)]),
    "across a division": (lambda a: 0.00104 / (372 / a), [np.float16([38.8, 50, 60])]),
    "a lost epsilon": (lambda a: jnp.log(1 - a + 1e-10), [np.float32([0.5, 1])]),
    "lost across a move": (lambda a: jnp.log((1 - a)[:, None] + 1e-10), [np.float32([0.5, 1])]),
    "joined across a move": (lambda a: (a * 256).reshape(2, 1) * 256, [np.float16([0.1, 0.2])]),
    "one of two divisors": (lambda a, b: a / 3e38 - a / abs(b), [np.float32([1e38, 2e38]), np.float32([2e38, 3e38])]),
    "a sampler": (lambda key: jax.random.logistic(key, (40, 30), jnp.float16), [jax.random.key(0)]),
    "beside flushing": (lambda a, b: (a / 3e38, b * 2 + b), [np.float32([1e38]), np.float32([1e-40])]),
    "only constants": (lambda a, b: (a * 1e-20 * 1e-20, a * b * b), [np.float32([1e30, 2e30]), np.float32(1e-20)]),
}


@pytest.mark.parametrize(("function", "inputs"), REGROUPED.values(), ids=REGROUPED)
def test_what_xla_regroups_is_no_bug(function, inputs):
    assert checked(jax.jit(function), *inputs).verdict in ("exact", "rounding", "imprecise")


@pytest.mark.parametrize(("dtype", "large", "beyond"), [("float32", 300, 89), ("float16", 130, 12)])
def test_infinity_over_infinity_is_no_bug_and_hides_no_fault_beside_it(dtype, large, beyond):
    a, b = np.array([[large, 1, 2, 3], [beyond, 2, 1, 1]], dtype)
    with np.errstate(all="ignore"):
        result = np.exp(a) / np.exp(b)
    assert by_hand(lambda a, b: jnp.exp(a) / jnp.exp(b), result, a, b).verdict == "unchecked"
    result[2] *= 1.1
    assert by_hand(lambda a, b: jnp.exp(a) / jnp.exp(b), result, a, b).verdict == "bug"


def test_a_complex_sigmoid_is_judged_by_its_rule_and_a_complex_atan2_is_not():
    z = (X + 1j * X.T).astype(np.complex64)
    result = np.array(jax.jit(jax.nn.silu)(z))
    assert [by_hand(jax.nn.silu, result * each, z).verdict for each in (1, 1.001)] == ["rounding", "bug"]
    assert [each.kind for each in checked(jax.jit(lambda z: lax.atan2(z, z.T)), z).findings] == ["no-reference"]


def test_a_result_that_is_all_rounding_is_named_by_its_place_in_the_tree():
    def step(x):
        noise = (x - x.mean(0)).sum(0)
        return {"weight": x * 2, "bias": 0.1 + noise / (abs(noise) + 1e-8)}

    [finding] = checked(jax.jit(step), X).findings
    assert finding.verdict == "unchecked" and "could change result['bias']" in finding.summary
    assert finding.summary.endswith("Its other results fit")


@pytest.mark.parametrize(("setting", "is_advised"), [("bfloat16", True), ("highest", False), ("float32", False)])
def test_the_highest_precision_is_advised_only_where_it_is_not_set(setting, is_advised):
    cut = Problem(Verdict.IMPRECISE, Kind.REDUCED_PRECISION, "", cause=Cause.OPERANDS)
    with jax.default_matmul_precision(setting):
        assert ("'highest' avoids it" in str(frontend().switches(cut))) == is_advised


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_sampler_has_exact_uniform_draws_so_a_wrong_temperature_shows(dtype):
    key, logits = jax.random.key(1), jnp.asarray(np.random.default_rng(0).normal(size=(64, 50)), dtype)
    tokens = [jax.random.categorical(key, logits * each) for each in (1, 1.5)]
    sound, faulty = (complaint(each, jax.random.categorical, (key, logits))[0] for each in tokens)
    assert sound in ("exact", "rounding") and faulty == "bug"


MOVES = {
    "negation": jnp.negative,
    "reversal": jnp.flip,
    "slice": lambda a: a[1:],
    "reshape": lambda a: a.reshape(2, 2),
    "device_put": lambda a: jax.device_put(a).reshape(2, 2),
    "split": lambda a: jnp.split(a, 1)[0].reshape(2, 2),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_constants_may_be_joined_across_a_move_or_not(move):
    def added(a):
        return (1 - move(a) + 1e-10) / (move(1 - a) + 1e-10)

    def multiplied(a):
        return jnp.tanh(move(a) * 256 * 256 / 1e4) + move(a * 256) * 256 / 1e4

    for function, x in ((added, np.float32([0.5, 1, 0.25, 1])), (multiplied, np.float16([0.1, 0.2, 0.3, 0.15]))):
        report = checked(jax.jit(function), x)
        assert report.verdict != "bug" and not report.own_failures
    x = np.float32([0.1, 0.2, 0.3, 0.4])
    assert by_hand(multiplied, np.array(multiplied(x)) + 0.5, x).verdict == "bug"


def test_a_forgotten_epsilon_does_not_pass_for_a_compilers_doing():
    def reference(p):
        return jnp.log(1 - p + 1e-10)

    p = jnp.linspace(0, 1, 16)
    verdict, text = complaint(jnp.log(1 - p), reference, (p,))
    assert verdict == "unchecked" and "left out" in text
    assert complaint(reference(p).at[-1].set(777), reference, (p,))[0] == "bug"


def test_a_case_out_of_range_is_no_bug():
    assert checked(lax.select_n, np.int32([-1, 0, 1, 7]), X[0, :4], X[1, :4]).verdict == "exact"


def test_an_argument_of_equal_numbers_is_no_broadcast():
    a, b = np.full((2, 8), 3e38, np.float32)
    assert by_hand(lambda a, b: a / b + 0 * a, np.zeros_like(a), a, b).verdict == "bug"


def test_a_subnormal_constant_is_flushed_and_not_joined():
    x = np.linspace(1e20, 2e20, 64, dtype=np.float32)
    [problem] = by_hand(lambda a: a * 1e-40 + 0 * a, np.zeros_like(x), x).problems
    assert problem.cause == "flush-to-zero"


def test_a_reciprocal_that_overflows_is_not_taken_for_flushing():
    x = np.linspace(0.1, 0.5, 64, dtype=np.float16)
    [problem] = by_hand(lambda a: a / 1e-5, np.full_like(x, np.inf), x).problems
    assert (problem.verdict, problem.cause) == ("imprecise", "intermediate-overflow")


@pytest.mark.parametrize("name", ["log2", "arcsin"])
def test_what_later_releases_make_primitives_of_is_judged(name):
    x = np.linspace(0.1, 0.9, 64, dtype=np.float32)
    function = jax.vmap(lambda a: sum(jax.value_and_grad(getattr(jnp, name))(a)))
    result = np.array(jax.jit(function)(x))
    assert by_hand(function, result, x).verdict == "rounding"
    result[5] *= 1.0001
    assert by_hand(function, result, x).verdict == "bug"


@pytest.mark.parametrize("function", [jnp.transpose, partial(jnp.roll, shift=2), jnp.sort, lambda x: x.max(0)])
def test_what_only_moves_or_picks_elements_keeps_their_last_bit(function):
    result = np.array(jax.jit(function)(X))
    assert by_hand(function, result, X).verdict == "exact"
    result.view(np.int32).flat[3] ^= 1
    assert by_hand(function, result, X).verdict == "bug"


def test_handing_an_array_over_is_no_checked_call():
    report = checked(lambda: jnp.linalg.eig(jnp.asarray(X)))
    assert (report.coverage.checked, report.coverage.unchecked) == (0, 1)


def test_a_special_function_is_one_call():
    assert checked(jax.scipy.special.erf, X).coverage.calls == 1
    assert checked(jax.jit(lambda x: x + jax.scipy.special.erf(0.5)), X).coverage.calls == 1


def test_the_incomplete_beta_function_has_one_verdict_under_both_names():
    draws = np.random.default_rng(0)
    a, b, x = (draws.uniform(*ends, 64).astype(np.float32) for ends in ((50, 300), (50, 300), (0.3, 0.7)))
    verdicts = {checked(each, a, b, x).verdict for each in (lax.betainc, jax.scipy.special.betainc)}
    assert verdicts in ({"imprecise"}, {"rounding"})


SIZES = np.linspace(1, 2, 64, dtype=np.float32)
LIBERTIES = {
    "selection": (lambda a: jnp.nan_to_num(jnp.log(a) * (a > 0), nan=5.0), [X]),
    "joined divisions": (lambda a, b, c: a / b / c, [SIZES * 1e30, SIZES * 1e20, SIZES * 1e20]),
    "a reciprocal": (lambda a: a / 3e38, [SIZES * 1e38]),
    "joined scalars": (lambda a: a * 1e-20 * 1e-20, [SIZES * 1e30]),
    "flushing": (lambda a: jnp.where(a > 0, 1.0, 2.0), [SIZES * 1e-40]),
}


@pytest.mark.parametrize(("function", "inputs"), LIBERTIES.values(), ids=LIBERTIES)
def test_a_kernel_may_take_the_liberties_of_its_own_compiler_only(function, inputs):
    args = tuple(map(jnp.asarray, inputs))
    result = jax.jit(function)(*args)
    assert complaint(result, function, args)[0] == checked(jax.jit(function), *args).verdict != "bug"
    assert complaint(np.array(result), function, args)[0] == "bug"
    assert complaint(result + 7, function, args)[0] in ("bug", "unchecked")


def test_a_loops_parameter_is_one_for_all_of_its_turns():
    def relaxed(a):
        return lax.fori_loop(0, 30, lambda _, x: 0.9 * x + 0.1 * jnp.sqrt(a), a)

    census = Probe(Model())
    Jitter(graph_of(jax.make_jaxpr(relaxed)(SIZES)), [SIZES])(census)
    assert census.kinds.count(ParameterKind.CONSTANT) == 2 and len(census.kinds) == 10


GROUPS = np.random.default_rng(0).integers(0, 4, 64).astype(np.float32)


@pytest.mark.parametrize(
    ("function", "mistaken"),
    [
        (lambda x, groups: jnp.lexsort((x, groups)), lambda x, groups: np.argsort(groups, kind="stable")),
        (lambda x, groups: jnp.lexsort((jnp.exp(x), groups)), lambda x, groups: np.argsort(groups, kind="stable")),
        (lambda x, groups: jnp.argsort(groups), lambda x, groups: 63 - np.argsort(groups[::-1], kind="stable")),
        (lambda x, groups: jnp.argmax(groups), lambda x, groups: np.array(63 - np.argmax(groups[::-1]))),
        (lambda x, groups: lax.top_k(groups, 5)[1], lambda x, groups: np.argsort(groups, kind="stable")[:-6:-1]),
    ],
)
def test_later_keys_and_stability_define_the_order_of_ties(function, mistaken):
    inputs = X.ravel()[:64], GROUPS
    assert by_hand(function, np.array(jax.jit(function)(*inputs)), *inputs).verdict in ("exact", "rounding")
    assert by_hand(function, mistaken(*inputs).astype(np.int32), *inputs).verdict == "bug"


def test_ties_have_any_order_in_an_unstable_sort_and_among_rounded_keys():
    backwards = (63 - np.argsort(GROUPS[::-1], kind="stable")).astype(np.int32)
    for function in (partial(jnp.argsort, stable=False), lambda groups: jnp.argsort(jnp.exp(groups + 0.1))):
        assert by_hand(function, backwards, GROUPS).verdict != "bug"
    assert complaint(backwards, jnp.argsort, (jnp.asarray(GROUPS),))[0] != "bug"
    keys = jnp.asarray(DRAWS.standard_normal(500), jnp.bfloat16)
    assert checked(jax.jit(lambda x: jnp.argsort(jax.nn.sigmoid(x) + 3)), keys).verdict != "bug"


@pytest.mark.parametrize("function", [lambda x: 1 / x.mean(0), lambda x: jnp.arctan2(0 + x[0], -1 - x[0] ** 2)])
def test_a_sum_may_give_either_zero(function):
    x = -np.array([[1, 0, 0]], np.float32)
    for sign in (1, -1):
        result = np.array(jax.jit(function)(x)) * np.float32([1, sign, 1])
        assert by_hand(function, result, x).verdict != "bug"
        assert by_hand(function, result * np.float32([2, 1, 1]), x).verdict == "bug"


def test_a_quotient_by_a_given_zero_has_its_sign():
    x = -np.array([1, 0], np.float32)
    assert by_hand(lambda x: 2 / x + 1, np.float32([-1, np.inf]), x).verdict == "bug"


def test_a_wrong_transform_names_its_elements():
    result = np.array(jnp.fft.rfft(SIZES)) * np.float32(1.05)
    assert not by_hand(jnp.fft.rfft, result, SIZES).problems[0].measure.is_property


FORMULAS = {"sinh": [(-80, 80)], "cosh": [(-80, 80)], "betainc": [(50, 300), (50, 300), (0.3, 0.7)]}


@pytest.mark.parametrize(("name", "ranges"), FORMULAS.items())
def test_xlas_formulas_are_no_bug_inside_a_function_or_as_a_kernel(name, ranges):
    def function(*args):
        return 0.7 * getattr(lax, name)(*args)

    draws = np.random.default_rng(0)
    args = tuple(jnp.asarray(draws.uniform(*ends, 500), jnp.float32) for ends in ranges)
    result = jax.jit(function)(*args)
    assert checked(jax.jit(function), *args).verdict != "bug"
    assert complaint(result, function, args)[0] != "bug"
    assert complaint(1.01 * result, function, args)[0] == "bug"


def test_a_kernel_may_add_as_narrowly_as_xla_does():
    def summed(x):
        return jax.ops.segment_sum(x, np.zeros(x.size, int), 1)

    ones = jnp.ones(4000, jnp.bfloat16)
    assert complaint(summed(ones), summed, (ones,))[0] == checked(jax.jit(summed), ones).verdict == "unchecked"


def by_segments(x):
    return jax.ops.segment_sum(x, np.arange(len(x)) * 5 // len(x), 5)


SUMS_IN_THEIR_DTYPE = {
    "scatter": lambda x: by_segments(jnp.tanh(x)),
    "subtracted": lambda x: jnp.full((5, 8), 40, x.dtype).at[np.arange(len(x)) * 5 // len(x)].subtract(x),
    "windows": lambda x: lax.reduce_window(x * 3, 0.0, lax.add, (len(x) // 5, 1), (len(x) // 5, 1), "VALID"),
    "reduction": lambda x: lax.reduce_sum(jnp.tanh(x).T, (1,)),
}


def like_terms(groups, count, dtype):
    return jnp.asarray(np.repeat(np.random.default_rng(count).normal(size=(groups, 8)), count, 0), dtype)


@pytest.mark.parametrize("name", SUMS_IN_THEIR_DTYPE)
@pytest.mark.parametrize(
    ("groups", "count", "dtype"),
    [(5, 25, "bfloat16"), (5, 1000, "bfloat16"), (15, 70, "bfloat16"), (5, 200, "float16"), (15, 333, "float32")],
)
def test_like_terms_that_round_one_way_are_no_bug(name, groups, count, dtype):
    function, x = SUMS_IN_THEIR_DTYPE[name], like_terms(groups, count, dtype)
    assert checked(jax.jit(function), x).verdict != "bug"
    assert complaint(jax.jit(function)(x), function, (x,))[0] != "bug"


@pytest.mark.parametrize(("dtype", "share"), [("bfloat16", 0.4), ("float16", 0.05), ("float32", 1e-4)])
def test_a_drift_excuses_neither_unlike_terms_nor_more_than_it_can_give(dtype, share):
    unlike = jnp.asarray(np.random.default_rng(0).normal(size=(500, 8)), dtype)
    for x, factor in ((unlike, 1 + share), (like_terms(5, 30, dtype), 1 + 2 * share)):
        assert by_hand(by_segments, np.asarray(by_segments(x)) * np.asarray(factor, x.dtype), x).verdict == "bug"
        function = SUMS_IN_THEIR_DTYPE["scatter"]  # a rounded step comes first
        assert complaint(function(x) * jnp.asarray(factor, dtype), function, (x,))[0] == "bug"


@pytest.mark.parametrize(
    "after", [lambda x: x > 0, lambda x: x.argmax(-1), lambda x: x.astype("float32").mean(0), jax.nn.softmax]
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_scatter_of_unlike_terms_is_no_bug_after_any_step(after, dtype):
    x = jnp.asarray(np.random.default_rng(0).normal(size=(4000, 64)), dtype)
    assert checked(jax.jit(lambda x: after(by_segments(x))), x).verdict != "bug"


@pytest.mark.parametrize("after", [lax.rsqrt, jnp.reciprocal, jnp.log, lambda x: x.astype("int32"), lambda x: x > 3000])
@pytest.mark.parametrize(("dtype", "count"), [("bfloat16", 1000), ("bfloat16", 8000), ("float16", 10_000)])
def test_a_sum_that_has_stopped_growing_is_no_bug_after_any_step(after, dtype, count):
    assert checked(jax.jit(lambda x: after(by_segments(x))), jnp.ones(5 * count, dtype)).verdict != "bug"


@pytest.mark.parametrize(("ufunc", "sign"), [(np.add, 1), (np.subtract, -1)])
def test_numpy_s_at_is_a_reference_for_a_scatter(ufunc, sign):
    def reference(x):
        ufunc.at(result := np.zeros((5, 8)), np.arange(len(x)) * 5 // len(x), sign * x)
        return result

    x = jnp.asarray(np.random.default_rng(0).normal(size=(1000, 8)), "float32")
    ulprit.assert_correct(by_segments(x), reference, (x,))
    assert complaint(by_segments(x.at[0].set(0)), reference, (x,))[0] == "bug"
    for narrow in (x.astype("bfloat16"), like_terms(5, 200, "bfloat16")):
        assert complaint(by_segments(narrow), reference, (narrow,))[0] != "bug"


@pytest.mark.parametrize("count", [4, 8, 12, 15])
@pytest.mark.parametrize(("dtype", "start"), [("bfloat16", 2**8), ("float16", 2**11), ("float32", 2**24)])
def test_a_few_updates_that_are_too_small_to_show_are_no_bug(count, dtype, start):
    def updated(x, terms):
        return x.at[np.repeat(np.arange(64), count)].add(terms)

    for x, term in ((np.full(64, start), 1), (np.linspace(start, 1.9 * start, 64), 0.9)):
        args = jnp.asarray(x, dtype), jnp.full(64 * count, term, dtype)
        assert "bug" not in (checked(updated, *args).verdict, checked(jax.jit(updated), *args).verdict)
        assert complaint(updated(*args), updated, args)[0] != "bug"


@pytest.mark.parametrize("add_up", [lambda x: lax.cumsum(x, 0), lambda x: lax.reduce_sum(x, (0,))])
def test_a_lone_sum_of_like_terms_is_no_bug(add_up):
    for count in (30, 300):
        assert checked(add_up, like_terms(5, count, "bfloat16")).verdict in ("rounding", "imprecise")


@pytest.mark.parametrize("terms", [(1, -1), (0.3, -0.3), (1, -1, -1, 1), (1, 1, -2)])
def test_like_terms_of_both_signs_are_no_bug(terms):
    x = jnp.asarray(np.tile(np.repeat(terms, 500), 5), "bfloat16")
    assert checked(jax.jit(by_segments), x).verdict != "bug"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("periods", [0, 1, 3])
def test_terms_whose_signs_come_in_runs_are_no_bug(dtype, periods):
    terms = np.sin(np.linspace(0, 2 * np.pi * periods, 1000)) + 0.05 * np.random.default_rng(0).normal(size=(5, 1000))
    x = jnp.asarray((terms if periods else np.sort(terms)).ravel(), dtype)
    assert checked(jax.jit(by_segments), x).verdict != "bug"


@pytest.mark.parametrize(("dtype", "start", "count"), [("bfloat16", 256, 100), ("float16", 2048, 1000)])
def test_runs_that_are_added_to_a_large_value_are_no_bug(dtype, start, count):
    def updated(x, terms):
        return x.at[np.repeat(np.arange(5), 2 * count)].add(terms)

    for run in (np.ones(count), np.random.default_rng(0).uniform(0.5, 1, count)):
        args = jnp.full(5, start, dtype), jnp.asarray(np.tile(np.append(run, -run), 5), dtype)
        assert "bug" not in (checked(jax.jit(updated), *args).verdict, complaint(updated(*args), updated, args)[0])


def test_signs_in_any_order_have_no_drift():
    x = jnp.asarray(np.random.default_rng(0).choice([-1, 1], (1500, 8)), "bfloat16")
    assert by_hand(by_segments, -by_segments(x), x).verdict == "bug"


def test_a_sum_that_is_exact_in_any_order_has_no_drift():
    ones = jnp.ones(100, "bfloat16")
    assert by_hand(by_segments, by_segments(ones.at[0].set(0)), ones).verdict == "bug"


def test_a_scatter_by_itself_is_judged_as_in_pytorch():
    assert checked(by_segments, like_terms(5, 30, "bfloat16")).verdict == "rounding"
    [finding] = checked(by_segments, like_terms(5, 500, "bfloat16")).findings
    assert finding.verdict == "imprecise" and "accumulates in bfloat16" in finding.summary


TIMES = 1.7e9 + 7.3 * np.arange(200.0)


@pytest.mark.parametrize("reference", [jnp.diff, lambda t: np.asarray(jnp.diff(jnp.asarray(np.asarray(t))))])
def test_a_reference_in_jax_judges_float64_only_in_64_bits(reference):
    right, wrong = np.diff(TIMES), np.diff(TIMES.astype(np.float32)).astype(float)
    for result in (right, wrong):
        verdict, text = complaint(result, reference, (TIMES,))
        assert verdict == "unchecked" and "jax_enable_x64" in text
    with jax.enable_x64(True):
        assert complaint(right, reference, (TIMES,))[0] in ("exact", "rounding")
        assert complaint(wrong, reference, (TIMES,))[0] not in ("exact", "rounding")


def test_a_float32_function_may_be_given_float64_and_draw_numbers():
    def dropped(x):
        return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, x.shape), jnp.sin(100 * x), 0)

    assert complaint(dropped(X.astype(float)), dropped, (X.astype(float),))[0] == "rounding"


def test_a_reference_that_hides_a_cast_cannot_judge_float64():
    verdict, text = complaint(np.diff(TIMES), lambda t: np.diff(np.asarray(t).astype(np.float32)), (TIMES,))
    assert verdict == "unchecked" and "only float32" in text


@pytest.mark.parametrize(
    "function", [lambda x: x / n if (n := jnp.linalg.norm(x)) > 1 else x, lambda x: jnp.exp(x[x > 0])]
)
def test_a_reference_that_cannot_be_traced_is_one_step(function):
    x = jnp.asarray(X)
    assert complaint(function(x), function, (x,))[0] == "rounding"
    assert complaint(1.01 * function(x), function, (x,))[0] == "bug"


@pytest.mark.parametrize(
    "turned", [lambda a, b: lax.complex(a, -b), lambda a, b: lax.complex(a, b) * lax.complex(b, a).conj()]
)
def test_the_sign_of_a_complex_zero_is_no_bug_on_a_branch_cut(turned):
    function = jax.jit(lambda a, b: jnp.angle(turned(a, b)))
    assert checked(function, X.round(), np.maximum(X.T.round(), 0)).verdict != "bug"


@pytest.mark.parametrize(("is_cut", "verdict"), [(True, "imprecise"), (False, "bug")])
def test_one_flipped_sign_does_not_show_a_cut(is_cut, verdict):
    def step(a, b):
        product = a @ b
        return 1e3 * jnp.sign(product - edge), product

    cut = X.astype(jnp.bfloat16).astype(np.float32)
    true, coarse = X.astype(float) @ X, cut @ cut
    edge = np.where(abs(true - coarse) == abs(true - coarse).max(), (true + coarse) / 2, 99).astype(np.float32)
    results = [1e3 * np.sign(coarse - edge), coarse if is_cut else np.float32(true + 1e-3 * np.sin(99 * true))]
    ran = Executable("", jax.make_jaxpr(step)(X, X), [X, X], None).ran([X, X], results, "cpu")
    assert Judge().of_graph(ran).judgement.verdict == verdict


def test_integers_beyond_32_bits_reach_a_reference_whole():
    def embedded(table, ids):
        return table[ids % 12]

    table, ids = jnp.asarray(X), np.random.default_rng(0).integers(0, 2**40, 64)
    assert complaint(embedded(table, ids), embedded, (table, ids))[0] in ("exact", "rounding")
    assert complaint(embedded(table, jnp.asarray(ids)), embedded, (table, ids))[0] == "bug"


def test_an_accusation_says_that_its_reference_was_narrow():
    assert "narrower than float64" in complaint(np.diff(TIMES).astype(np.float32), jnp.diff, (TIMES,))[1]


def test_a_term_that_is_lost_in_16_bits_is_no_narrow_accumulator():
    draws = np.random.default_rng(0)
    a, b = (draws.standard_normal(shape).astype(jnp.bfloat16) for shape in ((4, 4096), (4096, 4)))
    lost = np.array(jnp.matmul(a[:, :-1], b[:-1]))
    assert by_hand(lambda a, b: a @ b + 1, lost + lost.dtype.type(1), a, b).verdict in ("bug", "unchecked")
    product = Executable("", jax.make_jaxpr(jnp.matmul)(a, b), [a, b], None)
    [wide] = product.run([a.astype(np.float32), b.astype(np.float32)], "cpu")
    np.testing.assert_allclose(wide, a.astype(float) @ b.astype(float), atol=1e-3)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_a_solve_is_held_as_tightly_at_any_scale(scale):
    a = np.float32(scale) * (X + 5 * np.eye(12, dtype=np.float32))
    result = np.array(jnp.linalg.solve(a, X))
    assert by_hand(jnp.linalg.solve, result, a, X).verdict == "rounding"
    assert by_hand(jnp.linalg.solve, result * np.float32(1.003), a, X).verdict == "bug"


@pytest.mark.parametrize("function", [lambda a: jnp.linalg.slogdet(a)[1], lambda a: jnp.linalg.solve(a, X)])
def test_one_large_entry_does_not_loosen_all_of_a_factorisation(function):
    a = np.float32(2 * np.eye(12) - np.eye(12, k=1) - np.eye(12, k=-1))
    a[0, 0] = 1e8
    result = np.array(function(a))
    assert by_hand(function, result, a).verdict in ("exact", "rounding")
    assert by_hand(function, np.array(result * np.float32(1.01)), a).verdict == "bug"


def test_lu_may_err_where_it_fills_in():
    draws = np.random.default_rng(0)
    for _ in range(3):
        a = draws.standard_normal((150, 150)) * 10 ** draws.uniform(-3, 3, (150, 1))
        sparse = np.float32(a * ((draws.random(a.shape) < 0.15) | np.eye(150, dtype=bool)))
        assert checked(jax.jit(lambda a: (jnp.linalg.inv(a), jax.scipy.linalg.lu(a))), sparse).verdict != "bug"


@pytest.mark.parametrize("op", [jnp.sum, lambda x: x @ x], ids=["sum", "product"])
def test_a_callback_beside_one_op_runs_once(op):
    seen = []

    @jax.jit
    def function(x):
        jax.debug.callback(seen.append, result := op(x))
        return result

    report = checked(lambda: function(X))
    jax.effects_barrier()
    assert len(seen) == 1 and report.coverage.checked == 1 and not report.findings


@pytest.mark.parametrize(("is_cut", "verdict"), [(True, "imprecise"), (False, "bug")])
def test_one_large_element_that_agrees_with_a_cut_shows_none(is_cut, verdict):
    x = X * np.float32([1000] + [1] * 11)[:, None] * np.float32([1000] + [1] * 11)
    x[0, 1:], x[1:, 0] = 0, 0
    narrow = x.astype(jnp.bfloat16).astype(np.float32)
    result = narrow @ narrow * 2
    if not is_cut:
        result[1:] = (x @ x * np.float32(2.002))[1:]
    assert by_hand(lambda a: a @ a * 2, result, x).verdict == verdict


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_infinities_in_a_reference_set_off_no_warning():
    def masked(x, mask):
        return jax.nn.softmax(jnp.where(mask, x, -jnp.inf))

    args = jnp.asarray(np.random.default_rng(0).standard_normal((8, 40), np.float32)), jnp.tri(8, 40, 5, bool)
    assert ulprit.verify(masked, masked, args, quiet=True).verdict == "rounding"
