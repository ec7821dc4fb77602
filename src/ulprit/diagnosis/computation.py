"""What a frontend has to offer of a piece of work: its graph, another run of it, and its source code."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ulprit.diagnosis.experiments import Setting
from ulprit.diagnosis.repro import Baseline
from ulprit.judging.graph import Graph
from ulprit.judging.jitter.fit import CodeUnderTest
from ulprit.judging.judge import GraphRun
from ulprit.numerics.formats import Array
from ulprit.report.findings import MOST_LISTED, GraphOp
from ulprit.report.source_lines import where
from ulprit.rules.call import named_outputs


@dataclass(frozen=True)
class Source:
    """`body` finds the inputs as NumPy arrays x0, x1, …, and `device`. It sets `result` to the list of results."""

    body: Sequence[str]
    definitions: Sequence[str] = ()
    baselines: Sequence[Baseline] = ()


@dataclass(frozen=True)
class Statement:
    """One op of a function, and the line that it comes from."""

    op: str
    line: tuple[str, int] | None


def listed(statements: Sequence[Statement], root: Path) -> list[GraphOp]:
    return [GraphOp(each.op, each.line and where(each.line, root)) for each in statements[:MOST_LISTED]]


class Computation(ABC):
    """One op or a whole function, from arrays to arrays.

    Experiments give it inputs of other sizes and dtypes, at which it may raise TypeError or ValueError. They send it to
    other processes, so it has to pickle, or to offer a `part` that does.
    """

    name: str
    code = CodeUnderTest()
    imports: Sequence[str] = ()  # lines of a repro
    settings: Sequence[Setting] = ()
    signature: Hashable = None  # equal where the same kernel runs, on inputs of the same shapes and dtypes
    survives_a_fork = True
    may_not_end = False  # on other inputs, like a while loop
    variables: Sequence[tuple[str, str]] = ()  # for the environment of a fresh process

    @abstractmethod
    def graph(self, inputs: Sequence[Array]) -> Graph: ...

    @abstractmethod
    def run(self, inputs: Sequence[Array], device: str) -> Sequence[Array | None]: ...

    @abstractmethod
    def source(self, inputs: Sequence[Array], device: str) -> Source: ...

    def inputs_of(self, args: Sequence[Any]) -> list[Array]:
        """Copies on the host of the program's arguments. May raise NoJudgement."""
        return list(map(np.array, args))

    def applied(self, settings: Iterable[tuple[str, Any]]) -> AbstractContextManager[Any]:
        return nullcontext()

    def outline(self) -> Sequence[Statement]:
        """The ops of a function, without running any."""
        return ()

    def statements(self, inputs: Sequence[Array]) -> Sequence[Statement]:
        """Those of a function that `part` can keep."""
        return ()

    def left_out(self, inputs: Sequence[Array]) -> Sequence[str]:
        """The ops that it cannot keep. If there are none, the part with all statements has the function's results."""
        return ()

    def unrolled(self) -> Computation | None:
        """With the statements of its branches, and of its loops' first turns, in place of those."""
        return None

    def part(self, kept: Sequence[int], inputs: Sequence[Array]) -> tuple[Computation, Sequence[Array]]:
        """With only these statements. What the others would have computed comes in as inputs."""
        return self, inputs

    def ran(self, inputs: Sequence[Array], results: Sequence[Array | None], device: str) -> GraphRun:
        signature = (
            None if self.signature is None else (self.signature, device, *((each.shape, each.dtype) for each in inputs))
        )
        return GraphRun(
            self.graph(inputs), inputs, named_outputs(results), self.code, partial(self.run, device=device), signature
        )
