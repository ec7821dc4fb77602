"""Which calls a rank has time to note. Ranks cannot agree on that, so they all prefer the same calls."""

from __future__ import annotations

import xxhash

from ulprit.session.budget import RESERVE_SECONDS, SECONDS_A_BYTE, Account, Budget

PERCENT = 10.0  # chosen: of the program's time, without a budget
OPENING_SECONDS = 60.0  # chosen: whose share is there at the start, so that a short job has all its calls noted


class Share(Account):
    """Each call draws a lot from its number, and is noted if that is below a level which falls as the account empties.

    So the calls that the slowest rank notes are among those of every other. Under a budget it takes up to half of that.
    """

    def __init__(self, budget: Budget | None) -> None:
        super().__init__(*((PERCENT, OPENING_SECONDS) if budget is None else (budget.percent / 2, RESERVE_SECONDS)))
        self.budget = budget

    def takes(self, number: int, size: int) -> bool:
        """`size` is in bytes."""
        if self.is_spent():
            return False
        price = min(size * SECONDS_A_BYTE, self._reserve)
        lot = xxhash.xxh3_64_intdigest(str(number).encode()) / 2**64
        return lot < (self._funds / max(self._reserve / 2, price)) ** 2

    def charge(self, seconds: float) -> None:
        super().charge(seconds)
        if self.budget is not None:
            self.budget.charge(seconds)
