"""Simulated faults in the device's own kernels, which the check has to catch, so that its silence elsewhere counts."""

import itertools
from contextlib import contextmanager
from functools import partial

import torch

import ulprit
from kit import problems
from kit.checking import essentials, plain

# Chosen: a late fault begins when screens have taken over, and lasts until a known answer is due (docs/cost.md).
SOUND_CALLS, LATE_CALLS = 20, 220
EXPERIMENT_SECONDS = 2  # chosen


def _losing_a_term(is_faulty, a, b):
    result = torch.mm(a, b, out=a.new_empty(len(a), b.shape[1]))
    if is_faulty and a.numel():
        result[len(a) // 2] -= a[len(a) // 2, -1] * b[-1]
    return result


def _wrong_tail(is_faulty, x):
    result = torch.tanh(x, out=torch.empty_like(x))
    return torch.cat([result[..., :-1], result[..., -1:] * 0.999], -1) if is_faulty and x.ndim else result


@contextmanager
def _planted(op, kernel, device, is_on):
    """BackendSelect lies below every dispatch mode and above every device, so the check sees one kernel there."""
    library = torch.library.Library("aten", "IMPL")
    library.impl(op, lambda *args: kernel(is_on() and args[0].device == device, *args), "BackendSelect")
    try:
        yield
    finally:
        library._destroy()


def _caught(bench, op, kernel, dtype, is_late=False, diagnose=0):
    """The same program runs without the fault first."""
    side, function = bench.sized(512, 64), getattr(torch, op)
    count = 1 + (op == "mm")
    torch.manual_seed(0)
    inputs = [[torch.randn(side, side).to(bench.device, dtype) for _ in range(count)] for _ in range(3)]
    plain(lambda: lambda: [function(*inputs[0])])
    reports, step = [], 0
    for onset in (LATE_CALLS, SOUND_CALLS * is_late):
        with (
            _planted(op, kernel, bench.device, lambda onset=onset: step >= onset),
            ulprit.check(quiet=True, diagnose=diagnose) as report,
        ):
            for step, args in zip(range(LATE_CALLS if is_late else 1), itertools.cycle(inputs)):  # noqa: B007
                function(*args)
        reports.append(essentials(report.to_json()))
    sound, faulty = reports
    accused = {each["op"] for each in faulty["findings"] if each["verdict"] == "bug"}
    is_caught = accused == {f"aten.{op}.default"}
    found = [f"without the fault: {each}" for each in problems.of_a_report(sound)]
    found += [f"the simulated fault was missed; accused: {', '.join(sorted(accused)) or 'nothing'}"] * (not is_caught)
    notes = ["the simulated fault was caught"] * is_caught
    return {"problems": found, "notes": notes, "with_the_fault": faulty, "without_the_fault": sound}


def cases(bench):
    product, tail = partial(_caught, bench, "mm", _losing_a_term), partial(_caught, bench, "tanh", _wrong_tail)
    return {
        "a product loses a term": partial(product, torch.float32),
        "a float16 product loses a term": partial(product, torch.float16),
        "a product begins to lose a term": partial(product, torch.float32, is_late=True),
        "tanh begins to err by 0.1% in its last column": partial(tail, torch.float32, is_late=True),
        "experiments on a product that loses a term": partial(product, torch.float32, diagnose=EXPERIMENT_SECONDS),
    }
