"""Signs of a flush. float16's subnormals are so large that its bound alone would cover other errors by chance."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.bounds.blockwise import Blockwise, Limits
from ulprit.judging.bounds.expectations import compare
from ulprit.numerics.arithmetic import Arithmetic
from ulprit.numerics.ball import distance
from ulprit.numerics.comparison import Comparison, Measure
from ulprit.numerics.formats import Array, Format, is_float, widen
from ulprit.rules.call import Call, arrays_in, map_arrays
from ulprit.rules.rule import Rule

FAR_LESS = 8  # chosen: a mistake on subnormal numbers moves about as much as it errs, and a flush not at all


def may_show(call: Call, rule: Rule, lawful: Arithmetic, misfit: Comparison) -> bool:
    """Whether results are zero and never subnormal, or the call fits without subnormal inputs that did not count."""
    wrong, storage = [each for each in misfit.measures if each.wrong.any()], call.storage
    if any(np.any(each.wrong & (each.got == 0)) and not _subnormal(each.got, storage).any() for each in wrong):
        return True
    if call.rerun is None:
        return any(compare(replace(call, args=_flushed(call, each)), rule, lawful).fits for each in _choices(call))
    try:
        # A kernel may flush its factors and keep its bias.
        ignored = [at for at in _with_subnormals(call) if _stays(call.rerun(_flushed(call, [at])), wrong)]
        return bool(ignored) and compare(call.rerun(_flushed(call, ignored)), rule, lawful).fits
    except NoJudgement:
        return True


def likelier_inputs(call: Call, rule: Rule, limits: Limits) -> Iterator[Call]:
    """The call with subnormal inputs at zero, in each way that brings most of the references it moves closer.

    That is asked of its worst part within these limits.
    """
    sound, blocks = Arithmetic.sound(call.storage), Blockwise(call, rule, limits)
    plain, part = blocks.worst(sound)
    for chosen in _choices(focus := blocks.focus(part)) if plain.measures else ():
        others = {
            each.name: each for each in compare(replace(focus, args=_flushed(focus, chosen)), rule, sound).measures
        }
        gains = (each.error - others[each.name].error for each in plain.measures if each.name in others)
        if sum(np.nansum(np.sign(each)) for each in gains) > 0:
            yield replace(call, args=_flushed(call, chosen))


def _choices(call: Call) -> Iterator[tuple[int, ...]]:
    """All inputs are flushed, or all but one, or one."""
    places = _with_subnormals(call)
    for count in sorted({1, len(places) - 1, len(places)} - {-1, 0}, reverse=True):
        yield from combinations(places, count)


def _with_subnormals(call: Call) -> list[int]:
    return [at for at, own in enumerate(call.args) if any(_subnormal(e, call.storage).any() for e in arrays_in([own]))]


def _subnormal(array: Array, storage: Format) -> Array:
    array = np.asarray(array)
    return np.asarray(is_float(array) and (array != 0) & (np.abs(array) < storage.smallest_normal))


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
