"""The lines of the present step, and which of the program's tensors each name stands for."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from ulprit.frontends.torch.listings.lines import Draft, Line
from ulprit.frontends.torch.runtime import backends, hooks, xla
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.tensors import read
from ulprit.numerics.formats import Array

MOST_UNSWEPT = 2**22  # chosen: elements of results, after which those that the program has dropped are let go


class _Names:
    """It holds its tensors. Following a weak reference to one that another thread is freeing corrupts the heap."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[str, torch.Tensor]] = {}

    def get(self, tensor: torch.Tensor) -> str | None:
        return self._entries.get(id(tensor), (None,))[0]

    def of(self, tensors: Iterable[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
        return [self._entries[id(each)] for each in tensors if id(each) in self._entries]

    def give(self, tensor: torch.Tensor, name: str) -> None:
        self._entries[id(tensor)] = name, tensor

    def remove(self, tensor: torch.Tensor) -> None:
        self._entries.pop(id(tensor), None)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [each for _, each in self._entries.values()]

    def release_unused(self) -> None:
        """The newest go first, since a view may hold its base."""
        count, alone = None, _holders(("", object()))
        while count != (count := len(self._entries)):
            for key in reversed(list(self._entries)):
                if _holders(self._entries[key]) <= alone and not hooks.is_held_natively(self._entries[key][1]):
                    del self._entries[key]


def _holders(entry: tuple[str, object]) -> int:
    return sys.getrefcount(entry[1])


class Record:
    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.given: dict[str, Array | None] = {}  # what the step has found ready, as far as it could be read
        self.on_the_host: set[str] = set()
        self.of_unseen_origin: set[str] = set()  # given, but the result of ops that may not be among the lines
        self.noted: set[str] = set()  # why a part of it is not judged
        self._names, self._unswept = _Names(), 0
        self._unjudged: set[str] = set()
        self._states: dict[str, xla.State] = {}
        self._numbers = itertools.count()

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self._names.tensors

    def release_unused(self) -> None:
        """Each would become an output of the compiled graph, and in an eager mode has its memory already."""
        self._names.release_unused()
        self._unswept = 0

    def draft(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], is_autocast: bool) -> Draft:
        return Draft(op, args, kwargs, self._name_of, f"y{next(self._numbers)}", is_autocast)

    def _name_of(self, tensor: torch.Tensor) -> str:
        """Its values are read now, since the step may hand its memory to a result."""
        if (name := self._names.get(tensor)) is None:
            name = f"a{next(self._numbers)}"
            self.of_unseen_origin.update([name] * self.is_of_unseen_origin(tensor))
            self.given[name] = read(tensor) if xla.is_readable(tensor) else None
            if tensor.is_cpu:  # the program may write it at any time
                self.on_the_host.add(name)
            else:
                self._names.give(tensor, name)
        return name

    def is_of_unseen_origin(self, tensor: torch.Tensor) -> bool:
        return self._names.get(tensor) is None and backends.awaits_ops_on_data(tensor)

    def add(self, draft: Draft, result: Any, line: tuple[str, int], inputs: Iterable[torch.Tensor]) -> None:
        self.lines.append(added := draft.finished(result, line))
        made = {name: backends.unwrapped(each) for name, each in draft.made.items()}
        for name, tensor in made.items():
            self._names.give(tensor, name)
        self._states |= {name: xla.State.of(each) for name, each in self._names.of([*inputs, *made.values()])}
        self._unjudged.update(each for each in added.makes if each not in added.by_products)
        self._unswept += added.elements
        if self._unswept > MOST_UNSWEPT:
            self.release_unused()

    def forget(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self._names.remove(tensor)

    def forget_other_writes(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Says whether there were any. What they have left is then taken as given."""
        written = []
        for name, tensor in self._names.of(tensors):
            if (before := self._states.get(name)) is not None:
                self._states[name] = now = xla.State.of(tensor)
                written += [tensor] * now.shows_a_write_since(before)
        self.forget(written)
        return bool(written)

    def due(self, tensors: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Those of them that have yet to be judged. Each comes only once."""
        due = {name: each for name, each in self._names.of(tensors) if name in self._unjudged}
        self._unjudged -= due.keys()
        return {name: each for name, each in due.items() if not xla.has_lost_its_values(each)}

    def unknown(self, names: Collection[str]) -> set[str]:
        """Those that come from a tensor which could not be read."""
        unknown = {name for name, values in self.given.items() if values is None}
        for line in self.lines if unknown and names else ():
            unknown.update(() if unknown.isdisjoint(line.uses) else line.makes)
        return unknown.intersection(names)

    def behind(self, names: Iterable[str]) -> tuple[list[Line], list[str]]:
        """The lines and the given values that these need."""
        needed, lines = set(names), []
        for line in reversed(self.lines):
            if not needed.isdisjoint(line.makes):
                lines.append(line)
                needed.update(line.uses)
        return lines[::-1], [name for name in self.given if name in needed]

    def prune(self) -> None:
        """A program that only reads its results may never end a step."""
        self.release_unused()
        live = {name for name, _ in self._names.of(self.tensors)}
        self.lines, needed = self.behind(live)
        self.given = {name: self.given[name] for name in needed}
        self._states = {name: each for name, each in self._states.items() if name in live}
        self._unjudged &= live
        self.on_the_host &= self.given.keys()
        self.of_unseen_origin &= self.given.keys()
