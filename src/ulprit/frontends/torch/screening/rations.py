"""Which eager calls a budget pays for."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.tensors import is_dense, tensors_in
from ulprit.frontends.torch.screening.copies import size_in_bytes
from ulprit.frontends.torch.screening.planner import Planner
from ulprit.frontends.torch.screening.profiles import Profile
from ulprit.session.budget import Budget

SECONDS_A_SCREEN, SECONDS_A_BYTE = 2e-4, 2e-9  # measured on a CPU, roughly. They only set the order of the signatures
SMALL_FIRST = 2 * SECONDS_A_SCREEN  # chosen: such a signature need not wait for the savings while others are repeated
LONGEST_REST = 16  # chosen: calls that are left out unread after a refusal, since reading a signature takes time too


class Rations:
    def __init__(self, budget: Budget, planner: Planner) -> None:
        self._budget, self._planner = budget, planner
        self._draws, self._resting, self._unread = random.Random(0), 0, 0
        self._granted: Profile | None = None
        self._is_from_savings = False

    def grants(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """A call that is granted stays so until it has been charged."""
        self._unread += 1
        if self._resting and self._planner.route(op).classes:
            self._resting -= 1
            return False
        calls, self._unread = self._unread, 0
        if self._granted is not None or not self._budget.is_spent(calls):
            profile = self._planner.profile(op, args, kwargs)
            if profile is self._granted or self._affords(profile, args):
                self._granted = profile
                return True
        self._granted, self._resting = None, int(self._draws.random() * LONGEST_REST)
        return False

    def _affords(self, profile: Profile, args: Sequence[Any]) -> bool:
        if not profile.seconds:
            profile.seconds = SECONDS_A_SCREEN + SECONDS_A_BYTE * size_in_bytes(filter(is_dense, tensors_in(args)))
        self._is_from_savings = not profile.checks and self._budget.affords_a_first(profile.seconds)
        if self._is_from_savings or (not profile.checks and profile.seconds > SMALL_FIRST):
            return self._is_from_savings
        return self._budget.affords(profile.seconds)

    def charge(self, profile: Profile, seconds: float) -> None:
        self._granted = None
        is_first = profile.checks == 1
        (self._budget.charge_a_first if is_first and self._is_from_savings else self._budget.charge)(seconds)
        profile.seconds += 0.0 if is_first else seconds
