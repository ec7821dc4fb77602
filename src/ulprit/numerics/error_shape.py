"""Telling precision from faults by how errors are distributed. Rounding is even and rough."""

from __future__ import annotations

import numpy as np

from ulprit.numerics.comparison import Measure
from ulprit.numerics.formats import BFLOAT16, Array, Format, format_of, widen

ENOUGH_ELEMENTS = 16  # chosen: fewer have no shape to speak of
ENOUGH_FOR_A_FACTOR = 4  # chosen: different values, of which chance seldom gives all one factor
# Chosen. Among a billion normal errors the largest is about 5 times the upper quartile; the rest is room for allowances
# that fit some elements more tightly than others.
EVEN_SPREAD = 25
# Chosen. Neighbours' errors differ by 1.4 times their size under rounding to nearest, and 0.7 under truncation.
SMOOTH = 0.25
FEWEST_BITS = 2  # chosen: a result that keeps fewer says nothing of the format in which it was computed
SPARED = 3  # chosen: times as many as by chance: room for deviations that differ more than the allowances do
LOW_RANK = 2 / 3  # of the rank that chance gives: five deviations below it in a matrix of 16 by 16
HEAVY_TAILS = 6  # chosen: kurtosis: normal errors have 3, and a product of two normal numbers has 9


def stands_out(measure: Measure, among: Measure | None = None) -> bool:
    """Whether a few elements use far more of their allowance than the rest: a row, a tile, a tail.

    The rest is the same measure, or another part of the same result. A residual's allowance follows each element's
    own size, which a shortcut in only some of its terms does not, so there the errors themselves have to stand out too.
    """
    if measure.is_property and is_white(measure):
        return False
    ratios, rest = (
        each.ratio[np.isfinite(each.allowance) & (each.expected != 0)] for each in (measure, among or measure)
    )
    return rest.size >= ENOUGH_ELEMENTS and bool(ratios.max(initial=0) > EVEN_SPREAD * np.quantile(rest, 0.75))


def is_white(measure: Measure) -> bool:
    """Whether the errors are even in size, and unrelated to the values, which they are not under a wrong factor.

    A matrix's may also be so relative to the sizes of its rows and columns.
    """
    errors, values = widen(measure.got) - measure.expected, measure.expected
    scales = _scales(values) if np.ndim(values) == 2 and min(values.shape) >= ENOUGH_ELEMENTS else 1
    return _is_white(errors, values) or _is_white(errors / scales, values / scales)


def _scales(matrix: Array) -> Array:
    """Each element's row's mean size times its column's, as the rounding of a product's terms has."""
    sizes = np.nan_to_num(np.abs(matrix), posinf=0)
    scales = np.outer(*(sizes.mean(axis) / (sizes.max() or 1) for axis in (1, 0)))
    return np.where(scales > 0, scales, 1)


def _is_white(errors: Array, values: Array) -> bool:
    is_no_padding = (errors != 0) | (values != 0)
    errors, values = errors[is_no_padding], values[is_no_padding]
    if errors.size < ENOUGH_ELEMENTS or not np.abs(errors).max() <= EVEN_SPREAD * np.quantile(np.abs(errors), 0.75):
        return False
    return bool(abs(np.vdot(errors, values)) < SMOOTH * np.linalg.norm(errors) * np.linalg.norm(values))


def is_systematic(measure: Measure) -> bool:
    """Whether the relative error is a smooth function of the value, as under a wrong factor or formula."""
    values, relative = _relative_errors(measure)
    if values.size < ENOUGH_ELEMENTS:
        return False
    return bool(np.median(np.abs(np.diff(relative))) < SMOOTH * np.median(np.abs(relative)))


def may_be_smooth(measure: Measure) -> bool:
    """Whether the size of the misfits is a smooth function of the value, or there are too few to tell."""
    values, relative = _relative_errors(measure, measure.wrong)
    sizes = np.abs(relative)
    return bool(values.size < ENOUGH_ELEMENTS or np.median(np.abs(np.diff(sizes))) < SMOOTH * np.median(sizes))


def is_one_factor(measure: Measure) -> bool:
    """Whether small and large values are off by the same share. Cancellation and approximations vary with the value."""
    values, relative = _relative_errors(measure)
    if values.size < ENOUGH_ELEMENTS or np.quantile(np.abs(values), 0.9) < 4 * np.quantile(np.abs(values), 0.1):
        return False
    usual = np.median(relative.real)
    return bool(np.quantile(np.abs(relative - usual), 0.9) < SMOOTH * abs(usual))


def has_one_exact_factor(measure: Measure) -> bool:
    """Whether several different values are all off by the same share, to within a sixteenth of it."""
    got, expected = (widen(each.flat[:: 1 + each.size // 1024]) for each in (measure.got, measure.expected))
    usable = np.isfinite(got) & np.isfinite(expected) & (expected != 0)
    if np.unique(expected[usable]).size < ENOUGH_FOR_A_FACTOR:
        return False
    shares = got[usable] / expected[usable] - 1
    usual = np.median(shares.real)
    return bool(np.quantile(np.abs(shares - usual), 0.9) < SMOOTH**2 * abs(usual))


def is_noise(measure: Measure) -> bool:
    """Whether the errors look like many roundings: even, rough, and without the heavy tails of one lost product."""
    signed = _signed_ratios(measure)
    if signed.size < ENOUGH_ELEMENTS or stands_out(measure) or is_systematic(measure):
        return False
    relative = np.real(widen(measure.got) / measure.expected - 1)
    if relative.shape[-1] >= ENOUGH_ELEMENTS:  # one factor for each row, as from a wrong mean or norm
        steps = np.abs(np.diff(relative))
        usable = np.isfinite(steps)
        if usable.any() and np.median(steps[usable]) < SMOOTH * np.median(np.abs(relative[..., 1:][usable])):
            return False
    centred = signed - signed.mean()
    return bool(np.mean(centred**4) <= HEAVY_TAILS * np.mean(centred**2) ** 2)


def piles_up(measure: Measure) -> bool:
    """Whether every element errs by about the same share, as where a sum's roundings all go one way.

    A lost term does not, since it differs from element to element.
    """
    signed = _signed_ratios(measure)
    return bool(signed.size and signed.std() <= SMOOTH * abs(signed.mean()))


def misfits_one_way(measure: Measure) -> bool:
    """Whether the elements that misfit are all too large, or all too small."""
    signed = _signed_ratios(measure, measure.wrong)
    return bool(np.all(signed > 0) or np.all(signed < 0))


def usual_size(measure: Measure) -> float:
    """The root mean square of the true values that are finite and not zero."""
    sizes = np.abs(widen(measure.expected))
    known = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.max(known) * np.sqrt(np.mean(np.square(known / np.max(known))))) if known.size else 0.0


def lost_elements(measure: Measure) -> Array:
    """Those that err by a quarter of their own size, and of the usual size in their array."""
    sizes = np.maximum(np.abs(widen(measure.expected)), usual_size(measure))
    return np.asarray(~(measure.error <= 2.0**-FEWEST_BITS * sizes) & (measure.error != 0))


def is_total_loss(measure: Measure) -> bool:
    return bool(np.any(measure.wrong & lost_elements(measure)))


def is_held_by(measure: Measure, narrow: Format) -> bool:
    """Whether the results have only a narrow format's bits, where most true values have more. Counts fit any format."""
    if format_of(measure.got.dtype) is None or not narrow.holds(widen(measure.got)).all():
        return False
    inexact = measure.error > 0
    return bool(np.count_nonzero(inexact & ~narrow.holds(widen(measure.expected))) > np.count_nonzero(inexact) / 2)


def has_bfloat16_bits(measure: Measure) -> bool:
    """float16 holds such results too, and gives one in eight by chance."""
    return is_held_by(measure, BFLOAT16) and np.unique(widen(measure.got)).size >= ENOUGH_ELEMENTS


def spares_many(measure: Measure, stored: Format | None = None) -> bool:
    """Whether far more elements are right to the last bit than errors of this size would leave by chance.

    A normal error of deviation s ULP is within half an ULP with a chance of at most 0.4/s. The deviation is taken to
    be the allowance times the root mean square of error over allowance, and only elements with s > 2 count.
    A narrow format touches every element, and a lost update or carry only some.
    """
    own = stored or format_of(measure.got.dtype)
    usable = np.isfinite(measure.allowance) & np.isfinite(measure.error) & (measure.expected != 0)
    if own is None or not usable.any():
        return False
    ulps = own.ulp(np.abs(measure.expected[usable]))
    deviations = np.sqrt(np.mean(np.square(measure.ratio[usable]))) * measure.allowance[usable] / ulps
    telling = deviations > 2
    by_chance = np.sum(0.4 / deviations[telling])
    spared = np.count_nonzero(telling & (measure.error[usable] <= ulps / 2))
    return bool(spared > max(SPARED * by_chance + ENOUGH_ELEMENTS / 2, np.count_nonzero(telling) / 4))


def is_the_same_error(first: Array, second: Array) -> bool:
    """Of two runs on slightly different inputs. Unrelated errors differ by 1.4 times their size."""
    first, second = (np.nan_to_num(np.ravel(each), posinf=0, neginf=0) for each in (first, second))
    return bool(np.linalg.norm(first - second) < SMOOTH * np.linalg.norm(first))


def are_alike(first: Array, second: Array) -> bool:
    """Of two runs' errors: their cosine is above one half."""
    first, second = (np.nan_to_num(np.ravel(each), posinf=0, neginf=0) for each in (first, second))
    return bool(np.vdot(first, second).real > np.linalg.norm(first) * np.linalg.norm(second) / 2)


def are_unrelated(first: Array, second: Array) -> bool:
    """Of two runs' errors: of one size, and not alike."""
    one, other = (np.linalg.norm(np.nan_to_num(np.ravel(each), posinf=0, neginf=0)) for each in (first, second))
    return bool(SMOOTH * one < other < one / SMOOTH) and not are_alike(first, second)


def may_have_stalled(measure: Measure, least: float) -> bool:
    """Whether some elements are off by more than an eighth, and all of those are too small, but above this share."""
    shares = np.real(widen(measure.got) / measure.expected)[np.abs(measure.expected) >= usual_size(measure) / 2]
    far = shares[np.abs(shares - 1) > 1 / 8]
    return bool(far.size and np.all((far > least) & (far < 1)))


def is_one_product(measure: Measure) -> bool:
    """Whether the errors of a matrix, less their rows' and columns' means, are nearly of rank one.

    That has to hold as they are, and relative to their rows' and columns' sizes. The rounding of one large row is of
    rank one in the first way, and that of one row which cancels in the second.
    """
    if measure.got.ndim != 2 or min(measure.got.shape) < ENOUGH_ELEMENTS:
        return False
    rows, columns = (np.argsort(measure.wrong.sum(axis))[-256:] for axis in (1, 0))
    block = np.ix_(rows, columns)
    errors = np.nan_to_num(widen(measure.got[block]) - measure.expected[block], posinf=0, neginf=0)
    return _is_of_rank_one(errors) and _is_of_rank_one(errors / _scales(measure.expected[block]))


def _is_of_rank_one(errors: Array) -> bool:
    errors = errors - errors.mean(0)
    energies = np.linalg.svd(errors - errors.mean(1, keepdims=True), compute_uv=False) ** 2
    return bool(energies[0] > 0.9 * energies.sum())


def has_rows_and_columns(errors: Array) -> bool:
    """Enough of both for a lost term to show. In one row its errors are as unrelated as roundings."""
    return errors.ndim >= 2 and min(errors.shape[-2:]) >= ENOUGH_ELEMENTS


def is_of_few_terms(errors: Array) -> bool:
    """Whether errors, in matrices along their last two axes, have a lower rank than chance gives, as lost terms' have.

    The effective rank is (Σσ²)²/Σσ⁴. Unrelated errors in m·n elements have 1/(1/m + 1/n), to within 2/(m + n) of it,
    and r lost terms of a product have 1/(1/m + 1/n + 1/r). So up to about min(m, n) lost terms show.
    """
    if not has_rows_and_columns(errors):
        return False
    blocks = errors.reshape(-1, *errors.shape[-2:])[-ENOUGH_ELEMENTS:, -256:, -256:]
    blocks = blocks - blocks.mean(1, keepdims=True)
    energies = np.linalg.svd(blocks - blocks.mean(2, keepdims=True), compute_uv=False) ** 2
    by_chance = 1 / sum(1 / (each - 1) for each in blocks.shape[1:])
    return bool(np.any(energies.sum(1) ** 2 < LOW_RANK * by_chance * np.square(energies).sum(1)))


def has_offsets(errors: Array) -> bool:
    """Whether a quarter of the errors' variance lies between the places along one axis, as a lost bias puts it.

    Chance puts one part in n there, for m places of n elements. Five deviations add 5·√(2/(m − 1)) of that.
    """
    for axis, length in enumerate(errors.shape):
        if errors.size > length > 1:
            means = np.moveaxis(errors, axis, 0).reshape(length, -1).mean(1)
            by_chance = length / errors.size * (1 + 5 * np.sqrt(2 / (length - 1)))
            if np.var(means) > max(SMOOTH, by_chance) * np.var(errors):
                return True
    return False


def _signed_ratios(measure: Measure, among: Array | bool = True) -> Array:
    """Errors over allowances, positive where the result is too large in size."""
    usable = np.isfinite(measure.allowance) & np.isfinite(measure.error) & (measure.expected != 0) & among
    is_larger = np.abs(widen(measure.got[usable])) > np.abs(measure.expected[usable])
    return np.asarray(measure.ratio[usable] * np.where(is_larger, 1, -1))


def _relative_errors(measure: Measure, among: Array | bool = True) -> tuple[Array, Array]:
    """By value. One sample from each step of the coarsest format, or neighbours would share the same rounding."""
    usable = np.isfinite(measure.expected) & np.isfinite(measure.error) & (measure.expected != 0) & among
    expected, got = widen(measure.expected[usable]), widen(measure.got[usable])
    step = BFLOAT16.ulp(expected.real)
    _, samples = np.unique(np.floor(expected.real / step) * step, return_index=True)
    return expected[samples], got[samples] / expected[samples] - 1
