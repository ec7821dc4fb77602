"""The checker's frames come on top of the program's, which may already be near the recursion limit."""

from __future__ import annotations

import sys
import threading

HEADROOM = 500  # frames; a first call, which imports SciPy's modules, needs about 150
# Python 3.11 counts calls through C towards the limit too, up to three for each frame.
DEEP = 4


class Headroom:
    """Raises the limit for a block, if the stack is deep. The limit is one for all threads."""

    _lock, _blocks = threading.RLock(), 0
    _programs_own: int | None = None  # while it is raised

    def __enter__(self) -> None:
        try:
            sys._getframe((Headroom._programs_own or sys.getrecursionlimit()) // DEEP)
        except ValueError:
            self._is_needed = False
            return
        with Headroom._lock:
            if Headroom._programs_own is None:
                limit = sys.getrecursionlimit()
                sys.setrecursionlimit(limit - 2)  # the program is at its limit if this fails, and so would `__exit__`
                sys.setrecursionlimit(limit + HEADROOM)
                Headroom._programs_own = limit
            self._is_needed, Headroom._blocks = True, Headroom._blocks + 1

    def __exit__(self, *exception: object) -> None:
        if self._is_needed:
            with Headroom._lock:
                Headroom._blocks -= 1
                if not Headroom._blocks and Headroom._programs_own is not None:
                    sys.setrecursionlimit(Headroom._programs_own)
                    Headroom._programs_own = None
