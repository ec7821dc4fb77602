"""From a source of difference to its cause. What was measured is kept apart from what is only likely."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from ulprit.commands.diff import evidence
from ulprit.commands.diff.alignment import op_name
from ulprit.commands.diff.evidence import ARITHMETIC, Clue, Reason, kind_of
from ulprit.commands.diff.reader import Entry
from ulprit.commands.diff.settings import SIDES, ChangedSetting, differences, reaching
from ulprit.commands.diff.sources import Origin, Source, rounding_of
from ulprit.commands.probe.measure import FLOAT8
from ulprit.report.findings import Where
from ulprit.session.trace.format import Mark, Role
from ulprit.verdicts import Cause, Verdict

MOST_OPS = 6  # chosen: named in one sentence
ADVICE = {
    Reason.ROUNDING_MODE: "round to nearest in every thread. Find the library that calls fesetround: threads that "
    "start meanwhile keep its mode",
    Reason.FLUSH: "do not load the library that was built with -ffast-math, or call torch.set_flush_denormal(False) "
    "right after it, before any parallel op",
    Reason.NONDETERMINISM: "call torch.use_deterministic_algorithms(True)",
    Reason.MATRIX_UNIT: "use the same kind of device for both runs: no setting makes two matrix units round alike",
    Reason.BUG: "send that run's repro to the vendor. Until it is fixed, ulprit run --heal puts right results in",
}
_OF_SHORTCUTS = {Cause.FLUSH: Reason.FLUSH, Cause.ROUNDING_MODE: Reason.ROUNDING_MODE}


@dataclass(frozen=True)
class Divergence:
    op: str
    where: Where
    module: str | None
    calls: list[int | None]  # its number in each trace
    count: int
    size: float  # relative to the largest value of a sample, and 0 if the sample misses it
    cause: Reason = Reason.UNKNOWN
    verdict: Verdict | None = None  # None unless the runs are known to compute the same thing
    side: str | None = None  # that has the bug, or loses precision
    measured: list[str] = field(default_factory=list)
    likely: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)
    advice: str | None = None
    variables: dict[str, str] = field(default_factory=dict)  # the advice, as an environment for both runs
    grows_from: float | None = None  # the size of an earlier difference that reaches it
    is_screened: bool = False  # and so not judged
    combines_rows: bool = False  # probably
    turn: int = 1  # how often the op has run on its line by then


def with_clues(found: Divergence, clues: list[Clue], guess: Clue, settings: list[ChangedSetting]) -> Divergence:
    cause = (clues or [guess])[0].reason
    remedies = [each for each in settings if each.advice and cause not in ADVICE]
    return replace(
        found,
        cause=cause,
        measured=[*found.measured, *dict.fromkeys(each.text for each in clues)],
        likely=[guess.text] * (not clues),
        settings=list(map(str, settings)),
        advice=found.advice or ADVICE.get(cause) or "; ".join(str(each.advice) for each in remedies) or None,
        variables={} if found.advice else {name: text for each in remedies for name, text in each.variables.items()},
    )


def explain(source: Source) -> Divergence:
    entries = [each for stretch in source.stretches for each in stretch]
    worst = min(entries, key=lambda each: (each.verdict is not Verdict.BUG, each.verdict is not Verdict.IMPRECISE))
    if source.origin is Origin.GAP and worst.verdict is not Verdict.BUG:
        worst = _naming(source.stretches)
    calls = [stretch[0].number if stretch else None for stretch in source.stretches]
    found = Divergence(worst.signature.op, worst.where, worst.module, calls, source.count, float(f"{source.size:.2g}"))
    found = replace(found, grows_from=source.grows_from, turn=worst.trace.turn_of(worst))
    if source.origin is Origin.WIRING:
        text = "it gets another view of an earlier result, or another result"
        return replace(found, cause=Reason.INPUTS, likely=[text])
    if source.origin is Origin.BATCH:
        return _combining(found, *entries)
    if source.origin is Origin.DATA:
        return _of_the_data(found, source)
    found = _judged(found, source)
    if found.verdict is Verdict.BUG:
        return with_clues(found, [Clue(Reason.BUG, f"its result is wrong in {found.side}")], Clue(Reason.BUG, ""), [])
    return _of_a_gap(found, source) if source.origin is Origin.GAP else _of_an_op(found, *entries)


def _naming(stretches: tuple[list[Entry], list[Entry]]) -> Entry:
    """The call that stands for a gap: the first of extra ones, or else the fused one where there is one."""
    if not all(stretches):
        return max(stretches, key=len)[0]
    rounded = [[each for each in own if each.verdict is not Verdict.EXACT] or own for own in stretches]
    return min(rounded, key=len)[-1]


def _judged(found: Divergence, source: Source) -> Divergence:
    for verdict in (Verdict.BUG, Verdict.IMPRECISE, Verdict.UNCHECKED):
        sides = [side for side, own in zip(SIDES, source.stretches, strict=True) if verdict in [e.verdict for e in own]]
        if sides:
            return replace(found, verdict=verdict, side=" and ".join(sides))
    marks = [[mark for each in own for mark in each.state.marks] for own in source.stretches]
    if screened := [side for side, own in zip(SIDES, marks, strict=True) if Mark.SCREENED in own]:
        return replace(found, verdict=Verdict.UNCHECKED, side=" and ".join(screened), is_screened=True)
    return replace(found, verdict=Verdict.ROUNDING)


def _typed(entry: Entry) -> str:
    return ", ".join(f"{dtype}{shape}" for dtype, shape in entry.signature.inputs) or "no array"


def _of_the_dtypes(found: Divergence, a: Entry, b: Entry) -> Divergence | None:
    for arrays in (a.signature.outputs[:1], b.signature.outputs[:1]), (a.signature.inputs, b.signature.inputs):
        for (one, _), (other, _) in zip(*arrays, strict=False):
            if one != other:
                text, advice = f"it computes in {one} in A and in {other} in B", "use the same dtype in both runs"
                return replace(found, cause=Reason.PRECISION, verdict=None, side=None, measured=[text], advice=advice)
    return None


def _of_the_data(found: Divergence, source: Source) -> Divergence:
    [a], [b] = source.stretches
    if (of_dtypes := _of_the_dtypes(found, a, b)) is not None:
        return of_dtypes
    if source.is_only_options:
        text = "its code differs" if a.signature.role is Role.FUSED else "a number or an option differs"
    elif _typed(a) != _typed(b):
        text = f"it gets {_typed(a)} in A and {_typed(b)} in B, and their first rows differ or cannot be matched"
    else:
        text = "it gets other values, which no traced call has computed"
    advice = "give both runs the same data, weights and options, and seed Python's and NumPy's generators too"
    return replace(found, cause=Reason.INPUTS, measured=[text], advice=advice)


def _is_small(size: float, entries: list[Entry]) -> bool:
    """As rounding usually is. This only words the cause; the verdicts are the judge's."""
    roundoff, factor = rounding_of("bfloat16" if each.shortcut else each.dtype for each in entries)
    return size < roundoff * factor


def _guess(entry: Entry) -> Clue:
    name = op_name(entry.signature)
    if ARITHMETIC.search(name):
        return Clue(Reason.FMA, "one side rounds a product and a sum once, or multiplies by a reciprocal")
    if entry.signature.role is Role.ELEMENTWISE:
        return Clue(Reason.LIBRARY, "the two sides approximate the function differently")
    return Clue(Reason.ORDER, "the two sides add its terms in different orders")


def _of_a_gap(found: Divergence, source: Source) -> Divergence:
    entries = [each for stretch in source.stretches for each in stretch]
    names = [list(dict.fromkeys(op_name(each.signature) for each in stretch)) for stretch in source.stretches]
    a, b = (", ".join(own[:MOST_OPS]) + ", ..." * (len(own) > MOST_OPS) or "nothing" for own in names)
    found = replace(found, verdict=None, side=None, measured=[f"here A runs {a}, and B runs {b}"])
    narrowest = [min((each.dtype[-2:] for each in stretch), default="32") for stretch in source.stretches]
    if "_to_copy" in [*names[0], *names[1]] and narrowest[0] != narrowest[1]:
        return replace(found, cause=Reason.PRECISION, advice="use the same dtype, and autocast in both runs or in none")
    is_rounded = any(each.verdict is not Verdict.EXACT for each in entries)
    if source.grows_from or not (all(source.stretches) and is_rounded and _is_small(source.size, entries)):
        return replace(found, cause=Reason.CONTROL_FLOW)
    guess = min(map(_guess, entries), key=lambda each: [Reason.ORDER, Reason.LIBRARY, Reason.FMA].index(each.reason))
    likely = ["one side fuses what the other computes in steps", guess.text]
    return replace(found, cause=guess.reason, likely=likely, advice="use the same kernel or backend in both runs")


def _modes(entry: Entry) -> tuple[str | None, bool | None]:
    return entry.state.rounding_mode, entry.state.flushes_subnormals


def _of_the_state(a: Entry, b: Entry) -> tuple[list[Clue], list[Clue]]:
    """Rounding, and flushing. The probe comes at the end, so it speaks for a call only if the state has stayed."""
    reasons = {
        Reason.ROUNDING_MODE: "the main thread's rounding mode",
        Reason.FLUSH: "the main thread flushes subnormals",
    }
    clues = [
        Clue(reason, f"{words} at this call: {one} in A, {other} in B")
        for (reason, words), one, other in zip(reasons.items(), _modes(a), _modes(b), strict=True)
        if one != other
    ]
    if all(_modes(each) == _modes(each.trace.entry(each.trace.length - 1)) for each in (a, b)):
        clues += evidence.of_the_threads([a.probe, b.probe])
    values = np.abs([a.record["sample"], b.record["sample"]])
    is_normal = np.any((values[0] != values[1]) & (values.min(0) > (2.0**-10 if a.dtype == "float16" else 2.0**-100)))
    flushing = [each for each in clues if each.reason is Reason.FLUSH and not is_normal]
    return [each for each in clues if each.reason is Reason.ROUNDING_MODE], flushing


def _settings(a: Entry, b: Entry) -> list[ChangedSetting]:
    """As they were at the call."""
    environments = [
        {**each.trace.environment, "threads": each.state.threads, "switches": each.state.switches} for each in (a, b)
    ]
    found = differences(environments, [a.signature.device, b.signature.device])
    return reaching(found, op_name(a.signature))


def _have_other_layouts(a: Entry, b: Entry) -> bool:
    """Where a call draws nothing, the hash of its inputs' layouts takes the generator's place."""
    are_comparable = a.trace.has_marks and b.trace.has_marks and a.signature.inputs == b.signature.inputs
    return are_comparable and bool(a.record["generator"] != b.record["generator"])


def _of_an_op(found: Divergence, a: Entry, b: Entry) -> Divergence:
    name, role, probes = op_name(a.signature), a.signature.role, [a.probe, b.probe]
    (rounding, flushing), settings, guess = _of_the_state(a, b), _settings(a, b), _guess(a)
    if role in (Role.RANDOM, Role.DRAW):
        return _of_a_draw(found, a, b, rounding, settings)
    if (of_dtypes := _of_the_dtypes(found, a, b)) is not None:
        return of_dtypes
    if a.verdict is b.verdict is Verdict.EXACT and a.signature.inputs == b.signature.inputs:
        return replace(
            found, verdict=None, measured=["neither result has a rounding error, so the op leaves this open"]
        )
    if a.signature.inputs != b.signature.inputs and not (rounding or settings):
        return _of_the_batch(found, a, b)
    clues = rounding + [
        Clue(_OF_SHORTCUTS.get(each.shortcut, Reason.PRECISION), f"the check finds {each.shortcut} in {side}")
        for side, each in zip(SIDES, (a, b), strict=True)
        if each.shortcut is not None and a.shortcut is not b.shortcut
    ]
    if ARITHMETIC.search(name):
        clues += evidence.of_arithmetic(probes, a.dtype)
    elif role is Role.ELEMENTWISE:
        clues += evidence.of_a_function(probes, name.removeprefix("_foreach_").removesuffix("_backward"), a.dtype)
    else:
        kind = "matmul" if role is Role.FUSED else kind_of(name)
        if any(dtype.startswith("float8") for dtype, _ in a.signature.inputs):
            clues += evidence.of_matrix_units(probes, kind, FLOAT8.name)
        clues += list(evidence.of_repeats(probes, kind, a.dtype)) or evidence.of_sums(probes, kind, a.dtype)
        if _have_other_layouts(a, b):
            found = replace(found, measured=["its inputs have the same values, at other strides or offsets"])
            if not settings and not clues:
                guess = Clue(Reason.ORDER, f"the kernel depends on the layout, so {guess.text}")
                found = replace(found, advice="give its inputs the same strides and alignment in both runs")
        elif not settings and found.verdict is not Verdict.UNCHECKED:
            guess = Clue(Reason.NONDETERMINISM, "no setting differs, so the order of its additions varies by itself")
    if Verdict.UNCHECKED in (a.verdict, b.verdict) and not _is_small(found.size, [a, b]):
        return replace(found, settings=list(map(str, settings)))  # nothing links it to what the probes show
    if any(each.reason is Reason.PRECISION for each in clues[:1]) and not any(each.advice for each in settings):
        found = replace(found, advice="turn off TF32 or its like in the vendor's settings")
    return with_clues(found, clues + flushing, guess, settings)


def _of_a_draw(
    found: Divergence, a: Entry, b: Entry, rounding: list[Clue], settings: list[ChangedSetting]
) -> Divergence:
    found, guess = replace(found, verdict=None, side=None), Clue(Reason.RANDOM, "")
    if a.signature.device.partition(":")[0] != b.signature.device.partition(":")[0]:
        text, advice = "each kind of device has a generator of its own", "draw on the CPU, and move the result"
    elif a.record["generator"] != b.record["generator"]:
        text, advice = "the generator is in another state", "seed both runs alike, and draw the same things before"
    elif a.signature.outputs != b.signature.outputs:
        text, advice = "draws of different shapes use the generator differently", "draw the same shape, and slice it"
    else:
        return with_clues(found, rounding or [Clue(Reason.RANDOM, "the same seed gives other bits")], guess, settings)
    return with_clues(replace(found, advice=advice), [Clue(Reason.RANDOM, text)], guess, [])


def _batches(a: Entry, b: Entry) -> list[str]:
    return [f"the batch: it gets {_typed(a)} in A and {_typed(b)} in B"]


def _combining(found: Divergence, a: Entry, b: Entry) -> Divergence:
    likely = ["it combines the rows of a batch, by its definition"]
    if found.grows_from is not None:
        likely = ["it or an earlier call depends on the batch by its definition, or it magnifies rounding"]
    if not (settings := _batches(a, b) * (a.signature.inputs != b.signature.inputs)):
        likely = ["an earlier call does something else, or it magnifies rounding"]
    found = replace(found, cause=Reason.INPUTS, verdict=None, side=None, likely=likely, settings=settings)
    return replace(found, combines_rows=True)


def _of_the_batch(found: Divergence, a: Entry, b: Entry) -> Divergence:
    is_unrounded = a.verdict is b.verdict is Verdict.EXACT
    # A batch norm returns a mean only if it has taken one. Instance norms are batch norms whose means grow.
    at = int("batch_norm" in op_name(a.signature))
    own, other = (each.signature.outputs[at : at + 1] for each in (a, b))
    is_shared = own == other and any(math.prod(shape) for _, shape in own)
    if is_unrounded or is_shared or not _is_small(found.size, [a, b]):
        return _combining(found, a, b)
    guess = _guess(a)
    return replace(
        found,
        cause=guess.reason,
        measured=["the same row gets other bits in a batch of another size"],
        likely=[f"the kernel depends on the shape, so {guess.text}"],
        settings=_batches(a, b),
        advice="pad every batch to one size, and keep the row's place in it",
    )
