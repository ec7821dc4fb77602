"""Lines as a function of arrays. Its run on the CPU gives its graph, and experiments and repros run the same code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch

from ulprit.diagnosis.computation import Computation, Source, Statement
from ulprit.diagnosis.experiments import Setting
from ulprit.diagnosis.repro import Baseline, indented
from ulprit.errors import NoJudgement
from ulprit.frontends.torch.graphs.tape import Tape
from ulprit.frontends.torch.graphs.translation import BYTES_PER_ELEMENT, graph_of
from ulprit.frontends.torch.listings.lines import Line
from ulprit.frontends.torch.runtime import backends, devices, hooks
from ulprit.frontends.torch.runtime.tensors import read, to_tensor
from ulprit.judging.graph import Graph, Node, Op, values_in
from ulprit.judging.jitter.fit import XLA, CodeUnderTest
from ulprit.judging.judge import GraphRun, Judge
from ulprit.numerics.formats import Array, format_of
from ulprit.rules import traits
from ulprit.rules.call import named_outputs
from ulprit.session.memory import require_room
from ulprit.verdicts import Kind, Verdict

FUSED = Setting(
    "fused",
    True,
    False,
    "its ops are compiled together (right one by one)",
    "ending the step between them",
)

REDUCED = traits.SUMS | {"mean"}  # which torch_xla lowers to a reduction in their own dtype
ALONE_TOO = "it is far from its float64 reference, but so is a run op by op: check it without --depth steps"
CPU_TOO = "it is far from its float64 reference, but so is PyTorch on the CPU"


@dataclass
class Listing(Computation):
    """`on_the_host` are those of its `parameters` that are CPU tensors."""

    name: str
    device_type: str
    lines: Sequence[Line]
    parameters: Sequence[str]
    results: Sequence[str]
    on_the_host: frozenset[str] = frozenset()

    survives_a_fork = False
    _is_fused = True

    def __post_init__(self) -> None:
        self.imports = ["import ml_dtypes", "import torch", *devices.activation(self.device_type)]
        self.settings = [FUSED] * (len(self.lines) > 1)
        self.code = replace(XLA, may_cut=True) if self.device_type == "xla" else CodeUnderTest()

    def graph(self, inputs: Sequence[Array]) -> Graph:
        return self._twin(inputs)[0]

    def _twin(self, inputs: Sequence[Array]) -> tuple[Graph, list[Array]]:
        """The graph, and the CPU's own results."""
        require_room(BYTES_PER_ELEMENT * sum(each.elements for each in self.lines))
        with hooks.unobserved():
            tape, tensors = Tape(may_draw=False), list(map(to_tensor, inputs))
            given = list(map(tape.value, tensors))
            with tape.recording():
                results = self._on_the_cpu(tensors, self.results)
            graph = graph_of(tape, results).taking(given)
            if self.code.may_add_narrowly:
                graph.nodes = [_as_xla_adds(each) if each.op.name in REDUCED else each for each in graph.nodes]
            has_views = any(each.view for node in graph.nodes for each in values_in([node.inputs, node.outputs]))
            return replace(graph, may_decompose=has_views or len(self.lines) > 1), list(map(read, results))

    def _on_the_cpu(self, tensors: Sequence[torch.Tensor], wanted: Sequence[str]) -> list[torch.Tensor]:
        names = _executed(["import torch", *self._definition(wanted, "")], {})
        try:
            return list(names["f"]("cpu", *tensors))
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise NoJudgement(f"PyTorch on the CPU, which says what it means, refuses it: {cause}") from None

    def ran(self, inputs: Sequence[Array], results: Sequence[Array | None], device: str) -> GraphRun:
        graph, twins = self._twin(inputs)
        results = [self._comparable(*each) for each in zip(self.results, results, twins, strict=True)]
        origins = {name: each.origin_of(name) for each in self.lines for name in each.makes}
        outputs = [
            replace(each, path=origins[name]) for name, each in zip(self.results, named_outputs(results), strict=True)
        ]
        ran = GraphRun(graph, inputs, outputs, self.code, lambda others: self.run(others, device))

        @cache
        def uncompiled() -> GraphRun:
            """If sound ops misfit too, they have used a freedom that the graph does not know, like an order of ties."""
            if len(self.lines) > 1 and (alone := self._one_by_one(inputs, device)) is not None:
                return GraphRun(graph, inputs, named_outputs(alone), self.code)
            return GraphRun(graph, inputs, named_outputs(twins), CodeUnderTest())

        return replace(
            ran, uncompiled=lambda _: uncompiled(), if_that_misfits_too=ALONE_TOO if len(self.lines) > 1 else CPU_TOO
        )

    def _comparable(self, name: str, own: Array | None, twin: Array) -> Array | None:
        if own is None or own.dtype == twin.dtype:
            return own
        cast, are_integers = own.astype(twin.dtype), not (format_of(own.dtype) or format_of(twin.dtype))
        if (are_integers and np.array_equal(cast, own)) or any(name in each.by_products for each in self.lines):
            return cast
        raise NoJudgement(f"it gives {own.dtype} where the CPU gives {twin.dtype}", Kind.INCONCLUSIVE)

    def _one_by_one(self, inputs: Sequence[Array], device: str) -> list[Array] | None:
        """Its results if the device runs each op by itself. None if one of those is wrong, or cannot be run."""
        values: dict[str, Any] = dict(zip(self.parameters, inputs, strict=True))
        try:
            for line in self.lines:
                shown, own = (
                    [each for each in line.makes if each not in line.by_products],
                    [values[e] for e in line.uses],
                )
                alone = replace(self, lines=[line], parameters=line.uses, results=shown)
                values |= zip(shown, results := alone.run(own, device), strict=True)
                with suppress(NoJudgement):
                    if Judge().of_graph(alone.ran(own, results, device)).judgement.verdict is Verdict.BUG:
                        return None
                if line.by_products:
                    values |= zip(line.by_products, replace(alone, results=line.by_products)._twin(own)[1], strict=True)
        except (RuntimeError, NoJudgement):
            return None
        return [values[name] for name in self.results]

    def run(self, inputs: Sequence[Array], device: str) -> Sequence[Array | None]:
        source, names = self.source(inputs, device), {f"x{at}": each for at, each in enumerate(inputs)}
        with self._as_the_program():
            names = _executed([*self.imports, *source.definitions, *source.body], names, device)
        with hooks.unobserved():
            return list(map(read, names["result"]))

    def _as_the_program(self) -> Any:
        return hooks.unobserved()

    def source(self, inputs: Sequence[Array], device: str) -> Source:
        made = [
            _tensor(f"x{at}", each) + ".to(device)" * (name not in self.on_the_host)
            for at, (name, each) in enumerate(zip(self.parameters, inputs, strict=True))
        ]
        sync = backends.SYNCS.get(self.device_type, "")
        body = [f"inputs = [{', '.join(made)}]", 'result = [each.to("cpu") for each in f(device, *inputs)]']
        return Source(body, [*self._definition(self.results, sync), ""], [Baseline(('expected = run("cpu")',))])

    def _definition(self, wanted: Sequence[str], sync: str) -> list[str]:
        """`sync` makes the device compute some tensors in one graph."""

        def computed(names: Sequence[str]) -> list[str]:
            return [f'if device != "cpu": {sync.format(", ".join(names))}'] * bool(sync and names)

        body = [part for each in self.lines for part in (each.code, *computed(each.makes * (not self._is_fused)))]
        body += [*computed(wanted), f"return [{', '.join(wanted)}]"]
        return [f"def f({', '.join(['device', *self.parameters])}):", *indented(body)]

    @contextmanager
    def applied(self, settings: Iterable[tuple[str, Any]]) -> Iterator[None]:
        self._is_fused = dict(settings).get(FUSED.name, FUSED.value)
        try:
            with self._as_the_program():
                yield
        finally:
            self._is_fused = FUSED.value

    def outline(self) -> Sequence[Statement]:
        return [each.statement for each in self.lines if len(self.lines) > 1 or each.statement.op != self.name]

    def statements(self, inputs: Sequence[Array]) -> Sequence[Statement]:
        return [each.statement for each in self.lines]

    def part(self, kept: Sequence[int], inputs: Sequence[Array]) -> tuple[Computation, Sequence[Array]]:
        if len(kept) == len(self.lines):
            return self, inputs
        lines = [self.lines[at] for at in kept]
        made, used = ([name for each in lines for name in getattr(each, side)] for side in ("makes", "uses"))
        own = set(made)
        parameters = [each for each in dict.fromkeys(used) if each not in own]
        others = {name for at, each in enumerate(self.lines) if at not in kept for name in each.uses}
        shown = {*self.results, *others} - {name for each in lines for name in each.by_products}
        results = [each for each in made if each in shown]
        with hooks.unobserved(), Tape().recording():  # which puts references in the place of custom ops
            values = self._on_the_cpu(list(map(to_tensor, inputs)), parameters)
        with hooks.unobserved():
            return replace(self, lines=lines, parameters=parameters, results=results), list(map(read, values))


def _as_xla_adds(node: Node) -> Node:
    assert isinstance(node.op, Op)
    return replace(node, op=node.op.adding_in(next(values_in(node.outputs)).dtype))


def _tensor(name: str, array: Array) -> str:
    if array.dtype.kind != "V" and not array.dtype.name.startswith("float8"):
        return f"torch.tensor({name})"
    return f'torch.tensor({name}.astype("float32")).to(torch.{array.dtype.name})'


def _executed(lines: Sequence[str], given: dict[str, Any], device: str = "cpu") -> dict[str, Any]:
    exec("\n".join(lines), names := {"np": np, "device": device, **given})
    return names
