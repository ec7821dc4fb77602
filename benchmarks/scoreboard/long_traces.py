"""What a diff of a million calls takes. The traces are one real step each, repeated: attention fused, and in steps."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import ulprit
from ulprit.session.trace.format import RECORD
from ulprit.session.trace.writer import tracing

CALLS = 10**6
MEASURED = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "ulprit", "diff", "A", "B"], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def row():
    model, x = torch.nn.TransformerEncoderLayer(64, 4, dropout=0), torch.randn(16, 2, 64)
    with tempfile.TemporaryDirectory() as folder:
        turns = None
        for side, backend in (("A", SDPBackend.FLASH_ATTENTION), ("B", SDPBackend.MATH)):
            with ulprit.check(quiet=True), tracing(Path(folder, side), None), sdpa_kernel(backend):
                model(x)
            step = np.fromfile(file := Path(folder, side, "trace.bin"), RECORD)
            turns = turns or -(-CALLS // len(step))
            with file.open("wb") as stream:
                for _ in range(turns):
                    stream.write(step.tobytes())
                    step["writers"] += len(step) * (step["writers"] >= 0)
        started = time.perf_counter()
        kibibytes = int(subprocess.check_output([sys.executable, "-c", MEASURED], cwd=folder))
        seconds = time.perf_counter() - started
        calls = " and ".join(f"{Path(folder, side, 'trace.bin').stat().st_size // RECORD.itemsize:,}" for side in "AB")
    return [calls, RECORD.itemsize, f"{seconds:.0f}", f"{kibibytes / 1024:.0f} MiB"]
