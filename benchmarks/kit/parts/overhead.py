"""How much longer a checked step takes, and how much more of the device's memory."""

import statistics
import time
from functools import partial

import torch

import ulprit
from kit import problems
from kit.architectures import ARCHITECTURES, Decoder, batch_for, built
from kit.checking import essentials, plain
from kit.training import trainer

LARGER = 768, 4096, 4, (4, 512)  # chosen: a decoder whose first step the host can judge within the part's time
PLAIN_SECONDS, CHECKED_SECONDS, FEWEST_STEPS = 1.0, 4.0, 4  # chosen


def _training(bench):
    model = Decoder(*bench.sized(LARGER, ARCHITECTURES["decoder"][2])).to(bench.device)
    step = trainer(model, torch.optim.AdamW(model.parameters(), lr=1e-5), bench.device, torch.bfloat16)
    return partial(step, *batch_for(model, bench))


def _generation(bench):
    model = built("decoder", bench, torch.float16).eval()
    prompt = batch_for(model, bench)[0][:, :32]
    return lambda: model.generate(prompt, 8)[-1].sum()


def _timed(step, seconds):
    """Of a first step, and of those that fit in after it. Reading the result waits for the device."""
    times = []
    while len(times) <= FEWEST_STEPS or sum(times[1:]) < seconds:
        start = time.perf_counter()
        step().item()
        times.append(time.perf_counter() - start)
    later = times[(len(times) + 1) // 2 :]  # the first screens come more often
    return {"first": times[0], "steps": len(times), "total": sum(times), "later_half": statistics.mean(later)}


def _with_its_peak(device, measure):
    memory = getattr(torch, device.type, None)
    if not hasattr(memory, "max_memory_allocated"):
        return measure()
    memory.reset_peak_memory_stats(device)
    return {**measure(), "peak_bytes": memory.max_memory_allocated(device)}


def _measured(bench, make, budget=None):
    plain(lambda: lambda: [make(bench)()])
    step, scale = make(bench), bench.sized(1, 0.1)
    unchecked = _with_its_peak(bench.device, partial(_timed, step, PLAIN_SECONDS * scale))
    with ulprit.check(budget=budget, quiet=True, diagnose=0) as report:
        checked = _with_its_peak(bench.device, partial(_timed, step, CHECKED_SECONDS * scale))
    found = essentials(report.to_json())
    note = (
        f"{1000 * unchecked['later_half']:.1f} ms unchecked; checked, {checked['first']:.1f} s at first, "
        f"and {checked['later_half'] / unchecked['later_half']:.2f} times as long in the later half of "
        f"{checked['steps']} steps, with {report.coverage.screened:,} of {report.coverage.checked:,} calls screened"
    )
    timing = {"unchecked": unchecked, "checked": checked}
    return {"problems": problems.of_a_report(found), "notes": [note], "timing": timing, "report": found}


def cases(bench):
    return {
        "8 tokens": partial(_measured, bench, _generation),
        "training step": partial(_measured, bench, _training),
        "training step, --budget 5": partial(_measured, bench, _training, 5),
    }
