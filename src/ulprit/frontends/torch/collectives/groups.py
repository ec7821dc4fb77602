"""What is kept about each process group, without keeping it alive."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.runtime.transparency import c10d
from ulprit.processes.meeting import Meeting
from ulprit.session.collectives.exchange import Exchange
from ulprit.session.collectives.numbering import Numbering
from ulprit.verdicts import Kind


@dataclass
class Channel:
    """One backend of one group."""

    name: str
    life: int  # how many of that name there have been: after `destroy_process_group`, names and counters start again
    numbering: Numbering = field(default_factory=Numbering)
    token: str | None = None  # empty if it cannot be had


class Groups:
    def __init__(self) -> None:
        self._channels: WeakKeyDictionary[Any, dict[str, Channel]] = WeakKeyDictionary()
        self._lives: Counter[str] = Counter()
        self.exchanges: dict[str, Exchange] = {}
        self._owners: WeakValueDictionary[str, Any] = WeakValueDictionary()  # of the exchanges
        self._left: dict[str, Meeting] = {}

    def channel(self, group: Any, backend: Any) -> Channel:
        if not (name := c10d.name_of(group, backend)):
            raise NoJudgement("its group has no name, by which its ranks could find each other", Kind.NOT_OBSERVABLE)
        channels = self._channels.setdefault(group, {})
        if name not in channels:
            self._lives[name] += 1
            channels[name] = Channel(name, self._lives[name])
            if (earlier := self.exchanges.pop(name, None)) is not None:
                earlier.conclude(0.0)
                self._left[name] = earlier.meeting
            if (meeting := self._left.pop(name, None)) is not None:
                meeting.leave(keeps_notes=False)  # a rank that starts its check now would take them for new
            self.sweep()
        return channels[name]

    def exchange(self, group: Any, channel: Channel) -> Exchange:
        if channel.name not in self.exchanges:
            if channel.token is None:
                channel.token = c10d.token_of(group, f"{channel.name}/{channel.life}")
            if not channel.token:
                raise NoJudgement(
                    "its group has no store, in which its ranks could find each other", Kind.NOT_OBSERVABLE
                )
            self.exchanges[channel.name] = Exchange(channel.token, c10d.members_of(group), group.rank())
            self._owners[channel.name] = group
        return self.exchanges[channel.name]

    def sweep(self) -> None:
        """Leaves the exchanges of groups that are gone, once their last calls are judged."""
        for name, exchange in list(self.exchanges.items()):
            if (group := self._owners.get(name)) is None or c10d.is_destroyed(group):
                exchange.retire()
            if exchange.is_over:
                self._left[name] = self.exchanges.pop(name).meeting
                exchange.meeting.leave()

    def leave(self) -> None:
        while self.exchanges:
            self.exchanges.popitem()[1].meeting.leave()
