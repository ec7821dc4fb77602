"""Simulated faults in gloo's collectives, planted below the dispatcher, where a faulty link or device would be."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves


def flip_a_bit(tensor, at=-2, bit=22):
    tensor.view(-1).view(torch.int32)[at] ^= 1 << bit


@contextmanager
def planted(op, rank, before=None, after=None):
    """On one rank, `before` changes the first argument's first tensor as the call starts, and `after` its last."""
    original = torch.library.get_kernel(f"c10d::{op}", "CPU")

    def kernel(keys, *args):
        tensors, is_faulty = tree_leaves(args[0]), dist.get_rank() == rank
        if is_faulty and before:
            before(tensors[0])
        result = original.call_boxed(keys, *args)
        if is_faulty and after:
            dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
            after(tensors[-1])
            done = torch.futures.Future()
            done.set_result(tensors)
            work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
            return (*result[:-1], work) if isinstance(result, tuple) else work
        return result

    with torch.library._scoped_library("c10d", "IMPL") as library:
        library.impl(op, kernel, "CPU", with_keyset=True)
        yield
