import collections

import pytest
import torch

import ulprit
from ulprit import simulator
from ulprit.errors import UsageError
from ulprit.session import budget
from ulprit.simulator import faults


def test_checks_take_their_share_and_spread_over_signatures_and_time(monkeypatch):
    """On a made-up clock: steps of ten calls, whose checks cost from 1 to 10 times the call."""
    clock = [0.0]
    monkeypatch.setattr(budget.clock, "monotonic", lambda: clock[0])
    account, checks, steps = budget.Budget(5), collections.Counter(), set()
    for step in range(20_000):
        for signature in range(10):
            clock[0] += 0.002 + budget.PASSING_SECONDS
            if not account.is_spent() and account.affords(checks[signature]):
                checks[signature] += 1
                steps.add(step // 1000)
                clock[0] += 0.002 * (1 + signature)
                account.charge(0.002 * (1 + signature))
    assert clock[0] / 400 == pytest.approx(1.05, abs=0.005)
    assert min(checks[each] for each in range(10)) > max(checks.values()) / 3 and len(steps) == 20


def test_calls_that_are_left_out_count_as_skipped_and_not_as_passes():
    x = torch.randn(1000)
    with ulprit.check(budget=0.001, quiet=True) as report:
        for _ in range(200):
            x.exp()
    coverage = report.coverage
    assert coverage.checked and coverage.skipped == coverage.unchecked == 200 - coverage.checked > 100
    assert "Low coverage" in str(report)


def test_a_finding_is_told_as_it_happens(capsys):
    x = torch.randn(1000).to("sim")
    with simulator.replaced({"exp": faults.wrong_tail()}), ulprit.check(budget=5, diagnose=0):
        x.exp()
        assert "bug in aten.exp.default on sim:0" in capsys.readouterr().err


@pytest.mark.parametrize("percent", [0, -1, float("nan")])
def test_a_senseless_budget_is_refused(percent):
    with pytest.raises(UsageError, match="budget"), ulprit.check(budget=percent):
        pass
