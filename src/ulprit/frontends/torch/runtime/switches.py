"""PyTorch's precision switches: read for the report, and named in the findings that they cause."""

from __future__ import annotations

import os
from collections.abc import Hashable
from typing import Any

import torch

from ulprit.frontends.torch.runtime.host_state import HostState
from ulprit.verdicts import Cause

# Each switch under torch.backends, by the device type that it acts on and the values that cost precision.
_NARROW = ("tf32", "bf16", True)
_MATMUL_OPERANDS = {"cuda": "cuda.matmul", "cpu": "mkldnn.matmul", "xpu": "mkldnn.matmul"}
_CONVOLUTION_OPERANDS = {"cuda": "cudnn.conv", "cpu": "mkldnn.conv", "xpu": "mkldnn.conv"}
_RNN_OPERANDS = {"cuda": "cudnn.rnn", "cpu": "mkldnn.rnn"}
_ACCUMULATORS = {
    "float16": ("cuda.matmul.allow_fp16_reduced_precision_reduction", "cuda.matmul.allow_fp16_accumulation"),
    "bfloat16": ("cuda.matmul.allow_bf16_reduced_precision_reduction",),
}
_OPERAND_VARIABLES = (
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
)
_CUDNN_WITHOUT_TF32 = "torch.backends.cudnn.allow_tf32 = False"
_OTHERS = ("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled")


def _backend(path: str) -> Any:
    found: Any = torch.backends
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _operand_switch(owner: str) -> tuple[str, Any]:
    """Prefers `fp32_precision`, because reading `allow_tf32` raises once a program has set that."""
    precision = _backend(f"{owner}.fp32_precision")
    if precision is not None:
        return f"{owner}.fp32_precision", precision
    older = f"{owner if owner == 'cuda.matmul' else owner.partition('.')[0]}.allow_tf32"
    return older, _backend(older)


def remedy(path: str) -> str:
    """Code that switches narrow operands off.

    It takes the older interface where there is one. Setting only `fp32_precision` makes the older getters raise, and
    libraries still call those, as `torch.backends.cudnn.flags` does.
    """
    if "matmul" in path:
        return "torch.set_float32_matmul_precision('highest')"
    if not path.startswith("cudnn"):
        return f"torch.backends.{path} = 'ieee'"
    inherited = (each for each in ("fp32_precision", "cudnn.fp32_precision") if _backend(each) in _NARROW)
    return "; ".join([*(f"torch.backends.{each} = 'none'" for each in inherited), _CUDNN_WITHOUT_TF32])


def read_all() -> dict[str, Any]:
    owners = dict.fromkeys(
        owner for table in (_MATMUL_OPERANDS, _CONVOLUTION_OPERANDS, _RNN_OPERANDS) for owner in table.values()
    )
    values = dict(map(_operand_switch, owners))
    values.update({path: _backend(path) for paths in (*_ACCUMULATORS.values(), _OTHERS) for path in paths})
    switches = {f"torch.backends.{path}": value for path, value in values.items() if value is not None}
    return {**switches, "torch.use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled()}


def is_cpu_product_precise() -> bool:
    return _operand_switch("mkldnn.matmul")[1] not in _NARROW


def kernel_selection() -> Hashable:
    """Changes whenever the same call might get another kernel."""
    return (*read_all().values(), torch.get_num_threads())


def in_force(has_a_witness: bool) -> Hashable:
    """What a call's judgement depends on, beside the call. A witness runs the kernel again."""
    return torch.get_default_dtype(), has_a_witness and kernel_selection()


def behind(cause: Cause | None, op: str, device: torch.device, dtypes: set[str], host: HostState) -> list[str]:
    """The settings now in force that bring about this kind of shortcut, as the user would write them."""
    if cause is Cause.OPERANDS:
        table = _CONVOLUTION_OPERANDS if "conv" in op else _RNN_OPERANDS if "rnn" in op else _MATMUL_OPERANDS
        # Other vendors' plug-ins follow CUDA's matmul switch, which torch.set_float32_matmul_precision sets.
        path, value = _operand_switch(table.get(device.type, "cuda.matmul"))
        named = [f"torch.backends.{path} = {value!r} (for full precision: {remedy(path)})"] * (value in _NARROW)
        named += [f"{name}={os.environ[name]}" for name in _OPERAND_VARIABLES if os.environ.get(name, "0") != "0"]
        return named or ["none of PyTorch's precision switches asks for this; look at the vendor's own settings"]
    if cause is Cause.ACCUMULATOR and device.type == "cuda" and "mm" in op:
        return [
            f"torch.backends.{path} = True (set it to False for full precision)"
            for dtype in dtypes
            for path in _ACCUMULATORS.get(dtype, ())
            if _backend(path)
        ]
    if cause is Cause.FLUSH and device.type == "cpu" and host.flushes:
        return ["flushing is on in this thread, by torch.set_flush_denormal(True) or a library built with -ffast-math"]
    if cause is Cause.ROUNDING_MODE and host.rounding:
        return [f"fesetround has set this thread to round {host.rounding}"]
    return []
