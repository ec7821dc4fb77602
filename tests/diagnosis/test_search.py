"""The search for triggers, against a simulated harness whose fault is a plain condition on the trial."""

import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ulprit.diagnosis.experiments import Experiments, Misfit, Subject, TrialOutcome
from ulprit.diagnosis.investigation import investigate
from ulprit.diagnosis.trial import Operand, Trial
from ulprit.diagnosis.values import own_contents

GROSS = Misfit("the result", (0, 0), 1.0, math.inf, 0.0, 0.0, None, is_property=False)


class ProductHarness:
    """`chance(m, k, n, trial)` is how likely a run on the device is to fail."""

    def __init__(self, chance):
        self.chance, self.draws = chance, random.Random(0)

    def has_valid_shapes(self, trial):
        return trial.operand("a").shape[1] == trial.operand("b").shape[0]

    def run(self, trial, runs, failures, deadline):
        sizes = *trial.operand("a").shape, trial.operand("b").shape[1]
        chance, done, failed = trial.device != "cpu" and self.chance(*sizes, trial), 0, 0
        while done < runs and failed < failures:
            done, failed = done + 1, failed + (self.draws.random() < chance)
        return TrialOutcome(done, failed, GROSS if failed else None, is_complete=True)


def investigated(chance, sizes=(300, 300, 300), budget=1e6, **facts):
    shapes = {"a": sizes[:2], "b": sizes[1:]}
    operands = tuple((name, Operand(name, shape, "float32", name, anchor=(0, 0))) for name, shape in shapes.items())
    values = {name: np.broadcast_to(np.float32(0.5), shape) for name, shape in shapes.items()}
    subject = Subject(Trial(operands, 2, "card:0"), values, 0.0, GROSS, **facts)
    experiments = Experiments(ProductHarness(chance), subject, budget)
    return investigate(experiments), experiments


@pytest.mark.slow
@given(st.integers(3, 300), st.sampled_from([1.0, 0.3, 0.03]))
def test_threshold_is_exact_at_any_rate(first, rate):
    results, _ = investigated(lambda m, k, n, _: rate * (k >= first))
    assert results.triggers == [f"the size of dim 1 of a = dim 0 of b: right up to {first - 1}, wrong from {first}"]
    assert [each.shape for each in results.smallest.operands] == [(1, first), (first, 1)]


def test_threshold_holds_where_the_rate_falls_with_size():
    results, _ = investigated(lambda m, k, n, _: 0.0 if m < 100 else 0.05 if m < 200 else 0.9)
    assert results.triggers == ["the size of dim 0 of a: right up to 99, wrong from 100"]
    assert results.rate.low > 0.5 > results.smallest_rate.high


@pytest.mark.parametrize(
    ("is_wrong", "size", "words"),
    [
        (
            lambda m: 100 < m <= 300,
            250,
            "right up to 100, wrong at 101; wrong at every size tried from 101 to 300, and right again from 301",
        ),
        (lambda m: m % 8 != 0, 300, "right at multiples of 8, and wrong at the other sizes tried"),
        (lambda m: m % 64 == 0, 256, "right up to 63, wrong at 64; wrong only at multiples of 64"),
        (lambda m: m == 33 or m >= 200, 300, "right up to 32, wrong at 33; not monotonic"),
    ],
)
def test_failure_need_not_be_monotonic(is_wrong, size, words):
    results, _ = investigated(lambda m, k, n, _: is_wrong(m), (size, 5, 7))
    assert words in results.triggers[0]


def test_count_of_elements_is_found_as_one_threshold():
    results, _ = investigated(lambda m, k, n, _: m * n > 2**16, (512, 4, 256))
    assert results.triggers == [
        "at least 65537 elements, in dim 0 of a times dim 1 of b: right up to 65536, wrong from 65537"
    ]


def test_all_sizes_may_matter_at_once():
    results, _ = investigated(lambda m, k, n, _: min(m, k, n) >= 100)
    assert [each.shape for each in results.smallest.operands] == [(100, 100), (100, 100)]
    assert len(results.triggers) == 3


def test_luck_with_the_values_is_no_threshold():
    results, _ = investigated(lambda m, k, n, trial: m > random.Random(trial.seed).randrange(20, 280))
    assert not results.triggers


def test_one_faulty_card_is_told_from_its_sisters():
    results, _ = investigated(lambda m, k, n, trial: trial.device == "card:0", other_devices=["card:1"])
    assert results.triggers == ["the device is card:0 (right on card:1): suspect the hardware"]
    assert "running it on card:1 avoids it" in results.workarounds
    results, _ = investigated(lambda *_: 1, other_devices=["card:1"])
    assert "which device (card:0, card:1)" in results.irrelevant


def test_fault_that_does_not_recur_gets_a_bound_and_no_trigger():
    results, _ = investigated(lambda *_: 0)
    assert str(results.rate).startswith("it did not recur: 0 of 3,000")
    assert not results.triggers and not results.workarounds


def test_nothing_is_claimed_without_time():
    results, experiments = investigated(lambda *_: 1, budget=0)
    assert experiments.ran_out and not (results.rate or results.triggers or results.irrelevant or results.workarounds)


@given(st.permutations(range(3)), st.integers(1, 3), st.lists(st.integers(1, 6), min_size=3, max_size=3))
def test_layout_and_values_follow_a_change_of_size(order, step, shape):
    own = np.arange(120.0 * step).reshape(4, 5, 6 * step)[..., ::step].transpose(order)
    pattern = own.shape, tuple(stride // 8 for stride in own.strides)
    operand = Operand("x", tuple(shape), "float64", "x", pattern, offset=2, anchor=(0, 0, 0))
    memory = own_contents(Trial((("x", operand),), 1, "cpu"), {"x": own})["x"].ravel()
    rebuilt = np.lib.stride_tricks.as_strided(memory[2:], shape, [8 * stride for stride in operand.strides])
    assert np.array_equal(
        rebuilt, own[np.ix_(*(np.arange(new) % old for new, old in zip(shape, own.shape, strict=True)))]
    )
    assert operand.strides[order.index(2)] == step
