"""The named shortcuts that make a result `imprecise` instead of a bug, in the order in which they are tried.

Bounds and jittered runs climb the same ladder. Each has an `evidence.py`: how it models a rung, and what has to show.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from ulprit.numerics.arithmetic import Arithmetic, Notes
from ulprit.numerics.drift import DRIFTING_TERMS
from ulprit.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, TF32, Format
from ulprit.verdicts import Cause


class Rung(Enum):
    FLUSH = auto()
    OF_A_RULE = auto()  # declared in it with `shortcut(...)`
    OVERFLOW = auto()
    CUT = auto()
    FLOAT8_SUMS = auto()
    SPLIT_SUMS = auto()
    LONG_SUM = auto()
    NARROW_STEPS = auto()  # that can be seen, and so rounded in the reference too
    INNER_STEPS = auto()  # inside of one op
    NARROW_SUMS = auto()
    STALL = auto()
    OWN_DTYPE = auto()  # of a sum that is known to be kept in it
    DRIFT = auto()
    # These need no search: the errors themselves say what they would have to be.
    SATURATION = auto()
    CONSTANTS = auto()


@dataclass(frozen=True)
class Shortcut:
    """`description` completes "... because". `declared` are the rule's own shortcuts that it takes."""

    rung: Rung
    cause: Cause
    description: str = field(compare=False)
    format: Format | None = None
    declared: frozenset[str] = frozenset()
    is_a_guess: bool = False


FLUSH = Shortcut(Rung.FLUSH, Cause.FLUSH, "subnormal numbers are flushed to zero")
UNSHOWN_FLUSH = replace(FLUSH, is_a_guess=True)  # neither inputs nor results are flushed, but inner steps may be
SATURATION = Shortcut(
    Rung.SATURATION,
    Cause.ROUNDING_MODE,
    "a result that overflows stops at the largest finite number, as under rounding toward zero",
)
FLOAT8_SUMS = Shortcut(
    Rung.FLOAT8_SUMS, Cause.ACCUMULATOR, "float8 tensor cores add with about 13 bits", replace(FLOAT32, bits=14)
)
OWN_DTYPE = Shortcut(Rung.OWN_DTYPE, Cause.ACCUMULATOR, "a sum is kept in its own dtype")
DRIFT = Shortcut(
    Rung.DRIFT,
    Cause.ACCUMULATOR,
    f"{OWN_DTYPE.description}, where like terms, or runs of one sign, round one way",
    is_a_guess=True,
)


def cut(to: Format) -> Shortcut:
    return Shortcut(Rung.CUT, Cause.OPERANDS, f"its factors are cut to {to.name}, {to.bits} significant bits of 24", to)


def narrow_steps(to: Format) -> Shortcut:
    return Shortcut(Rung.NARROW_STEPS, Cause.INTERMEDIATES, f"some of its inputs or steps are rounded to {to.name}", to)


def of_the_rule(notes: Notes) -> Iterator[Shortcut]:
    """Each by itself, and then all together."""
    own = dict(notes.shortcuts)
    for taken in [*([each] for each in own), *[list(own)] * (len(own) > 1)]:
        yield Shortcut(Rung.OF_A_RULE, own[taken[0]], " and ".join(taken), declared=frozenset(taken))


def ladder(storage: Format | None, notes: Notes) -> Iterator[Shortcut]:
    """The most specific come first. `storage` is None for integers, which only a cut or a coarse sum may move."""
    terms = notes.longest_sum
    cuts = [cut(TF32), cut(BFLOAT16)] * (terms > 1 and storage in (FLOAT32, None))
    kept_in = notes.sums_kept_in if terms > DRIFTING_TERMS else set()
    in_their_dtype = [OWN_DTYPE] * any(each.bits < FLOAT32.bits for each in kept_in) + [DRIFT] * bool(kept_in)
    if storage is None:
        yield from (*cuts, *in_their_dtype)
        return
    yield FLUSH
    yield from of_the_rule(notes)
    steps = Arithmetic.sound(storage).steps
    limit = storage if storage == FLOAT16 else steps  # a formula's steps may lawfully be in 16 bits
    yield Shortcut(
        Rung.OVERFLOW,
        Cause.OVERFLOW,
        f"an intermediate result overflows {limit.name}, although the true result does not",
    )
    yield from cuts
    if terms > 1:
        yield FLOAT8_SUMS
        if storage.bits < FLOAT32.bits:
            description = f"partial sums are rounded to {storage.name}, as where a library splits a product (split-K)"
            yield Shortcut(Rung.SPLIT_SUMS, Cause.ACCUMULATOR, description, storage)
        yield Shortcut(
            Rung.LONG_SUM,
            Cause.LONG_SUM,
            f"up to {terms:,} terms are added in so long a sequence that the rounding errors pile up",
        )
    narrower = [each for each in (FLOAT32, FLOAT16, BFLOAT16) if each.bits < storage.bits >= FLOAT32.bits]
    yield from map(narrow_steps, narrower)
    for narrow in narrower:
        description = f"a step, a constant or an approximation is less precise, though no worse than {narrow.name}"
        yield Shortcut(Rung.INNER_STEPS, Cause.INTERMEDIATES, description, narrow)
    for narrow in (narrower or [storage]) if terms > 1 else ():
        description = f"it accumulates in {narrow.name}, which has {narrow.bits} significant bits"
        yield Shortcut(Rung.NARROW_SUMS, Cause.ACCUMULATOR, description, narrow)
    if storage.bits < FLOAT32.bits and terms * storage.u > 1:
        yield Shortcut(Rung.STALL, Cause.ACCUMULATOR, f"a long sum in {storage.name} has stopped growing", storage)
    yield from in_their_dtype
