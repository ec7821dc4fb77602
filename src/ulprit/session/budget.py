"""`--budget`: which calls are checked, so that checking takes a given share of the program's own time."""

from __future__ import annotations

import random

from ulprit.containment import clock

RESERVE_SECONDS = 10.0  # chosen: of the program's time, whose share is there at the start and can be saved up
PAY_SECONDS = 0.05  # chosen: how often the account is brought up to date
PASSING_SECONDS = 10e-6  # chosen: what seeing a call costs, whether it is checked or not


class Budget:
    """An account that the program's time pays into, and checks are paid from.

    A signature that has had much of the time needs a fuller account than one that has had little or none, so the time
    spreads over all signatures. A random margin keeps them from always falling on the same call of a step.
    """

    def __init__(self, percent: float, reserve_seconds: float = RESERVE_SECONDS) -> None:
        self.percent, self._share = percent, percent / 100
        self._reserve = self._balance = self._share * reserve_seconds
        self._latest, self._calls, self._most_spent = clock.monotonic(), 0, 0.0
        self._draws = random.Random(0)

    def is_spent(self) -> bool:
        """Ask once for each call that is seen."""
        now, self._calls = clock.monotonic(), self._calls + 1
        if now - self._latest > PAY_SECONDS:
            earned = self._share * (now - self._latest)
            # Where seeing the calls alone takes the whole budget, some are checked all the same.
            earned -= min(self._calls * PASSING_SECONDS, earned / 2)
            self._balance, self._latest, self._calls = min(self._balance + earned, 2 * self._reserve), now, 0
        return self._balance <= 0

    def affords(self, spent: float) -> bool:
        """One more check of a signature whose checks have taken so many seconds."""
        self._most_spent = max(self._most_spent, spent)
        return not spent or self._balance >= self._reserve * spent / self._most_spent * (0.5 + self._draws.random())

    def charge(self, seconds: float) -> None:
        """The time of a check earns nothing either."""
        self._balance -= seconds * (1 + self._share)
