"""What two probes say about a kind of op."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ulprit.session.device import Change
from ulprit.session.trace.probe import DeviceProbe
from ulprit.verdicts import Word

Part = TypeVar("Part")
Probes = Sequence[DeviceProbe | None]


class Reason(Word):
    """The `cause` of a divergence."""

    ORDER = "summation-order"
    FMA = "fma"
    MATRIX_UNIT = "matrix-unit"
    LIBRARY = "math-library"
    ROUNDING_MODE = "rounding-mode"
    FLUSH = "flush-to-zero"
    PRECISION = "reduced-precision"
    NONDETERMINISM = "nondeterminism"
    RANDOM = "random-numbers"
    INPUTS = "inputs"
    CONTROL_FLOW = "control-flow"
    BUG = "bug"
    UNKNOWN = "unknown"


class Clue(NamedTuple):
    reason: Reason
    text: str


ARITHMETIC = re.compile(r"^(_foreach_)?(r?sub|add|mul|div|addc(mul|div)|lerp|addr|linspace|arange)$|^_fused_")
# The probed op that is most like each op with a sum in it.
KINDS = {
    "convolution_backward": "convolution_backward",
    "conv": "convolution",
    "mm|mv|dot|linear|attention|rnn|cdist|linalg_(?!vector)": "matmul",
    "softmax": "softmax",
    "(layer|group|batch|rms)_norm|^(var|std)": "layer_norm",
    "scatter": "scatter_add",
    "index_|embedding|put|(pool|sampl|pad).*backward": "index_add",
    "cum": "cumsum",
}


def kind_of(op: str) -> str:
    return next((kind for pattern, kind in KINDS.items() if re.search(pattern, op)), "sum")


def _in_both(probes: Probes, read: Callable[[DeviceProbe], Part | None]) -> list[tuple[Part, Part]]:
    """Empty unless both have it."""
    a, b = (None if each is None else read(each) for each in probes)
    return [] if a is None or b is None else [(a, b)]


def _clue(reason: Reason, what: str, a: Part | None, b: Part | None) -> Iterator[Clue]:
    if a is not None and b is not None and a != b:
        one, other = (("no", "yes")[each] if isinstance(each, bool) else each for each in (a, b))
        yield Clue(reason, f"{what}: {one} in A, {other} in B")


def of_the_threads(probes: Probes) -> Iterator[Clue]:
    for modes in _in_both(probes, lambda each: each.rounding_mode):
        yield from _clue(Reason.ROUNDING_MODE, "the rounding mode, over all threads", *modes)
    for a, b in _in_both(probes, lambda each: each.elementwise.get("float32")):
        if a.share_flushed != b.share_flushed:
            shares = f"{a.share_flushed:.0%} of the elements in A, {b.share_flushed:.0%} in B"
            yield Clue(Reason.FLUSH, f"subnormals are flushed in {shares}")


def of_repeats(probes: Probes, kind: str, dtype: str) -> Iterator[Clue]:
    found = [None if each is None else each.op(kind, dtype) for each in probes]
    if sides := [side for side, each in zip("AB", found, strict=True) if each and each.changes_with == [Change.RUN]]:
        yield Clue(Reason.NONDETERMINISM, f"{kind} gives other bits from run to run in {' and '.join(sides)}")


def of_arithmetic(probes: Probes, dtype: str) -> Iterator[Clue]:
    for a, b in _in_both(probes, lambda each: each.elementwise.get(dtype)):
        if a.fma != b.fma:
            one, other = (" and ".join(each.fma).replace("_", "-") or "no op" for each in (a, b))
            yield Clue(Reason.FMA, f"a·b + c is rounded once by {one} in A, and by {other} in B")


def of_a_function(probes: Probes, name: str, dtype: str) -> Iterator[Clue]:
    what = "the exponential or the division in softmax" if name == "softmax" else name
    for a, b in _in_both(probes, lambda each: each.functions.get(dtype, {}).get(name)):
        if a.digest != b.digest:
            sizes = "" if None in (a.ulp, b.ulp) else f": up to {a.ulp} ULP off in A, {b.ulp} in B"
            yield Clue(Reason.LIBRARY, f"{what} gives other bits{sizes}")


def of_matrix_units(probes: Probes, op: str, dtype: str) -> Iterator[Clue]:
    for a, b in _in_both(probes, lambda each: each.matrix_units.get(dtype, {}).get(op)):
        if a != b:
            yield Clue(Reason.MATRIX_UNIT, f"{op}'s matrix unit: {a} in A; {b} in B")


def of_sums(probes: Probes, kind: str, dtype: str) -> Iterator[Clue]:
    part = kind.removesuffix("_backward")
    insides = _in_both(probes, lambda each: each.sums.get(part, {}).get(dtype))
    for a, b in insides:
        yield from _clue(Reason.PRECISION, f"bits of {part}'s operands", a.operand_bits, b.operand_bits)
        bits, modes = (a.accumulator_bits, b.accumulator_bits), (a.accumulator_rounding, b.accumulator_rounding)
        width = list(_clue(Reason.PRECISION, f"bits of {part}'s accumulator", *bits))
        is_narrow = min(bits) < (53 if dtype == "float64" else 24)
        yield from width * is_narrow
        yield from of_matrix_units(probes, part, dtype)
        yield from _clue(Reason.ORDER, f"the order of {part}'s additions", a.order, b.order)
        yield from _clue(Reason.FMA, f"{part} uses FMA", a.fma, b.fma)
        units = _in_both(probes, lambda each: each.matrix_units.get(dtype, {}).get(part))
        is_wired_in = any(one.block or other.block for one, other in units)
        reason = Reason.MATRIX_UNIT if is_wired_in else Reason.ROUNDING_MODE
        yield from _clue(reason, f"{part}'s accumulator rounds", *modes)
        yield from width * (not is_narrow)
    yield from of_a_function(probes, kind, dtype)
    wholes = _in_both(probes, lambda each: each.op(kind, dtype))
    if any(a.digest != b.digest for a, b in insides) or any(a.digest != b.digest for a, b in wholes):
        yield Clue(Reason.ORDER, f"{kind} gives other bits on the probe's inputs too")
