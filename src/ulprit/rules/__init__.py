"""Each op's definition, by family, in NumPy and under ATen's names. docs/adding-a-rule.md is the guide."""

import importlib
import pkgutil

from ulprit.rules import splits
from ulprit.rules.rule import RULES

__all__ = ["RULES"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
splits.attach()
