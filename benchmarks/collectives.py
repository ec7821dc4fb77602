"""The figures of docs/collectives.md: what a checksum could miss, and what notes cost two ranks on gloo."""

import os
import tempfile
import time
from contextlib import nullcontext
from functools import reduce

import ml_dtypes
import numpy as np
import torch
import torch.distributed as dist

import ulprit
from ulprit.judging.collectives.digests import Place, Reduction, of_reduced
from ulprit.judging.collectives.verdict import Notes, judge

LENGTH = 2**22  # elements, about those of one of DDP's buckets


def outcome(given, result):
    gave = {rank: {Place(0, None, None): of_reduced(each, Reduction.SUM, 1, 0)} for rank, each in enumerate(given)}
    got = {0: {Place(0, None, None): of_reduced(result, Reduction.SUM, 1, 0)}}
    return judge(Notes(Reduction.SUM, 0, 0, range(len(given)), gave, got))


def sensitivity():
    print("dtype, ranks, missable, closeness of a sound ring, verdict if one contribution is lost")
    for dtype in (np.float32, np.float16, ml_dtypes.bfloat16):
        for ranks in (2, 8, 64):
            rng = np.random.default_rng(0)
            given = [rng.standard_normal(LENGTH // 16, np.float32).astype(dtype) for _ in range(ranks)]
            sound, lost = (outcome(given, reduce(np.add, each)) for each in (given, given[1:]))
            figures = f"{sound.missable:.1g}, {sound.judgement.closeness:.2f}"
            print(f"{np.dtype(dtype)}, {ranks}, {figures}, {lost.judgement.verdict}")


def cost(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    small, large, gathered = torch.zeros(8), torch.zeros(LENGTH), torch.zeros(2 * LENGTH)
    calls = {
        "all-reduce of 8 elements": (lambda: dist.all_reduce(small), 300),
        "all-reduce of 16 MiB": (lambda: dist.all_reduce(large), 20),
        "all-gather of 2 x 16 MiB": (lambda: dist.all_gather(list(gathered.chunk(2)), large), 20),
    }
    modes = {"plain": None, "noted": {"depth": "full"}, "left out": {"budget": 1e-6}}
    for name, (call, times) in calls.items():
        figures = []
        for mode, options in modes.items():
            with nullcontext() if options is None else ulprit.check(quiet=True, **options):
                call()
                started = time.process_time()
                for _ in range(times):
                    call()
                figures.append(f"{mode} {(time.process_time() - started) / times * 1e3:.2g} ms")
            dist.barrier()
        if rank == 0:
            print(f"{name}, processor time of one rank: {', '.join(figures)}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sensitivity()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(cost, (f"{folder}/store",), 2)
