"""References for ops without a rule: a registered function, a decomposition, or the op itself in float64."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.calls.snapshots import Snapshot
from ulprit.frontends.torch.graphs.registered import registered_reference
from ulprit.frontends.torch.graphs.tape import Tape
from ulprit.frontends.torch.graphs.translation import graph_of
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.random_state import keeping_streams
from ulprit.frontends.torch.runtime.tensors import tensors_in, to_tensor, wide_type
from ulprit.judging.jitter.estimate import Estimate
from ulprit.judging.jitter.evaluation import Jitter
from ulprit.numerics.formats import Array, is_float, widen
from ulprit.rules.rule import Reference, Rule


def stand_in_rule(observation: Observation) -> Rule:
    function, reference = _stand_in(observation)
    outputs = [output for call in observation.calls() for output in call.outputs]
    stated, replayed = (partial(_recorded, observation, each, reference) for each in (function, observation.op))
    return Estimate(reference, outputs, stated, replayed).rule


def _stand_in(observation: Observation) -> tuple[Callable[..., Any], Reference]:
    schema = observation.schema
    if schema.namespace not in ("aten", "prims"):
        if (function := registered_reference(schema)) is None:
            raise NoJudgement(
                "a custom op needs a reference: see ulprit.register_reference, or test it with ulprit.verify"
            )
        return function, Reference.REGISTERED
    if schema.is_random:
        raise NoJudgement("it draws random numbers and has no rule")
    if (decomposition := hooks.decomposition_of(observation.op)) is not None:
        return decomposition, Reference.DECOMPOSITION
    if _replay_would_be_the_same_call(observation):
        raise NoJudgement("it has no rule, and a float64 replay would be the very same kernel")
    return observation.op, Reference.REPLAY


def _recorded(observation: Observation, function: Callable[..., Any], reference: Reference) -> Jitter:
    schema, tape = observation.schema, Tape(stays_wide=True)
    arguments = {name: in_float64(value) for name, value in observation.before.items()}
    args, kwargs = observation.as_passed(arguments)
    try:
        with warnings.catch_warnings(), keeping_streams(), tape.recording():
            warnings.simplefilter("ignore")
            result = function(*args, **kwargs)
    except Exception as error:
        first_line = str(error).partition("\n")[0][:200]
        raise NoJudgement(f"its {reference} reference failed in float64: {first_line}") from error
    results = list(result) if isinstance(result, tuple | list) else [result] * len(schema.returns)
    returned = {argument for _, argument in schema.returns}
    results += [arguments[name] for name in schema.written if name not in returned]
    flat = [item for each in results for item in (each if isinstance(each, list | tuple) else [each])]
    return Jitter(graph_of(tape, [each if isinstance(each, torch.Tensor) else None for each in flat]))


def _replay_would_be_the_same_call(observation: Observation) -> bool:
    return not observation.sharing() and all(
        tensor.device.type == "cpu" and tensor.is_contiguous() and wide_type(tensor.dtype) == tensor.dtype
        for tensor in tensors_in(observation.arguments)
    )


def in_float64(observed: Any, change: Callable[[Array], Array] = np.asarray) -> Any:
    """An observed argument for a run on the CPU in float64, with `change` applied to floating-point values."""
    if isinstance(observed, list):
        return [in_float64(item, change) for item in observed]
    if isinstance(observed, Snapshot):
        return to_tensor(change(widen(observed.values)) if is_float(observed.values) else observed.values)
    if isinstance(observed, torch.dtype):
        return wide_type(observed)
    return torch.device("cpu") if isinstance(observed, torch.device) else observed
