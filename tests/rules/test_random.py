import math

import numpy as np
import pytest
import torch
from checking import assert_caught, assert_sound, checked
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from ulprit.judging.judge import Judge
from ulprit.rules import RULES
from ulprit.rules.call import Call, Output
from ulprit.rules.random.statistics import follows
from ulprit.simulator import NAME, faults

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
DRAWS = 20_000


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_extreme_parameters_are_sound(dtype):
    x = torch.zeros(DRAWS, dtype=dtype)

    def program():
        x.uniform_(100, 101).uniform_(-1e-6, 1e-6).uniform_(3, 3).normal_(1000, 1).normal_(0, 1e-7).normal_(2, 0)
        x.normal_(0, 6e4).log_normal_(5, 0.01).log_normal_(0, 30).exponential_(1e-5).exponential_(math.inf)
        x.cauchy_(3, 0.1).geometric_(1e-3).random_().random_(-5, None).bernoulli_(1e-3).bernoulli_(1)
        torch.poisson(x.uniform_(0, 2000)), torch.normal(x, x), torch.bernoulli(x.uniform_())
        torch.multinomial(x[:50], DRAWS, True), torch.multinomial(x.view(-1, 10).round(decimals=1), 9)

    assert_sound(program)


def test_other_types_and_distributions_are_sound():
    def program():
        torch.randn(DRAWS, dtype=torch.complex64).uniform_().normal_(3, 2), torch.randperm(DRAWS)
        torch.randint(2**62, 2**62 + 9, (DRAWS,)), torch.zeros(DRAWS, dtype=torch.bool).random_()
        torch.zeros(DRAWS, dtype=torch.int64).random_(-(2**63), None), torch.rand(0), torch.randn(())
        torch._standard_gamma(torch.rand(DRAWS) * 5), torch._sample_dirichlet(torch.rand(DRAWS, 3) + 0.1)
        torch.binomial(torch.randint(100, (DRAWS,)).float(), torch.rand(DRAWS))

    assert_sound(program)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_noise_on_special_values_is_sound(dtype):
    x = torch.cat([torch.randn(500), torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1e-40] * 9)]).to(dtype)
    assert_sound(lambda: [torch.native_dropout(x, chance, True) for chance in (0, 0.3, 1)])
    assert_sound(lambda: [functional.rrelu(x, training=training) for training in (True, False)])


@given(st.sampled_from(FLOATS), st.floats(-1e3, 1e3), st.floats(0, 1e3), st.integers(0, 3000))
def test_any_location_and_scale_is_sound(dtype, location, scale, count):
    x = torch.zeros(count, dtype=dtype)
    assert_sound(lambda: x.normal_(location, scale).uniform_(location, location + scale))


def test_checking_leaves_the_stream_of_draws_alone():
    def program(draws):
        torch.manual_seed(1)
        draws.extend([torch.randint(9, (99,)).tolist(), torch.randn(99).tolist()])

    plain, watched = [], []
    program(plain)
    checked(program, watched)
    assert plain == watched


@pytest.mark.parametrize(
    "op, kernel, draw",
    [
        ("normal_", faults.scaled(1.2), lambda x: x.normal_()),
        ("normal_", faults.spoiled(lambda x: x[77].fill_(math.nan)), lambda x: x.normal_()),
        ("normal_", faults.spoiled(lambda x: x[77].fill_(12)), lambda x: x.normal_()),
        ("exponential_", faults.with_arguments(lambda x, rate: (x, 1 / rate)), lambda x: x.exponential_(1.1)),
        ("geometric_", faults.spoiled(lambda x: x[5].sub_(0.5)), lambda x: x.geometric_(0.2)),
        ("poisson", lambda op, rates: rates.round(), lambda x: torch.poisson(x * 9)),
        ("_standard_gamma", faults.with_arguments(lambda a: (a + 0.1,)), torch._standard_gamma),
        ("bernoulli_", faults.with_arguments(lambda x, p: (x, 1 - p)), lambda x: x.clone().bernoulli_(x)),
        ("multinomial", faults.with_arguments(lambda p, n: (p, n, True)), lambda x: x[:20].multinomial(15)),
        ("multinomial", faults.with_arguments(lambda p, n: (p.flip(1), n)), lambda x: x.view(-1, 4).multinomial(1)),
        ("randperm", faults.spoiled(lambda x: x[0].copy_(x[1])), lambda x: torch.randperm(99, out=x[:99])),
        ("randperm", faults.spoiled(lambda x: x.copy_(x.sort()[0])), lambda x: torch.randperm(999, out=x[:999])),
        ("rrelu_with_noise", faults.scaled(1.001), lambda x: functional.rrelu(-x, training=True)),
    ],
)
def test_broken_contract_is_caught(op, kernel, draw):
    assert_caught({op: kernel}, draw, torch.rand(DRAWS).to(NAME))


def test_quantile_bound_is_that_of_dkw():
    grid = (np.arange(10_000) + 0.5) / 10_000
    bound = math.sqrt(math.log(2e12) / 20_000)
    for shift, passes in ((0.98 * bound, True), (1.02 * bound, False)):
        test = follows(grid, lambda x, shift=shift: np.clip(x + shift, 0, 1))[0]
        assert (np.abs(test.got - test.expected.value).max() <= test.expected.radius) == passes


@pytest.mark.parametrize("scale, verdicts", [(1 / 0.8, ("exact", "rounding")), (1 / 0.2, ("bug",))])
def test_fused_dropout_takes_the_chance_to_keep(scale, verdicts):
    x, mask = torch.randn(DRAWS).numpy(), (torch.rand(DRAWS) < 0.8).byte().numpy()
    outputs = Output("result", x * mask * np.float32(scale)), Output("mask", mask)
    assert Judge().of_call(Call("_fused_dropout", (x, 0.8, None), outputs), RULES["_fused_dropout"]).verdict in verdicts
