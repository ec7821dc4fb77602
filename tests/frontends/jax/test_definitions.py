"""The references of integer primitives and random bits, and subnormal numbers, which XLA flushes."""

import inspect
import re
from dataclasses import replace

import numpy as np
import pytest
from checking import checked

jax = pytest.importorskip("jax")
jnp, lax, random = jax.numpy, jax.lax, jax.random

from ulprit.frontends.jax import primitives  # noqa: E402
from ulprit.frontends.jax.executable import Executable  # noqa: E402
from ulprit.frontends.jax.traced import _role  # noqa: E402
from ulprit.frontends.jax.values import judged_among, to_numpy  # noqa: E402
from ulprit.judging.judge import Judge  # noqa: E402
from ulprit.rules import RULES  # noqa: E402

WHOLE = np.array([0, 1, -1, 7, -8, 2**31 - 1, -(2**31), 12345, 32, 31, 3], np.int32)
TINY = np.array([1e-40, -1e-40, 0, 3e-41, -0.0, 1.2e-38, 1, -2], np.float32)


def judged(jaxpr, args, results):
    inputs, executable = list(map(to_numpy, args, jaxpr.in_avals)), Executable("", jaxpr, args, None)
    return Judge().of_graph(replace(executable.ran(inputs, judged_among(results), "cpu"), again=None))


def verdicts(function, *args):
    """On XLA's results, and on the same with the last element of the first one changed."""
    jaxpr, results = jax.make_jaxpr(function)(*args), jax.tree.leaves(jax.jit(function)(*args))
    first = np.array(results[0])
    first.flat[-1] = not first.flat[-1] if first.dtype == bool else 5 + (first.flat[-1] == 5)
    return [judged(jaxpr, args, each).judgement.verdict for each in (results, [first, *results[1:]])]


def drawn(x):
    keys = random.split(random.fold_in(random.key(x[4]), 3), 5)
    last = lax.scan(lambda key, _: tuple(random.split(key)), keys[0], length=2)[1]
    widths = [jax.vmap(lambda key, own=own: random.bits(key, (3,), own))(keys) for own in ("uint8", "uint16")]
    return random.bits(keys[x[10]], (3, 3)), random.key_data(last), keys[::2], *widths


INTEGER = {
    "bit counts": lambda x: (lax.clz(x), lax.population_count(x), lax.clz(x.astype(jnp.uint8))),
    "exclusive or": lambda x: lax.reduce(x, 0, lax.bitwise_xor, (0,)),
    "own reduction": lambda x: lax.reduce(x, 0, lambda a, b: a + b + a * b, (0,)),
    "own pooling": lambda x: lax.reduce_window(x, 0, lambda a, b: a | b, (3,), (2,), "SAME"),
    "pivots": lambda x: lax.linalg.lu_pivots_to_permutation(jnp.stack([x % 11, x % 3]), 12),
    "random bits": drawn,
    "shuffle": lambda x: (random.permutation(random.PRNGKey(1), x), random.randint(random.key(2), (4,), 0, x[7])),
    "shifts": lambda x: (x << x[::-1], x >> x[::-1], lax.shift_right_logical(x, x[::-1])),
    "division": lambda x: (lax.div(x[:, None], x[None]), lax.rem(x[:, None], x[None]), x**3, abs(x), jnp.sign(x)),
}
if hasattr(lax, "mulhi"):
    INTEGER["high half"] = lambda x: (lax.mulhi(x, x[::-1]), lax.mulhi(*[x.astype(jnp.uint32)] * 2))


@pytest.mark.parametrize("function", INTEGER.values(), ids=INTEGER)
def test_integer_primitives_both_ways(function):
    assert verdicts(function, WHOLE) == ["exact", "bug"]


@pytest.mark.slow
@pytest.mark.parametrize("is_partitionable", [False, True])
def test_either_way_of_drawing_bits(is_partitionable):
    with jax.threefry_partitionable(is_partitionable), jax.enable_x64():
        wide = lambda x: (random.bits(random.key(x[4] * 2**33), (3,), "uint64"), drawn(x))  # noqa: E731
        assert verdicts(wide, WHOLE.astype(np.int64)) == ["exact", "bug"]


def test_a_wrong_key_is_a_bug():
    key = random.key(0)
    assert judged(jax.make_jaxpr(random.split)(key), [key], [random.split(random.key(1))]).judgement.verdict == "bug"


def test_what_is_taken_on_trust_does_not_pass_and_hides_no_bug():
    def noisy(x):
        return x * 2, x + random.uniform(random.key(0, impl="rbg"), x.shape)

    assert verdicts(noisy, TINY[-2:]) == ["unchecked", "bug"]
    report = checked(jax.jit(lambda: random.split(random.key(0, impl="rbg"))))
    assert "taken on trust" in str(report) and not report.coverage.checked


FLUSHED = {
    "comparison": lambda x: (x > 0, x == 0, x.astype(bool)),
    "choice": lambda x: jnp.where(x > 0, 1.0, -1.0),
    "sign": jnp.sign,
    "whole numbers": lambda x: (jnp.ceil(x), jnp.floor(x).astype(jnp.int32)),
    "extremes": lambda x: (jnp.maximum(x, 0), x[:5].argmax(), x[:5].argmin(), x[:5].max(), lax.cummax(x)),
    "order": lambda x: (jnp.argsort(x), jnp.sort(x), lax.top_k(x, 5)),
    "poles": lambda x: (jnp.log(abs(x)), 1e-30 / x, x * jnp.inf, jnp.sqrt(x)),
    "underflow": lambda x: (x * x > 0, x * 1e30),
    "casts": lambda x: (x.astype(jnp.bfloat16) > 0, x.astype(jnp.float16)),
}


@pytest.mark.parametrize("function", FLUSHED.values(), ids=FLUSHED)
def test_flushed_subnormals_are_no_bug_and_hide_none(function):
    sound, spoiled = verdicts(function, TINY)
    assert sound in ("exact", "rounding", "imprecise") and spoiled == "bug"


ODD = np.array([1, np.nan, 3, -np.nan, 0, -0.0, np.inf, 2, 2.5], np.float32)
WITH_NAN = {
    "top": lambda x: lax.top_k(x, 4),
    "search": lambda x: jnp.searchsorted(jnp.sort(x), x),
    "pooling": jax.grad(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (3,), (2,), "SAME").sum()),
}


@pytest.mark.parametrize("function", WITH_NAN.values(), ids=WITH_NAN)
def test_nan_has_its_place_in_xlas_orders(function):
    assert verdicts(function, ODD)[0] in ("exact", "rounding")


MASKED = {
    "loss": lambda x: (jax.nn.log_softmax(jnp.where(x > 0, x, -jnp.inf)) * (x > 0)).sum(keepdims=True),
    "elements": lambda x: jnp.log(x) * (x > 0),
    "einsum": lambda x: jnp.einsum("ij,ij->i", jnp.log(x).reshape(2, 3), x.reshape(2, 3) > 0),
    "einsum that keeps an infinity": lambda x: jnp.einsum("ij,ij->i", jnp.log(x).reshape(3, 2), x.reshape(3, 2) >= 0)[
        ::-1
    ],
    "guarded step": lambda x: jnp.where(jnp.isfinite((jnp.log(x) * (x > 0)).sum()), x * 0.9, x),
    "beside a NaN that stays": lambda x: (jnp.log(x) * (x > 0), jnp.log(x) * jnp.ceil(jnp.maximum(x, 0) / 9)),
}


@pytest.mark.parametrize("function", MASKED.values(), ids=MASKED)
def test_a_mask_that_xla_turns_into_a_selection_is_no_bug_and_hides_none(function):
    assert verdicts(function, np.float32([1, 2, -1, 0.5, 0, -3])) == ["unchecked", "bug"]


@pytest.mark.parametrize(("turns", "verdict"), [(100, "rounding"), (200, "unchecked")])
def test_only_a_long_scan_is_cut_short(monkeypatch, turns, verdict):
    def decayed(x):
        return jax.lax.scan(lambda carry, _: (carry * 0.99, None), x, length=turns)[0]

    monkeypatch.setattr("ulprit.judging.jitter.evaluation.LOOP_SECONDS", 0.0)
    x = np.float32([1, 2, 3])
    assert judged(jax.make_jaxpr(decayed)(x), [x], [decayed(x)]).judgement.verdict == verdict


def test_every_routine_op_has_a_rule():
    entries = [
        each for each in primitives.PRIMITIVES.values() if getattr(each, "__qualname__", "").startswith("routine.")
    ]
    names = {inspect.getclosurevars(each).nonlocals["name"] for each in entries}
    names.update(re.findall(r'(?:routine|Op\.named)\("(\w+)"', inspect.getsource(primitives)))
    assert {"exp", "asinh", "mm"} <= names <= RULES.keys()


ROLES = {
    "elementwise": [lambda x: x.astype(jnp.float16), jnp.exp, lambda x: x + x.T],
    "other": [jnp.sum, jnp.mean, lambda x: x @ x, jnp.fft.fft],
    "decision": [jnp.argmax, lambda x: lax.top_k(x, 2)],
    "fused": [lambda x: jnp.tanh(x @ x), lambda x: lax.map(jnp.exp, x), jax.jit(jax.nn.softmax)],
}


@pytest.mark.parametrize("role", ROLES)
def test_a_role_in_the_trace_comes_from_the_primitives(role):
    assert {_role(jax.make_jaxpr(each)(TINY[:4].reshape(2, 2))) for each in ROLES[role]} == {role}
