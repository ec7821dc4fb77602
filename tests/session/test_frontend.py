from pathlib import Path

import numpy as np
import pytest

from ulprit.diagnosis.computation import Computation
from ulprit.report.ledger import Ledger
from ulprit.session.frontend import Frontend
from ulprit.session.session import Session
from ulprit.settings import Effort, Response, Selection


class Unreached(Computation):
    name, graph, run, source = "work", None, None, None


class Asynchronous(Frontend):
    def wait_for(self, results):
        raise OverflowError("the program's own")


def test_an_error_that_arrives_late_is_the_programs():
    frontend, session = Asynchronous(), Session(Ledger(), Selection(), Effort(), Response(0), Path.cwd())
    with frontend.reporting_to(session), pytest.raises(OverflowError):
        frontend.observe(Unreached(), [np.ones(2)], lambda: [np.ones(2)])
