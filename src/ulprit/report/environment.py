"""What a vendor asks about the machine, apart from the framework."""

from __future__ import annotations

import os
import platform
import sys
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import threadpoolctl

from ulprit.version import __version__

# Variables that select kernels or precision. Naming them one by one keeps secrets out of reports.
VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENBLAS_CORETYPE"),
    *("ATEN_CPU_CAPABILITY", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"),
    *("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"),
    *(
        "NVIDIA_TF32_OVERRIDE",
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
        "CUBLAS_WORKSPACE_CONFIG",
        "CUDA_LAUNCH_BLOCKING",
    ),
    *("HIPBLASLT_ALLOW_TF32", "HSA_OVERRIDE_GFX_VERSION", "PYTORCH_TUNABLEOP_ENABLED"),
    *("PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_MPS_FAST_MATH", "PT_HPU_LAZY_MODE", "XLA_USE_BF16"),
    "XLA_FLAGS",
)
LIBRARIES = (
    "torch",
    "jax",
    "jaxlib",
    "numpy",
    "scipy",
    "transformers",
    "triton",
    "torchvision",
    "torch_xla",
    "torch_npu",
    "torch_musa",
)


def rank() -> int | None:
    """This process's rank under torchrun."""
    text = os.environ.get("RANK", "")
    return int(text) if text.isdecimal() and "TORCHELASTIC_RUN_ID" in os.environ else None


@cache
def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next(
        (line.partition(":")[2].strip() for line in lines if line.startswith("model name")),
        platform.machine(),
    )


@lru_cache(maxsize=1)
def _thread_pools(modules_loaded: int) -> Any:
    """Searching the loaded libraries is slow, and only an import brings new ones."""
    return threadpoolctl.ThreadpoolController()


def describe_host() -> dict[str, Any]:
    pools = ("user_api", "internal_api", "version", "architecture", "num_threads")
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in LIBRARIES}
    return {
        "ulprit": __version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "rank": rank(),
        "libraries": {name: str(version) for name, version in loaded.items() if version},
        "thread_pools": [
            {key: pool[key] for key in pools if key in pool} for pool in _thread_pools(len(sys.modules)).info()
        ],
        "variables": {name: os.environ[name] for name in VARIABLES if name in os.environ},
    }
