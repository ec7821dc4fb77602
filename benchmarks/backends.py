"""Small models on real back ends that run on a CPU, plain and checked, and the faults of those back ends.

It needs torch 2.9.0, torch_xla 2.9.0 without libtpu, jax 0.10.2, and torchax 0.0.13 installed with --no-deps.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pages import DOCS, table, write_section
from scoreboard import backend_faults, backend_program

ON_THE_CPU = {"PJRT_DEVICE": "CPU", "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
NAMES = {"lazy": "lazy", "xla": "torch_xla", "jax": "torchax"}
WAYS = [("lazy", "auto"), ("lazy", "steps"), ("xla", "auto"), ("xla", "steps"), ("jax", "auto")]


def printed(*arguments, folder=None):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=os.environ | ON_THE_CPU, capture_output=True)
    if not done.stdout:
        raise SystemExit(done.stderr.decode())
    return done.stdout.decode()


def models():
    rows = []
    for device, depth in WAYS:
        runs = [(name, dtype) for name in backend_program.MODELS for dtype in ("float32", "bfloat16")]
        changed, accused, checked, unchecked = [], set(), 0, 0
        for name, dtype in runs:
            program = backend_program.__file__, device, name, dtype
            with tempfile.TemporaryDirectory() as folder:
                got = printed("-m", "ulprit", "run", f"--depth={depth}", "--diagnose=0", *program, folder=folder)
                report = json.loads(Path(folder, "ulprit-report/report.json").read_text())
            print(
                device, depth, name, dtype, [(each["op"], each["summary"]) for each in report["findings"]], flush=True
            )
            changed += [f"{name} in {dtype}"] * (got != printed(*program))
            findings = (each for each in report["findings"] if each["verdict"] != "unchecked")
            accused |= {f"`{each['op']}` in {dtype}: `{each['verdict']}`" for each in findings}
            checked, unchecked = checked + report["coverage"]["checked"], unchecked + report["coverage"]["unchecked"]
        same = f"{len(runs) - len(changed)} of {len(runs)}"
        rows.append(
            [NAMES[device], f"`{depth}`", same, f"{checked:,}", unchecked, "; ".join(sorted(accused)) or "none"]
        )
        print(rows[-1], changed, flush=True)
    header = ["back end", "depth", "runs with the same bits", "calls checked", "unchecked", "findings"]
    write_section(DOCS / "accelerators.md", "backends", table(header, rows))


def faults():
    rows = []
    for name, (device, function) in backend_faults.FAULTS.items():
        got, right = json.loads(printed("-m", backend_faults.__name__, name, folder=Path(__file__).parent))
        if got == right:
            raise SystemExit(f"{name} does not show")
        rows.append([NAMES[device], " ".join(function.__doc__.split()), got, right, f"`{name}`"])
    print(text := table(["back end", "fault", "gives", "right", "repro"], rows))
    write_section(DOCS / "accelerators.md", "backend_faults", text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["models", "faults"], default="models")
    {"models": models, "faults": faults}[parser.parse_args().part]()
