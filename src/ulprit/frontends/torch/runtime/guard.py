"""Keeps the checker's own work from the program: none of it is seen, and no failure of it gets through."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np

from ulprit.containment import signals
from ulprit.containment.failures import failure_of
from ulprit.containment.quiet import Silenced
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.host_state import STANDARD, HostState
from ulprit.verdicts import Judgement


@contextmanager
def guarded(host: HostState, on_failure: Callable[[Judgement], object] = lambda _: None) -> Iterator[None]:
    with signals.Held(), Silenced(), np.errstate(all="ignore"):
        try:
            with nullcontext() if host is STANDARD else host.set_aside(), hooks.unobserved():
                yield
        except Exception as error:
            on_failure(failure_of(error))
