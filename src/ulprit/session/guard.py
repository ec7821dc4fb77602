"""Keeps the checker's own work from the program: none of it is seen, and no failure of it gets through."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from ulprit.containment import signals
from ulprit.containment.failures import failure_of
from ulprit.containment.quiet import Silenced
from ulprit.verdicts import Judgement


@contextmanager
def contained(
    unseen: Callable[[], AbstractContextManager[Any]] = nullcontext,
    on_failure: Callable[[Judgement], object] = lambda _: None,
) -> Iterator[None]:
    """`unseen` hides the block from a framework's hook."""
    with signals.Held(), Silenced(), np.errstate(all="ignore"):
        try:
            with unseen():
                yield
        except Exception as error:
            on_failure(failure_of(error))
