"""Which of a signature's calls are screened. It counts bytes, since timing a device would mean waiting for it."""

from __future__ import annotations

import math
import random

LONGEST_PERIOD = 24  # chosen: calls, of which one is screened on average
REPLAY_PERIOD = 88  # chosen: calls of an op, after which a known answer is replayed
CALL = 2**20  # measured: the host's work for one screen takes about as long as moving so many bytes
FREE = 2**11 * CALL  # chosen: a run's first screens, a few tenths of a second in all, leave out no call


class Cadence:
    def __init__(self) -> None:
        self._free, self._draws = FREE, random.Random(0)

    def calls_until_the_next(self, cost: float, affordable: float) -> int:
        """After a screen that costs so many bytes, where each call can afford so many.

        The gaps vary, or the screen would always fall on the same layer of a model.
        """
        self._free -= math.ceil(cost)
        period = 1 if self._free > 0 else min(LONGEST_PERIOD, max(1, round(cost / max(affordable, 1))))
        return period if period == 1 else self._draws.randint((period + 1) // 2, period + period // 2)
