"""Puts the right result in place of a wrong one, and restores memory that the op should have left alone.

Memory is written as it is read, in flat runs, so that the faulty kernel takes no part.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.checker import OF_MEMORY, judge_values
from ulprit.frontends.torch.graphs.fallback import in_float64, stand_in_rule
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.host_state import STANDARD
from ulprit.frontends.torch.runtime.tensors import Layout, is_addressable, read, read_run, to_tensor
from ulprit.judging.bounds.expectations import true_outputs
from ulprit.judging.judge import Judge
from ulprit.numerics.bits import same_bits
from ulprit.numerics.formats import Array
from ulprit.verdicts import Circumstance, Kind, Problem, Verdict

OF_FORMULAS = frozenset({Kind.WRONG_GRADIENT, Kind.UNINITIALIZED_READ})  # no one result is wrong


def healed(observation: Observation, result: Any, event: OpEvent) -> Any:
    """The result to hand to the program."""
    with guarded():
        event.judgement = replace(event.judgement, problems=tuple(map(_detached, event.judgement.problems)))
        result, event.healed = _heal(observation, result, event.judgement.problems)
    return result


def _detached(problem: Problem) -> Problem:
    """With a copy of the wrong values, which are about to be overwritten."""
    measure = problem.measure
    return problem if measure is None else replace(problem, measure=replace(measure, got=measure.got.copy()))


def _heal(observation: Observation, result: Any, problems: Sequence[Problem]) -> tuple[Any, set[Kind]]:
    """Also returns the kinds of problem that are gone."""
    kinds = {problem.kind for problem in problems if problem.is_a_fault and problem.culprit is None} - OF_FORMULAS
    if not kinds:
        return result, set()
    right = _right_outputs(observation, problems) if kinds - OF_MEMORY else {}
    result = _in_own_memory(result) if Kind.ALIASED_OUTPUT in kinds else result
    outputs = observation.schema.output_tensors(observation.arguments, result)
    for surroundings in observation.surroundings:
        if surroundings.stray_write() is not None:
            _write_run(surroundings.output.tensor, surroundings.start, surroundings.mended())
    for _, snapshot in observation.read_only_inputs():
        if not same_bits(read(snapshot.tensor, keep=False), snapshot.values):
            _write(snapshot.tensor, snapshot.values)
    fitting = {
        name: values for name, values in right.items() if name in outputs and outputs[name].shape == values.shape
    }
    for name, values in fitting.items():
        _write(outputs[name], values)
    holds = bool(right) and all(name in fitting and same_bits(read(outputs[name]), right[name]) for name in right)
    healed = kinds - OF_MEMORY - {Kind.WRONG_METADATA} if holds else set()
    remaining = [
        *observation.broken_contracts(),
        *(each for each in problems if each.circumstance is Circumstance.EARLIER_RESULT),
    ]
    return result, healed | (kinds & OF_MEMORY) - {problem.kind for problem in remaining}


def _right_outputs(observation: Observation, problems: Sequence[Problem]) -> dict[str, Array]:
    """From the rule. Where that only tests properties, from the CPU in float64, if that result passes the tests."""
    if observation.schema.is_random and not observation.is_repeatable:
        return {}
    if any(problem.measure is not None and problem.measure.is_property for problem in problems):
        return _replayed(observation)
    try:
        rule = observation.schema.rule or stand_in_rule(observation)
        return {name: values for call in observation.calls() for name, values in true_outputs(call, rule)}
    except NoJudgement:
        return {}


def _replayed(observation: Observation) -> dict[str, Array]:
    args, kwargs = observation.as_passed({name: in_float64(value) for name, value in observation.before.items()})
    again = Observation(observation.op, args, kwargs, STANDARD)
    try:
        again.finish(observation.op(*args, **kwargs))
    except RuntimeError:
        return {}
    if judge_values(again, Judge())[0].verdict not in (Verdict.EXACT, Verdict.ROUNDING):
        return {}
    pairs = zip(observation.calls()[0].outputs, again.calls()[0].outputs, strict=True)
    return {
        own.name: other.value.astype(own.value.dtype)
        for own, other in pairs
        if own.value is not None and other.value is not None
    }


def _in_own_memory(result: Any) -> Any:
    """One buffer cannot hold both the result and the input that it was taken from."""
    if isinstance(result, tuple):
        return _in_own_memory(result[0]), *result[1:]
    own = torch.empty_like(result)
    _write(own, read(result))
    return own


def _write(tensor: torch.Tensor, values: Array) -> None:
    if is_addressable(tensor) and not tensor.is_neg():
        layout = Layout.of(tensor)
        run = read_run(tensor, layout.offset, layout.end, keep=True).copy()
        layout.view(run, layout.offset)[...] = np.conj(values) if tensor.is_conj() else values
        _write_run(tensor, layout.offset, run)


def _write_run(tensor: torch.Tensor, start: int, run: Array) -> None:
    if tensor.device.type == "cpu":
        read_run(tensor, start, start + run.size, keep=False)[...] = run
    else:
        flat = tensor.as_strided((run.size,), (1,), start)
        (flat.conj() if flat.is_conj() else flat).copy_(to_tensor(run))
