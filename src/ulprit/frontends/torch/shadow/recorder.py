"""A tape that refuses nothing, and notes where each op comes from and what it really gave."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.graphs.registered import registered_reference
from ulprit.frontends.torch.graphs.tape import Entry, Tape
from ulprit.frontends.torch.graphs.translation import nodes_of
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.schema import ALLOCATIONS, OVERWRITES, Schema, describe_op
from ulprit.frontends.torch.runtime.sites import Sites, calling_site, forward_line
from ulprit.frontends.torch.runtime.tensors import is_dense, numpy_dtype, read, storage_length, tensors_in, to_tensor
from ulprit.judging.graph import Node, Op, Value, values_in
from ulprit.judging.shadow.floor import is_short
from ulprit.judging.shadow.likeness import places, sampled
from ulprit.judging.shadow.recording import Note, Place
from ulprit.numerics.formats import Array
from ulprit.rules import traits

PICKS = traits.PLACES | traits.VALUES_AND_PLACES
HOW_IT_PICKS = frozenset({"k", "largest", "sorted", "descending", "kernel_size", "stride", "padding", "dilation"})
ROUNDED_TO_INTEGERS = frozenset({"_to_copy", "bucketize", "searchsorted", "nonzero"})
COPIES = frozenset({"clone", "_to_copy"})
FROM_NUMPY = "values leave for NumPy and come back, and what is done there cannot be lifted"
DRAWS = "it draws random numbers, which differ between the sides. Call eval(), or pass them in as an argument"


class Recorder(Tape):
    """It lies above a running check, which sees each op after it."""

    def __init__(self, leader: Mapping[Hashable, Note]) -> None:
        super().__init__()
        self.notes: dict[Node, Note] = {}
        self.views: dict[Value, Place] = {}
        self.imported, self.used, self._has_exported = set[int](), set[int](), False
        self.has_substituted = False  # a reference, so that the results are not the real ones
        self._leader, self._turns, self._sites = leader, Counter[Hashable](), Sites()
        self._unwritten, self._caller = set[int](), calling_site().line
        self._detached, self._in_numpy = list[torch.Tensor](), list[torch.Tensor]()
        self._overwritten: dict[int, torch.Tensor] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._mode.pushed():
            yield

    def restore(self) -> None:
        """What the function has written of the memory that it found."""
        with hooks.unobserved(), torch.inference_mode():
            for number, live in self._overwritten.items():
                if storage_length(live) == live.numel() and number not in self.imported:
                    live.data.copy_(self.constants[number])

    def _before(self, tensors: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        with hooks.unobserved():
            for number in {self.value(each).buffer for each in written} & self.constants.keys():
                self._overwritten.setdefault(number, self.constants[number])
            super()._before(tensors, written)

    def _record(self, op: Any, types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = list(tensors_in([args, kwargs]))
        if hooks.is_tracing() or any(each.is_meta for each in tensors):
            return op(*args, **kwargs)
        if not hooks.is_operator(op):
            words = f"the higher-order operator {op.name()} cannot be lifted"
            return self._unlifted(self._place(op), words, tensors, [], self._run(op, args, kwargs))
        schema = describe_op(op)
        if self._goes_by(op, types, tensors):
            return super()._record(op, types, args, kwargs)
        arguments, place = schema.bind(args, kwargs), self._place(op)
        if self._comes_from_numpy(schema, tensors):
            sources, self._in_numpy = self._in_numpy, []
            return self._unlifted(replace(place, op="NumPy"), FROM_NUMPY, sources, [], self._run(op, args, kwargs))
        written = list(filter(is_plain, tensors_in([arguments[name] for name in schema.written])))
        if (reason := self._refusal(schema, arguments, tensors)) is not None:
            self._before([], written)
            return self._unlifted(place, reason, tensors, written, self._run(op, args, kwargs))
        if registered_reference(schema) is not None:
            self.has_substituted = True
            return super()._record(op, types, args, kwargs)
        if (
            self._unwritten
            and schema.computes
            and not (schema.base.endswith("_like") or schema.base.startswith("new_"))
        ):
            for tensor in tensors_in([each for name, each in arguments.items() if name not in schema.written]):
                self.note_if_unwritten(tensor, place)
        if torch.Tag.dynamic_output_shape in op.tags:
            self._keep_masks(tensors, place)
        count = len(self.entries)
        try:
            result = super()._record(op, types, args, kwargs)
        except _UnusualResultError as unusual:
            return self._unlifted(place, unusual.reason, tensors, written, unusual.result)
        with hooks.unobserved():
            if len(self.entries) > count:
                self._note(schema, arguments, result, place)
            else:
                self._note_no_computing(schema, tensors, result, place)
        return result

    def _goes_by(self, op: Any, types: Sequence[type], tensors: list[torch.Tensor]) -> bool:
        """It comes back as other ops."""
        device = tensors[0].device.type if tensors else "cpu"
        return bool(types and hooks.handles_dispatch(types)) or hooks.is_composite(op, device)

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def _refusal(self, schema: Schema, arguments: dict[str, Any], tensors: Sequence[torch.Tensor]) -> str | None:
        return _refusal(schema, arguments, tensors)

    def _add(self, node: Node, note: Note, made_of: tuple[Entry, int] | None = None) -> None:
        self.notes[node] = replace(note, follows_an_export=self._has_exported)
        self._unwritten -= {each.buffer for each in values_in(node.outputs)}
        self.used.update(each.buffer for each in node.inputs)

    def _note_number(self, result: Any) -> None:
        self._has_exported = self._has_exported or (isinstance(result, float) and not is_short(result))

    def _call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._run(op, args, kwargs)
        if not all(map(is_plain, tensors_in(result))):
            raise _UnusualResultError(result, _of_unusual_tensors(describe_op(op)))
        return result

    def _comes_from_numpy(self, schema: Schema, tensors: Sequence[torch.Tensor]) -> bool:
        """`numpy()` shows only as a `detach`, after which the memory can no longer be resized."""
        with hooks.unobserved():
            self._in_numpy += [each for each in self._detached if not each.untyped_storage().resizable()]
            are_floats = bool(tensors) and is_plain(tensors[0]) and tensors[0].is_floating_point()
            self._detached = (
                [tensors[0]]
                if are_floats
                and schema.base == "detach"
                and tensors[0].is_cpu
                and tensors[0].untyped_storage().resizable()
                else []
            )
        return are_floats and schema.base == "lift_fresh" and bool(self._in_numpy)

    def _place(self, op: Any) -> Place:
        site = self._sites.locate(op, torch.is_grad_enabled()) if hooks.is_operator(op) else calling_site()
        if site.backward_of and (written := calling_site()).line != self._caller:  # a backward of the user's own
            site = replace(site, line=written.line, library_line=written.library_line)
        line = site.library_line or (site.line if site.line != self._caller else forward_line() or site.line)
        return Place(str(op), line, site.module_path(), site.backward_of)

    def _turn(self, *kind: Hashable) -> Hashable:
        self._turns[kind] += 1
        return *kind, self._turns[kind]

    def _unlifted(
        self, place: Place, reason: str, inputs: Sequence[torch.Tensor], written: Sequence[torch.Tensor], result: Any
    ) -> Any:
        with hooks.unobserved():
            outputs = list({id(each): each for each in [*tensors_in(result), *written] if is_plain(each)}.values())
            args = [self.value(each) for each in inputs if is_plain(each)]
            node = Node(Op(place.op, None), args, [self.value(each, is_new=True) for each in outputs])
            kept = list(map(read, outputs))
        self._add(node, Note(place, list(map(sampled, kept)), kept, reason, turn=self._turn(place.op)))
        return result

    def note_if_unwritten(self, tensor: torch.Tensor, place: Place) -> None:
        """Memory that was only allocated."""
        with hooks.unobserved():
            if self.value(tensor).buffer in self._unwritten:
                reason = (
                    "a kernel that PyTorch does not dispatch, like Triton's, has written this, and cannot be lifted"
                )
                whole = tensor.detach().as_strided((storage_length(tensor),), (1,), 0)
                self._unlifted(replace(place, op="an unseen kernel"), reason, [], [], whole)

    def _keep_masks(self, tensors: Sequence[torch.Tensor], place: Place) -> None:
        """The shapes of later ops follow the real ones."""
        with hooks.unobserved():
            for mask in (
                each for each in tensors if each.dtype is torch.bool and self.value(each).buffer in self._computed
            ):
                if (value := self.value(mask)).view is not None and 0 not in value.view.strides:
                    self.notes[Node(Op.named("clone", np.copy), [value], [value])] = Note(place, kept=[read(mask)])

    def _note_no_computing(self, schema: Schema, tensors: list[torch.Tensor], result: Any, place: Place) -> None:
        values = list(map(self.value, tensors_in(result)))
        if schema.base in ALLOCATIONS:
            self._unwritten.update(each.buffer for each in values)
        elif schema.base == "lift_fresh":
            self.imported.update(each.buffer for each in values)
        elif not values:
            self.used.update(self.value(each).buffer for each in tensors)
            self._note_number(result)
        for value in values:
            self.views.setdefault(value, place)

    def _note(self, schema: Schema, arguments: dict[str, Any], result: Any, place: Place) -> None:
        entry, tensors = self.entries.pop(), list(schema.output_tensors(arguments, result).values())
        self._note_number(result)
        first, note = (
            next(tensors_in(arguments), None),
            Note(
                place,
                parameters=schema.positional,
                overwrites=schema.base in OVERWRITES and schema.written == ("self",),
            ),
        )
        takes_floats = first is not None and first.is_floating_point() and bool(tensors)
        if takes_floats and schema.base in PICKS and not tensors[-1].is_floating_point():
            note = self._decided(schema, arguments, tensors, note)
        elif (
            takes_floats
            and schema.base in ROUNDED_TO_INTEGERS
            and not (tensors[0].is_floating_point() or tensors[0].is_complex())
        ):
            note = replace(note, kept=[read(tensors[0])])
        elif schema.base == "copy" and all(map(_is_raw_memory, tensors_in(arguments))):  # as in a deepcopy
            note = replace(note, copies_memory=True)
            self._overwritten.pop(self.value(tensors[0]).buffer, None)
        elif first is not None and schema.base in COPIES and not first.is_complex():
            note = replace(
                note,
                rearranges=first.is_floating_point() == tensors[0].is_floating_point()
                and (takes_floats or first.dtype == tensors[0].dtype),
            )
        samples = {
            self.value(each): _sampled(each) for each in tensors if each.is_floating_point() or each.is_complex()
        }
        if first is None and "dtype" in schema.defaults and "dtype" not in schema.positional and tensors:
            entry.kwargs["dtype"] = tensors[0].dtype  # or the lifted one would be made in the default dtype
        for at, node in enumerate(nodes_of(entry)):
            own = replace(note, samples=[samples.get(each) if each else None for each in node.outputs])
            if entry.drawn and not at:
                own = replace(own, kept=list(map(read, entry.drawn.values())), refusal=DRAWS, is_drawn=True)
            self._add(node, own, (entry, at))

    def _decided(self, schema: Schema, arguments: dict[str, Any], tensors: list[torch.Tensor], note: Note) -> Note:
        source, chosen = next(tensors_in(arguments)), tensors[-1]
        options = {name: each for name, each in arguments.items() if name in HOW_IT_PICKS}
        options |= {"dim": dim % max(source.ndim, 1)} if (dim := arguments.get("dim")) is not None else {}
        turn = self._turn(schema.base, tuple(source.shape), tuple(chosen.shape), repr(options))
        axis, scores = arguments.get("dim") if len(tensors) > 1 else None, _sampled(source)
        leader = self._leader.get(turn)
        is_led = leader is not None and leader.has_scores_like(scores)
        if leader is not None and is_led:
            chosen.copy_(to_tensor(np.asarray(leader.kept[-1])))
        if is_led and axis is not None and source.ndim:
            along = chosen if chosen.ndim == source.ndim else chosen.unsqueeze(axis)
            tensors[0].copy_(source.gather(axis, along).reshape(tensors[0].shape))
        kept = [*[None] * (len(tensors) - 1), read(chosen)]
        return replace(note, kept=kept, turn=turn, axis=axis, scores=scores, is_led=is_led)


class _UnusualResultError(Exception):
    def __init__(self, result: Any, reason: str) -> None:
        self.result, self.reason = result, reason


def is_plain(tensor: torch.Tensor) -> bool:
    try:
        return is_dense(tensor) and not tensor.is_meta and bool(numpy_dtype(tensor.dtype).itemsize)
    except NoJudgement:
        return False


def _is_raw_memory(tensor: torch.Tensor) -> bool:
    return tensor.dtype is torch.uint8 and tensor.shape == (storage_length(tensor),)


def _of_unusual_tensors(schema: Schema) -> str:
    return f"{schema.name} works on quantized, sparse, nested or packed tensors, which cannot be lifted"


def _refusal(schema: Schema, arguments: dict[str, Any], tensors: Sequence[torch.Tensor]) -> str | None:
    if not all(map(is_plain, tensors)):
        return _of_unusual_tensors(schema)
    if schema.is_collective:
        return f"{schema.name} depends on other processes, and cannot be lifted"
    if schema.namespace not in ("aten", "prims", "prim", "profiler") and registered_reference(schema) is None:
        return f"{schema.name} cannot be lifted without a reference: see ulprit.register_reference"
    if schema.draws(arguments) and ("dropout_p" in arguments or "dropout" in arguments):
        return DRAWS
    return None


def _sampled(tensor: torch.Tensor) -> Array:
    if tensor.is_cpu or not tensor.ndim or not tensor.numel():
        return sampled(read(tensor, keep=False))
    return sampled(
        read(tensor[tuple(torch.from_numpy(each).to(tensor.device) for each in places(tuple(tensor.shape)))])
    )
