"""Faults that are planted in XLA's lowering, on a simulated plug-in, read like PyTorch's."""

import subprocess
import sys
import textwrap
from functools import partial

import numpy as np
import pytest
import torch
from running import report_in, run, write

import ulprit
from ulprit.errors import NoJudgement, UsageError
from ulprit.judging.judge import Judge

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from ulprit.frontends.jax.executable import Executable  # noqa: E402
from ulprit.frontends.jax.values import to_numpy  # noqa: E402

PLUGIN = """
    import jax.numpy as jnp
    from jax import lax
    from jax.interpreters import mlir

    def product(a, b, **_):
        terms = a[:, :, None] * b
        return (terms[:, :-1] if a.shape[1] > 40 else terms).sum(1)

    def tanh(x, **_):
        return (2 * lax.logistic(2 * x) - 1) * (1.01 if x.shape[-1] >= 24 else 1)

    for primitive, faulty in ((lax.dot_general_p, product), (lax.tanh_p, tanh)):
        mlir.register_lowering(primitive, mlir.lower_fun(faulty, multiple_results=False), platform="cpu")
"""
START = (
    "import jax, jax.numpy as jnp, numpy as np\nx = np.random.default_rng(0).standard_normal((50, 50), np.float32)\n"
)


def diagnosed(folder, line, plugin=PLUGIN):
    write(folder, plugin, "card.py")
    result = run(folder, "--import", "card", write(folder, START + line), diagnose=200)
    [finding] = report_in(folder)["findings"]
    assert finding["diagnosis"]["repro"]["reproduces"] and finding["diagnosis"]["picture"], result.stderr
    assert "REAL VALUES" not in finding["diagnosis"]["repro"]["script"]
    return finding


@pytest.mark.slow
def test_a_repro_that_there_was_no_time_to_try_does_not_rely_on_the_same_kernel(tmp_path):
    write(tmp_path, PLUGIN, "card.py")
    program = write(tmp_path, START + "jax.jit(lambda x: jnp.tanh(x * 2) + 1)(x)")
    run(tmp_path, "--import", "card", program, diagnose=0.01)
    repro = report_in(tmp_path)["findings"][0]["diagnosis"]["repro"]
    assert repro["reproduces"] and "disable_jit" not in repro["script"]


@pytest.mark.slow
def test_a_long_function_is_narrowed_down_without_a_verdict_on_each_part(tmp_path):
    counting = (
        "from ulprit.judging.judge import Judge\nof_graph = Judge.of_graph\n"
        "Judge.of_graph = lambda *args: (len(args[1].graph.nodes) > 1 and print('judged'), of_graph(*args))[1]\n"
    )
    line = "jax.jit(lambda x: sum(jnp.sin(x * at) for at in range(20)) + jnp.tanh(x))(x)"
    write(tmp_path, PLUGIN, "card.py")
    result = run(tmp_path, "--import", "card", write(tmp_path, START + counting + line), diagnose=200)
    assert [each["op"] for each in report_in(tmp_path)["findings"][0]["graph"]] == ["tanh"]
    assert result.stdout.count("judged") == 1


@pytest.mark.slow
@pytest.mark.parametrize("powers", ["np.int32(6)", "np.full((3, 1), 6, np.int32)"])
def test_an_integer_that_is_no_index_follows_no_size(tmp_path, powers):
    plugin = """
        import jax.numpy as jnp
        from jax import lax
        from jax.interpreters import mlir

        def power(x, n):
            return jnp.exp(n * jnp.log(x)) * jnp.where(n == 6, 1.01, 1)

        mlir.register_lowering(lax.pow_p, mlir.lower_fun(power, multiple_results=False), platform="cpu")
    """
    finding = diagnosed(tmp_path, f"jax.lax.pow(abs(x[:3, :9]) + 1, {powers})", plugin)
    assert "right up to" not in str(finding["triggers"]) and "right up to" not in str(finding["diagnosis"]["notes"])


@pytest.mark.slow
def test_one_primitive_is_put_to_the_witness(tmp_path):
    finding = diagnosed(tmp_path, "jnp.matmul(x[:6], x[:, :5])")
    assert "wrong on small integers" in finding["evidence"][0]
    assert finding["triggers"] == ["the size of dim 1 of x0 = dim 0 of x1: right up to 40, wrong from 41"]
    assert finding["diagnosis"]["signature"].startswith("one term missing")


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "op"), [("x[:4]", "tanh"), ("x[:4] * np.float32([[0], [0], [1], [1]])", "scan")])
def test_a_fault_inside_a_loop_gets_its_op_if_the_first_turns_show_it(tmp_path, rows, op):
    loop = f"jax.lax.scan(lambda h, row: (jnp.tanh(h + row), h), 0 * x[0], jnp.sin({rows}))[0]"
    finding = diagnosed(tmp_path, f"jax.jit(lambda x: 2 * {loop})(x)")
    assert [(each["op"], each["where"]["line"]) for each in finding["graph"]] == [(op, 3)]
    assert any(each.endswith("right up to 23, wrong from 24") for each in finding["triggers"])


@pytest.mark.slow
def test_a_fault_inside_a_loop_that_draws_random_numbers_gets_its_op(tmp_path):
    step = "lambda h, key: (jnp.tanh(h) * jax.random.bernoulli(key, 0.9, h.shape), None)"
    loop = f"jax.jit(lambda x, key: jax.lax.scan({step}, x, jax.random.split(key, 3))[0])"
    finding = diagnosed(tmp_path, f"{loop}(1 + abs(x[0]), jax.random.key(0))")
    assert [each["op"] for each in finding["graph"]] == ["tanh"]
    assert any(each.endswith("right up to 23, wrong from 24") for each in finding["triggers"])


@pytest.mark.slow
def test_one_op_is_named_whose_fault_only_its_own_rule_shows(tmp_path):
    plugin = """
        from jax.interpreters import mlir
        from jax import lax

        def product(a, b, **_):
            return ((a[:, :, None].astype("float32") * b).sum(1) * 1.05).astype(a.dtype)

        mlir.register_lowering(lax.dot_general_p, mlir.lower_fun(product, multiple_results=False), platform="cpu")
    """
    layers = "(lambda y: y + jax.nn.relu(y @ w))(x + jax.nn.relu(x @ w))"
    inputs = "jnp.bfloat16(x[:8, :16]), jnp.bfloat16(x[:16, 16:32] / 4)"
    finding = diagnosed(tmp_path, f"jax.jit(lambda x, w: {layers})({inputs})", plugin)
    assert [each["op"] for each in finding["graph"]] == ["dot_general"]


@pytest.mark.slow
def test_a_fault_inside_a_solve_gets_its_op_and_a_repro_that_passes_without_it(tmp_path):
    plugin = """
        from jax import lax
        from jax.interpreters import mlir

        def solve(a, b, **_):
            return b

        mlir.register_lowering(lax.linalg.triangular_solve_p, mlir.lower_fun(solve, False), platform="cpu")
    """
    finding = diagnosed(tmp_path, "jnp.linalg.solve(x[:6, :6], x[:6, :3])", plugin)
    assert [each["op"] for each in finding["graph"]] == ["triangular_solve"]
    write(tmp_path, "", "card.py")
    assert (
        subprocess.run(
            [sys.executable, "-"], input=finding["diagnosis"]["repro"]["script"], text=True, cwd=tmp_path
        ).returncode
        == 0
    )


@pytest.mark.slow
def test_a_fault_in_a_loops_condition_gets_its_op(tmp_path):
    loop = "jax.lax.while_loop(lambda s: jnp.tanh(s[0]).max() > 0.5, lambda s: (s[0] * 0.997, s[1] + 1), (x, 0))[1]"
    finding = diagnosed(tmp_path, f"jax.jit(lambda x: {loop})(np.tanh(x[0]) * 0.6)")
    assert [each["op"] for each in finding["graph"]] == ["tanh"]


@pytest.mark.slow
def test_a_while_loop_is_not_run_again_in_the_programs_own_process(tmp_path):
    step = "lambda v: v + lax.cond(v.min() > 1010, jnp.tanh, jnp.ones_like, v)"
    loop = f"jax.jit(lambda x: lax.while_loop(lambda v: v.min() < 1016, {step}, x))(x[0] + 1000)"
    run(tmp_path, write(tmp_path, textwrap.dedent(PLUGIN) + START + loop), diagnose=200)  # in 16 bits it would stall
    [finding] = report_in(tmp_path)["findings"]
    assert finding["verdict"] == "bug" and "might never end" in str(finding["diagnosis"]["notes"])


@pytest.mark.slow
def test_without_experiments_a_finding_lists_all_of_its_ops(tmp_path):
    run(tmp_path, write(tmp_path, textwrap.dedent(PLUGIN) + START + "jax.jit(lambda x: lax.tanh(-x))(x)"))
    [finding] = report_in(tmp_path)["findings"]
    assert [each["op"] for each in finding["graph"]] == ["neg", "tanh"]
    assert "not narrowed down" in finding["diagnosis"]["notes"][-1]


X = np.random.default_rng(0).standard_normal((12, 6), np.float32)
FUNCTIONS = {
    "moving": lambda x: jnp.pad(x.T.reshape(-1, 2)[:, 0], 1).at[jnp.array([1, 1])].add(x[0, :2]),
    "scan": lambda x: lax.scan(lambda state, row: (jnp.tanh(state + row), state), x[0], x, reverse=True)[1],
    "while": lambda x: lax.while_loop(lambda y: abs(y).max() > 1, lambda y: y * 0.7, x),
    "cond": lambda x: lax.cond(x.sum() > 0, lambda y: lax.fori_loop(0, 2, lambda _, z: z * z, y), jnp.cos, x),
    "gradient": jax.grad(lambda x: jax.nn.logsumexp(jnp.sort(x) @ x.T)),
    "pooling": jax.grad(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 2), "SAME").sum()),
    "random": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    "solve": lambda x: jnp.linalg.cholesky(x.T @ x),
}


@pytest.mark.slow
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_its_source_computes_what_the_function_does(function):
    jaxpr = jax.make_jaxpr(function)(X)
    whole, inputs = Executable("", jaxpr, [X], None), [to_numpy(X, jaxpr.in_avals[0])]
    listing, given = whole.part(range(len(whole.statements(inputs))), inputs)
    np.testing.assert_allclose(listing.run(given, "cpu")[-1], function(X), rtol=1e-5, atol=1e-6)


def test_its_source_follows_other_sizes_and_dtypes():
    def function(x):
        return (x.reshape(-1, 2) * jnp.ones(2)).sum(-1)

    whole = Executable("", jax.make_jaxpr(function)(X), [X], None)
    listing, _ = whole.part(range(len(whole.statements([X]))), [X])
    [result] = listing.run([X[:5].astype(np.float64)], "cpu")
    np.testing.assert_allclose(result, X[:5].astype(np.float64).reshape(-1, 2).sum(-1), rtol=1e-15)


@pytest.mark.parametrize(("name", "op"), [("scan", "tanh"), ("while", "mul"), ("cond", "mul")])
def test_unrolled_it_has_the_ops_of_its_bodies(name, op):
    whole = Executable("", jax.make_jaxpr(FUNCTIONS[name])(X), [X], None).unrolled()
    ops = [each.op for each in whole.statements([abs(X)])]
    listing, given = whole.part(range(len(ops)), [abs(X)])
    assert op in ops and not {"scan", "while", "cond"} & set(ops) and listing.run(given, "cpu")


def test_an_unrolled_scan_gives_its_carry_although_a_sum_uses_it():
    def scanned(x):
        return lax.scan(lambda h, _: (h := jnp.tanh(h), h.mean()), x, length=4)

    whole = Executable("", jax.make_jaxpr(scanned)(X), [X], None).unrolled()
    listing, given = whole.part(range(len(whole.statements([X]))), [X])
    assert X.shape in [each.shape for each in listing.run(given, "cpu")]


@pytest.mark.slow
def test_taking_a_function_apart_gives_an_endless_loop_up():
    endless = jax.make_jaxpr(lambda x: lax.map(partial(lax.while_loop, lambda y: y == y, jnp.sin), x))(X[0])
    with pytest.raises(NoJudgement, match="does not end"):
        Executable("", endless, [X[0]], None).statements([X[0]])


def test_what_follows_a_loop_gets_its_results():
    halved = jax.vmap(partial(lax.while_loop, lambda y: abs(y) > 0.1, lambda y: y / 2))
    whole = Executable("", jax.make_jaxpr(lambda x: jnp.tanh(halved(x)))(X[0]), [X[0]], None)
    assert np.array_equal(whole.part([len(whole.statements([X[0]])) - 1], [X[0]])[1], [halved(X[0])])


@pytest.mark.parametrize("returned", [lambda i, x: (i, x), lambda i, x: (x, i < 50)])
def test_a_loop_may_run_on_to_its_limit_where_float64_converges(returned):
    def root(a):
        def goes_on(state):
            return (abs(state[1] ** 2 - a).max() > 1e-9) & (state[0] < 50)

        return returned(*lax.while_loop(goes_on, lambda state: (state[0] + 1, (state[1] + a / state[1]) / 2), (0, a)))

    a = abs(X[0]) + 1
    ran = Executable("", jax.make_jaxpr(root)(a), [a], None).ran([a], list(map(np.array, jax.jit(root)(a))), "cpu")
    assert Judge().of_graph(ran).judgement.verdict != "bug"


@pytest.mark.parametrize(("change", "verdict"), [(0, "rounding"), pytest.param(0.01, "bug", marks=pytest.mark.slow)])
def test_a_loop_that_runs_to_convergence_is_judged(change, verdict):
    def solve(x):
        def step(pair):
            return pair[1], 0.5 * jnp.cos(pair[1]) + x

        return lax.while_loop(lambda pair: abs(pair[0] - pair[1]).max() > 1e-5, step, (x, x + 1))[1]

    result = np.array(jax.jit(solve)(X))
    result[-1] += change
    ran = Executable("", jax.make_jaxpr(solve)(X), [X], None).ran([X], [result], "cpu")
    assert Judge().of_graph(ran).judgement.verdict == verdict


def test_gradients_need_one_framework():
    x = torch.randn(4)
    for kernel, reference, given in [(jnp.tanh, torch.tanh, X), (torch.tanh, jnp.tanh, x), (torch.tanh, np.tanh, x)]:
        with pytest.raises(UsageError, match="both in PyTorch"):
            ulprit.verify(kernel, reference, (jnp.asarray(given) if given is X else x,), gradients=True, quiet=True)


def test_a_solve_is_written_out_with_its_solver():
    a = X.T @ X
    whole = Executable("", jax.make_jaxpr(jnp.linalg.solve)(a, X[0]), [a, X[0]], None)
    assert "triangular_solve" in [each.op for each in whole.statements([a, X[0]])] and not whole.left_out([a, X[0]])


def test_written_out_whole_it_has_the_functions_results_in_their_order():
    def function(x):
        first = jnp.sin(x)
        return 2.0, x, jnp.cos(first), first

    whole = Executable("", jax.make_jaxpr(function)(X), [X], None)
    listing, given = whole.part(range(2), [X])
    for own, true in zip(listing.run(given, "cpu"), function(X), strict=True):
        np.testing.assert_allclose(own, true, rtol=1e-6)


def test_no_experiment_is_made_on_what_is_left_of_a_function(monkeypatch):
    def function(x):
        return -jax.vmap(partial(lax.while_loop, lambda y: abs(y) > 0.1, lambda y: y / 2))(x)

    monkeypatch.setattr("ulprit.frontends.jax.watcher.judged_among", lambda results: [2 * np.array(results[0])])
    with ulprit.check(quiet=True) as report:
        jax.jit(function)(X[0])
    [finding] = report.findings
    assert finding.diagnosis.rate is None and finding.script is None
    assert "while cannot be written out" in finding.diagnosis.notes[0]
