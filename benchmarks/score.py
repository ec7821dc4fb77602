"""Runs the scoreboard and rewrites its tables in docs/. Name parts to run only those."""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from pages import DOCS, rows_of, table, write_section
from scoreboard import opinfo, real_faults, reported, sensitivity, simulated_gpus, yardsticks
from scoreboard.simulated import FAULTS, VARIATIONS

import ulprit
from ulprit import simulator

PAGE = DOCS / "scoreboard.md"
METHODS = ["ulprit", *yardsticks.TOLERANCES]
BACK_ENDS = (
    "ATEN_CPU_CAPABILITY=default",
    "ATEN_CPU_CAPABILITY=avx2",
    "MKL_CBWR=COMPATIBLE",
    "ONEDNN_MAX_CPU_ISA=SSE41",
)
FIRST_SEED, SOUND_CASES = 100_000, 98_000  # the band was developed on lower seeds
ON_OTHER_BACK_ENDS = ("distilgpt2 sampling", "resnet-50 inference")


def checked(program):
    with ulprit.check(quiet=True, diagnose=0) as report:
        program()
    return report


def score(title, cases, is_faulty, ulprit_is_right):
    """A yardstick is right if it blames the faulty op, or stays silent on a harmless program."""
    right = dict.fromkeys(METHODS, 0)
    for case in cases:
        is_right = ulprit_is_right(case, checked(case.run))
        right["ulprit"] += is_right
        if not is_right:
            print(f"ulprit is wrong on {case}", file=sys.stderr)
        for name, ops in yardsticks.alarms(case.run).items():
            right[name] += any(map(case.is_culprit, ops)) if is_faulty else not ops
    return [title, len(cases), *right.values()]


def simulated_case_is_answered(case, report):
    accused = [each.op for each in report.findings if each.verdict != "unchecked"]
    return report.verdict in case.verdicts and all(map(case.is_culprit, accused))


def cases():
    bugs, harmless = ([case for case in reported.CASES if case.is_harmless == wanted] for wanted in (False, True))
    lawful, shortcuts = (
        [case for case in VARIATIONS if ("imprecise" in case.verdicts) == wanted] for wanted in (False, True)
    )
    rows = [
        score("Real bugs in PyTorch and JAX, caught", bugs, True, reported.ReportedCase.is_answered_by),
        score("Harmless real programs, not accused", harmless, False, reported.ReportedCase.is_answered_by),
        score("Simulated faults, blamed on the right op", FAULTS, True, simulated_case_is_answered),
        score("Simulated lawful variations, not accused", lawful, False, simulated_case_is_answered),
        score("Simulated shortcuts, not called bugs", shortcuts, False, simulated_case_is_answered),
    ]
    distinct = [len({(case.family, case.name) for case in each}) for each in (FAULTS, VARIATIONS)]
    note = f"The simulated cases are {distinct[0]} faults and {distinct[1]} variations, most in several dtypes."
    return f"{table(['', 'cases', *METHODS], rows)}\n\n{note}"


def smallest():
    dtypes = [str(dtype).removeprefix("torch.") for dtype in sensitivity.DTYPES]
    return table(["", *dtypes, *(f"{name} (float32)" for name in yardsticks.TOLERANCES)], sensitivity.rows())


def sweep():
    total = opinfo.Sweep()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for part in pool.map(opinfo.sweep_entry, range(len(opinfo.entries()))):
            total.absorb(part)
    accusations = {key: finding for key, (finding, _) in total.findings.items() if finding.verdict != "unchecked"}
    unexplained = {key for key, finding in accusations.items() if not real_faults.is_known(finding)}
    for key, (finding, sample) in total.findings.items():
        if key in unexplained or finding.verdict == "unchecked":
            print(
                *key, f"x{total.counts[key]}", sample, finding.summary, finding.inputs, finding.example, file=sys.stderr
            )
    (DOCS / "ops.md").write_text(ops_page(total.references))
    independent = sum(bool(kinds - {"replay"}) for kinds in total.references.values())
    faulty = {key[0] for key in accusations.keys() - unexplained}
    rows = [
        ["OpInfo entries", len(opinfo.entries())],
        ["Samples", f"{total.samples:,}"],
        ["Computing calls", f"{total.checked + total.unchecked:,}"],
        ["Calls that got a judgement", f"{total.checked / (total.checked + total.unchecked):.2%}"],
        [
            "Ops with a reference other than the same kernel",
            f"{independent} of {len(total.references)} ({independent / len(total.references):.1%})",
        ],
        ["Failures inside ulprit", sum(count for key, count in total.counts.items() if key[3] == "check-failed")],
        ["Entries with a [real PyTorch fault](pytorch-faults.md)", len(faulty)],
        ["Other entries accused by ulprit", len({key[0] for key in unexplained})],
        *([f"Other entries accused by {name}", len(total.yardsticks[name] - faulty)] for name in yardsticks.TOLERANCES),
    ]
    return table(["", "result"], rows)


def ops_page(references):
    meanings = {
        "rule": "A rule written from the op's definition",
        "decomposition": "PyTorch's decomposition, through the rules",
        "replay": "The same kernel in float64",
        None: "No judgement",
    }
    lines = [
        "# Each op's reference",
        "",
        f"The ops that the OpInfo samples of PyTorch {torch.__version__} reach on the CPU, by the best reference that",
        "they got. `python benchmarks/score.py sweep` writes this page.",
    ]
    for kind, meaning in meanings.items():
        ops = sorted(
            op for op, kinds in references.items() if next(each for each in meanings if each in {*kinds, None}) == kind
        )
        lines += ["", f"## {meaning} ({len(ops)})", "", *(f"- `{op}`" for op in ops)]
    return "\n".join(lines) + "\n"


def models(pattern=""):
    """Measures the rows that match, and keeps the others as the page has them. Each is saved at once."""
    from scoreboard.models import WORKLOADS

    runs = [(name, dtype, "") for name in WORKLOADS for dtype in ("float32", "bfloat16")]
    runs += [(name, "float32", setting) for setting in BACK_ENDS for name in ON_OTHER_BACK_ENDS]
    labels = [(name, f"{dtype} `{setting}`" if setting else dtype) for name, dtype, setting in runs]
    rows = {tuple(cells[:2]): cells for cells in rows_of(PAGE, "models")}

    def text():
        header = ["", "", "calls", "judged", "findings", "same bits", *yardsticks.TOLERANCES]
        return table(header, [rows[label] for label in labels if label in rows])

    for label, (name, dtype, setting) in zip(labels, runs, strict=True):
        if not re.search(pattern, " ".join(label)):
            continue
        print(*label, file=sys.stderr)
        rows[label] = [*label, *workload_cells(name, dtype, dict([setting.split("=")] if setting else []))]
        write_section(PAGE, "models", text())
    return text()


def gpu_cases():
    """TF32 is left off: it makes every float32 product `imprecise`, which is not the answer that a case expects."""
    rows = []
    for name, gpu in simulated_gpus.GPUS.items():
        simulator.build_on(replace(gpu, tf32=False).kernels())
        wrong = [case for case in (*FAULTS, *VARIATIONS) if not simulated_gpus.is_answered(case, checked(case.run))]
        print(name, *wrong, file=sys.stderr)
        counts = [(sum(case not in wrong for case in each), len(each)) for each in (FAULTS, VARIATIONS)]
        rows.append([name, *(f"{right} of {count}" for right, count in counts)])
    simulator.build_on({})
    header = ["simulated GPU", "faults blamed on the right op", "variations with no `bug`"]
    write_section(DOCS / "accelerators.md", "gpu_cases", table(header, rows))


def gpu_models():
    rows = []
    for name, (workload, dtype) in simulated_gpus.WORKLOADS:
        rows.append([name, workload, dtype, *workload_cells(workload, dtype, {"SIMULATED_GPU": name})])
        header = ["simulated GPU", "workload", "dtype", "calls", "judged", "findings", "same bits"]
        write_section(DOCS / "accelerators.md", "gpu_models", table(header, rows))


def workload_cells(name, dtype, variables):
    """In a process of its own, since back ends are chosen when PyTorch loads."""
    command, environment = [sys.executable, "-m", "scoreboard.models", name, dtype], {**os.environ, **variables}
    output = subprocess.run(command, cwd=Path(__file__).parent, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout)


def repros():
    from scoreboard.repros import rows

    measured, *lists = rows()
    missed, with_values = (", ".join(f"`{name}`" for name in names) or "none" for names in lists)
    header = ["", "cases", "working repro", "lines, median / most", "seconds, median / most", "synthetic", "public API"]
    notes = f"With the program's values: {with_values}.\n\nWithout a working repro: {missed}."
    return f"{table(header, measured)}\n\n{notes}"


def depths():
    from scoreboard.depths import rows

    write_section(DOCS / "cost.md", "depths", table(["", "cases"], rows()))


def kernels():
    from scoreboard.fused import kernel_rows

    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it as it loads, so this takes a new process
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        rows, missed = pool.submit(kernel_rows).result()
    header = ["", "cases", "`verify`", "`assert_correct`", *yardsticks.TOLERANCES]
    return f"{table(header, rows)}\n\n`verify` is wrong on: {', '.join(f'`{name}`' for name in missed) or 'none'}."


def band():
    from scoreboard.fused import false_alarms, sound_case
    from scoreboard.stepwise import stepwise_case

    rows = []
    for title, case, count in (("Random functions", sound_case, SOUND_CASES), ("Stepwise", stepwise_case, 2_000)):
        accused, unchecked = false_alarms(range(FIRST_SEED, FIRST_SEED + count), case)
        rows.append([title, f"{count:,}", len(accused), unchecked])
    return table(["", "sound cases", "accused", "unchecked"], rows)


def diffs():
    from scoreboard.differences import rows

    return table(["difference", "model", "first op", "cause", "measured"], rows())


def long_traces():
    from scoreboard.long_traces import row

    return table(["calls", "bytes a call", "seconds", "peak memory"], [row()])


def search():
    from scoreboard.searches import rows

    measured, missed = rows()
    return f"{table(['', 'result'], measured)}\n\nNot found: {', '.join(f'`{name}`' for name in missed) or 'none'}."


def faults():
    for verdict, text in real_faults.tables().items():
        write_section(DOCS / "pytorch-faults.md", verdict, text)


PARTS = {
    part.__name__: part
    for part in (
        *(cases, depths, smallest, sweep, models, gpu_cases, gpu_models),
        *(repros, kernels, band, diffs, long_traces, search, faults),
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--rows", default="", metavar="REGEX", help="of the models, measure only these rows again")
    options = parser.parse_args()
    names = options.parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in names:
        text = models(options.rows) if name == "models" else PARTS[name]()
        if text is not None:
            print(text, end="\n\n")
            write_section(PAGE, name, text)


if __name__ == "__main__":
    main()
