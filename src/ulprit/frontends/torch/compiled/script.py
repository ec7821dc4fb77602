"""A small graph as a repro, which compares its compiled run with its eager one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule

from ulprit.diagnosis import repro, values
from ulprit.diagnosis.repro import CLOSE, UNEQUAL, Check, Script
from ulprit.diagnosis.trial import HOST, Operand, Trial
from ulprit.frontends.torch.compiled import compiler
from ulprit.frontends.torch.compiled.runs import Pass
from ulprit.frontends.torch.experiments import source
from ulprit.frontends.torch.runtime.tensors import Layout, dtype_name, read
from ulprit.numerics.formats import Array
from ulprit.verdicts import Kind, Problem

ANY_FINITE_ERROR = 1e38  # nearly all that float32 holds, where the fault is a NaN or an infinity
GRADIENTS = (
    "roots = [each for each in results if each.requires_grad]",
    'leaves = [each for each in inputs if getattr(each, "requires_grad", False)]',
    "above = [torch.randn_like(each).sign() for each in roots]",
    "results += torch.autograd.grad(roots, leaves, above, allow_unused=True)",
)
VALUES = "np.concatenate([np.ravel(each.tolist()) for each in tensors])"
TYPES = 'np.array([f"{each.dtype} {list(each.shape)}" for each in tensors])'


@dataclass(frozen=True)
class Inputs:
    """A graph's arguments as a trial, with the program's own values, and the names of those that need a gradient."""

    trial: Trial
    own: dict[str, Array]
    trained: frozenset[str]

    @staticmethod
    def of(args: Sequence[Any]) -> Inputs | None:
        """None if one of them is no tensor or number."""
        if not all(isinstance(each, torch.Tensor | int | float) for each in args):
            return None
        named = {f"x{at}": each for at, each in enumerate(args)}
        tensors = {name: each for name, each in named.items() if isinstance(each, torch.Tensor)}
        device = next((str(each.device) for each in tensors.values() if not each.is_cpu), HOST)
        for name, each in tensors.items():
            shape, is_usual = tuple(each.shape), each.is_contiguous() or Layout.of(each).may_overlap_itself
            pattern, place = (
                None if is_usual else (shape, each.stride()),
                None if str(each.device) == device else str(each.device),
            )
            named[name] = Operand(
                name, shape, dtype_name(each.dtype), name, pattern, device=place, anchor=(0,) * each.ndim
            )
        own = {name: read(each.detach()) for name, each in tensors.items()}
        trained = frozenset(name for name, each in tensors.items() if each.requires_grad)
        return Inputs(Trial(tuple(named.items()), len(args), device), own, trained)

    def synthetic(self) -> Inputs:
        """With random values of the same range."""
        trial = self.trial
        for each in trial.operands:
            trial = trial.with_fill(each.memory, values.candidates(each, self.own[each.name], distinct=True)[-1])
        return replace(self, trial=trial)

    def made(self) -> list[Any]:
        args, _ = source.built(self.trial, self.trial.device, values.own_contents(self.trial, self.own))
        return [each.requires_grad_() if f"x{at}" in self.trained else each for at, each in enumerate(args)]

    def spelled(self) -> str:
        """Its numbers are multiplied by `factor`."""
        return ", ".join(
            f"{name}.requires_grad_()"
            if name in self.trained
            else source.literal(each) + " * factor" * (type(each) is float)
            for name, each in self.trial.arguments
        )


def script_for(
    graph: GraphModule, inputs: Inputs, options: str, history: Sequence[float], which: Pass, fault: Problem
) -> Script | None:
    """None for a graph that refers to more than PyTorch's functions."""
    code, trial = graph.graph.python_code("self"), inputs.trial
    function = re.sub(r";  \w+( = \w+)* = None$", "", code.src.strip(), flags=re.MULTILINE)
    function = re.sub(r"def forward\(self,? ?", "def f(", function)
    foreign = [name for name in code.globals.keys() - {"torch", "math", "inf", "nan", "device"} if name in function]
    if foreign or "self." in function:
        return None
    is_of_types, error = fault.kind is Kind.WRONG_METADATA, fault.example.error if fault.example else 0.0
    body = (
        "torch.manual_seed(0)",
        f"inputs = [{inputs.spelled()}]",
        "results = [*function(*inputs)]",
        *GRADIENTS * (which is Pass.BACKWARD),
        "tensors = [each for each in results + inputs if isinstance(each, torch.Tensor)]",
        f"return {TYPES if is_of_types else VALUES}",
    )
    expected = (
        *(f'run("{trial.device}", factor={factor})' for factor in history),
        f'expected = run("{trial.device}", f)',
    )
    wrong = UNEQUAL if is_of_types else CLOSE.format(f"{ANY_FINITE_ERROR if error is None else error / 4:.3g}")
    check = Check(body, wrong, expected, ", function=compiled, factor=1")
    lines = [*function.splitlines(), "", f"compiled = torch.compile(f, {options})", ""]
    lines += repro.testing(source.building(trial), check, "", trial.device)
    imports = [
        "import torch",
        "import torch._inductor.config",
        "import math",
        "from math import inf, nan",
        "from torch import device",
    ]
    title = "torch.compile gives another result than eager PyTorch"
    return repro.script(title, imports, compiler.changed_settings(), lines, values.own_contents(trial, inputs.own))
