"""What the wrong values look like. A signature is named only if it accounts for all of the wrong elements."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from ulprit.diagnosis import values
from ulprit.diagnosis.experiments import CHEAP_ELEMENTS, Experiments, Misfit
from ulprit.diagnosis.trial import Trial
from ulprit.diagnosis.triggers import BITS
from ulprit.numerics.ball import distance
from ulprit.numerics.bits import bits_of
from ulprit.numerics.comparison import Measure
from ulprit.numerics.formats import Array, format_of, widen
from ulprit.report.text import plural

SAMPLED = 2048  # chosen: wrong elements
SEARCHED = 8  # chosen: of those, how many are looked for at other positions
SEARCHED_ELEMENTS = 2**24  # chosen: of an array that is searched for them
MOST_FLIPS = 3  # chosen: more elements with the same bit flipped are rather a factor or a sign
# Chosen. An error hardly larger than its allowance fits any explanation.
CLEAR = 4


@dataclass(frozen=True)
class _Sample:
    measure: Measure
    positions: Array
    got: Array
    expected: Array
    allowance: Array

    @property
    def varies(self) -> bool:
        """Among values that are all alike, a factor, an offset and a stuck value look the same."""
        finite = np.abs(self.expected[np.isfinite(self.expected)])
        return np.unique(finite).size > 2 and bool(np.ptp(finite) > CLEAR**2 * np.median(self.allowance))

    def fits(self, explanation: Array | complex, slack: Array | float = 0.0) -> bool:
        return bool(np.all(distance(self.got, np.asarray(explanation)) <= self.allowance + slack))


def describe_values(measure: Measure) -> str | None:
    positions = np.flatnonzero(measure.wrong)
    positions = positions[np.unique(np.linspace(0, positions.size - 1, SAMPLED).astype(int))]
    got, expected = (widen(array.flat[positions]) for array in (measure.got, measure.expected))
    with np.errstate(all="ignore"):
        allowance = measure.allowance.flat[positions]
        # A value that belongs elsewhere was rounded at its own size.
        relative = np.nan_to_num(np.median(allowance / np.abs(expected)), posinf=0.0)
        moved = np.fmax(allowance, np.nan_to_num(min(relative, 0.01) * np.abs(got), posinf=0.0))
        sample = _Sample(measure, positions, got, expected, moved)
        is_clear = np.median(measure.ratio.flat[positions]) > CLEAR
        tests = (_special, _unwritten, *((_flipped_bit, _factor, _offset, _other_position) if is_clear else ()))
        return next(filter(None, (test(sample) for test in tests)), None)


def _unwritten(sample: _Sample) -> str | None:
    before = sample.measure.before
    if before is not None and not distance(sample.got, widen(before.flat[sample.positions])).any():
        return "left unwritten: they hold what was there before the call"
    if sample.got.size > 1 and sample.measure.got.dtype != bool and not sample.got.any():
        return "all zero, as if left unwritten"
    return None


def _special(sample: _Sample) -> str | None:
    if np.isnan(sample.expected).all():
        return "a NaN is lost: a number stands where NaN belongs"
    if np.isfinite(sample.expected).all() and not np.isfinite(sample.got).any():
        return "infinity where the true value is finite" if np.isinf(sample.got).all() else "NaN where a number belongs"
    return None


def _flipped_bit(sample: _Sample) -> str | None:
    stored = sample.measure.got.flat[sample.positions]
    if stored.size > MOST_FLIPS or stored.dtype.kind in "bc":
        return None
    bits, own = bits_of(stored), format_of(stored.dtype)
    width, allowance = 8 * stored.itemsize, sample.measure.allowance.flat[sample.positions]
    mended = [widen((bits ^ bits.dtype.type(1 << bit)).view(stored.dtype)) for bit in range(width)]
    fitting = np.array([distance(each, sample.expected) <= allowance for each in mended])
    if not fitting.any(0).all():
        return None
    bit = int(fitting[:, 0].argmax())
    part = "" if own is None else f", in the {'significand' if bit < own.bits - 1 else 'exponent'}"
    part = ", the sign" if own is not None and bit == width - 1 else part
    return f"a single flipped bit{' in each' * (stored.size > 1)}: bit {bit} of {width}{part}"


def _other_position(sample: _Sample) -> str | None:
    expected = sample.measure.expected
    if sample.measure.frame is not None:  # the other position may lie outside of the measured part
        return None
    # Among few distinct values, each is also found elsewhere by chance.
    if expected.size > SEARCHED_ELEMENTS or np.unique(widen(expected.flat[:SAMPLED])).size < min(8, expected.size):
        return None
    flat = widen(expected).ravel()
    if (
        expected.ndim > 1
        and sample.got.size > 2
        and sample.fits(widen(expected).swapaxes(-1, -2).flat[sample.positions])
    ):
        return "another position's value: the result is transposed"
    shifts: Counter[int] = Counter()
    for at in np.unique(np.linspace(0, sample.got.size - 1, SEARCHED).astype(int)):
        matches = np.flatnonzero(distance(flat, sample.got[at]) <= sample.allowance[at])
        if matches.size > SAMPLED or not matches.size or (sample.got.size < 3 and matches.size * 1e3 > flat.size):
            return None
        shifts.update((matches - sample.positions[at]).tolist())
    is_by_chance = sample.got.size < 3 and np.any(sample.allowance * flat.size > 0.01 * np.abs(sample.got))
    shift = shifts.most_common(1)[0][0]
    if not is_by_chance and sample.fits(flat.take(sample.positions + shift, mode="wrap")):
        return (
            f"another position's value: the one {plural(abs(shift), 'element')} {'later' if shift > 0 else 'earlier'}"
        )
    if not sample.allowance.any() and sample.got.dtype.kind != "i" and np.isin(sample.got, flat).all():
        return "other positions' values"
    return None


def _factor(sample: _Sample) -> str | None:
    if sample.got.dtype.kind == "i" or not sample.varies:
        return None
    factor = np.vdot(sample.expected, sample.got) / np.vdot(sample.expected, sample.expected)
    if not np.isfinite(factor) or not sample.fits(factor * sample.expected, (abs(factor) + 1) * sample.allowance):
        return None
    digits = 3 + max(0, -int(np.log10(abs(factor - 1) or 1)))
    return f"a constant factor of {np.real_if_close(factor).item():.{digits}g}"


def _offset(sample: _Sample) -> str | None:
    offset = np.mean(sample.got - sample.expected)
    if not sample.varies or not np.isfinite(offset):
        return None
    return (
        f"a constant offset of {offset.item():.6g}" if sample.fits(sample.expected + offset, sample.allowance) else None
    )


def lost_terms(experiments: Experiments, shrunk: Trial) -> str | None:
    """Of the program's own call, where that is cheap and counts exactly: shrinking cuts a lost tail to one term."""
    own = experiments.subject.trial
    if not experiments.subject.factors:
        return None
    if own.elements <= CHEAP_ELEMENTS and _counts_exactly(own, _misfit_on(experiments, own, values.ONES)):
        return _lost_in(experiments, own) or _lost_in(experiments, shrunk)
    return _lost_in(experiments, shrunk)


def _misfit_on(experiments: Experiments, trial: Trial, fill: str) -> Misfit | None:
    subject = experiments.subject
    filled = trial.changed(lambda each: each.name in subject.factors, fill=fill)
    return experiments.outcome(filled.changed(lambda each: each.name in subject.addends, fill=values.ZEROS)).misfit


def _counts_exactly(trial: Trial, ones: Misfit | None) -> bool:
    """Whether its dtype holds the true sum of ones and the wrong one."""
    return ones is not None and abs(ones.expected) + ones.error <= 2 ** BITS.get(trial.dtype or "", math.inf)


def _lost_in(experiments: Experiments, trial: Trial) -> str | None:
    """On factors of ±1, a sum that lacks one term is off by exactly one, and on ones it is too small."""
    subject = experiments.subject

    def difference(misfit: Misfit | None) -> complex | None:
        if misfit is None or misfit.difference is None:
            return None
        return -misfit.difference if misfit.expected.real < 0 else misfit.difference

    ones = _misfit_on(experiments, trial, values.ONES)
    if ones is not None and ones.difference is not None and abs(ones.expected) <= 2 * abs(ones.difference):
        # Half of its terms or more, as in an element that is zeroed or doubled. Only a longer sum can tell.
        return None if trial == subject.trial else _lost_in(experiments, subject.trial)
    signs = _misfit_on(experiments, trial, values.SIGNS)
    is_shrunk = [each.shape for each in trial.operands] != [each.shape for each in subject.trial.operands]
    sums = "the wrong sums" + " of the shrunk call" * is_shrunk
    on_ones, on_signs = difference(ones), difference(signs)
    is_one = on_signs is not None and abs(abs(on_signs) - 1) < 0.1
    if on_ones is None:  # a long sum of ones may round the loss away
        return f"one term missing or counted twice: on factors of ±1 {sums} are off by 1" if is_one else None
    count = round(on_ones.real)
    if abs(on_ones - count) > 0.1 or not count or (abs(count) == 1 and not is_one):
        return None
    if abs(count) > 1 and not _is_of_terms(ones, signs):
        return None
    about = "" if _counts_exactly(trial, ones) else "about "
    terms = "one term" if abs(count) == 1 else f"{about}{abs(count)} terms"
    amiss, side = ("missing", "small") if count < 0 else ("too many", "large")
    return f"{terms} {amiss}: on factors of ones {sums} are too {side} by {abs(count)}"


def _is_of_terms(on_ones: Misfit | None, on_signs: Misfit | None) -> bool:
    """On ones a factor looks like lost terms. On ±1 it keeps its share, and they add up to at most their count."""
    if on_ones is None or on_signs is None:
        return False
    share = on_ones.error / abs(on_ones.expected)
    is_a_factor = math.isclose(on_signs.error, share * abs(on_signs.expected), rel_tol=0.02)  # a few bfloat16 roundings
    return not is_a_factor and round(on_signs.error) <= round(on_ones.error)
