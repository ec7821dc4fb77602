"""Accounts of time, so that checking takes a given share of the program's own."""

from __future__ import annotations

import random

from ulprit.containment import clock

RESERVE_SECONDS = 10.0  # chosen: of the program's time, whose share is there at the start and can be saved up
PAY_SECONDS = 0.05  # chosen: how often an account is brought up to date
PASSING_SECONDS = 10e-6  # chosen: what seeing a call costs, whether it is checked or not


class Account:
    """The program's time pays into it, and checks are paid from it."""

    def __init__(self, percent: float, reserve_seconds: float = RESERVE_SECONDS) -> None:
        self.percent, self._share = percent, percent / 100
        self._reserve = self._balance = self._share * reserve_seconds
        self._latest, self._calls = clock.monotonic(), 0

    def is_spent(self, calls: int = 1) -> bool:
        """So many calls have been seen since the last question."""
        now, self._calls = clock.monotonic(), self._calls + calls
        if now - self._latest > PAY_SECONDS:
            earned = self._share * (now - self._latest)
            # Where seeing the calls alone takes the whole share, some are checked all the same.
            self._pay(earned - min(self._calls * PASSING_SECONDS, earned / 2))
            self._latest, self._calls = now, 0
        return self._funds <= 0

    @property
    def _funds(self) -> float:
        return self._balance

    def _pay(self, earned: float) -> None:
        self._balance = min(self._balance + earned, 2 * self._reserve)

    def charge(self, seconds: float) -> None:
        """The time of a check earns nothing either."""
        self._balance -= seconds * (1 + self._share)


class Budget(Account):
    """`--budget`. The first check of a large signature can cost as much as thousands of later checks of small ones.

    So first checks are paid from savings, which get up to three quarters of the income, and neither kind starves.
    """

    def __init__(self, percent: float) -> None:
        super().__init__(percent, RESERVE_SECONDS / 2)
        self._savings, self._most_spent, self._draws = self._reserve, 0.0, random.Random(0)

    @property
    def _funds(self) -> float:
        return self._balance + max(self._savings, 0.0)

    def _pay(self, earned: float) -> None:
        saved = min(earned * 3 / 4, 2 * self._reserve - self._savings)
        self._savings += saved
        super()._pay(earned - saved)

    def affords_a_first(self, estimate: float) -> bool:
        """Cheap ones come first."""
        return self._savings >= min(estimate, self._reserve)

    def charge_a_first(self, seconds: float) -> None:
        self._savings -= seconds * (1 + self._share)

    def affords(self, spent: float) -> bool:
        """One more check of a signature whose checks have taken so many seconds. The more, the fuller it has to be.

        A random margin keeps the checks from always falling on the same call of a step.
        """
        self._most_spent = max(self._most_spent, spent)
        return self._balance > self._reserve * spent / self._most_spent * self._draws.uniform(0.25, 0.75)
