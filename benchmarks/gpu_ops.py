"""Rewrites the tables of docs/gpu-ops.md: which ops a GPU would dispatch, and whether ulprit can judge them."""

import argparse
import sys
from collections import Counter

import torch
from gpu import inventory, planning, routes
from pages import DOCS, table, write_section
from torch._subclasses.fake_tensor import FakeTensorMode

PAGE = DOCS / "gpu-ops.md"
RUNS = {"CUDA": (torch.float32, torch.bfloat16, torch.float16), "MPS": (torch.float32,)}


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


def kernels():
    entries = inventory.entries()
    groups = {}
    for entry in entries:
        reason = "" if entry.state == inventory.IN_PARTS else entry.reason or "**no reason is given**"
        groups.setdefault((entry.state, reason), []).append(entry.name)
    rows = [[state, len(names), reason, _listed(names)] for (state, reason), names in sorted(groups.items())]
    return f"PyTorch {torch.__version__} has {len(entries)}.\n\n{table(['', 'count', 'why', 'ops'], rows)}"


def planned(program, device, dtype):
    """The plan for each op and set of shapes in a training step."""
    from gpu.programs import train

    with routes.routed_as_on(device), FakeTensorMode(allow_non_fake_inputs=True):
        with planning.Planned():  # initialisers read values too
            model, loss = program()
        with planning.Planned() as mode:
            train(model.train(), loss, dtype)
    return mode.calls


def models():
    from gpu.programs import PROGRAMS

    rows = []
    for program, title in PROGRAMS.items():
        calls = {}
        for device, dtypes in RUNS.items():
            for dtype in dtypes:
                calls |= planned(program, device, dtype)
        refused = Counter((op, plan) for (op, _), plan in calls.items() if plan != planning.JUDGED)
        for key, plan in calls.items():
            if plan != planning.JUDGED:
                print(program.__name__, plan, *key, file=sys.stderr)
        gaps = ", ".join(f"`{op}` ({plan})" for op, plan in sorted(refused)) or "none"
        rows.append([title, len({op for op, _ in calls}), len(calls), len(calls) - refused.total(), gaps])
    return table(["model", "ops", "different calls", "can be judged", "the others"], rows)


def main():
    parts = {part.__name__: part for part in (kernels, models)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(parts), help="by default both; models needs transformers")
    chosen = parser.parse_args().part
    for name in [chosen] if chosen else parts:
        text = parts[name]()
        print(text, end="\n\n")
        write_section(PAGE, name, text)


if __name__ == "__main__":
    main()
