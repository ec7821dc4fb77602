"""What `auto` catches of the simulated faults, beside `full`."""

from unittest.mock import patch

import torch

import ulprit
from scoreboard.simulated import FAULTS, VARIATIONS
from ulprit import simulator
from ulprit.frontends.torch.screening import planner
from ulprit.frontends.torch.watcher import frontend


def _report(case, depth, warm_up, before=0, once=False):
    """`before` sound runs precede the faulty one. With `once`, the checker's repeats get the sound kernel."""
    with (
        patch.multiple(planner, WARM_UP_ELEMENTS=warm_up, AUDIT_SHARE=1e-9 if before else planner.AUDIT_SHARE),
        ulprit.check(depth, quiet=True, diagnose=0) as report,
    ):
        for is_last in [False] * before + [True]:
            torch.manual_seed(0)
            kernels = case.kernels() if is_last or case.mechanism is None else {}
            with simulator.replaced({op: _on_odd_calls(each) if once else each for op, each in kernels.items()}):
                case.program(case.dtype)
                frontend().settle()  # or a waiting call would be repeated with the next kernel
    return report


def _on_odd_calls(kernel):
    calls = [0]

    def alternating(op, *args, **kwargs):
        calls[0] += 1
        return kernel(op, *args, **kwargs) if calls[0] % 2 else op(*args, **kwargs)

    return alternating


def rows():
    def caught(*setting):
        return f"{sum(_report(case, *setting).verdict in case.verdicts for case in FAULTS)} of {len(FAULTS)}"

    accused = sum(_report(case, "auto", 0, 2).verdict not in case.verdicts for case in VARIATIONS)
    return [
        ["Faults caught by `full`", caught("full", 0)],
        ["By `auto`", caught("auto", planner.WARM_UP_ELEMENTS)],
        ["By `auto` after its warm-up", caught("auto", 0)],
        ["By the screens alone, if the fault begins late and strikes every other call", caught("auto", 0, 2, True)],
        ["By the screens alone, if it begins late and then always strikes", caught("auto", 0, 2)],
        ["Lawful variations that get a wrong verdict when screened", f"{accused} of {len(VARIATIONS)}"],
    ]
