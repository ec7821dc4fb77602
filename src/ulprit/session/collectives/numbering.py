"""Numbers for a group's calls, from its backend's own counter, so that it does not matter when a check began."""

from __future__ import annotations


class Numbering:
    """A `counter` is None where the backend has none. Then only the calls that were seen count."""

    def __init__(self) -> None:
        self.start: int | None = 0  # as in a `Stretch`
        self._latest, self._between_pairs = 0, 0

    def before(self, counter: int | None) -> int:
        if counter is None or self.start is None:
            self.start = None
        elif counter != self._latest:
            self.start, self._latest = counter - self._between_pairs, counter
        return self._latest - self._between_pairs

    def after_a_collective(self, counter: int | None) -> bool:
        """Says whether its number holds. A counter that stands still is given up."""
        has_stalled = self.start is not None and (counter is None or counter <= self._latest)
        self.start = None if has_stalled else self.start
        self._latest = self._latest + 1 if counter is None or self.start is None else counter
        return not has_stalled

    def after_other_work(self, counter: int | None, is_between_pairs: bool) -> None:
        """Gloo counts sends and receives too, which not all ranks make."""
        if counter is not None and self.start is not None:
            self._between_pairs += (counter - self._latest) * is_between_pairs
            self._latest = counter
