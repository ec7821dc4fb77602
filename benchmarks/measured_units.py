"""The simulated matrix units and `ulprit compare`, on results that were measured on real GPUs.

The folder has files like H100-bf16.npz, each with rows of d = dot(a, b) + c as float32 arrays of those names. They are
Khattak and Mikaitis's validation data (north-numerical-computing/MATLAB-tensor-core), and no part of this project.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from pages import DOCS, table, write_section

from ulprit.simulator.matrix_units import E4M3, E5M2, UNITS

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "e4m3": E4M3, "e5m2": E5M2}


def rows_that_match(gpu, dtype, data):
    a, b, c, d = (torch.from_numpy(data[name]) for name in "abcd")
    simulated = UNITS[gpu][dtype].multiply(a[:, None].to(dtype), b[:, :, None].to(dtype), c[:, None, None])
    return int((simulated.flatten().view(torch.int32) == d.view(torch.int32)).sum())


def verdict(data):
    """The addend is one more term of the product."""
    a, b = np.column_stack([data["a"], data["c"]]), np.column_stack([data["b"], np.ones_like(data["c"])])
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/x.npz", a=a[:, None], b=b[:, :, None], d=data["d"][:, None, None])
        arguments = "compare x.npz:d --op matmul --input x.npz:a --input x.npz:b --out ."
        subprocess.run([sys.executable, "-m", "ulprit", *arguments.split()], cwd=folder, capture_output=True)
        return json.loads(Path(folder, "report.json").read_text())["verdict"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    rows = []
    for file in sorted(parser.parse_args().folder.glob("*.npz")):
        (gpu, name), data = file.stem.split("-"), np.load(file)
        matches = rows_that_match(gpu, DTYPES[name], data)
        rows.append([gpu, name, f"{matches:,} of {len(data['d']):,}", f"`{verdict(data)}`"])
    print(text := table(["GPU", "factors", "rows with the same bits", "`compare`"], rows))
    write_section(DOCS / "accelerators.md", "measured", text)


if __name__ == "__main__":
    main()
