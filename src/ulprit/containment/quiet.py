"""The checker's own warnings are not the program's."""

from __future__ import annotations

import threading
import warnings
from functools import cache
from typing import Any, cast


class _Depth(threading.local):
    blocks = 0


_silenced = _Depth()


@cache
def _keep_what_was_shown() -> None:
    """Whenever a library touches the filters, as many do on import, Python shows its once-only warnings anew."""
    if (forget := getattr(warnings, "_filters_mutated", None)) is not None:
        vars(warnings)["_filters_mutated"] = lambda: None if _silenced.blocks else forget()


class Silenced:
    """Ignores this thread's warnings for a block.

    `warnings.catch_warnings` would act on all threads, and make Python forget which warnings it has shown once.
    """

    def match(self, message: str) -> bool:
        """In place of a filter's pattern."""
        return threading.get_ident() == self._thread

    def __enter__(self) -> None:
        _keep_what_was_shown()
        _silenced.blocks += 1
        self._thread = threading.get_ident()
        self._filters = cast("list[Any]", warnings.filters)
        self._filters.insert(0, ("ignore", self, Warning, None, 0))

    def __exit__(self, *exception: object) -> None:
        _silenced.blocks -= 1
        self._thread = 0  # another thread may have copied the filters meanwhile
        if (own := ("ignore", self, Warning, None, 0)) in self._filters:
            self._filters.remove(own)
