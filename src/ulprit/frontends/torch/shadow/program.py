"""Records a whole program, and leaves it as it is. What only prepares its weights and inputs is taken as given."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import xxhash

from ulprit.containment.failures import failure_of
from ulprit.frontends.stored.log import Log
from ulprit.frontends.torch.graphs.registered import registered_reference
from ulprit.frontends.torch.graphs.tape import Entry
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.random_state import keeping_streams
from ulprit.frontends.torch.runtime.schema import ALLOCATIONS, Schema, describe_op
from ulprit.frontends.torch.runtime.sites import calling_site, is_building_a_module
from ulprit.frontends.torch.runtime.tensors import (
    is_addressable,
    map_tensors,
    numpy_dtype,
    read,
    read_run,
    storage_length,
    tensors_in,
)
from ulprit.frontends.torch.shadow.calls import as_data
from ulprit.frontends.torch.shadow.recorder import COPIES, Recorder, is_plain
from ulprit.frontends.torch.shadow.recording import tensors_of, without_idle_picks
from ulprit.judging.graph import Node, Op, Value, values_in
from ulprit.judging.shadow.recording import Note, Place
from ulprit.session.guard import contained


class _Once:
    """The program's own call."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call, self._results = call, list[Any]()
        self.error: Exception | None = None

    def __call__(self) -> Any:
        try:
            self._results = self._results or [self._call()]
        except Exception as error:
            self.error = error
            raise
        return self._results[0]


class ProgramRecorder(Recorder):
    """A storage that it forgets is a given one when it is next used."""

    def __init__(self, log: Log) -> None:
        super().__init__({})
        self._log, log.notes, log.views = log, self.notes, self.views
        self._calls, self._made, self._read = list[_Once](), set[int](), dict[int, set[Value]]()
        self._roots = weakref.WeakSet[torch.nn.Module]()
        # By storage: its name, and the set that its number will join.
        self._names = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[str, set[int]]]()
        self._shared = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()  # with NumPy: a hash of its contents
        self._is_in_a_module = self._is_paused = False
        self._lately_written, self._data = set[int](), list[Any]()
        self.place: Place | None = None  # of a compiled graph's node

    @property
    def is_recording(self) -> bool:
        return self._log.is_open and not self._is_paused and self._mode.is_active() and not hooks.is_tracing()

    def close(self) -> None:
        log = self._log
        log.notes = without_idle_picks(self.notes, self.used)
        log.buffers = {at: (size // own.itemsize, numpy_dtype(own)) for at, (size, own) in self.sizes.items()}

    def value(self, tensor: torch.Tensor, is_new: bool = False) -> Value:
        value = super().value(tensor, is_new)
        if (flat := self.constants.pop(value.buffer, None)) is not None:
            usual = self._log.imported if self._log.has_results else set[int]()
            name, kind = self._names.get(tensor.untyped_storage(), ("", usual))
            with hooks.unobserved():
                self._log.given[value.buffer] = name, self._log.shadow.keep(read(flat, keep=False))
            kind.add(value.buffer)
        return value

    def _record(self, op: Any, types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_paused or not self._log.is_open or hooks.is_tracing():
            return op(*args, **kwargs)
        tensors = list(tensors_in([args, kwargs]))
        if hooks.is_operator(op) and self._goes_by(op, types, tensors):
            return super()._record(op, types, args, kwargs)
        self._calls.append(call := _Once(partial(op, *args, **kwargs)))
        try:
            return self._followed(op, tensors, args, kwargs)
        except Exception as error:
            if error is call.error:
                raise
            self._log.shadow.give_up(failure_of(error))
        finally:
            self._calls.pop().error = None
        return call()

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._calls[-1]()

    def _followed(self, op: Any, tensors: list[torch.Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site, call = calling_site(), self._calls[-1]
        self._is_in_a_module = bool(site.modules)
        if not hooks.is_operator(op):
            return super()._record(op, (), args, kwargs)
        schema = describe_op(op)
        with hooks.unobserved():
            self._meet(site.modules[-1]() if site.modules else None)
            shared = [each for each in tensors if schema.computes and _may_be_shared(each)]
            for each in shared:
                if self._shared.get(each.untyped_storage(), own := _hash(each)) != own:
                    self._forget(each)
                self._shared[each.untyped_storage()] = own
            prepares = self._prepares(schema, schema.bind(args, kwargs), tensors)
        if prepares:
            self._prepared(schema, schema.bind(args, kwargs), call(), Place(schema.name, site.line))
        elif schema.base == "_local_scalar_dense" and not (site.modules or site.library_line):
            self._note_number(call())
            self.note_read(tensors[0])
        elif (reference := registered_reference(schema)) is not None:
            written = [each for name, each in schema.bind(args, kwargs).items() if name in schema.written]
            self.in_place_of(call, lambda own: reference(*own[0], **own[1]), [args, kwargs], list(tensors_in(written)))
        else:
            super()._record(op, (), args, kwargs)
        with hooks.unobserved():
            self._shared.update({each.untyped_storage(): _hash(each) for each in shared if schema.written})
        return call()

    def note_sharing(self, tensor: torch.Tensor) -> None:
        """NumPy may write it from now on."""
        with contained(hooks.unobserved, self._log.shadow.give_up):
            if not hooks.only_wraps(tensor) and self._number(tensor) is not None and tensor.is_cpu and tensor.numel():
                self._shared.setdefault(tensor.untyped_storage(), _hash(tensor))

    def _number(self, tensor: torch.Tensor) -> int | None:
        return self._numbers.get(tensor.untyped_storage()) if is_plain(tensor) else None

    def _meet(self, root: torch.nn.Module | None) -> None:
        """However a module's weights were made, they are given once it runs, as they are for `equivalent`."""
        if root is None or root in self._roots:
            return
        self._roots.add(root)
        for name, each in tensors_of([root]).items():
            if (
                is_plain(each)
                and self._names.get(each.untyped_storage(), ("", self._log.arguments))[1] is self._log.arguments
            ):
                kind = self._log.weights if isinstance(each, torch.nn.Parameter) else set[int]()
                self._names[each.untyped_storage()] = name, kind
                self._forget(each)

    def _forget(self, tensor: torch.Tensor) -> None:
        if (number := self._numbers.pop(tensor.untyped_storage(), None)) is not None:
            self._log.taken_over.add(number)

    def _prepares(self, schema: Schema, arguments: dict[str, Any], tensors: list[torch.Tensor]) -> bool:
        numbers = set(map(self._number, tensors))
        if schema.base == "set" or is_building_a_module() or str(arguments.get("device")) == "meta":
            return True
        if self._is_in_a_module or hooks.is_in_backward() or not numbers.isdisjoint(self._made):
            return False
        if not schema.computes:
            return numbers <= {None} and schema.base not in ALLOCATIONS
        loads = schema.base in (*COPIES, "copy") and any(map(hooks.is_parameter, tensors))
        return loads or schema.draws(arguments)

    def _prepared(self, schema: Schema, arguments: dict[str, Any], result: Any, place: Place) -> None:
        with hooks.unobserved():
            for each in filter(is_plain, schema.output_tensors(arguments, result).values() if schema.computes else ()):
                self._forget(each)
                if schema.draws(arguments):
                    name = f"the tensor drawn at {self._log.at(place)}"
                    self._names.setdefault(each.untyped_storage(), (name, self._log.arguments))
                self._roots.clear()  # their weights may have moved

    def _refusal(self, schema: Schema, arguments: dict[str, Any], tensors: Sequence[torch.Tensor]) -> str | None:
        has_no_rule = schema.computes and (schema.rule is None or schema.namespace != "aten")
        reason = f"{schema.name} has no rule, so it cannot be lifted from a stored shadow" if has_no_rule else None
        return super()._refusal(schema, arguments, tensors) or reason

    def _comes_from_numpy(self, schema: Schema, tensors: Sequence[torch.Tensor]) -> bool:
        """Between modules, that is usually the next input."""
        if not self._is_in_a_module:
            self._detached, self._in_numpy = [], []
        return self._is_in_a_module and super()._comes_from_numpy(schema, tensors)

    def _place(self, op: Any) -> Place:
        return replace(self.place, op=str(op)) if self.place else super()._place(op)

    def _add(self, node: Node, note: Note, made_of: tuple[Entry, int] | None = None) -> None:
        super()._add(node, note, made_of)
        for value in values_in(node.outputs):
            self._lately_written.add(value.buffer)
            self._made.add(value.buffer)
            self._read.pop(value.buffer, None)
        if made_of is not None and not made_of[0].drawn:
            entry, at = made_of
            self._data = self._data if at else as_data(entry)
            self._log.calls[node] = self._data, at

    def _note(self, schema: Schema, arguments: dict[str, Any], result: Any, place: Place) -> None:
        super()._note(schema, arguments, result, place)
        if (first := next(tensors_in(result), None)) is not None:
            self._log.device = str(first.device) if not first.is_cpu else self._log.device
            self._log.last = self.value(first), partial(_read_unseen, first.detach()), place

    def note_read(self, tensor: torch.Tensor) -> None:
        """The program takes its values, so it is a result. Those that steer a module, or only count, are none."""
        with contained(hooks.unobserved, self._log.shadow.give_up):
            if hooks.only_wraps(tensor) or self._number(tensor) not in self._made or (site := calling_site()).modules:
                return
            value, is_a_flag = self.value(tensor), tensor.dtype is torch.bool and tensor.numel() == 1
            if not (is_a_flag or self.may_be_a_count(tensor) or value in self._read.get(value.buffer, ())):
                self._read.setdefault(value.buffer, set()).add(value)
                self.used.add(value.buffer)
                self._log.note_result(value, read(tensor, keep=False), Place("the program's reading", site.line))

    def in_place_of(
        self, call: Callable[[], Any], stand_in: Callable[[Any], Any], args: Any, written: Sequence[torch.Tensor]
    ) -> Any:
        """Records the `stand_in` for the results of the program's `call`. It gets copies of what may be `written`."""
        copies, results = dict[int, torch.Tensor](), None
        with contained(hooks.unobserved, self._log.shadow.give_up):
            self._meet(site.modules[-1]() if (site := calling_site()).modules else None)
            with keeping_streams(args), hooks.observed_only_by(self._mode):
                copies = {id(each): each.clone() for each in written}
                self._lately_written = set[int]()
                results = stand_in(map_tensors(lambda each: copies.get(id(each), each), args))
        with self._paused():
            real = call()
        with contained(hooks.unobserved, self._log.shadow.give_up):
            pairs = [*zip(tensors_in(real), tensors_in(results), strict=True)]
            pairs = [(a, b) for a, b in pairs if self._number(a) is None]  # the others are views of its arguments
            pairs += [(e, copies[id(e)]) for e in written if self._number(copies[id(e)]) in self._lately_written]
            for own, other in pairs if self._log.is_open else ():
                node = Node(Op.named("clone"), [self.value(other)], [self.value(own, is_new=True)])
                self._add(node, Note(Place("clone", site.line), rearranges=True))
                self._computed.add(self.value(own).buffer)
        return real

    @contextmanager
    def _paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            with self._mode.lifted():
                yield
        finally:
            self._is_paused = was_paused


def _may_be_shared(tensor: torch.Tensor) -> bool:
    is_on_the_host = is_plain(tensor) and tensor.is_cpu and is_addressable(tensor)
    return is_on_the_host and not (tensor.untyped_storage().resizable() or hooks.is_parameter(tensor))


def _hash(tensor: torch.Tensor) -> int:
    return xxhash.xxh3_64_intdigest(read_run(tensor, 0, storage_length(tensor), keep=False).view("u1").data)


def _read_unseen(tensor: torch.Tensor) -> Any:
    with hooks.unobserved():
        return read(tensor)
