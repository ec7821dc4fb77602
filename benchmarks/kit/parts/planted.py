"""Simulated faults in the device's own kernels, which the check has to catch, so that its silence elsewhere counts."""

import threading
from contextlib import contextmanager
from functools import partial

import torch

import ulprit
from kit import problems
from kit.checking import essentials, plain

SHAPES = {"mm": [(1024, 64), (64, 1024)], "tanh": [(1024, 1024)]}  # chosen: large enough to end the warm-up soon
AT_ONCE = 8  # chosen: calls between two looks at the report
MOST_CALLS = 200  # chosen: beyond the warm-up, and beyond two turns of a known answer (docs/cost.md)
EXPERIMENT_SECONDS = 2  # chosen


def _losing_a_term(is_faulty, a, b):
    result = torch.mm(a, b, out=a.new_empty(len(a), b.shape[1]))
    if is_faulty and a.numel():
        result[len(a) // 2].sub_(a[len(a) // 2, -1] * b[-1])
    return result


def _wrong_tail(is_faulty, x):
    result = torch.tanh(x, out=torch.empty_like(x))
    if is_faulty and x.ndim:
        result[..., -1:].mul_(0.999)
    return result


@contextmanager
def _planted(op, kernel, device):
    """Gives its switch. BackendSelect lies below dispatch modes and above devices, so the check sees one kernel."""
    library, switch = torch.library.Library("aten", "IMPL"), threading.Event()
    library.impl(op, lambda *args: kernel(switch.is_set() and args[0].device == device, *args), "BackendSelect")
    try:
        yield switch
    finally:
        library._destroy()


def _calls_until(condition, call):
    """None if it never holds."""
    for count in range(AT_ONCE, MOST_CALLS + 1, AT_ONCE):
        for _ in range(AT_ONCE):
            call()
        if condition():
            return count
    return None


def _call_of(bench, op, dtype):
    torch.manual_seed(0)
    call = partial(getattr(torch, op), *(torch.randn(each).to(bench.device, dtype) for each in SHAPES[op]))
    plain(lambda: lambda: [call()])
    return call


def _result(op, sound, faulty, when):
    accused = {each["op"] for each in faulty["findings"] if each["verdict"] == "bug"}
    is_caught = accused == {f"aten.{op}.default"}
    found = [f"without the fault: {each}" for each in problems.of_a_report(sound)]
    found += [f"the simulated fault was missed; accused: {', '.join(sorted(accused)) or 'nothing'}"] * (not is_caught)
    notes = [f"the simulated fault was caught {when}"] * is_caught
    return {"problems": found, "notes": notes, "with_the_fault": faulty, "without_the_fault": sound}


def _from_the_start(bench, op, kernel, dtype, diagnose=0):
    call = _call_of(bench, op, dtype)
    with _planted(op, kernel, bench.device) as fault:
        with ulprit.check(quiet=True, diagnose=0) as sound:
            call()
        fault.set()
        with ulprit.check(quiet=True, diagnose=diagnose) as faulty:
            call()
    return _result(op, essentials(sound.to_json()), essentials(faulty.to_json()), "in its first call")


def _late(bench, op, kernel):
    """It begins once the screens on the device have taken over from the host."""
    call = _call_of(bench, op, torch.float32)
    with _planted(op, kernel, bench.device) as fault, ulprit.check(quiet=True, diagnose=0) as report:
        is_screened = _calls_until(lambda: report.coverage.screened >= AT_ONCE, call) is not None
        sound = essentials(report.to_json())
        fault.set()
        count = _calls_until(lambda: report.verdict == "bug", call)
    result = _result(op, sound, essentials(report.to_json()), f"within {count or MOST_CALLS} calls")
    result["problems"] += [f"the screens did not take over in {MOST_CALLS} calls"] * (not is_screened)
    return result


def cases(bench):
    product = partial(_from_the_start, bench, "mm", _losing_a_term)
    return {
        "a product loses a term": partial(product, torch.float32),
        "so does one in float16": partial(product, torch.float16),
        "a screened product begins to lose a term": partial(_late, bench, "mm", _losing_a_term),
        "a screened tanh begins to err by 0.1% in one column": partial(_late, bench, "tanh", _wrong_tail),
        "experiments on the product": partial(product, torch.float32, EXPERIMENT_SECONDS),
    }
