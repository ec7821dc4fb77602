"""Run by test_three_ranks.py. Each rank checks every scenario in turn, and writes its reports into the given folder."""

import json
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from faulty_links import flip_a_bit, planted
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ulprit

SIZE = 3


def check(**options):
    """At full depth no call is left out, however slow the machine is."""
    return ulprit.check(**{"depth": "full", "only": "*c10d*", "quiet": True, "diagnose": 0, **options})


def network():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(48, 96), torch.nn.ReLU(), torch.nn.Linear(96, 48))
    torch.manual_seed(dist.get_rank())
    return model


def train(model, is_shared=False):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if is_shared:
        torch.manual_seed(0)
    for _ in range(3):
        model(torch.randn(6, 48)).square().mean().backward()
        if not is_shared:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return [getattr(each, "_local_tensor", each).detach() for each in model.parameters()]


def ddp(hook=None):
    model = torch.nn.parallel.DistributedDataParallel(network(), bucket_cap_mb=0.01, gradient_as_bucket_view=True)
    if hook is not None:
        model.register_comm_hook(None, hook)
    return train(model)


def dividing_afterwards(_, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0].div_(SIZE))


def fsdp2():
    model, mesh = network(), init_device_mesh("cpu", (SIZE,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return train(model)


def tensor_parallel():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return train(parallelize_module(network(), init_device_mesh("cpu", (SIZE,)), plan), is_shared=True)


def reductions():
    ops = dist.ReduceOp
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int8):
        for op in (ops.SUM, ops.MAX, ops.MIN, ops.PRODUCT, *([] if dtype.is_floating_point else [ops.BXOR])):
            for length in (0, 5, 20_001):
                dist.all_reduce(((torch.rand(length) + 0.5) * 20 * torch.randn(length).sign()).to(dtype), op)
    dist.all_reduce(torch.rand(3000) < 0.2)
    dist.all_reduce(torch.randn(3000, dtype=torch.complex64))
    dist.all_reduce(torch.randn(2, 3, 40, 40).to(memory_format=torch.channels_last))
    dist.all_reduce(torch.tensor([torch.inf, torch.nan, 1.0, -0.0]) * (dist.get_rank() - 1))
    dist.all_reduce(torch.tensor(1.0))
    dist.all_reduce_coalesced([torch.randn(5), torch.randn(3000)])
    dist.reduce(torch.randn(3000), 1)
    dist.reduce_scatter(torch.empty(2000), [torch.randn(2000) for _ in range(SIZE)])
    dist.reduce_scatter_tensor(torch.empty(2, 1000), torch.randn(6, 1000))
    for each in functional.reduce_scatter_tensor_coalesced([torch.randn(9), torch.randn(6, 2)], "sum", [0, 0], "0"):
        each + 1


def movements():
    rank = dist.get_rank()
    gathered = torch.randn(SIZE, 50)
    dist.all_gather_into_tensor(gathered.view(-1), gathered[rank])
    dist.all_gather([torch.empty(4, 2) for _ in range(SIZE)], torch.randn(2, 4).T)
    dist.distributed_c10d.all_gather_coalesced(
        [[torch.empty(2), torch.empty(3)] for _ in range(SIZE)], [torch.randn(2), torch.randn(3)]
    )
    sent, received = [(rank + 2 * each) % 4 for each in range(SIZE)], [(each + 2 * rank) % 4 for each in range(SIZE)]
    dist.all_to_all_single(torch.empty(sum(received), 5), torch.randn(sum(sent), 5), received, sent)
    functional.all_to_all_single(torch.randn(sum(sent), 5), received, sent, dist.group.WORLD) + 1
    functional.broadcast(torch.randn(5), 2, dist.group.WORLD) + 1
    dist.broadcast(torch.randn(7), 1)
    dist.gather(torch.randn(3), [torch.empty(3) for _ in range(SIZE)] if rank == 2 else None, 2)
    dist.scatter(torch.empty(3), [torch.randn(3) for _ in range(SIZE)] if rank == 1 else None, 1)
    dist.all_gather_object([None] * SIZE, "x" * rank)


def asynchronous():
    buffer = torch.randn(4, 3000)
    works = [dist.all_reduce(each, async_op=True) for each in buffer]
    works[3].wait()
    works[2].get_future().wait()
    while not works[1].is_completed():
        pass
    works[0].wait()
    buffer.numpy()[...] = 0
    with torch.inference_mode():
        functional.all_reduce(torch.randn(5), "sum", dist.group.WORLD).add_(1)


def subgroup():
    group = dist.new_group([1, 2])
    if dist.get_rank():
        dist.all_reduce(torch.randn(9), group=group)
        dist.broadcast(torch.randn(9), 2, group=group)


def sums(times=4):
    for _ in range(times):
        dist.all_reduce(torch.randn(9))


def send():
    if dist.get_rank() < 2:
        (dist.recv if dist.get_rank() else dist.send)(torch.ones(2), 1 - dist.get_rank())


PROGRAMS = {
    each.__name__: each for each in (ddp, fsdp2, tensor_parallel, reductions, movements, asynchronous, subgroup)
}
PROGRAMS |= {
    "ddp_in_16_bits": lambda: ddp(default_hooks.fp16_compress_hook),
    "ddp_with_a_callback": lambda: ddp(dividing_afterwards),
}
FAULTS = {
    "ddp_result": (ddp, "allreduce_", 1, {"after": flip_a_bit}),
    "ddp_lost": (ddp, "allreduce_", 2, {"before": torch.Tensor.zero_}),
    "fsdp2_gather": (fsdp2, "_allgather_base_", 2, {"after": flip_a_bit}),
    "fsdp2_scatter": (fsdp2, "_reduce_scatter_base_", 0, {"after": flip_a_bit}),
    "tensor_parallel_doubled": (tensor_parallel, "allreduce_", 1, {"before": lambda x: x.mul_(2)}),
    "broadcast": (movements, "broadcast_", 0, {"after": flip_a_bit}),
    "all_to_all": (movements, "alltoall_base_", 1, {"after": flip_a_bit}),
    "subgroup_broadcast": (subgroup, "broadcast_", 1, {"after": flip_a_bit}),
    "last_bit": (sums, "allreduce_", 2, {"after": lambda x: flip_a_bit(x, bit=0)}),
}


def scenarios(rank):
    for name, program in PROGRAMS.items():
        torch.manual_seed(rank)
        with check() as report:
            weights = program()
        assert weights is None or all(map(torch.equal, weights, program())), name
        yield name, report
    for name, (program, op, faulty, fault) in FAULTS.items():
        with planted(op, faulty, **fault), check() as report:
            program()
            dist.barrier()  # after which every rank has noted its results
        yield name, report
    with nullcontext() if rank == 1 else check() as report:
        sums()
        dist.barrier()
    yield "unchecked_rank", report
    sums(rank)
    with check() as report:
        sums(5 - rank)
        dist.barrier()
    yield "late_start", report
    with check(only=["*c10d*", "mm"][rank == 2]) as report:
        sums()
        dist.barrier()
    yield "left_out", report
    with check() as report:
        dist.broadcast(torch.ones(4, dtype=torch.float16 if rank == 2 else torch.bfloat16), 0)
        dist.barrier()
    yield "other_dtype", report
    with check() as report:
        send()
        sums()
    yield "after_a_seen_send", report
    send()
    with check() as report:
        sums()
        dist.barrier()
    yield "after_an_unseen_send", report


def main(rank, folder):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), SIZE), rank=rank, world_size=SIZE)
    reports = {}
    for name, report in scenarios(rank):
        reports[name] = report and report.to_json()
        dist.barrier()
    (folder / f"{rank}.json").write_text(json.dumps(reports))
    dist.destroy_process_group()


if __name__ == "__main__":
    with check():  # so that the ranks need not load the checker each
        torch.ones(1)
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), SIZE, start_method="fork")
