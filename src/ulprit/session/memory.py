"""Declining checks that the host has no room for: the system would end the program rather than refuse the memory."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import psutil

from ulprit.errors import NoJudgement
from ulprit.verdicts import Kind

ALWAYS_FITS = 2**28  # chosen: bytes; below this the system is not asked
# A container's limit, its use, and the name of the cache that it can drop: for cgroups of version 2 and 1.
CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def refuse(needed: int) -> None:
    reason = "it cannot be judged in parts, and takes too much memory whole: --depth full uses what the host has free"
    raise NoJudgement(reason, Kind.TOO_LARGE)


def require_room(needed: int) -> None:
    if needed > ALWAYS_FITS and needed > _available():
        raise NoJudgement("checking it would take more memory than the host has free", Kind.CHECK_FAILED)


def _available() -> int:
    free = int(psutil.virtual_memory().available)
    for folder, limit, used, cache in CGROUPS:
        with suppress(OSError, ValueError, KeyError):  # no such cgroup, or its limit is "max"
            statistics = dict(map(str.split, Path(folder, "memory.stat").read_text().splitlines()))
            room = int(Path(folder, limit).read_text()) - int(Path(folder, used).read_text())
            free = min(free, room + int(statistics[cache]))
    return free
