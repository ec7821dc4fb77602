"""The checker's own use of PyTorch, contained."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.host_state import STANDARD, HostState
from ulprit.session.guard import contained
from ulprit.verdicts import Judgement


def guarded(on_failure: Callable[[Judgement], object] = lambda _: None) -> AbstractContextManager[None]:
    host = HostState.current()
    return contained(hooks.unobserved if host is STANDARD else partial(_rounding_to_nearest, host), on_failure)


@contextmanager
def _rounding_to_nearest(host: HostState) -> Iterator[None]:
    with host.set_aside(), hooks.unobserved():
        yield
