"""The checker's frames come on top of the program's, which may already be near the recursion limit."""

from __future__ import annotations

import sys
import threading
from contextlib import suppress

HEADROOM = 500  # frames; a first call, which imports SciPy's modules, needs about 150
# Python 3.11 counts calls through C towards the limit too, up to three for each frame.
DEEP = 4


class Headroom:
    """Raises the limit for a block, if the stack is deep. The limit is one for all threads."""

    _lock, _blocks = threading.RLock(), 0

    def __enter__(self) -> None:
        try:
            sys._getframe(sys.getrecursionlimit() // DEEP)
        except ValueError:
            self._is_needed = False
            return
        self._is_needed = True
        with Headroom._lock:
            if not Headroom._blocks:
                sys.setrecursionlimit(sys.getrecursionlimit() + HEADROOM)
            Headroom._blocks += 1

    def __exit__(self, *exception: object) -> None:
        if self._is_needed:
            with Headroom._lock, suppress(RecursionError):  # this frame is already beyond the old limit
                Headroom._blocks -= 1
                if not Headroom._blocks:
                    sys.setrecursionlimit(sys.getrecursionlimit() - HEADROOM)
