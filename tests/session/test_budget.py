import itertools
import threading
from functools import partial

import pytest
import torch

import ulprit
from ulprit import simulator
from ulprit.errors import UsageError
from ulprit.frontends.torch.screening import rations
from ulprit.frontends.torch.watcher import frontend
from ulprit.session import budget
from ulprit.simulator import faults

MEGABYTE = partial(int, 2**20)


class Signature:
    pass


@pytest.fixture
def now(monkeypatch):
    """A made-up clock."""
    now = [0.0]
    monkeypatch.setattr(budget.clock, "monotonic", lambda: now[0])
    return now


def turns(account, now, prices, steps):
    """The times of each signature's checks. A step calls each for 2 ms, and `prices` are of its n-th check."""
    signatures, times = [Signature() for _ in prices], [[] for _ in prices]
    for _, (signature, price, own) in itertools.product(range(steps), zip(signatures, prices, times, strict=True)):
        now[0] += 0.002 + budget.PASSING_SECONDS
        if account.grants(signature, MEGABYTE):
            now[0] += price(len(own))
            account.charge_to(signature, price(len(own)))
            own.append(now[0])
    return times


def test_checks_take_their_share_and_every_signature_gets_as_much_time(now):
    times = turns(budget.Budget(5), now, [lambda _, at=at: 0.002 * (1 + at) for at in range(10)], 20_000)
    assert now[0] / 400 == pytest.approx(1.05, abs=0.005)
    seconds = [len(own) * (1 + at) for at, own in enumerate(times)]
    assert min(seconds) > max(seconds) * 2 / 3


def test_no_signature_waits_for_a_cheaper_one_to_catch_up_with_its_costly_past(now):
    prices = [lambda _: 0.0002, lambda count: 0.004, lambda count: 0.2 if count == 150 else 0.004]
    times = turns(budget.Budget(20), now, prices, 10_000)
    assert max(later - earlier for own in times for earlier, later in itertools.pairwise([*own, now[0]])) < 2


def test_a_costly_first_check_does_not_hold_up_the_later_checks_of_others(now):
    account, (small, large, other, huge) = budget.Budget(5), (Signature() for _ in range(4))
    for signature, seconds in (small, 0.001), (large, 3):
        assert account.grants(signature, MEGABYTE)
        account.charge_to(signature, seconds)
    assert account.grants(small, MEGABYTE) and not account.grants(other, MEGABYTE)
    now[0] += 80
    assert account.grants(other, MEGABYTE) and not account.grants(huge, lambda: 2**40)


def test_every_signature_has_its_turn_beside_one_that_would_take_all_the_time(monkeypatch):
    """On a made-up clock, which moves 1 ms whenever it is read."""
    ticks = itertools.count()
    monkeypatch.setattr(budget.clock, "monotonic", lambda: next(ticks) / 1000)
    monkeypatch.setattr(budget, "RESERVE_SECONDS", 0.5)
    x, rare = torch.randn(64), [torch.randn(2**bits) for bits in range(10)]
    with ulprit.check(budget=5, quiet=True) as report:
        for _ in range(150):
            for each in rare:
                x.exp(), x.exp(), x.exp(), x.exp(), each.sin()
        signatures = frontend().pipeline.planner.route(torch.ops.aten.sin.default).classes.values()
        assert [each.checks > 0 for each in signatures] == [True] * len(rare)
    assert 0 < report.coverage.percent < 20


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


def test_a_backward_op_has_its_forward_line_although_that_was_left_out(monkeypatch):
    monkeypatch.setattr(rations.Rations, "grants", lambda self, op, *_: op is torch.ops.aten.tanh_backward.default)
    x = torch.randn(8).to("sim").requires_grad_()
    with (
        simulator.replaced({"tanh_backward": faults.wrong_tail()}),
        ulprit.check(budget=5, quiet=True, diagnose=0) as report,
    ):
        for _ in range(3):
            y = x.tanh()
            y.sum().backward()
    assert [(each.where.code, each.count) for each in report.findings] == [("y = x.tanh()", 3)]


def test_a_small_signature_does_not_wait_for_savings_that_a_large_one_has_used_up():
    x = torch.randn(8)
    with ulprit.check(budget=100, quiet=True) as report:
        account, large = frontend().sessions.budget, Signature()
        assert account.grants(large, MEGABYTE)
        account.charge_to(large, 1000)
        x.exp(), torch.ones(2**20).exp()
    assert (report.coverage.checked, report.coverage.skipped) == (2, 1)


@pytest.mark.parametrize("call", [partial(torch.rand, 3), torch.ones(3).neg_])
def test_a_call_that_is_left_out_waits_while_another_threads_is_checked(call):
    drawn = []
    with ulprit.check(budget=0.001, quiet=True):
        call(), call()
        with frontend().pipeline.lock:
            (thread := threading.Thread(target=lambda: drawn.append(call()))).start()
            thread.join(0.2)
            assert not drawn
        thread.join()
    assert drawn


def test_an_early_finding_is_told_once_the_run_is_no_longer_short(monkeypatch, capsys):
    x, now = torch.randn(1000).to("sim"), [0.0]
    monkeypatch.setattr(budget.clock, "monotonic", lambda: now[0])
    with simulator.replaced({"exp": faults.wrong_tail()}), ulprit.check(diagnose=0):
        x.exp()
        assert not capsys.readouterr().err
        now[0] = 31
        x.sin()
        assert "after 31 s: bug in aten.exp.default" in capsys.readouterr().err
