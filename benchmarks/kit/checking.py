"""Runs a program without and with the check, and keeps what a maintainer needs of its report."""

import hashlib
import time

import numpy as np
import torch

import ulprit
from kit import problems
from kit.states import Refusal, Skip

MORE_PLAIN_RUNS = 4  # chosen: before a difference is put down to the check, since atomics often repeat by chance


def essentials(report):
    """Of a report.json."""
    kept = {name: report[name] for name in ("verdict", "coverage", "missable")}
    kept["findings"] = [_without_blanks(each) for each in report["findings"]]
    kept["ops"] = [" ".join(str(each) for each in row.values() if each is not None) for row in report["ops"]]
    kept["closeness"] = {op: float(f"{ratio:.2g}") for op, ratio in report["closeness"].get("ops", {}).items() if ratio}
    return {**kept, "switches": report["environment"].get("switches")}


def _without_blanks(value):
    if not isinstance(value, dict):
        return value
    kept = {name: each for name, each in value.items() if name not in ("picture", "environment", "host")}
    return {name: _without_blanks(each) for name, each in kept.items() if each not in (None, [], {}, "")}


def _digest(array):
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    return hashlib.sha256(np.asarray(array).tobytes()).digest()


def _seeded(prepare):
    torch.manual_seed(0)
    return prepare()


def plain(prepare):
    """The digests of an unchecked run."""
    try:
        return list(map(_digest, _seeded(prepare)()))
    except Skip:
        raise
    except Exception as error:
        raise Refusal from error


def _bits(prepare, runs, checked):
    """A result counts only if all unchecked runs agree on it."""

    def steady():
        return [at for at in range(len(checked)) if len({run[at] for run in runs}) == 1]

    def changed():
        return [at for at in steady() if checked[at] != runs[0][at]]

    for _ in range(MORE_PLAIN_RUNS):
        runs += [plain(prepare)] if changed() else []
    return {"results": len(checked), "repeating": len(steady()), "changed": changed(), "unchecked_runs": len(runs)}


def examined(prepare, needs=None):
    """`prepare()` gives a fresh program that returns arrays. It has to reach an op with `needs` in its name."""
    runs = [plain(prepare)]
    start = time.monotonic()
    runs.append(plain(prepare))
    middle, program = time.monotonic(), _seeded(prepare)
    with ulprit.check(quiet=True, diagnose=0) as report:
        results = program()
    seconds = {"unchecked": round(middle - start, 2), "checked": round(time.monotonic() - middle, 2)}
    found = essentials(report.to_json())
    if needs and not any(needs in row for row in found["ops"]) and not problems.of_a_report(found):
        raise Skip(f"PyTorch chose no op with {needs} in its name")
    try:
        bits = _bits(prepare, runs, list(map(_digest, results)))
    except Refusal as refusal:
        broken = f"after the check, it fails without it: {refusal.__cause__!r:.200}"
        return {"problems": [*problems.of_a_report(found), broken], "timing": seconds, "report": found}
    wrong = problems.of_a_report(found) + ["the check changed some results' bits"] * bool(bits["changed"])
    return {"problems": wrong, "bits": bits, "timing": seconds, "report": found}
