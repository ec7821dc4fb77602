"""The limit on a screen's reading. It follows what the host has cleared, and no single call can loosen it for long."""

from __future__ import annotations

from dataclasses import dataclass

HEADROOM = 4  # chosen: over the readings that the host has cleared
USELESS = 2.0**-3  # chosen: no limit on an error grows beyond this
ORDINARY = 1.0  # chosen: values up to this size are never new, although an optimizer's grow for long
WINDOW = 32  # chosen: readings, after which a limit comes back down to what they needed


@dataclass
class Limit:
    """A reading above `value` is a matter for the host. One above `most`, as after an overflow, teaches nothing."""

    value: float
    most: float
    _cleared: float | None = None  # beyond the limit, in this window
    _peak: float = 0.0
    _count: int = 0

    def admits(self, reading: float) -> bool:
        if reading > self.value:
            return False
        self._peak, self._count = max(self._peak, reading), self._count + 1
        if self._count == WINDOW:
            self.value, self._cleared, self._peak, self._count = min(self.value, HEADROOM * self._peak), None, 0.0, 0
        return True

    def clear(self, reading: float, at_once: bool = False) -> None:
        """The host has found no fault behind this reading. It takes two of those, and the lower one counts."""
        if self.value < reading <= self.most:
            earlier, self._cleared = reading if at_once else self._cleared, reading
            if earlier is not None:
                self.value = min(HEADROOM * min(earlier, reading), self.most)
                self._cleared, self._peak, self._count = None, 0.0, 0
