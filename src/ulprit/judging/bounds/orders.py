"""A saved sum cannot be run again, but its terms can be added anew, in the plain orders that programs take."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

import ml_dtypes
import numpy as np

from ulprit.numerics.comparison import Measure
from ulprit.numerics.error_shape import ENOUGH_ELEMENTS
from ulprit.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, Format, format_of, widen
from ulprit.rules.call import Summands, Terms

LANES = (2, 4, 8, 16, 32, 64)  # of vector registers, or threads
BLOCKS = (1, 2, 4, 8, 16)  # terms that an FMA or a matrix unit adds to a 16-bit sum with one rounding
LONGEST_IN_BLOCKS = 2**18  # chosen: terms, which take a microsecond each
LAST_STEPS = 4  # chosen: ULP: the partial sums may be combined in any order, and a mean divided in either way
_REAL = {FLOAT64: np.float64, FLOAT32: np.float32, FLOAT16: np.float16, BFLOAT16: ml_dtypes.bfloat16}
_COMPLEX = {FLOAT64: np.complex128, FLOAT32: np.complex64}


def _in_sequence(terms: Array) -> Array:
    return np.asarray(np.add.accumulate(terms, 0, terms.dtype)[-1])


def _totals(exact: Array, dtype: type[np.generic]) -> Iterator[Array]:
    """Forward and backward, in interleaved lanes, in consecutive parts, and in 16 bits also block by block."""
    terms = exact.astype(dtype)
    yield from (_in_sequence(terms), _in_sequence(terms[::-1]))
    for count in LANES:
        padded = np.append(terms, np.zeros(-terms.size % count, terms.dtype))
        for columns in (padded.reshape(-1, count), padded.reshape(count, -1).T):
            yield np.sum(widen(_in_sequence(columns)))
    for size in BLOCKS if terms.itemsize == 2 and terms.size <= LONGEST_IN_BLOCKS else ():
        blocks = np.add.reduceat(exact, np.arange(0, exact.size, size)).tolist()
        yield np.asarray(reduce(lambda total, block: float(dtype(total + block)), blocks, 0.0))


def _sample(suspect: Measure) -> list[tuple[np.intp, ...]]:
    """Wrong elements, from the worst to the least."""
    wrong = np.flatnonzero(suspect.wrong)
    ranked = wrong[np.argsort(-suspect.ratio.ravel()[wrong])]
    chosen = ranked[np.unique(np.linspace(0, ranked.size - 1, ENOUGH_ELEMENTS).astype(int))]
    return [np.unravel_index(each, suspect.got.shape) for each in chosen]


def is_reproduced(suspect: Measure, summands: Summands, accumulator: Format) -> bool:
    """Whether a plain order gives each of up to 18 wrong elements, to 4 ULP and to a quarter of its error.

    Two of them err furthest up and down. Adders round to nearest here. One that truncates, or a blocking of another
    kind, is not recognised.
    """
    own = format_of(suspect.got.dtype)
    dtype = (_COMPLEX if np.iscomplexobj(suspect.got) else _REAL).get(accumulator)
    if own is None or dtype is None:
        return False

    def is_given_by(index: tuple[np.intp, ...], terms: Terms) -> bool:
        got = widen(np.asarray(suspect.got[index]))
        near = min(LAST_STEPS * float(own.ulp(np.abs(got))), suspect.error[index] / 4)
        return any(abs(terms.finish(widen(each)) - got) <= near for each in _totals(terms.values, dtype))

    signed = np.ma.masked_array(np.real(widen(suspect.got) - suspect.expected), ~suspect.wrong)
    extremes = [np.unravel_index(each, signed.shape) for each in (signed.argmin(), signed.argmax())]
    return all(is_given_by(index, summands(suspect.place(index))) for index in [*_sample(suspect), *extremes])


def lost_term(suspect: Measure, summands: Summands) -> int | None:
    """The one place whose term, left out, brings each of 16 wrong elements into the band.

    Roundings that pile up err alike in all elements, so the errors have to differ by more than the band is wide.
    """
    sample, places = _sample(suspect), []
    if len(sample) < ENOUGH_ELEMENTS:
        return None
    errors = np.array([widen(np.asarray(suspect.got[index])) - suspect.expected[index] for index in sample])
    if not np.std(errors) > np.max([suspect.allowance[index] for index in sample]):
        return None
    for index in sample:
        terms = summands(suspect.place(index))
        without = np.abs(terms.finish(terms.values.sum() - terms.values) - widen(np.asarray(suspect.got[index])))
        places.append(np.flatnonzero(without <= suspect.allowance[index]))
    common = reduce(np.intersect1d, places)
    return int(common[0]) if common.size == 1 else None
