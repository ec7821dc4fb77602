"""Claiming PyTorch's PrivateUse1 backend. Older releases offer that only to C++, so there it takes a compiler."""

from __future__ import annotations

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.utils import backend_registration

_C: Any = torch._C
_IN_PYTHON = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")


def register(name: str, module: Any) -> None:
    """`module` becomes `torch.<name>`."""
    if _IN_PYTHON:
        backend_registration._setup_privateuseone_for_python_backend(name, module)
        return
    _stand_in().register_backend()
    backend_registration.rename_privateuse1_backend(name)
    backend_registration.generate_methods_for_privateuse1_backend()
    torch._register_device_module(name, module)


def empty_tensor(dtype: torch.dtype) -> torch.Tensor:
    """On the device, with no memory yet."""
    if _IN_PYTHON:
        tensor: torch.Tensor = _C._acc.create_empty_tensor((0,), dtype)
    else:
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        _stand_in().move_empty_tensor(ctypes.c_void_p(tensor._cdata))
    return tensor


@cache
def _stand_in() -> ctypes.PyDLL:
    if shutil.which("c++") is None:
        raise RuntimeError(f"with PyTorch {torch.__version__} the simulated device needs a C++ compiler named c++")
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/backend.so"
        flags = ["-shared", "-fPIC", "-std=c++17", f"-D_GLIBCXX_USE_CXX11_ABI={_C._GLIBCXX_USE_CXX11_ABI:d}"]
        against_torch = [f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["c++", *flags, Path(__file__).with_suffix(".cpp"), *against_torch, "-o", library], check=True)
        return ctypes.PyDLL(library)
