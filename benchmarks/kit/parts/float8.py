"""Scaled products of float8 factors."""

from functools import partial

import torch

from kit.checking import examined
from ulprit.frontends.torch.runtime.devices import describe_device

CALLS = 3  # chosen: the host judges the first, and the device screens the others


def _quantised(x, dtype, by_row):
    largest = x.abs().amax(1, keepdim=True) if by_row else x.abs().amax()
    scale = largest / torch.finfo(dtype).max
    return (x / scale).to(dtype), scale


def _product(bench, formats, by_row=False, is_fast=False, result=torch.bfloat16):
    is_mi300 = describe_device(bench.device).get("gcnArchName", "").startswith("gfx94")
    dtypes = [getattr(torch, f"float8_{each}{'fnuz' if is_mi300 else 'fn' * (each == 'e4m3')}") for each in formats]
    rows, terms, columns = bench.sized((256, 4096, 512), (16, 128, 32))
    calls = []
    for _ in range(CALLS):
        a, a_scale = _quantised(torch.randn(rows, terms), dtypes[0], by_row)
        b, b_scale = _quantised(torch.randn(columns, terms), dtypes[1], by_row)
        a, b, a_scale, b_scale = (each.to(bench.device) for each in (a, b, a_scale, b_scale))
        calls.append((a, b.T, a_scale, b_scale.view(1, -1) if by_row else b_scale))  # cuBLASLt wants b by columns
    return lambda: [torch._scaled_mm(*each, out_dtype=result, use_fast_accum=is_fast) for each in calls]


def cases(bench):
    forms = {
        "a scale for each tensor": {"formats": ("e4m3", "e4m3")},
        "fast accumulation": {"formats": ("e4m3", "e4m3"), "is_fast": True},
        "a scale for each row": {"formats": ("e4m3", "e4m3"), "by_row": True},
        "e5m2 by e4m3, into float32": {"formats": ("e5m2", "e4m3"), "result": torch.float32},
    }
    return {name: partial(examined, partial(_product, bench, **form), "_scaled_mm") for name, form in forms.items()}
