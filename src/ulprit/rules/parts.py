"""A large call as independent smaller calls, which bounds the memory of a check and lets it be sampled."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from string import ascii_letters
from typing import Any, TypeAlias

import numpy as np

from ulprit.rules.call import Call, Output, Unread, arrays_in, distinct, is_array

Cuts: TypeAlias = "Mapping[str, slice]"

GRAIN = 2**17  # chosen: elements of a part's arrays together, so that its temporaries stay in the processor's cache
WIDE_BYTES = 7 * 8  # chosen: for each element, its value, radius and error in float64, and four temporaries


@dataclass(frozen=True)
class Tiling:
    """Parts of a fixed shape, for an op whose cost does not go with the size of its arrays.

    Whoever makes one has checked the shapes. A letter may stand in the outputs alone. The rule then reads what it
    needs of whole inputs, and the option `region` tells it which elements to give.
    """

    sizes: Mapping[str, int]  # of the call, by letter
    lengths: Mapping[str, int]  # of a part
    work: int  # as `Division.work`
    bytes: int  # for a part
    multiples: Mapping[str, tuple[str, int]] = field(default_factory=dict)  # letters with n elements to another's one


@dataclass(frozen=True)
class Region:
    """Where a part lies in its call, and the positions of the outputs that are left to other parts."""

    cuts: Cuts = field(default_factory=dict)
    left_out: frozenset[int] = frozenset()

    def along(self, label: str, size: int) -> range:
        return range(size)[self.cuts.get(label, slice(None))]

    def start(self, label: str) -> int:
        return self.cuts.get(label, slice(None)).start or 0


EVERYWHERE = Region()


@dataclass(frozen=True)
class Split:
    """The axes along which an op treats its data independently, written as for einsum.

    Each array's letters stand for its last axes, and "." for one that stays whole. An input that lacks a
    letter, or has length one there, goes whole into every part. A list of sizes is cut like the shape that it
    names. An output with None is left to another split of the same op.
    """

    args: Sequence[str]
    outputs: Sequence[str | None]
    options: str = ""
    fixed: Mapping[int, Any] = field(default_factory=dict)  # arguments that are cut in place of the call's own
    grain: int = GRAIN
    terms: int = 1  # products in each output element
    streams: bool = False  # the rule reads its inputs piecemeal, so only the outputs take memory
    suspects: Callable[[Call], list[Cuts]] | None = None  # finds wrong elements at far less than the rule's cost
    tiling: Tiling | None = None  # in place of `grain`, `terms` and `streams`


def letters(ndim: int, whole: Sequence[int] = ()) -> str:
    """A letter for each axis but those in `whole`."""
    kept = {axis % ndim for axis in whole} if ndim else set()
    return "".join("." if axis in kept else ascii_letters[axis] for axis in range(ndim))


@dataclass(frozen=True)
class Part:
    split: Split
    cuts: Cuts

    @property
    def _all_cuts(self) -> Cuts:
        if self.split.tiling is None:
            return self.cuts
        multiples = {
            label: slice(cut.start * count, cut.stop * count)
            for label, (other, count) in self.split.tiling.multiples.items()
            if (cut := self.cuts.get(other)) is not None
        }
        return {**self.cuts, **multiples}

    def index(self, labels: str | None, shape: Sequence[int]) -> tuple[slice, ...]:
        cuts, whole = self._all_cuts, slice(None)
        return tuple(whole if size <= 1 else cuts.get(label, whole) for label, size in _labelled(labels, shape))

    def _cut(self, labels: str | None, value: Any) -> Any:
        if is_array(value):
            return value[self.index(labels, value.shape)] if value.ndim else np.asarray(value)
        if labels and (shape := _named_shape(value)) is not None:
            sizes = [len(range(size)[cut]) for size, cut in zip(shape, self.index(labels, shape), strict=True)]
            return sizes if isinstance(value, list) else sizes[0]
        return [self._cut(labels, item) for item in value] if isinstance(value, list) else value

    def of(self, call: Call) -> Call:
        """This part as a call of its own. A repeat of it repeats the whole call."""
        split = self.split
        args = tuple(
            self._cut(labels, split.fixed.get(at, value))
            for at, (labels, value) in enumerate(_paired(split.args, call.args))
        )
        outputs = tuple(
            Output(each.name, None)
            if labels is None
            else Output(each.name, self._cut(labels, each.value), self._cut(labels, each.before))
            for labels, each in _paired(split.outputs, call.outputs)
        )
        options = {name: self._cut(split.options, value) for name, value in call.options.items()}
        if split.tiling is not None:
            left_out = frozenset(at for at, labels in enumerate(split.outputs) if labels is None)
            options["region"] = Region(self._all_cuts, left_out)

        def rerun(args: Sequence[Any], *, same_memory: bool = True) -> Call:
            assert call.rerun is not None
            paired = zip(_paired(split.args, call.args), args, strict=True)
            whole = [
                value if at in split.fixed else self._pasted(labels, value, part)
                for at, ((labels, value), part) in enumerate(paired)
            ]
            return self.of(call.rerun(whole, same_memory=same_memory))

        return replace(call, args=args, outputs=outputs, options=options, rerun=call.rerun and rerun)

    def _pasted(self, labels: str | None, whole: Any, part: Any) -> Any:
        if isinstance(whole, list) and _named_shape(whole) is None:
            return [self._pasted(labels, *pair) for pair in zip(whole, part, strict=True)]
        if not isinstance(whole, np.ndarray) or np.may_share_memory(whole, part):
            return whole
        # An expanded array stays so: written out, a mask for every head may take gigabytes.
        pasted = distinct(whole).astype(part.dtype)
        pasted[self.index(labels, pasted.shape)] = part[(*map(slice, pasted.shape), ...)]
        return pasted if pasted.shape == whole.shape else np.broadcast_to(pasted, whole.shape)

    def place_in(self, call: Call, name: str) -> tuple[tuple[int, ...], tuple[slice, ...]]:
        """The shape of one of the call's outputs, and this part's index in it."""
        labels, output = next(pair for pair in _paired(self.split.outputs, call.outputs) if pair[1].name == name)
        shape = np.shape(output.value)
        return shape, self.index(labels, shape)


def _paired(labels: Sequence[str | None], values: Sequence[Any]) -> Iterator[tuple[str | None, Any]]:
    return zip(itertools.chain(labels, itertools.repeat("")), values, strict=False)


def _labelled(labels: str | None, shape: Sequence[int]) -> Iterator[tuple[str, int]]:
    return zip((labels or "").rjust(len(shape), ".")[-len(shape) :], shape, strict=False)


def _named_shape(value: Any) -> list[int] | None:
    sizes = value if isinstance(value, list) else [value]
    return sizes if sizes and all(type(size) is int for size in sizes) else None


class Division:
    """One split of one call. It cuts nothing where the shapes disagree, so that the rule gets to see that."""

    def __init__(self, call: Call, split: Split) -> None:
        args = [split.fixed.get(at, value) for at, value in enumerate(call.args)]
        inputs = [*_paired(split.args, args), *((split.options, value) for value in call.options.values())]
        arrays = [list(_labelled(labels, each.shape)) for labels, value in inputs for each in arrays_in(value)]
        named = [
            list(_labelled(labels, shape))
            for labels, value in inputs[: len(call.args)]
            if labels and isinstance(value, list) and (shape := _named_shape(value))
        ]
        outputs = [
            list(_labelled(labels, each.value.shape))
            for labels, each in _paired(split.outputs, call.outputs)
            if labels is not None and each.value is not None and each.value.size
        ]
        sizes: dict[str, int] = {}
        for label, size in sorted(itertools.chain(*arrays, *named)):
            sizes[label] = size
        sizes.pop(".", None)
        agrees = all(size in (1, sizes.get(label, size)) for label, size in itertools.chain(*arrays)) and all(
            size == sizes.get(label, size if label == "." else 1) for label, size in itertools.chain(*outputs)
        )
        promised = [len(labels.lstrip(".")) for labels in split.outputs[:1] if labels]
        agrees = agrees and all(len(axes) >= count for axes, count in zip(outputs, promised, strict=False))
        if split.tiling is not None:
            sizes, agrees = dict(split.tiling.sizes), True
        self.split = split if agrees else replace(split, suspects=None)
        self.sizes = sizes if agrees else {}
        self._outputs, self._arrays = outputs, outputs if split.streams else [*arrays, *outputs]
        self._cut_arrays = [axes for axes in (*arrays, *outputs) if any(label in self.sizes for label, _ in axes)]

    @property
    def count(self) -> int:
        """Of its parts."""
        lengths = self.lengths(self.split.grain, {})
        return math.prod(-(-self.sizes[label] // max(length, 1)) for label, length in lengths.items())

    @property
    def work(self) -> int:
        """Roughly the time of judging it all, in units of an elementwise op's time for one element."""
        if self.split.tiling is not None:
            return self.split.tiling.work
        products = _elements(self._outputs, {}) * self.split.terms
        # chosen: BLAS is taken to do about 128 products in that time.
        return _elements(self._cut_arrays or self._arrays, {}) + products // 128

    def bytes_for(self, lengths: Mapping[str, int]) -> int:
        """Of a part. A product only widens and squares its factors."""
        if self.split.tiling is not None:
            return self.split.tiling.bytes
        outputs, everything = _elements(self._outputs, lengths), _elements(self._arrays, lengths)
        # chosen: 12 bytes for each element of a factor, one and a half float64 copies.
        return WIDE_BYTES * outputs + (everything - outputs) * (12 if self.split.terms > 1 else WIDE_BYTES)

    def lengths(self, grain: int, region: Cuts) -> dict[str, int]:
        """A part's length along each axis. Outer axes are cut first, unless an inner one saves far more."""
        lengths = {label: len(range(size)[region.get(label, slice(None))]) for label, size in self.sizes.items()}
        if (tiling := self.split.tiling) is not None:
            return {label: min(length, tiling.lengths[label]) for label, length in lengths.items()}
        while (elements := _elements(self._cut_arrays, lengths)) > grain:
            halved = [{**lengths, label: -(-length // 2)} for label, length in lengths.items() if length > 1]
            savings = [elements - _elements(self._cut_arrays, each) for each in halved]
            if max(savings, default=0) < elements / 16:  # chosen: a smaller saving is not worth twice the parts
                break
            # chosen: 0.6 favours outer axes, whose parts are contiguous.
            lengths = next(each for each, saving in zip(halved, savings, strict=True) if saving >= 0.6 * max(savings))
        return lengths

    def parts(self, region: Cuts | None = None) -> list[Part]:
        """All of the call, or of a region of it."""
        region = region or {}
        cuts = []
        for label, length in self.lengths(self.split.grain, region).items():
            span = range(self.sizes[label])[region.get(label, slice(None))]
            cuts.append([(label, slice(start, min(start + length, span.stop))) for start in span[:: max(length, 1)]])
        return [Part(self.split, dict(each)) for each in itertools.product(*cuts)]

    def sample(self, grain: int, count: int, draws: random.Random) -> list[Part]:
        """The first part, the last one, and `count` others from anywhere."""
        lengths = self.lengths(grain, {})
        room = {label: self.sizes[label] - length for label, length in lengths.items()}
        starts = [dict.fromkeys(room, 0), room]
        starts += [{label: draws.randint(0, most) for label, most in room.items()} for _ in range(count)]
        return [
            Part(self.split, {label: slice(start, start + lengths[label]) for label, start in each})
            for each in dict.fromkeys(tuple(each.items()) for each in starts)
        ]


def _elements(arrays: Sequence[Sequence[tuple[str, int]]], lengths: Mapping[str, int]) -> int:
    return sum(math.prod(min(size, lengths.get(label, size)) for label, size in axes) for axes in arrays)


def elementwise_split(call: Call) -> list[Split]:
    ndim = max((array.ndim for array in arrays_in([call.args, list(call.options.values())])), default=0)
    labels = letters(ndim)
    scalars_too = len(call.outputs) > 1  # like the flag beside an unscaled gradient
    return [
        Split(
            [labels if is_array(value) else "" for value in call.args],
            ["" if scalars_too and not getattr(each.value, "ndim", 0) else labels for each in call.outputs],
            labels if any(map(is_array, call.options.values())) else "",
        )
    ]


def size_of(call: Call) -> int:
    """The elements of all of its arrays."""
    values = [call.args, list(call.options.values()), [output.value for output in call.outputs]]
    return sum(array.size for array in arrays_in(values))


def fetched(call: Call) -> Call:
    """The call with all of its arrays on the host."""
    if not any(isinstance(output.value, Unread) for output in call.outputs):
        return call
    return Part(Split((), ()), {}).of(call)
