"""A graph's run on private copies of its arguments, and one run judged against another's tape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch.fx import GraphModule

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.graphs.tape import Tape
from ulprit.frontends.torch.graphs.translation import BYTES_PER_ELEMENT, graph_of
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.tensors import dtype_name, read, require_plain, tensors_in
from ulprit.frontends.torch.screening.copies import FAULTY_COPY, CheckedCopies, copied, substituted
from ulprit.frontends.torch.screening.readings import differs, fetch
from ulprit.judging import contract
from ulprit.judging.jitter.fit import CodeUnderTest
from ulprit.judging.jitter.verdict import Outcome
from ulprit.judging.judge import GraphRun, Judge
from ulprit.rules.call import Output, result_names
from ulprit.session.memory import require_room
from ulprit.verdicts import Judgement, Kind

Pairs = dict[str, tuple[torch.Tensor, torch.Tensor]]  # by name: the compiled code's, and the eager run's


class Pass(Enum):
    FORWARD = auto()
    BACKWARD = auto()


@dataclass
class Run:
    args: list[Any]
    leaves: dict[int, torch.Tensor]  # by position, where gradients arrive
    results: list[Any]

    @staticmethod
    def on_copies(args: Sequence[Any], borrows: bool = False) -> Run:
        """With `borrows`, parameters are not copied."""
        tensors = list(tensors_in(args))
        for tensor in tensors:
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                raise NoJudgement(f"it takes a {type(tensor).__name__}, which is no plain tensor", Kind.NOT_OBSERVABLE)
            require_plain(tensor)
        with torch.no_grad():
            copy = CheckedCopies()
            runs = copied(
                [each for each in tensors if not (borrows and isinstance(each, torch.nn.Parameter))], (), copy
            )
            if copy.reading:
                raise NoJudgement(FAULTY_COPY, Kind.INCONCLUSIVE)
            own = [each.detach() if isinstance(each, torch.Tensor) else each for each in substituted(list(args), runs)]
        leaves = {at: own[at].requires_grad_() for at, each in enumerate(args) if getattr(each, "requires_grad", False)}
        for at, leaf in leaves.items():  # a graph may write an input that is no leaf
            own[at] = leaf if args[at].is_leaf or not torch.is_grad_enabled() else leaf.clone()
        return Run(own, leaves, [])

    def call(self, function: Callable[..., Any]) -> Run:
        with _unnoticed():
            self.results = list(function(*self.args))
        return self


@contextmanager
def _unnoticed() -> Iterator[None]:
    """A graph may switch autograd off for good, and a checkpoint around it would count the tensors that it saves."""
    keep = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with torch.set_grad_enabled(torch.is_grad_enabled()), keep:
        yield


def names_of(graph: GraphModule) -> list[str]:
    """Of its arguments."""
    return list(graph.meta.get("arguments") or (each.name for each in graph.graph.find_nodes(op="placeholder")))


def forward_pairs(given: Sequence[str], args: Sequence[Any], results: Sequence[Any], eager: Run, tape: Tape) -> Pairs:
    pairs = dict(zip(result_names(len(results)), zip(results, eager.results, strict=True), strict=True))
    pairs = {name: pair for name, pair in pairs.items() if isinstance(pair[1], torch.Tensor)}
    for name, own, copy in zip(given, args, eager.args, strict=True):
        if isinstance(copy, torch.Tensor) and tape.is_written(copy):
            pairs[name] = own, copy
    return pairs


def broken_contracts(given: Sequence[str], args: Sequence[Any], eager: Run, tape: Tape, pairs: Pairs) -> Judgement:
    kept = [
        (name, own, copy)
        for name, own, copy in zip(given, args, eager.args, strict=True)
        if isinstance(copy, torch.Tensor) and not tape.is_written(copy)
        if hooks.storage_key(own) != hooks.storage_key(copy)
    ]
    changed = fetch([differs(own, copy) for _, own, copy in kept])
    problems = [
        contract.mutated_input(name, read(copy), read(own))
        for (name, own, copy), is_so in zip(kept, changed, strict=True)
        if is_so
    ]
    problems += [contract.wrong_type(name, *(dtype_name(each.dtype) for each in pair)) for name, pair in pairs.items()]
    return Judgement.combine(map(Judgement.of, filter(None, problems)))


def on_the_host(pairs: Pairs, tape: Tape, which: Pass = Pass.FORWARD) -> Outcome:
    def ran(own: Pairs, code: CodeUnderTest, are_gradients: bool = False) -> GraphRun:
        graph = replace(graph_of(tape, [eager for _, eager in own.values()]), may_decompose=True)
        outputs = [Output(name, read(got, keep=False), is_gradient=are_gradients) for name, (got, _) in own.items()]
        return GraphRun(graph, (), outputs, code)

    require_room(BYTES_PER_ELEMENT * tape.elements)
    compiled = ran(
        pairs, CodeUnderTest(may_cut=not all(own.is_cpu for own, _ in pairs.values())), which is Pass.BACKWARD
    )
    return Judge().of_graph(
        replace(compiled, uncompiled=lambda name: ran({name: (pairs[name][1],) * 2}, CodeUnderTest()))
    )
