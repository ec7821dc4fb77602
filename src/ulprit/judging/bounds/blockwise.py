"""A call of any size against its rule: in parts, on several cores, and with bounded memory. It gives no verdict."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import ml_dtypes
import numpy as np

from ulprit.judging.bounds.exactness import is_exact, is_proved_exact
from ulprit.judging.bounds.expectations import compare
from ulprit.judging.bounds.fast_path import quick_fit
from ulprit.judging.bounds.workers import on_all_cores, single_threaded_blas
from ulprit.numerics.arithmetic import Arithmetic
from ulprit.numerics.comparison import Comparison, Frame, Measure
from ulprit.numerics.formats import Array
from ulprit.rules.attention.masks import mask_of
from ulprit.rules.call import Call
from ulprit.rules.parts import GRAIN, WIDE_BYTES, Division, Part, Split, elementwise_split, fetched, size_of
from ulprit.rules.rule import Rule

MEMORY = 3 * 2**27  # chosen: bytes for all parts that are being judged at one time
LARGEST_WHOLE = 2**22  # chosen: elements up to which a call that does not fit is looked at in one piece
LARGEST_MAP = 2**26  # chosen: elements of an output whose errors are all located
LONGEST_MAPPING = 2**34  # chosen: in units of `Division.work`
SAMPLED_WORK = 2**23  # chosen: likewise: the size of a sample
NARROW_BYTES = 16  # chosen: for each element, in rules that only move or compare values


@dataclass(frozen=True)
class Limits:
    """Beyond `work`, only a sample of a call is judged. `claim` raises NoJudgement if a piece takes too many bytes."""

    work: int | None = None
    claim: Callable[[int], None] = lambda count: None
    cores: int = 1
    seed: int = 0  # of the sample
    is_late: bool = False  # the kernel may have been switched since the call
    is_in_doubt: bool = False  # the kernel has varied, so one witness that it gets right proves little


@dataclass
class PartResults:
    """What the parts have shown. `misfits` has each part that does not fit, with its largest error over allowance."""

    is_exact: bool = True
    is_vacuous: bool = True
    closeness: float = 0.0
    closest: Part | None = None
    misfits: list[tuple[float, Part | None]] = field(default_factory=list)
    comparison: Comparison | None = None  # of a call that has only one part


def divisions_of(call: Call, rule: Rule) -> list[Division]:
    """None at all for an op that mixes all of its data."""
    splits = elementwise_split if rule.elementwise else rule.splits
    return [Division(call, split) for split in splits(call)] if splits else []


def bytes_needed(call: Call, rule: Rule, divisions: Sequence[Division]) -> int:
    """For the largest piece that has to be judged at once."""
    if divisions:
        return max(each.bytes_for(each.lengths(each.split.grain, {})) for each in divisions)
    return size_of(call) * (WIDE_BYTES if rule.uses_balls or rule.witness else NARROW_BYTES)


class Blockwise:
    def __init__(self, call: Call, rule: Rule, limits: Limits) -> None:
        self.call, self._rule, self._limits, self._size = call, rule, limits, size_of(call)
        self._divisions = divisions_of(call, rule) if self._size > GRAIN else []
        self.bytes = bytes_needed(call, rule, self._divisions)
        self._work = sum(each.work for each in self._divisions)
        can_be_cut = any(size > 1 for each in self._divisions for size in each.sizes.values())
        self.is_sample = can_be_cut and limits.work is not None and self._work > limits.work
        if self.bytes > MEMORY:
            limits.claim(self.bytes)
        self.is_large = can_be_cut and (self._size > LARGEST_WHOLE or self.is_sample)
        if not can_be_cut:
            self.call, self._divisions = fetched(call), []

    @cached_property
    def _parts(self) -> list[Part]:
        if not self.is_sample:
            return [part for each in self._divisions for part in each.parts()]
        parts, draws = [], random.Random(self._size + self._limits.seed)
        for each in self._divisions:
            count = max(2, SAMPLED_WORK * each.count // each.work)
            parts += each.sample(each.split.grain, count, draws)
            for region in each.split.suspects(self.call) if each.split.suspects else ():
                parts += each.parts(region)
        return parts

    def under(self, assumed: Arithmetic, parts: Iterable[Part] | None = None, proves: bool = True) -> PartResults:
        """Unless it `proves` that, a result counts as exact if it matches the reference."""
        proves = proves and not self.is_sample

        def is_so(call: Call, comparison: Comparison) -> bool:
            return is_exact(call, self._rule, comparison) if proves else comparison.matches

        if not self._divisions:
            with single_threaded_blas(GRAIN // 64 < self._size <= LARGEST_WHOLE and not self._rule.elementwise):
                comparison = compare(self.call, self._rule, assumed)
            if not comparison.fits:
                return PartResults(False, False, misfits=[(math.inf, None)], comparison=comparison)
            is_vacuous, closeness = comparison.is_vacuous, comparison.closeness
            return PartResults(is_so(self.call, comparison), is_vacuous, closeness, comparison=comparison)
        found, fast_path = PartResults(), _FastPath()

        def look(part: Part) -> None:
            call = part.of(self.call)
            seen = quick_fit(call, self._rule, assumed, found.is_exact) if fast_path.pays() else None
            fast_path.note(seen is not None)
            if seen is None:
                comparison = compare(call, self._rule, assumed)
                if not comparison.fits:
                    found.misfits.append((float(np.max(comparison.worst.ratio)), part))
                    found.is_exact = found.is_vacuous = False
                    return
                stays_exact, closeness = found.is_exact and is_so(call, comparison), comparison.closeness
            else:
                stays_exact, closeness = seen.matches, seen.closeness
                if proves and found.is_exact and (call.is_saved or (seen.matches and not seen.is_known)):
                    stays_exact = is_proved_exact(call, self._rule)
            if not stays_exact:
                found.is_exact = False
            if seen is not None or not comparison.is_vacuous:
                found.is_vacuous = False
            if closeness >= found.closeness:
                found.closeness, found.closest = closeness, part

        on_all_cores(look, self._parts if parts is None else list(parts), self._cores)
        found.misfits.sort(key=lambda misfit: (-misfit[0], str(misfit[1] and misfit[1].cuts)))
        return found

    @property
    def _cores(self) -> int:
        is_on_host = all(each.value is None or isinstance(each.value, np.ndarray) for each in self.call.outputs)
        is_on_host = is_on_host and mask_of(self.call) is None  # the device is asked for that, from this thread
        return max(1, min(self._limits.cores, MEMORY // max(self.bytes, 1))) if is_on_host else 1

    def focus(self, part: Part | None) -> Call:
        """What is looked at closely for a part's sake: all of the call, if that is not too large."""
        return part.of(self.call) if part is not None and self.is_large else fetched(self.call)

    def worst(self, assumed: Arithmetic) -> tuple[Comparison, Part | None]:
        """The comparison that tells most, which is empty if everything is exact."""
        found = self.under(assumed, proves=False)
        if found.comparison is not None:
            return found.comparison, None
        if found.is_exact:
            return Comparison([]), None
        part = found.misfits[0][1] if found.misfits else found.closest
        return compare(self.focus(part), self._rule, assumed), part

    def framed(self, measure: Measure, part: Part | None, in_full: bool) -> Measure:
        """A part's measure with its place in the whole, and `in_full` with the errors of all other parts."""
        if part is None or not self.is_large or measure.is_property:
            return measure
        shape, index = part.place_in(self.call, measure.name)
        frame = Frame(shape, tuple(cut.start or 0 for cut in index), int(np.count_nonzero(measure.wrong)))
        if in_full and measure.assumed is not None and self._work <= LONGEST_MAPPING:
            frame = self._mapped(frame, measure.name, part.split, measure.assumed)
        return replace(measure, frame=frame)

    def _mapped(self, frame: Frame, name: str, split: Split, assumed: Arithmetic) -> Frame:
        ratios = np.zeros(frame.shape, ml_dtypes.bfloat16) if math.prod(frame.shape) <= LARGEST_MAP else None
        counts: list[int] = []

        def look(part: Part) -> None:
            call = part.of(self.call)
            seen = quick_fit(call, self._rule, assumed, asks_if_exact=False)
            ratio: Array | float = 0.0 if seen is None else seen.ratios.get(name, 0.0)
            for each in compare(call, self._rule, assumed).measures if seen is None else ():
                if each.name == name:
                    counts.append(int(np.count_nonzero(each.wrong)))
                    ratio = np.where(each.wrong, np.maximum(each.ratio, 1 + 2.0**-7), each.ratio)
            if ratios is not None:
                # Parts that share an output each judge some of its elements, and give zero for the others.
                place = ratios[part.place_in(self.call, name)[1] or ...]
                np.copyto(place, ratio, "unsafe", where=np.not_equal(ratio, 0))

        on_all_cores(look, next(each for each in self._divisions if each.split is split).parts(), self._cores)
        return replace(frame, wrong=sum(counts), is_counted=True, ratios=ratios)


class _FastPath:
    """A quick fit that settles nothing is wasted, so they stop when most of them are."""

    def __init__(self) -> None:
        self._balance = 2

    def pays(self) -> bool:
        return self._balance > 0

    def note(self, has_settled: bool) -> None:
        self._balance += 1 if has_settled else -1
