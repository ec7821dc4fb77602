"""What a part has to work with: the device, the sizes and the time."""

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kit.states import Skip
from ulprit.containment.import_hook import import_plugins


@dataclass
class Bench:
    device_name: str | None
    plugins: list[str]
    is_small: bool
    deadline: float
    folder: Path

    @property
    def seconds_left(self):
        return self.deadline - time.monotonic()

    @cached_property
    def device(self):
        """Opened only on demand, since some devices admit one process at a time."""
        from ulprit.frontends.torch.runtime import devices

        import_plugins(self.plugins)
        device = devices.named(self.device_name)
        if device.type == "cpu" and self.device_name is None:
            raise Skip("PyTorch sees no accelerator. Name a device with --device, and its plug-in with --import.")
        if device.type in ("cuda", "xpu"):
            import torch

            getattr(torch, device.type).set_device(device)  # generators and tests take the current one
        return device

    def sized(self, ordinary, small):
        return small if self.is_small else ordinary

    def is_usable(self):
        """After some errors a device refuses everything until its process ends."""
        if "device" not in vars(self):
            return True
        import torch

        try:
            return torch.ones(1).to(self.device).item() == 1
        except Exception:
            return False
