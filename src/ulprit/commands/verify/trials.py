"""The further trials of a kernel: other values, layouts, sizes and gradients from above."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np

from ulprit.commands.verify import inputs, levels
from ulprit.commands.verify.arguments import Argument
from ulprit.commands.verify.failures import KernelError
from ulprit.commands.verify.kernel import Arguments, Kernel, KernelTrial
from ulprit.errors import NoJudgement, UsageError
from ulprit.frontends.arrays import Flat, stated
from ulprit.frontends.upstream import Upstream
from ulprit.numerics.formats import Array, widen
from ulprit.numerics.noise import Model, Noise
from ulprit.rules.call import Output
from ulprit.verdicts import Judgement, Kind


class Trials:
    """`notes` gets what the user should know of those that were left out."""

    def __init__(self, kernel: Kernel, notes: list[str]) -> None:
        self._kernel, self.notes = kernel, notes
        self._may_be_a_softmax = True  # until the reference's steps are seen

    def in_groups(
        self, outputs: list[Output], lengths: Mapping[int, Sequence[int]], layouts: bool
    ) -> list[Iterator[tuple[str, KernelTrial | Judgement]]]:
        """Each with its label. `outputs` are those of the first trial. A judgement says why one is left out."""
        values = chain(self._other_values(), self._other_levels(outputs), self._rows_of_zeros(outputs))
        return [
            values,
            self._other_layouts(layouts),
            self._other_upstreams(outputs, layouts),
            self._other_sizes(lengths),
        ]

    def _with(self, arguments: Arguments, is_made_up: bool = False) -> KernelTrial:
        return KernelTrial({**self._kernel.given, **arguments}, self._kernel.as_given.upstream, is_made_up)

    def _other_values(self) -> Iterator[tuple[str, KernelTrial]]:
        for kind in inputs.VALUES:
            draws, ranges = np.random.default_rng(0), self._kernel.contract.ranges
            changed = {
                at: inputs.hostile(each.values, kind, draws, ranges.get(at)) for at, each in self._kernel.given.items()
            }
            new = {at: changed[at] for at, each in self._kernel.given.items() if changed[at] is not each.values}
            if sign := inputs.SIGNS.get(kind):
                kept = [at for at, each in new.items() if inputs.only_sign(each) == -sign]
                self._note_untried(kind, [at for at in kept if at not in ranges])
                if len(kept) == len(new):
                    continue
            if new:
                arguments = {at: replace(self._kernel.given[at], values=each) for at, each in new.items()}
                yield kind, self._with(arguments, is_made_up=True)
        if opposed := self._of_opposite_signs():
            yield "arguments of opposite signs", self._with(opposed, is_made_up=True)
        draws, spread = np.random.default_rng(0), {}
        for at, valid in self._kernel.contract.ranges.items():
            if (values := inputs.across(self._kernel.given[at].values, valid, draws)) is not None:
                spread[at] = replace(self._kernel.given[at], values=values)
        if spread:
            yield "values across their ranges", self._with(spread, is_made_up=True)

    def _of_opposite_signs(self) -> Arguments:
        """Their products lie far below zero, where keys that are padded with zeros outweigh all others."""
        draws, opposed = np.random.default_rng(0), dict[int, Argument]()
        for at, each in sorted(
            self._kernel.given.items(), key=lambda pair: pair[1].values.ndim < 2
        ):  # a gain is no factor
            if at not in self._kernel.contract.outputs:
                kind = "negative values" if opposed else "positive values"
                values = inputs.hostile(each.values, kind, draws, self._kernel.contract.ranges.get(at))
                if values is not each.values and inputs.only_sign(values) == inputs.SIGNS[kind]:
                    opposed[at] = replace(each, values=values)
        return opposed if len(opposed) > 1 else {}

    def _note_untried(self, kind: str, positions: list[int]) -> None:
        if positions := [at for at in positions if at not in self._kernel.contract.outputs]:
            names = ", ".join(self._kernel.given[at].name for at in positions)
            ranges = {self._kernel.leaves.positions[at]: (-100, 100) for at in positions}
            self.notes.append(
                f"No {kind} were given or tried in {names}, so a mistake that needs them goes unseen. "
                f"If they are valid, give some, or ranges={ranges}."
            )

    def _other_levels(self, outputs: list[Output]) -> Iterator[tuple[str, KernelTrial]]:
        """They count only where the level alone spoils the result."""
        reference = self._kernel.flat_reference(sum(not each.is_gradient for each in outputs))
        tried = 0
        for at, each in sorted(self._kernel.given.items(), key=lambda pair: pair[1].name.count("[")):  # outermost first
            low, high = self._kernel.contract.ranges.get(at, (-np.inf, np.inf))
            rows = levels.variants(each.values, np.random.default_rng(0))
            if rows and low <= levels.LOWEST - 2 and high >= 2 and at not in self._kernel.contract.outputs:
                tried += 1
                both = [KernelTrial({**self._kernel.given, at: replace(each, values=one)}, None, True) for one in rows]
                with suppress(KernelError):  # it may refuse them
                    if self._ignores_the_level(reference, both) and levels.spoil(
                        *(self._kernel.launched(t)[0] for t in both)
                    ):
                        yield f"rows of {each.name} at different levels", both[0]
            if tried == levels.MOST_ARGUMENTS:
                break

    def _ignores_the_level(self, reference: Flat, both: list[KernelTrial]) -> bool:
        """Whether it is a softmax, or a function of one, along the rows that differ between the trials."""
        if not self._may_be_a_softmax or any(self._kernel.refusal_of_the_reference(each.arguments) for each in both):
            return False
        with suppress(NoJudgement), np.errstate(all="ignore"):
            lowered, plain = (stated(reference, self._kernel.new_args(each.arguments)) for each in both)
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

    def _rows_of_zeros(self, outputs: list[Output]) -> Iterator[tuple[str, KernelTrial]]:
        """As padding gives them."""
        kernel, contract = self._kernel, self._kernel.contract
        changed = {
            at: replace(each, values=values)
            for at, each in kernel.given.items()
            if at not in contract.outputs
            and (values := inputs.with_a_row_of_zeros(each.values, contract.ranges.get(at))) is not None
        }
        trial = KernelTrial({**kernel.given, **changed}, None, True)
        with suppress(KernelError, NoJudgement):  # it may refuse them
            if changed and self._only_the_reference_is_finite(trial, sum(not each.is_gradient for each in outputs)):
                yield "a row of zeros", trial

    def _only_the_reference_is_finite(self, trial: KernelTrial, count: int) -> bool:
        kernel = self._kernel
        results = [each.value for each in kernel.launched(trial)[0]]
        if all(_is_finite(each).all() for each in results) or kernel.refusal_of_the_reference(trial.arguments):
            return False
        true = stated(kernel.flat_reference(count), kernel.new_args(trial.arguments)).evaluate(Noise(Model(), 0))
        # A kernel may spread the reference's own NaN within a result.
        pairs = (
            each for each in zip(true, results, strict=False) if each[0] is not None and not np.isnan(each[0]).any()
        )
        return any(np.any(_is_finite(one) > _is_finite(got)) for one, got in pairs)

    def _other_upstreams(self, outputs: list[Output], layouts: bool) -> Iterator[tuple[str, KernelTrial]]:
        shapes = [np.asarray(each.value).shape for each in outputs if not each.is_gradient]
        shapes = [each for each in shapes if self._kernel.gradients and np.prod(each) > 1]
        if shapes:
            yield (
                "a positive gradient from above",
                KernelTrial(self._kernel.given, Upstream(is_positive=True), is_made_up=True),
            )
        if shapes and layouts and self._kernel.framework.has_strides:
            for label, _, _ in inputs.other_layouts(max(shapes, key=len)):
                yield f"the gradient from above {label}", KernelTrial(self._kernel.given, Upstream(layout=label))

    def _other_layouts(self, is_wanted: bool) -> Iterator[tuple[str, KernelTrial]]:
        for at, each in self._kernel.given.items():
            if is_wanted and each.strides is not None and each.values.size > 1:
                for label, strides, offset in inputs.other_layouts(each.values.shape):
                    yield f"{each.name} {label}", self._with({at: replace(each, strides=strides, offset=offset)})

    def lengths(self, sizes: bool | Mapping[int, Sequence[int]]) -> Mapping[int, Sequence[int]]:
        lengths = {size for each in self._kernel.given.values() for size in each.values.shape if size > 1}
        if not isinstance(sizes, Mapping):
            return {each: inputs.sizes_near(each) for each in sorted(lengths) if sizes}
        if unknown := set(sizes) - lengths:
            raise UsageError(f"sizes: no axis has the length {min(unknown)}. The lengths are {sorted(lengths)}")
        return sizes

    def _other_sizes(self, lengths: Mapping[int, Sequence[int]]) -> Iterator[tuple[str, KernelTrial | Judgement]]:
        has_indices = any(each.values.dtype.kind in "iu" for each in self._kernel.given.values())
        for length, others in lengths.items():
            if has_indices or any(type(each) is int and each == length for each in self._kernel.args):
                skipped = Judgement.unchecked(Kind.SKIPPED, "it was not varied: indices and lengths are left as given")
                yield f"other lengths than {length}", skipped
                continue
            for other in others:
                yield f"length {other} in place of {length}", self.resized(length, other)

    def resized(self, length: int, other: int, seed: int = 0) -> KernelTrial:
        given, ranges = self._kernel.given, self._kernel.contract.ranges
        arguments = {at: _resized(each, length, other, seed, ranges.get(at)) for at, each in given.items()}
        return replace(self._with(arguments), lengths=(length, other))


def _is_finite(values: Array | None) -> Array:
    return np.asarray(values is None or np.isfinite(widen(values)))


def _resized(argument: Argument, length: int, other: int, seed: int, valid: tuple[float, float] | None) -> Argument:
    values = inputs.resized(argument.values, length, other, np.random.default_rng(other + (seed << 32)), valid)
    if argument.strides is None or values is argument.values:
        return replace(argument, values=values)
    order = np.argsort(argument.strides, kind="stable").tolist()
    return replace(argument, values=values, strides=inputs.dense_strides(values.shape, order))
