"""One op seen before and after it ran: the Call for the judge, and any broken memory contract."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from ulprit.containment.quiet import Silenced
from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.probes import AttentionProber
from ulprit.frontends.torch.calls.snapshots import Snapshot, Surroundings, rebuild, snapshots_in
from ulprit.frontends.torch.runtime import backends, devices, hooks, switches
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.host_state import HostState
from ulprit.frontends.torch.runtime.random_state import RandomState, can_replay
from ulprit.frontends.torch.runtime.schema import ADDRESSES_STORAGE, OPAQUE_BUFFERS, describe_op
from ulprit.frontends.torch.runtime.tensors import (
    Layout,
    is_addressable,
    map_tensors,
    numpy_dtype,
    read,
    read_when_needed,
    tensors_in,
)
from ulprit.frontends.torch.runtime.transparency.calls import call_with_own_warnings
from ulprit.frontends.torch.runtime.transparency.keys import LAZY_DEVICES
from ulprit.judging import contract
from ulprit.numerics.bits import same_bits
from ulprit.numerics.formats import Array
from ulprit.rules.attention import masks
from ulprit.rules.call import Call, Output, distinct, is_array
from ulprit.verdicts import Kind, Problem


@dataclass(frozen=True)
class _Slot:
    """One result or written argument: a tensor, a number, None, or a list of those."""

    name: str
    value: Any
    before: Any = None


class Observation:
    """Make it before the op runs, and call `finish` afterwards. Both read tensors, so run them unobserved.

    `sources` are arrays from which tensors have been filled, by the tensors' ids. `state` is the generators' before
    the op ran, where that is played back.
    """

    def __init__(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        host: HostState,
        sources: dict[int, Any] | None = None,
        state: RandomState | None = None,
    ) -> None:
        self.op, self.schema, self._host = op, describe_op(op), host
        self.passed = len(args), list(kwargs)
        self.arguments = self.schema.bind(args, kwargs)
        taken: dict[int, Snapshot] = {}

        def snapshot(tensor: torch.Tensor) -> Snapshot:
            if id(tensor) not in taken:
                taken[id(tensor)] = Snapshot.take(tensor, (sources or {}).get(id(tensor)))
            return taken[id(tensor)]

        self.before = map_tensors(snapshot, self.arguments)
        self._written = [each for name in self.schema.written for each in snapshots_in(self.before[name])]
        self.surroundings = [
            surroundings
            for name in self.schema.written
            for each in snapshots_in(self.before[name])
            if (surroundings := Surroundings.take(name, each, self._written)) is not None
        ]
        self._slots: list[_Slot] = []
        self._state, self._prober, self._mask, self._is_a_replay = None, None, None, state is not None
        form = masks.form_with_dropout(self.schema.rule) if self.arguments.get("dropout_p") else None
        if form is not None and can_replay(self.arguments):
            self._state = state or RandomState(self.arguments)
            self._prober = AttentionProber(op, form, self.before, host, self._state)
            self._mask = masks.Mask(self._prober)

    def _require_the_same_draws(self, result: Any) -> None:
        if self._prober is not None:
            self._prober.require_the_same_draws(self._dtypes[0], result)

    def finish(self, result: Any) -> None:
        if not self._is_a_replay:
            self._require_the_same_draws(result)
        if self.arguments.get("non_blocking"):
            devices.wait_for([*tensors_in(self.arguments), *tensors_in(result)])
        if "output_mask" in self.arguments and not all(map(is_addressable, tensors_in(result))):
            # A lazy device returns tensors for the gradients that are not asked for, and cannot compute those.
            asked = zip_longest(result, self.arguments["output_mask"], fillvalue=True)
            result = tuple(each if is_asked else None for each, is_asked in asked)
        backends.materialise(tensors_in(result))  # together, as one op has made them
        self._slots = [
            _Slot(
                name,
                map_tensors(read_when_needed, value),
                self.before[name] if name in self.schema.written else None,
            )
            for name, value in self.schema.outputs(self.arguments, result)
        ]

    def read_only_inputs(self) -> Iterator[tuple[str, Snapshot]]:
        seen = set(map(id, self._written))
        for name, value in self.before.items():
            for each in snapshots_in(value):
                if id(each) not in seen and not any(each.overlaps(written) for written in self._written):
                    seen.add(id(each))
                    yield name, each

    def inputs(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, each.tensor) for name, each in self.read_only_inputs())

    @property
    def has_resized_an_argument(self) -> bool:
        return any(Layout.of(each.tensor) != each.layout for each in self._written)

    @property
    def has_finite_inputs(self) -> bool:
        return all(np.isfinite(distinct(each.values)).all() for _, each in self.read_only_inputs())

    def broken_contracts(self) -> Iterator[Problem]:
        for name, each in self.read_only_inputs():
            if self._is_about_to_be_replaced(name):
                continue
            now = read(each.tensor, keep=False)
            if now.shape == each.values.shape and not _are_the_same(now, each.values):
                yield from filter(None, [contract.mutated_input(name, each.values, now)])
        yield from filter(None, (surroundings.stray_write() for surroundings in self.surroundings))

    def _is_about_to_be_replaced(self, name: str) -> bool:
        """A lazy device runs `copy_` as `copy`, and puts the result in place of `self`."""
        is_lazy = any(each.device.type in LAZY_DEVICES for each in tensors_in(self.arguments))
        return is_lazy and name in self.schema.unread and not hooks.is_called_by_name()

    def sharing(self) -> list[str]:
        """Sentences on which arguments share memory, which is often what sets a fault off."""
        named = [(name, each) for name, value in self.before.items() if isinstance(value, Snapshot) for each in [value]]
        return [
            f"{first} and {second} share memory"
            for position, (first, one) in enumerate(named)
            for second, other in named[position + 1 :]
            if one.overlaps(other)
        ]

    def calls(self) -> list[Call]:
        """One call, or one for each tensor of a foreach or fused op."""
        inputs = {name: _plain(value) for name, value in self.before.items() if name not in self.schema.buffers}
        if self.schema.base in ADDRESSES_STORAGE:
            inputs["self_layout"] = self.before["self"].layout.strides, self.before["self"].layout.offset
        if not self.schema.each_tensor:
            inputs.update({} if self._mask is None else {masks.OPTION: self._mask})
            call = self._call(inputs, [output for slot in self._slots for output in _outputs(slot)])
            return [replace(call, signature=self._signature(), rerun=self.rerun if self.may_rerun else None)]
        if isinstance(inputs.get("scalars"), np.ndarray):
            inputs["scalars"] = inputs["scalars"].tolist()
        return [
            self._call(
                {name: item_of(value, position) for name, value in inputs.items()},
                [
                    output
                    for slot in self._slots
                    for output in _outputs(
                        _Slot(
                            f"{slot.name}[{position}]",
                            item_of(slot.value, position),
                            item_of(slot.before, position),
                        )
                    )
                ],
            )
            for position in range(len(next(value for value in inputs.values() if isinstance(value, list))))
        ]

    def _call(self, inputs: dict[str, Any], outputs: list[Output]) -> Call:
        args = tuple(inputs.pop(name) for name in self.schema.positional)
        on_host = all(tensor.device.type == "cpu" for tensor in tensors_in(self.arguments))
        return Call(
            self.schema.name,
            args,
            tuple(outputs),
            inputs,
            rounding_mode=self._host.rounding if on_host else None,
        )

    def _signature(self) -> Hashable:
        if self.schema.rule is None or self.schema.rule.witness is None:
            return None
        return self.op, _shape_of(list(self.before.values())), switches.kernel_selection(), self._mask is None

    @property
    def is_repeatable(self) -> bool:
        """Whether running it again has no effect that the program could notice."""
        draws = self.schema.draws(self.arguments)
        return self.schema.namespace == "aten" and not draws

    @property
    def may_rerun(self) -> bool:
        """Also where it draws, if those draws are played back."""
        return self.is_repeatable or self._state is not None

    def rerun(self, args: Sequence[Any], *, same_memory: bool = True) -> Call:
        return self.repeated(dict(zip(self.schema.positional, args, strict=True)), same_memory).calls()[0]

    def repeated(self, values: dict[str, Any], same_memory: bool = True) -> Observation:
        """The op run once more on private tensors, with other values for some arguments."""
        try:
            arguments = rebuild(self.before, values, same_memory)
            args, kwargs = self.as_passed(arguments)
            sources = {id(arguments[at]): values[at] for at in values}
            again = Observation(self.op, args, kwargs, self._host, sources, self._state)
            if self._mask is not None and again._dtypes == self._dtypes:  # the same kernel makes the same draws
                again._mask = self._mask
            if self._has_opaque_buffer and again._dtypes != self._dtypes:
                raise NoJudgement("its workspace fits no other dtype", Kind.INCONCLUSIVE)
            with self._host.restored(), self._state.replayed() if self._state else nullcontext(), Silenced():
                result = call_with_own_warnings(self.op, args, kwargs)
                again._require_the_same_draws(result)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:  # the ways in which a kernel refuses
            reason = f"it could not be run again for a closer look: {str(error).partition(chr(10))[0]}"
            raise NoJudgement(reason, Kind.INCONCLUSIVE) from error
        again.finish(result)
        return again

    @property
    def _has_opaque_buffer(self) -> bool:
        buffers = tensors_in([self.arguments.get(name) for name in OPAQUE_BUFFERS])
        return any(each.numel() and not each.is_floating_point() for each in buffers)

    @property
    def _dtypes(self) -> list[torch.dtype]:
        return [each.dtype for each in tensors_in(self.arguments)]

    def as_passed(self, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Arguments by name, put back into the positions in which the program passed its own."""
        count, keywords = self.passed
        return [arguments[name] for name in self.schema.positional[:count]], {
            name: arguments[name] for name in keywords
        }


def _are_the_same(first: Array, second: Array) -> bool:
    """Expanded arrays are compared once."""
    pair = distinct(first), distinct(second)
    return same_bits(*pair) if pair[0].shape == pair[1].shape else same_bits(first, second)


def _plain(value: Any) -> Any:
    """An argument as rules take it."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, Snapshot):
        return value.values
    return numpy_dtype(value) if isinstance(value, torch.dtype) else value


def item_of(value: Any, position: int) -> Any:
    return (value[position] if value else None) if isinstance(value, list) else value


def _outputs(slot: _Slot) -> Iterator[Output]:
    if isinstance(slot.value, list):
        for position, item in enumerate(slot.value):
            yield from _outputs(_Slot(f"{slot.name}[{position}]", item, item_of(slot.before, position)))
        return
    value: Array | None = slot.value if slot.value is None or is_array(slot.value) else np.asarray(slot.value)
    before = _plain(slot.before)
    yield Output(
        slot.name, value, before if before is not None and value is not None and before.shape == value.shape else None
    )


def _shape_of(value: Any) -> object:
    """What of an argument can steer a kernel's choice of path, leaving out what changes with every step."""
    if isinstance(value, list):
        return tuple(map(_shape_of, value))
    if isinstance(value, Snapshot):
        return (
            value.tensor.device,
            value.values.dtype,
            value.layout.shape,
            value.layout.strides,
            value.layout.offset % 16,
        )
    return type(value) if isinstance(value, float | complex) or not isinstance(value, Hashable) else value
