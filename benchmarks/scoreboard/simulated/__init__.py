"""Planted faults and lawful variations on the simulated device, by family. The tests run them too."""

import importlib
import pkgutil

from scoreboard.catalogue import FAULTS, VARIATIONS
from ulprit import simulator

__all__ = ["FAULTS", "VARIATIONS"]

simulator.install()  # autograd counts devices once, at the first backward pass

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
