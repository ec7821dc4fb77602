"""Accounts of time, so that checking takes a given share of the program's own."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from ulprit.containment import clock

RESERVE_SECONDS = 10.0  # chosen: of the program's time, whose share is there at the start and can be saved up
PAY_SECONDS = 0.05  # chosen: how often an account is brought up to date
PASSING_SECONDS = 10e-6  # chosen: what seeing a call costs, whether it is checked or not
SECONDS_A_SCREEN, SECONDS_A_BYTE = 2e-4, 2e-9  # measured on a CPU, roughly. They only set the order of first checks
SMALL_FIRST = 2 * SECONDS_A_SCREEN  # chosen: such a one need not wait for the savings while others are repeated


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


@dataclass
class _Turns:
    """Of one signature, graph or executable. Its price is the cheaper of two, so that one audit does not count."""

    earlier: float = math.inf  # seconds
    latest: float = 0.0
    ended: float = 0.0
    is_open: bool = False  # granted, and not yet charged
    is_from_savings: bool = False


class Budget(Account):
    """`--budget`. The first check of a large signature can cost as much as thousands of later checks of small ones.

    So first checks are paid from savings, which get up to three quarters of the income, and neither kind starves.
    """

    def __init__(self, percent: float) -> None:
        super().__init__(percent, RESERVE_SECONDS / 2)
        self._savings = self._reserve
        self._turns: WeakKeyDictionary[object, _Turns] = WeakKeyDictionary()

    @property
    def _funds(self) -> float:
        return self._balance + max(self._savings, 0.0)

    def _pay(self, earned: float) -> None:
        saved = min(earned * 3 / 4, 2 * self._reserve - self._savings)
        self._savings += saved
        super()._pay(earned - saved)

    def grants(self, signature: object, size: Callable[[], int], calls: int = 1) -> bool:
        """A turn, which stays granted until it is charged. First checks come by the `size` of the inputs, in bytes."""
        if self.is_spent(calls):
            return False
        if (turns := self._turns.get(signature)) is None:
            estimate = SECONDS_A_SCREEN + SECONDS_A_BYTE * size()
            is_from_savings = self._savings >= min(estimate, self._reserve)
            if not (is_from_savings or (estimate <= SMALL_FIRST and self._balance > 0)):
                return False
            turns = self._turns[signature] = _Turns(estimate, is_open=True, is_from_savings=is_from_savings)
        elif not turns.is_open and self._has_waited(turns):
            turns.earlier, turns.latest, turns.is_open, turns.is_from_savings = turns.latest, 0.0, True, False
        return turns.is_open

    def _has_waited(self, turns: _Turns) -> bool:
        """Each waits for the same multiple of its price, so all get equal time. It grows as the account runs low."""
        if self._balance <= 0:
            return False
        multiple = ((self._reserve / 2 / self._balance) ** 2 - 1) / self._share
        return clock.monotonic() - turns.ended >= multiple * min(turns.earlier, turns.latest)

    def charge_to(self, signature: object, seconds: float) -> None:
        """Its latest turn, which may be charged in several parts."""
        turns = self._turns.setdefault(signature, _Turns())
        turns.latest, turns.ended, turns.is_open = turns.latest + seconds, clock.monotonic(), False
        if turns.is_from_savings:
            self._savings -= seconds * (1 + self._share)
        else:
            self.charge(seconds)
