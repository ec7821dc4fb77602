"""What a vendor asks about PyTorch's build and state."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import torch

from ulprit.frontends.torch.runtime import hooks, switches
from ulprit.frontends.torch.runtime.devices import describe_device
from ulprit.frontends.torch.runtime.host_state import HostState
from ulprit.report.environment import describe_host


def describe_environment(devices: Iterable[torch.device]) -> dict[str, Any]:
    """Only devices that the program has used are described, since asking about one initialises it."""
    build, host = torch.__config__.show(), HostState.current()
    settings = dict(re.findall(r"\b(BLAS_INFO|LAPACK_INFO)=(\w+)", build))
    return {
        **describe_host(),
        "devices": {str(device): describe_device(device) for device in devices},
        "plugins": _plugins(),
        "torch_commit": torch.version.git_version,
        "torch_build": [line[4:] for line in build.splitlines() if line.startswith("  - ") and "=" not in line],
        "blas": settings.get("BLAS_INFO"),
        "lapack": settings.get("LAPACK_INFO"),
        "threads": torch.get_num_threads(),
        "switches": switches.read_all(),
        "rounding_mode": host.rounding or "nearest",
        "flushes_subnormals": host.flushes,
    }


def _plugins() -> dict[str, str]:
    packages = {name.partition(".")[0] for name in hooks.DEVICE_PLUGINS.values()}
    imported = {name: getattr(sys.modules.get(name), "__version__", None) for name in packages}
    return {**{name: str(version) for name, version in imported.items() if version}, **_self_loading_plugins()}


@cache
def _self_loading_plugins() -> dict[str, str]:
    return {each.dist.name: each.dist.version for each in entry_points(group="torch.backends") if each.dist}
