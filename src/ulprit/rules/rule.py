"""What a rule is, and the table of rules. docs/adding-a-rule.md is the guide."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import Ball, ball
from ulprit.numerics.formats import Array
from ulprit.rules.call import Call
from ulprit.rules.parts import Split
from ulprit.verdicts import Word

# Options that say where and how a result is stored. A rule that ignores any other option is not used.
STORAGE_OPTIONS = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"})


@dataclass(frozen=True)
class Property:
    """Something computed from the outputs that must equal `expected`: a residual, a mean, a count."""

    name: str
    got: Array
    expected: Ball | Array


# For one output: a ball, an array that must be matched exactly, or None for scratch memory.
Expected: TypeAlias = "Ball | Array | Property | None"
Outputs: TypeAlias = "Sequence[Array]"


@dataclass(frozen=True)
class Witness:
    """Which positional arguments to replace so that every sum in the op is a sum of small integers.

    The first two are filled with ±1. All other arguments (indices, masks, sizes) stay as they are.
    """

    factors: tuple[int, ...]  # what is summed, or multiplied and summed
    addends: tuple[int, ...] = ()  # added once to each output, like a bias
    zeros: tuple[int, ...] = ()
    matrix_unit: bool = False  # the factors may be cut to TF32 or bfloat16
    transforms: bool = False  # Winograd or FFT kernels exist, and they are inexact even on integers


class Reference(Word):
    """Where expected values come from, in order of preference."""

    RULE = "rule"
    REGISTERED = "registered"
    DECOMPOSITION = "decomposition"
    REPLAY = "replay"
    FUNCTION = "function"  # what the user wrote, for fused code
    RANKS = "ranks"  # the notes of what the other ranks gave, for a collective


@dataclass(frozen=True)
class Rule:
    """An op's definition.

    `define` takes the op's positional arguments in order and its options by name. Parameters that are
    annotated `Ball`, or not at all, receive balls; the others get plain arrays and values. A keyword
    parameter `got` receives the outputs, for ops with more than one valid answer.
    """

    define: Callable[..., Any]
    witness: Witness | None = None
    elementwise: bool = False  # each output element depends only on the input elements broadcast to it
    each_tensor: bool = False  # the op takes lists of tensors, and `define` takes one of each
    reference: Reference = Reference.RULE
    splits: Callable[[Call], Sequence[Split]] | None = None
    adds_in_its_dtype: bool = field(default=False, compare=False)  # even in 16 bits, as XLA's sums may

    @cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.define).parameters)

    @cached_property
    def _wanting_balls(self) -> tuple[list[bool], dict[str, bool]]:
        """Which parameters receive balls: the positional ones, and all by name."""
        named = {name: _wants_ball(each) for name, each in self._parameters.items()}
        return [
            named[name] for name, each in self._parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD
        ], named

    @cached_property
    def uses_balls(self) -> bool:
        returned = str(inspect.signature(self.define).return_annotation)
        return "Ball" in returned or any(map(_wants_ball, self._parameters.values()))

    @property
    def accepts_several_answers(self) -> bool:
        return "got" in self._parameters

    def expect(self, call: Call) -> list[Expected]:
        """One expectation for each output in order, and any number of properties, under the current arithmetic."""
        positional, named = self._wanting_balls
        args = [_as_ball(value) if wanted else value for value, wanted in zip(call.args, positional, strict=False)]
        options = {}
        for name, value in call.options.items():
            if name in named:
                options[name] = _as_ball(value) if named[name] else value
            elif name not in STORAGE_OPTIONS and self.reference is Reference.RULE:
                raise NoJudgement(f"its rule does not cover the option {name}")
        if self.accepts_several_answers:
            options["got"] = [output.value for output in call.outputs]
        if self.adds_in_its_dtype:
            arithmetic().notes.sums_kept_in.add(arithmetic().storage)
        with replace(arithmetic(), adds_in_its_dtype=True).applied() if self.adds_in_its_dtype else nullcontext():
            result = self.define(*args, *call.args[len(args) :], **options)
        return list(result) if isinstance(result, tuple | list) else [result]


def _wants_ball(parameter: inspect.Parameter) -> bool:
    return parameter.annotation is parameter.empty or "Ball" in str(parameter.annotation)


def _as_ball(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_ball(item) for item in value]
    return ball(value) if isinstance(value, np.ndarray | int | float | complex) else value


RULES: dict[str, Rule] = {}
Definition = TypeVar("Definition", bound=Callable[..., Any])


def rule(
    *ops: str, witness: Witness | None = None, elementwise: bool = False, each_tensor: bool = False
) -> Callable[[Definition], Definition]:
    """Register a definition under ATen names: "add" for all overloads, or "max.dim" for one.

    In-place, `out=` and foreach forms share the rule of the plain op.
    """

    def register(define: Definition) -> Definition:
        for op in ops:
            if op in RULES:
                raise ValueError(f"two rules for {op}")
            RULES[op] = Rule(define, witness, elementwise, each_tensor)
        return define

    return register
