"""A simulated accelerator for tests and examples. The checker knows nothing about it.

After `install()`, `tensor.to("sim")` works as with a vendor's plug-in. Ops run on the CPU's kernels,
below any dispatch mode, unless `plant` or `replaced` has put another kernel in their place.
"""

from ulprit.simulator.device import NAME, Kernel, build_on, install, plant, replaced

__all__ = ["NAME", "Kernel", "build_on", "install", "plant", "replaced"]
