"""The modules, beside PyTorch, that a repro needs."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path

import torch

from ulprit.frontends.torch.runtime import hooks
from ulprit.report.source_lines import Owner, owner_of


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


def search_path(imports: Sequence[str], root: Path) -> list[str]:
    """The folders of those that are the user's own files, and not installed."""
    folders = []
    for name in imports:
        file = getattr(sys.modules.get(name.partition(".")[0]), "__file__", None)
        if file is not None and owner_of(file) is Owner.USER:
            folders.append(os.path.relpath(Path(file).resolve().parents[Path(file).stem == "__init__"], root))
    return list(dict.fromkeys(folders))
