"""Who else may have written a call's memory while its op ran. The check itself keeps out only watched ATen ops."""

from __future__ import annotations

import sys
import threading
import traceback
import weakref
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch

from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.tensors import is_addressable, is_dense, tensors_in
from ulprit.report.source_lines import Owner, owner_of


def _storages(arguments: Any) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in tensors_in(arguments) if is_dense(each) and is_addressable(each)]


class OtherWriters:
    def __init__(self) -> None:
        self.watched_threads: Container[threading.Thread] = ()
        self._written_later: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._unlocked: set[int] = set()  # threads that have run custom ops or compiled code
        self._switches: dict[int | None, list[str] | None] = {}

    def note_threads(self) -> None:
        """At the start of a check. One that sleeps from now on writes nothing."""
        self._switches = {each.native_id: _switches_if_asleep(each) for each in threading.enumerate()}

    def _has_slept(self, thread: threading.Thread) -> bool:
        return (before := self._switches.get(thread.native_id)) is not None and before == _switches_if_asleep(thread)

    def note_collective(self, arguments: Any) -> None:
        self._written_later.update(_storages(arguments))

    def note_downloads(self, targets: Any, sources: Any) -> None:
        """Of copies that do not block. They land whenever the device gets to them."""
        if not all(each.is_cpu for each in tensors_in(sources)):
            self._written_later.update(_storages([each for each in tensors_in(targets) if each.is_cpu]))

    def note_unlocked_work(self) -> None:
        self._unlocked.add(threading.get_ident())

    def are_expected(self, arguments: Any) -> bool:
        return any(each in self._written_later or hooks.is_in_shared_memory(each) for each in _storages(arguments))

    def are_possible(self, arguments: Any) -> bool:
        # PyTorch cannot resize memory that it shares with NumPy, a buffer or a file.
        lent = [each for each in _storages(arguments) if each.device.type == "cpu" and not each.resizable()]
        others = [each for each in threading.enumerate() if each is not threading.current_thread()]
        if self.are_expected(arguments) or any(map(_is_mapped_shared, lent)):
            return True
        return any(
            each.ident in self._unlocked or ((lent or each not in self.watched_threads) and _may_compute(each))
            for each in others
            if not self._has_slept(each)
        )


def _switches_if_asleep(thread: threading.Thread) -> list[str] | None:
    """How often it has left the processor. None if it is running, or where the system does not tell."""
    try:
        lines = Path(f"/proc/self/task/{thread.native_id}/status").read_text(errors="replace").splitlines()
    except OSError:
        return None
    return [each for each in lines if "ctxt_switches" in each] or None if "State:\tS (sleeping)" in lines else None


def _may_compute(thread: threading.Thread) -> bool:
    """Daemon threads that run none of the user's code serve progress bars and the like."""
    if (frame := sys._current_frames().get(thread.ident or 0)) is None:
        return False
    files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    return not thread.daemon or any(owner_of(file) is Owner.USER for file in files)


def _is_mapped_shared(storage: torch.UntypedStorage) -> bool:
    """Other processes can write such memory. Where the system does not tell, any may be."""
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return True
    for addresses, permissions, *_ in map(bytes.split, lines):
        start, end = (int(each, 16) for each in addresses.split(b"-"))
        if start <= storage.data_ptr() < end:
            return permissions.endswith(b"s")
    return False
