"""`pytest benchmarks/torchax_tests.py`. The other tests' simulated device takes the place that torchax needs."""

import pytest
import torch
import torchax
from checking import accusations, checked
from torch.nn import functional

import ulprit


@pytest.fixture
def environment():
    with torchax.default_env() as own:
        yield own


def test_sound_lowerings_pass_and_keep_their_results(environment):
    x, weight, index = (each.to("jax") for each in (torch.randn(4, 8), torch.randn(6, 8), torch.randint(6, (4, 2))))
    results = []

    def program():
        y = functional.linear(x, weight).softmax(-1)
        y[0].mul_(2)
        results.append(torch.einsum("ij,ik->jk", y.gather(1, index), y).to("cpu"))

    program()
    report = checked(program)
    assert torch.equal(*results) and not report.findings, str(report)
    assert {"torch.nn.functional.linear", "aten.gather.default"} <= {each["op"] for each in report.to_json()["ops"]}


def test_a_wrong_lowering_to_right_jax_calls_is_a_bug(environment, monkeypatch):
    """A simulated fault."""
    own = environment._get_op_or_decomp(torch.ops.aten.sin.default)
    monkeypatch.setattr(own, "func", lambda x: x - x**3 / 6)
    report = checked(lambda: torch.randn(100).to("jax").sin())
    assert [(each.op, each.verdict) for each in accusations(report)] == [("aten.sin.default", "bug")], str(report)


def test_the_programs_modes_stay_as_they_are(environment):
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    checked(lambda: torch.ones(9, 9).to("jax").sum(0))
    assert modes == (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack())


def test_a_write_that_its_base_never_gets_is_no_pass(environment):
    x, y = torch.ones(2, 3).to("jax"), torch.ones(2, 3).to("jax")
    assert "has not passed that write on" in str(checked(lambda: (x.t().add_(1), x.sum())))
    assert not checked(lambda: (y[0].add_(1), y[:, 1:].mul_(2), y.sum(), y.exp().view(-1).add_(1).sum())).findings


@pytest.mark.parametrize("view", [lambda x: x.view(-1)[::5], lambda x: x[:2].view(-1), lambda x: x.t().narrow(0, 0, 1)])
def test_nor_is_one_through_views_of_two_kinds(environment, view):
    x = torch.ones(4, 4).to("jax")
    assert "has not passed that write on" in str(checked(lambda: (view(x).zero_(), x.sum())))


def test_integers_that_overflow_32_bits_are_no_pass(environment):
    assert checked(lambda: torch.full((70000,), 40000, dtype=torch.int32).to("jax").sum()).verdict == "bug"
    assert "overflow 32 bits" in str(checked(lambda: torch.arange(10, device="jax") * 100000 * 100000))
    large, small = torch.tensor([2**30]).to("jax"), torch.tensor([200], dtype=torch.uint8).to("jax")
    assert "overflow 32 bits" in str(checked(lambda: large * small))


def test_nor_are_those_that_should_have_wrapped(environment):
    x = torch.tensor([100, 100], dtype=torch.int8).to("jax")
    assert "where the CPU gives int8" in str(checked(lambda: x.sum(dtype=torch.int8)))


def test_a_factory_without_a_lowering_of_its_function(environment):
    report = checked(lambda: torch.tril_indices(3, 3, device="jax"))
    assert not report.findings and report.coverage.checked, str(report)


def test_draws_and_traced_calls_are_unchecked(environment):
    x, state = torch.ones(8).to("jax"), torch.get_rng_state()
    report = checked(lambda: (x.clone().random_(1, 5), torchax.interop.jax_jit(torch.exp)(x)))
    assert "draws random numbers" in str(report) and "under jax.jit" in str(report), str(report)
    assert not accusations(report) and torch.equal(state, torch.get_rng_state())


def test_a_write_that_only_a_view_loses_recurs_in_the_experiments(environment):
    with ulprit.check(quiet=True) as report:
        torch.ones(2, 2).to("jax")[0].zero_()
    [bug] = [each for each in report.findings if each.verdict == "bug"]
    assert bug.diagnosis.rate.failures == bug.diagnosis.rate.runs > 0
