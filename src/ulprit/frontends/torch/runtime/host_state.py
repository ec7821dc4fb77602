"""The processor's rounding mode and flushing, which are per thread and would bend the reference too."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

_libm = ctypes.CDLL(None)  # Python itself is linked against the C maths library
_TO_NEAREST = 0  # on every architecture that PyTorch supports
_ENVIRONMENT_BYTES = 128  # more than any fenv_t
# Variables, so that Python does not fold the probes below while compiling this file.
_TINY, _SUBNORMAL = 2.0**-60, math.ulp(0.0)


@dataclass(frozen=True)
class HostState:
    rounding: str | None = None  # None is to nearest
    flushes: bool = False
    _saved: bytes = b""

    @staticmethod
    def current() -> HostState:
        flushes = _SUBNORMAL * 2.0 == 0
        if 1 + _TINY > 1:
            rounding = "upward"
        elif 1 - _TINY < 1:
            rounding = "downward" if -1 - _TINY < -1 else "toward-zero"
        elif flushes:
            rounding = None
        else:
            return STANDARD
        saved = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
        _libm.fegetenv(saved)
        return HostState(rounding, flushes, saved.raw)

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Round to nearest and keep subnormals, for the checker's own arithmetic."""
        self._switch(to_standard=True)
        try:
            yield
        finally:
            self._switch(to_standard=False)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Inside `set_aside`: the program's state again, for repeating its op."""
        self._switch(to_standard=False)
        try:
            yield
        finally:
            self._switch(to_standard=True)

    def _switch(self, to_standard: bool) -> None:
        if self is STANDARD:
            return
        if to_standard:
            _libm.fesetround(_TO_NEAREST)
            torch.set_flush_denormal(False)
        else:
            _libm.fesetenv(self._saved)


STANDARD = HostState()
