"""What a probe has measured, as a trace and report.json store it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ulprit.session.device import Change
from ulprit.verdicts import Word


class RoundingMode(Word):
    NEAREST = "nearest"
    UPWARD = "upward"
    DOWNWARD = "downward"
    TOWARD_ZERO = "toward-zero"
    MIXED = "mixed"


@dataclass(frozen=True)
class Elementwise:
    rounding_mode: RoundingMode
    share_not_to_nearest: float
    share_flushed: float
    fma: list[str]  # the ops that round once


@dataclass(frozen=True)
class ProbedProduct:
    operand_bits: int
    accumulator_bits: int
    accumulator_rounding: RoundingMode | None
    fma: bool | None
    order: str | None
    digest: str


@dataclass(frozen=True)
class ProbedUnit:
    """Both are None where products are not seen to be added in blocks."""

    block: int | None = None
    alignment_bits: int | None = None  # of fraction, that a term keeps beside the largest of its block

    def __str__(self) -> str:
        return "none seen" if self.block is None else f"blocks of {self.block}, aligned to {self.alignment_bits} bits"


@dataclass(frozen=True)
class ProbedSum:
    accumulator_bits: int
    accumulator_rounding: RoundingMode | None
    order: str | None
    digest: str
    operand_bits = fma = None  # no fields, since a sum has no products


@dataclass(frozen=True, kw_only=True)
class ProbedFunction:
    ulp: float | None = None  # a composite has only its digest
    argument: float | None = None
    digest: str


@dataclass(frozen=True)
class Invariance:
    changes_with: list[Change]
    digest: str


@dataclass(frozen=True)
class DeviceProbe:
    """The tables are by dtype, and leave out what the device lacks."""

    device: str
    rounding_mode: RoundingMode
    flushes_subnormals: bool
    elementwise: dict[str, Elementwise] = field(default_factory=dict)
    matmul: dict[str, ProbedProduct] = field(default_factory=dict)
    convolution: dict[str, ProbedProduct] = field(default_factory=dict)
    sum: dict[str, ProbedSum] = field(default_factory=dict)
    functions: dict[str, dict[str, ProbedFunction]] = field(default_factory=dict)
    ops: dict[str, dict[str, Invariance]] = field(default_factory=dict)
    matrix_units: dict[str, dict[str, ProbedUnit]] = field(default_factory=dict)  # by dtype, then by op

    @property
    def products(self) -> dict[str, dict[str, ProbedProduct]]:
        return {"matmul": self.matmul, "convolution": self.convolution}

    @property
    def sums(self) -> dict[str, Mapping[str, ProbedProduct | ProbedSum]]:
        return {"sum": self.sum, **self.products}

    def op(self, name: str, dtype: str) -> Invariance | None:
        return self.ops.get(dtype, {}).get(name)

    def to_json(self) -> dict[str, Any]:
        left_out = ("ulp", None), ("argument", None)
        return asdict(self, dict_factory=lambda items: dict(each for each in items if each not in left_out))
