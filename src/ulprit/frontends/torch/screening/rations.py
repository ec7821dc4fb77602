"""Which eager calls a budget pays for."""

from __future__ import annotations

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.screening.copies import dense_bytes
from ulprit.frontends.torch.screening.planner import Planner
from ulprit.session.budget import Budget

LONGEST_REST = 16  # chosen: calls that are left out unread after a refusal, since reading a signature takes time too


class Rations:
    def __init__(self, budget: Budget, planner: Planner) -> None:
        self._budget, self._planner = budget, planner
        self._draws, self._resting, self._unread = random.Random(0), 0, 0

    def grants(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        self._unread += 1
        if self._resting and self._planner.route(op).classes:
            self._resting -= 1
            return False
        calls, self._unread = self._unread, 0
        if not self._budget.is_spent(calls):
            profile = self._planner.profile(op, args, kwargs)
            if self._budget.grants(profile, partial(dense_bytes, args), calls=0):
                self._resting = 0
                return True
        self._resting = int(self._draws.random() * LONGEST_REST)
        return False
