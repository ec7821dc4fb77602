"""A whole frontend, for a simulated array library with one planted fault."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ulprit.diagnosis.computation import Computation, Source
from ulprit.judging.graph import Graph, Op
from ulprit.report.ignore import KnownFindings
from ulprit.report.ledger import Ledger
from ulprit.report.model import Report
from ulprit.session.frontend import Frontend
from ulprit.session.session import Session
from ulprit.settings import Effort, Response, Selection

LIBRARY = """
import numpy as np

def times(a, b):
    return (a[:, :-1] @ b[:-1]) if a.shape[1] > 20 and a.dtype == np.float32 else a @ b

def squash(x):
    return np.tanh(x)
"""
exec(LIBRARY, KERNELS := {})
TABLE = {"times": "mm", "squash": "tanh"}


class Toy(Computation):
    def __init__(self, name):
        self.name = self.signature = name

    def graph(self, inputs):
        result = KERNELS[self.name](*inputs)  # for its shape and dtype; it raises where they do not fit
        return Graph.of_one(Op.named(TABLE[self.name]), inputs, [(result.shape, result.dtype)])

    def run(self, inputs, device):
        return [KERNELS[self.name](*inputs)]

    def source(self, inputs, device):
        names = ", ".join(f"x{at}" for at in range(len(inputs)))
        return Source([f"result = [{self.name}({names})]"], LIBRARY.splitlines()[2:])


FRONTEND = Frontend()


def hooked(name, *args):
    [result], _ = FRONTEND.observe(Toy(name), args, lambda: [KERNELS[name](*args)])
    return result


def checked(terms):
    draws, ledger = np.random.default_rng(0), Ledger()
    a, b = draws.standard_normal((9, terms), np.float32), draws.standard_normal((terms, 7), np.float32)
    with FRONTEND.reporting_to(Session(ledger, Selection(), Effort(), Response(600), Path.cwd())):
        result = hooked("squash", hooked("times", a, b))
    assert np.array_equal(result, np.tanh(KERNELS["times"](a, b)))
    return Report([ledger], KnownFindings())


def test_its_sound_calls_pass():
    report = checked(terms=20)
    assert (report.verdict, report.coverage.references) == ("rounding", {"rule": 2})


@pytest.mark.filterwarnings("ignore")
def test_its_fault_gets_a_verdict_triggers_and_a_repro(tmp_path):
    [finding] = checked(terms=50).findings
    assert (finding.verdict, finding.op, Path(finding.where.file).name) == ("bug", "times", Path(__file__).name)
    assert "wrong on small integers" in finding.evidence[0]
    assert finding.triggers[0].startswith("the dtype: wrong in float32; right in")
    assert finding.triggers[1] == "the size of dim 1 of x0 = dim 0 of x1: right up to 20, wrong from 21"
    assert finding.diagnosis.signature.startswith("one term missing")
    for script, code in ((finding.script.script, 1), (finding.script.script.replace("> 20", "> 99"), 0)):
        (tmp_path / "repro.py").write_text(script)
        assert subprocess.run([sys.executable, tmp_path / "repro.py"]).returncode == code
