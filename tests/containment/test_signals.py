"""The program's handlers run between its ops, as they do without the check."""

import functools
import signal
import threading
import time

import pytest
import torch
from checking import checked

import ulprit
from ulprit import simulator
from ulprit.diagnosis import case
from ulprit.judging.judge import Judge
from ulprit.simulator import faults


@pytest.fixture
def during_the_check(monkeypatch):
    """Installs a handler, whose signal comes while the first op is being judged."""
    judge, earlier, sent = Judge.of_call, signal.getsignal(signal.SIGUSR1), []

    def signalled(*args):
        if not sent:
            sent.append(True)
            signal.raise_signal(signal.SIGUSR1)
        return judge(*args)

    monkeypatch.setattr(Judge, "of_call", signalled)
    checked(int)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, earlier)


def raising(error, *unused):
    raise error


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError, SystemExit])
def test_what_any_kind_of_handler_raises_is_the_programs(during_the_check, error):
    handler = functools.partial(raising, error)
    during_the_check(handler)
    assert signal.getsignal(signal.SIGUSR1) is handler
    with pytest.raises(error), ulprit.check(quiet=True) as report:
        torch.ones(2)
    assert report.verdict == "exact"


def test_a_handler_can_use_autograd_and_wait_for_other_threads(during_the_check):
    seen = []

    def handler(number, frame):
        x = torch.ones(2, requires_grad=True)
        seen.extend(torch.autograd.grad((x * 3).sum(), x))
        thread = threading.Thread(target=lambda: seen.append(x.detach() + 1), daemon=True)
        thread.start()
        thread.join(20)

    during_the_check(handler)
    assert not checked(torch.ones, 2).findings
    assert [each.tolist() for each in seen] == [[3, 3], [2, 2]]


def test_a_timeout_reaches_a_custom_op_that_hangs(during_the_check):
    @torch.library.custom_op("signals::hanging", mutates_args=())
    def hanging(x: torch.Tensor) -> torch.Tensor:
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(600)

    x = torch.ones(2)
    during_the_check(functools.partial(raising, TimeoutError))
    with pytest.raises(TimeoutError):
        checked(hanging, x)


def test_a_signal_does_not_wait_for_the_experiments(monkeypatch):
    monkeypatch.setattr(case, "investigate", lambda experiments: [signal.raise_signal(signal.SIGUSR1), time.sleep(600)])
    x, seen = torch.ones(3).to("sim"), []
    with simulator.replaced({"exp": faults.scaled(2)}), ulprit.check(quiet=True) as report:
        earlier = signal.signal(signal.SIGUSR1, lambda *args: seen.append(True))
        x.exp()
    signal.signal(signal.SIGUSR1, earlier)
    assert seen and report.verdict == "bug" and "a signal came" in str(report)
