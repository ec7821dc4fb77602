"""Arrays in containers are tried like any argument, and constants need no gradient."""

from collections import namedtuple

import pytest
import torch

import ulprit
from ulprit.errors import UsageError

State = namedtuple("State", "h c")
CONTAINERS = {
    "tuple": (lambda h, c: (h, c), lambda state: state[1], "args[1][1]"),
    "named tuple": (State, lambda state: state.c, "args[1][1]"),
    "dict": (lambda h, c: {"h": h, "more": [3, None, c]}, lambda state: state["more"][2], "args[1]['more'][2]"),
}


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def verified(*args, **options):
    return ulprit.verify(*args, quiet=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("container", CONTAINERS)
def test_they_are_differentiated_guarded_and_varied(container):
    make, c_of, name = CONTAINERS[container]
    args = normal(4, 16), make(normal(4, 16, seed=1), normal(4, 16, seed=2))

    def cell(x, state, keep=torch.clone, softmax=lambda c: c.softmax(-1)):
        return x.tanh() * softmax(keep(c_of(state)))

    def overwriting(x, state):
        return cell(x, state), c_of(state).zero_()

    assert verified(cell, cell, args, gradients=True).verdict == "rounding"
    doubled = verified(lambda *own: cell(*own, keep=lambda c: 2 * c - c.detach()), cell, args, gradients=True)
    assert doubled.verdict == "bug" and f"the gradient of {name}" in doubled.findings[0].summary
    assert f"its input {name}" in verified(lambda *own: overwriting(*own)[0], cell, args).findings[0].summary
    assert (
        verified(lambda *own: cell(*own, softmax=lambda c: c.exp() / c.exp().sum(-1, True)), cell, args).verdict
        == "bug"
    )


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.1, 0.11])
def test_an_option_holds_for_each_array_in_a_list(rate):
    def step(weights, gradients, rate=0.1):
        torch._foreach_add_(weights, gradients, alpha=-rate)

    args = [normal(8), normal(3, 5)], [normal(8, seed=1), normal(3, 5, seed=1)]
    report = verified(lambda *own: step(*own, rate), step, args, inplace=[0], sizes=True)
    assert (report.verdict == "bug") == (rate != 0.1) and report.verdict != "unchecked"
    assert torch.equal(args[0][0], normal(8))
    with pytest.raises(UsageError, match=r"those are \[0, 1\]"):
        verified(step, step, args, inplace=[2])


def test_a_dict_of_jax_parameters_is_varied():
    jnp = pytest.importorskip("jax.numpy")

    def naive(p):
        return jnp.log(1 + jnp.exp(p["x"]))

    args = ({"x": jnp.asarray(normal(64).numpy())},)
    assert verified(naive, lambda p: jnp.logaddexp(p["x"], 0), args).verdict == "bug"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trained", "slope", "verdict", "note"),
    [
        ([0], 1, "rounding", "neither required nor given: the gradient of args[1]"),
        ([0], 2, "bug", ""),
        ([0, 1], 1, "bug", "only zeros as the gradient of args[1]"),
        ([], 1, "bug", "set requires_grad"),
    ],
)
def test_a_constant_needs_no_gradient(trained, slope, verdict, note):
    def kernel(x, table):
        return (slope * x - (slope - 1) * x.detach()) * table.detach()

    args = [normal(4, 16, seed=at).requires_grad_(at in trained) for at in range(2)]
    report = verified(kernel, torch.mul, args, gradients=True)
    assert report.verdict.replace("exact", "rounding") == verdict and note in str(report)


def test_a_parameter_makes_no_constant_of_the_input():
    args = normal(4, 16), torch.nn.Parameter(normal(4, 16, seed=1))
    assert verified(lambda x, w: x.detach() * w, torch.mul, args, gradients=True).verdict == "bug"


def test_a_dict_is_matched_by_its_keys_and_keeps_their_order():
    def doubling(state):
        assert list(state) == ["weight", "bias"]
        torch._foreach_mul_(list(state.values()), 2)

    state = {"weight": normal(8), "bias": normal(8, seed=1)}
    for reference in (
        lambda state: {name: 2 * state[name] for name in ("bias", "weight")},
        lambda state: [2 * each for each in state.values()],
    ):
        assert verified(doubling, reference, (state,), inplace=[0]).verdict == "exact"


def test_a_count_may_be_replaced_and_need_not_be_returned():
    def writing(state):
        state["step"] += 1
        torch._foreach_mul_([state["v"], state["m"]], 2)

    def reference(state):
        return {name: 2 * state[name] for name in "mv"}

    state = {"step": 1000, "v": normal(8), "m": normal(8, seed=1)}
    assert verified(writing, reference, (state,), inplace=[0]).verdict == "exact"


def test_a_returned_dict_follows_the_written_one_with_its_own_keys():
    def writing(weights, momenta):
        torch._foreach_mul_([*weights.values(), *momenta.values()], 2)

    def reference(*both):
        return [{name: 2 * values for name, values in each.items()} for each in both]

    args = [{name: normal(8, seed=ord(name)) for name in names} for names in ("wbf", "bw")]
    assert verified(writing, reference, args, inplace=[0, 1]).verdict == "exact"


def test_a_replaced_entry_is_refused():
    def replacing(state):
        state["m"] = state["m"] * 2
        return state["m"]

    def writing(state):
        state["m"].mul_(2)

    for kernel, reference in ((replacing, writing), (writing, replacing)):
        with pytest.raises(UsageError, match="was replaced"):
            verified(kernel, reference, ({"m": normal(8)},), inplace=[0])


def test_a_state_dict_may_update_its_statistics():
    def forward(state, x):
        return torch.func.functional_call(norm, state, x)

    norm = torch.nn.BatchNorm1d(8)
    assert verified(forward, forward, (norm.state_dict(), normal(16, 8))).verdict == "rounding"
    assert not norm.running_mean.any()
