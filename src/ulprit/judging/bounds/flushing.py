"""Signs of a flush. float16's subnormals are so large that its bound alone would cover other errors by chance."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.bounds.expectations import compare
from ulprit.numerics.arithmetic import Arithmetic
from ulprit.numerics.ball import distance
from ulprit.numerics.comparison import Comparison, Measure
from ulprit.numerics.formats import FLOAT16, Array, Format, is_float, widen
from ulprit.rules.call import Call, arrays_in, map_arrays
from ulprit.rules.rule import Rule

FAR_LESS = 8  # chosen: a mistake on subnormal numbers moves about as much as it errs, and a flush not at all


def may_show(call: Call, rule: Rule, lawful: Arithmetic, misfit: Comparison) -> bool:
    """Whether results are zero and never subnormal, or the call fits without subnormal inputs that did not count."""
    wrong, storage = [each for each in misfit.measures if each.wrong.any()], call.storage
    if any(np.any(each.wrong & (each.got == 0)) and not _subnormal(each.got, storage).any() for each in wrong):
        return True
    places = _with_subnormals(call)
    if call.rerun is None:  # one input is flushed, or all but one, or all
        choices = (
            chosen for count in {1, len(places) - 1, len(places)} - {-1, 0} for chosen in combinations(places, count)
        )
        return any(compare(replace(call, args=_flushed(call, each)), rule, lawful).fits for each in choices)
    try:
        # A kernel may flush its factors and keep its bias.
        ignored = [at for at in places if _stays(call.rerun(_flushed(call, [at])), wrong)]
        return bool(ignored) and compare(call.rerun(_flushed(call, ignored)), rule, lawful).fits
    except NoJudgement:
        return True


def as_a_flush_leaves(call: Call) -> Call | None:
    """A saved float16 call with its subnormal inputs at zero, if it has any."""
    places = _with_subnormals(call) if call.is_saved and call.storage == FLOAT16 else []
    return replace(call, args=_flushed(call, places)) if places else None


def _with_subnormals(call: Call) -> list[int]:
    return [at for at, own in enumerate(call.args) if any(_subnormal(e, call.storage).any() for e in arrays_in([own]))]


def _subnormal(array: Array, storage: Format) -> Array:
    array = np.asarray(array)
    return np.asarray(is_float(array) and (array != 0) & (np.abs(widen(array)) < storage.smallest_normal))


def _flushed(call: Call, places: Container[int]) -> tuple[Any, ...]:
    def flushed(array: Array) -> Array:
        return np.where(_subnormal(array, call.storage), np.zeros_like(array), array)

    return tuple(map_arrays(flushed, each) if at in places else each for at, each in enumerate(call.args))


def _stays(again: Call, wrong: list[Measure]) -> bool:
    """Whether the wrong elements have moved by far less than their error."""
    results = {each.name: widen(np.asarray(each.value)) for each in again.outputs if is_float(each.value)}
    moves = ((each, distance(results[each.name], widen(each.got))) for each in wrong if each.name in results)
    return all(
        FAR_LESS * np.linalg.norm(moved[each.wrong]) <= np.linalg.norm(each.error[each.wrong]) for each, moved in moves
    )
