"""`verify`: one trial of a kernel after another, into one report."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ulprit.commands.verify import inputs, levels
from ulprit.commands.verify.arguments import Argument, Placed, filler
from ulprit.commands.verify.assertion import WEAK, as_arguments, judged, named, require_function
from ulprit.commands.verify.declared import Contract, Leaves, is_a_statistic
from ulprit.commands.verify.failures import KernelError, Unfinished, in_brief, is_device_fault, of_the_kernel
from ulprit.containment import signals
from ulprit.containment.failures import failure_of
from ulprit.diagnosis.first_look import looked_at
from ulprit.errors import NoJudgement, UsageError
from ulprit.frontends.arrays import NUMPY, Flat, converted, flattened, framework_of, stated, to_host
from ulprit.frontends.upstream import Upstream
from ulprit.judging.jitter.case import Outcome
from ulprit.judging.jitter.noise import Model, Noise
from ulprit.numerics.bits import same_bits
from ulprit.numerics.error_shape import ENOUGH_ELEMENTS, is_the_same_error
from ulprit.numerics.formats import Array, is_float, widen
from ulprit.report.environment import describe_host
from ulprit.report.ignore import KnownFindings
from ulprit.report.ledger import Ledger
from ulprit.report.model import Report
from ulprit.report.recording import record
from ulprit.report.sections import Section
from ulprit.report.source_lines import calling_line
from ulprit.report.text import plural
from ulprit.rules.call import GRADIENT, Output, described
from ulprit.verdicts import Judgement, Kind

REPEATS = 5
UNLIKELY = 113  # in integer buffers, where an unwritten zero might be right
GIVEN = "the given inputs"
Arguments = dict[int, Argument]


@dataclass(frozen=True)
class Trial:
    arguments: Arguments
    upstream: Upstream | None  # if gradients are judged
    is_made_up: bool = False  # its values are unlike the given ones


class Verification:
    def __init__(
        self, kernel: Callable[..., Any], reference: Callable[..., Any], args: Any, contract: Contract, gradients: bool
    ) -> None:
        require_function("kernel", kernel)
        require_function("reference", reference)
        self._leaves = leaves = Leaves(as_arguments(args), contract.outputs + contract.inplace)
        self._kernel: Callable[..., Any] = lambda *own: leaves.call(kernel, own)
        self._reference = reference
        self._args, self._buffers, self._gradients = leaves.values, contract.outputs, gradients
        self._given: Arguments = {}
        for at, each in enumerate(self._args):
            if (own := framework_of(each)) is not None:
                strides = own.strides(each) if own.has_strides else None
                self._given[at] = Argument(leaves.names[at], to_host(each), own, each, strides)
        self._contract = contract.of_leaves(leaves, self._given)
        self._as_given = Trial(self._given, Upstream() if gradients else None)
        if gradients and contract.written:
            raise UsageError("gradients need a kernel that returns its results and writes no argument")
        first = next(iter(self._given.values()), None)
        self._framework = first.framework if first else next(filter(None, map(framework_of, flattened(args))), NUMPY)
        constants = self._framework.constants_among({each.name: each.like for each in self._given.values()})
        self._constants = {f"{GRADIENT} {name}" for name in constants}
        own_weights, others = (self._framework.weights(each) if gradients else {} for each in (kernel, reference))
        alike = [name for name, each in own_weights.items() if name in others and _are_equal(each, others[name])]
        self._weights, self._reference_weights = (
            {name: own_weights[name] for name in alike},
            [others[name] for name in alike],
        )
        self._other_leaves, self._frozen = 0, sorted(others.keys() - own_weights.keys())
        self._may_be_a_softmax = True  # until the reference's steps are seen
        self._shortcuts: Sequence[str] = ()  # those of the given inputs' outcome
        name, device = getattr(kernel, "__name__", type(kernel).__name__), self._framework.device(first and first.like)
        self._origin = name, device, calling_line(Path.cwd())
        self._ledger, self._notes, self._table = Ledger(), list[str](), [["inputs", "verdict", "could miss"]]
        self._unfinished: list[str] = []  # why the kernel as a whole cannot pass

    def run(self, sizes: bool | Mapping[int, Sequence[int]], layouts: bool) -> Report:
        lengths = self._lengths(sizes)
        outputs, outcome = self._first_trial()
        self._record(GIVEN, self._given, outcome)
        self._shortcuts = outcome.shortcuts
        if outcome.missable is not None:
            self._ledger.note_missable(self._origin[0], outcome.missable)
        if outcome.is_weak:
            warnings.warn(WEAK, stacklevel=3)
            self._notes.append(f"Warning: {WEAK}.")
        if self._other_leaves:
            reason = (
                f"it also trains {plural(self._other_leaves, 'tensor')} whose gradient was not judged. "
                "Pass each as an argument, or give two modules whose parameters have the same names and values"
            )
            self._record("other gradients", self._given, Outcome(Judgement.unchecked(Kind.SKIPPED, reason)))
        elif self._frozen:
            reason = f"only its reference trains {', '.join(self._frozen)}, so that gradient was not judged"
            self._record("other gradients", self._given, Outcome(Judgement.unchecked(Kind.SKIPPED, reason)))
        if self._gradients and any(np.iscomplexobj(each.values) for each in self._given.values()):
            reason = "the gradients of complex arguments are not judged. Pass their real and imaginary parts"
            self._unfinished.append(reason)
            self._record("complex gradients", self._given, Outcome(Judgement.unchecked(Kind.SKIPPED, reason)))
        self._note_zero_gradients(outputs, outcome)
        self._repeat(outputs)
        upstreams = self._other_upstreams(outputs, layouts)
        values = chain(self._other_values(), self._other_levels(outputs), self._rows_of_zeros(outputs))
        for others in (values, self._other_layouts(layouts), upstreams, self._other_sizes(lengths)):
            try:
                for label, trial in others:
                    self._record(label, trial.arguments, self._other_trial(trial))
            except Exception as error:
                self._record("further inputs", self._given, Outcome(failure_of(error)))
        if self._table[1][1] != "bug" and any(row[1] == "bug" for row in self._table):
            self._notes.append("If a trial's inputs are not valid, give ranges, or bind that argument in a closure.")
        self._ledger.sections.append(Section("Trials", self._notes, self._table))
        self._ledger.note_environment({"devices": {self._origin[1]: {}}, **describe_host()})
        if self._unfinished:
            return Unfinished(self._ledger, self._origin[0], self._unfinished, outcome.is_suspect)
        return Report([self._ledger], KnownFindings())

    def _record(self, label: str, arguments: Arguments, outcome: Outcome) -> None:
        judgement = outcome.judgement
        reasons = [each for each in judgement.problems if each.verdict == "unchecked"]
        matters = label == GIVEN or outcome.is_suspect
        self._unfinished += [
            each.summary for each in reasons if matters or each.kind in (Kind.CHECK_FAILED, Kind.CRASH)
        ]
        why = f": {reasons[0].summary:.100}" if judgement.verdict == "unchecked" else ""
        self._table.append([label, f"{judgement.verdict}{why}", _missable(outcome.missable)])
        shapes = described([each.values for each in arguments.values()])
        record(self._ledger, self._origin, judgement, looked_at, inputs=shapes, triggers=[label] * (label != GIVEN))

    def _note_zero_gradients(self, outputs: list[Output], outcome: Outcome) -> None:
        zeros = [each.name for each in outputs if each.name.startswith(f"{GRADIENT} args") and _is_zero(each)]
        if constants := [each for each in zeros if each in self._constants]:
            self._notes.append(f"Not judged, since it is neither required nor given: {', '.join(constants)}.")
        elif zeros and outcome.judgement.verdict == "bug":
            self._notes.append(
                f"It gives only zeros as {', '.join(zeros)}. If that is a constant, bind it in a closure, "
                "or in PyTorch set requires_grad on the other arguments alone."
            )

    def _first_trial(self) -> tuple[list[Output], Outcome]:
        """What the kernel or the reference raises on the caller's own inputs is the caller's to see."""
        try:
            try:
                outputs, contracts, before = self._launched(self._as_given)
            except NoJudgement:
                if self._contract.written:
                    raise
                results = flattened(_calling_the_kernel(self._kernel, *self._args))
                outputs, contracts, before = named(list(map(to_host, results))), Judgement.combine([]), self._args
        except KernelError as error:
            raise error.raised from None
        except UsageError:
            raise
        except Exception as error:
            return [], Outcome(failure_of(error))
        return outputs, self._judged(self._as_given, outputs, contracts, before)

    def _other_trial(self, trial: Trial) -> Outcome:
        try:
            launched = self._launched(trial)
        except KernelError as error:
            return Outcome(self._refusal_of_the_reference(trial.arguments) or of_the_kernel(error.raised))
        except Exception as error:  # a device reports a kernel's fault at its next use
            return Outcome(of_the_kernel(error) if is_device_fault(error) else failure_of(error))
        try:
            return self._judged(trial, *launched)
        except Exception as error:
            refusal = self._refusal_of_the_reference(trial.arguments) or failure_of(error)
            return Outcome(Judgement.combine([launched[1], refusal]))

    def _new_args(self, arguments: Arguments) -> list[Any]:
        own = {at: each.framework.new(each.values, each.like) for at, each in arguments.items()}
        return [own.get(at, each) for at, each in enumerate(self._args)]

    def _refusal_of_the_reference(self, arguments: Arguments) -> Judgement | None:
        try:
            stated(self._flat_reference(0), self._new_args(arguments))
        except NoJudgement:
            return None
        except Exception as error:
            reason = f"the reference does not take these inputs: {in_brief(error)}"
            return None if is_device_fault(error) else Judgement.unchecked(Kind.NO_REFERENCE, reason)
        return None

    def _launched(self, trial: Trial) -> tuple[list[Output], Judgement, list[Any]]:
        """The kernel's outputs, any broken contract, and the arguments as they were."""
        contract, placed, by_identity = self._contract, {}, dict[int, Placed]()
        arguments, above = trial.arguments, list[Placed]()
        for at, each in arguments.items():
            if at in contract.outputs and not any(
                each.like is other.like for other in arguments.values() if other is not each
            ):
                each = replace(each, values=np.full_like(each.values, filler(each.values.dtype) or UNLIKELY))
            placed[at] = by_identity.get(id(each.like)) or by_identity.setdefault(id(each.like), Placed(each))
        args = [
            placed[at].array if at in placed else converted(each, self._framework) for at, each in enumerate(self._args)
        ]
        written, weights = [placed[at] for at in contract.written], list(self._weights.values())

        def kernel(*own: Any) -> list[Any]:
            results = flattened(self._kernel(*own))
            if trial.upstream is not None:
                self._other_leaves = self._framework.count_other_leaves(results, [*own, *weights])
            return [each for each in results if not any(self._framework.shares(each, to.array) for to in written)]

        function: Flat = kernel
        if (upstream := trial.upstream) is not None:
            upstream = replace(upstream, placed=partial(self._placed_above, above, upstream.layout))
            function = self._framework.with_gradients(kernel, upstream, weights)
        with self._framework.marking_new_memory():
            results = _calling_the_kernel(function, *args)
        outputs = named([to_host(each) for each in results])
        if trial.upstream is not None:
            floats = (each for each in arguments.values() if is_float(each.values))
            real = [*(each.name for each in floats if not np.iscomplexobj(each.values)), *self._weights]
            names = [
                *(each.name for each in outputs[: len(outputs) - len(real)]),
                *(f"{GRADIENT} {name}" for name in real),
            ]
            outputs = [Output(name, each.value) for name, each in zip(names, outputs, strict=True)]
        outputs += [Output(each.argument.name, to_host(each.array), each.before) for each in written]
        if not outputs:
            raise UsageError("the kernel returned no array. Give the positions of those that it fills as outputs=[...]")
        may_change = [*written, *(each for each in placed.values() if is_a_statistic(each.argument.name))]
        problems = [each for one in (*by_identity.values(), *above) for each in one.broken_contracts(one in may_change)]
        with self._framework.unwatched():
            before = {at: each.argument.framework.new(each.before, each.argument.like) for at, each in placed.items()}
        return (
            outputs,
            Judgement.combine(map(Judgement.of, problems)),
            [before.get(at, each) for at, each in enumerate(self._args)],
        )

    def _placed_above(self, above: list[Placed], layout: str | None, gradient: Any, output: int) -> Any:
        """As guarded as an argument: other branches may share a gradient, and it has whatever strides they give it."""
        values, framework = to_host(gradient), self._framework
        layouts = {label: (strides, offset) for label, strides, offset in inputs.other_layouts(values.shape)}
        usual = inputs.dense_strides(values.shape, range(values.ndim)[::-1]), 0
        name = f"the gradient from above{f' of result {output}' * bool(output)}"
        above.append(Placed(Argument(name, values, framework, gradient, *layouts.get(layout or "", usual))))
        return above[-1].array

    def _flat_reference(self, count: int) -> Flat:
        """For a kernel with so many outputs."""
        contract = self._contract

        def as_it_takes_them(*args: Any) -> Any:
            without_buffers = [each for at, each in enumerate(args) if at not in self._buffers]
            return self._reference(*(args if _needs(self._reference, len(args)) else without_buffers))

        def reference(*own: Any) -> list[Any]:
            results = flattened(self._leaves.call(as_it_takes_them, own))
            missing = count - len(results)
            return results + [own[at] for at in contract.written[-missing:] if missing > 0]

        return reference

    def _judged(self, trial: Trial, outputs: list[Output], contracts: Judgement, before: list[Any]) -> Outcome:
        if trial.upstream is not None and trial.upstream.is_positive:
            outputs = _without_summed_gradients(outputs)
        outputs = [
            Output(each.name, None) if each.name in self._constants and _is_zero(each) else each for each in outputs
        ]
        nudge = partial(self._nudged, trial, outputs, before)
        reference = self._flat_reference(len(outputs))
        judge = partial(judged, nudge=nudge, weights=self._reference_weights, shortcuts=self._shortcuts)
        # On made-up values like ±1, or in a result cut to a few elements, 16-bit roundings look like a mistake.
        strict_from = np.inf if trial.is_made_up else 0 if trial is self._as_given else ENOUGH_ELEMENTS
        outcome = judge(outputs, reference, before, trial.upstream, strict_from=strict_from)
        return replace(outcome, judgement=Judgement.combine([contracts, outcome.judgement]))

    def _nudged(
        self, trial: Trial, outputs: list[Output], before: list[Any], name: str, share: float
    ) -> tuple[Array, Array] | None:
        """A `Nudge`. Masks are kept."""
        draws, ranges, at = np.random.default_rng(0), self._contract.ranges, [each.name for each in outputs].index(name)
        changed = {
            place: replace(each, values=inputs.nudged(each.values, share, draws, ranges.get(place)))
            for place, each in trial.arguments.items()
            if is_float(each.values) and not np.isin(self._given[place].values, (0, 1)).all()
        }
        if all(same_bits(each.values, trial.arguments[place].values) for place, each in changed.items()):
            return None

        def truth_and_error(own: list[Output], args: list[Any]) -> tuple[Array, Array]:
            reference = stated(self._flat_reference(len(own)), args, trial.upstream, self._reference_weights)
            true = np.asarray(reference.evaluate(Noise(Model(), 0))[at])
            return true, np.asarray(widen(np.asarray(own[at].value)) - true)

        try:
            same, _, _ = self._launched(trial)
            again, _, moved = self._launched(replace(trial, arguments={**trial.arguments, **changed}))
            pairs = truth_and_error(outputs, before), truth_and_error(same, before), truth_and_error(again, moved)
        except (KernelError, NoJudgement):  # these inputs are refused, so the question stays open
            return None
        (true, first), (_, repeated), (other, second) = pairs
        # A mistake's errors change too if they do so from run to run, or if the true result has become another one.
        return (first, second) if is_the_same_error(first, repeated) and is_the_same_error(true, other) else None

    def _repeat(self, first: list[Output]) -> None:
        varies = False
        for repeat in range(1, REPEATS) if first else ():
            try:
                outputs, contracts, before = self._launched(self._as_given)
                differs = not all(map(_same, outputs, first))
                if contracts.problems or differs:
                    varies = varies or differs
                    outcome = self._judged(self._as_given, outputs, contracts, before)
                    self._record(f"repeat {repeat}", self._given, outcome)
            except Exception as error:
                judgement = of_the_kernel(error.raised, took_them=True) if isinstance(error, KernelError) else None
                self._record(f"repeat {repeat}", self._given, Outcome(judgement or failure_of(error)))
                return
        if first:
            self._notes.append(f"{REPEATS} runs on the given inputs gave {'different' if varies else 'the same'} bits.")

    def _with(self, arguments: Arguments, is_made_up: bool = False) -> Trial:
        return Trial({**self._given, **arguments}, self._as_given.upstream, is_made_up)

    def _other_values(self) -> Iterator[tuple[str, Trial]]:
        for kind in inputs.VALUES:
            draws, ranges = np.random.default_rng(0), self._contract.ranges
            changed = {at: inputs.hostile(each.values, kind, draws, ranges.get(at)) for at, each in self._given.items()}
            new = {at: changed[at] for at, each in self._given.items() if changed[at] is not each.values}
            if sign := inputs.SIGNS.get(kind):
                kept = [at for at, each in new.items() if inputs.only_sign(each) == -sign]
                self._note_untried(kind, [at for at in kept if at not in ranges])
                if len(kept) == len(new):
                    continue
            if new:
                arguments = {at: replace(self._given[at], values=each) for at, each in new.items()}
                yield kind, self._with(arguments, is_made_up=True)
        if opposed := self._of_opposite_signs():
            yield "arguments of opposite signs", self._with(opposed, is_made_up=True)
        draws, spread = np.random.default_rng(0), {}
        for at, valid in self._contract.ranges.items():
            if (values := inputs.across(self._given[at].values, valid, draws)) is not None:
                spread[at] = replace(self._given[at], values=values)
        if spread:
            yield "values across their ranges", self._with(spread, is_made_up=True)

    def _of_opposite_signs(self) -> Arguments:
        """Their products lie far below zero, where keys that are padded with zeros outweigh all others."""
        draws, opposed = np.random.default_rng(0), dict[int, Argument]()
        for at, each in sorted(self._given.items(), key=lambda pair: pair[1].values.ndim < 2):  # a gain is no factor
            if at not in self._contract.outputs:
                kind = "negative values" if opposed else "positive values"
                values = inputs.hostile(each.values, kind, draws, self._contract.ranges.get(at))
                if values is not each.values and inputs.only_sign(values) == inputs.SIGNS[kind]:
                    opposed[at] = replace(each, values=values)
        return opposed if len(opposed) > 1 else {}

    def _note_untried(self, kind: str, positions: list[int]) -> None:
        if positions := [at for at in positions if at not in self._contract.outputs]:
            names = ", ".join(self._given[at].name for at in positions)
            ranges = {self._leaves.positions[at]: (-100, 100) for at in positions}
            self._notes.append(
                f"No {kind} were given or tried in {names}, so a mistake that needs them goes unseen. "
                f"If they are valid, give some, or ranges={ranges}."
            )

    def _other_levels(self, outputs: list[Output]) -> Iterator[tuple[str, Trial]]:
        """They count only where the level alone spoils the result."""
        reference = self._flat_reference(sum(not each.name.startswith(GRADIENT) for each in outputs))
        tried = 0
        for at, each in sorted(self._given.items(), key=lambda pair: pair[1].name.count("[")):  # outermost first
            low, high = self._contract.ranges.get(at, (-np.inf, np.inf))
            rows = levels.variants(each.values, np.random.default_rng(0))
            if rows and low <= levels.LOWEST - 2 and high >= 2 and at not in self._contract.outputs:
                tried += 1
                both = [Trial({**self._given, at: replace(each, values=one)}, None, True) for one in rows]
                with suppress(KernelError):  # it may refuse them
                    if self._ignores_the_level(reference, both) and levels.spoil(*(self._launched(t)[0] for t in both)):
                        yield f"rows of {each.name} at different levels", both[0]
            if tried == levels.MOST_ARGUMENTS:
                break

    def _ignores_the_level(self, reference: Flat, both: list[Trial]) -> bool:
        """Whether it is a softmax, or a function of one, along the rows that differ between the trials."""
        if not self._may_be_a_softmax or any(self._refusal_of_the_reference(each.arguments) for each in both):
            return False
        with suppress(NoJudgement):
            lowered, plain = (stated(reference, self._new_args(each.arguments)) for each in both)
            true = np.array(plain.evaluate(Noise(Model(), 0))[0])
            plain.evaluate(softmaxes := levels.Softmaxes())
            if softmaxes.are_found:
                other = np.array(lowered.evaluate(Noise(Model(), 0))[0])
                if other.shape != true.shape:
                    return False
                other, true = levels.unmasked(other, true)
                return np.allclose(other, true, atol=0)
            self._may_be_a_softmax = False
        return False

    def _rows_of_zeros(self, outputs: list[Output]) -> Iterator[tuple[str, Trial]]:
        """As padding gives them. They count only where the reference stays finite and the kernel does not."""
        changed = {
            at: replace(each, values=values)
            for at, each in self._given.items()
            if at not in self._contract.outputs
            and (values := inputs.with_a_row_of_zeros(each.values, self._contract.ranges.get(at))) is not None
        }
        trial = Trial({**self._given, **changed}, None, True)
        with suppress(KernelError, NoJudgement):  # it may refuse them
            results = [each.value for each in self._launched(trial)[0]] if changed else []
            if not all(_is_finite(each).all() for each in results):
                reference = self._flat_reference(sum(not each.name.startswith(GRADIENT) for each in outputs))
                if not self._refusal_of_the_reference(trial.arguments):
                    true = stated(reference, self._new_args(trial.arguments)).evaluate(Noise(Model(), 0))
                    # A kernel may spread the reference's own NaN within a result.
                    pairs = (
                        each
                        for each in zip(true, results, strict=False)
                        if each[0] is not None and not np.isnan(each[0]).any()
                    )
                    if any(np.any(_is_finite(one) > _is_finite(got)) for one, got in pairs):
                        yield "a row of zeros", trial

    def _other_upstreams(self, outputs: list[Output], layouts: bool) -> Iterator[tuple[str, Trial]]:
        shapes = [np.asarray(each.value).shape for each in outputs if not each.name.startswith(GRADIENT)]
        shapes = [each for each in shapes if self._gradients and np.prod(each) > 1]
        if shapes:
            yield "a positive gradient from above", Trial(self._given, Upstream(is_positive=True), is_made_up=True)
        if shapes and layouts and self._framework.has_strides:
            for label, _, _ in inputs.other_layouts(max(shapes, key=len)):
                yield f"the gradient from above {label}", Trial(self._given, Upstream(layout=label))

    def _other_layouts(self, is_wanted: bool) -> Iterator[tuple[str, Trial]]:
        for at, each in self._given.items():
            if is_wanted and each.strides is not None and each.values.size > 1:
                for label, strides, offset in inputs.other_layouts(each.values.shape):
                    yield f"{each.name} {label}", self._with({at: replace(each, strides=strides, offset=offset)})

    def _lengths(self, sizes: bool | Mapping[int, Sequence[int]]) -> Mapping[int, Sequence[int]]:
        lengths = {size for each in self._given.values() for size in each.values.shape if size > 1}
        if not isinstance(sizes, Mapping):
            return {each: inputs.sizes_near(each) for each in sorted(lengths) if sizes}
        if unknown := set(sizes) - lengths:
            raise UsageError(f"sizes: no axis has the length {min(unknown)}. The lengths are {sorted(lengths)}")
        return sizes

    def _other_sizes(self, lengths: Mapping[int, Sequence[int]]) -> Iterator[tuple[str, Trial]]:
        ranges = self._contract.ranges
        has_indices = any(each.values.dtype.kind in "iu" for each in self._given.values())
        for length, others in lengths.items():
            if has_indices or any(type(each) is int and each == length for each in self._args):
                skipped = Judgement.unchecked(Kind.SKIPPED, "it was not varied: indices and lengths are left as given")
                self._record(f"other lengths than {length}", self._given, Outcome(skipped))
                continue
            for other in others:
                resized = {at: _resized(each, length, other, ranges.get(at)) for at, each in self._given.items()}
                yield f"length {other} in place of {length}", self._with(resized)


def _calling_the_kernel(kernel: Callable[..., Any], *args: Any) -> Any:
    try:
        return kernel(*args)
    except Exception as error:
        if signals.is_from_a_handler(error):
            raise
        raise KernelError(error) from error


def _is_finite(values: Array | None) -> Array:
    return np.asarray(values is None or np.isfinite(widen(values)))


def _is_zero(output: Output) -> bool:
    return output.value is not None and not output.value.any()


def _without_summed_gradients(outputs: list[Output]) -> list[Output]:
    """Terms of one sign make 16-bit sums stall, also in PyTorch's own kernels, and no shape tells that from a fault."""
    sizes = [0 if each.value is None else each.value.size for each in outputs]
    largest = max(size for each, size in zip(outputs, sizes, strict=True) if not each.name.startswith(GRADIENT))
    return [each if size == largest else Output(each.name, None) for each, size in zip(outputs, sizes, strict=True)]


def _resized(argument: Argument, length: int, other: int, valid: tuple[float, float] | None) -> Argument:
    values = inputs.resized(argument.values, length, other, np.random.default_rng(other), valid)
    if argument.strides is None or values is argument.values:
        return replace(argument, values=values)
    order = np.argsort(argument.strides, kind="stable").tolist()
    return replace(argument, values=values, strides=inputs.dense_strides(values.shape, order))


def _missable(share: float | None) -> str:
    if not share:
        return ""
    return f"{share:.1g} of the largest value" if share < 1 else "an error as large as the values"


def _same(first: Output, second: Output) -> bool:
    return first.value is not None and second.value is not None and same_bits(first.value, second.value)


def _are_equal(first: Any, second: Any) -> bool:
    """But for a cast. A weight of the same name may be stored transposed."""
    a, b = to_host(first), to_host(second)
    return np.array_equal(a.astype(b.dtype), b) or np.array_equal(a, b.astype(a.dtype))


def _needs(function: Callable[..., Any], count: int) -> bool:
    """Whether it has so many parameters without a default, and so expects the output buffers too."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in
        return False
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters) >= count
