"""One compiled graph under the check: every call of it, and the backward pass of each."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from ulprit.containment import clock
from ulprit.containment.stack import Headroom
from ulprit.diagnosis.diagnostician import Fault
from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.frontends.torch.compiled import compiler, runs
from ulprit.frontends.torch.compiled.blame import Blame
from ulprit.frontends.torch.compiled.runs import Pairs, Pass, Run
from ulprit.frontends.torch.graphs.tape import Tape, WritesBorrowedError
from ulprit.frontends.torch.pipeline import Pipeline
from ulprit.frontends.torch.runtime import devices, hooks
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.random_state import RandomState
from ulprit.frontends.torch.runtime.sites import OpSite, calling_site
from ulprit.frontends.torch.runtime.tensors import is_dense, tensors_in, writes_across
from ulprit.frontends.torch.runtime.transparency.keys import LAZY_DEVICES
from ulprit.frontends.torch.screening.copies import dense_bytes
from ulprit.frontends.torch.screening.readings import BlindDeviceError, differs, gap
from ulprit.frontends.torch.traced import traced
from ulprit.judging.problems import UNSUSPICIOUS, presumed_after
from ulprit.report.ledger import Method, Tally
from ulprit.rules.rule import Reference
from ulprit.session.cadence import CALL
from ulprit.session.event import SKIPPED
from ulprit.session.execution import Execution
from ulprit.session.guard import contained
from ulprit.session.limits import Limit
from ulprit.session.sizes import size_class
from ulprit.session.trace.writer import Writer
from ulprit.settings import Depth
from ulprit.verdicts import Judgement, Kind, Verdict

OP = "torch.compile"
FIRST_ELEMENTS = 2**24  # chosen: of a tape; the first call of a larger graph is screened too
BYTES_AN_ELEMENT = 8  # chosen: of a tape, that an eager run writes and reads
REMEMBERED_SHAPES = 4096  # chosen: of one graph
USUAL_GAP = 8  # chosen: ULPs of the largest element, between a compiled and an eager run


@dataclass
class _Call:
    """`twin` stands in for compiled code whose random numbers cannot be had."""

    tape: Tape
    eager: Run
    draws_before: RandomState
    draws_after: RandomState
    edges: dict[int, Any]
    twin: Run | None = None


def checked(
    pipeline: Pipeline, is_watching: Callable[[], bool], graph: GraphModule | None, compiled: Any, backend: Any
) -> Callable[..., Any]:
    if graph is not None:
        return CheckedGraph(pipeline, is_watching, graph, compiled, backend)

    def unchecked(*args: Any) -> Any:
        failure = Judgement.unchecked(Kind.CHECK_FAILED, "its graph could not be copied")
        for session in pipeline.sessions if is_watching() else ():
            session.record(OpEvent(OP, devices.HOST, calling_site(), {}, judgement=failure))
        return compiled(*args)

    return unchecked


class CheckedGraph:
    def __init__(
        self, pipeline: Pipeline, is_watching: Callable[[], bool], graph: GraphModule, compiled: Any, backend: Any
    ) -> None:
        self._pipeline, self._is_watching = pipeline, is_watching
        self._graph, self._compiled, self._backend = graph, compiled, backend
        self._borrows, self._twin = True, None
        self._limits: dict[Hashable, Limit] = {}  # for the screen, by output, as the host has cleared them
        self._seen: set[Hashable] = set()  # classes of sizes that the host has judged
        self._screened: set[Hashable] = set()  # signatures that have raised no suspicion
        self._passes, self._planner = 0, pipeline.planner  # calls that may go by, and the check that has said so
        self._presumed: dict[Pass, Judgement] = {}  # for calls that raise no suspicion
        self._inconclusive: Counter[Pass] = Counter()  # screens under such a judgement

    def __call__(self, *args: Any) -> Any:
        if not self._is_watching():
            return self._compiled(*args)
        execution = Execution(partial(self._compiled, *args), may_wait=True)
        with Headroom():
            check = partial(self._watched, execution, args)
            return execution.under(check, partial(OpEvent, OP, devices.HOST, OpSite(), {}), self._pipeline.sessions)

    def _goes_by(self, args: Sequence[Any]) -> bool:
        """Between two screens. The library calls inside it are screened as any others are."""
        pipeline, signature = self._pipeline, _signature(args, Pass.FORWARD)
        is_plain = pipeline.depth is Depth.AUTO and pipeline.budget is None and Writer.current is None
        is_plain = is_plain and not pipeline.planner.blind_devices
        if (
            not is_plain
            or self._passes <= 0
            or signature not in self._screened
            or self._planner is not pipeline.planner
            or devices.is_capturing(devices.device_of(tensors_in(args)))
        ):
            return False
        self._passes -= 1
        with contained():
            pipeline.checker.other_writers.note_unlocked_work()
            pipeline.checker.unwritten.forget(args)
            device = str(devices.device_of(tensors_in(args)))
            if self._presumed.get(Pass.FORWARD, UNSUSPICIOUS).verdict is Verdict.UNCHECKED:
                pipeline.sessions.count_left_out(OP, device)
            else:
                between = Tally(OP, device, "", 0, Verdict.ROUNDING, Reference.FUNCTION, Method.BETWEEN)
                pipeline.sessions.count(between, 1)
        return True

    def _watched(self, execution: Execution, args: Sequence[Any]) -> Any:
        if self._goes_by(args):
            return execution()
        event = execution.event = OpEvent(OP, devices.device_of(tensors_in(args)), calling_site(), self._named(args))
        self._pipeline.checker.other_writers.note_unlocked_work()
        self._pipeline.checker.unwritten.forget(args)
        return traced(
            partial(self._checked, execution, args, event), None, event, self._pipeline.settle, self._graph.code
        )

    def _named(self, args: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(runs.names_of(self._graph), args, strict=True))

    def _checked(self, execution: Execution, args: Sequence[Any], event: OpEvent) -> Any:
        call, budget = None, self._pipeline.budget
        if not self._pipeline.sessions.want(OP):
            event.judgement = SKIPPED
        elif budget is not None and not budget.grants(self, partial(dense_bytes, args)):
            self._pipeline.sessions.count_left_out(OP, event.device)
            return execution()
        else:
            with self._checking(event):
                call = self._run_eagerly(args, event)
        is_screened = call is not None and not self._is_for_the_host(call.tape, args, Pass.FORWARD)
        with hooks.without_modes() if is_screened else nullcontext():  # or its library calls are checked one by one too
            results = execution()
        if call is not None:
            with self._checking(event):
                self._judge_forward(call, args, list(results), event)
                self._await_backward(call, list(results), event)
        self._record(event, call, Pass.FORWARD)
        return results

    @contextmanager
    def _checking(self, event: OpEvent, gradients: Sequence[torch.Tensor | None] = ()) -> Iterator[None]:
        started = clock.monotonic()
        with contained(hooks.without_modes, event.fail):
            if self._pipeline.budget is not None and not devices.is_capturing(event.device):
                devices.wait_for(tensors_in([event.arguments, gradients]))  # what is queued is the program's time
                started = clock.monotonic()
            yield
        if self._pipeline.budget is not None:
            self._pipeline.budget.charge_to(self, clock.monotonic() - started)

    def _run_eagerly(self, args: Sequence[Any], event: OpEvent) -> _Call:
        if devices.is_capturing(event.device) or compiler.is_under_a_transform():
            raise NoJudgement("it runs inside a device graph or a torch.func transform", Kind.NOT_OBSERVABLE)
        if event.device.type in LAZY_DEVICES:
            raise NoJudgement("it is compiled for a lazy device, where it cannot be run eagerly", Kind.NOT_OBSERVABLE)
        before, own = RandomState(event.arguments), [*self._graph.parameters(), *self._graph.buffers()]
        borrowed = [*own, *(each for each in args if self._borrows and isinstance(each, torch.nn.Parameter))]
        tape, eager = Tape(set(map(hooks.storage_key, borrowed))), Run.on_copies(args, self._borrows)
        try:
            with _draws_undone(before, tape):
                with tape.recording():
                    eager.call(self._graph.forward)
                after = RandomState(event.arguments)
        except WritesBorrowedError:
            if not self._borrows:
                raise NoJudgement("it writes a tensor that is not among its arguments", Kind.NOT_OBSERVABLE) from None
            self._borrows = False
            return self._run_eagerly(args, event)
        copies = zip(tensors_in(args), tensors_in(eager.args), strict=True)
        if writes_across(
            (own, hooks.storage_key(copy), tape.is_written(copy)) for own, copy in copies if is_dense(own)
        ):
            raise NoJudgement(
                "it may write memory that two arguments share, and their copies do not", Kind.INCONCLUSIVE
            )
        edges = {at: torch.autograd.graph.get_gradient_edge(args[at]) for at in eager.leaves if torch.is_grad_enabled()}
        return _Call(tape, eager, before, after, edges)

    def _judge_forward(self, call: _Call, args: Sequence[Any], results: list[Any], event: OpEvent) -> None:
        if call.tape.draws and not call.draws_after.equals(RandomState(event.arguments)):
            call.twin = self._run_the_twin(call)
            args, results = call.twin.args, call.twin.results
        names = runs.names_of(self._graph)
        pairs = runs.forward_pairs(names, args, results, call.eager, call.tape)
        with guarded(event.fail):
            event.judgement = contracts = runs.broken_contracts(names, args, call.eager, call.tape, pairs)
            self._judge(pairs, call.tape, args, event, Pass.FORWARD)
            event.judgement = Judgement.combine([contracts, event.judgement])

    def _run_the_twin(self, call: _Call) -> Run:
        """Inductor has a generator of its own. So the graph is compiled once more, to draw as eager code does."""
        twin, seen = Run.on_copies(self._arguments(call), self._borrows), list[Any]()

        def noting(op: Any, types: Any, args: Any, kwargs: Any) -> Any:
            result = op(*args, **kwargs)
            if hooks.is_operator(op) and torch.Tag.nondeterministic_seeded in op.tags and not hooks.is_tracing():
                seen.extend(each.clone() for each in list(tensors_in(result))[-1:])
            return result

        with call.draws_before.replayed(), compiler.own_compilation(with_eager_draws=True):
            self._twin = self._twin or torch.compile(compiler.copy_of(self._graph).forward, backend=self._backend)  # type: ignore[assignment]
            with hooks.Mode(noting).pushed():
                twin.call(self._twin)  # type: ignore[arg-type]
        for drawn in call.tape.draws:
            if not any(each.shape == drawn.shape and not differs(each.to(drawn.dtype), drawn) for each in seen):
                raise NoJudgement("its random numbers cannot be drawn again", Kind.NOT_OBSERVABLE)
        return twin

    def _arguments(self, call: _Call) -> list[Any]:
        """As they were before the call."""
        args = []
        for at, each in enumerate(call.eager.args):
            if isinstance(each, torch.Tensor) and call.tape.is_written(each):
                each = call.tape.as_it_was(each).detach().requires_grad_(at in call.eager.leaves)
                each = each if call.eager.args[at].is_leaf else each.clone()
            args.append(each)
        return args

    def _is_for_the_host(self, tape: Tape, args: Sequence[Any], which: Pass) -> bool:
        is_new = _signature(args, which, size_class) not in self._seen or self._pipeline.planner.is_warming_up
        return self._pipeline.depth is Depth.FULL or (is_new and tape.elements <= FIRST_ELEMENTS)

    def _judge(self, pairs: Pairs, tape: Tape, args: Sequence[Any], event: OpEvent, which: Pass) -> None:
        try:
            gaps = dict(zip(pairs, self._pipeline.planner.read([gap(*pair) for pair in pairs.values()]), strict=True))
        except BlindDeviceError:
            gaps = dict.fromkeys(pairs, math.inf)
        usual = {name: _usual_gap(pair[1]) for name, pair in pairs.items()}
        limits = {name: self._limits[name] for name in pairs if name in self._limits}
        admitted = {name for name, limit in limits.items() if limit.admits(gaps[name])}
        event.reference, presumed = Reference.FUNCTION, self._presumed.get(which, UNSUSPICIOUS)
        is_quiet = all(name in admitted or gaps[name] <= usual[name] for name in pairs)
        if is_inconclusive := any(each.kind is Kind.INCONCLUSIVE for each in presumed.problems):
            self._inconclusive[which] += 1
        # That may have been due to one batch, so the host tries again, ever less often.
        is_quiet = is_quiet and not (is_inconclusive and self._inconclusive[which].bit_count() == 1)
        if is_quiet and presumed.verdict is not Verdict.BUG and not self._is_for_the_host(tape, args, which):
            event.judgement, event.method = presumed, Method.EAGER
            if presumed.verdict is not Verdict.UNCHECKED:
                event.missable = max([*usual.values(), *(each.value for each in limits.values())], default=0.0)
            if which is Pass.FORWARD and not any(each.verdict is Verdict.BUG for each in self._presumed.values()):
                self._let_calls_pass(_signature(args, which), CALL + BYTES_AN_ELEMENT * tape.elements)
            return
        self._passes = 0
        self._pipeline.planner.count_warm_up(tape.elements)
        self._seen.add(_signature(args, which, size_class))
        with self._pipeline.sessions.working_on(f"the check of {OP}"):
            outcome = runs.on_the_host(pairs, tape, which)
        event.judgement, event.method, event.missable = outcome.judgement, Method.FULL, outcome.missable
        problems = tuple(replace(each, measure=None) for each in outcome.judgement.problems)
        is_a_bug = outcome.judgement.verdict is Verdict.BUG
        self._presumed[which] = Judgement.of(*problems) if is_a_bug else presumed_after(outcome.judgement)
        for name in () if is_a_bug else pairs:
            if gaps[name] < math.inf and pairs[name][1].is_floating_point():
                # It has no ceiling, since an output that cancels is all rounding in every call.
                self._limits.setdefault(name, Limit(0.0, math.inf)).clear(gaps[name])

    def _let_calls_pass(self, signature: Hashable, cost: int) -> None:
        if len(self._screened) >= REMEMBERED_SHAPES:
            self._screened.clear()
        self._screened.add(signature)
        self._planner = self._pipeline.planner
        self._passes = self._planner.cadence.calls_until_the_next(cost, 0) - 1

    def _await_backward(self, call: _Call, results: list[Any], forward: OpEvent) -> None:
        """A backend that leaves autograd alone has no such node, and its backward ops are checked one by one."""
        slots: dict[Any, dict[int, tuple[int, bool]]] = {}
        for at, result in enumerate(results):
            for is_base in (True, False) if isinstance(result, torch.Tensor) else ():
                tensor = compiler.base_of(result) if is_base else result
                if tensor is not None and compiler.is_compiled_backward(tensor.grad_fn):
                    slots.setdefault(tensor.grad_fn, {})[tensor.output_nr] = at, is_base
        for node in slots.keys() - {edge.node for edge in call.edges.values()}:
            positions = {(edge.node, edge.output_nr): at for at, edge in call.edges.items()}
            inputs = [positions.get(each) for each in node.next_functions]
            event = OpEvent(OP, forward.device, replace(forward.site, backward_of=node.name()), {})
            backward = _Backward(self, call, slots[node], inputs, event)
            node.register_prehook(backward.before)
            node.register_hook(backward.after)

    def _record(self, event: OpEvent, call: _Call | None, which: Pass) -> None:
        self._pipeline.sessions.record(event)
        if call is not None and event.faults:
            with self._checking(replace(event)), RandomState(event.arguments).replayed():
                blame = partial(Blame, self._graph, self._backend, self._arguments(call), which)
                self._pipeline.sessions.diagnose(event, lambda problem: Fault((self, which, problem.kind), blame))


class _Backward:
    """Hooks on the compiled backward node. They hold no output of it, which would keep it alive for good."""

    def __init__(
        self,
        graph: CheckedGraph,
        call: _Call,
        slots: dict[int, tuple[int, bool]],
        inputs: list[int | None],
        event: OpEvent,
    ) -> None:
        self._graph, self._slots, self._inputs, self._event = graph, slots, inputs, event
        self._call: _Call | None = call
        self._expected: dict[int, torch.Tensor] | None = None
        self._twins: dict[int, torch.Tensor] | None = None

    def _gradients(self, run: Run, above: Sequence[torch.Tensor | None]) -> dict[int, torch.Tensor]:
        roots, given = [], {slot: each for slot, each in enumerate(above) if each is not None}
        for slot, gradient in given.items():
            at, is_base = self._slots.get(slot, (None, False))
            root = None if at is None else compiler.base_of(run.results[at]) if is_base else run.results[at]
            if root is None or root.shape != gradient.shape:
                raise NoJudgement("a gradient reaches it through an input that it has written", Kind.NOT_OBSERVABLE)
            roots.append(root)
        leaves, keep = list(run.leaves.values()), compiler.keeps_its_graph()
        found = torch.autograd.grad(roots, leaves, [each.clone() for each in given.values()], keep, allow_unused=True)
        return {at: each for at, each in zip(run.leaves, found, strict=True) if each is not None}

    def before(self, above: Sequence[torch.Tensor | None]) -> None:
        call, self._expected = self._call, None
        self._event = replace(self._event, judgement=Judgement(Verdict.UNCHECKED))
        if self._graph._is_watching():
            with self._graph._checking(self._event, above):
                if call is None:
                    raise NoJudgement("its backward pass runs again without retain_graph", Kind.NOT_OBSERVABLE)
                state = RandomState({"device": self._event.device})
                if call.twin is not None:
                    with state.replayed(), compiler.own_compilation(with_eager_draws=True):
                        self._twins = self._gradients(call.twin, above)
                draws = len(call.tape.draws)
                with _draws_undone(state, call.tape), call.tape.recording():
                    expected = self._gradients(call.eager, above)
                if len(call.tape.draws) > draws:  # a captured checkpoint leaves it to the compiler to repeat its draws
                    raise NoJudgement("its eager backward pass draws new random numbers", Kind.NOT_OBSERVABLE)
                self._expected = expected

    def after(self, below: Sequence[torch.Tensor | None], above: object) -> None:
        graph, call, event, expected, twins = self._graph, self._call, replace(self._event), self._expected, self._twins
        self._expected = self._twins = None
        if not compiler.keeps_its_graph():  # a loss that the program keeps, keeps these hooks
            self._call = None
        if not graph._is_watching():
            return
        with graph._checking(event, below), guarded(event.fail):
            if call is not None and expected is not None:
                pairs = zip(self._inputs, below, strict=True)
                own = {at: each for at, each in pairs if at is not None and each is not None}
                found, event.arguments = own if twins is None else twins, graph._named(call.eager.args)
                names = [f"the gradient of {name}" for name in event.arguments]
                gradients = {names[at]: (found[at], expected[at]) for at in found if at in expected}
                graph._judge(gradients, call.tape, call.eager.args, event, Pass.BACKWARD)
        with contained(hooks.without_modes, event.fail):
            graph._record(event, call, Pass.BACKWARD)


@contextmanager
def _draws_undone(state: RandomState, tape: Tape) -> Iterator[None]:
    """Only if there may be any, since another thread may draw meanwhile. A reference may wait for that, so no lock."""
    count, is_whole = len(tape.draws), False
    try:
        yield
        is_whole = True
    finally:
        if len(tape.draws) > count or not is_whole:
            state.restore()


def _signature(args: Sequence[Any], which: Pass, size: Callable[[int], int] = int) -> Hashable:
    return which, *(tuple(map(size, each.shape)) for each in tensors_in(args))


def _usual_gap(tensor: torch.Tensor) -> float:
    return USUAL_GAP * torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0
