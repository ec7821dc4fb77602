"""References for ops without a rule: a registered function, a decomposition, or the op itself in float64.

None of these knows its own error, so the allowance is estimated: the reference runs a few more times
with every intermediate result jittered by that step's allowance, and the spread is the band.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ulprit.errors import NoJudgement, UsageError
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.calls.snapshots import Snapshot
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.host_state import STANDARD
from ulprit.frontends.torch.runtime.schema import Schema, describe_op
from ulprit.frontends.torch.runtime.tensors import read, tensors_in, to_tensor
from ulprit.numerics.arithmetic import Arithmetic, Sums, arithmetic
from ulprit.numerics.ball import Ball, distance
from ulprit.numerics.formats import FLOAT64, Array, Format, is_float, widen
from ulprit.rules.rule import Expected, Property, Reference, Rule
from ulprit.verdicts import Kind

JITTERED_RUNS = 4
SPREADS = 4  # the band, in units of the largest deviation seen
DOUBTFUL_BANDS = 8  # a sum whose roundings all go one way can be this far outside the band
HIDDEN_ROUNDINGS = 8  # assumed inside an op that has no rule, at the size of its result

_REGISTERED: dict[str, Callable[..., Any]] = {}


def register(op: Any, reference: Callable[..., Any]) -> None:
    name = op if isinstance(op, str) else hooks.qualified_name(op)
    parts = (name or "").replace("::", ".").split(".")
    if len(parts) < 2 or not all(parts):
        raise UsageError(f"expected a custom op or a name like 'mylib::my_op', not {op!r}")
    if parts[0] == "aten":
        raise UsageError(f"{name} is one of PyTorch's own ops; references are registered for custom ops")
    if not callable(reference):
        raise UsageError(f"the reference for {name} must be a function, not {reference!r}")
    _REGISTERED[".".join(parts[:2])] = reference


def registered_reference(schema: Schema) -> Callable[..., Any] | None:
    return _REGISTERED.get(schema.name.rpartition(".")[0])


def stand_in_rule(observation: Observation) -> Rule:
    schema = observation.schema
    if schema.namespace not in ("aten", "prims"):
        function = registered_reference(schema)
        if function is None:
            raise NoJudgement(
                "a custom op needs a reference: see ulprit.register_reference, or test it with ulprit.verify"
            )
        return Rule(_Estimate(observation, function, Reference.REGISTERED).expect, reference=Reference.REGISTERED)
    if schema.is_random:
        raise NoJudgement("it draws random numbers and has no rule")
    decomposition = hooks.decomposition_of(observation.op)
    if decomposition is not None:
        return Rule(
            _Estimate(observation, decomposition, Reference.DECOMPOSITION).expect,
            reference=Reference.DECOMPOSITION,
        )
    if _replay_would_be_the_same_call(observation):
        raise NoJudgement("it has no rule, and a float64 replay would be the very same kernel")
    return Rule(_Estimate(observation, observation.op, Reference.REPLAY).expect, reference=Reference.REPLAY)


def _replay_would_be_the_same_call(observation: Observation) -> bool:
    return not observation.sharing() and all(
        tensor.device.type == "cpu" and tensor.is_contiguous() and wide_type(tensor.dtype) == tensor.dtype
        for tensor in tensors_in(observation.arguments)
    )


def wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def in_float64(observed: Any, change: Callable[[Array], Array] = np.asarray) -> Any:
    """An observed argument for a run on the CPU in float64, with `change` applied to floating-point values."""
    if isinstance(observed, list):
        return [in_float64(item, change) for item in observed]
    if isinstance(observed, Snapshot):
        return to_tensor(change(widen(observed.values)) if is_float(observed.values) else observed.values)
    if isinstance(observed, torch.dtype):
        return wide_type(observed)
    return torch.device("cpu") if isinstance(observed, torch.device) else observed


@dataclass
class _Estimate:
    observation: Observation
    function: Callable[..., Any]
    reference: Reference
    _random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    _bands: dict[Format, list[Ball | None]] = field(default_factory=dict)

    def expect(self, *args: Any) -> list[Ball | None]:
        current = arithmetic()
        if current.steps not in self._bands:
            self._bands[current.steps] = self._band()
        bands = self._bands[current.steps]
        if current.sums is Sums.WORST:
            return [None if band is None else self._beyond_doubt(band, current) for band in bands]
        return bands

    def _beyond_doubt(self, band: Ball, current: Arithmetic) -> Ball:
        """A registered reference states the intended formula, so its own spread says more than a decomposition's."""
        gross = _gross(band, current)
        if self.reference is Reference.REGISTERED:
            return Ball(band.value, np.minimum(gross.radius, DOUBTFUL_BANDS * band.radii))
        return gross

    def _band(self) -> list[Ball | None]:
        values = self._run(self.function, jitter=False)
        runs = [self._run(self.function, jitter=True) for _ in range(JITTERED_RUNS)]
        bands = [
            None if value is None else _spread(value, [run[position] for run in runs])
            for position, value in enumerate(values)
        ]
        if self.reference is Reference.REPLAY:
            return bands[:1]  # further outputs are often scratch, or differ by device
        if self.reference is Reference.DECOMPOSITION:
            return self._confirmed(bands)
        return bands

    def _confirmed(self, bands: list[Ball | None]) -> list[Ball | None]:
        """Decompositions have bugs too, so the float64 kernel has to agree."""
        confirmed = []
        for band, replayed in zip(bands, self._run(self.observation.op, jitter=False), strict=False):
            comparable = band is not None and replayed is not None and band.shape == replayed.shape
            if band is not None and replayed is not None and comparable:
                agreed = _gross(band, Arithmetic.sound(FLOAT64))
                if np.any(distance(agreed.value, widen(replayed)) > agreed.radius):
                    raise NoJudgement("its decomposition and its float64 kernel disagree", Kind.INCONCLUSIVE)
            confirmed.append(band if comparable else None)
        return confirmed

    def _run(self, function: Callable[..., Any], jitter: bool) -> list[Array | None]:
        schema = self.observation.schema
        # A replay has no intermediates, so its inputs are jittered, which shows the op's conditioning.
        change = self._jittered_input if jitter and self.reference is Reference.REPLAY else np.asarray
        arguments = {name: in_float64(value, change) for name, value in self.observation.before.items()}
        args, kwargs = self.observation.as_passed(arguments)
        mode = hooks.Mode(lambda op, types, args, kwargs: self._through_rules(op, args, kwargs, jitter))
        try:
            with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), hooks.observed_only_by(mode):
                warnings.simplefilter("ignore")
                result = function(*args, **kwargs)
        except Exception as error:
            first_line = str(error).partition("\n")[0][:200]
            raise NoJudgement(f"its {self.reference} reference failed in float64: {first_line}") from error
        results = list(result) if isinstance(result, tuple | list) else [result] * len(schema.returns)
        returned = {argument for _, argument in schema.returns}
        results += [arguments[name] for name in schema.written if name not in returned]
        flat = [item for each in results for item in (each if isinstance(each, list | tuple) else [each])]
        return [read(each) if isinstance(each, torch.Tensor) else None for each in flat]

    def _jittered_input(self, values: Array) -> Array:
        return self._jittered(Ball(values, arithmetic().step * np.abs(values)))

    def _jittered(self, ball: Ball) -> Array:
        radius = np.where(np.isfinite(ball.radii), ball.radii, 0.0)
        return np.asarray(ball.value + radius * self._random.uniform(-1, 1, ball.shape))

    def _through_rules(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], jitter: bool) -> Any:
        """Runs one op of the reference, then puts its rule's value in place of the kernel's."""
        schema = describe_op(op)
        if isinstance(kwargs.get("dtype"), torch.dtype):  # references often compute in `.float()`
            kwargs = {**kwargs, "dtype": wide_type(kwargs["dtype"])}
        if hooks.is_composite(op, "cpu"):
            with hooks.Mode(lambda op, types, args, kwargs: self._through_rules(op, args, kwargs, jitter)).pushed():
                return hooks.call_composite(op, args, kwargs)
        if not schema.computes or schema.each_tensor:
            return op(*args, **kwargs)
        inner = Observation(op, args, kwargs, STANDARD)
        result = op(*args, **kwargs)
        inner.finish(result)
        call = inner.calls()[0]
        expected: list[Expected] = [
            Ball(widen(each.value), HIDDEN_ROUNDINGS * arithmetic().step * _size(widen(each.value)))
            if each.value is not None
            else None
            for each in call.outputs
        ]
        if schema.rule is not None:
            with suppress(NoJudgement):
                expected = [each for each in schema.rule.expect(call) if not isinstance(each, Property)]
        for tensor, ball in zip(tensors_in(result), expected, strict=False):
            if isinstance(ball, Ball) and is_float(ball.value) and ball.shape == tensor.shape:
                tensor.copy_(to_tensor(self._jittered(ball) if jitter else ball.value))
        return result


def _spread(value: Array, runs: list[Array | None]) -> Ball:
    """Radius 4·max|run − value|, floored at its row's mean because a few runs underestimate some elements."""
    value = widen(value)
    gaps = [distance(widen(run), value) if run is not None and run.shape == value.shape else np.inf for run in runs]
    spread = np.max([np.broadcast_to(gap, value.shape) for gap in gaps], axis=0)
    if not is_float(value):
        return Ball(value).unbounded(spread > 0)  # ties
    if value.ndim and value.size:
        spread = np.maximum(spread, np.mean(np.where(np.isfinite(spread), spread, 0.0), axis=-1, keepdims=True))
    return Ball(value, SPREADS * spread)


def _gross(band: Ball, current: Arithmetic) -> Ball:
    """The band plus half of the format's digits, normwise: an error that no sound algorithm makes."""
    return band if band.is_integer else band.widened(math.sqrt(current.storage.u) * _size(band.value))


def _size(value: Array) -> Array:
    size = np.abs(value)
    finite = size[np.isfinite(size)]
    return np.asarray(size + (finite.mean() if finite.size else 0.0))
