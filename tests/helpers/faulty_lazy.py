"""Simulated faults in PyTorch's lazy device. Importing this as a plug-in plants the one that FAULT names."""

import os
import warnings
from contextlib import contextmanager

import torch
from torch._lazy import ts_backend

if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "Lazy"):
    ts_backend.init()


def _tanh(x, scale):
    return torch.sigmoid(x * 2).mul(2).sub(1).mul(scale)


def wrong_tanh(x):
    return _tanh(x, 1.25)


def wrongly_fused_tanh(x):
    """Only right after a negation that has not been computed yet."""
    graph = torch._C._lazy._get_tensors_text([torch._to_functional_tensor(x)])
    last = [line for line in graph.splitlines() if "ROOT" in line]
    return _tanh(x, 1.25) if "aten::neg" in last[0] else x.cpu().tanh().to(x.device)


def _plant(library, kernel, op="tanh"):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(op, kernel, "Lazy")


@contextmanager
def planted(kernel, op="tanh"):
    with torch.library._scoped_library("aten", "IMPL") as library:
        _plant(library, kernel, op)
        yield


if "FAULT" in os.environ:
    _plant(library := torch.library.Library("aten", "IMPL"), globals()[os.environ["FAULT"]])
