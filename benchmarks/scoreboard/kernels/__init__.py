"""Hand-written kernels, each sound and with typical mistakes. Those for Triton and OpenCL need these installed."""

import importlib
import os
from importlib.util import find_spec

from scoreboard.kernels.catalogue import KERNELS

__all__ = ["KERNELS"]

os.environ.setdefault("TRITON_INTERPRET", "1")
for _module, _library in {"blocked": "torch", "in_triton": "triton", "in_opencl": "pyopencl"}.items():
    if find_spec(_library):
        importlib.import_module(f"{__name__}.{_module}")
