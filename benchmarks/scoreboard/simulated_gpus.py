"""The simulated GPUs that the scoreboard runs on. As a plug-in, it is the one that SIMULATED_GPU names."""

import os

import torch

from ulprit import simulator
from ulprit.simulator.gpus import Gpu
from ulprit.simulator.matrix_units import UNITS

GPUS = {name: Gpu(name, tf32=True) for name in ("V100", "A100", "H100", "B200", "MI300")}
GPUS["H100, split-K"] = Gpu("H100", tf32=True, split_k=4)

# Each product takes nanoseconds here, so the workloads are shared out. The simulated device has no fused RNN cells.
WORKLOADS = [
    ("V100", ("distilgpt2 sampling", "float16")),
    ("V100", ("wav2vec2-base inference", "float16")),
    ("A100", ("t5-small AdamW step", "bfloat16")),
    ("A100", ("resnet-50 inference", "float32")),
    ("H100", ("SmolLM2-135M-Instruct sampling", "bfloat16")),
    ("H100", ("distilgpt2 AdamW step", "float32")),
    ("B200", ("dinov2-small inference", "bfloat16")),
    ("B200", ("distilbert inference", "float16")),
    ("MI300", ("distilbert inference", "float32")),
    ("MI300", ("resnet-50 SGD step", "bfloat16")),
    ("H100, split-K", ("distilgpt2 AdamW step", "bfloat16")),
    ("H100, split-K", ("whisper-tiny inference", "float16")),
]


def build_the_named_one():
    if name := os.environ.get("SIMULATED_GPU"):
        simulator.build_on(GPUS[name].kernels())
    return bool(name)


def shortcut_named_by(finding):
    """One that the named GPU really takes in this op, if the finding says so."""
    gpu = GPUS.get(os.environ.get("SIMULATED_GPU"))
    if gpu is None or finding.verdict != "imprecise" or finding.op.removeprefix("aten.") not in gpu.kernels():
        return None
    taken = {"TF32": gpu.tf32 and torch.float32 in UNITS[gpu.name], "split-K": gpu.split_k > 1}
    return next((name for name, is_taken in taken.items() if is_taken and name in finding.summary), None)


def is_answered(case, report):
    """The GPU's own shortcuts may add findings of `imprecise`."""
    if case.mechanism is None:
        return report.verdict in ("exact", "rounding", "imprecise")
    bugs = [each.op for each in report.findings if each.verdict == "bug"]
    is_found = any(case.is_culprit(each.op) and each.verdict in case.verdicts for each in report.findings)
    return is_found and all(map(case.is_culprit, bugs))


build_the_named_one()
