"""Whatever fails inside the checker, the program gets its results and the outcome is no pass."""

import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

import ulprit
from ulprit import simulator
from ulprit.report.gate import Gate
from ulprit.simulator import faults

PACKAGE = str(Path(ulprit.__file__).parent)
# The net cannot catch what fails before it is spread, and the simulated device is part of the program.
OUTSIDE = ("/simulator/", "/transparency/", "/execution.py", "/containment/")
ENTRANCES = ("under",)

# A generator that is closed counts as called.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class InjectedError(Exception):
    pass


class Injector:
    """Fails the first call of one function of the checker, or lists the functions that are called."""

    def __init__(self, target=None):
        self.target, self.seen, self.has_fired = target, {}, False

    def __call__(self, frame, event, argument):
        code = frame.f_code
        if event != "call" or not code.co_filename.startswith(PACKAGE) or frame.f_lasti > 2 or self.has_fired:
            return
        if self.target is None:
            if self._is_checking(frame):
                self.seen[code] = None
        elif code is self.target and self._is_checking(frame):
            self.has_fired = True
            raise InjectedError

    @staticmethod
    def _is_checking(frame):
        if any(part in frame.f_code.co_filename for part in OUTSIDE):
            return False
        while (frame := frame.f_back) is not None:
            if frame.f_code.co_name in ENTRANCES:
                return True
            if "/simulator/" in frame.f_code.co_filename or frame.f_code.co_filename.endswith("/execution.py"):
                return False
        return False

    def __enter__(self):
        sys.setprofile(self)

    def __exit__(self, *exception):
        sys.setprofile(None)


def checked_under(injector, program, **options):
    with ulprit.check(quiet=True, diagnose=0, **options) as report, injector:
        result = program()
    return report, result


def assert_never_a_pass(program, least, within="", **options):
    expected, listing = program(), Injector()
    checked_under(nullcontext(), program, **options)  # what is imported or cached once
    assert checked_under(listing, program, **options)[0].verdict == "bug"
    functions = [each for each in listing.seen if within in each.co_filename]
    assert len(functions) >= least
    for code in functions:
        report, result = checked_under(Injector(code), program, **options)
        assert not torch._C._len_torch_dispatch_stack(), code
        np.testing.assert_array_equal(result, expected, str(code))
        assert report.verdict in ("bug", "unchecked") and Gate().exit_code(report), f"{code}: {report}"


@pytest.mark.slow
def test_a_failure_anywhere_in_the_check_of_an_op():
    x, w = torch.randn(6, 40).to("sim"), torch.randn(40, 5).to("sim")

    def program():
        total = x.new_empty(6, 5).zero_()
        return total.add_(x @ w).cpu().numpy()

    with simulator.replaced({"mm": faults.scaled(1.01)}):
        assert_never_a_pass(program, least=150)


@pytest.mark.slow
def test_a_failure_anywhere_in_a_screen(monkeypatch):
    monkeypatch.setattr("ulprit.frontends.torch.screening.planner.WARM_UP_ELEMENTS", 0)
    monkeypatch.setattr("ulprit.frontends.torch.screening.planner.AUDIT_SHARE", 1e-9)
    x, w = torch.randn(200, 300).to("sim"), torch.randn(300, 130).to("sim")

    def program():
        x @ w
        with simulator.replaced({"mm": faults.scaled(1.5)}):
            return (x @ w).cpu().numpy()

    assert_never_a_pass(program, least=30, within="/screening/")


@pytest.mark.slow
def test_a_failure_anywhere_in_the_check_of_a_compiled_graph():
    function = torch.compile(lambda x: x.sin(), backend=lambda graph, inputs: lambda x: (x.cos(),))
    x = torch.randn(8)
    assert_never_a_pass(lambda: function(x).numpy(), least=100)


@pytest.mark.slow
def test_a_failure_anywhere_in_the_check_of_jax(monkeypatch):
    jnp = pytest.importorskip("jax.numpy")
    from ulprit.frontends.jax.primitives import PRIMITIVES

    monkeypatch.setitem(PRIMITIVES, "sin", PRIMITIVES["cos"])  # so that JAX looks wrong
    x = jnp.arange(8.0)
    assert_never_a_pass(lambda: np.asarray(jnp.sin(x)), least=40)


def test_a_pass_beside_a_failure_is_no_verdict(monkeypatch):
    with ulprit.check(quiet=True) as report:
        x = torch.ones(3)
        monkeypatch.setattr("ulprit.judging.judge.Judge.of_call", lambda *args: 1 / 0)
        x + 1
    assert (report.verdict, report.coverage.checked, Gate().exit_code(report)) == ("unchecked", 1, 2)
    assert str(report).startswith("ulprit: no verdict: ulprit itself failed at aten.add.Tensor")


@pytest.mark.parametrize(
    "stage", ["api.try_repros", "api.publish_into", "report.summary.headline", "session.session.Session"]
)
def test_a_failure_around_the_block_does_not_end_the_program(monkeypatch, tmp_path, capsys, stage):
    monkeypatch.setattr(f"ulprit.{stage}", lambda *args: 1 / 0)
    with ulprit.check(out=tmp_path):
        result = torch.ones(2) + 1
    assert result.tolist() == [2, 2] and "ZeroDivisionError" in capsys.readouterr().err
