"""Which of several like devices are wrong, where all have to agree in every bit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ulprit.verdicts import Kind, Problem, Verdict


def dissenters(digests: Sequence[str]) -> dict[int, Problem] | None:
    """By their positions. None if no majority says which bits are right."""
    [(usual, count)] = Counter(digests).most_common(1)
    if 2 * count <= len(digests):
        return None
    problem = Problem(Verdict.BUG, Kind.WRONG_RESULT, f"its bits differ from those on which {count:,} like units agree")
    return {at: problem for at, each in enumerate(digests) if each != usual}
