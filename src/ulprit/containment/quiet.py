"""The checker's own warnings are not the program's."""

from __future__ import annotations

import threading
import warnings
from typing import Any, cast


class Silenced:
    """Ignores this thread's warnings for a block.

    `warnings.catch_warnings` would act on all threads, and make Python forget which warnings it has shown once.
    """

    def match(self, message: str) -> bool:
        """In place of a filter's pattern."""
        return threading.get_ident() == self._thread

    def __enter__(self) -> None:
        self._thread = threading.get_ident()
        self._filters = cast("list[Any]", warnings.filters)
        self._filters.insert(0, ("ignore", self, Warning, None, 0))

    def __exit__(self, *exception: object) -> None:
        self._thread = 0  # another thread may have copied the filters meanwhile
        if (own := ("ignore", self, Warning, None, 0)) in self._filters:
            self._filters.remove(own)
