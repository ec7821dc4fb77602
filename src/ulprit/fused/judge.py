"""Verdicts on whole functions. `ulprit.core.judge` gives those on single ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulprit.core.arithmetic import Sums
from ulprit.core.call import Output
from ulprit.core.comparison import Comparison, Measure, WrongShapeError
from ulprit.core.error_shape import is_noise, is_one_factor, piles_up
from ulprit.core.formats import BFLOAT16, FLOAT16, FLOAT32, TF32, Array, Format, format_of, widen
from ulprit.core.problems import imprecise, wrong_result
from ulprit.core.rule import NoJudgement
from ulprit.core.shortcuts import is_negligible
from ulprit.fused.band import Band
from ulprit.fused.noise import Evaluation, Model
from ulprit.verdicts import Cause, Judgement, Kind, Problem, Verdict


@dataclass(frozen=True)
class Outcome:
    judgement: Judgement
    missable: float | None = None  # the largest allowance, over the largest value of its array
    is_weak: bool = False  # zeros would have passed too


@dataclass(frozen=True)
class _Shortcut:
    cause: Cause
    description: str
    model: Model
    shown_by: Callable[[Measure], bool]


def narrowest(arrays: Sequence[Array | None]) -> Format | None:
    """Scalars count only where there is nothing else. 8-bit formats only store, and kernels compute in bfloat16."""
    floats = [(each.ndim, own) for each in arrays if each is not None and (own := format_of(each.dtype))]
    formats = [own for ndim, own in floats if ndim] or [own for _, own in floats]
    found = min(formats, key=lambda each: each.bits, default=None)
    return BFLOAT16 if found is not None and found.bits < BFLOAT16.bits else found


def judge_function(outputs: Sequence[Output], evaluate: Evaluation, floor: Format | None) -> Outcome:
    try:
        with np.errstate(all="ignore"):
            return _judged(outputs, evaluate, Model(floor))
    except NoJudgement as refusal:
        return Outcome(Judgement.unchecked(refusal.kind, str(refusal)))
    except WrongShapeError as error:
        summary = str(error).replace("the op defines", "the reference gives")
        return Outcome(Judgement.of(Problem(Verdict.BUG, Kind.WRONG_METADATA, summary)))


def _judged(outputs: Sequence[Output], evaluate: Evaluation, lawful: Model) -> Outcome:
    band = Band(evaluate, lawful)
    if len(band.values) != len(outputs):
        summary = f"it gives {len(outputs)} arrays, where the reference gives {len(band.values)}"
        return Outcome(Judgement.of(Problem(Verdict.BUG, Kind.WRONG_METADATA, summary)))
    comparison = band.settle(outputs)
    if comparison.is_vacuous:
        return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, "the reference is unbounded for these inputs"))
    if comparison.fits:
        verdict = Verdict.EXACT if comparison.is_exact else Verdict.ROUNDING
        judgement = Judgement(verdict, closeness=comparison.closeness)
        return Outcome(judgement, _missable(comparison), any(map(_could_be_zeros, comparison.measures)))
    suspect = comparison.worst
    own = format_of(suspect.got.dtype)
    if own is not None and not np.isinf(suspect.error[suspect.wrong]).any():
        for shortcut in _shortcuts(lawful, narrowest([suspect.got]) or own, suspect):
            explained = Band(evaluate, shortcut.model).settle(outputs, with_jumps=False)
            named = next(each for each in explained.measures if each.name == suspect.name)
            if explained.fits and shortcut.cause is Cause.FLUSH and is_negligible(comparison, own):
                return Outcome(Judgement(Verdict.ROUNDING), _missable(explained))
            if explained.fits and shortcut.shown_by(named):
                return Outcome(Judgement.of(imprecise(shortcut.cause, shortcut.description, suspect, own)))
    proof = "no rounding of the reference's steps, and no known shortcut, gives this result"
    return Outcome(Judgement.of(wrong_result(suspect, proof)))


def _shortcuts(lawful: Model, storage: Format, suspect: Measure) -> Iterator[_Shortcut]:
    """Most of these bands are wide enough to hide a fault, so the errors also have to look the part."""
    yield _Shortcut(
        Cause.FLUSH, "subnormal numbers are flushed to zero", replace(lawful, flushes=True), _may_be_flushed
    )
    for description, cause in dict(lawful.notes.shortcuts).items():
        model = replace(lawful, shortcuts=frozenset([description]))
        is_formula = cause not in (Cause.OPERANDS, Cause.INTERMEDIATES, Cause.ACCUMULATOR)
        yield _Shortcut(cause, description, model, (lambda each: not is_one_factor(each)) if is_formula else is_noise)
    errors, size = suspect.error[suspect.wrong], _largest(suspect.expected)
    if errors.max() > size / 4:
        return
    has_sums = lawful.notes.longest_sum > 1
    if has_sums:
        description = f"up to {lawful.notes.longest_sum:,} terms are added so that the rounding errors pile up"
        yield _Shortcut(Cause.LONG_SUM, description, replace(lawful, sums=Sums.ONE_SIDED), piles_up)
    for cut in (TF32, BFLOAT16) if has_sums and storage == FLOAT32 else ():
        description = f"the factors of its products are cut to {cut.name}, {cut.bits} significant bits of 24"
        yield _Shortcut(Cause.OPERANDS, description, replace(lawful, operands=cut), is_noise)
    for narrow in (FLOAT32, FLOAT16, BFLOAT16):
        if narrow.bits < storage.bits and storage.bits >= FLOAT32.bits:
            description = f"some of its steps are less precise, though no worse than {narrow.name}"
            yield _Shortcut(Cause.INTERMEDIATES, description, replace(lawful, floor=narrow), is_noise)
    if has_sums and storage.bits < FLOAT32.bits:
        description = f"it accumulates in {storage.name}, which has {storage.bits} significant bits"
        yield _Shortcut(Cause.ACCUMULATOR, description, replace(lawful, has_narrow_sums=True), is_noise)


def _may_be_flushed(measure: Measure) -> bool:
    """float16's subnormals are large enough to cover other errors by chance."""
    return format_of(measure.got.dtype) != FLOAT16 or bool(np.any((measure.got == 0) & (measure.expected != 0)))


def _largest(values: Array) -> float:
    return float(np.max(np.abs(widen(values)), where=np.isfinite(values), initial=0.0))


def _missable(comparison: Comparison) -> float:
    """Elements that may jump have no say, or one tie would stand for the whole array."""
    floats = [each for each in comparison.measures if format_of(each.got.dtype) and _largest(each.expected)]
    return max((_largest(each.allowance) / _largest(each.expected) for each in floats), default=0.0)


def _could_be_zeros(measure: Measure) -> bool:
    return bool(measure.got.size and np.all(np.abs(widen(measure.expected)) <= measure.allowance))
