"""An observed call as the subject of a diagnosis."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from ulprit.diagnosis.experiments import Misfit, Subject
from ulprit.diagnosis.trial import DeviceName, Operand, Trial, TypeName, anchor_of, row_major, with_limits
from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.calls.snapshots import ALIGNMENT, GUARD_ELEMENTS, LONGEST_WATCHED_RUN, Snapshot
from ulprit.frontends.torch.experiments import settings
from ulprit.frontends.torch.runtime.schema import OPAQUE_BUFFERS
from ulprit.frontends.torch.runtime.tensors import dtype_name, storage_length
from ulprit.numerics.formats import Array
from ulprit.verdicts import Kind, Problem, Verdict

LARGEST_OFFSET = 2**22  # chosen: a larger one keeps only its alignment


@dataclass(frozen=True)
class Constant:
    """An argument that is one of PyTorch's named constants, like torch.channels_last."""

    name: str


def capture(observation: Observation, problem: Problem, device: torch.device, seconds: float) -> Subject:
    """Raises NoJudgement for a call that cannot be described."""
    schema, measure = observation.schema, problem.measure
    misfit = Misfit.of(measure) if measure is not None else Misfit.without_measure()
    names = [*schema.positional[: observation.passed[0]], *observation.passed[1]]
    capturing = _Capturing(observation, str(device), problem, misfit)
    arguments = tuple((name, capturing.described(name, observation.before[name])) for name in names)
    trial, rule = _rebased(Trial(arguments, observation.passed[0], str(device))), schema.rule
    trial = trial if rule and rule.elementwise else with_limits(trial, capturing.values)
    is_derivative = problem.kind is Kind.WRONG_GRADIENT
    witness = rule and rule.witness

    def named(positions: tuple[int, ...]) -> list[str]:
        return [schema.positional[at] for at in positions if at < len(schema.positional)]

    return Subject(
        trial.on_host().widened() if is_derivative else trial,
        capturing.values,
        seconds,
        None if problem.is_on_witness else misfit,
        factors=named(witness.factors) if witness and not is_derivative else [],
        addends=named((*witness.addends, *witness.zeros)) if witness else [],
        settings=[] if is_derivative else settings.variable_settings(device),
        # Only the stream of the call's own device is restored afterwards.
        other_devices=[] if is_derivative or not observation.is_repeatable else settings.sister_devices(device),
        defaults={name: _plain(schema.defaults[name]) for name in names if name in schema.optional},
        is_wrong_result=problem.kind is Kind.WRONG_RESULT,
        is_random=not observation.is_repeatable,
        is_elementwise=bool(rule and rule.elementwise),
        is_imprecise=problem.verdict is Verdict.IMPRECISE,
        is_derivative=is_derivative,
        has_linked_inputs="backward" in schema.base,
        dislikes_ties=bool(rule and rule.accepts_several_answers),
    )


def has_opaque_buffer(trial: Trial) -> bool:
    """Then the call is valid only with the very shapes and types for which its forward op laid that buffer out."""
    return any(each.name in OPAQUE_BUFFERS and each.size and not each.is_float for each in trial.operands)


class _Capturing:
    def __init__(self, observation: Observation, device: str, problem: Problem, misfit: Misfit) -> None:
        self._written, self._device, self._kind = observation.schema.written, device, problem.kind
        self._worst = (problem.measure.shape, misfit.index) if problem.measure is not None else ((), ())
        self._seen: list[tuple[Snapshot, Operand]] = []
        self.values: dict[str, Array] = {}

    def described(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(self.described(f"{name}[{at}]", item) for at, item in enumerate(value))
        if isinstance(value, Snapshot):
            return self._operand(name, value)
        if isinstance(value, torch.dtype):
            return TypeName(dtype_name(value))
        if isinstance(value, torch.device):
            is_own = value.type == torch.device(self._device).type and value.index in (
                None,
                torch.device(self._device).index,
            )
            return DeviceName(None if is_own else str(value))
        if isinstance(value, torch.layout | torch.memory_format):
            return Constant(str(value))
        if value is None or isinstance(value, torch.Generator):  # the program's stream must not advance
            return None
        if type(value) in (bool, int, float, complex, str):
            return value
        raise NoJudgement(f"its argument {name} cannot be rebuilt")

    def _operand(self, name: str, snapshot: Snapshot) -> Operand:
        layout, tensor = snapshot.layout, snapshot.tensor
        dtype, is_written = dtype_name(tensor.dtype), name.partition("[")[0] in self._written
        sharing = (each for other, each in self._seen if snapshot.overlaps(other) and each.dtype == dtype)
        is_thin = layout.is_thin(snapshot.values.size) and layout.length > LONGEST_WATCHED_RUN
        keeps_layout = snapshot.storage is not None and not is_thin
        # Memory after an output is there for a stray write to land in.
        has_margin = is_written and keeps_layout and self._kind is Kind.STRAY_WRITE
        operand = Operand(
            name,
            layout.shape,
            dtype,
            memory=next((each.memory for each in sharing if keeps_layout), name),
            pattern=(layout.shape, layout.strides)
            if keeps_layout and layout.strides != row_major(layout.shape)
            else None,
            offset=layout.offset if keeps_layout else 0,
            margin=min(max(storage_length(tensor) - layout.end, ALIGNMENT), GUARD_ELEMENTS) if has_margin else 0,
            device=None if str(tensor.device) == self._device else str(tensor.device),
            is_conjugate=tensor.is_conj(),
            is_written=is_written,
            anchor=anchor_of(layout.shape, *self._worst),
        )
        self._seen.append((snapshot, operand))
        self.values[name] = snapshot.values
        return operand


def _rebased(trial: Trial) -> Trial:
    def rebase(leaf: Any) -> Any:
        if not isinstance(leaf, Operand):
            return leaf
        start = min(each.offset for each in trial.memories[leaf.memory])
        return replace(leaf, offset=leaf.offset - start // ALIGNMENT * ALIGNMENT) if start > LARGEST_OFFSET else leaf

    return trial.mapped(rebase)


def _plain(default: Any) -> Any:
    return tuple(default) if isinstance(default, list) else default
