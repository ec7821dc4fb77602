"""One executable of the program's: its jaxpr, and any part of that as source code."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from ulprit.diagnosis.computation import Computation, Source, Statement
from ulprit.errors import NoJudgement
from ulprit.frontends.jax import control, hooks, spelling
from ulprit.frontends.jax.equations import equations, inlined
from ulprit.frontends.jax.listing import JaxComputation, Listing, Text
from ulprit.frontends.jax.translation import graph_of, judged_graph
from ulprit.frontends.jax.values import judged_among, to_jax, to_numpy, type_of
from ulprit.judging.graph import Graph
from ulprit.judging.jitter.evaluation import Jitter
from ulprit.judging.judge import GraphRun
from ulprit.numerics.formats import Array
from ulprit.numerics.noise import Model, Noise
from ulprit.report.source_lines import Owner, owner_of
from ulprit.verdicts import Kind

LARGEST_CALL = 2**27  # chosen: elements of all intermediate results together: 1 GiB in float64
FIRST_TURNS = 2  # chosen: the first often starts from zeros, which hide a fault
LOOPS_AND_BRANCHES = ("scan", "while", "cond")
_VARIABLE = re.compile(r"\bv\d+\b")
_sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # of each jaxpr's intermediate results


@dataclass(frozen=True)
class _Spelled:
    statement: Statement
    lines: list[str]
    targets: list[str]
    may_not_end: bool

    @property
    def uses(self) -> list[str]:
        return [name for line in self.lines for name in _VARIABLE.findall(line) if name not in self.targets]


def _statement(equation: Any) -> Statement:
    lines = (each for each in hooks.lines_of(equation) if owner_of(each[0]) is not Owner.PLUMBING)
    return Statement(equation.primitive.name, min(lines, key=lambda each: owner_of(each[0]).value, default=None))


class _Flattened:
    """A jaxpr without its calls, run op by op. Its variables are v0, v1, …"""

    def __init__(self, closed: Any, inputs: Sequence[Array]) -> None:
        self.values: dict[str, Any] = {}
        self.spelled: list[_Spelled] = []
        self.left_out: list[str] = []  # what cannot be spelled only gives values to the others
        self._speller = spelling.Speller()
        given = [self._new(to_jax(*pair)) for pair in zip(inputs, closed.in_avals, strict=True)]
        self.results = [
            each if isinstance(each, str) else self._new(np.asarray(each.val, each.aval.dtype))
            for each in self._inlined(closed, given)
        ]

    def _new(self, value: Any) -> str:
        self.values[name := f"v{len(self.values)}"] = value
        return name

    def _inlined(self, closed: Any, args: list[Any]) -> list[Any]:
        """Names, and literals."""
        return inlined(
            closed, args, lambda atom, value: atom if hooks.is_literal(atom) else self._new(value), self._results
        )

    def _value(self, atom: Any) -> Any:
        return self.values[atom] if isinstance(atom, str) else atom.val

    def _bound(self, equation: Any, given: list[Any]) -> list[str]:
        bind, args = partial(equation.primitive.bind, **equation.params), list(map(self._value, given))
        if hooks.may_not_end(equation):  # on these values it could hang the program, but the reference has a time limit
            closed = jax.make_jaxpr(bind)(*args)
            true = Jitter(graph_of(closed), list(map(to_numpy, args, closed.in_avals)))(Noise(Model(), 0))
            return list(map(self._new, map(to_jax, map(np.asarray, true), closed.out_avals)))
        results = bind(*args)
        return list(map(self._new, results if equation.primitive.multiple_results else [results]))

    def _results(self, equation: Any, given: list[Any]) -> list[Any]:
        targets = self._bound(equation, given)
        try:
            codes = [each if isinstance(each, str) else spelling.literal(each.val, each.aval) for each in given]
            self.spelled.append(
                _Spelled(
                    _statement(equation),
                    self._speller.lines(equation, codes, targets),
                    targets,
                    hooks.may_not_end(equation),
                )
            )
        except spelling.UnwritableError:
            self.left_out.append(equation.primitive.name)
        return targets


class _Unrolled(_Flattened):
    """What follows a scan still gets the whole scan's results."""

    def __init__(self, closed: Any, inputs: Sequence[Array]) -> None:
        self._carried: list[str] = []  # out of a scan's last turn here, which only a sum may go on to use
        super().__init__(closed, inputs)
        # A comparison hides most errors, as in a loop's condition, so what enters one is a result too.
        compared = (each for each in self.spelled if any(self.values[name].dtype == bool for name in each.targets))
        self.results += [name for each in compared for name in each.uses] + self._carried

    def _results(self, equation: Any, given: list[Any]) -> list[Any]:
        match equation.primitive.name, equation.params:
            case "cond", p:
                return self._inlined(control.chosen(p["branches"], self._value(given[0])), given[1:])
            case "while", p:
                of_the_condition, of_the_body, carry = control.split(given, p["cond_nconsts"], p["body_nconsts"])
                for _ in range(FIRST_TURNS):
                    if np.any(self._value(self._inlined(p["cond_jaxpr"], [*of_the_condition, *carry])[0])):
                        carry = self._inlined(p["body_jaxpr"], [*of_the_body, *carry])
                return carry
            case "scan", p:
                constants, carry, sequences = control.split(given, *hooks.scan_groups(p))
                for at in control.turns(p)[:FIRST_TURNS]:
                    rows = [self._new(self._value(each)[at]) for each in sequences]
                    carry = self._inlined(p["jaxpr"], [*constants, *carry, *rows])[: len(carry)]
                self._carried += [each for each in carry if isinstance(each, str)]
                return self._bound(equation, given)
        return super()._results(equation, given)


class Executable(JaxComputation):
    """`call` runs it on other arguments."""

    def __init__(
        self,
        name: str,
        jaxpr: Any,
        args: Sequence[Any],
        call: Callable[..., Sequence[Any]],
        flatten: type[_Flattened] = _Flattened,
    ) -> None:
        super().__init__(name)
        self.jaxpr = self.signature = jaxpr
        self._flatten = flatten
        self._call, self._places = (
            call,
            [getattr(each, "sharding", None) if getattr(each, "committed", False) else None for each in args],
        )
        self._flattened: _Flattened | None = None

    def inputs_of(self, args: Sequence[Any]) -> list[Array]:
        if (size := _sizes.get(self.jaxpr)) is None:
            results = (each for equation in equations(self.jaxpr) for each in equation.outvars)
            size = _sizes[self.jaxpr] = sum(getattr(each.aval, "size", 0) for each in results)
        if size > LARGEST_CALL:
            raise NoJudgement(f"its intermediate results have more than {LARGEST_CALL:,} elements", Kind.TOO_LARGE)
        return list(map(to_numpy, args, self.jaxpr.in_avals))

    def graph(self, inputs: Sequence[Array]) -> Graph:
        return judged_graph(self.jaxpr)

    def ran(self, inputs: Sequence[Array], results: Sequence[Array | None], device: str) -> GraphRun:
        ran, paths = super().ran(inputs, results, device), hooks.result_paths(self.jaxpr)
        ran = replace(ran, again=None) if self.jaxpr.effects or self._spans_processes else ran
        if len(paths) != len(results):
            return ran
        return replace(ran, outputs=[replace(each, path=path) for each, path in zip(ran.outputs, paths, strict=True)])

    def run(self, inputs: Sequence[Array], device: str) -> Sequence[Array | None]:
        self._require_no_effects()
        if [each.dtype for each in inputs] != [type_of(each)[1] for each in self.jaxpr.in_avals]:
            return self._in_other_dtypes(inputs, device)
        triples = zip(inputs, self.jaxpr.in_avals, self._places, strict=True)
        return judged_among(
            self._call(*(jax.device_put(to_jax(each.copy(), aval), place) for each, aval, place in triples))
        )

    def _in_other_dtypes(self, inputs: Sequence[Array], device: str) -> Sequence[Array | None]:
        """It is compiled for its own, and its source is not."""
        fresh = Executable(self.name, self.jaxpr, (), self._call)
        listing, given = fresh.part(range(len(fresh.statements(inputs))), inputs)
        if fresh.left_out(inputs) or [each.shape for each in given] != [each.shape for each in inputs]:
            raise NoJudgement("it is compiled for its own dtypes", Kind.INCONCLUSIVE)
        return listing.run(inputs, device)

    def source(self, inputs: Sequence[Array], device: str) -> Source:
        if left_out := self.left_out(inputs):
            raise NoJudgement(f"{left_out[0]} cannot be written out")
        return self.part(range(len(self.statements(inputs))), inputs)[0].source(inputs, device)

    @property
    def _spans_processes(self) -> bool:
        return not all(getattr(each, "is_fully_addressable", True) for each in self._places)

    def _require_no_effects(self) -> None:
        if self._spans_processes:
            raise NoJudgement("it would wait for other processes, so it is not run again")
        if self.jaxpr.effects:
            raise NoJudgement("it has side effects, like a print or a callback, so it is not run again")

    def _flat(self, inputs: Sequence[Array]) -> _Flattened:
        self._require_no_effects()
        self._flattened = self._flattened or self._flatten(self.jaxpr, inputs)
        if not (self._flattened.spelled or self._flattened.left_out):
            raise NoJudgement("it has no primitives to write out")
        return self._flattened

    def outline(self) -> Sequence[Statement]:
        return list(map(_statement, found)) if len(found := list(equations(self.jaxpr))) > 1 else ()

    def statements(self, inputs: Sequence[Array]) -> Sequence[Statement]:
        return [each.statement for each in self._flat(inputs).spelled]

    def left_out(self, inputs: Sequence[Array]) -> Sequence[str]:
        return self._flat(inputs).left_out

    def unrolled(self) -> Computation | None:
        """Only its parts are run."""
        has_bodies = any(each.primitive.name in LOOPS_AND_BRANCHES for each in equations(self.jaxpr))
        return Executable(self.name, self.jaxpr, (), self._call, _Unrolled) if has_bodies else None

    def part(self, kept: Sequence[int], inputs: Sequence[Array]) -> tuple[Computation, Sequence[Array]]:
        """Its results are the function's own, and those that it does not use itself. The whole has only the first."""
        flat = self._flat(inputs)
        chosen = [flat.spelled[at] for at in kept]
        made, used = ([name for each in chosen for name in getattr(each, side)] for side in ("targets", "uses"))
        is_whole = len(chosen) == len(flat.spelled) and not flat.left_out and self._flatten is _Flattened
        results = flat.results if is_whole else [name for name in made if name not in used or name in flat.results]
        given = sorted({*used, *results} - set(made), key=lambda name: int(name[1:]))
        names = {name: f"{letter}{at}" for letter, own in (("x", given), ("y", made)) for at, name in enumerate(own)}
        lines = [*(line for each in chosen for line in each.lines), f"return [{', '.join(results)}]"]
        arrays = [to_numpy(flat.values[name], flat.values[name]) for name in given]
        text = Text(
            tuple(_VARIABLE.sub(lambda found: names[found[0]], line) for line in lines),
            tuple((each.shape, each.dtype) for each in arrays),
            any(each.may_not_end for each in chosen),
        )
        return Listing(self.name, text, is_fused=len(chosen) > 1 or len(lines) > 2), arrays
