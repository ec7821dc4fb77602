"""The settings and devices that experiments vary. Every change is undone when its trial ends."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import torch

from ulprit.diagnosis.experiments import Setting
from ulprit.frontends.torch.runtime import switches
from ulprit.report.environment import rank

THREADS = "the number of threads"
MOST_DEVICES = 8  # chosen: one node's
# Under torch.backends. Other vendors' plug-ins follow CUDA's matmul switch.
_OWNERS = {"cpu": ("mkldnn.",), "cuda": ("cuda.", "cudnn."), "xpu": ("mkldnn.",)}
_SAFER = {"tf32": "ieee", "bf16": "ieee", True: False}


def variable_settings(device: torch.device) -> list[Setting]:
    found = []
    if device.type == "cpu":  # host trials run in a process of their own, where the thread pool may change
        threads = torch.get_num_threads()
        other = 1 if threads > 1 else 2
        trigger = f"{threads} thread{'s' * (threads > 1)} (right with {other})"
        found.append(Setting(THREADS, threads, other, trigger, as_code(THREADS, other)))
    owners = tuple(f"torch.backends.{owner}" for owner in _OWNERS.get(device.type, ("cuda.matmul.fp32",)))
    inherits = getattr(torch.backends, "fp32_precision", "none") != "none"  # setting it back would end that
    for name, value in switches.read_all().items():
        flipped = not value if name.endswith(".enabled") else _SAFER.get(value)
        if name.startswith(owners) and flipped is not None and not (inherits and name.endswith("precision")):
            is_of_operands = name.endswith("fp32_precision")
            remedy = switches.remedy(name.removeprefix("torch.backends.")) if is_of_operands else as_code(name, flipped)
            found.append(Setting(name, value, flipped, as_code(name, value), remedy))
    return found


def as_code(name: str, value: Any) -> str:
    return f"torch.set_num_threads({value})" if name == THREADS else f"{name} = {value!r}"


def current(name: str) -> Any:
    return torch.get_num_threads() if name == THREADS else reduce(getattr, name.split(".")[1:], torch)


def _set(name: str, value: Any) -> None:
    if name == THREADS:
        torch.set_num_threads(value)
    else:
        owner, _, attribute = name.rpartition(".")
        setattr(current(owner), attribute, value)


@contextmanager
def applied(changes: Iterable[tuple[str, Any]]) -> Iterator[None]:
    with ExitStack() as undo:
        for name, value in changes:
            earlier = current(name)
            _set(name, value)
            undo.callback(_set, name, earlier)
        yield


def sister_devices(device: torch.device) -> list[str]:
    """The other devices of this kind. Under torchrun they belong to other ranks, and are left alone."""
    count = getattr(getattr(torch, device.type, None), "device_count", None)
    if device.type == "cpu" or count is None or rank() is not None:
        return []
    return [f"{device.type}:{index}" for index in range(min(count(), MOST_DEVICES)) if index != (device.index or 0)]
