"""Measures what checking costs, and rewrites the tables of docs/cost.md. Name parts to run only those.

Needs transformers, and mindstudio-probe for msprobe's column. Each row is one process, so its ratios are of one run.
"""

import argparse
import importlib.util
import itertools
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import scipy.io
import torch
from pages import DOCS, rows_of, table, write_section
from scoreboard import yardsticks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import ulprit
from ulprit.commands.compare.judging import by_its_op
from ulprit.commands.compare.operations import Given
from ulprit.commands.compare.spelling import Library
from ulprit.containment import clock
from ulprit.frontends.torch.watcher import frontend
from ulprit.session import screens

PAGE = DOCS / "cost.md"
LEAST_SECONDS = 6
WARM_UP = 2  # the first step creates the optimizer's state, so the second has new signatures too
SMALL_CALLS = 100_000


def language(batch, length, device, trains=False, compiles=False):
    from scoreboard.models import load

    model = load("AutoModelForCausalLM", "distilbert/distilgpt2", torch.float32).to(device).train(trains)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    if compiles:
        model.compile()

    def step():
        tokens = torch.randint(model.config.vocab_size, (batch, length)).to(device)
        if not trains:
            with torch.no_grad():
                return model(tokens, use_cache=False)
        optimizer.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        return optimizer.step()

    return model, step


def vision(batch, device):
    from scoreboard.models import images, load

    model = load("AutoModelForImageClassification", "microsoft/resnet-50", torch.float32).to(device)
    return model, partial(torch.no_grad()(model), images(batch, torch.float32).to(device))


def generation(device):
    from scoreboard.models import load

    model = load("AutoModelForCausalLM", "distilbert/distilgpt2", torch.float32).to(device)
    prompt = torch.randint(model.config.vocab_size, (1, 16)).to(device)

    def step(count):
        counts = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **counts)

    return step


def product(size, device):
    a, b = torch.randn(2, size, size, device=device)
    return None, lambda: torch.mm(a, b)


WORK = {
    "distilgpt2 forward, 1 × 64 tokens": partial(language, 1, 64),
    "distilgpt2 forward, 4 × 256 tokens": partial(language, 4, 256),
    "distilgpt2 training step, 4 × 256 tokens": partial(language, 4, 256, trains=True),
    "compiled distilgpt2 forward, 4 × 256 tokens": partial(language, 4, 256, compiles=True),
    "resnet-50 forward, batch 8": partial(vision, 8),
    "one product, 8192 × 8192": partial(product, 8192),
}


def seconds(step, device):
    started = time.perf_counter()
    step()
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - started


def steady(step, device, warm_up=0):
    """The mean time of a step, so that occasional audits count, and the time of the very first."""
    first = [seconds(step, device) for _ in range(warm_up)]
    times = []
    while sum(times) < LEAST_SECONDS:
        times.append(seconds(step, device))
    return statistics.mean(times), (first or times)[0]


@contextmanager
def sound_check(depth="auto", **options):
    with ulprit.check(depth, quiet=True, **options) as report:
        yield report
    if any(each.verdict != "unchecked" or each.kind not in ("skipped", "not-observable") for each in report.findings):
        sys.exit(str(report))


def msprobe_dump(model, step, device):
    """It patches PyTorch for good, so it has to come last."""
    if importlib.util.find_spec("msprobe") is None:
        return None
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        from msprobe.pytorch import PrecisionDebugger

        debugger = PrecisionDebugger(task="statistics", dump_path=folder, level="L1")

        def dumped():
            debugger.start(model)
            step()
            debugger.stop()
            debugger.step()

        return steady(dumped, device, 1)[0]


def time_row(name, device):
    model, step = WORK[name](device)
    with sound_check():  # loads the checker, which has to be there when a model is compiled
        torch.ones(3).exp()
    plain = [steady(step, device, 1)[0]]
    with sound_check():
        auto, first = steady(step, device, WARM_UP)
    plain.append(steady(step, device)[0])
    if name.startswith("compiled"):  # the other tools do not see compiled code
        return [f"{plain[0]:.2f} s", *(f"{each / statistics.mean(plain):.2f}" for each in (auto, first)), "", "", ""]
    with sound_check("full"):
        full = steady(step, device, 1)[0]
    replay = steady(partial(yardsticks.alarms, step, ["assert_close defaults"]), device)[0]
    base, others = statistics.mean(plain), [auto, first, full, replay, msprobe_dump(model, step, device)]
    return [f"{base:.2f} s", *("not run" if each is None else f"{each / base:.2f}" for each in others)]


BUDGETED = {"200 training steps, 1 × 64 tokens": (200, 1, 64), "48 of 4 × 256 tokens": (48, 4, 256)}


def budget_row(name, device):
    """The machine's speed drifts by more than is measured. So other steps come between, and earn the budget nothing."""
    count, *size = BUDGETED[name]
    _, step = language(*size, device, trains=True)
    steady(step, device, 1)
    with sound_check():
        torch.ones(3).exp()
    checked, others = [], {nullcontext: [], Empty: []}
    paused, clock.monotonic = 0.0, lambda: time.monotonic() - paused
    with sound_check(budget=5) as report:
        for _, (mode, times) in zip(range(count), itertools.cycle(others.items()), strict=False):
            checked.append(seconds(step, device))
            with _disable_current_modes(), mode():
                times.append(seconds(step, device))
            paused += times[-1]
        routes = frontend().pipeline.planner.routes.values()
        are_checked = [each.checks > 0 for route in routes for each in route.classes.values()]
    plain, empty = map(statistics.mean, others.values())
    ratios = f"{empty / plain:.3f}", f"{statistics.mean(checked) / plain:.3f}"
    return [
        f"{count * plain:.0f} s",
        *ratios,
        f"{report.coverage.percent:.1f}%",
        f"{sum(are_checked)} of {len(are_checked)}",
    ]


def peak(step, device):
    """Seconds, and the host's largest resident memory in bytes."""
    process, done, largest = psutil.Process(), threading.Event(), [0]

    def watch():
        while not done.wait(0.005):
            largest[0] = max(largest[0], process.memory_info().rss)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    taken = seconds(step, device)
    done.set()
    thread.join()
    return taken, largest[0]


def large_call(function, dtype, *shapes, device):
    inputs = [torch.empty(shape, dtype=dtype, device=device).random_(-100, 100) for shape in shapes]
    return lambda: function(*inputs), sum(each.nbytes for each in inputs)


def many_calls(count, device):
    x = torch.randn(64, device=device)

    def step():
        for _ in range(count):
            x.relu()

    return step, 0


def new_shapes(count, device):
    """No shape comes twice."""
    x = torch.ones(1000 * 1000, dtype=torch.int8, device=device)

    def step():
        for shape in itertools.islice(itertools.product(range(1, 1001), repeat=2), count):
            x[: math.prod(shape)].view(shape).neg()

    return step, 0


SIZES = {
    "distilgpt2's last product, 10,240 × 768 × 50,257": partial(
        large_call, torch.mm, torch.float32, (10_240, 768), (768, 50_257)
    ),
    "softmax, 10,240 × 50,257": partial(large_call, partial(torch.softmax, dim=1), torch.float32, (10_240, 50_257)),
    "neg of 2³¹ + 2²⁰ int8 elements": partial(large_call, torch.neg, torch.int8, (2**31 + 2**20,)),
    "100,000 small calls": partial(many_calls, 10**5),
    "1,000,000 small calls": partial(many_calls, 10**6),
    "100,000 with ever new shapes": partial(new_shapes, 10**5),
    "1,000,000 with ever new shapes": partial(new_shapes, 10**6),
}


def memory_row(name, device):
    step, input_bytes = SIZES[name](device=device)
    with sound_check():  # loads the checker
        torch.ones(3, device=device).exp()
    plain_seconds, plain_bytes = peak(step, device)
    cells = [f"{input_bytes / 2**20:,.0f} MiB", f"{plain_seconds:.1f} s"]
    for depth in ("auto", "full") if input_bytes else ("auto",):
        with sound_check(depth):
            taken, largest = peak(step, device)
        cells += [f"{taken:.1f} s", f"{max(0, largest - plain_bytes - input_bytes) / 2**20:,.0f} MiB"]
    return [*cells, "", ""][:6]


WORKSPACES = {f"8192 × 8192, {name}": dtype for name, dtype in (("double", np.float64), ("single", np.float32))}


def workspace_row(name, _):
    """A reordered product, and one whose second half lacks a term in one row. The files are loaded first."""
    a, b = np.random.default_rng(0).random((2, 8192, 8192), WORKSPACES[name])
    started = time.perf_counter()
    wrong = a @ b
    plain, reordered = time.perf_counter() - started, a[:, :4096] @ b[:4096] + a[:, 4096:] @ b[4096:]
    wrong[4096, 4096:] = a[4096, :-1] @ b[:-1, 4096:]
    with tempfile.TemporaryDirectory() as folder:
        scipy.io.savemat(file := Path(folder, "run.mat"), {"A": a, "B": b, "reordered": reordered, "wrong": wrong})
        del a, b, wrong, reordered
        library = Library()
        a, b, *results = (library.array(file, each) for each in ("A", "B", "reordered", "wrong"))
    cells, loaded = [f"{plain:.1f} s"], psutil.Process().memory_info().rss
    for result in results:
        found = []
        taken, largest = peak(lambda: found.append(by_its_op("matmul", Given([a, b], [result], None, True), "")), "cpu")  # noqa: B023
        cells.append(f"`{found[0].judgement.verdict}`, {taken / plain:.2f}, {(largest - loaded) / 2**20:,.0f} MiB")
    return cells


def generation_row(_, device):
    """Two short runs are the warm-up, as for the other rows. In the long one every further length is new."""
    step = generation(device)
    short, long = partial(step, 4), partial(step, 200)
    with sound_check():
        short()
    plain = [seconds(long, device)]
    with sound_check():
        for _ in range(WARM_UP):
            short()
        checked = seconds(long, device)
    plain.append(seconds(long, device))
    return [f"{statistics.mean(plain):.1f} s", f"{checked / statistics.mean(plain):.2f}"]


JITTED = {"a transformer of 0.1 million parameters": (64, 8, 32), "one of 1.7 million": (256, 8, 64)}


def jitted_row(name, _):
    """The warm-up lasts until the host has had its first ten seconds."""
    from scoreboard.jitted import training

    step = training(*JITTED[name])
    plain = [steady(step, "cpu", WARM_UP)[0]]
    with sound_check():
        first, started = seconds(step, "cpu"), time.perf_counter()
        while time.perf_counter() - started < screens.AUDIT_PERCENT / 100 * screens.AUDIT_RESERVE_SECONDS + 2 - first:
            step()
        checked = statistics.mean(steady(step, "cpu")[0] for _ in range(5))
    plain.append(steady(step, "cpu")[0])
    return [f"{1e3 * statistics.mean(plain):.1f} ms", f"{checked / statistics.mean(plain):.2f}", f"{first:.1f} s"]


class Empty(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


SMALL_OPS = {"relu of 64 elements": lambda x, y: x.relu(), "the sum of two such tensors": torch.add}


def small_row(name, device):
    x, y = torch.randn(2, 64, device=device).unbind()
    call = partial(SMALL_OPS[name], x.clone(), y.clone())
    each_call = []
    for watching in (Empty, sound_check, Empty):
        with watching():
            timeit.timeit(call, number=SMALL_CALLS // 10)
            each_call.append(timeit.timeit(call, number=SMALL_CALLS) / SMALL_CALLS)
    empty = (each_call[0] + each_call[2]) / 2
    return [f"{1e6 * empty:.1f} µs", f"{1e6 * each_call[1]:.1f} µs", f"{each_call[1] / empty:.1f}"]


def traffic_row(name, _):
    from scoreboard.traffic import row

    return row(WIDTHS[name])


WIDTHS = {"0.4 million parameters": 300, "5.8 million parameters": 1200}
PARTS = {
    "generation": (generation_row, ["distilgpt2 `generate`, 200 tokens"], ["plain", "auto"]),
    "jitted": (jitted_row, JITTED, ["plain", "auto", "auto, first step"]),
    "small": (small_row, SMALL_OPS, ["an empty dispatch mode", "auto", "ratio"]),
    "traffic": (traffic_row, WIDTHS, ["kernels, plain", "kernels, checked", "waits", "bytes read", "calls judged"]),
    "time": (time_row, WORK, ["plain", "auto", "auto, first step", "full", "float64 replay", "msprobe's dump"]),
    "budget": (budget_row, BUDGETED, ["plain", "an empty dispatch mode", "--budget 5", "calls checked", "signatures"]),
    "memory": (memory_row, SIZES, ["inputs", "plain", "auto", "extra memory", "full", "extra memory"]),
    "workspace": (workspace_row, WORKSPACES, ["the product", "reordered", "one term lost"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--device", default="cpu", help="the page is rewritten only for the CPU")
    parser.add_argument("--rows", default="", metavar="REGEX", help="measure only these rows again")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    for part in options.parts or PARTS:
        measure, names, header = PARTS[part]
        if options.one:
            torch.manual_seed(0)
            return print(json.dumps(measure(options.one, options.device)))
        rows = {cells[0]: cells for cells in rows_of(PAGE, part)} if options.device == "cpu" else {}
        for name in filter(re.compile(options.rows).search, names):
            command = [sys.executable, Path(__file__), part, "--one", name, "--device", options.device]
            output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
            rows[name] = [name, *json.loads(output.splitlines()[-1])]
            print(*rows[name], sep=" | ", flush=True)
            if options.device == "cpu":
                write_section(PAGE, part, table(["", *header], [rows[each] for each in names if each in rows]))
    return None


if __name__ == "__main__":
    main()
