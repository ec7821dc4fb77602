"""A call against its rule, under one arithmetic."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ulprit.numerics.arithmetic import Arithmetic
from ulprit.numerics.ball import Ball
from ulprit.numerics.comparison import Comparison, measure
from ulprit.numerics.formats import Array
from ulprit.rules.call import Call, Output, arrays_in
from ulprit.rules.rule import Property, Rule


def expectations(call: Call, rule: Rule) -> Iterator[tuple[str, Array, Ball | Array, Output | None]]:
    """Under the current arithmetic: each name, what was got, what is expected, and the output unless of a property."""
    outputs = iter(call.outputs)
    for expected in rule.expect(call):
        if isinstance(expected, Property):
            yield expected.name, np.asarray(expected.got), expected.expected, None
        elif (output := next(outputs, None)) is not None and output.value is not None and expected is not None:
            yield output.name, output.value, expected, output


def compare(call: Call, rule: Rule, assumed: Arithmetic) -> Comparison:
    with assumed.applied():
        return Comparison(
            [
                measure(name, got, expected, None if output is None else output.before, output is None)
                for name, got, expected, output in expectations(call, rule)
            ]
        )


def true_outputs(call: Call, rule: Rule) -> Iterator[tuple[str, Array]]:
    """By name, each rounded to its own dtype."""
    with Arithmetic.sound(call.storage).applied():
        expectations = [each for each in rule.expect(call) if not isinstance(each, Property)]
        for output, expected in zip(call.outputs, expectations, strict=False):
            if output.value is None or expected is None:
                continue
            values = np.asarray(expected.value if isinstance(expected, Ball) else expected).astype(output.value.dtype)
            if isinstance(expected, Ball) and values.shape == output.value.shape:
                values = np.where(np.isinf(expected.radii), output.value, values)  # unspecified elements stay
            yield output.name, values


def elementwise_shape(call: Call, rule: Rule) -> tuple[int, ...] | None:
    """The shape that the inputs of an elementwise op broadcast to, if all outputs have it."""
    if not rule.elementwise:
        return None
    shape = np.broadcast_shapes(*(array.shape for array in arrays_in([call.args, list(call.options.values())])))
    arrays = [output.value for output in call.outputs if output.value is not None]
    return shape if all(array.shape == shape or array.ndim == 0 < len(arrays) - 1 for array in arrays) else None


def select(call: Call, shape: tuple[int, ...], index: tuple[Array | slice | int, ...]) -> Call:
    """Some elements of an elementwise call, as a call of their own."""
    return call.with_arrays(lambda array: np.broadcast_to(array, shape)[index] if array.ndim else array)
