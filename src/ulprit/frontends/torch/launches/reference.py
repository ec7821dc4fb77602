"""A launch against its registered reference, which writes into the arguments that the kernel writes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.arrays import flattened
from ulprit.frontends.kernels import judged
from ulprit.frontends.torch.contracts.unwritten.memory import MARKERS
from ulprit.frontends.torch.graphs.escapes import GuardedTape
from ulprit.frontends.torch.graphs.registered import KernelReference
from ulprit.frontends.torch.graphs.tape import marking_allocations
from ulprit.frontends.torch.graphs.translation import BYTES_PER_ELEMENT
from ulprit.frontends.torch.launches.launch import Launch, map_leaves, plain, tensor_behind
from ulprit.frontends.torch.launches.memory import Region
from ulprit.frontends.torch.runtime.hooks import storage_key
from ulprit.frontends.torch.runtime.random_state import keeping_streams
from ulprit.frontends.torch.runtime.tensors import read, to_tensor
from ulprit.judging import contract
from ulprit.judging.crashes import in_brief
from ulprit.judging.jitter.verdict import Outcome
from ulprit.judging.launches.footprint import Place, changes, covered, outside_the_views
from ulprit.judging.problems import exactly, without_rounding
from ulprit.numerics.formats import Array, is_float
from ulprit.rules.call import Output
from ulprit.session.memory import require_room
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

MOST_ELEMENTS = 2**24  # chosen: of a reference's tape under `auto`, as for a compiled graph
OTHER_WRITES = (
    "the launch writes {0}, and leaves alone {1}, which its reference writes. "
    "Either a store is lost or misplaced, or the reference should work on a clone of {1}"
)
TWO_READINGS = (
    "not all that it writes into {0} fits what its reference returns. That may be meant for another argument, since "
    "the reference writes it too. Let the reference write into the kernel's outputs only, and return None"
)
Result = tuple[int, Place]  # with the number of its region


class _MarkingTape(GuardedTape):
    """What the reference leaves unwritten must not pass for a zero."""

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return marking_allocations(op, (), args, kwargs)


class Comparison:
    """`after` has each region as the launch has left it, and `left_unwritten` what the rehearsal has shown to be so."""

    def __init__(
        self,
        launch: Launch,
        reference: KernelReference,
        regions: Sequence[Region],
        after: Sequence[Array],
        left_unwritten: Mapping[int, Array],
    ) -> None:
        self._left_unwritten = left_unwritten
        self._launch, self._reference, self._regions, self._after = launch, reference, regions, after
        if launch.reinterprets or not all(each.is_typed for each in regions):
            raise NoJudgement("it takes memory in another dtype than its tensor's, or in one that is not supported")
        self._changed = [changes(each.before, now) for each, now in zip(regions, after, strict=True)]
        self.hides_roundings = False  # its reference, as the outcome has shown

    def outcome(self, is_frugal: bool) -> Outcome:
        memory, tape = [to_tensor(each.before) for each in self._regions], _MarkingTape()
        try:
            with keeping_streams(), torch.no_grad(), tape.recording():
                returned = flattened(self._called(memory))
        except NoJudgement:
            raise
        except Exception as error:
            raise NoJudgement(f"its registered reference failed: {in_brief(error)}") from error
        if is_frugal and tape.elements > MOST_ELEMENTS:
            raise NoJudgement("its reference is too large for the default depth: use --depth full", Kind.TOO_LARGE)
        require_room(BYTES_PER_ELEMENT * tape.elements)
        self.hides_roundings = tape.may_hide_roundings(memory)
        written = [
            at
            for at, each in enumerate(memory)
            if tape.is_written(each) or changes(self._regions[at].before, read(each)).any()  # as through `numpy()`
        ]
        if not (written and self._may_mean(returned, written)):
            return self._judged(tape, memory, written, returned)
        # It may have used an input as scratch, and mean what it returns. Or it returns just what it has written.
        outcome = self._judged(tape, memory, [], returned)
        if not (left := [self._name_of_a_write(at, read(memory[at])) for at in written if self._places(at)]):
            return outcome
        names = " and ".join(each.name for _, each in self._matched(returned)), " and ".join(left)
        faults = [each for each in outcome.judgement.problems if each.verdict is Verdict.BUG]
        misfits = list(filter(_is_a_misfit, faults))
        if not faults:
            doubt = Judgement.unchecked(Kind.INCONCLUSIVE, OTHER_WRITES.format(*names))
            return replace(outcome, judgement=Judgement.combine([outcome.judgement, doubt]))
        if not (misfits and self._holds_them(returned, memory, written)):
            return outcome
        others = self._judged(tape, memory, written, returned).judgement.problems
        problems = _in_both_readings(misfits[0], list(filter(_is_a_misfit, others)), names[0])
        problems += [each for each in faults if each.kind is Kind.STRAY_WRITE]
        return Outcome(Judgement.combine(map(Judgement.of, problems)))

    def _name_of_a_write(self, at: int, stated: Array) -> str:
        """Arguments that share a storage need not all have been written."""
        places, flags = self._places(at), changes(self._regions[at].before, stated)
        is_alone = len({replace(each, name="") for each in self._regions[at].places}) == 1
        changed = [each.name for each in places if is_alone or (each.size and each.of(flags).all())]
        return " and ".join(changed) or f"a part of {places[0].name}'s storage"

    def _holds_them(self, returned: list[Any], memory: Sequence[torch.Tensor], written: list[int]) -> bool:
        views = [read(_view(memory[at], place)) for at in written for place in self._places(at)]
        return all(any(_is_a_cast_of(own, read(each)) for own in views) for each in returned)

    def _may_mean(self, returned: list[Any], written: list[int]) -> bool:
        """Whether the launch changes as much as the reference returns, and nothing that it writes."""
        with suppress(NoJudgement):
            return not any(at in written for at, _ in self._matched(returned))
        return False

    def _judged(
        self, tape: GuardedTape, memory: Sequence[torch.Tensor], written: list[int], returned: list[Any]
    ) -> Outcome:
        """By what the reference has `written`, or else by what it has returned."""
        if written:
            results = [each for at in written for each in self._results_in(at, read(memory[at]))]
            function = partial(self._written, results)
        else:
            results = self._matched(returned)
            function = partial(self._returned, results)
        results = [each for each in results if each[1].size]
        taken_out = {storage_key(each) for each in tape.escaped if each.is_floating_point()}
        used = [at for at, e in enumerate(memory) if tape.has_met(e) or at in written or storage_key(e) in taken_out]
        problems = [each for at, own in enumerate(memory) for each in self._beside(at, results, tape.has_met(own))]
        outputs = [
            Output(place.name, np.array(place.of(self._after[at])), np.array(place.of(self._regions[at].before)))
            for at, place in results
        ]
        # Only what the reference uses: a 16-bit scratch buffer must not widen the allowance.
        args = [to_tensor(self._regions[at].before) for at in used]
        outcome = judged(outputs, partial(self._among_all, function, used), args, actual=self._regions[0].first)
        if outcome.judgement.verdict is not Verdict.BUG:
            stated = [_view(memory[at], place) for at, place in results] if written else returned
            for (at, place), wanted in zip(results, stated, strict=True):
                problems += self._never_stored(at, place, wanted)
        return replace(outcome, judgement=Judgement.combine([*map(Judgement.of, problems), outcome.judgement]))

    def _never_stored(self, at: int, place: Place, stated: torch.Tensor) -> list[Problem]:
        """Unwritten memory holds so small a marker that it would pass for a zero.

        Without a rehearsal the marker itself has to tell, which in float16 is an ordinary result.
        """
        got, marker = place.of(self._after[at]), MARKERS.get(self._regions[at].first.dtype)
        flags = self._left_unwritten.get(at)
        if marker is None or (flags is None and got.dtype == np.float16):
            return []
        left = place.of(~self._changed[at] if flags is None else flags) & (got == np.asarray(marker, got.dtype))
        zeros = np.zeros_like(got)
        left &= read(stated).reshape(got.shape) == 0
        found = replace(exactly(np.where(left, got, zeros), zeros), name=place.name, before=got)
        return list(without_rounding(found, "its registered reference has zeros there").problems)

    def _among_all(self, function: Callable[..., list[Any]], used: list[int], *memory: Any) -> list[Any]:
        """Integers that no op has met may still be read, as by `tolist`."""
        given = dict(zip(used, memory, strict=True))
        return function([given[at] if at in given else to_tensor(each.before) for at, each in enumerate(self._regions)])

    def _called(self, memory: Sequence[torch.Tensor]) -> Any:
        """On views that share memory as the program's do, so `as_strided` reaches what a pointer reaches."""
        views = {
            id(region.tensors[place.name]): _view(flat, place)
            for region, flat in zip(self._regions, memory, strict=True)
            for place in region.places
        }

        def copied(value: Any) -> Any:
            if (tensor := tensor_behind(value)) is None:
                return plain(value)
            return views[id(tensor)] if id(tensor) in views else torch.empty_like(tensor, device="cpu")

        arguments = {name: map_leaves(copied, each) for name, each in self._launch.arguments.items()}
        return _call_with(self._reference.function, arguments)

    def _written(self, results: list[Result], memory: Sequence[torch.Tensor]) -> list[Any]:
        self._called(memory)
        return [_view(memory[at], place) for at, place in results if place.size]

    def _returned(self, results: list[Result], memory: Sequence[torch.Tensor]) -> list[Any]:
        returned = flattened(self._called(memory))
        return [each.reshape(place.shape) for each, (_, place) in zip(returned, results, strict=True)]

    def _places(self, at: int) -> list[Place]:
        """One for each view, though the kernel may get it twice."""
        places = [each for each in self._regions[at].places if not self._reference.is_scratch(each.name)]
        return list({replace(each, name=""): each for each in places}.values())

    def _results_in(self, at: int, stated: Array) -> list[Result]:
        region = self._regions[at]
        if np.any(changes(region.before, stated) & ~covered(region.places, stated.size)):
            return [(at, Place(f"{region.name}'s storage", stated.shape, (1,), 0))]
        return [(at, each) for each in self._places(at)]

    def _matched(self, returned: list[Any]) -> list[Result]:
        """A reference that writes nothing returns a value for each argument that the kernel has changed."""
        changed = [
            (at, each) for at, flags in enumerate(self._changed) for each in self._places(at) if each.of(flags).any()
        ]
        changed.sort(key=lambda pair: list(self._launch.tensors).index(pair[1].name))
        sizes = [each.numel() if isinstance(each, torch.Tensor) else None for each in returned]
        if not changed or sizes != [each.size for _, each in changed]:
            names = " and ".join(each.name for _, each in changed) or "nothing"
            raise NoJudgement(
                f"the launch has changed {names}, and its reference's results do not match that: "
                "let the reference write into its arguments, as in out.copy_(x + y)"
            )
        return changed

    def _beside(self, at: int, results: list[Result], is_used: bool) -> list[Problem]:
        """What the launch has changed in a region, apart from the results."""
        region, after = self._regions[at], self._after[at]
        scratch = [each for each in region.places if self._reference.is_scratch(each.name)]
        own = [each for where, each in results if where == at]
        rest = self._changed[at] & ~covered([*own, *scratch, Place("", (0,), (1,), 0)], after.size)
        if not rest.any():
            return []
        if len(scratch) == len(region.places):  # of which the reference says nothing
            advice = "If that is on purpose, pass the whole workspace as the argument"
            return list(filter(None, [outside_the_views(scratch, region.before, after, self._launch.integers, advice)]))
        changed = next((each for each in region.places if each.of(rest).any()), None)
        if not (is_used or own):
            reason = (
                f"it also writes {(changed or region).name}, of which its reference says nothing. "
                "If that is no result, name it in the reference's scratch=[...]"
            )
            return list(Judgement.unchecked(Kind.INCONCLUSIVE, reason).problems)
        if changed is not None:
            problem = contract.mutated_input(changed.name, changed.of(region.before), changed.of(after))
        else:
            problem = contract.stray_write(region.name, region.before, after, ~rest)
        assert problem is not None
        return [replace(problem, evidence=["its registered reference does not write there"])]


def _is_a_misfit(problem: Problem) -> bool:
    return problem.verdict is Verdict.BUG and problem.kind not in (Kind.STRAY_WRITE, Kind.MUTATED_INPUT)


def _in_both_readings(misfit: Problem, of_the_writes: list[Problem], changed: str) -> list[Problem]:
    """Of a reference that returns what it writes. `misfit` holds only if that is meant for what the launch changes."""
    if not of_the_writes:
        return [Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, TWO_READINGS.format(changed), misfit.example)]
    first = of_the_writes[0]
    summary = f"if what its reference writes is meant, {first.summary}"
    return [
        replace(first, summary=f"{summary}. If what the reference returns is meant for {changed}, {misfit.summary}")
    ]


def _is_a_cast_of(written: Array, returned: Array) -> bool:
    """Not between floats and integers, where unrelated small numbers would be equal."""
    return is_float(written) == is_float(returned) and returned.astype(written.dtype).tobytes() == written.tobytes()


def _view(flat: torch.Tensor, place: Place) -> torch.Tensor:
    return flat.as_strided(place.shape, place.strides, place.offset)


def _call_with(reference: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """By name if it uses only the kernel's names, and otherwise by position. It gets only as many as it takes."""
    parameters: list[inspect.Parameter] | None = None
    with suppress(ValueError):  # a built-in
        parameters = list(inspect.signature(reference).parameters.values())
    if parameters is None:
        return reference(*arguments.values())
    kinds, kind = {each.kind for each in parameters}, inspect.Parameter
    positional = [each for each in parameters if each.kind <= kind.POSITIONAL_OR_KEYWORD]
    keywords = [each.name for each in parameters if each.kind is kind.KEYWORD_ONLY and each.name in arguments]
    names = [each for each in arguments if each not in keywords]
    if kind.VAR_POSITIONAL not in kinds:
        is_by_name = all(each.name in arguments for each in positional)
        names = [each.name for each in positional] if is_by_name else names[: len(positional)]
    if kind.VAR_KEYWORD in kinds:
        keywords = [each for each in arguments if each not in {*names, *(one.name for one in positional)}]
    return reference(*map(arguments.get, names), **{name: arguments[name] for name in keywords})
