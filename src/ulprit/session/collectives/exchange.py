"""One rank's side of one group: it leaves its notes, reads the others', and records its verdict on what it got.

A rank notes what it gives before the call. So once a result is complete, the notes that it depends on are there. Only
the comparison with the other ranks' results may have to come later. A rank reports its own wrong result and marks the
call. Where that mark does not come, a rank that has seen the difference reports it instead.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

import xxhash

from ulprit.containment import clock
from ulprit.containment.failures import failure_of
from ulprit.errors import NoJudgement
from ulprit.judging.collectives import digests
from ulprit.judging.collectives.alignment import Stretch, are_aligned
from ulprit.judging.collectives.digests import Digest, Place, Reduction
from ulprit.judging.collectives.verdict import DIFFERENT_CALLS, Notes, Outcome, Pieces, judge, named, senders
from ulprit.numerics.formats import Array
from ulprit.processes.meeting import FEWEST_INDEXED, FOLDER_VARIABLE, Meeting
from ulprit.report.findings import Finding
from ulprit.rules.rule import Reference
from ulprit.session.collectives.notes import Note
from ulprit.session.collectives.share import Share
from ulprit.session.event import Event
from ulprit.session.session import Session, Sessions
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

LOOK_AHEAD = 16  # chosen: later calls that are noted before a call with an uncertain number may be accused
MOST_WAITING = 256  # chosen: calls that wait for the other ranks' notes, of a few kB each
PATIENCE_SECONDS = 10.0  # chosen: for how long they do, while the program goes on
PAUSE_SECONDS = 0.005  # chosen: between two looks at the end of a check
UNALIGNED = "it does not fit the other ranks' notes, but those may be of another call: the check missed earlier ones"
UNCOMPARED = "it fits the contributions, but too few other ranks noted their results in time to compare its bits"


@dataclass
class RankEvent(Event):
    """It names its rank under any launcher, and holds no tensor."""

    described: list[str] = field(default_factory=list)
    rank: int | None = None
    host: str | None = None

    def inputs(self) -> list[str]:
        return self.described

    def key(self, problem: Problem, root: Path) -> Hashable:
        return super().key(problem, root), self.rank, problem.summary if problem.verdict is Verdict.BUG else None

    def finding(self, problem: Problem, root: Path, heals: bool) -> Finding:
        return replace(super().finding(problem, root, heals), rank=self.rank, host=self.host, collective=True)


@dataclass
class Call:
    event: RankEvent
    sessions: Sessions
    number: int
    start: int | None  # as in a `Stretch`
    kind: str
    reduction: Reduction | None
    remark: str = ""
    gave: dict[int, Note] = field(default_factory=dict)  # by rank within the group, as is the next
    got: dict[int, Note] = field(default_factory=dict)
    ended: float = 0.0
    serial: int = 0  # among the calls that this rank has noted
    outcome: Outcome | None = None  # by the notes that have been read
    findings: dict[Session, Hashable] = field(default_factory=dict)  # the keys under which its bug is counted
    awaited: list[int] = field(default_factory=list)  # ranks that got other bits, and have yet to report it


class Exchange:
    """`members` are the group's global ranks, and `own` is a position among them."""

    def __init__(self, token: str, members: Sequence[int], own: int) -> None:
        self.meeting, self._members, self._own = Meeting(token, own), members, own
        self._others = [each for each in range(len(members)) if each != own]
        self.waiting: deque[Call] = deque()
        self._serial = 0
        self._strangers: list[int] = []  # ranks for whose first note a call has waited in vain
        self._open: set[int] = set()  # the numbers of calls whose results are still to come
        self._newest = 0
        self._completed: set[tuple[Session, Hashable]] = set()  # findings with the details of a compared call
        self._retired: float | None = None

    @property
    def needs_a_look(self) -> bool:
        return bool(self.waiting) or self._retired is not None

    def retire(self) -> None:
        """Its group is gone. Results and the other ranks' notes may still come, and nobody waits for them."""
        if self._retired is None:
            self._retired = clock.monotonic()
            self.meeting.close()

    @property
    def is_over(self) -> bool:
        if self._retired is None or self.waiting:
            return False
        return not self._open or clock.monotonic() > self._retired + PATIENCE_SECONDS

    def _catch_up(self) -> None:
        self.meeting.catch_up(min([self._newest, *self._open, *(each.number for each in self.waiting)]))

    def refusal(self) -> Judgement | None:
        """Notes would cost time for nothing while a rank is known to be absent."""
        if self._strangers:
            self._catch_up()
            self._strangers = [each for each in self._strangers if not self.meeting.has_met(each)]
        return self._without(self._strangers) if self._strangers else None

    def give(self, call: Call, pieces: Mapping[Place, Array]) -> None:
        note = call.gave[self._own] = Note(call.kind, call.start, self._digests(call, pieces), call.remark)
        self.meeting.write(call.number, False, note.encoded())
        self._open.add(call.number)
        self._newest = call.number

    def withdraw(self, call: Call) -> None:
        """The other ranks are told, so that none expects its result."""
        self._open.discard(call.number)
        with suppress(OSError):
            self.meeting.write(call.number, True, Note("", call.start, {}).encoded())

    def get(self, call: Call, pieces: Mapping[Place, Array]) -> None:
        if self.meeting.has_left:
            raise NoJudgement("its group was destroyed before it ended", Kind.NOT_OBSERVABLE)
        note = call.got[self._own] = Note(call.kind, call.start, self._digests(call, pieces))
        self.meeting.write(call.number, True, note.encoded(), _tag({**call.gave[self._own].pieces, **note.pieces}))
        self._open.discard(call.number)
        call.ended, call.serial, self._serial = clock.monotonic(), self._serial, self._serial + 1
        if not pieces:  # like the source of a broadcast, it has no result
            call.event.is_recorded = True
            call.sessions.count_unneeded()
            return
        self.waiting.append(call)
        self.look()

    def _digests(self, call: Call, pieces: Mapping[Place, Array]) -> dict[Place, Digest]:
        if call.reduction is None:
            return {place: digests.of_moved(flat) for place, flat in pieces.items()}
        parts = len(self._members) if any(place.receiver is not None for place in pieces) else 1
        return {place: digests.of_reduced(flat, call.reduction, parts, call.number) for place, flat in pieces.items()}

    def look(self, is_last: bool = False) -> None:
        """Records the calls that can be judged by now."""
        self._catch_up()
        calls, self.waiting = self.waiting, deque()
        for position, call in enumerate(calls):
            is_due = len(calls) - position > MOST_WAITING or clock.monotonic() > call.ended + PATIENCE_SECONDS
            try:
                if not self._settled(call, is_last or is_due):
                    self.waiting.append(call)
            except Exception as error:
                self._record(call, Outcome(failure_of(error)))

    def conclude(self, deadline: float) -> None:
        """At the end of a check. Ranks that are in a call that they have noted get until `deadline` to go on."""
        while self.waiting and clock.monotonic() < deadline:
            self.look()
            if not any(map(self._is_about_to_note, self._others)):
                break
            time.sleep(PAUSE_SECONDS)
        self.look(is_last=True)

    def _is_about_to_note(self, rank: int) -> bool:
        numbers = {call.number for call in self.waiting}
        if any(call.start != 0 for call in self.waiting):  # its newest call may be one of these, under another number
            numbers.update(number for number, _ in islice(self.meeting.latest(rank), 1))
        is_open = any(
            self.meeting.has(rank, each, False) and not self.meeting.has(rank, each, True) for each in numbers
        )
        return (is_open or any(rank in call.awaited for call in self.waiting)) and self.meeting.is_present(rank)

    def _settled(self, call: Call, is_due: bool) -> bool:
        pieces = call.got[self._own].pieces
        needed = {rank for place in pieces for rank in senders(place, len(self._members))}
        if absent := [each for each in needed - call.gave.keys() if not self.meeting.has(each, call.number, False)]:
            # A shared file system may be slow to show a note.
            if is_due:
                self._record(call, Outcome(self._without(absent)))
            return is_due
        self._fetch(call, needed, has_ended=False)
        if any(each not in call.gave or call.gave[each].kind != call.kind for each in needed):
            raise NoJudgement(DIFFERENT_CALLS, Kind.INCONCLUSIVE)
        outcome = call.outcome = call.outcome or self._judged(call)
        is_certain = all(each.start == 0 for each in call.gave.values())
        if outcome.judgement.verdict is Verdict.BUG:
            if is_certain and not call.event.is_recorded:  # at once, since wrong data may end the program
                self._record(call, outcome)
        elif not any(place.sender is place.receiver is None for place in pieces):
            self._record(call, outcome)
            return True
        if not is_due and not all(self.meeting.has(each, call.number, True) for each in self._others):
            return False
        return self._compared(call, outcome, is_certain, is_due)

    def _compared(self, call: Call, outcome: Outcome, is_certain: bool, is_due: bool) -> bool:
        """With the other ranks' results. Equal tags spare reading them."""
        tags = {each: self.meeting.tag(each, call.number) for each in range(len(self._members))}
        alike = [rank for rank, tag in tags.items() if tag == tags[self._own]]
        odd = [rank for rank, tag in tags.items() if tag and rank not in alike]
        is_suspect = outcome.judgement.verdict is Verdict.BUG or bool(odd)
        if is_suspect and any(tag is not None and rank not in call.got for rank, tag in tags.items()):
            self._fetch(call, self._others, has_ended=True)
            outcome = call.outcome = self._judged(call)
        is_told = outcome.judgement.verdict is Verdict.BUG or any(self._has_reported(each, call) for each in alike)
        call.awaited = [each for each in odd if not (is_told or self._has_reported(each, call))]
        if is_suspect and not (is_certain or is_due or self._serial > call.serial + LOOK_AHEAD):
            return False
        if outcome.judgement.verdict is Verdict.BUG:
            if not (is_certain or self._is_aligned(call)):
                outcome = Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, UNALIGNED))
            self._record(call, outcome)
            return True
        if outcome.judgement.verdict is Verdict.ROUNDING and 2 * len(alike) <= len(tags) and not all(tags.values()):
            outcome = Outcome(Judgement.unchecked(Kind.NOT_OBSERVABLE, UNCOMPARED))
        self._record(call, outcome)
        if call.awaited and is_due and (is_certain or self._is_aligned(call)):
            self._report_for_the_awaited(call)
        return is_due or not call.awaited

    def _has_reported(self, rank: int, call: Call) -> bool:
        return self.meeting.has_reported(rank, call.number)

    def _report_for_the_awaited(self, call: Call) -> None:
        """They have stopped waiting for the other results, or have died. This rank's own call has been counted."""
        for rank in (each for each in call.awaited if each in call.got and call.got[each].kind == call.kind):
            outcome = self._judged(call, rank)
            if outcome.judgement.verdict is Verdict.BUG and self.meeting.claim(rank, call.number):
                event = replace(call.event, judgement=outcome.judgement)
                event.rank, event.host = self._blamed(call, outcome)
                call.sessions.record_problems(event)
                self._mark(call)

    def _mark(self, call: Call) -> None:
        with suppress(OSError):  # at worst it is reported twice
            self.meeting.mark_as_reported(call.number)

    def _fetch(self, call: Call, ranks: Iterable[int], has_ended: bool) -> None:
        notes = call.got if has_ended else call.gave
        for rank in (each for each in ranks if each not in notes):
            if (data := self.meeting.read(rank, call.number, has_ended)) is not None:
                notes[rank] = Note.decoded(data)

    def _judged(self, call: Call, other: int | None = None) -> Outcome:
        """What this rank got, or else an `other`."""
        gave, got = (
            {rank: n.pieces for rank, n in each.items() if n.kind == call.kind} for each in (call.gave, call.got)
        )
        outcome = judge(
            Notes(call.reduction, call.number, self._own if other is None else other, self._members, gave, got)
        )
        if outcome.judgement.verdict is not Verdict.BUG:
            return outcome
        remarks = [
            f"on {self._named([rank])}, {each.remark}" for rank, each in sorted(call.gave.items()) if each.remark
        ]
        evidence = [*remarks[:2], f"it is call {call.number + 1} of the group of {named(self._members)}"]
        if other is not None:
            evidence.append(f"{self._named([self._own])} found this in the notes, and the device and line are its own")
        bugs = (each for each in outcome.judgement.problems if each.verdict is Verdict.BUG)
        problems = (replace(each, evidence=[*each.evidence, *evidence]) for each in bugs)
        return replace(outcome, judgement=Judgement.of(*problems))

    def _is_aligned(self, call: Call) -> bool:
        def stretch(rank: int) -> Stretch:
            start, latest = call.got[rank].start, islice(self.meeting.latest(rank), FEWEST_INDEXED)
            return Stretch(start, {number: tag for number, tag in latest if tag and number >= (start or 0)})

        own = stretch(self._own)
        return all(
            each in call.got and are_aligned(own, stretch(each)) for each in {*call.gave, *call.got} - {self._own}
        )

    def _named(self, ranks: Iterable[int]) -> str:
        return named(self._members[each] for each in ranks)

    def _without(self, absent: list[int]) -> Judgement:
        if strangers := [each for each in absent if not self.meeting.has_met(each)]:
            self._strangers = strangers
            reason = f"there are no notes from {self._named(strangers)}: not checked, or on another machine"
            return Judgement.unchecked(Kind.NOT_OBSERVABLE, f"{reason} without a common {FOLDER_VARIABLE}")
        reason = "another rank did not note this call: it was not checking, or left it out by an option or to save time"
        return Judgement.unchecked(Kind.SKIPPED, reason)

    def _blamed(self, call: Call, outcome: Outcome) -> tuple[int | None, str | None]:
        """The global rank and its host."""
        rank = outcome.blamed
        return (None, None) if rank is None else (self._members[rank], call.gave[rank].host)

    def _record(self, call: Call, outcome: Outcome) -> None:
        """A bug comes again when the other ranks' results are known, which may show more."""
        event, judgement = call.event, outcome.judgement
        event.rank, event.host = self._blamed(call, outcome)
        if event.is_recorded:
            if judgement.verdict is Verdict.BUG:
                self._retell(call, judgement.problems[0])
            return
        event.judgement, event.method, event.missable = judgement, outcome.method, outcome.missable
        event.reference = None if judgement.verdict is Verdict.UNCHECKED else Reference.RANKS
        for session in call.sessions if judgement.verdict is Verdict.BUG else ():
            if session.wants(event.op):
                call.findings[session] = event.key(judgement.problems[0], session.root)
        call.sessions.record(event)
        if judgement.verdict is Verdict.BUG:
            self._mark(call)

    def _retell(self, call: Call, problem: Problem) -> None:
        """If it now names another rank or fault, the call moves to that finding."""
        for session, earlier in call.findings.items():
            key, finding = call.event.key(problem, session.root), partial(session.finding, call.event, problem)
            if key != earlier:
                session.ledger.count(key, finding)
                session.ledger.retract(earlier)
            if (session, key) not in self._completed:
                self._completed.add((session, key))
                session.ledger.amend(key, finding())


@dataclass(frozen=True)
class Noted:
    """A call whose result is still to come. `share` pays for the time that it takes."""

    exchange: Exchange
    call: Call
    share: Share | None

    def get(self, pieces: Mapping[Place, Array]) -> None:
        self.exchange.get(self.call, pieces)

    def give_up(self, judgement: Judgement) -> None:
        call = self.call
        if not call.event.is_recorded:
            call.event.judgement = judgement
            call.sessions.record(call.event)
        self.exchange.withdraw(call)

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = clock.monotonic()
        try:
            yield
        finally:
            if self.share is not None:
                self.share.charge(clock.monotonic() - started)


def _tag(pieces: Pieces) -> int:
    """Of the pieces that every rank has after the call, or 0 if there are none."""
    common = sorted(each.fingerprint for place, each in pieces.items() if place.receiver is None)
    return xxhash.xxh3_64_intdigest(repr(common).encode()) if common else 0
