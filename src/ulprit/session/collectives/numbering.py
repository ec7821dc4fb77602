"""Numbers for a group's calls, from its backend's own counter, so that it does not matter when a check began."""

from __future__ import annotations


class Numbering:
    """A `counter` is None where the backend has none. Then only the calls that were seen count."""

    def __init__(self) -> None:
        self.start: int | None = 0  # as in a `Stretch`
        self._latest, self._between_pairs = 0, 0

    def before(self, counter: int | None) -> int:
        if counter is None:
            self.start = None
        elif counter != self._latest:
            self.start, self._latest = counter - self._between_pairs, counter
        return self._latest - self._between_pairs

    def after(self, counter: int | None, is_between_pairs: bool) -> None:
        """Gloo counts sends and receives too, which not all ranks make."""
        steps = 1 if counter is None else counter - self._latest
        self._latest += steps
        self._between_pairs += steps * is_between_pairs
