"""The kernel under test beside its reference, and one launch of it on guarded copies."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ulprit.commands.verify import inputs
from ulprit.commands.verify.arguments import Argument, Placed, filler
from ulprit.commands.verify.assertion import as_arguments, as_keywords, named, require_function
from ulprit.commands.verify.declared import Contract, Leaves
from ulprit.commands.verify.failures import KernelError
from ulprit.containment import signals
from ulprit.errors import NoJudgement, UsageError
from ulprit.frontends.arrays import NUMPY, Flat, converted, flattened, framework_of, is_a_statistic, stated, to_host
from ulprit.frontends.recorded import gradient_of
from ulprit.frontends.upstream import Placement, Upstream
from ulprit.judging.crashes import in_brief, is_device_fault
from ulprit.numerics.bits import same_bits
from ulprit.numerics.error_shape import is_the_same_error
from ulprit.numerics.formats import Array, is_float, widen
from ulprit.numerics.noise import Model, Noise
from ulprit.rules.call import Output
from ulprit.verdicts import Judgement, Kind

UNLIKELY = 113  # chosen: in integer buffers, where an unwritten zero might be right
Arguments = dict[int, Argument]


@dataclass(frozen=True)
class KernelTrial:
    arguments: Arguments
    upstream: Upstream | None  # if gradients are judged
    is_made_up: bool = False  # its values are unlike the given ones
    lengths: tuple[int, int] | None = None  # a given one, and the one in its place


class Kernel:
    def __init__(
        self,
        kernel: Callable[..., Any],
        reference: Callable[..., Any],
        args: Any,
        contract: Contract,
        gradients: bool,
        kwargs: Any = None,
    ) -> None:
        require_function("kernel", kernel)
        require_function("reference", reference)
        args, kwargs = as_arguments(args), as_keywords(kwargs)
        contract = contract.by_position(len(args), list(kwargs))
        self.leaves = leaves = Leaves(args, contract.outputs + contract.inplace, kwargs)
        self.function: Callable[..., Any] = lambda *own: leaves.call(kernel, own)
        self._reference = reference
        self.args, self._buffers, self.gradients = leaves.values, contract.outputs, gradients
        self.given: Arguments = {}
        for at, each in enumerate(self.args):
            if (own := framework_of(each)) is not None:
                strides = own.strides(each) if own.has_strides else None
                self.given[at] = Argument(leaves.names[at], to_host(each), own, each, strides)
        self.contract = contract.of_leaves(leaves, self.given)
        self.as_given = KernelTrial(self.given, Upstream() if gradients else None)
        if gradients and contract.written:
            raise UsageError("gradients need a kernel that returns its results and writes no argument")
        first = next(iter(self.given.values()), None)
        self.framework = first.framework if first else next(filter(None, map(framework_of, flattened(args))), NUMPY)
        constants = self.framework.constants_among({each.name: each.like for each in self.given.values()})
        self.constants = set(map(gradient_of, constants))
        own_weights, others = (self.framework.weights(each) if gradients else {} for each in (kernel, reference))
        alike = [name for name, each in own_weights.items() if name in others and _are_equal(each, others[name])]
        self._weights, self.reference_weights = (
            {name: own_weights[name] for name in alike},
            [others[name] for name in alike],
        )
        self.other_leaves, self.frozen = 0, sorted(others.keys() - own_weights.keys())
        self.results: list[Any] = []  # the latest, as the kernel gave them
        self.name, self.device = (
            getattr(kernel, "__name__", type(kernel).__name__),
            self.framework.device(first and first.like),
        )

    def new_args(self, arguments: Arguments) -> list[Any]:
        own = {at: each.framework.new(each.values, each.like) for at, each in arguments.items()}
        return [own.get(at, each) for at, each in enumerate(self.args)]

    def refusal_of_the_reference(self, arguments: Arguments) -> Judgement | None:
        try:
            stated(self.flat_reference(0), self.new_args(arguments))
        except NoJudgement:
            return None
        except Exception as error:
            reason = f"the reference does not take these inputs: {in_brief(error)}"
            return None if is_device_fault(error) else Judgement.unchecked(Kind.NO_REFERENCE, reason)
        return None

    def launched(self, trial: KernelTrial) -> tuple[list[Output], Judgement, list[Any]]:
        """The kernel's outputs, any broken contract, and the arguments as they were."""
        contract, placed, by_identity = self.contract, {}, dict[int, Placed]()
        arguments, above = trial.arguments, list[Placed]()
        for at, each in arguments.items():
            if at in contract.outputs and not any(
                each.like is other.like for other in arguments.values() if other is not each
            ):
                each = replace(each, values=np.full_like(each.values, filler(each.values.dtype) or UNLIKELY))
            placed[at] = by_identity.get(id(each.like)) or by_identity.setdefault(id(each.like), Placed(each))
        args = [
            placed[at].array if at in placed else converted(each, self.framework) for at, each in enumerate(self.args)
        ]
        written, weights = [placed[at] for at in contract.written], list(self._weights.values())

        def kernel(*own: Any) -> list[Any]:
            results = flattened(self.function(*own))
            if trial.upstream is not None:
                self.other_leaves = self.framework.count_other_leaves(results, [*own, *weights])
            return [each for each in results if not any(self.framework.shares(each, to.array) for to in written)]

        function: Flat = kernel
        if (upstream := trial.upstream) is not None:
            upstream = replace(upstream, placed=partial(self._placed_above, above, upstream.layout))
            function = self.framework.with_gradients(kernel, upstream, weights)
        with self.framework.marking_new_memory():
            self.results = results = calling_the_kernel(function, *args)
        outputs = named([to_host(each) for each in results])
        if trial.upstream is not None:
            floats = (each for each in arguments.values() if is_float(each.values))
            real = [*(each.name for each in floats if not np.iscomplexobj(each.values)), *self._weights]
            pairs = zip(real, outputs[len(outputs) - len(real) :], strict=True)
            outputs[len(outputs) - len(real) :] = [
                Output(gradient_of(name), each.value, is_gradient=True) for name, each in pairs
            ]
        outputs += [Output(each.argument.name, to_host(each.array), each.before) for each in written]
        if not outputs:
            raise UsageError("the kernel returned no array. Give the positions of those that it fills as outputs=[...]")
        may_change = [*written, *(each for each in placed.values() if is_a_statistic(each.argument.name))]
        problems = [each for one in (*by_identity.values(), *above) for each in one.broken_contracts(one in may_change)]
        with self.framework.unwatched():
            before = {at: each.argument.framework.new(each.before, each.argument.like) for at, each in placed.items()}
        return (
            outputs,
            Judgement.combine(map(Judgement.of, problems)),
            [before.get(at, each) for at, each in enumerate(self.args)],
        )

    def _placed_above(self, above: list[Placed], layout: Placement | None, gradient: Any, output: int) -> Any:
        """As guarded as an argument: other branches may share a gradient, and it has whatever strides they give it."""
        values, framework = to_host(gradient), self.framework
        layouts = {label: (strides, offset) for label, strides, offset in inputs.other_layouts(values.shape)}
        usual = inputs.dense_strides(values.shape, range(values.ndim)[::-1]), 0
        name = f"the gradient from above{f' of result {output}' * bool(output)}"
        above.append(
            Placed(Argument(name, values, framework, gradient, *(layouts.get(layout, usual) if layout else usual)))
        )
        return above[-1].array

    def flat_reference(self, count: int) -> Flat:
        """For a kernel with so many outputs."""
        contract = self.contract

        def as_it_takes_them(*args: Any, **kwargs: Any) -> Any:
            without_buffers = [each for at, each in enumerate(args) if at not in self._buffers]
            buffers = {name for at, name in enumerate(kwargs, len(args)) if at in self._buffers}
            taken = {name: each for name, each in kwargs.items() if name not in buffers or _has(self._reference, name)}
            return self._reference(*(args if _needs(self._reference, len(args), taken) else without_buffers), **taken)

        def reference(*own: Any) -> list[Any]:
            results = flattened(self.leaves.call(as_it_takes_them, own))
            missing = count - len(results)
            return results + [own[at] for at in contract.written[-missing:] if missing > 0]

        return reference

    def nudged(
        self, trial: KernelTrial, outputs: list[Output], before: list[Any], name: str, share: float
    ) -> tuple[Array, Array] | None:
        """A `Nudge`. Masks are kept."""
        draws, ranges, at = np.random.default_rng(0), self.contract.ranges, [each.name for each in outputs].index(name)
        changed = {
            place: replace(each, values=inputs.nudged(each.values, share, draws, ranges.get(place)))
            for place, each in trial.arguments.items()
            if is_float(each.values) and not np.isin(self.given[place].values, (0, 1)).all()
        }
        if all(same_bits(each.values, trial.arguments[place].values) for place, each in changed.items()):
            return None

        def truth_and_error(own: list[Output], args: list[Any]) -> tuple[Array, Array]:
            reference = stated(self.flat_reference(len(own)), args, trial.upstream, self.reference_weights)
            true = np.asarray(reference.evaluate(Noise(Model(), 0))[at])
            return true, np.asarray(widen(np.asarray(own[at].value)) - true)

        try:
            same, _, _ = self.launched(trial)
            again, _, moved = self.launched(replace(trial, arguments={**trial.arguments, **changed}))
            pairs = truth_and_error(outputs, before), truth_and_error(same, before), truth_and_error(again, moved)
        except (KernelError, NoJudgement):  # these inputs are refused, so the question stays open
            return None
        (true, first), (_, repeated), (other, second) = pairs
        # A mistake's errors change too if they do so from run to run, or if the true result has become another one.
        return (first, second) if is_the_same_error(first, repeated) and is_the_same_error(true, other) else None


def calling_the_kernel(kernel: Callable[..., Any], *args: Any) -> Any:
    try:
        return kernel(*args)
    except Exception as error:
        if signals.is_from_a_handler(error):
            raise
        raise KernelError(error) from error


def _are_equal(first: Any, second: Any) -> bool:
    """But for a cast. A weight of the same name may be stored transposed."""
    a, b = to_host(first), to_host(second)
    return np.array_equal(a.astype(b.dtype), b) or np.array_equal(a, b.astype(a.dtype))


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # a built-in
        return []


def _has(function: Callable[..., Any], name: str) -> bool:
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in _parameters(function))


def _needs(function: Callable[..., Any], count: int, keywords: Collection[str]) -> bool:
    """Whether it has so many further parameters without a default, and so expects the output buffers too."""
    open_ones = (each for each in _parameters(function) if each.name not in keywords)
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in open_ones) >= count
