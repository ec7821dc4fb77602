"""One call over and over, bit for bit. A flipped low bit lies inside any allowance, and only a repeat shows it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ulprit.containment import clock
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.tensors import is_addressable, read, tensors_in
from ulprit.judging.problems import exactly, wrong_result
from ulprit.numerics.formats import Array
from ulprit.verdicts import Problem

# Chosen: short, so that every op gets its turn; an odd number of runs vote.
FEWEST_REPEATS, SECONDS, VOTERS = 60, 0.15, 5
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Soaked:
    op: str
    runs: int = 0
    failures: int = 0
    problem: Problem | None = None


def soak_the_last_call(program: Callable[[], object], note_running: Callable[[str], None]) -> Soaked:
    """In the place where the program makes it: elsewhere, a lazy device's tensors would lack their wrappers."""
    ops, soaked = list[Any](), list[Soaked]()

    def note(op: Any, types: object, args: Any, kwargs: Any) -> Any:
        if describe_op(op).computes and torch.Tag.view_copy not in op.tags:
            ops.append(op)
            if len(ops) == last:
                note_running(str(op))
                try:
                    soaked.append(soak(op, args, kwargs))
                finally:
                    note_running("")
        return op(*args, **kwargs)

    last = 0
    for _ in range(2):  # the first run counts its calls
        with hooks.unobserved(), hooks.observed_only_by(hooks.Mode(note)):
            program()
        last = 2 * len(ops)
    return soaked[0]


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()])


def soak(op: Any, args: Any, kwargs: Any) -> Soaked:
    """The comparison stays on the device, and the host confirms a mismatch. Overwritten inputs are put back."""
    soaked, inputs = Soaked(str(op)), list(tensors_in([args, kwargs]))

    def run(restores: bool) -> torch.Tensor:
        for tensor, original in zip(inputs, originals, strict=True) if restores else ():
            if is_addressable(tensor):  # a lazy device's ops write nothing
                tensor.copy_(original)
        return next(tensors_in(op(*args, **kwargs)))

    with hooks.unobserved():
        originals = [each.to("cpu", copy=True) for each in inputs]
        voters = [read(run(restores=True)) for _ in range(VOTERS)]
        [(bits, votes)] = Counter(each.tobytes() for each in voters).most_common(1)
        if votes <= VOTERS // 2:
            return soaked  # it never repeats, as a Winograd kernel with atomics may, and the judge has had its say
        usual = next(each for each in voters if each.tobytes() == bits)
        odd = [each for each in voters if each.tobytes() != bits]
        soaked.runs, deadline, on_device = VOTERS, clock.monotonic() + SECONDS, None
        while soaked.runs < FEWEST_REPEATS or clock.monotonic() < deadline:
            result, soaked.runs = run(restores=bool(odd) or on_device is None), soaked.runs + 1
            if on_device is not None and torch.equal(_bits(result), on_device):
                continue
            if (values := read(result)).tobytes() == bits:
                on_device = _bits(result).clone() if is_addressable(result) else None
            else:
                soaked.failures, odd = soaked.failures + 1, odd[:1] or [values]
    soaked.failures += VOTERS - votes
    soaked.problem = _problem(odd[0], usual, soaked) if odd else None
    return soaked


def _problem(odd: Array, usual: Array, soaked: Soaked) -> Problem | None:
    found = exactly(odd, usual)
    is_rounding = "conv" in soaked.op and found.error.max() < 2**-6 and found.wrong.mean() > 2**-6
    if is_rounding or not found.wrong.any():  # transformed tiles are no integers, so their atomics may vary
        soaked.failures = 0
        return None
    problem = wrong_result(found, "these inputs leave no room for another order of rounding, and the other runs agree")
    return replace(problem, summary=f"{problem.summary}, in {soaked.failures:,} of {soaked.runs:,} identical calls")
