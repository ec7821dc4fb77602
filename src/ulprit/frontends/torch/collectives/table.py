"""Each collective op as pieces: which elements a rank gives, and which it gets from whom."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.runtime.tensors import Layout, tensors_in, writes_across
from ulprit.judging.collectives.digests import Place
from ulprit.verdicts import Word

RESULT = "the result"  # in place of an argument's name


class Pattern(Word):
    ALL_REDUCE = "all-reduce"
    REDUCE = "reduce"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_GATHER = "all-gather"
    GATHER = "gather"
    BROADCAST = "broadcast"
    SCATTER = "scatter"
    ALL_TO_ALL = "all-to-all"


class Cut(Enum):
    """How an argument holds a piece for each rank, where it does."""

    CHUNKS = auto()  # each tensor is cut along its first axis
    LISTS = auto()  # for each tensor, a list by rank
    BY_RANK = auto()  # for each rank, a tensor or a list of them


@dataclass(frozen=True)
class Form:
    pattern: Pattern
    given: str
    got: str
    cut: Cut = Cut.CHUNKS
    is_coalesced: bool = False  # in other ops, several tensors are those of several devices in one process

    @property
    def reduces(self) -> bool:
        return self.pattern in (Pattern.ALL_REDUCE, Pattern.REDUCE, Pattern.REDUCE_SCATTER)


_ALL_REDUCE = Form(Pattern.ALL_REDUCE, "tensors", "tensors")
_WITH_WORK = {
    "allreduce_": _ALL_REDUCE,
    "allreduce_coalesced_": replace(_ALL_REDUCE, is_coalesced=True),
    "reduce_": Form(Pattern.REDUCE, "tensors", "tensors"),
    "reduce_scatter_": Form(Pattern.REDUCE_SCATTER, "input_tensors", "output_tensors", Cut.LISTS),
    "_reduce_scatter_base_": Form(Pattern.REDUCE_SCATTER, "input_tensor", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": Form(Pattern.REDUCE_SCATTER, "inputs", "outputs", is_coalesced=True),
    "allgather_": Form(Pattern.ALL_GATHER, "input_tensors", "output_tensors", Cut.LISTS),
    "_allgather_base_": Form(Pattern.ALL_GATHER, "input_tensor", "output_tensor"),
    "allgather_coalesced_": Form(Pattern.ALL_GATHER, "input_list", "output_lists", Cut.BY_RANK, is_coalesced=True),
    "allgather_into_tensor_coalesced_": Form(Pattern.ALL_GATHER, "inputs", "outputs", is_coalesced=True),
    "gather_": Form(Pattern.GATHER, "input_tensors", "output_tensors", Cut.LISTS),
    "broadcast_": Form(Pattern.BROADCAST, "tensors", "tensors"),
    "scatter_": Form(Pattern.SCATTER, "input_tensors", "output_tensors", Cut.LISTS),
    "alltoall_": Form(Pattern.ALL_TO_ALL, "input_tensors", "output_tensors", Cut.BY_RANK, is_coalesced=True),
    "alltoall_base_": Form(Pattern.ALL_TO_ALL, "input", "output"),
}
_FUNCTIONAL = {
    Pattern.ALL_REDUCE: ("all_reduce", "all_reduce_", "all_reduce_coalesced", "all_reduce_coalesced_"),
    Pattern.REDUCE_SCATTER: ("reduce_scatter_tensor", "reduce_scatter_tensor_out", "reduce_scatter_tensor_coalesced"),
    Pattern.ALL_GATHER: ("all_gather_into_tensor", "all_gather_into_tensor_out", "all_gather_into_tensor_coalesced"),
    Pattern.BROADCAST: ("broadcast", "broadcast_"),
    Pattern.ALL_TO_ALL: ("all_to_all_single",),
}
FORMS = {f"c10d.{name}.default": form for name, form in _WITH_WORK.items()} | {
    f"_c10d_functional.{name}.default": Form(pattern, "input" + "s" * ("coalesced" in name), RESULT, is_coalesced=True)
    for pattern, names in _FUNCTIONAL.items()
    for name in names
}
WAIT = "_c10d_functional.wait_tensor.default"
WITHOUT_DATA = frozenset({"barrier", "monitored_barrier", "check_for_nan", "wait_tensor", "_wrap_tensor_autograd"})
BETWEEN_PAIRS = frozenset({"send", "recv", "recv_any_source", "isend", "irecv", "batch_p2p_ops", "monitored_barrier"})


class Piece(NamedTuple):
    place: Place
    tensor: torch.Tensor
    elements: slice  # of the flattened tensor


@dataclass(frozen=True)
class Part:
    """One rank's part in one call. Ranks are those within the group."""

    form: Form
    arguments: dict[str, Any]
    declared: tuple[str, ...]  # as written, which only the functional ops do
    own: int
    size: int

    @property
    def root(self) -> int | None:
        root: int | None = self.arguments.get("root_rank", self.arguments.get("src"))
        return root

    def given(self) -> list[Piece]:
        pattern, value = self.form.pattern, self.arguments[self.form.given]
        sender = None if self.form.reduces else self.own
        if pattern in (Pattern.BROADCAST, Pattern.SCATTER) and self.own != self.root:
            return []
        if pattern in (Pattern.REDUCE_SCATTER, Pattern.SCATTER, Pattern.ALL_TO_ALL):
            cut = self._cut(value, "input_split_sizes")
            return [Piece(Place(at, sender, rank), tensor, elements) for at, rank, tensor, elements in cut]
        return self._whole(value, sender, self.root if pattern in (Pattern.REDUCE, Pattern.GATHER) else None)

    def got(self, result: Any) -> list[Piece]:
        pattern, value = self.form.pattern, result if self.form.got == RESULT else self.arguments[self.form.got]
        receiver = None if pattern in (Pattern.ALL_REDUCE, Pattern.ALL_GATHER, Pattern.BROADCAST) else self.own
        if pattern in (Pattern.REDUCE, Pattern.GATHER) and self.own != self.root:
            return []
        if pattern is Pattern.BROADCAST and self.own == self.root and self.form.got != RESULT:
            return []
        if pattern in (Pattern.ALL_GATHER, Pattern.GATHER, Pattern.ALL_TO_ALL):
            cut = self._cut(value, "output_split_sizes")
            return [Piece(Place(at, rank, receiver), tensor, elements) for at, rank, tensor, elements in cut]
        return self._whole(value, None if self.form.reduces else self.root, receiver)

    def overwritten(self) -> list[torch.Tensor]:
        """Among the arguments. A broadcast leaves its source as it is."""
        if self.form.pattern is Pattern.BROADCAST and self.own == self.root:
            return []
        if self.form.got != RESULT:
            return list(tensors_in(self.arguments[self.form.got]))
        return list(tensors_in([self.arguments[name] for name in self.declared]))

    def overlaps(self) -> bool:
        """As in `[buffer] * world_size`. Only an all-to-all may not work in place."""
        written = self.overwritten()
        given = tensors_in(self.arguments[self.form.given]) if self.form.pattern is Pattern.ALL_TO_ALL else ()
        members = [*((each, at, True) for at, each in enumerate(written)), *((each, -1, False) for each in given)]
        return writes_across(members) or any(Layout.of(each).may_overlap_itself for each in written if each.numel())

    def _whole(self, value: Any, sender: int | None, receiver: int | None) -> list[Piece]:
        tensors = list(tensors_in(value))
        if len(tensors) > 1 and not self.form.is_coalesced:
            raise NoJudgement("a collective over several devices of one process is not supported")
        return [Piece(Place(at, sender, receiver), each, slice(None)) for at, each in enumerate(tensors)]

    def _cut(self, value: Any, splits: str) -> Iterator[tuple[int, int, torch.Tensor, slice]]:
        for outer, item in enumerate(value if isinstance(value, list | tuple) else [value]):
            if self.form.cut is Cut.CHUNKS:
                yield from ((outer, rank, item, each) for rank, each in enumerate(self._chunks(item, splits)))
                continue
            for inner, tensor in enumerate(tensors_in(item)):
                at, rank = (outer, inner) if self.form.cut is Cut.LISTS else (inner, outer)
                yield at, rank, tensor, slice(None)

    def _chunks(self, tensor: torch.Tensor, splits: str) -> list[slice]:
        rows = self.arguments.get(splits) or [1] * self.size
        row, rest = divmod(tensor.numel(), max(sum(rows), 1))
        if rest or len(rows) != self.size:
            raise NoJudgement("its tensor does not divide among the ranks")
        return [slice(start * row, end * row) for start, end in pairwise(accumulate(rows, initial=0))]
