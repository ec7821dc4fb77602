"""Declining checks that the host has no room for: the system would end the program rather than refuse the memory."""

from __future__ import annotations

from collections.abc import Iterable

import psutil
import torch

from ulprit.core.rule import NoJudgement
from ulprit.verdicts import Kind

ALWAYS_FITS = 2**28  # bytes; below this the system is not asked
COPIES = 3  # before, after, and the expected result
WIDE_BYTES = 5 * 8  # for each element: its value, radius and error in float64, and temporaries


def require_room(tensors: Iterable[torch.Tensor], in_float64: bool) -> None:
    needed = sum(tensor.numel() * (WIDE_BYTES if in_float64 else COPIES * tensor.element_size()) for tensor in tensors)
    if needed > ALWAYS_FITS and needed > psutil.virtual_memory().available:
        raise NoJudgement("checking it would take more memory than the host has free", Kind.CHECK_FAILED)
