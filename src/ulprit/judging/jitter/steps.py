"""One node of a graph in float64, with the errors of one made-up run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.graph import Node, Op, values_in
from ulprit.judging.jitter import lu
from ulprit.numerics.ball import Ball, Radius, distance
from ulprit.numerics.formats import FLOAT32, Array, Format, are_small_integers, is_float, widen
from ulprit.numerics.noise import Noise, Sharing
from ulprit.rules import traits
from ulprit.rules.call import Call, Output, arrays_in, map_arrays
from ulprit.rules.maps import EXACT, MAPS, MOVED, in_float64
from ulprit.rules.rule import Property
from ulprit.verdicts import Kind


@dataclass
class _Known:
    """What a rule has said of each output, by position. It has said nothing of an op's hidden steps."""

    radii: dict[int, Radius | None] = field(default_factory=dict)  # None for an exact output, and for scratch memory
    needs_the_rule: bool = False  # there is no kernel, or it disagrees


class Step:
    """The true run takes each value from the op's rule, and so trusts no kernel.

    The other runs reuse its radii and run the kernel, unless the node is in a loop or is evaluated only once.
    A node without outputs has no dtypes of its own, as in a NumPy reference.

    One that `scales_bits` shifts or scales numbers that were made of bits, as uniform draws are. If its format holds
    all of its results, it has no error: any sampler that is to give the same draws has to take the same steps.
    """

    def __init__(
        self, node: Node, remembers: bool = False, feeds_a_gradient: bool = False, scales_bits: bool = False
    ) -> None:
        assert isinstance(node.op, Op)
        self._node, self._op, self._name, self._rule = node, node.op, node.op.name, node.op.rule
        self._remembers, self._feeds_a_gradient = remembers, feeds_a_gradient
        self._scales_bits = scales_bits
        self._formats = [None if each is None else each.format for each in node.outputs]
        self._gives_floats = (
            any(self._formats) if node.outputs else self._name not in traits.COMPARISONS | traits.PLACES
        )
        self._known, self._known_under, self._is_hidden = _Known(), None, self._rule is None and self._gives_floats
        self._is_exact = self._rule in (EXACT, MOVED)

    def __call__(
        self, args: Sequence[Any], options: dict[str, Any], noise: Noise, variant: Hashable = None
    ) -> list[Any]:
        """`variant` is whatever else than the noise's model the radii depend on."""
        noise.nominal, noise.name = self._nominal, self._name
        args, options = self._varied(list(args), options, noise)
        if noise.changes_inputs and self._name in traits.ACTIVATIONS and np.asarray(args[0]).dtype == np.float64:
            noise.activating(np.asarray(args[0]))
        disturbed = self._disturbed(args, noise)
        results, known = self._results(disturbed, options, noise, variant)
        if self._name in traits.VALUES_AND_PLACES and disturbed[0] is not args[0]:
            # A nudge that breaks ties must not reach a later comparison with these values.
            plain = self._results(args, options, noise, variant)[0]
            results = [own if is_float(own) else other for own, other in zip(plain, results, strict=True)]
        for at, result in enumerate(results):
            if is_float(result) and known.radii.get(at, 0.0) is not None and self._is_wanted(at):
                noise.nominal = self._formats[at] if self._formats else None
                if self._name in traits.FREE_SIGNS and result.ndim == args[0].ndim:
                    result = noise.free_sign(result, self._name in traits.FREE_ROWS and at == len(results) - 1)
                radius, wide = known.radii.get(at), widen(result)
                if radius is not None:
                    results[at] = noise.step(wide, radius, self._sharing(wide, args))
                elif self._name == traits.LU:
                    results[at] = lu.jittered(wide, noise)
                else:
                    results[at] = noise.hidden_result(wide)
        return results

    def _is_wanted(self, position: int) -> bool:
        return not self._formats or self._formats[position] is not None

    @cached_property
    def _nominal(self) -> Format | None:
        read = [each.format for each in values_in(self._node.args)]
        return min(
            filter(None, self._formats if any(self._formats) else read), key=lambda each: each.bits, default=None
        )

    def _sharing(self, result: Array, args: list[Any]) -> Sharing:
        if self._has_rows:
            return Sharing.ROWS
        witness = self._rule and self._rule.witness
        return Sharing.SCAN if witness and not witness.matrix_unit and np.size(args[0]) == result.size else Sharing.NONE

    @cached_property
    def _has_rows(self) -> bool:
        """Like a softmax or a norm, whose elements share the errors of inner steps."""
        return self._rule is not None and not (self._rule.elementwise or self._rule.witness or self._rule in MAPS)

    def _varied(self, args: list[Any], options: dict[str, Any], noise: Noise) -> tuple[list[Any], dict[str, Any]]:
        """Inputs of steps that jump, and in some runs of all."""
        if self._op.has_two_ways:
            options = {**options, "function": _going(options["function"], noise.gain if noise.is_amplified else 0.0)}
        if not self._gives_floats:
            args = [noise.threshold(each) if type(each) is float else each for each in args]
        if self._name in traits.EQUALITIES:
            pairs = zip(args, noise.equated(*map(np.asarray, args)), strict=True)
            return [new if isinstance(old, np.ndarray) else old for old, new in pairs], options
        gives_steps = not (self._gives_floats or self._name in traits.PLACES or traits.is_steady(self._name))
        if gives_steps or self._name in traits.JUMPING or options.get("rounding_mode"):
            return [noise.at_an_edge(each) if isinstance(each, np.ndarray) else each for each in args], options
        if not (noise.changes_inputs and self._gives_floats):
            return args, options
        if self._is_exact:  # a maximum's constant may still be stored in a narrower format
            return [noise.scalar(each) if type(each) is float else each for each in args], options
        has_steps = self._rule is None or self._has_rows or traits.is_attention(self._name)
        if has_steps and args and isinstance(args[0], np.ndarray):
            args[0] = noise.entering(args[0])

        def varied(argument: Any) -> Any:
            return noise.constant(noise.scalar(argument)) if type(argument) is float else argument

        return list(map(varied, args)), {name: varied(each) for name, each in options.items()}

    def _disturbed(self, args: list[Any], noise: Noise) -> list[Any]:
        """Inputs, for steps whose errors show only through those: ties, cut operands, or no rule at all."""
        rule, count = self._rule, sum(each is not None for each in self._node.outputs)
        if self._name == traits.LU and self._is_hidden and not noise.is_true:
            packed, _, order = self._by_the_kernel(args, {"function": _going(self._op.options["function"], 0.0)})
            return [lu.disturbed(args[0], packed, order, noise)]
        if self._is_hidden:
            change = noise.hidden_input
        elif self._name in traits.PLACES:
            return self._untied(args, noise)
        elif noise.is_true or rule is None:
            return args
        elif rule.witness is not None and rule.witness.matrix_unit and noise.model.operands:
            change = noise.operand
        elif rule.accepts_several_answers and 0 < sum(map(bool, self._formats)) < count:
            return self._untied(args, noise)
        else:
            return args
        return list(map_arrays(change, args))

    def _untied(self, args: list[Any], noise: Noise) -> list[Any]:
        """A later key breaks an earlier one's ties. A hand-written kernel need not be as stable as its reference."""
        earlier = len(list(arrays_in(args))) - 1 if self._name == "argsort" else 0
        defined = len(args) if self._op.first_wins and noise.model.is_compiled else earlier
        return [map_arrays(noise.ordered if at < defined else noise.untied, each) for at, each in enumerate(args)]

    def _results(
        self, args: list[Any], options: dict[str, Any], noise: Noise, variant: Hashable
    ) -> tuple[list[Any], _Known]:
        if not noise.is_true and self._known_under == (noise.model, variant):
            if self._known.needs_the_rule:
                return self._by_the_rule(args, options, noise)
            return self._by_the_kernel(args, options), self._known
        results, known = self._by_the_rule(args, options, noise)
        if noise.is_true and self._remembers:
            floats = [at for at, each in enumerate(self._formats) if each]
            self._known, self._known_under = known, (noise.model, variant)  # type: ignore[assignment]
            self._is_hidden = any(at not in known.radii for at in floats)
            self._is_exact = all(known.radii.get(at, 0.0) is None for at in floats)
        return results, known

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, IndexError, np.linalg.LinAlgError) as error:
            reason = f"{self._name} fails in the reference's float64 run: {str(error).partition(chr(10))[0][:200]}"
            raise NoJudgement(reason, Kind.INCONCLUSIVE) from error

    def _by_the_kernel(self, args: list[Any], options: dict[str, Any]) -> list[Any]:
        if self._op.kernel is None:
            raise NoJudgement(f"its op {self._name} has no reference")
        with self._refusing():
            result = self._op.kernel(*args, **options)
        results = result if isinstance(result, list | tuple) else [result]
        return [np.asarray(each) if isinstance(each, np.generic) else each for each in results]

    def _by_the_rule(self, args: list[Any], options: dict[str, Any], noise: Noise) -> tuple[list[Any], _Known]:
        rule, got = self._rule, None
        if rule is None:
            return self._by_the_kernel(args, options), _Known()
        if rule not in MAPS:  # those call their kernel themselves
            with suppress(NoJudgement):  # as for an accelerator's own op
                got = self._by_the_kernel(args, options)
        known = _Known(needs_the_rule=got is None and rule not in MAPS)
        results = got or [
            each and in_float64(np.zeros(each.shape, each.dtype)) for each in self._node.outputs if known.needs_the_rule
        ]
        with suppress(*[NoJudgement] * (got is not None)):
            expectations = self._expectations(args, options, results, noise)
            results = results or [None] * len(expectations)
            for at, expected in enumerate(expectations[: len(results)]):
                if expected is None or (got is not None and not np.size(got[at] if got[at] is not None else ())):
                    known.radii[at] = None
                    continue
                value = np.asarray(expected.value if isinstance(expected, Ball) else expected)
                radius = expected.radius if isinstance(expected, Ball) else 0.0
                if got is not None:
                    own = np.asarray(got[at])
                    value = np.where(np.isinf(radius), own, value) if np.isinf(np.max(radius)) else value
                    known.needs_the_rule |= bool(np.any(distance(widen(own), widen(value)) > radius))
                known.radii[at] = self._radius(at, value, radius + self._further_error(args, value, noise), noise)
                results[at] = value if results[at] is None else value.astype(results[at].dtype, copy=False)
        return results, known

    def _expectations(
        self, args: list[Any], options: dict[str, Any], got: list[Any], noise: Noise
    ) -> list[Ball | Array | None]:
        assert self._rule is not None
        witness = self._rule.witness
        # A bias is added to a finished product, and other addends are a sum's first term.
        terms = (*witness.factors, *(() if witness.matrix_unit else witness.addends)) if witness else ()
        factors = [args[at] for at in terms if at < len(args)]
        # Attention's weights are no integers, whatever its inputs are.
        on_integers = not traits.is_attention(self._name) and are_small_integers(list(filter(is_float, factors)))
        call = Call(self._name, tuple(args), tuple(Output("", each) for each in got), options)
        with noise.arithmetic(on_integers).applied(), self._refusing():
            return [each for each in self._rule.expect(call) if not isinstance(each, Property)]

    def _further_error(self, args: list[Any], value: Array, noise: Noise) -> Radius:
        if self._name == traits.SOFTMAX_BACKWARD:
            return _from_a_saved_output(args, noise)
        if self._name in traits.SOFTMAXES and self._feeds_a_gradient:
            return _from_recomputed_scores(args[0], value, noise)
        return 0.0

    def _radius(self, position: int, value: Array, radius: Radius, noise: Noise) -> Radius | None:
        """A cast is exact in float64, and so is a constant, but neither is in the dtype that the step really has."""
        own = self._formats[position] if self._formats else None
        if self._scales_bits and noise.stored.holds(widen(value)).all():
            return None
        if np.any(radius):
            saves_memory = own and own.bits <= FLOAT32.bits and np.max(radius) <= FLOAT32.largest
            return np.asarray(radius, np.float32) if saves_memory else radius
        sources = [each.format for each in self._node.inputs if each.format]
        if own is None or (sources and all(each == own for each in sources)) or own.holds(widen(value)).all():
            return None
        return np.asarray(noise.arithmetic().step * np.nan_to_num(np.abs(value), posinf=0))


def _going(function: Callable[..., Any], way: float) -> Callable[..., Any]:
    return lambda *args: function(*args, way=way)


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
