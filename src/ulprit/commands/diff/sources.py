"""The places where a difference arises, apart from the many that only hand one on."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from ulprit.commands.diff.comparison import UNLIKE, Comparison, relative_difference
from ulprit.commands.diff.reader import Entry, Trace
from ulprit.numerics.formats import Array
from ulprit.session.trace.format import IN_THE_ROW, OUTSIDE, SEVERAL, VERDICTS, Role, Signature, Typed
from ulprit.verdicts import Verdict

MOST_SOURCES = 200  # chosen: of each origin
LONGEST_STRETCH = 256  # chosen: calls of one gap that are looked at
ON_LISTS = re.compile(r"\._(foreach_|fused_(ada|sgd))")
# By bits of a dtype's name: its unit roundoff, and the factor by which a few sound ops rarely enlarge a difference.
# They only choose which places are pointed out. No verdict rests on them.
GROWTH = {"16": (2.0**-8, 8), "32": (2.0**-24, 128), "64": (2.0**-53, 128)}


class Origin(Enum):
    OP = auto()  # equal inputs, different outputs
    DATA = auto()  # inputs that no earlier difference explains
    GAP = auto()  # other calls
    BATCH = auto()  # on batches of different sizes, a call that seems to combine the rows
    WIRING = auto()  # the same call on another view, or on another call's result


@dataclass(frozen=True)
class Source:
    """`stretches` has the calls of each side. Only those of a gap are not one each."""

    origin: Origin
    position: float  # among the pairs of calls
    stretches: tuple[list[Entry], list[Entry]]
    size: float
    count: int = 1
    is_only_options: bool = False
    grows_from: float | None = None  # the size of the difference that it was handed, if that is far smaller


class _Side:
    """For each call its pair, or else its gap. Gap n lies before pair n. The last two rows stand for no call."""

    def __init__(self, trace: Trace, paired: Array) -> None:
        self.trace, self.paired = trace, paired
        self.pair, self.gap = np.full((2, trace.length + 2), -1, np.int32)
        self.pair[paired] = np.arange(len(paired))
        self.alone = np.flatnonzero((self.pair[:-2] < 0) & trace.matters)
        self.gap[self.alone] = self.gaps = np.searchsorted(paired, self.alone)
        self.writers = trace.columns["writers"][paired]

    def calls_in(self, gap: int) -> Array:
        return self.alone[slice(*np.searchsorted(self.gaps, [gap, gap + 1]))]

    def last_calls(self, gaps: Array) -> Array:
        return np.asarray(self.alone[np.searchsorted(self.gaps, gaps, "right") - 1])

    def are_on_lists(self, gaps: Array) -> Array:
        """Whether the last call of each works on a list of tensors, as an optimiser's step does."""
        known = np.array([bool(ON_LISTS.search(each.op)) for each in self.trace.signatures])
        return np.asarray(known[self.trace.columns["signature"][self.last_calls(gaps)]])

    def handed(self, calls: Array, sizes: Array) -> float:
        """The largest difference among their inputs."""
        pairs = self.pair[self.trace.columns["writers"][calls]]
        return float(sizes[pairs[pairs >= 0]].max(initial=0))

    def signatures(self, calls: Array) -> list[Signature]:
        return [self.trace.signatures[each] for each in np.unique(self.trace.columns["signature"][calls])]


def sources(comparison: Comparison) -> list[Source]:
    sides = [_Side(*each) for each in zip(comparison.traces, comparison.calls, strict=True)]
    differs = np.append(comparison.outputs_differ, False)
    has_other_inputs = np.asarray(comparison.inputs_differ.any(1))
    is_bug = np.any([each.trace.columns["verdict"][each.paired] == VERDICTS.index(Verdict.BUG) for each in sides], 0)
    arises = differs[:-1] & (is_bug | ~(has_other_inputs | comparison.options_differ))
    found = [*_grouped(Origin.OP, arises, comparison), *_gaps(comparison, sides, differs)]
    earliest = min([*(each.position for each in found), *np.flatnonzero(differs)[:1]], default=np.inf)
    is_explained = np.zeros_like(comparison.inputs_differ)
    is_traced = (sides[0].writers != OUTSIDE) & (sides[1].writers != OUTSIDE)
    for side in sides:
        is_explained |= (differs[side.pair[side.writers]] & is_traced) | (side.gap[side.writers] >= 0)
        is_explained |= (side.writers == SEVERAL) & (np.arange(len(side.paired)) > earliest)[:, None]
    has_new_data = (comparison.inputs_differ & ~is_explained).any(1)
    found += _grouped(Origin.DATA, differs[:-1] & has_new_data & ~arises, comparison)
    for each in _grouped(Origin.DATA, differs[:-1] & comparison.options_differ & ~has_new_data & ~arises, comparison):
        pair = int(each.position)
        handed = max(side.handed(side.paired[pair : pair + 1], comparison.size) for side in sides)
        grows_from = _far_smaller(handed, each.size, each.stretches) if has_other_inputs[pair] else None
        found.append(replace(each, is_only_options=True, grows_from=grows_from))
    found += _wiring(comparison, sides, differs[:-1] & has_other_inputs & ~(has_new_data | comparison.options_differ))
    found += _across_rows(comparison, sides, differs[:-1] & has_other_inputs & ~has_new_data)
    return sorted(found, key=lambda each: each.position)


def _roundings(side: _Side) -> tuple[Array, Array]:
    """For each pair of calls, the two figures of `GROWTH`."""
    known = [rounding_of(dtype for dtype, _ in each.outputs if "float" in dtype) for each in side.trace.signatures]
    roundoffs, factors = np.array(known)[side.trace.columns["signature"][side.paired]].T
    return roundoffs, factors


def _handed(comparison: Comparison, sides: list[_Side]) -> Array:
    """For each pair of calls, the largest difference among its inputs."""
    sizes = np.append(comparison.size, 0)
    return np.asarray(np.maximum(*(sizes[side.pair[side.writers]] for side in sides)).max(1))


def _across_rows(comparison: Comparison, sides: list[_Side], hands_on: Array) -> Iterator[Source]:
    """Where the difference jumps, and either the batch's axis is gone or half of the digits are.

    A call whose rows cannot be matched hands on the size that it got, so what it does shows at the next call whose can.
    """
    if not comparison.has_other_batches:
        return
    numbers: dict[str, int] = {}

    def by_pair(side: _Side, arrays: Callable[[Signature], Sequence[Typed]]) -> Array:
        shapes = (str([shape for _, shape in arrays(each)]) for each in side.trace.signatures)
        known = np.array([numbers.setdefault(each, len(numbers)) for each in shapes])
        return np.asarray(known[side.trace.columns["signature"][side.paired]])

    has_other_batch = np.not_equal(*(by_pair(side, lambda each: each.inputs) for side in sides))
    loses_the_axis = has_other_batch & np.equal(*(by_pair(side, lambda each: each.outputs[:1]) for side in sides))
    first = sides[0].trace
    may_mix = np.array([each.role in (Role.OTHER, Role.FUSED) for each in first.signatures])
    roundoffs, factors = _roundings(sides[0])
    jumps = comparison.size > factors * np.maximum(_handed(comparison, sides), roundoffs)
    combines = hands_on & loses_the_axis & may_mix[first.columns["signature"][sides[0].paired]] & jumps
    yield from _grouped(Origin.BATCH, combines, comparison)
    sizes, writers = np.append(comparison.size, 0), np.hstack([side.pair[side.writers] for side in sides])
    for pair in np.flatnonzero(comparison.parts == UNLIKE):
        sizes[pair] = sizes[writers[pair]].max()
    before = np.maximum(sizes[writers].max(1), roundoffs)
    grows = hands_on & ~combines & (sizes[:-1] > np.maximum(factors * before, np.sqrt(roundoffs)))
    for each in _grouped(Origin.BATCH, grows, comparison):
        yield replace(each, grows_from=float(before[int(each.position)]))


def _wiring(comparison: Comparison, sides: list[_Side], hands_on: Array) -> Iterator[Source]:
    """Layouts and the order of operands may differ lawfully, so those count only where the difference jumps too."""
    a, b = (side.pair[side.writers] for side in sides)
    is_rewired = comparison.views_differ | ((a != b) & (a >= 0) & (b >= 0)).any(1)
    handed = _handed(comparison, sides)
    reads_a_gap = np.any([(side.gap[side.writers] >= 0).any(1) for side in sides], 0)
    roundoffs, factors = _roundings(sides[0])
    jumps = comparison.size > factors * np.maximum(handed, roundoffs)
    are_known = (a >= 0) & (b >= 0)
    reads_others = (np.sort(np.where(are_known, a, -1)) != np.sort(np.where(are_known, b, -1))).any(1)
    for each in _grouped(Origin.WIRING, hands_on & ((is_rewired & jumps) | reads_others) & ~reads_a_gap, comparison):
        at = int(each.position)
        yield replace(each, grows_from=max(float(handed[at]), float(roundoffs[at]))) if jumps[at] else each


def rounding_of(dtypes: Iterable[str]) -> tuple[float, int]:
    return max((GROWTH.get(each[-2:], GROWTH["16"]) for each in dtypes), default=GROWTH["32"])


def _far_smaller(handed: float, size: float, stretches: tuple[list[Entry], list[Entry]]) -> float | None:
    roundoff, factor = rounding_of(each.dtype for stretch in stretches for each in stretch)
    return max(handed, roundoff) if size > factor * max(handed, roundoff) else None


def _grouped(origin: Origin, chosen: Array, comparison: Comparison) -> Iterator[Source]:
    """The first of each op, line and verdict stands for the others."""
    pairs, (first, second) = np.flatnonzero(chosen), comparison.traces
    a, b = (own.columns[calls[pairs]] for own, calls in zip(comparison.traces, comparison.calls, strict=True))
    numbers: dict[object, int] = {}
    lines = [numbers.setdefault((each.op, first.places[each.place][0]), len(numbers)) for each in first.signatures]
    worst = np.maximum(np.maximum(a["verdict"], b["verdict"]), VERDICTS.index(Verdict.ROUNDING))
    keys = np.array(lines, np.int64)[a["signature"]] * len(VERDICTS) + worst
    _, starts, counts = np.unique(keys, return_index=True, return_counts=True)
    for start, count in sorted(zip(pairs[starts].tolist(), counts.tolist(), strict=True))[:MOST_SOURCES]:
        entries = [first.entry(comparison.calls[0][start])], [second.entry(comparison.calls[1][start])]
        yield Source(origin, start, entries, float(comparison.size[start]), count)


def _gaps(comparison: Comparison, sides: list[_Side], differs: Array) -> Iterator[Source]:
    """Those that leave a difference, and were handed none or a far smaller one."""
    count = len(comparison.size) + 1
    is_read, leaves, inherits = np.zeros((3, count + 1), bool)
    size = np.full(count + 1, np.nan, np.float32)
    for side in sides:
        read = side.gap[side.writers]
        is_read[read] = True
        pairs, slots = np.nonzero(comparison.inputs_differ & (read >= 0))
        leaves[read[pairs, slots]], size[read[pairs, slots][::-1]] = True, comparison.size[pairs[::-1]]
    on_both = np.intersect1d(sides[0].gaps, sides[1].gaps)
    # The first result of a call on a list of tensors is not the one that a loop over them ends with.
    on_both = on_both[sides[0].are_on_lists(on_both) == sides[1].are_on_lists(on_both)]
    for piece in np.array_split(on_both, 1 + len(on_both) // 2**15) if on_both.size else ():
        a, b = (side.trace.records(side.last_calls(piece)) for side in sides)
        leaves[piece] |= ~is_read[piece] & (a["outputs"]["whole"][:, 0] != b["outputs"]["whole"][:, 0])
        own = relative_difference(a["sample"][:, IN_THE_ROW:], b["sample"][:, IN_THE_ROW:])
        # Of several calls, the last ones need not give the same thing.
        is_one_for_one = np.all([np.bincount(side.gaps)[piece] == 1 for side in sides], 0)
        size[piece] = np.where(is_one_for_one & (own < 1), np.fmax(size[piece], own), np.fmin(size[piece], own))
    for side in sides:
        writers = side.trace.columns["writers"][side.alone]
        from_a_gap = leaves[side.gap[writers]] & (side.gap[writers] != side.gaps[:, None])
        inherits[side.gaps[(differs[side.pair[writers]] | from_a_gap).any(1)]] = True
    chosen = leaves & ~inherits
    chosen[count - 1] |= _goes_on_longer(sides, count - 1)
    groups: dict[object, list[int]] = {}
    for gap in np.flatnonzero(chosen[:-1]).tolist():
        key = tuple((each.op, each.place) for side in sides for each in side.signatures(side.calls_in(gap)[:1]))
        groups.setdefault(key, []).append(gap)
    for gap, *others in list(groups.values())[:MOST_SOURCES]:
        yield Source(
            Origin.GAP, gap - 0.5, _stretches(sides, gap), float(np.nan_to_num(size[gap], nan=1)), 1 + len(others)
        )
    handed = np.zeros(count + 1, np.float32)
    for side in sides:
        writers = side.trace.columns["writers"][side.alone]
        from_a_gap = np.where(side.gap[writers] != side.gaps[:, None], np.nan_to_num(size)[side.gap[writers]], 0)
        np.maximum.at(
            handed, side.gaps, np.maximum(np.append(comparison.size, 0)[side.pair[writers]], from_a_gap).max(1)
        )
    candidates = np.flatnonzero((leaves & inherits & (size > min(each for _, each in GROWTH.values()) * handed))[:-1])
    for gap in candidates[:MOST_SOURCES].tolist():
        stretches = _stretches(sides, gap)
        if (grows_from := _far_smaller(float(handed[gap]), float(size[gap]), stretches)) is not None:
            yield Source(Origin.GAP, gap - 0.5, stretches, float(size[gap]), grows_from=grows_from)


def _stretches(sides: list[_Side], gap: int) -> tuple[list[Entry], list[Entry]]:
    one, other = ([side.trace.entry(each) for each in side.calls_in(gap)[:LONGEST_STRETCH]] for side in sides)
    return one, other


def _goes_on_longer(sides: list[_Side], last_gap: int) -> bool:
    """A loop that takes more turns, and not a line that only one program has."""
    for longer, shorter in (sides, sides[::-1]):
        extra, before = longer.signatures(longer.calls_in(last_gap)), longer.signatures(longer.paired)
        repeats = {(each.op, each.place) for each in extra} & {(each.op, each.place) for each in before}
        if repeats and shorter.trace.is_whole and not shorter.calls_in(last_gap).size:
            return True
    return False
