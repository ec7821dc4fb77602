"""The lines of the present step, and which of the program's tensors each name stands for."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ulprit.frontends.torch.listings.lines import Draft, Line
from ulprit.frontends.torch.runtime import backends, hooks, xla
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.tensors import read
from ulprit.numerics.formats import Array


class Record:
    """It keeps no tensor alive, since every live tensor becomes an output of the compiled graph."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.given: dict[str, Array | None] = {}  # what the step has found ready, as far as it could be read
        self.on_the_host: set[str] = set()
        self.of_unseen_origin: set[str] = set()  # given, but the result of ops that may not be among the lines
        self._names: Any = WeakIdKeyDictionary()
        self._unjudged: set[str] = set()
        self._states: dict[str, xla.State] = {}
        self._numbers = itertools.count()
        self._threads: dict[str, int | None] = {}  # that have met each name first. A backward pass counts for any

    @property
    def own_tensors(self) -> list[torch.Tensor]:
        """Another thread may be freeing its own, and following a weak reference to one then corrupts the heap."""
        return [each for link, name in self._links() if self._is_own(name) and (each := link()) is not None]

    @property
    def has_others_pending(self) -> bool:
        return any(name in self._unjudged and not self._is_own(name) for _, name in self._links())

    def _links(self) -> list[tuple[Callable[[], torch.Tensor | None], str]]:
        return list(self._names.data.copy().items())

    def _is_own(self, name: str) -> bool:
        return self._threads[name] in (None, threading.get_ident())

    def _call(self, tensor: torch.Tensor, name: str) -> None:
        self._names[tensor], self._threads[name] = name, None if hooks.is_in_backward() else threading.get_ident()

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
                self._call(tensor, name)
        return str(name)

    def is_of_unseen_origin(self, tensor: torch.Tensor) -> bool:
        return tensor not in self._names and backends.awaits_ops_on_data(tensor)

    def add(self, draft: Draft, result: Any, line: tuple[str, int], inputs: Iterable[torch.Tensor]) -> None:
        self.lines.append(added := draft.finished(result, line))
        made = {name: backends.unwrapped(each) for name, each in draft.made.items()}
        for name, tensor in made.items():
            self._call(tensor, name)
        self._states |= {
            self._names[each]: xla.State.of(each) for each in (*inputs, *made.values()) if each in self._names
        }
        self._unjudged.update(each for each in added.makes if each not in added.by_products)

    def forget(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self._names.pop(tensor, None)

    def forget_other_writes(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Says whether there were any. What they have left is then taken as given."""
        written = []
        for tensor in (each for each in tensors if self._names.get(each) in self._states):
            before, now = self._states[self._names[tensor]], xla.State.of(tensor)
            self._states[self._names[tensor]] = now
            written += [tensor] * now.shows_a_write_since(before)
        self.forget(written)
        return bool(written)

    def due(self, tensors: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Those of them that have yet to be judged. Each comes only once."""
        due = {name: each for each in tensors if (name := self._names.get(each)) in self._unjudged}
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
        live = {name for _, name in self._links()}
        self.lines, needed = self.behind(live)
        self.given = {name: self.given[name] for name in needed}
        self._states = {name: each for name, each in self._states.items() if name in live}
        self._threads = {name: each for name, each in self._threads.items() if name in live}
        self._unjudged &= live
        self.on_the_host &= self.given.keys()
        self.of_unseen_origin &= self.given.keys()
