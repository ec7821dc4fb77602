"""Experiments on a graph that compiles wrongly: which stage is at fault, and how few ops still show it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from ulprit.containment import clock
from ulprit.diagnosis.case import Case, Explanation
from ulprit.diagnosis.repro import Script
from ulprit.diagnosis.shrink import fewest
from ulprit.frontends.torch.compiled import compiler, runs
from ulprit.frontends.torch.compiled.runs import Pass, Run
from ulprit.frontends.torch.compiled.script import Inputs, script_for
from ulprit.frontends.torch.graphs.gradients import gradients_of
from ulprit.frontends.torch.graphs.tape import Tape
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.random_state import keeping_streams
from ulprit.frontends.upstream import Upstream
from ulprit.report.diagnosis import Diagnosis
from ulprit.report.findings import GraphOp
from ulprit.report.source_lines import where
from ulprit.settings import Response
from ulprit.verdicts import Problem

EARLIER_FACTORS = (0.5, 0.75)  # chosen: Dynamo treats a number as variable once it has seen two values


@dataclass(frozen=True)
class Way:
    """Of compiling. With `history`, the graph is first called with other numbers."""

    stage: str
    backend: Any
    evidence: str
    without_rewrites: bool = False
    history: Sequence[float] = ()


@dataclass(frozen=True)
class Compilation:
    graph: GraphModule
    args: list[Any]
    which: Pass
    is_dynamic: bool

    @property
    def ops(self) -> list[Node]:
        return [node for node in self.graph.graph.nodes if node.op.startswith("call_")]

    def fault(self, way: Way) -> Problem | None:
        with suppress(Exception), torch.set_grad_enabled(self.which is Pass.BACKWARD or torch.is_grad_enabled()):
            tape, eager, own = Tape(), Run.on_copies(self.args), Run.on_copies(self.args)
            with keeping_streams(self.args), tape.recording():
                expected = self._gradients(eager.call(self.graph.forward))
            with compiler.own_compilation(way.without_rewrites, with_eager_draws=bool(tape.draws)):
                dynamic = self.is_dynamic or None
                function = torch.compile(compiler.copy_of(self.graph).forward, backend=way.backend, dynamic=dynamic)
                for factor in way.history:
                    Run.on_copies([each * factor if type(each) is float else each for each in self.args]).call(function)
                found = self._gradients(own.call(function))
            pairs = runs.forward_pairs(runs.names_of(self.graph), own.args, own.results, eager, tape)
            pairs |= {f"gradient {at}": pair for at, pair in enumerate(zip(found, expected, strict=True))}
            with hooks.unobserved():
                problems = runs.broken_contracts(runs.names_of(self.graph), own.args, eager, tape, pairs).problems
                problems = problems or runs.on_the_host(pairs, tape).judgement.problems
            return next((each for each in problems if each.is_a_fault), None)
        return None

    def _gradients(self, run: Run) -> list[torch.Tensor]:
        return (
            gradients_of(run.results, list(run.leaves.values()), Upstream())
            if self.which is Pass.BACKWARD and run.leaves
            else []
        )

    def part(self, kept: Sequence[Node], values: dict[Node, Any]) -> Compilation:
        """What the other ops would have computed comes in as arguments."""
        graph, copies, args = Graph(), dict[Node, Node](), list[Any]()
        for source in dict.fromkeys(each for node in kept for each in node.all_input_nodes if each not in kept):
            copies[source] = graph.placeholder(f"x{len(args)}")
            args.append(values[source])
        for number, node in enumerate(kept):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].name = f"y{number}"  # the names that Dynamo gives are the user's own
        ends = [node for node in kept if not node.users or any(user not in kept for user in node.users)]
        graph.output(tuple(copies[node] for node in ends if isinstance(values[node], torch.Tensor)))
        return replace(self, graph=GraphModule(self.graph, graph), args=args)

    def values(self) -> dict[Node, Any]:
        """Of every node in an eager run, each as it was when it was made."""
        found: dict[Node, Any] = {}

        class Noting(Interpreter):
            def run_node(self, n: Node) -> Any:
                value: Any = super().run_node(n)
                is_tensor = isinstance(value, torch.Tensor)
                found[n] = value.detach().clone().requires_grad_(value.requires_grad) if is_tensor else value
                return value

        with torch.set_grad_enabled(self.which is Pass.BACKWARD or torch.is_grad_enabled()):
            Run.on_copies(self.args).call(Noting(self.graph).run)
        return found


def _ways(backend: Any) -> list[Way]:
    stale = Way(
        "capture", backend, "earlier calls with other numbers: compiled afresh it is right", history=EARLIER_FACTORS
    )
    if (name := compiler.backend_name(backend)) != "inductor":
        return [Way(f"the backend {name}", backend, "that backend"), stale]
    return [
        Way("decomposition", compiler.aot_eager, "a decomposition that tracing applies: 'aot_eager' shows it too"),
        Way("capture", "aot_eager", "only tracing: backend='aot_eager' shows it too"),
        Way("decomposition", "aot_eager_decomp_partition", "Inductor's decompositions: 'aot_eager' is right"),
        Way("code generation", backend, "generated code: the decomposed graph is right, and so are its rewrites", True),
        Way("rewrite", backend, "Inductor's pattern and in-place rewrites: it is right without them"),
        stale,
    ]


class Blame(Case):
    def __init__(self, graph: GraphModule, backend: Any, args: list[Any], which: Pass) -> None:
        self._whole, self._backend = (
            Compilation(graph, args, which, any(type(each) is int for each in args)),
            backend,
        )

    def explained(self, response: Response, root: Path, may_crash: bool) -> Explanation:
        whole, started = self._whole, clock.monotonic()
        values, deadline = whole.values(), started + response.seconds
        ops = [node for node in whole.ops if node.target != "item" or node.args[0].op != "placeholder"]  # type: ignore[union-attr]
        plain = whole.part(ops, values)
        shown = ((way, plain.fault(way)) for way in _ways(self._backend) if clock.monotonic() < deadline)
        way, fault = next((pair for pair in shown if pair[1] is not None), (None, None))
        if way is None or fault is None:
            why = (
                "--diagnose ran out" if clock.monotonic() > deadline else "the graph is right when it is compiled alone"
            )
            return Explanation(Diagnosis(notes=[f"the stage is unknown: {why}"]))
        faults = {tuple(ops): fault}

        def fails(kept: list[Node]) -> bool:
            found = whole.part(kept, values).fault(way)
            faults.update({tuple(kept): found} if found else {})
            return found is not None

        ops, is_fewest = fewest(ops, fails, deadline)
        script = _script(whole.part(ops, values), way, faults[tuple(ops)])
        notes = [] if is_fewest else ["fewer ops may show it: --diagnose ran out"]
        listed = [_described(node, root) for node in ops]
        names = f"{'the op' if len(ops) == 1 else 'the ops'} {', '.join(dict.fromkeys(each.op for each in listed))}"
        diagnosis = Diagnosis(notes=notes, seconds=clock.monotonic() - started)
        return Explanation(diagnosis, [way.evidence, names], graph=listed, stage=way.stage).with_script(script, [])


def _script(compilation: Compilation, way: Way, fault: Problem) -> Script | None:
    name = way.backend if isinstance(way.backend, str) else compiler.backend_name(way.backend)
    if name not in torch.compiler.list_backends(exclude_tags=()) or (inputs := Inputs.of(compilation.args)) is None:
        return None
    if (found := replace(compilation, args=inputs.synthetic().made()).fault(way)) is not None:
        inputs, fault = inputs.synthetic(), found
    options = f"backend={name!r}" + ", dynamic=True" * compilation.is_dynamic
    return script_for(compilation.graph, inputs, options, way.history, compilation.which, fault)


def _described(node: Node, root: Path) -> GraphOp:
    line = compiler.line_of(node)
    return GraphOp(getattr(node.target, "__name__", str(node.target)), line and where(line, root))
