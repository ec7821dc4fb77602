"""What a simulated case is: a small program, and kernels that the simulated device uses while it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import torch

from ulprit import simulator
from ulprit.settings import op_matches

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Mechanism(Enum):
    """How accelerators really go wrong."""

    REUSED_BUFFER = "an input's buffer reused for the output"
    IGNORED_STRIDES = "strides ignored, or a non-contiguous output never written"
    WRAPPED_INDEX = "an index that wraps"
    WRONG_TAIL = "a wrong tail or boundary tile"
    STALE_DATA = "a race, a read before the write, a stale buffer"
    STRAY_WRITE = "a write outside the output"
    DROPPED_FLAG = "a flag or factor dropped"
    NARROW_SUMS = "partial sums in low precision"
    FLIPPED_BIT = "a rare flipped bit"
    WRONG_FORMULA = "a wrong formula or special value"


@dataclass(frozen=True)
class Case:
    name: str
    family: str
    dtype: torch.dtype
    program: Callable[[torch.dtype], object]
    kernels: Callable[[], dict[str, simulator.Kernel]]  # made anew for each run, since some keep state
    mechanism: Mechanism | None = None  # None for a lawful variation
    verdicts: tuple[str, ...] = ("bug",)  # the right answers
    applies: Callable[..., bool] | None = None  # to these arguments, if a variation's kernel ignores some options

    def __str__(self):
        return f"{self.family}-{self.name}-{str(self.dtype).removeprefix('torch.')}"

    def run(self, planted=True):
        torch.manual_seed(0)
        with simulator.replaced(self.kernels() if planted else {}):
            self.program(self.dtype)

    def is_culprit(self, op):
        return op_matches(op, self.kernels())


FAULTS: list[Case] = []
VARIATIONS: list[Case] = []


def _registrar(cases, kernels, dtypes, **fields):
    def register(program):
        family = program.__module__.rpartition(".")[2]
        cases.extend(Case(program.__name__, family, dtype, program, kernels, **fields) for dtype in dtypes)
        return program

    return register


def fault(mechanism, kernels, dtypes=FLOATS):
    """Decorates `program(dtype)`. The fault must be a `bug` of a replaced op; narrow sums may be `imprecise`."""
    verdicts = ("bug", "imprecise") if mechanism is Mechanism.NARROW_SUMS else ("bug",)
    return _registrar(FAULTS, kernels, dtypes, mechanism=mechanism, verdicts=verdicts)


def variation(kernels, dtypes=FLOATS, verdicts=("exact", "rounding"), applies=None):
    """Decorates `program(dtype)`. A named shortcut passes `verdicts=("imprecise",)`."""
    return _registrar(VARIATIONS, kernels, dtypes, verdicts=verdicts, applies=applies)


def normal(*shape, dtype):
    return torch.randn(*shape, dtype=torch.float64).to(dtype).to(simulator.NAME)


def uniform(*shape, dtype):
    return torch.rand(*shape, dtype=torch.float64).to(dtype).to(simulator.NAME)


@dataclass(frozen=True)
class RealFault:
    """A fault of PyTorch's own CPU kernels. `repro()` returns what it gets and what is right."""

    verdict: str
    ops: tuple[str, ...]
    repro: Callable[[], tuple[object, object]]
    reported: int | None = None  # the number of its issue or pull request in pytorch/pytorch


REAL_FAULTS: list[RealFault] = []


def real_fault(verdict, *ops, reported=None):
    def register(repro):
        REAL_FAULTS.append(RealFault(verdict, ops, repro, reported))
        return repro

    return register
