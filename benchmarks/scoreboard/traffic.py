"""What a steady training step with foreach AdamW asks of an accelerator, counted on the simulated device."""

from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import ulprit
from scoreboard.depths import past_the_warm_up
from ulprit import simulator
from ulprit.simulator.device import counted

LAYERS, SETTLING_STEPS, STEPS = 4, 20, 40


@contextmanager
def _group():
    dist.init_process_group(f"cpu:fake,{simulator.NAME}:fake", store=FakeStore(), rank=0, world_size=2)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _reduced(_, bucket):
    """The group has no other rank, and its own futures carry no value."""
    dist.all_reduce(bucket.buffer())
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def steady_steps(width, is_checked=True):
    """Under DDP. Their traffic, and how many of their calls the host has judged."""
    simulator.install()
    torch.manual_seed(0)
    layers = [each for _ in range(LAYERS) for each in (torch.nn.Linear(width, width), torch.nn.Tanh())]
    model, x = torch.nn.Sequential(*layers).to(simulator.NAME), torch.randn(32, width).to(simulator.NAME)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, foreach=True)

    def steps(count):
        for _ in range(count):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def judged():
        return sum(each["calls"] for each in report.to_json()["ops"] if each["method"] in ("full", "sample"))

    with _group(), past_the_warm_up(0), ulprit.check(quiet=True) if is_checked else nullcontext() as report:
        model = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
        model.register_comm_hook(None, _reduced)
        steps(SETTLING_STEPS)
        before = report and judged()
        with counted() as traffic:
            steps(STEPS)
        return traffic, report and judged() - before


def row(width):
    (plain, _), (checked, judged) = steady_steps(width, is_checked=False), steady_steps(width)
    per_step = [plain.kernels, checked.kernels, checked.reads - plain.reads, checked.bytes_read, judged]
    return [f"{each / STEPS:,.{2 * (each < 10 * STEPS)}f}" for each in per_step]
