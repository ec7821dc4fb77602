"""What `auto` catches of the simulated faults, beside `full`."""

import itertools
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch

import ulprit
from scoreboard.simulated import FAULTS, VARIATIONS
from ulprit import simulator
from ulprit.frontends.torch.screening import planner
from ulprit.frontends.torch.watcher import frontend
from ulprit.session import cadence
from ulprit.settings import op_matches

SOUND_RUNS, FURTHER_CALLS = 3, 100


@contextmanager
def past_the_warm_up(free):
    """With no audit, and so many bytes of free screens."""
    with patch.multiple(planner, WARM_UP_ELEMENTS=0, AUDIT_SHARE=1e-9), patch.object(cadence, "FREE", free):
        yield


def _run(case, kernels):
    torch.manual_seed(0)
    with simulator.replaced(kernels):
        case.program(case.dtype)
        frontend().settle()  # or a waiting call would be judged with the next kernel


def at_once(case, depth, warm_up):
    with patch.object(planner, "WARM_UP_ELEMENTS", warm_up), ulprit.check(depth, quiet=True, diagnose=0) as report:
        _run(case, case.kernels())
    return report.verdict in case.verdicts


def late(case, period=1, free=0):
    """Whether the verdict is right within 100 calls of the op, once every `period`th execution has the case's kernel.

    ulprit's own executions count towards the period, as they would on a device, but not towards the 100.
    """
    kernels, executions = case.kernels(), itertools.count()

    def planted(kernel, op, *args, **kwargs):
        return op(*args, **kwargs) if next(executions) % period else kernel(op, *args, **kwargs)

    def calls():
        counts = Counter()
        for row in report.to_json()["ops"]:
            counts[row["op"]] += row["calls"] * op_matches(row["op"], kernels)
        return max(counts.values())

    with past_the_warm_up(free), ulprit.check(quiet=True, diagnose=0) as report:
        for _ in range(SOUND_RUNS):
            _run(case, {} if case.mechanism else kernels)
        each_run = max(1, calls() // SOUND_RUNS)
        for _ in range(max(1, FURTHER_CALLS // each_run)):
            _run(case, {op: partial(planted, kernel) for op, kernel in kernels.items()})
            if report.verdict == "bug" or (case.mechanism and report.verdict in case.verdicts):
                break
    return report.verdict in case.verdicts


def rows():
    def right(test, cases=FAULTS):
        missed = [str(case) for case in cases if not test(case)]
        print(*missed, flush=True)
        return f"{len(cases) - len(missed)} of {len(cases)}"

    warm_up = planner.WARM_UP_ELEMENTS
    return [
        ["Faults caught by `full`", right(partial(at_once, depth="full", warm_up=0))],
        ["By `auto`", right(partial(at_once, depth="auto", warm_up=warm_up))],
        ["By `auto` after its warm-up", right(partial(at_once, depth="auto", warm_up=0))],
        ["By the screens alone, if the fault begins late and then always strikes", right(late)],
        ["By the screens alone, if it begins late and strikes every other execution", right(partial(late, period=2))],
        [
            "The same, while a run's first screens still leave out no call",
            right(partial(late, period=2, free=cadence.FREE)),
        ],
        ["Lawful variations that keep their verdict over 100 calls", right(late, VARIATIONS)],
    ]
