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
from ulprit.report.ledger import NO_CHECK_NEEDED, Tally
from ulprit.session.session import Sessions, left_out

COUNTING_SECONDS = 0.05  # chosen: for which counts are gathered before the ledgers get them, and which a kill may lose


class Bypass:
    """`is_clear` says whether nothing else has to follow a call's tensors."""

    def __init__(
        self, sessions: Sessions, planner: Planner, is_clear: Callable[[Route, Any, Any], bool], gathers: bool = True
    ) -> None:
        self._sessions, self._budget, self._planner, self._is_clear = sessions, sessions.budget, planner, is_clear
        self._counts: defaultdict[Tally, int] = defaultdict(int)
        self._next_count, self._gathering = 0.0, COUNTING_SECONDS * gathers

    def admit(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Tally | None:
        """What the call counts as, if it may come this way."""
        route = self._planner.routes.get(op)
        if route is None or route.schema.namespace != "aten" or route.is_composite:
            return None
        if not route.schema.computes:
            is_free = self._budget is not None or (not route.allocates and self._is_clear(route, args, kwargs))
            tally = NO_CHECK_NEEDED if is_free else None
        elif self._budget is not None:
            tally = self._under_a_budget(route, args, kwargs)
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
        profile.passes -= 1
        profile.unanswered += 1
        route.until_a_replay -= 1
        return profile.between

    def _under_a_budget(self, route: Route, args: Sequence[Any], kwargs: dict[str, Any]) -> Tally | None:
        assert self._budget is not None
        if not self._budget.is_spent():
            profile = route.profiles.get(route.signer.exact(args, kwargs))
            if profile is None or self._budget.affords(profile.seconds):
                return None
        first = args[0] if args else None
        return left_out(route.schema.name, first.device if isinstance(first, torch.Tensor) else devices.HOST)

    def count(self) -> None:
        counts, self._counts = self._counts, defaultdict(int)
        self._next_count = clock.monotonic() + self._gathering
        for tally, times in list(counts.items()):
            self._sessions.count(tally, times)
