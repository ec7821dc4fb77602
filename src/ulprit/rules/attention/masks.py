"""The dropout mask that a fused kernel draws, read off its results for probing inputs.

A mask is taken to depend on the random state, the shapes and the places, and on no values. With zero queries every
weight that is seen is positive. So where the values are an identity matrix, each element of the output is one weight,
which is zero only if it was dropped. That holds whatever the kernel scales by, so a wrong scale spoils no mask.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Protocol

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.bits import same_bits
from ulprit.numerics.formats import Array
from ulprit.rules.attention.definition import as_slice
from ulprit.rules.attention.forms import FORMS, Form
from ulprit.rules.call import Call
from ulprit.rules.rule import RULES, Rule
from ulprit.verdicts import Kind

OPTION = "dropout_draws"  # under which a frontend gives a call its `Mask`
# chosen: a weight of 2⁻²² times this is normal in float16, and one of 1/(1 − p) is finite up to p = 0.996.
LOUDNESS = 256.0
READ_AT_ONCE = 2**25  # chosen: draws up to which a whole mask is read, so that its parts share the probes
REMEMBERED = 2**25  # chosen: draws, beside the latest that were read
# chosen: scores in all the probes that show a row. At 10¹² a second, as on a large GPU, a sample then takes 20 s.
MOST_PROBED = 2**42
TOO_LONG = "its sequences are so long that recovering its dropout mask would keep its device busy for minutes"
NOT_REPLAYED = "its dropout mask cannot be recovered: with the same random state it drew another"
OTHER_DRAWS = "it misfits the dropout mask that was recovered, but a repeat shows that it may have drawn another"

Index = tuple[slice, slice, slice, slice]  # in an array of [batch, heads, length, size]


@dataclass(frozen=True)
class Patch:
    """The only values of one input that are not zero. They are broadcast to their place."""

    role: str
    index: Index
    values: Array


class Prober(Protocol):
    """Runs one call's op with the same draws and shapes. No generator is left changed."""

    form: Form

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of q, k and v, with their heads first."""

    def run(self, patches: Sequence[Patch], result: str, index: Index) -> Array:
        """That part of a result, for inputs of zeros but for the patches, no bias, and the default scale."""

    @property
    def later(self) -> Prober:
        """Of a forward op: with the draws that follow its own."""

    def paired(self) -> tuple[Prober, Prober]:
        """Of a backward op: its forward op with any draws, and itself with the seed and offset which that returns."""


@dataclass(frozen=True)
class Place:
    """Some draws, of whole groups of query heads. Among packed sequences, rows and keys are those of one."""

    batches: range
    heads: range
    rows: range
    keys: range

    @property
    def spans(self) -> tuple[range, ...]:
        return self.batches, self.heads, self.rows, self.keys


class Mask:
    """One call's, as far as it is asked for. It is for one thread only."""

    def __init__(self, prober: Prober, has_repeated: bool = False) -> None:
        self._prober, self._has_repeated = prober, has_repeated
        self._known: dict[tuple[Place, int], Array] = {}

    @cached_property
    def paired(self) -> tuple[Mask, Mask]:
        """Of a backward op: the masks of a forward op, and of this op after it."""
        forward, backward = self._prober.paired()
        return Mask(forward), Mask(backward)

    def kept(self, place: Place, queries: range, keys: range) -> Array:
        """Booleans for a `place` in the sequence of those queries and keys. Outside the band they mean nothing."""
        batches, heads, all_queries, size = self._prober.shapes["q"]
        if batches * heads * all_queries * len(keys) * math.ceil(len(keys) / max(size, 1)) > MOST_PROBED:
            raise NoJudgement(TOO_LONG, Kind.TOO_LARGE)
        sequence = Place(range(batches), range(heads), queries, keys)
        read = sequence if math.prod(map(len, sequence.spans)) <= READ_AT_ONCE else place
        index = tuple(as_slice(own, whole.start) for own, whole in zip(place.spans, read.spans, strict=True))
        return self._remembered(read, 0)[index]

    def redrawn(self, place: Place, turn: int, rows: slice, keys: slice) -> Array:
        """Some of a place, as a forward op would draw it so many calls later."""
        return self._remembered(replace(place, rows=place.rows[rows], keys=place.keys[keys]), turn)

    def _remembered(self, place: Place, turn: int) -> Array:
        if (flags := self._known.pop((place, turn), None)) is None:
            prober = reduce(lambda earlier, _: earlier.later, range(turn), self._prober)
            flags = (Mask(prober, has_repeated=True) if turn else self)._read(place)
            while sum(each.size for each in self._known.values()) > REMEMBERED:
                del self._known[next(iter(self._known))]
        self._known[place, turn] = flags
        return flags

    def confirm(self, call: Call) -> None:
        """Before a call is accused. Another thread may have drawn between the look at its generator and the op.

        A backward op is given its seed. A forward op drew the same if a repeat gives its bits, or its seed and offset.
        """
        form = self._prober.form
        if form.is_backward or call.rerun is None:
            return
        own, again = (form.outputs([each.value for each in ran.outputs]) for ran in (call, call.rerun(call.args)))

        def recurs(role: str) -> bool:
            return own[role] is not None and same_bits(np.asarray(own[role]), np.asarray(again[role]))

        has_the_seed = all(map(recurs, form.of_its_draws(np.size(own["seed"])))) and np.any(own["seed"])
        if not (has_the_seed or recurs("out")):
            raise NoJudgement(OTHER_DRAWS, Kind.INCONCLUSIVE)

    def _read(self, place: Place) -> Array:
        """A backward op shows it in two gradients, and that one is asked which takes fewer runs."""
        form, (q, k, v) = self._prober.form, (self._prober.shapes[role] for role in "qkv")
        flags = np.zeros(tuple(map(len, place.spans)), bool)
        if not (flags.size and q[3] and v[3]):
            return flags
        if not form.is_backward:
            return self._by_keys(place, flags, "v", "out")
        by_keys, by_rows = math.ceil(len(place.keys) / k[3]), math.ceil(len(place.rows) / v[3]) * (q[1] // v[1])
        # A kernel that computes its levels anew may not take the rows' means from `out` either.
        if by_keys < by_rows and form.has("levels"):
            ones = np.ones((1, 1))
            return self._by_keys(
                place,
                flags,
                "k",
                "dq",
                self._patch("g", place, place.rows, ones),
                self._patch("v", place, place.keys, ones),
            )
        return self._by_rows(place, flags)

    def _by_keys(self, place: Place, flags: Array, factor: str, result: str, *others: Patch) -> Array:
        """out = (P·Z)·v. And where `out` and the levels are zero and g·vᵀ is one, dq = scale·Z·k."""
        width = self._prober.shapes[factor][3]
        for at in range(0, len(place.keys), width):
            keys = place.keys[at : at + width]
            patches = [self._patch(factor, place, keys, LOUDNESS * np.eye(len(keys))), *others]
            flags[..., at : at + width] = self._nonzero(patches, result, self._index("q", place, place.rows, len(keys)))
        return flags

    def _by_rows(self, place: Place, flags: Array) -> Array:
        """dv = (P·Z)ᵀ·g, summed over the query heads of a group, of which only one is heard at a time."""
        shapes = self._prober.shapes
        width, group = shapes["v"][3], shapes["q"][1] // shapes["v"][1]
        for member in range(group):
            for at in range(0, len(place.rows), width):
                rows, own = place.rows[at : at + width], replace(place, heads=place.heads[member::group])
                patch = self._patch("g", own, rows, LOUDNESS * np.eye(len(rows)))
                heard = self._nonzero([patch], "dv", self._index("v", place, place.keys, len(rows)))
                flags[:, member::group, at : at + width] = np.swapaxes(heard, 2, 3)
        return flags

    def _nonzero(self, patches: Sequence[Patch], result: str, index: Index) -> Array:
        flags: Array = self._prober.run(patches, result, index) != 0
        if not self._has_repeated and not np.array_equal(flags, self._prober.run(patches, result, index) != 0):
            raise NoJudgement(NOT_REPLAYED)
        self._has_repeated = True
        return flags

    def _patch(self, role: str, place: Place, lines: range, values: Array) -> Patch:
        return Patch(role, self._index(role, place, lines, values.shape[-1]), values)

    def _index(self, role: str, place: Place, lines: range, width: int) -> Index:
        heads, shapes = place.heads, self._prober.shapes
        if role in ("k", "v"):
            group = shapes["q"][1] // shapes[role][1]
            heads = range(heads.start // group, heads.stop // group)
        return as_slice(place.batches), as_slice(heads), as_slice(lines), slice(width)


def mask_of(call: Call) -> Mask | None:
    mask: Mask | None = call.options.get(OPTION)
    return mask


def form_with_dropout(rule: Rule | None) -> Form | None:
    """Of the op that has this rule, if that may draw a mask."""
    return next((form for op, form in FORMS.items() if form.draws and RULES[op] is rule), None)
