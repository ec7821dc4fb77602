"""One look at a launch: rehearse it before it runs, and judge it afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.contracts.unwritten.suspects import Suspect
from ulprit.frontends.torch.graphs.registered import KernelReference
from ulprit.frontends.torch.launches import hazards
from ulprit.frontends.torch.launches.event import LaunchEvent
from ulprit.frontends.torch.launches.launch import Launch
from ulprit.frontends.torch.launches.memory import regions_of, storage_bytes
from ulprit.frontends.torch.launches.reference import Comparison
from ulprit.frontends.torch.launches.rehearsal import Rehearsal
from ulprit.frontends.torch.launches.source import Traits
from ulprit.frontends.torch.launches.unwritten import Passage
from ulprit.frontends.torch.pipeline import Pipeline
from ulprit.judging.launches.footprint import outside_the_views
from ulprit.judging.launches.variation import Freedom, differences
from ulprit.numerics.formats import Array
from ulprit.report.ledger import Method
from ulprit.report.source_lines import where
from ulprit.rules.rule import Reference
from ulprit.session.memory import require_room
from ulprit.settings import Depth
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

COPIES_ON_THE_HOST = 12  # chosen: the storages, a few results with their guards, and flags
NEEDS_A_REFERENCE = "a Triton kernel's values need a reference: see ulprit.register_reference or ulprit.verify"
CLEAN = "On copies it wrote only its tensors, depended on nothing around their storages, and gave {}"
NARROW = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
NARROW_WORDS = frozenset({"bfloat16", "float8e4nv", "float8e5"})


class Look:
    """It reads the launch's tensors, so make it unobserved."""

    def __init__(self, pipeline: Pipeline, launch: Launch, traits: Traits, reference: KernelReference | None) -> None:
        self._pipeline, self._launch, self._traits, self._reference = pipeline, launch, traits, reference
        self._is_frugal, size = pipeline.sessions.depth is Depth.AUTO, storage_bytes(launch.tensors)
        require_room(COPIES_ON_THE_HOST * size)
        with pipeline.lock:
            self._regions = regions_of(launch.tensors)
            self._passage = Passage(pipeline.checker.unwritten, self._regions)
        hazards.require_plain_values(launch, traits, self._regions)
        has_indices = any(not each.is_floating_point() and each.dtype != torch.bool for each in launch.tensors.values())
        self._freedom = Freedom(traits.has_atomics, has_indices)
        self._rehearsal: Rehearsal | None = None
        self._is_unsteady = self._hides_roundings = False

    def rehearse(self, event: LaunchEvent) -> None:
        """Gives the event the problem that shows, if any."""
        if self._traits.prints:
            if self._reference is None:
                raise NoJudgement("it prints, so it was not launched again", Kind.NOT_OBSERVABLE)
            return
        scratch = list(filter(self._reference.is_scratch, self._launch.tensors)) if self._reference else []
        rehearsal = Rehearsal(self._launch, self._regions, self._freedom, self._passage.flags, scratch)
        problem = rehearsal.problem()
        self._rehearsal, self._is_unsteady = rehearsal, problem is not None
        problems = [problem] if problem else []
        if self._reference is None and (problem is None or problem.kind is not Kind.STRAY_WRITE):
            for region, result in zip(self._regions, rehearsal.results, strict=True):
                problems += filter(
                    None, [outside_the_views(region.places, region.before, result, self._launch.integers)]
                )
        event.judgement = Judgement.combine(map(Judgement.of, problems)) if problems else event.judgement

    def conclude(self, event: LaunchEvent) -> None:
        """After the program's own launch."""
        if self._rehearsal is not None:
            with self._pipeline.lock:
                root = next(iter(self._pipeline.sessions)).root
                described = f"{event.op} at {where(event.site.line, root)}"
                self._passage.follow(self._rehearsal, described, partial(self._suspected, event))
        if self._reference is None and self._rehearsal is not None and not event.judgement.problems:
            repeat = "the same but for its atomics' last bits" if self._rehearsal.has_varied else "the same bits again"
            event.judgement = Judgement.unchecked(Kind.NO_REFERENCE, f"{NEEDS_A_REFERENCE}. {CLEAN.format(repeat)}")

    def judge(self, event: LaunchEvent) -> None:
        """Against its reference, if it has one."""
        if self._reference is not None:
            earlier = [event.judgement] * bool(event.judgement.problems)
            with torch.device("cpu"):  # the program may have set another default
                event.judgement = Judgement.combine([self._judged(self._reference, event), *earlier])
            if event.judgement.verdict is not Verdict.UNCHECKED:
                event.reference, event.method = Reference.REGISTERED, Method.FULL

    def _suspected(self, event: LaunchEvent, problem: Problem) -> Suspect:
        wanting = (each for each in self._pipeline.sessions if each.wants(event.op))
        return Suspect(problem, [(each, each.finding(event, problem)) for each in wanting])

    def _judged(self, reference: KernelReference, event: LaunchEvent) -> Judgement:
        after = [each.read() for each in self._regions]
        left = self._rehearsal.left_unwritten if self._rehearsal else {}
        comparison = Comparison(self._launch, reference, self._regions, after, left)
        judgement = comparison.outcome(self._is_frugal).judgement
        self._hides_roundings = comparison.hides_roundings
        if judgement.verdict in (Verdict.BUG, Verdict.IMPRECISE) and (doubt := self._doubt(judgement, after, event)):
            example = next((each.example for each in judgement.problems if each.example), None)
            summary = f"it does not fit its reference, but {doubt}"
            return Judgement.of(Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, summary, example))
        return judgement

    def _doubt(self, judgement: Judgement, after: Sequence[Array], event: LaunchEvent) -> str | None:
        """Why the kernel may not be to blame."""
        if self._is_unsteady:
            return "its results vary from launch to launch, as they may in another order of its work"
        is_of_memory = any(each.kind in (Kind.STRAY_WRITE, Kind.MUTATED_INPUT) for each in judgement.problems)
        if self._hides_roundings and not is_of_memory:
            return "the reference takes values out of PyTorch, where their rounding is lost: keep them in tensors"
        is_narrow = self._traits.words & NARROW_WORDS or any(e.dtype in NARROW for e in self._launch.tensors.values())
        if self._launch.is_interpreted and is_narrow and not is_of_memory:
            return "Triton's interpreter does not compute in bfloat16 and float8 as a device does"
        pairs = zip(self._rehearsal.results, after, strict=True) if self._rehearsal else None
        if pairs is not None and not any(differences(*each, self._freedom).any() for each in pairs):
            return None  # it does the same on private copies
        if is_of_memory or self._pipeline.checker.other_writers.are_possible(event.arguments):
            return "another thread, process or stream may have written its memory meanwhile"
        return None
