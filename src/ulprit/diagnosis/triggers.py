"""Varies one thing at a time. What makes the failure go away is a trigger, and often a workaround too."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ulprit.diagnosis import values
from ulprit.diagnosis.experiments import CHEAP_ELEMENTS, Experiments, TrialOutcome
from ulprit.diagnosis.trial import HOST, Operand, Trial, row_major
from ulprit.numerics.formats import format_of, widen

REAL_TYPES = ("float16", "bfloat16", "float32", "float64")
COMPLEX_TYPES = ("complex64", "complex128")
BITS = {name: own.bits for name in (*REAL_TYPES, *COMPLEX_TYPES) if (own := format_of(np.dtype(name)))}
OTHER_DRAWS = 7  # chosen: with the first, they miss a fault that strikes every other draw once in 256 times
ALIGNED = 64  # elements; the widest vector loads take 128 bytes


@dataclass
class Triggers:
    """`base` fails. It is the program's own call where that is cheap, since the smallest trial sits on an edge."""

    experiments: Experiments
    base: Trial
    found: list[str] = field(default_factory=list)
    irrelevant: list[str] = field(default_factory=list)
    workarounds: list[str] = field(default_factory=list)
    needed_settings: list[str] = field(default_factory=list)

    def vary_memory(self) -> None:
        for members in self.base.memories.values():
            for other in members[1:]:
                pair = f"{members[0].name} and {other.name}"
                copied = members[0] if other.is_written else other
                cure = f"cloning {copied.name} avoids it"
                self._vary(self.base.unshared(copied), f"{pair} share memory", f"memory shared by {pair}", cure)
        for operand in self._views() if self.experiments.subject.has_strides else ():
            self._vary_layout(operand)

    def _views(self) -> Iterator[Operand]:
        for memory, members in self.base.memories.items():
            if self.base.is_one_view(memory) and members[0].size:
                yield members[0]

    def _vary_layout(self, operand: Operand) -> None:
        name = operand.name
        back = ", and copying it back," if operand.is_written else ""
        if not operand.is_contiguous:
            cure = f"making {name} contiguous{back} avoids it"
            trigger = f"{name} is not contiguous (shape {list(operand.shape)}, strides {operand.strides})"
            self._vary(self.base.with_view(operand, pattern=None), trigger, f"the strides of {name}", cure)
        elif operand is self.base.operands[0] and operand.size > 1 and not operand.margin:
            gaps = operand.shape, tuple(2 * stride for stride in row_major(operand.shape))
            self._vary(self.base.with_view(operand, pattern=gaps), f"{name} is contiguous", f"the strides of {name}")
        if operand.offset:
            trigger = f"{name} starts at element {operand.offset} of its memory"
            if (
                operand.offset % ALIGNED
                and self.experiments.outcome(self.base.with_view(operand, offset=ALIGNED)).is_right
            ):
                trigger = f"{name} is not aligned: it starts at element {operand.offset} of its memory"
            cure = f"cloning {name}{back} avoids it"
            self._vary(self.base.with_view(operand, offset=0), trigger, f"the alignment of {name}", cure)
        if operand.is_conjugate:
            cure = f"resolving the conjugate of {name} avoids it"
            self._vary(self.base.with_view(operand, is_conjugate=False), f"{name} is a conjugate view", None, cure)

    def vary_dtype(self) -> None:
        own = self.base.dtype
        family = next((types for types in (REAL_TYPES, COMPLEX_TYPES) if own in types), ())
        if own is None or not family or self.experiments.subject.is_derivative:
            return
        outcomes = {
            other: self.experiments.outcome(self.base.retyped({own: other})) for other in family if other != own
        }
        wrong = [each for each in family if each == own or outcomes[each].is_wrong]
        # A type that would round the error away has no say.
        misfit = self.experiments.outcome(self.base).misfit
        room = max(1.0, misfit.ratio / 2 if misfit else 1.0)
        right = [each for each in outcomes if outcomes[each].is_right and 2.0 ** (BITS[own] - BITS[each]) <= room]
        if right:
            self.found.append(f"the dtype: wrong in {', '.join(wrong)}; right in {', '.join(right)}")
            wider = [each for each in right if BITS[each] > max(BITS[own], BITS["float16"])]
            self.workarounds += [f"computing it in {each} avoids it" for each in wider[:1]]
        elif len(wrong) > 1:
            self.irrelevant.append(f"the dtype ({', '.join(wrong)})")

    def vary_options(self) -> None:
        """Each option in turn is left out. Axes and types would make it another problem altogether."""
        defaults = self.experiments.subject.defaults
        for name, value in self.base.arguments if not self.experiments.subject.is_random else ():
            is_option = isinstance(value, Operand | int | float | str) and "dim" not in name
            if is_option and name in defaults and value != defaults[name]:
                arguments = tuple((each, defaults[name] if each == name else old) for each, old in self.base.arguments)
                given = f"{name} is given" if isinstance(value, Operand) else f"{name} = {value!r}"
                self._vary(replace(self.base, arguments=arguments), f"{given} (right with {defaults[name]!r})", None)

    def vary_settings(self) -> None:
        for setting in self.experiments.subject.settings:
            trial = replace(self.base, settings=((setting.name, setting.other),))
            if self._vary(trial, setting.as_trigger, setting.name, f"{setting.as_workaround} avoids it"):
                self.needed_settings.append(setting.name)

    def vary_device(self) -> None:
        own = self.base.device
        outcomes = {
            each: self.experiments.outcome(replace(self.base, device=each))
            for each in self.experiments.subject.other_devices
        }
        wrong = [own, *(each for each, outcome in outcomes.items() if outcome.is_wrong)]
        if right := [each for each, outcome in outcomes.items() if outcome.is_right]:
            self.found.append(f"the device is {' or '.join(wrong)} (right on {', '.join(right)}): suspect the hardware")
            self.workarounds.append(f"running it on {right[0]} avoids it")
        elif len(wrong) > 1:
            self.irrelevant.append(f"which device ({', '.join(wrong)})")
        if own != HOST:
            on_host = self.experiments.outcome(self.base.on_host(), runs=min(self.experiments.repeats, 20))
            self.workarounds += ["running it on the CPU avoids it"] * on_host.is_right
            self.irrelevant += ["the kind of device (the CPU is wrong too)"] * on_host.is_wrong

    def vary_values(self) -> None:
        """Each operand in turn gets ordinary values, of two kinds so that neither hides the fault by chance."""
        subject = self.experiments.subject
        numbers = [members[0] for members in self.base.memories.values() if members[0].size]
        operands = [each for each in numbers if each.is_float]
        if not operands and not subject.is_random:
            self._vary_integers([each for each in numbers if each.limit is None and each.dtype != "bool"])
        if not operands or subject.is_random or subject.has_linked_inputs or any(each.fill for each in operands):
            return
        fills = (values.NORMAL, values.RAMP)
        together = [self.base.changed(lambda each: each.is_float, fill=fill) for fill in fills]
        # Some ops say nothing about a matrix that is not positive definite.
        together.append(self.base.changed(lambda each: each.is_float and each.is_matrix, fill=values.DOMINANT_DIAGONAL))
        if any(trial != self.base and self.experiments.outcome(trial).is_wrong for trial in together):
            self.irrelevant.append("special floating-point values (it is wrong on ordinary ones too)")
            return
        for operand in operands:
            if all(self.experiments.outcome(self.base.with_fill(operand.memory, fill)).is_right for fill in fills):
                self.found.append(f"the values of {operand.name}: {self._peculiarity(operand)}")

    def vary_indices(self) -> None:
        for operand in self._views() if not self.experiments.subject.has_linked_inputs else ():
            own = self.experiments.subject.values[operand.name]
            if operand.limit is None or operand.fill or np.unique(own).size == own.size:
                continue
            # Where there are more indices than places, they cannot all differ.
            if operand.size <= operand.limit:
                distinct = [self.base.with_fill(operand.memory, fill) for fill in (values.COUNTDOWN, values.COUNT_UP)]
                if all(self.experiments.outcome(trial).is_right for trial in distinct):
                    self.found.append(f"{operand.name} holds duplicates (right where all differ)")

    def _vary_integers(self, operands: list[Operand]) -> None:
        names = [each.name for each in operands]
        small = self.base.changed(lambda each: each.name in names, fill=values.SMALL_INTEGERS)
        if names and self.experiments.outcome(small).is_right and self._on_other_draws(small).is_right:
            own = [widen(self.experiments.subject.values[name]) for name in names]
            span = f"from {min(map(np.min, own))} to {max(map(np.max, own))}"
            self.found.append(f"the values of {', '.join(names)}: they run {span} (right on values from 1 to 8)")

    def _on_other_draws(self, trial: Trial) -> TrialOutcome:
        """The first that is not right, or else the last. A few random values may miss the fault by luck."""
        runs = math.ceil(self.experiments.repeats / OTHER_DRAWS)
        for at in range(OTHER_DRAWS):
            if not (outcome := self.experiments.outcome(replace(trial, seed=trial.seed + 1 + at), runs)).is_right:
                break
        return outcome

    def _peculiarity(self, operand: Operand) -> str:
        subject = self.experiments.subject
        own = subject.values[operand.name]
        sample = widen(own.flat[:: max(1, own.size // CHEAP_ELEMENTS)]).real
        specials = [name for name, (_, is_special) in values.SPECIAL_VALUES.items() if is_special(sample).any()]
        ordinary = "right on standard normal values, and on values from 1 to 2"
        if (others := self._on_other_draws(self.base.with_fill(operand.memory, values.NORMAL))).is_wrong:
            ordinary = "right on values from 1 to 2, but only on some draws of standard normal ones"
        elif not others.is_right:
            ordinary = "right on values from 1 to 2, and on one draw of standard normal ones"
        if specials:
            return f"they include {' and '.join(specials)} ({ordinary})"
        if subject.is_elementwise:
            return f"it is worst at {values.value_at_anchor(operand, own).real:.4g} ({ordinary})"
        ties = ", with ties" * (subject.dislikes_ties and np.unique(sample).size < sample.size / 2)
        return f"they run from {sample.min():.4g} to {sample.max():.4g}{ties} ({ordinary})"

    def _vary(self, trial: Trial, trigger: str, aspect: str | None, workaround: str | None = None) -> bool:
        outcome = self.experiments.outcome(trial)
        if outcome.is_right:
            self.found.append(trigger)
            self.workarounds += [f"{workaround} (right in {outcome.runs:,} of {outcome.runs:,} runs)"] * bool(
                workaround
            )
        elif outcome.is_wrong and aspect:
            self.irrelevant.append(aspect)
        return outcome.is_right
