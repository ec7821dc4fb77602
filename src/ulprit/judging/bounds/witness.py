"""Questions put to the device: the same call again, on inputs chosen so that the answer is plain."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ulprit.judging.bounds.blockwise import SAMPLED_WORK, Blockwise, Limits
from ulprit.judging.bounds.expectations import compare
from ulprit.numerics.arithmetic import Arithmetic, Sums
from ulprit.numerics.comparison import Comparison, Measure
from ulprit.numerics.error_shape import ENOUGH_ELEMENTS, has_one_exact_factor
from ulprit.numerics.formats import BFLOAT16, FLOAT32, TF32, Array, Format, is_float, widen
from ulprit.rules.call import Call, Rerun, arrays_in
from ulprit.rules.rule import Rule, Witness

# bfloat16 holds every integer up to 256, so sums of about this many ones are exact in any accumulator.
ALWAYS_EXACT_TERMS = 128
REPEATS = 8  # chosen: what shows in half of all draws is then missed once in 500 times
SPARSE_TRIALS = 8  # chosen: each thinned out differently, so that more terms take part
# Chosen. Beyond this scatter around the integers, a transformed convolution could round to the wrong one.
CLEAR_SCATTER = 0.1
# Chosen. No transform leaves all but this share of its results exact, and errs by this many ULP in the others.
LONE_SHARE, LONE_ULPS = 1 / 64, 16
# Of TF32's allowance, a few float32 roundings use 2⁻¹³, and three bfloat16 passes about 2⁻⁸.
LEAST_SHARE = 2.0**-11


@dataclass
class WitnessResult:
    """What one signature's kernel has shown."""

    fault: Measure | None = None  # the witness's mismatch
    operands: Format | None = None  # the narrower format to which factors are cut
    knows_operands: bool = False
    has_shown_no_cut: bool = False  # on the program's own data, which spares the question while its calls fit
    is_repeated: bool = False  # the witness was, on other signs
    misfits: int = 0  # calls beyond the sound band so far, and their largest error over allowance
    largest: float = 0.0

    def note_misfit(self, ratio: float) -> bool:
        """Says whether to ask again. Of n calls that take one shortcut, about 2.4·ln n set a record or have a turn."""
        self.misfits, is_a_record = self.misfits + 1, not ratio <= self.largest
        self.largest = max(self.largest, ratio) if math.isfinite(ratio) else self.largest
        return is_a_record or self.misfits.bit_count() == 1


@dataclass
class WitnessTest:
    """Asks about one call. `terms` is the length of its longest sum."""

    call: Call
    rule: Rule
    witness: Witness
    rerun: Rerun
    terms: int
    limits: Limits

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._sound = Arithmetic.sound(self.call.storage)
        self._stepwise = replace(self._sound, steps=self.call.storage)

    def examine(self) -> WitnessResult:
        return WitnessResult(self.fault_on_other_signs() if self.limits.is_in_doubt else self._exact_mismatch())

    def fault_on_other_signs(self) -> Measure | None:
        """An even number of lost terms cancels in up to half of all draws, so one draw can miss a few wrong sums."""
        return next(filter(None, (self._exact_mismatch() for _ in range(REPEATS))), None)

    def _exact_mismatch(self) -> Measure | None:
        """The exact witness: on entries of ±1, every order, FMA, truncation and operand format gives the same bits.

        Only partial sums that outgrow a narrow accumulator can excuse a mismatch. Where that is
        possible, the terms are thinned out until it is not, and the question is put again.
        """
        mismatch = self._mismatch(self._filled({}))
        if mismatch is None or self.terms <= ALWAYS_EXACT_TERMS:
            return mismatch
        if not self._may_outgrow_its_accumulator(mismatch):
            return mismatch
        factors = self._factors
        for trial in range(SPARSE_TRIALS):
            # Of three factors, as in a backward op, only the last is in every sum.
            thinned = factors[-1] if len(factors) > 2 else factors[trial % len(factors)]
            values = self._thinned(self._signs(thinned), ALWAYS_EXACT_TERMS / self.terms)
            mismatch = self._mismatch(self._filled({thinned: values}, same_memory=False))
            if mismatch is not None:
                return mismatch
        return None

    def _may_outgrow_its_accumulator(self, mismatch: Measure) -> bool:
        """A sum of n random signs strays from zero by 8·√n once in 10¹⁵ times. Scaled terms are rounded at any size."""
        storage, expected = self.call.storage, widen(mismatch.expected)
        if storage.bits >= FLOAT32.bits:
            return self.has_narrow_sums
        largest = 8 * math.sqrt(self.terms) + np.max(np.abs(expected), initial=0)
        return not (largest < 2**storage.bits and np.array_equal(expected, np.rint(expected)))

    def _mismatch(self, trial: Call) -> Measure | None:
        blocks = Blockwise(trial, self.rule, self.limits)
        comparison, part = blocks.worst(replace(self._stepwise, sums=Sums.WITNESS))
        # A rule declares its transform shortcuts only for geometries that have such kernels.
        may_transform = self.witness.transforms and self._sound.notes.shortcuts
        if may_transform and trial.storage.bits >= FLOAT32.bits:  # 16-bit outputs round most noise away
            lone = next(filter(None, (_lone_errors(each, trial.storage) for each in comparison.measures)), None)
            if lone is not None:
                return blocks.framed(lone, part, in_full=False)
        if comparison.fits or (may_transform and _is_transform_noise(comparison)):
            return None
        return blocks.framed(comparison.worst, part, in_full=False)

    def operand_format(self) -> Format | None:
        """Measure the factors' precision on full significands, with so few terms that sums add no error."""
        if not self._may_be_cut:
            return None
        blocks = self._few_terms()
        if not _loses_digits(blocks, self._sound):
            return None
        for cut in (TF32, BFLOAT16):
            comparison, _ = blocks.worst(replace(self._sound, operands=cut))
            if comparison.fits:
                return cut if any(map(_uses_its_allowance, comparison.measures)) else None
        return None

    @property
    def _may_be_cut(self) -> bool:
        return self.witness.matrix_unit and self.call.storage == FLOAT32 and len(self._factors) >= 2

    def would_show_a_cut(self, part: Call) -> bool:
        """Whether most of a part that fits would not, had its factors been rounded to TF32."""
        if not self._may_be_cut or any(part.args[position].dtype != np.float32 for position in self._factors):
            return False
        args = [_as_tf32(each) if at in self._factors else each for at, each in enumerate(part.args)]
        measures = compare(replace(part, args=tuple(args)), self.rule, self._sound).measures
        return all(np.count_nonzero(each.wrong) > max(ENOUGH_ELEMENTS, each.got.size / 2) for each in measures)

    def _few_terms(self) -> Blockwise:
        values = {position: self._signs(position) * self._significands(position) for position in self._factors}
        last = self._factors[-1]
        values[last] = self._thinned(values[last], 4 / max(self.terms, 1))
        return Blockwise(self._filled(values, same_memory=False, addends=False), self.rule, self._for_a_precision)

    @cached_property
    def has_narrow_sums(self) -> bool:
        """Lost updates spoil long sums too. But only a narrow accumulator also cuts the digits of a few terms."""
        are_few = sum(each.size for each in arrays_in([own.value for own in self.call.outputs])) < ENOUGH_ELEMENTS
        if not any(self._loses_positive_sums() for _ in range(REPEATS if are_few else 1)):  # or right by chance
            return False
        if self.call.storage.bits < FLOAT32.bits:
            return True
        return any(_loses_digits(self._few_terms(), Arithmetic.sound(FLOAT32)) for _ in range(SPARSE_TRIALS))

    @cached_property
    def rounds_partial_sums(self) -> bool:
        """Whether a few terms, far apart, come out worse than rounded once. A long sequence does not harm so few."""
        return _loses_digits(self._few_terms(), Arithmetic.sound(self.call.storage))

    def _loses_positive_sums(self) -> bool:
        """Whether sums of positive terms, whose partial sums are the largest, come out worse than in float32."""
        values = {position: self._significands(position) for position in self._factors}
        trial = self._filled(values, same_memory=False, addends=False)
        storage = min(self.call.storage, FLOAT32, key=lambda each: each.bits)
        blocks = Blockwise(trial, self.rule, self._for_a_precision)
        comparison, _ = blocks.worst(replace(Arithmetic.sound(storage), sums=Sums.ONE_SIDED))
        if comparison.fits:
            return False
        measure = comparison.worst
        # A precision shows in a good share of the sums; a fault in a row or a tile does not.
        return bool(np.count_nonzero(measure.wrong) > 0.1 * np.count_nonzero(measure.expected))

    @property
    def _for_a_precision(self) -> Limits:
        """A precision shows everywhere, so a sample of a large result will do."""
        return replace(self.limits, work=min(self.limits.work or SAMPLED_WORK, SAMPLED_WORK))

    @property
    def _factors(self) -> list[int]:
        return [position for position in self.witness.factors if self._has_array(position)]

    def _has_array(self, position: int) -> bool:
        return position < len(self.call.args) and is_float(self.call.args[position])

    def _filled(self, values: dict[int, Array], same_memory: bool = True, addends: bool = True) -> Call:
        args = list(self.call.args)
        witness = self.witness
        for position in filter(self._has_array, (*witness.factors, *witness.addends, *witness.zeros)):
            if position in witness.zeros or (position in witness.addends and not addends):
                args[position] = np.zeros_like(args[position])
            else:
                filling = values[position] if position in values else self._signs(position)
                args[position] = filling.astype(args[position].dtype, copy=False)
        return self.rerun(args, same_memory=same_memory)

    def _signs(self, position: int) -> Array:
        like = self.call.args[position]
        bits = np.unpackbits(np.frombuffer(self._random.bytes(like.size // 8 + 1), np.uint8), count=like.size)
        signs = bits.view(np.int8)
        signs += signs
        signs -= 1
        return _laid_out_like(like, signs)

    def _significands(self, position: int) -> Array:
        # Small enough that float16 holds their sum.
        scale = 2.0 ** -math.ceil(math.log2(max(self.terms, 1)) / 2 / len(self._factors))
        values = self._uniform(self.call.args[position])
        values += 1
        values *= scale
        return values

    def _thinned(self, values: Array, density: float) -> Array:
        return np.asarray(values * (self._uniform(values) < density))

    def _uniform(self, like: Array) -> Array:
        return _laid_out_like(like, self._random.random(like.size, dtype=np.float32))


def _loses_digits(few_terms: Blockwise, sound: Arithmetic) -> bool:
    """What a narrow format takes from a few random terms differs for each result. A wrong factor takes one share."""
    comparison, _ = few_terms.worst(sound)
    return not comparison.fits and not has_one_exact_factor(comparison.worst)


def _as_tf32(values: Array) -> Array:
    step = 1 << (FLOAT32.bits - TF32.bits)
    return np.asarray((values.view(np.int32) + step // 2) & -step).view(np.float32)


def _laid_out_like(like: Array, flat: Array) -> Array:
    """With its axes in the same order in memory, which spares a slow transposing copy."""
    order = np.argsort([-abs(stride) for stride in like.strides], kind="stable").astype(int)
    return flat.reshape([like.shape[axis] for axis in order]).transpose(np.argsort(order))


def _uses_its_allowance(measure: Measure) -> bool:
    """Cut factors show in most elements. A float32 formula that cancels fits their allowance too, but far inside."""
    ratios = measure.ratio[measure.expected != 0]
    return bool(ratios.size and np.quantile(ratios, 0.75) > LEAST_SHARE)


def _lone_errors(measure: Measure, storage: Format) -> Measure | None:
    """A transform's noise reaches most elements. Where nearly all are exact there was none, so the rest must be too."""
    strict = replace(measure, allowance=LONE_ULPS * storage.ulp(np.maximum(np.abs(measure.expected), 1)))
    is_rare = np.count_nonzero(measure.error) <= LONE_SHARE * np.count_nonzero(np.abs(measure.expected) > 1)
    return strict if is_rare and strict.wrong.any() else None


def _is_transform_noise(comparison: Comparison) -> bool:
    """Whether errors scatter around zero, as Winograd's and an FFT's do. A lost or extra term is a whole number."""
    for measure in comparison.measures:
        if not measure.wrong.any():
            continue
        signed = widen(measure.got) - measure.expected
        error = np.abs(signed)
        if not np.isfinite(error).all():
            return False
        # A wrong factor or offset goes with the values or with a constant, and noise goes with neither.
        for pattern in (measure.expected, np.ones(error.shape)) if error.size >= 4 * ENOUGH_ELEMENTS else ():
            if abs(np.vdot(pattern, signed)) ** 2 > np.vdot(pattern, pattern).real * np.vdot(error, error) / 2:
                return False
        scatter = math.sqrt(np.mean((error - np.rint(error)) ** 2))
        if scatter < CLEAR_SCATTER and np.any(measure.wrong & (error > max(0.5, 10 * scatter))):
            return False
    return True
