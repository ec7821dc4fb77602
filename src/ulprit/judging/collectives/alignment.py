"""Whether one number means the same call on two ranks.

A backend's counter may also count sends and receives, in which not all ranks take part. Those that a check sees are
taken out. After calls that it has not seen, the ranks' numbers may be shifted against each other.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Stretch:
    """One rank's calls since the last that it has not seen."""

    start: int | None  # the first one's number: 0 if it has seen all, and None if the backend does not count
    tags: Mapping[int, int]  # by number, the fingerprint of what all ranks should have alike after that call


def are_aligned(own: Stretch, other: Stretch) -> bool:
    """Each pair of equal tags votes for a shift. Zero has to win, or to tie if both stretches start at one number.

    This is evidence and no proof. It fails if one rank's unseen sends make up exactly for another's later start, and
    no call that both have noted left them with the same data.
    """
    if own.start == other.start == 0:
        return True
    numbers = defaultdict(list)
    for number, tag in other.tags.items():
        numbers[tag].append(number)
    votes = Counter(number - each for number, tag in own.tags.items() for each in numbers.get(tag, ()))
    unshifted, shifted = votes.pop(0, 0), max(votes.values(), default=0)
    return unshifted > shifted or (unshifted == shifted and own.start is not None and own.start == other.start)
