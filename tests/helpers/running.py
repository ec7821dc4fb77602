"""Helpers for tests that run the command line as a user would."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
ULPRIT = [sys.executable, "-m", "ulprit"]

# A fault planted in the CPU's own kernel, which is quicker to set up than the simulated device.
FAULTY_NEGATION = """
import torch
library = torch.library.Library("aten", "IMPL")
library.impl("neg", lambda x: torch.mul(x, -1.5), "CPU")
"""


def write(folder, source, name="program.py", faulty=False):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text((FAULTY_NEGATION if faulty else "") + textwrap.dedent(source), encoding="utf-8")
    return name


def run(folder, *args, diagnose=0, **options):
    return subprocess.run(
        [*ULPRIT, "run", f"--diagnose={diagnose}", *map(str, args)],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )


def report_in(folder, out="ulprit-report"):
    return json.loads((folder / out / "report.json").read_text())


def headline(result):
    return next(line for line in result.stderr.splitlines() if line.startswith("ulprit:"))
