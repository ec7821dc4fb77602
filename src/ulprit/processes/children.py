"""Starting Python processes. None that ulprit starts may outlive the one that started it."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ulprit.settings import RUN_VARIABLE

_PR_SET_PDEATHSIG = 1  # from Linux's prctl.h


def end_with_parent() -> None:
    """SIGKILL cannot be forwarded, so on Linux a child asks for it in advance."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def start_python(
    arguments: Sequence[str],
    search_path: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
    **options: Any,
) -> subprocess.Popen[bytes]:
    """It is not checked, unless `variables` say so. `search_path` comes before PYTHONPATH. `options` go to Popen."""
    environment = {name: value for name, value in os.environ.items() if name != RUN_VARIABLE} | dict(variables or {})
    if search_path:
        environment["PYTHONPATH"] = os.pathsep.join([*search_path, *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.Popen([sys.executable, *arguments], env=environment, **{"stdin": subprocess.DEVNULL, **options})


def signal_name(exit_code: int) -> str | None:
    """Of the signal that ended a child, if one did."""
    return (
        None
        if exit_code >= 0
        else {each.value: each.name for each in signal.Signals}.get(-exit_code, f"signal {-exit_code}")
    )
