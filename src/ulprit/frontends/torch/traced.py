"""PyTorch's calls into the trace."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.frontends.torch.probed import Probed
from ulprit.frontends.torch.runtime import devices, switches
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.schema import Schema
from ulprit.frontends.torch.runtime.sites import calling_site, is_building_a_module
from ulprit.frontends.torch.runtime.tensors import (
    Layout,
    is_addressable,
    is_dense,
    map_tensors,
    read,
    storage_length,
    tensors_in,
)
from ulprit.numerics.formats import Array
from ulprit.report.findings import Where
from ulprit.report.ledger import Method
from ulprit.report.source_lines import where
from ulprit.session.trace.format import SEVERAL, Role
from ulprit.session.trace.writer import Seen, Traced, Writer

DECISIONS = frozenset({"argmax", "argmin", "topk", "kthvalue"})
COPIES = frozenset({"_to_copy", "clone", "copy", "lift_fresh_copy"})
WITHOUT_BEARING = frozenset({"device", "pin_memory", "layout", "memory_format", "non_blocking", "generator"})
# By a part of the op's name: how many of its first outputs are defined. The others are partly scratch.
DEFINED_OUTPUTS = {
    "attention": 1,
    "ctc_loss": 1,
    "embedding_bag": 1,
    "log_sigmoid": 1,
    "rrelu": 1,
    "rnn": 3,
    "batch_norm": 3,
}

SELECTIONS = frozenset({"select", "slice", "diagonal", "narrow", "unfold"})
REORDERINGS = frozenset({"t", "transpose", "permute"})
MOST_UNREAD = 16  # chosen: of one storage. Earlier ones count as never read


@dataclass(frozen=True)
class _Written:
    writer: Writer
    call: int
    layout: Layout
    fingerprint: int | None


@dataclass(frozen=True)
class _Reordering:
    writer: Writer
    where: Where
    indices: str
    before: tuple[int, ...]  # the strides of what was reordered


_writers: weakref.WeakKeyDictionary[torch.UntypedStorage, _Written] = weakref.WeakKeyDictionary()
# Reorderings of a storage that no call has read since. One that reads it shows the order in its input's hash.
_unread: weakref.WeakKeyDictionary[torch.UntypedStorage, list[_Reordering]] = weakref.WeakKeyDictionary()
_where = lru_cache(maxsize=2**14)(where)


def _role(schema: Schema | None, arguments: dict[str, Any]) -> Role:
    if schema is None:
        return Role.FUSED
    if schema.draws(arguments):
        return Role.DRAW if schema.base == "multinomial" else Role.RANDOM
    if schema.base in DECISIONS or (schema.base in ("max", "min") and len(schema.returns) == 2):
        return Role.DECISION
    return Role.ELEMENTWISE if schema.rule is not None and schema.rule.elementwise else Role.OTHER


def _values(tensor: torch.Tensor) -> Array:
    with suppress(NoJudgement):
        return read(tensor, keep=False)
    return np.zeros(0)


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    return tensor.untyped_storage() if is_dense(tensor) and is_addressable(tensor) else None


def _seen(writer: Writer, tensor: torch.Tensor) -> Seen:
    storage = _storage(tensor)
    seen, written = writer.see(_values(tensor)), None if storage is None else _writers.get(storage)
    if written is None or written.writer is not writer:
        return seen
    was_changed_unseen = written.layout == Layout.of(tensor) and written.fingerprint not in (None, seen.fingerprint[0])
    return seen if was_changed_unseen else replace(seen, writer=written.call)


def note_view(schema: Schema, args: Sequence[Any]) -> None:
    """A program may print or save a part of a result, or its transpose, with no further op."""
    if (writer := Writer.current) is None or writer.is_paused:
        return
    storage = _storage(args[0]) if schema.base in REORDERINGS else None
    if schema.base in SELECTIONS or storage is not None:
        place, indices = _where(calling_site().line, writer.root), repr(args[1:])
        writer.note_selection(place, indices)
        if storage is not None:
            _unread.setdefault(storage, []).append(_Reordering(writer, place, indices, args[0].stride()))


def _pass_on_reorderings(arguments: dict[str, Any], copy: torch.Tensor | None) -> None:
    """Copies are not compared, so their results take over what their inputs had waiting."""
    waiting = []
    for tensor in tensors_in(arguments):
        if (storage := _storage(tensor)) is not None and storage in _unread:
            waiting += [each for each in _unread[storage] if each.before != tensor.stride()]
            _unread[storage] = [each for each in _unread[storage] if each.before == tensor.stride()][-MOST_UNREAD:]
    if copy is None:
        for each in waiting:
            each.writer.note_selection(each.where, each.indices, times=-1)
    elif waiting and (storage := _storage(copy)) is not None:
        _unread.setdefault(storage, []).extend(replace(each, before=()) for each in waiting)


def _generator_state(event: OpEvent) -> bytes:
    generator = event.arguments.get("generator")
    module = torch if event.device.type == "cpu" else getattr(torch, event.device.type, None)
    if generator is None and not hasattr(module, "get_rng_state"):
        return b""
    state = generator.get_state() if generator is not None else module.get_rng_state()  # type: ignore[union-attr]
    return read(state).tobytes()


def _views(arguments: dict[str, Any]) -> bytes:
    """Views are not traced, so this is all that tells a result from its transpose or one slice from another."""
    return repr([(each.storage_offset(), each.stride()) for each in tensors_in(arguments) if is_dense(each)]).encode()


def _outputs(schema: Schema | None, event: OpEvent, result: Any) -> list[torch.Tensor]:
    if schema is None:
        return list(tensors_in(result))
    outputs = list(schema.output_tensors(event.arguments, result).values())
    defined = (
        count for part, count in DEFINED_OUTPUTS.items() if part in schema.base and "backward" not in schema.base
    )
    return outputs[::-1] if _role(schema, event.arguments) is Role.DECISION else outputs[: next(defined, None)]


def _writes_a_part(schema: Schema, outputs: list[torch.Tensor]) -> bool:
    """Of an earlier result. No later call could tell what such a copy has brought in from what was there."""
    return bool(schema.written) and any(
        (storage := _storage(each)) is not None and storage in _writers and each.numel() < storage_length(each)
        for each in outputs
    )


@contextmanager
def _paused(writer: Writer, is_wanted: bool) -> Iterator[None]:
    """Whether a compiled graph's library calls are seen depends on the check, so none of them is traced."""
    writer.is_paused = is_wanted
    try:
        yield
    finally:
        writer.is_paused = False


def traced(
    run: Callable[[], Any], schema: Schema | None, event: OpEvent, settle: Callable[[], None], code: str = ""
) -> Any:
    """A compiled graph has `code` and no `schema`. Calls that cannot be read when they return are left out."""
    writer = Writer.current
    if writer is None or writer.is_paused or (schema and schema.is_collective) or devices.is_capturing(event.device):
        return run()
    guard = partial(guarded, lambda failure: writer.give_up(failure.problems[0].summary))
    role = _role(schema, event.arguments)
    unread = {*schema.unread, *["self"] * schema.base.endswith("_like")} if schema else set()
    with guard():
        arguments = {name: each for name, each in event.arguments.items() if name not in unread | WITHOUT_BEARING}
        inputs = [_seen(writer, each) for each in tensors_in(arguments)]
        generator = _generator_state(event) if role in (Role.RANDOM, Role.DRAW) else _views(arguments)
    with _paused(writer, schema is None):
        result = run()
    if Writer.current is not writer:
        return result
    with guard():
        settle()
        outputs = _outputs(schema, event, result)
        devices.wait_for(outputs)
        device = str(devices.device_of(outputs, event.device))
        with event.host.restored():
            writer.note_device(device, partial(Probed, device))
        call = Traced(
            event.op,
            device,
            _where(event.site.line, writer.root),
            event.site.module_path(),
            role,
            inputs,
            list(map(_values, outputs)),
            event.judgement,
            {
                "threads": torch.get_num_threads(),
                "rounding_mode": event.host.rounding or "nearest",
                "flushes_subnormals": event.host.flushes,
                **switches.read_all(),
            },
            repr(list(map_tensors(lambda _: None, arguments).values())) + code,
            generator,
            schema is not None and schema.base in COPIES and not _writes_a_part(schema, outputs),
            is_building_a_module(),
            event.method in (Method.CHECKSUM, Method.REPEAT, Method.EAGER),
        )
        number, fingerprints = writer.add(call)
        _pass_on_reorderings(arguments, outputs[0] if call.may_copy and outputs else None)
        for tensor, fingerprint in zip(outputs, fingerprints, strict=True):
            if (storage := _storage(tensor)) is not None:
                is_partial = storage in _writers and tensor.numel() < storage_length(tensor)
                written = _Written(writer, SEVERAL if is_partial else number, Layout.of(tensor), fingerprint)
                if is_partial and call.is_initial:  # a padding row does not hide where a weight has come from
                    written = replace(_writers[storage], fingerprint=None)
                _writers[storage] = written
        if schema is not None and schema.written:
            _note_updates(writer, number, schema, arguments, inputs, outputs)
    return result


def _note_updates(
    writer: Writer,
    call: int,
    schema: Schema,
    arguments: dict[str, Any],
    inputs: list[Seen],
    outputs: list[torch.Tensor],
) -> None:
    """What a call has changed beside its traced results, like running statistics, is no new data to later ones."""
    written = {id(each) for name in schema.written for each in tensors_in(arguments.get(name))}
    written -= set(map(id, outputs))
    for tensor, before in zip(tensors_in(arguments), inputs, strict=True):
        storage = _storage(tensor) if id(tensor) in written else None
        if storage is not None and (after := writer.see(_values(tensor)).fingerprint[0]) != before.fingerprint[0]:
            is_partial = tensor.numel() < storage_length(tensor)
            _writers[storage] = _Written(writer, SEVERAL if is_partial else call, Layout.of(tensor), after)
