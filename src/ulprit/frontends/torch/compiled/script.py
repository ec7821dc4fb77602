"""A small graph as a script that needs only PyTorch, and compares its compiled run with its eager one."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule

from ulprit.frontends.torch.compiled import compiler
from ulprit.frontends.torch.runtime.tensors import Layout, read
from ulprit.report.diagnosis import FAULT_MARK

SCRIPT = '''"""torch.compile gives another result than eager PyTorch. Exits with 1 if it does."""
import math
import sys
from math import inf, nan
{imports}
import torch
import torch._inductor.config
from torch import device
{settings}

{function}


def run(function, factor=1):
    torch.manual_seed(0)
{inputs}
    inputs = [{names}]
    results = [*function(*inputs)]
{gradients}    return [each.detach().cpu() for each in results + inputs if isinstance(each, torch.Tensor)]


compiled = torch.compile(f, {options})
{history}for got, expected in zip(run(compiled), run(f)):
    if got.shape != expected.shape or got.dtype != expected.dtype:
        sys.exit(print("{mark}: got", got.dtype, got.shape, "expected", expected.dtype, expected.shape) or 1)
    wrong = ~torch.isclose(got.double(), expected.double(), rtol=0, atol={limit:.3g}, equal_nan=True)
    if wrong.any():
        print(f"{mark}: {{int(wrong.sum())}} of {{wrong.numel()}} elements differ by more than {limit:.3g}")
        print("got     ", got[wrong][:4].tolist())
        print("expected", expected[wrong][:4].tolist())
        sys.exit(1)
print("right")
'''
GRADIENTS = """    roots = [each for each in results if each.requires_grad]
    leaves = [each for each in inputs if getattr(each, "requires_grad", False)]
    results += torch.autograd.grad(roots, leaves, [torch.randn_like(each).sign() for each in roots], allow_unused=True)
"""


def synthetic(args: Sequence[Any]) -> tuple[dict[int, str], list[Any]]:
    """Source for random values of the same size, and those values. Nothing if a tensor holds indices or flags."""
    makers, made, draws = {}, list(args), torch.Generator().manual_seed(0)
    for at, each in enumerate(args):
        if isinstance(each, torch.Tensor):
            if not each.is_floating_point() or not each.numel() or not each.isfinite().all():
                return {}, made
            low, high = (float(f"{float(end):.2g}") for end in torch.aminmax(each.detach()))
            makers[at] = f"torch.empty({list(each.shape)}).uniform_({low}, {high})"
            values = torch.empty(each.shape).uniform_(low, high, generator=draws)
            made[at] = torch.empty_like(each).detach().copy_(values).requires_grad_(each.requires_grad)
    return makers, made


def values_file(args: Sequence[Any]) -> bytes:
    """NumPy has no bfloat16."""
    tensors = {f"x{at}": each.detach() for at, each in enumerate(args) if isinstance(each, torch.Tensor)}
    arrays: Any = {name: read(each.float() if each.dtype == torch.bfloat16 else each) for name, each in tensors.items()}
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def _made(at: int, value: Any, makers: dict[int, str]) -> str:
    if not isinstance(value, torch.Tensor):
        return f"{value!r} * factor" if type(value) is float else repr(value)
    source = makers.get(at, f'torch.from_numpy(values["x{at}"])')
    if value.is_contiguous() or Layout.of(value).may_overlap_itself:
        source += f".to({str(value.device)!r}, {value.dtype})"
    else:
        layout = f"{list(value.shape)}, {value.stride()}, dtype={value.dtype}, device={str(value.device)!r}"
        source = f"torch.empty_strided({layout}).copy_({source})"
    return source + ".requires_grad_()" * value.requires_grad


def script_for(
    graph: GraphModule,
    args: Sequence[Any],
    makers: dict[int, str],
    options: str,
    history: Sequence[float],
    backward: bool,
    error: float,
) -> str | None:
    """None for a graph that refers to more than PyTorch's functions."""
    code = graph.graph.python_code("self")
    function = re.sub(r";  \w+( = \w+)* = None$", "", code.src.strip(), flags=re.MULTILINE)
    function = re.sub(r"def forward\(self,? ?", "def f(", function)
    foreign = [name for name in code.globals.keys() - {"torch", "math", "inf", "nan", "device"} if name in function]
    if foreign or "self." in function or not all(isinstance(each, torch.Tensor | int | float) for each in args):
        return None
    needs_values = not makers and any(isinstance(each, torch.Tensor) for each in args)
    loading = ['values = np.load(Path(__file__).with_suffix(".npz"))'] * needs_values
    return SCRIPT.format(
        imports="from pathlib import Path\n\nimport numpy as np" * needs_values,
        settings="".join(f"\n{line}" for line in [*compiler.changed_settings(), *loading]) + "\n",
        function=function,
        inputs="\n".join(f"    x{at} = {_made(at, each, makers)}" for at, each in enumerate(args)),
        names=", ".join(f"x{at}" for at in range(len(args))),
        gradients=GRADIENTS * backward,
        options=options,
        history="".join(f"run(compiled, {factor})\n" for factor in history),
        limit=error / 4,
        mark=FAULT_MARK,
    )
