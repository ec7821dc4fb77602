"""One call of a signature, kept with its answer and run again now and then. Other bits show a changed device.

This finds what no repeat can: a fault that begins in mid-run and then strikes every call alike.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.runtime import devices, hooks
from ulprit.frontends.torch.runtime.alignment import aligned_clone
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.host_state import HostState
from ulprit.frontends.torch.runtime.random_state import RandomState
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.tensors import Layout, tensors_in
from ulprit.frontends.torch.runtime.transparency.calls import call_with_own_warnings
from ulprit.frontends.torch.screening.checksums import signs
from ulprit.frontends.torch.screening.copies import CheckedCopies, Copier, copied, reused, size_in_bytes, swapped
from ulprit.frontends.torch.screening.readings import Reading, digest
from ulprit.rules.traits import is_attention
from ulprit.session.answers import are_dull

LARGEST_WHOLE = 2**20  # chosen: bytes of a call whose inputs are kept as they are
LARGEST_INDICES = 2**22  # chosen: bytes of integers and masks, which mean nothing unless they are kept whole
STEADY_REPLAYS = 3  # chosen
TILE = 4099  # chosen: a prime number of elements, which is repeated in place of a large input
# These assert something of their values on the device, where a failure would end the program.
ASSERTING = frozenset({"multinomial", "bernoulli", "poisson", "normal", "binary_cross_entropy"})


@dataclass(frozen=True, eq=False)
class _Memory:
    """As an `Extent`, but it holds nothing of the program's. `kept` is flat."""

    kept: torch.Tensor
    shape: torch.Size
    is_data: bool  # an input that is no weight
    is_watched: bool  # a large input is not, since its digest would take as long as a product with it
    places: list[tuple[_Place, Layout | None]]

    def rebuilt(self, copy: Copier = torch.clone) -> torch.Tensor:
        count, kept = self.shape.numel(), self.kept
        if count == len(kept):
            return copy(kept).view(self.shape)
        memory, whole = reused(count, kept), count // TILE * TILE
        memory[:whole].view(-1, TILE).copy_(kept)
        memory[whole:].copy_(kept[: count - whole])
        return memory.view(self.shape)


class _Place:
    """Of a tensor among the arguments."""


class KnownAnswer:
    """Make it before the program's call, and call `learn` once the host has found no fault in that."""

    def __init__(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._op, self.schema = op, describe_op(op)
        if is_attention(self.schema.base):  # a corner of a large mask would be kept as a plain copy
            corners = (each for each in tensors_in([args, kwargs]) if Layout.of(each).is_thin(each.numel()))
            args, kwargs = swapped((args, kwargs), {id(each): aligned_clone(each) for each in corners})
        arguments = self.schema.bind(args, kwargs)
        tensors, written = list(tensors_in(arguments)), tensors_in([arguments[name] for name in self.schema.written])
        self.input_bytes = size_in_bytes(tensors)
        self.is_small = self.input_bytes <= LARGEST_WHOLE
        places = {id(each): _Place() for each in tensors if each.numel()}
        witness = self.schema.rule and self.schema.rule.witness
        factors = [arguments[self.schema.positional[at]] for at in witness.factors if at < len(args)] if witness else []
        self._summed = {hooks.storage_key(each) for each in tensors_in(factors) if each.is_floating_point()}
        read = list(tensors_in([each for name, each in arguments.items() if name not in self.schema.unread]))
        self._reads = bool(read)
        data = {id(each) for each in read if _can_tell(each) and not hooks.is_parameter(each)}
        self._memories = []
        for run in copied(tensors, set(map(id, written)), self._kept):
            members: dict[int, Layout | None] = {**run.members} if run.members else {id(run.live): None}
            own = [(places[key], layout) for key, layout in members.items()]
            is_watched = run.is_written or run.live.nbytes <= LARGEST_INDICES
            self._memories.append(_Memory(run.copy, run.live.shape, not data.isdisjoint(members), is_watched, own))
        empty = {id(each): torch.empty_like(each) for each in tensors if not each.numel()}
        generator = arguments.get("generator")  # a later call of this signature may be another thread's
        private = {} if generator is None else {id(generator): generator.clone_state()}
        self._arguments = swapped((args, kwargs), {**places, **empty, **private})
        self._random = RandomState(swapped(arguments, private)) if self.schema.is_random else None
        self.digests: list[Any] = []
        self.dullness = 0  # how many of its inputs, and its result, tell little
        self.varies = False  # lawfully, so its digests are of values
        self._latest: tuple[list[float], int] = [], 0  # readings, and how often in a row they have come

    @property
    def survives_tiling(self) -> bool:
        """A backward op may rely on what its forward op has saved, and tiled inputs no longer agree with that."""
        rule, base = self.schema.rule, self.schema.base
        takes_any_values = base == "convolution_backward" or (rule is not None and rule.elementwise)
        return self.is_small or "backward" not in base or takes_any_values

    def has_stopped_varying(self, readings: list[float]) -> bool:
        """Ask once for each replay."""
        self._latest = readings, self._latest[1] + 1 if readings == self._latest[0] else 1
        return self.varies and self._latest[1] >= STEADY_REPLAYS

    @staticmethod
    def can_keep(op: Op, arguments: dict[str, Any]) -> bool:
        schema, tensors = describe_op(op), list(tensors_in(arguments))
        if size_in_bytes(each for each in tensors if not _may_be_tiled(each)) > LARGEST_INDICES:
            return False
        reads = any(True for _ in tensors_in([each for name, each in arguments.items() if name not in schema.unread]))
        return not (schema.base in ASSERTING and reads) or size_in_bytes(tensors) <= LARGEST_WHOLE

    def _kept(self, live: torch.Tensor) -> torch.Tensor:
        flat = live.reshape(-1)
        flat = flat if self.is_small or not _may_be_tiled(live) else flat[:TILE]
        if hooks.storage_key(live) not in self._summed or live.element_size() == 1:
            return flat.clone()
        # A sum of terms of one sign would round a lost one away.
        return flat * signs(TILE, flat.dtype, flat.device).repeat(math.ceil(len(flat) / TILE))[: len(flat)]

    @property
    def nbytes(self) -> int:
        return size_in_bytes([*(each.kept for each in self._memories), *tensors_in(self.digests)])

    def learn(self, host: HostState) -> None:
        memories, result = self._run(host, torch.clone)
        self.digests = self._digests(memories, result)
        inputs = (each.kept for each in self._memories if each.is_data)
        first = islice(filter(_can_tell, tensors_in(result)), self._reads)
        pieces = [*inputs, *(each.reshape(-1)[:TILE] for each in first)]
        self.dullness = sum(are_dull(torch, [_as_floats(each.cpu())]) for each in pieces)

    def replayed(self, host: HostState, for_the_host: bool = False) -> Replay:
        copies, keeps = CheckedCopies(), self.is_small or for_the_host
        memories, result = self._run(host, copies if keeps else torch.clone)
        return Replay(self._digests(memories, result), (memories, result) if keeps else None, copies.reading)

    def _run(self, host: HostState, copy: Copier) -> tuple[list[torch.Tensor], Any]:
        memories = [each.rebuilt(copy) for each in self._memories]
        args, kwargs = self._on(memories)
        with host.restored(), self._random.replayed() if self._random else nullcontext():
            result = call_with_own_warnings(self._op, args, kwargs)
        devices.wait_for_a_download(self.schema.bind(args, kwargs), result)
        return memories, result

    def _digests(self, memories: list[torch.Tensor], result: Any) -> list[Any]:
        # The inputs count too, with their surroundings, since the op may write where it has no right to.
        watched = (memory for memory, each in zip(memories, self._memories, strict=True) if each.is_watched)
        made = [*self.schema.new_results(result), *watched]
        return [digest(each, self.varies) if isinstance(each, torch.Tensor) else each for each in made]

    def observed(self, replay: Replay, host: HostState) -> tuple[Observation, Any]:
        """A replay that has kept its evidence, for the host."""
        assert replay.evidence is not None
        (after, result), memories = replay.evidence, [each.rebuilt() for each in self._memories]
        observation = Observation(self._op, *self._on(memories), host, state=self._random)
        for memory, later in zip(memories, after, strict=True):
            memory.copy_(later)
        returned = self.schema.outputs(observation.arguments, result)[: len(self.schema.returns)]
        pairs = zip(self.schema.returns, returned, strict=True)
        own = [observation.arguments[argument] if argument else value for (_, argument), (_, value) in pairs]
        result = own[0] if len(own) == 1 else tuple(own)
        observation.finish(result)
        return observation, result

    def _on(self, memories: list[torch.Tensor]) -> tuple[Sequence[Any], dict[str, Any]]:
        views = {
            id(place): memory if layout is None else memory.as_strided(layout.shape, layout.strides, layout.offset)
            for memory, each in zip(memories, self._memories, strict=True)
            for place, layout in each.places
        }
        args, kwargs = swapped(self._arguments, views)
        return args, kwargs


@dataclass(frozen=True)
class Replay:
    digests: list[Any]
    evidence: tuple[list[torch.Tensor], Any] | None  # the memory afterwards, and the result
    copy_differs: Reading


def _may_be_tiled(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.int8


def _can_tell(tensor: torch.Tensor) -> bool:
    return tensor.numel() > (0 if tensor.is_floating_point() else 1)


def _as_floats(flat: torch.Tensor) -> torch.Tensor:
    """Integers tell by how they differ, and dummy token ids do not."""
    if flat.is_complex():
        return flat.abs()
    return flat.double() if flat.is_floating_point() else flat.double() - flat[0].double()
