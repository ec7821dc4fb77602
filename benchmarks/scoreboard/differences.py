"""Real ways to get other bits on one machine, and what `ulprit diff` should say of each."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

PROGRAM = Path(__file__).parents[1] / "traced_program.py"
BASELINE = {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}


@dataclass(frozen=True)
class Difference:
    """`variables` that start with TRACED_ are the program's own."""

    name: str
    model: str
    variables: dict[str, str]
    op: str  # the first, in the small model
    causes: tuple[str, ...]
    mended: dict[str, str] = field(default_factory=dict)  # where the advice is not a variable: it, for both runs


DIFFERENCES = [
    Difference("ATEN_CPU_CAPABILITY", "distilgpt2", {"ATEN_CPU_CAPABILITY": "default"}, "softmax", ("math-library",)),
    Difference("MKL_CBWR", "distilgpt2", {"MKL_CBWR": "COMPATIBLE"}, "addmm", ("summation-order", "fma")),
    Difference("ONEDNN_MAX_CPU_ISA", "resnet-50", {"ONEDNN_MAX_CPU_ISA": "SSE41"}, "conv", ("summation-order", "fma")),
    Difference(
        "thread count", "resnet-50 gradient", dict.fromkeys(BASELINE, "1"), "convolution_backward", ("summation-order",)
    ),
    Difference("batch size", "distilgpt2, one token", {"TRACED_ROWS": "4"}, "addmm", ("summation-order",)),
    Difference(
        "fesetround in the workers only",
        "distilgpt2",
        {"TRACED_ROUNDS_UP": "1"},
        "add",
        ("rounding-mode",),
        {"TRACED_IS_MENDED": "1"},
    ),
    Difference(
        "a -ffast-math library",
        "small",
        {"TRACED_FAST_MATH": "1"},
        "mul",
        ("flush-to-zero",),
        {"TRACED_IS_MENDED": "1"},
    ),
]


def ulprit(*args, variables=None):
    environment = {**os.environ, **BASELINE, **(variables or {})}
    command = [sys.executable, "-m", "ulprit", *map(str, args)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def traced(folder, name, model, variables):
    """Runs only once for each name and model."""
    out = Path(folder, f"{model} {name}")
    if not out.exists():
        done = ulprit("run", "--trace", "--diagnose=0", "--out", out, PROGRAM, model, variables=variables)
        assert done.returncode == 0, done.stderr
    return out


def divergences(folder, first, second):
    done = ulprit("diff", first, second, "--out", Path(folder, "diff"))
    assert done.returncode == 0, done.stderr
    return json.loads(Path(folder, "diff", "report.json").read_text())["divergences"]


def followed(advice):
    """This benchmark's own MKL_NUM_THREADS would override the other variable."""
    return advice | ({"MKL_NUM_THREADS": advice["OMP_NUM_THREADS"]} if "OMP_NUM_THREADS" in advice else {})


def rows():
    with tempfile.TemporaryDirectory() as folder:
        for each in DIFFERENCES:
            runs = traced(folder, "usual", each.model, {}), traced(folder, each.name, each.model, each.variables)
            found = [
                [f"`{first['op']}`", first["cause"], "likely" if first["likely"] else "yes"]
                for first in divergences(folder, *runs)[:1]
            ]
            yield [each.name, each.model, *(found or [["none: the bits agree", "", ""]])[0]]
