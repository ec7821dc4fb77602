"""A tape in float64 on the host. The true run takes each value from the op's rule, and so trusts no kernel."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.graphs.fallback import in_float64, wide_type
from ulprit.frontends.torch.graphs.tape import Place, Step, Tape
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.host_state import STANDARD
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.tensors import map_tensors, numpy_dtype, read
from ulprit.judging.jitter.noise import ACTIVATIONS, Model, Noise, Sharing
from ulprit.numerics.ball import Ball, Radius, distance
from ulprit.numerics.formats import FLOAT32, Array, Format, are_small_integers, format_of, is_float, widen
from ulprit.rules.rule import Property
from ulprit.verdicts import Kind

BYTES_PER_ELEMENT = 40  # of a tape: constants, radii, and the band's values and spreads
_SOFTMAX_BACKWARD = "_softmax_backward_data"
# Ops with floating-point results that jump. So does every op that makes integers or booleans of floating-point numbers.
_JUMPING = frozenset(
    {"floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "heaviside", "floor_divide", "fmod", "remainder"}
    | {"threshold", "hardshrink"}
    | {f"{each}_backward" for each in ("threshold", "hardtanh", "leaky_relu", "hardswish", "hardsigmoid", "elu")}
    | {f"{each}_backward" for each in ("hardshrink", "softshrink", "_prelu_kernel")}
)
_FREE_SIGNS = frozenset({"_linalg_svd", "_linalg_eigh", "linalg_eig", "linalg_qr"})
_PLACES = frozenset({"argmax", "argmin"})
# Their values are the same whichever of equal elements they name.
_VALUES_AND_PLACES = frozenset(
    {"max", "min", "sort", "topk", "kthvalue", "median", "nanmedian", "cummax", "cummin"}
    | {f"{each}_pool{rank}d" for each in ("adaptive_max", "fractional_max") for rank in (2, 3)}
    | {f"max_pool{rank}d_with_indices" for rank in (2, 3)}
)


@dataclass
class _Known:
    """What the true run has shown of a step. The others reuse its radii, and run the far quicker float64 kernel."""

    radii: dict[str, Radius | None] = field(default_factory=dict)  # None for an exact output
    needs_the_rule: bool = False  # there is no such kernel, or it disagrees


class Playback:
    """An `Evaluation` that returns what lies in `wanted` at the tape's end."""

    def __init__(self, tape: Tape, wanted: Sequence[Place | None]) -> None:
        self._tape, self._wanted = tape, wanted
        self._steps = _needed(tape.steps, wanted)
        self._last_use = {each.storage: at for at, step in enumerate(self._steps) for each in _places(step)}
        self._last_use.update({each.storage: -1 for each in wanted if each is not None})
        self._written = {each.storage for step in self._steps for each in step.outputs.values()}
        self._differentiates_a_softmax = any(describe_op(each.op).base == _SOFTMAX_BACKWARD for each in self._steps)
        self._constants: dict[int, torch.Tensor] = {}
        self._memory: dict[int, torch.Tensor] = {}
        self._noise = Noise(Model(), 0)
        self._known: dict[Model, list[_Known]] = {}

    def __call__(self, noise: Noise) -> list[Array | None]:
        self._memory, self._noise = {}, noise
        if noise.is_true:
            self._known = {noise.model: [_Known() for _ in self._steps]}
        with hooks.unobserved(), hooks.without_autocast(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for at, (step, known) in enumerate(zip(self._steps, self._known[noise.model], strict=True)):
                try:
                    self._play(step, known, noise)
                except (RuntimeError, IndexError) as error:
                    reason = f"{step.op} fails in the reference's float64 run: {str(error).partition(chr(10))[0][:200]}"
                    raise NoJudgement(reason, Kind.INCONCLUSIVE) from error
                for place in _places(step):
                    if self._last_use[place.storage] == at:
                        self._memory.pop(place.storage, None)
            return [None if each is None else read(self._tensor(each), keep=False) for each in self._wanted]

    def _tensor(self, place: Place) -> torch.Tensor:
        number, (size, dtype) = place.storage, self._tape.sizes[place.storage]
        if number not in self._memory and number in self._tape.constants:
            if number not in self._constants:
                self._constants[number] = _widened(self._tape.constants[number])
            constant = self._constants[number]
            constant = _changed(self._noise.given, constant) if self._noise.changes_inputs else constant
            self._memory[number] = constant.clone() if number in self._written else constant
        elif number not in self._memory:
            self._memory[number] = torch.zeros(size // dtype.itemsize, dtype=wide_type(dtype), device="cpu")
        flat = self._memory[number]
        if place.dtype != dtype:
            if _format(place.dtype) != _format(dtype):
                raise NoJudgement("it reads the bits of floating-point numbers", Kind.INCONCLUSIVE)
            flat = flat.view(wide_type(place.dtype))
        view = flat.as_strided(place.layout.shape, place.layout.strides, place.layout.offset)
        view = view.conj() if place.is_conj else view
        return hooks.negated_view(view) if place.is_neg else view

    def _filled(self, value: Any, tensor: Callable[[Place], torch.Tensor]) -> Any:
        if isinstance(value, list):
            return [self._filled(item, tensor) for item in value]
        if isinstance(value, dict):
            return {name: self._filled(item, tensor) for name, item in value.items() if name != "pin_memory"}
        return tensor(value) if isinstance(value, Place) else in_float64(value)

    def _play(self, step: Step, known: _Known, noise: Noise) -> None:
        args, kwargs = self._filled([step.args, step.kwargs], self._tensor)
        formats = {name: _format(place.dtype) for name, place in step.outputs.items()}
        read_formats = (_format(each.dtype) for each in _places_in(step.args))
        taking_part = filter(None, formats.values() if any(formats.values()) else read_formats)
        noise.nominal = min(taking_part, key=lambda each: each.bits, default=None)
        noise.name = describe_op(step.op).base
        if step.drawn:
            outputs = self._drawn(step, args, known, noise)
        else:
            if not any(formats.values()):
                args = [noise.threshold(each) if type(each) is float else each for each in args]
            args, kwargs = _varied(step, args, kwargs, known, noise)
            if noise.changes_inputs and noise.name in ACTIVATIONS and args[0].dtype == torch.float64:
                noise.activating(read(args[0], keep=False))
            disturbed = self._disturbed(step, args, known, noise)
            outputs = self._outputs(step, disturbed, kwargs, known, noise)
            if noise.name in _VALUES_AND_PLACES and disturbed[0] is not args[0]:
                # A nudge that breaks ties must not reach a later comparison with these values.
                plain = self._outputs(step, args, kwargs, known, noise)
                outputs.update({name: each for name, each in plain.items() if formats.get(name)})
        sharing = _sharing(step)
        for name, place in step.outputs.items():
            if name not in outputs or known.radii.get(name, 0.0) is _SCRATCH:
                if name in outputs and outputs[name].shape == place.layout.shape:
                    self._tensor(place).copy_(outputs[name])
                continue
            values = outputs[name]
            if noise.name in _FREE_SIGNS and values.ndim == args[0].ndim:
                are_rows = "eig" not in noise.name and name == list(outputs)[-1]  # Vh, or R
                values = _changed(partial(noise.free_sign, are_rows=are_rows), values)
            if formats[name] is not None and known.radii.get(name, 0.0) is not None:
                noise.nominal, array = formats[name], widen(read(values, keep=False))
                radius = known.radii.get(name)
                array = noise.hidden_result(array) if radius is None else noise.step(array, radius, sharing)
                values = values if noise.is_true else torch.from_numpy(np.array(array, copy=not array.flags.writeable))
            self._tensor(place).copy_(values)

    def _outputs(
        self, step: Step, args: list[Any], kwargs: dict[str, Any], known: _Known, noise: Noise
    ) -> dict[str, torch.Tensor]:
        if noise.is_true or known.needs_the_rule:
            return self._by_the_rule(step, args, kwargs, known, noise)
        schema = describe_op(step.op)
        return schema.output_tensors(schema.bind(args, kwargs), step.op(*args, **kwargs))

    def _disturbed(self, step: Step, args: list[Any], known: _Known, noise: Noise) -> list[Any]:
        """Inputs, for steps whose errors show only through those: ties, cut operands, or no rule at all."""
        schema = describe_op(step.op)
        rule, floats = schema.rule, [name for name, place in step.outputs.items() if _format(place.dtype)]
        if noise.is_true or schema.written:
            return args
        if any(name not in known.radii for name in floats):
            change = noise.hidden_input
        elif rule is not None and rule.witness is not None and rule.witness.matrix_unit and noise.model.operands:
            change = noise.operand
        elif schema.base in _PLACES or (rule and rule.accepts_several_answers and 0 < len(floats) < len(step.outputs)):
            change = noise.untied
        else:
            return args
        changed: list[Any] = map_tensors(partial(_changed, change), args)
        return changed

    def _drawn(self, step: Step, args: list[Any], known: _Known, noise: Noise) -> dict[str, torch.Tensor]:
        outputs = {name: _widened(each) for name, each in step.drawn.items()}
        known.radii = dict.fromkeys(outputs)
        if describe_op(step.op).base == "native_dropout" and args[1] < 1 and args[2] is not False:
            result, mask = outputs
            outputs[result] = args[0] * outputs[mask] / (1 - args[1])
            known.radii[result] = 2 * noise.arithmetic().step * np.abs(read(outputs[result]))
        return outputs

    def _by_the_rule(
        self, step: Step, args: list[Any], kwargs: dict[str, Any], known: _Known, noise: Noise
    ) -> dict[str, torch.Tensor]:
        observation, has_run = Observation(step.op, args, kwargs, STANDARD), True
        rule = observation.schema.rule
        try:
            result = step.op(*args, **kwargs)
        except RuntimeError:  # an accelerator's own op
            if rule is None:
                raise
            result, has_run = self._filled(step.result, self._tensor), False
        observation.finish(result)
        outputs = observation.schema.output_tensors(observation.arguments, result)
        known.radii, known.needs_the_rule = {}, known.needs_the_rule or not has_run
        with suppress(*[NoJudgement] * has_run):
            for name, expected, got in _expectations(observation, noise):
                place = step.outputs.get(name)
                if place is None:
                    continue
                if expected is None:
                    known.radii[name] = _SCRATCH
                    continue
                value = np.asarray(expected.value if isinstance(expected, Ball) else expected)
                radius = expected.radius if isinstance(expected, Ball) else 0.0
                value = np.where(np.isinf(radius), got, value) if has_run and np.isinf(np.max(radius)) else value
                known.needs_the_rule |= bool(np.any(distance(widen(got), widen(value)) > radius))
                if observation.schema.base == _SOFTMAX_BACKWARD:
                    radius = radius + _from_a_saved_output(observation.calls()[0].args, noise)
                if observation.schema.base in ("_softmax", "_safe_softmax") and self._differentiates_a_softmax:
                    radius = radius + _from_recomputed_scores(observation.calls()[0].args[0], value, noise)
                known.radii[name] = _radius(step, place, value, radius, noise)
                outputs[name] = torch.from_numpy(np.array(value, got.dtype if not is_float(got) else None))
        return outputs


_SCRATCH = np.zeros(())


def _changed(change: Callable[[Array], Array], tensor: torch.Tensor) -> torch.Tensor:
    values = read(tensor, keep=False)
    return tensor if (changed := change(values)) is values else torch.from_numpy(np.array(changed))


def _sharing(step: Step) -> Sharing:
    schema = describe_op(step.op)
    if schema.rule is None or schema.rule.elementwise:
        return Sharing.NONE
    if schema.rule.witness is None:
        return Sharing.ROWS
    if schema.rule.witness.matrix_unit:
        return Sharing.NONE
    shapes = [each.layout.shape for each in _places_in([step.args[:1], step.outputs])]
    return Sharing.SCAN if shapes[:1] == shapes[1:2] else Sharing.NONE


def _varied(
    step: Step, args: list[Any], kwargs: dict[str, Any], known: _Known, noise: Noise
) -> tuple[list[Any], dict[str, Any]]:
    """Inputs of steps that jump, and in some runs of all. What the op writes has to stay the same tensor."""
    schema = describe_op(step.op)
    gives_floats = any(_format(each.dtype) for each in step.outputs.values())
    is_steady = (
        schema.base in _PLACES
        or schema.base == "isin"
        or schema.base.endswith("_like")
        or schema.base.startswith("new_")
    )
    jumps = schema.base in _JUMPING or kwargs.get("rounding_mode") or not (gives_floats or is_steady)
    written = {each.storage for each in step.outputs.values()}

    def changed(change: Callable[[Array], Array], at: int) -> Any:
        if not isinstance(step.args[at], Place):
            return args[at]
        result = _changed(change, args[at])
        return args[at].copy_(result) if step.args[at].storage in written else result

    if schema.base in ("eq", "ne") and not schema.written:
        return _equated(args, noise), kwargs
    if jumps:
        return [changed(noise.at_an_edge, at) for at in range(len(args))], kwargs
    if not (noise.changes_inputs and gives_floats) or all(known.radii.get(name, 0.0) is None for name in step.outputs):
        return args, kwargs
    has_steps = schema.rule is None or _sharing(step) is Sharing.ROWS or "attention" in schema.base
    if args and has_steps and not schema.written:
        args = [changed(noise.entering, 0), *args[1:]]

    def varied(argument: Any) -> Any:
        if isinstance(argument, list):  # a foreach op's scalars
            return [noise.scalar(each) if type(each) is float else each for each in argument]
        return noise.constant(noise.scalar(argument)) if type(argument) is float else argument

    return list(map(varied, args)), {name: varied(each) for name, each in kwargs.items()}


def _equated(args: list[Any], noise: Noise) -> list[Any]:
    old = [read(each, keep=False) if isinstance(each, torch.Tensor) else np.asarray(each) for each in args]
    return [
        torch.from_numpy(np.array(new)) if new is not was and isinstance(each, torch.Tensor) else each
        for each, was, new in zip(args, old, noise.equated(*old), strict=True)
    ]


def _expectations(observation: Observation, noise: Noise) -> Iterator[tuple[str, Ball | Array | None, Array]]:
    rule = observation.schema.rule
    for call in observation.calls() if rule is not None else ():
        assert rule is not None
        factors = [call.args[at] for at in rule.witness.factors if at < len(call.args)] if rule.witness else []
        # Attention's weights are no integers, whatever its inputs are.
        on_integers = "attention" not in observation.schema.base and are_small_integers(list(filter(is_float, factors)))
        with noise.arithmetic(on_integers).applied():
            expected = [each for each in rule.expect(call) if not isinstance(each, Property)]
        for output, each in zip(call.outputs, expected, strict=False):
            if output.value is not None and output.value.size:
                yield output.name, each, np.asarray(output.value)


def _from_a_saved_output(args: Sequence[Any], noise: Noise) -> Array:
    """Flash attention takes a row's D = Σp·dp as Σo·do, from its rounded output o.

    That sum may cancel where the first does not. Its terms are about as large as a typical row's D, so the radius of
    p·(dp − D) gains 4u·p·rms(D). It does not hold where D cancels in every row.
    """
    gradient, weights, axis = args[:3]
    totals = np.sum(gradient * weights, axis % max(weights.ndim, 1) if weights.ndim else None)
    return np.asarray(4 * noise.stored.u * weights * np.sqrt(np.mean(np.square(np.nan_to_num(totals)))))


def _from_recomputed_scores(scores: Array, weights: Array, noise: Noise) -> Array:
    """Flash attention's backward takes p as exp(s − lse), from scores that it computes anew.

    Their last roundings, and those of the saved lse, no longer cancel as they do within one softmax. With two on each
    side, in the accumulator's format, the radius of p gains 8u·|s|·p. It does not hold if the two passes add the
    terms of a score in different orders and those terms cancel.
    """
    return np.asarray(8 * noise.arithmetic().accumulator.u * np.nan_to_num(np.abs(scores), posinf=0) * weights)


def _radius(step: Step, place: Place, value: Array, radius: Radius, noise: Noise) -> Radius | None:
    """A cast is exact in float64, and so is a constant, but neither is in the dtype that the step really has."""
    own = _format(place.dtype)
    if own is None:
        return None
    if np.any(radius):
        return np.asarray(radius, np.float32) if own.bits <= FLOAT32.bits else radius
    sources = [_format(each.dtype) for each in _places_in([step.args, step.kwargs]) if each.dtype != torch.bool]
    if (sources and all(each == own for each in sources if each) and any(sources)) or own.holds(widen(value)).all():
        return None
    return np.asarray(noise.arithmetic().step * np.nan_to_num(np.abs(value), posinf=0))


def _format(dtype: torch.dtype) -> Format | None:
    return format_of(numpy_dtype(dtype))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    values = read(tensor, keep=False)
    return torch.from_numpy(np.array(values, numpy_dtype(wide_type(tensor.dtype))))


def _places_in(value: Any) -> Iterator[Place]:
    if isinstance(value, Place):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _places_in(item)


def _places(step: Step) -> list[Place]:
    return list(_places_in([step.args, step.kwargs, step.outputs]))


def _needed(steps: list[Step], wanted: Sequence[Place | None]) -> list[Step]:
    live, needed = {each.storage for each in wanted if each is not None}, []
    for step in reversed(steps):
        if any(each.storage in live for each in step.outputs.values()):
            needed.append(step)
            live.update(each.storage for each in _places(step))
    return needed[::-1]
