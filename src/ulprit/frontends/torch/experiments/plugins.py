"""The modules, beside PyTorch, that a repro needs."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.metadata import entry_points

import torch

from ulprit.frontends.torch.runtime import hooks


def plugin_imports(device: torch.device, op: str, asked: Sequence[str]) -> list[str]:
    """What a fresh process has to import to get this device and this kernel."""
    names = [*asked, hooks.DEVICE_PLUGINS.get(device.type, "")]
    module = getattr(torch, device.type, None)
    owner = getattr(module, "__name__", type(module).__module__).partition(".")[0]
    # For a device that was there before the check began. One that PyTorch loads by itself needs no import.
    if (
        module is not None
        and not any(names)
        and not entry_points(group="torch.backends")
        and owner not in ("torch", "ulprit")
    ):
        names.append(owner)
    for name, each in list(sys.modules.items()):
        if name.partition(".")[0] != "torch" and hooks.replaces_kernel(each, op):
            names.append(name)
    usable = (name for name in names if not name.startswith("__") and all(map(str.isidentifier, name.split("."))))
    return list(dict.fromkeys(usable))
