"""The experiments on one failing call, in the order of their worth, since time may run out."""

from __future__ import annotations

from dataclasses import dataclass, field

from ulprit.diagnosis import values
from ulprit.diagnosis.experiments import CHEAP_ELEMENTS, Experiments, Misfit
from ulprit.diagnosis.shrink import Shrinker
from ulprit.diagnosis.signature import lost_terms
from ulprit.diagnosis.trial import Trial
from ulprit.diagnosis.triggers import Triggers
from ulprit.report.diagnosis import Rate, SizeScan

NOT_AGAIN = "copies of its inputs did not show the fault, which is rare or needs something that they lack"


@dataclass
class Results:
    """`smallest` is the simplest trial that was seen to fail, with `misfit` and at `smallest_rate`."""

    smallest: Trial
    misfit: Misfit | None
    rate: Rate | None = None
    smallest_rate: Rate | None = None
    triggers: list[str] = field(default_factory=list)
    irrelevant: list[str] = field(default_factory=list)
    workarounds: list[str] = field(default_factory=list)
    needed_settings: list[str] = field(default_factory=list)
    sizes: list[SizeScan] = field(default_factory=list)
    signature: str | None = None
    notes: list[str] = field(default_factory=list)
    has_recurred: bool = False


def investigate(experiments: Experiments) -> Results:
    subject = experiments.subject
    start = subject.trial
    on_signs = start.changed(lambda each: each.name in (*subject.factors, *subject.addends), fill=values.SIGNS)
    if subject.misfit is None:  # only the exact witness has shown it
        start = on_signs
    results = Results(start, subject.misfit)
    with experiments.share(0.25):
        repeated = experiments.measure_rate(start)
    results.rate = results.smallest_rate = experiments.rate
    is_large = start.elements > CHEAP_ELEMENTS
    if not repeated.failures and (repeated.runs or not is_large):
        missing = "there was no time to run it again" if experiments.ran_out else "it could not be run again"
        missing = NOT_AGAIN if repeated.runs else missing
        results.notes.append(f"{missing}, so no trigger is known and the repro is not shrunk")
        return results

    # Triggers of a cheap call come first: they matter more than a small repro.
    shrinker, triggers = Shrinker(experiments, start), Triggers(experiments, start)
    if not is_large:
        with experiments.share(0.4):
            _vary(triggers)
    with experiments.share(0.8 if is_large else 0.9):
        shrinker.shrink()
    results.smallest, results.smallest_rate = shrinker.best, experiments.rate
    results.misfit = experiments.outcome(shrinker.best).misfit or results.misfit
    results.has_recurred = experiments.has_recurred
    if shrinker.best == start and experiments.rate is None:
        results.notes.append("it is too large to repeat in time and no smaller call went wrong, so it is not shrunk")
        if subject.factors:  # spares a huge side file; the fresh process will tell whether it shows the fault
            results.smallest, results.misfit = on_signs, Misfit.of_one_term(subject.misfit)
    if results.rate is None and experiments.rate is not None:
        results.rate = experiments.rate
        results.notes.append("the call is too large to repeat in time, so the rate is that of a smaller one")
    if is_large and experiments.rate is not None and experiments.outcome(shrinker.best).failures:
        triggers = Triggers(experiments, shrinker.best)
        _vary(triggers)
        results.notes += ["triggers and workarounds were tested on the shrunk call"] * (shrinker.best != start)
    results.signature = lost_terms(experiments, shrinker.best) if subject.is_wrong_result else None

    sizes = _size_triggers(shrinker) if experiments.rate else []
    if sum(scan.threshold is not None for scan in shrinker.scans) > 1:
        results.notes.append("each threshold holds with the other sizes as they are in the repro")
    results.notes += [text for scan in shrinker.scans for text in scan.doubts()]
    results.triggers = [*triggers.found, *sizes]
    results.irrelevant, results.workarounds = triggers.irrelevant, triggers.workarounds
    results.needed_settings = triggers.needed_settings
    results.sizes = [scan.result() for scan in shrinker.scans if scan.is_clear and experiments.rate]
    if results.sizes and not sizes and all(scan.is_always_wrong for scan in shrinker.scans):
        results.irrelevant += _irrelevant_sizes(shrinker)
    return results


def _irrelevant_sizes(shrinker: Shrinker) -> list[str]:
    varied = {(slot.name, slot.position) for scan in shrinker.scans for slot in scan.dimension.slots}
    is_every_axis = all((each.name, at) in varied for each in shrinker.best.operands for at in range(len(each.shape)))
    if is_every_axis and not any(1 in scan.right for scan in shrinker.scans):
        return ["the sizes"]
    return [f"the size of {scan.dimension}" + ", from 2 on" * (1 in scan.right) for scan in shrinker.scans]


def _size_triggers(shrinker: Shrinker) -> list[str]:
    found = [text for scan in shrinker.scans for text in scan.triggers(shrinker.merged.get(scan.dimension, []))]
    if (count := shrinker.shortest_list) is not None:
        found.insert(0, f"the number of tensors in its lists: right up to {count - 1}, wrong from {count}")
    return found


def _vary(triggers: Triggers) -> None:
    triggers.vary_memory()
    triggers.vary_dtype()
    triggers.vary_device()
    triggers.vary_values()
    triggers.vary_indices()
    triggers.vary_options()
    triggers.vary_settings()
