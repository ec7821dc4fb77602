"""The way of most calls in a long run: views, calls between two screens, and those that a budget leaves out.

Nothing is looked at here, and every step counts. In doubt a call takes the long way, through the pipeline.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ulprit.containment import clock
from ulprit.frontends.torch.runtime import devices
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.screening.planner import Planner, Route
from ulprit.frontends.torch.screening.rations import Rations
from ulprit.report.ledger import NO_CHECK_NEEDED, Tally
from ulprit.session.session import Sessions, left_out

COUNTING_SECONDS = 0.05  # chosen: for which counts are gathered before the ledgers get them, and which a kill may lose


class Bypass:
    """`is_clear` says whether nothing else has to follow a call's tensors."""

    def __init__(
        self, sessions: Sessions, planner: Planner, is_clear: Callable[[Route, Any, Any], bool], gathers: bool = True
    ) -> None:
        self._sessions, self._planner, self._is_clear = sessions, planner, is_clear
        self._rations = None if sessions.budget is None else Rations(sessions.budget, planner)
        self._counts: defaultdict[Tally, int] = defaultdict(int)
        self._next_count, self._gathering = 0.0, COUNTING_SECONDS * gathers

    def admit(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Tally | None:
        """What the call counts as, if it may come this way."""
        route = self._planner.routes.get(op)
        if route is None or route.schema.namespace != "aten" or route.is_composite:
            return None
        if not route.schema.computes:
            is_free = self._rations is not None or (not route.allocates and self._is_clear(route, args, kwargs))
            tally = NO_CHECK_NEEDED if is_free else None
        elif self._rations is not None:
            tally = self._under_a_budget(op, route, args, kwargs)
        else:
            tally = self._between_screens(route, args, kwargs)
        if tally is not None:
            self._counts[tally] += 1
            if clock.monotonic() >= self._next_count:
                self.count()
        return tally

    def _between_screens(self, route: Route, args: Sequence[Any], kwargs: dict[str, Any]) -> Tally | None:
        profile = route.profiles.get(route.signer.exact(args, kwargs)) if route.until_a_replay > 0 else None
        if profile is None or profile.passes <= 0 or not self._is_clear(route, args, kwargs):
            return None
        if profile.accelerator is not None and devices.is_capturing(profile.accelerator):
            return None
        profile.passes -= 1
        profile.unanswered += 1
        route.until_a_replay -= 1
        return profile.between

    def _under_a_budget(self, op: Op, route: Route, args: Sequence[Any], kwargs: dict[str, Any]) -> Tally | None:
        assert self._rations is not None
        if self._rations.grants(op, args, kwargs) and self._sessions.want(route.schema.name):
            return None
        first = args[0] if args else None
        return left_out(route.schema.name, first.device if isinstance(first, torch.Tensor) else devices.HOST)

    def leaves_out(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """For a computing call that has come the long way. If so, it has been counted."""
        route = self._planner.route(op)
        if self._rations is None or route.schema.is_collective:
            return False
        if (tally := self._under_a_budget(op, route, args, kwargs)) is not None:
            self._sessions.count(tally, 1)
        return tally is not None

    def count(self) -> None:
        counts, self._counts = self._counts, defaultdict(int)
        self._next_count = clock.monotonic() + self._gathering
        for tally, times in list(counts.items()):
            self._sessions.count(tally, times)
