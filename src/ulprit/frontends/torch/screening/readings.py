"""Numbers that a screen takes from tensors. On an accelerator they stay there until many are fetched at once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, TypeAlias

import torch

from ulprit.containment.failures import is_out_of_memory
from ulprit.errors import NoJudgement
from ulprit.numerics.bits import same_bytes
from ulprit.verdicts import Kind

Reading: TypeAlias = "float | torch.Tensor"

PIECE = 2**24  # chosen: elements; no temporary is larger
DIGEST = 1021  # chosen: a prime, so that elements that change places change the sums
CONTROLS = 1, 0.5, 1, 1.5  # what `_controls` have to read
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.element_size()])


def pieces(*tensors: torch.Tensor) -> Iterator[Sequence[torch.Tensor]]:
    """Tensors of one shape, cut alike."""
    first = tensors[0]
    if first.numel() <= PIECE:
        yield tensors
        return
    axis = max((axis for axis in range(first.ndim) if first.shape[axis] > 1), key=first.stride)
    step = max(1, PIECE * first.shape[axis] // first.numel())
    for cut in zip(*(each.split(step, axis) for each in tensors), strict=True):
        yield from pieces(*cut)


def largest(readings: Sequence[torch.Tensor]) -> torch.Tensor:
    return readings[0] if len(readings) == 1 else torch.stack(list(readings)).amax()


def differs(first: torch.Tensor, second: torch.Tensor) -> Reading:
    """One if any bit does."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return 1.0
    if not first.numel():
        return 0.0
    if first.is_cpu and second.is_cpu and first.is_contiguous() and second.is_contiguous():
        return float(not same_bytes(first.data_ptr(), second.data_ptr(), first.nbytes))
    if first.is_cpu:
        return float(not torch.equal(_bits(first), _bits(second)))
    return largest([(one != other).any().float() for one, other in pieces(_bits(first), _bits(second))])


def gap(first: torch.Tensor, second: torch.Tensor) -> Reading:
    """The largest difference, over the largest element of `second`."""
    if first.shape != second.shape or not first.is_floating_point() or not first.numel():
        return differs(first, second)
    gaps = [
        (one - other).masked_fill_(_bits(one) == _bits(other), 0).abs_().amax() for one, other in pieces(first, second)
    ]
    sizes = [each.nan_to_num(0, 0, 0).abs_().amax() for (each,) in pieces(second)]
    wide = torch.float64 if first.dtype is torch.float64 else torch.float32
    return (largest(gaps).to(wide) / largest(sizes).to(wide).clamp(min=torch.finfo(wide).tiny)).float()


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """Wrapping sums of its bits along its last axis, for results that are too large to have twice."""
    bits = _bits(tensor)
    return bits.sum(-1, dtype=bits.dtype)


def digest(tensor: torch.Tensor, of_values: bool) -> torch.Tensor:
    """A small tensor's copy, or the sums of every 1021st element: of their bits, or `of_values`."""
    if tensor.numel() <= 4 * DIGEST:
        return tensor.clone()
    flat = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).reshape(-1)
    flat = flat if of_values and flat.is_floating_point() else _bits(flat).reshape(-1)
    dtype = torch.float32 if flat.is_floating_point() and flat.element_size() < 4 else flat.dtype
    whole = len(flat) // DIGEST * DIGEST
    rows = flat[:whole].view(-1, DIGEST)
    sums: list[Any] = [rows.sum(0, dtype=dtype)]
    if rows.is_floating_point():  # one masked element would hide all the others of its sum
        sums.append(sum(each.nan_to_num(0, 0, 0).sum(0, dtype=dtype) for each in rows.split(PIECE // DIGEST)))
    return torch.cat([*sums, flat[whole:].to(dtype)])


def extremes(tensor: torch.Tensor) -> list[Reading]:
    low, high = torch.aminmax(tensor)
    return [low.item(), high.item()] if tensor.is_cpu else [low, high]


def fetch(readings: Sequence[Reading]) -> list[float]:
    """Their sizes, with one wait for each device. NaN counts as infinite."""
    values = [each.item() if isinstance(each, torch.Tensor) and each.is_cpu else each for each in readings]
    waiting: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = {}
    for position, each in enumerate(values):
        if isinstance(each, torch.Tensor):
            waiting.setdefault((each.device, each.dtype), {})[position] = each
    for tensors in waiting.values():
        for position, number in zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True):
            values[position] = number
    return [math.inf if math.isnan(each) else abs(float(each)) for each in values]


class BlindDeviceError(NoJudgement):
    def __init__(self, device: torch.device) -> None:
        super().__init__("its device's own comparisons have gone wrong, so its screens show nothing", Kind.INCONCLUSIVE)
        self.device = device


def places(readings: Sequence[Reading]) -> list[torch.device]:
    """The accelerators that hold them."""
    return list({each.device for each in readings if isinstance(each, torch.Tensor) and not each.is_cpu})


def fetch_with_controls(readings: Sequence[Reading]) -> list[float]:
    """A comparison that has stuck at "equal" would pass everything, so known differences are fetched along."""
    used = places(readings)
    values = fetch([*readings, *(each for device in used for each in _controls(device))])
    for position, device in enumerate(used):
        if not _are_right(values[len(readings) + position * len(CONTROLS) :]):
            raise BlindDeviceError(device)
    return values[: len(readings)]


@cache
def _unequal_pair(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    ones, other = torch.ones(2, 2, 1025, dtype=torch.float32, device="cpu").unbind()
    other[-1, -1] = 1.5
    return ones.to(device), other.to(device)


def _controls(device: torch.device) -> list[Reading]:
    ones, other = _unequal_pair(device)
    return [differs(ones, other), gap(other, ones), *extremes(other)]


def _are_right(controls: Sequence[float]) -> bool:
    """Roughly will do here: a small fault that has begun in these ops blinds no screen, and is found as any other."""
    return all(math.isclose(*pair, rel_tol=0.1) for pair in zip(controls, CONTROLS, strict=False))


@cache
def can_compare(device: torch.device) -> bool:
    """A device whose own comparisons are wrong or missing would pass everything, so its calls all go to the host."""
    try:
        ones, _ = _unequal_pair(device)
        same, *controls = fetch([differs(ones, ones.clone()), *_controls(device)])
    except Exception as error:  # a kernel that is written in Python may raise anything
        if is_out_of_memory(error):  # which passes, and must not be remembered
            raise
        return False
    return not same and tuple(controls) == CONTROLS
