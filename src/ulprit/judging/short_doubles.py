"""A device that takes float64 and keeps it in 4 bytes, as Gaudi does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ulprit.numerics.formats import FLOAT32, FLOAT64, Array
from ulprit.rules.call import Call
from ulprit.verdicts import Cause, Judgement, Kind, Problem, Verdict

_SHORT = {np.dtype(np.float64): np.dtype(np.float32), np.dtype(np.complex128): np.dtype(np.complex64)}


def in_float32(call: Call) -> Call:
    """The call as such a device computes it."""

    def rerun(args: Sequence[Any], *, same_memory: bool = True) -> Call:
        assert call.rerun is not None
        own = [each.astype(like.dtype) if _is_long(like) else each for each, like in zip(args, call.args, strict=True)]
        return in_float32(call.rerun(own, same_memory=same_memory))

    short = call.with_arrays(_shortened)
    options = {name: _short_type(each) for name, each in short.options.items()}
    args, signature = tuple(map(_short_type, short.args)), call.signature and (call.signature, FLOAT32)
    return replace(short, args=args, options=options, rerun=call.rerun and rerun, signature=signature)


def _is_long(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in _SHORT


def _short_type(value: Any) -> Any:
    return _SHORT.get(value, value) if isinstance(value, np.dtype) else value


def _shortened(array: Array) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(_SHORT[array.dtype]) if _is_long(array) else array


def with_short_doubles(as_float64: Judgement, as_float32: Judgement) -> Judgement:
    """For a device that has been measured to lose float64's last bits in a mere copy."""
    if as_float32.problems:
        return as_float32
    example = next((each.example for each in as_float64.problems if each.example), None)
    summary = "this device keeps float64 in 32 bits, and as float32 the result is right"
    lost = FLOAT64.bits - FLOAT32.bits
    return Judgement.of(Problem(Verdict.IMPRECISE, Kind.REDUCED_PRECISION, summary, example, [], Cause.STORAGE, lost))
