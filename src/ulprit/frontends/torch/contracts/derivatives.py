"""Puts autograd's formula for an op to the test, on private copies of the inputs that the op received."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ulprit.containment.quiet import Silenced
from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.calls.snapshots import Snapshot
from ulprit.frontends.torch.graphs.fallback import in_float64
from ulprit.frontends.torch.graphs.registered import registered_reference
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.host_state import STANDARD
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.tensors import is_dense, read, tensors_in, to_tensor
from ulprit.judging.derivative import (
    FINEST_STEP,
    SMOOTH,
    Arrays,
    Differentiable,
    Direction,
    tamed,
    without_ties,
    wrong_derivative,
)
from ulprit.judging.judge import Judge
from ulprit.numerics.formats import Array, format_of, is_float, widen
from ulprit.verdicts import Problem, Verdict

MOST_ELEMENTS = 2**22  # chosen: a test runs the op six times in float64 on the host
FLOAT64_PRECISION = 2.0**-16  # chosen: some float64 kernels hold their constants and scales in float32


def _hermitian(v: Array, arguments: dict[str, Any]) -> Array:
    return np.asarray(v + np.conj(np.swapaxes(v, -1, -2)))


def _mirrored(matrix: Array) -> Array:
    return _hermitian(np.tril(matrix) - np.triu(np.tril(matrix)) / 2, {})


def _triangular(v: Array, arguments: dict[str, Any]) -> Array:
    """A Cholesky factor has a real diagonal."""
    return np.asarray((np.triu(v, 1) if arguments["upper"] else np.tril(v, -1)) + v.real * np.eye(v.shape[-1]))


def _normalised(v: Array, arguments: dict[str, Any]) -> Array:
    return np.asarray(v - np.sum(np.exp(widen(arguments["log_probs"].values)) * v, -1, keepdims=True))


# Arguments whose derivative is defined only along part of their space.
DOMAINS: dict[tuple[str, str], Callable[[Array, dict[str, Any]], Array]] = {
    ("cholesky", "self"): _hermitian,
    ("linalg_cholesky_ex", "self"): _hermitian,
    ("_linalg_eigh", "A"): _hermitian,
    ("linalg_pinv", "self"): lambda v, arguments: _hermitian(v, arguments) if arguments["hermitian"] else v,
    ("cholesky_solve", "input2"): _triangular,
    ("cholesky_inverse", "self"): _triangular,
    ("_ctc_loss", "log_probs"): _normalised,
}


def _thin_svd(u: torch.Tensor, s: torch.Tensor, vh: torch.Tensor) -> list[torch.Tensor]:
    """The vectors that complete a full basis are arbitrary, and their gradients are documented to be ignored."""
    return [u[..., : s.shape[-1]], s, vh[..., : s.shape[-1], :]] if u.numel() else [s]


# Factorisations that fix their vectors only up to a sign: the output whose columns they are, and one whose rows follow.
FREE_SIGNS = {"_linalg_eigh": (1, None), "linalg_eig": (1, None), "_linalg_svd": (0, 2), "linalg_qr": (0, 1)}


def _with_signs_of(here: list[torch.Tensor], moved: list[torch.Tensor], columns: int, rows: int | None) -> None:
    """A step may flip a vector. Its zeros would hide that, and give the slope's negative."""
    if columns < len(here) and here[columns].numel():
        signs = torch.where((here[columns].conj() * moved[columns]).sum(-2, keepdim=True).real < 0, -1, 1)
        moved[columns] = moved[columns] * signs
        if rows is not None:
            moved[rows] = moved[rows] * signs.mT


# The middle one of three tied values has the same slope on both sides, so that kink would go unnoticed.
ORDER_STATISTICS = frozenset({"sort", "topk", "kthvalue", "median", "nanmedian", "mode"})
STAIRS = frozenset({"floor", "ceil", "round", "trunc", "floor_divide", "nextafter"})
SAWS = frozenset({"frac", "fmod", "remainder"})
PICK_ONE_DUPLICATE = frozenset(
    {"scatter", "index_put", "_index_put_impl", "put", "index_copy", "max_unpool2d", "max_unpool3d"}
)


def _departs_on_purpose(observation: Observation) -> bool:
    """Whether the op is documented to give something other than its derivative. Rules cover those kernels."""
    arguments = observation.arguments
    has_padding = arguments.get("padding_idx", -1) not in (-1, None)
    if observation.schema.base in PICK_ONE_DUPLICATE:  # unspecified where indices repeat
        return True
    return bool(has_padding or arguments.get("scale_grad_by_freq") or "fake_quant" in observation.schema.base)


def _is_outside_its_domain(observation: Observation) -> bool:
    """Inputs that the op accepts, but that its documentation and so its derivative rule out."""
    base, first = observation.schema.base, next(iter(observation.before.values()))
    if base == "_ctc_loss":
        return bool(np.any(np.abs(np.exp(widen(first.values)).sum(-1) - 1) > FLOAT64_PRECISION))
    if base in ("linalg_householder_product", "ormqr"):  # geqrf's reflectors have no element above one
        return bool(np.any(np.abs(np.tril(widen(first.values), -1)) > 1))
    if base == "polar":
        return bool(np.any(first.values < 0))
    return base in ("hardshrink", "softshrink") and observation.arguments["lambd"] == 0  # a kink of no width


def _has_steps_too_fine_to_see(observation: Observation) -> bool:
    """Seen from afar, a staircase is a slope and a saw is flat. The derivatives of stairs are conventions anyway."""
    base = observation.schema.base
    if base not in SAWS:
        return base in STAIRS or observation.arguments.get("rounding_mode") is not None
    x, period = (
        np.abs(widen(each.values) if isinstance(each, Snapshot) else each)
        for each in (observation.before["self"], observation.before.get("other", 1))
    )
    return bool(np.any((x * FINEST_STEP > period * SMOOTH) & (period > 0)))


class DerivativeTests:
    """Tests each formula once for each kind of call: the types, options, broadcasting, and zeros or signs."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Problem | None] = {}

    def problem(self, observation: Observation, direction: Direction, every_input: bool) -> Problem | None:
        """Inputs count as differentiated if they require a gradient, or all of them with `every_input`."""
        schema = observation.schema
        reference = registered_reference(schema)
        if not (observation.is_repeatable or reference) or schema.each_tensor or schema.buffers:
            return None
        snapshots = _named_snapshots(observation.before)
        names = [
            name
            for name, each in snapshots.items()
            if is_float(each.values) and each.values.size and (every_input or each.tensor.requires_grad)
        ]
        if (
            not names
            or sum(each.values.size for each in snapshots.values()) > MOST_ELEMENTS
            or _departs_on_purpose(observation)
            or _is_outside_its_domain(observation)
            or _has_steps_too_fine_to_see(observation)
        ):
            return None
        key = observation.op, direction, tuple(names), _kind_of(list(observation.before.values()))
        if key not in self._known:
            experiment = _Experiment(observation, {name: snapshots[name] for name in names}, reference)
            self._known[key] = hooks.in_clean_thread(partial(experiment.run, direction))
        return self._known[key]


def _has_a_faulty_kernel(work: Callable[[], object]) -> bool:
    """Then the formula is not to blame, and that kernel is reported if the program runs it."""
    judge = Judge()
    verdicts: set[Verdict] = set()

    def judged(op: Any, types: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = describe_op(op)
        if schema.rule is None or not schema.computes or not all(map(is_dense, tensors_in([args, kwargs]))):
            return op(*args, **kwargs)
        observation = Observation(op, args, kwargs, STANDARD)
        result = op(*args, **kwargs)
        with suppress(NoJudgement):
            observation.finish(result)
            verdicts.update(judge.of_call(call, schema.rule).verdict for call in observation.calls())
        return result

    with hooks.Mode(judged).pushed():
        work()
    return Verdict.BUG in verdicts


def _named_snapshots(before: dict[str, Any]) -> dict[str, Snapshot]:
    named = {name: value for name, value in before.items() if isinstance(value, Snapshot)}
    for name, value in before.items():
        if isinstance(value, list):
            named.update({f"{name}[{at}]": item for at, item in enumerate(value) if isinstance(item, Snapshot)})
    return named


def _kind_of(value: Any) -> object:
    if isinstance(value, list):
        return tuple(map(_kind_of, value))
    if isinstance(value, Snapshot):
        values = value.values
        signs = ((values == 0).any(), (values.real < 0).any()) if values.size else ()
        return values.dtype, tuple(size == 1 for size in values.shape), signs
    if isinstance(value, float) or (isinstance(value, int) and abs(value) > 8):
        return value in (0, 1), value < 0
    return value if isinstance(value, Hashable) else None


class _Experiment:
    """ATen's formulas are the same on every device, and run on the CPU in float64.

    A custom op runs on its own device and in its own type, and its slope is that of its reference.
    """

    def __init__(
        self, observation: Observation, inputs: dict[str, Snapshot], reference: Callable[..., Any] | None
    ) -> None:
        self._observation, self._inputs, self._reference = observation, inputs, reference
        self._point = {name: widen(each.values) for name, each in inputs.items()}
        if observation.schema.base in ORDER_STATISTICS:
            self._point = {name: without_ties(values) for name, values in self._point.items()}
        if observation.schema.base == "linalg_pinv" and observation.arguments["hermitian"] and "self" in inputs:
            # The kernel reads one triangle, but the formula relies on the promise that the other mirrors it.
            self._point["self"] = _mirrored(self._point["self"])
        for name, values in self._point.items():  # likewise, a factor's other triangle is taken to be zero
            if DOMAINS.get((observation.schema.base, name)) is _triangular:
                self._point[name] = _triangular(values, observation.before)
        self._differentiable: list[int] = []

    def run(self, direction: Direction) -> Problem | None:
        precision = FLOAT64_PRECISION
        if self._reference is not None:
            formats = [format_of(each.values.dtype) for each in self._inputs.values()]
            precision = max(precision, *(each.u**0.5 for each in formats if each))
        formula = self._backward if direction is Direction.BACKWARD else self._forward
        is_finite = all(np.isfinite(each.values).all() for each in _named_snapshots(self._observation.before).values())

        def test() -> Problem | None:
            function = Differentiable(self._point, self._evaluate, formula, self._within_domain, precision, is_finite)
            return wrong_derivative(function, direction)

        try:
            with Silenced():
                outputs = self._call(self._leaves(requires_grad=True))
                if self._observation.schema.base.endswith("_ex") and outputs[-1].any():
                    return None  # `info` says that the factorisation failed
                self._differentiable = [at for at, each in enumerate(outputs) if each.requires_grad]
                if (problem := test()) is None:
                    return None
                self._point = {name: tamed(values) for name, values in self._point.items()}
                return problem if test() and not _has_a_faulty_kernel(test) else None
        except (
            RuntimeError,
            ValueError,
        ):  # no float64 kernel on the CPU, no such derivative, or a step left the domain
            return None

    def _within_domain(self, name: str, v: Array) -> Array:
        restrict = DOMAINS.get((self._observation.schema.base, name))
        return v if restrict is None else restrict(v, self._observation.before)

    def _like_input(self, name: str, values: Array) -> torch.Tensor:
        own = self._inputs[name].tensor
        return to_tensor(values) if self._reference is None else to_tensor(values).to(own.dtype).to(own.device)

    def _leaves(self, requires_grad: bool) -> dict[str, torch.Tensor]:
        return {
            name: self._like_input(name, values).requires_grad_(requires_grad) for name, values in self._point.items()
        }

    def _call(
        self, tensors: dict[str, torch.Tensor], reference: Callable[..., Any] | None = None
    ) -> list[torch.Tensor]:
        as_observed = self._reference is not None and reference is None

        def argument(name: str, value: Any) -> Any:
            if name in tensors:
                return tensors[name].clone()  # the op may work in place
            if as_observed:
                return to_tensor(value.values).to(value.tensor.device) if isinstance(value, Snapshot) else value
            return in_float64(value)

        args, kwargs = self._observation.as_passed(
            {
                name: [argument(f"{name}[{at}]", item) for at, item in enumerate(value)]
                if isinstance(value, list)
                else argument(name, value)
                for name, value in self._observation.before.items()
            }
        )
        outputs = list(tensors_in((reference or self._observation.op)(*args, **kwargs)))
        return _thin_svd(*outputs) if self._observation.schema.base == "_linalg_svd" else outputs

    def _chosen(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [outputs[at] for at in self._differentiable]

    def _evaluate(self, point: Arrays) -> list[Array]:
        outputs = self._call({name: to_tensor(np.asarray(values)) for name, values in point.items()}, self._reference)
        if (free := FREE_SIGNS.get(self._observation.schema.base)) is not None:
            _with_signs_of(self._call(self._leaves(requires_grad=False)), outputs, *free)
        return [widen(read(each)) for each in self._chosen(outputs)]

    def _backward(self, direction: Arrays, weights: Sequence[Array]) -> list[Array]:
        leaves = self._leaves(requires_grad=True)
        outputs = self._chosen(self._call(leaves))
        cotangents = [to_tensor(w).to(each.dtype).to(each.device) for w, each in zip(weights, outputs, strict=True)]
        gradients = torch.autograd.grad(outputs, [leaves[name] for name in direction], cotangents, allow_unused=True)
        return [_inner(gradient, v) for gradient, v in zip(gradients, direction.values(), strict=True)]

    def _forward(self, direction: Arrays, weights: Sequence[Array]) -> list[Array]:
        duals = self._leaves(requires_grad=False)
        for name, v in direction.items():  # at the program's own level, since levels cannot nest
            duals[name] = forward_ad.make_dual(duals[name], self._like_input(name, v))
        tangents = [forward_ad.unpack_dual(each).tangent for each in self._chosen(self._call(duals))]
        return [_inner(tangent, w) for tangent, w in zip(tangents, weights, strict=True)]


def _inner(derivative: torch.Tensor | None, other: Array) -> Array:
    if derivative is None:
        return np.zeros(())
    values = widen(read(derivative if derivative.layout is torch.strided else derivative.to_dense()))
    return np.where(other == 0, 0.0, (np.conj(values) * other).real)
