"""What two probes say about a kind of op."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ulprit.commands.probe.measure import Probe
from ulprit.verdicts import Word


class Reason(Word):
    """The `cause` of a divergence."""

    ORDER = "summation-order"
    FMA = "fma"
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


def probed(probes: Sequence[Probe | None], *path: str) -> list[Any]:
    """What each has at this path, or None."""
    found: list[Any] = list(probes)
    for key in path:
        found = [each.get(key) if isinstance(each, dict) else None for each in found]
    return found


def _clue(reason: Reason, what: str, probes: Sequence[Probe | None], *path: str) -> Iterator[Clue]:
    a, b = probed(probes, *path)
    if a is not None and b is not None and a != b:
        a, b = (("no", "yes")[each] if isinstance(each, bool) else each for each in (a, b))
        yield Clue(reason, what if path[-1] == "digest" else f"{what}: {a} in A, {b} in B")


def of_the_threads(probes: Sequence[Probe | None]) -> Iterator[Clue]:
    yield from _clue(Reason.ROUNDING_MODE, "the rounding mode, over all threads", probes, "rounding_mode")
    shares = probed(probes, "elementwise", "float32", "share_flushed")
    if all(isinstance(each, float) for each in shares) and shares[0] != shares[1]:
        yield Clue(Reason.FLUSH, "subnormals are flushed in {:.0%} of the elements in A, {:.0%} in B".format(*shares))


def of_repeats(probes: Sequence[Probe | None], kind: str, dtype: str) -> Iterator[Clue]:
    changes = probed(probes, "ops", dtype, kind, "changes_with")
    if sides := [side for side, each in zip("AB", changes, strict=True) if each == ["run"]]:
        yield Clue(Reason.NONDETERMINISM, f"{kind} gives other bits from run to run in {' and '.join(sides)}")


def of_arithmetic(probes: Sequence[Probe | None], dtype: str) -> Iterator[Clue]:
    fused = probed(probes, "elementwise", dtype, "fma")
    if all(isinstance(each, list) for each in fused) and fused[0] != fused[1]:
        a, b = (" and ".join(map(str, each)).replace("_", "-") or "no op" for each in fused)
        yield Clue(Reason.FMA, f"a·b + c is rounded once by {a} in A, and by {b} in B")


def of_a_function(probes: Sequence[Probe | None], name: str, dtype: str) -> Iterator[Clue]:
    errors = probed(probes, "functions", dtype, name, "ulp")
    sizes = "" if None in errors else ": up to {} ULP off in A, {} in B".format(*errors)
    what = "the exponential or the division in softmax" if name == "softmax" else name
    yield from _clue(Reason.LIBRARY, f"{what} gives other bits{sizes}", probes, "functions", dtype, name, "digest")


def of_sums(probes: Sequence[Probe | None], kind: str, dtype: str) -> Iterator[Clue]:
    part = kind.removesuffix("_backward")
    yield from _clue(Reason.PRECISION, f"bits of {part}'s operands", probes, part, dtype, "operand_bits")
    bits = probed(probes, part, dtype, "accumulator_bits")
    width = list(_clue(Reason.PRECISION, f"bits of {part}'s accumulator", probes, part, dtype, "accumulator_bits"))
    is_narrow = any(isinstance(each, int) and each < (53 if dtype == "float64" else 24) for each in bits)
    yield from width * is_narrow
    yield from _clue(Reason.ORDER, f"the order of {part}'s additions", probes, part, dtype, "order")
    yield from _clue(Reason.FMA, f"{part} uses FMA", probes, part, dtype, "fma")
    yield from _clue(Reason.ROUNDING_MODE, f"{part}'s accumulator rounds", probes, part, dtype, "accumulator_rounding")
    yield from width * (not is_narrow)
    yield from of_a_function(probes, kind, dtype)
    other_bits = f"{kind} gives other bits on the probe's inputs too"
    clues = [
        each
        for path in ((part, dtype), ("ops", dtype, kind))
        for each in _clue(Reason.ORDER, other_bits, probes, *path, "digest")
    ]
    yield from clues[:1]
