"""Other threads' calls come in any order, which is no difference between two runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from ulprit.commands.diff.reader import Trace, pieces
from ulprit.session.trace.format import Mark


def set_aside_equal_calls(first: Trace, second: Trace) -> int:
    """Those that both runs make with the same inputs and results no longer matter. Returns how many pairs there are."""
    waiting: dict[Hashable, list[int]] = defaultdict(list)
    for number, contents in reversed(list(_of_other_threads(first))):
        waiting[contents].append(number)
    pairs = [(waiting[contents].pop(), number) for number, contents in _of_other_threads(second) if waiting[contents]]
    for trace, numbers in zip((first, second), zip(*pairs, strict=True), strict=False):
        trace.matters[list(numbers)] = False
    return len(pairs)


def _of_other_threads(trace: Trace) -> Iterator[tuple[int, Hashable]]:
    numbers = np.flatnonzero(trace.marked(Mark.OTHER_THREAD) & trace.matters)
    for piece in pieces(len(numbers)):
        for number, record in zip(numbers[piece].tolist(), trace.records(numbers[piece]), strict=True):
            arrays = (record[side]["whole"].tobytes() for side in ("inputs", "outputs"))
            yield number, hash((trace.signatures[record["signature"]].op, int(record["options"]), *arrays))
