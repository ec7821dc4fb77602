"""Measures `ulprit.equivalent` and rewrites its tables in docs/scoreboard.md. It needs transformers, peft and flax."""

import argparse
import copy
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import transformers
from pages import DOCS, table, write_section
from scoreboard.ports import mutations
from scoreboard.ports.architectures import ARCHITECTURES, build, inputs_for, with_eager_attention
from scoreboard.ports.mistakes import MISTAKES, MOVE_A_CAST
from scoreboard.ports.sound import PAIRS

import ulprit

DTYPES = (torch.float32, torch.bfloat16)
# Each with the norm that gets a wrong eps.
PRETRAINED = {
    "openai-community/gpt2": "transformer.h.6.ln_2",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "model.layers.6.post_attention_layernorm",
}


def compared(label, candidate, reference, inputs, is_right):
    started = time.perf_counter()
    with torch.no_grad():
        report = ulprit.equivalent(candidate, reference, inputs, quiet=True)
    verdict, more = is_right(report), "".join(f"\n     {each.module}: {each.summary}" for each in report.findings[1:])
    print(
        f"{'ok  ' if verdict else 'MISS'} {time.perf_counter() - started:4.1f} s ",
        f"{label}: {report.answer.headline}{more}",
        flush=True,
    )
    return verdict, report


def sound_pairs(options):
    def passes(report):
        return report.verdict in ("exact", "rounding")

    rows = []
    for title, pairs in PAIRS.items():
        own = [(name, pair) for name, pair in pairs.items() if re.search(options.only, f"{title} {name}")]
        verdicts = [
            Counter(compared(f"{title}, {name}, {dtype}", *pair(dtype), passes)[1].verdict for name, pair in own)
            for dtype in DTYPES
        ]
        cells = [", ".join(f"{count} {verdict}" for verdict, count in each.most_common()) for each in verdicts]
        rows.append([title, len(own), *cells])
    return table(["Sound pairs", "models", "float32", "bfloat16"], rows)


def real_mistakes(options):
    rows = []
    for mistake in (each for each in MISTAKES if re.search(options.only, each.__name__)):
        cells = []
        for dtype in DTYPES:
            *pair, module, words = mistake(dtype)

            def answer(report, mistake=mistake, module=module, words=words):
                found = [(each.verdict, each.module, each.summary) for each in report.findings[:1]]
                if mistake in MOVE_A_CAST and report.verdict != "bug":
                    casts = report.facts["equivalence"]["casts"]
                    found = [(report.verdict, e["module"], f"{e['summary']}: costs {e['cost']:.1g}") for e in casts]
                wanted = (verdict for verdict, *_ in found if (verdict == "bug") != (mistake in MOVE_A_CAST))
                return any(wanted) and next(
                    (f"`{v}`: {text}" for v, m, text in found if module in (m or "") and words in text), ""
                )

            cells.append(compared(f"{mistake.__name__}, {dtype}", *pair, answer)[0] or "missed")
        rows.append([mistake.__name__.replace("_", " "), "found" if cells[0] != "missed" else "missed", cells[1]])
    return table(["Real mistakes", "float32", "bfloat16"], rows)


def _first(result):
    return next(each for each in result.values() if isinstance(each, torch.Tensor)).double()


@torch.no_grad()
def _effective(name, kind, seed, dtype):
    """A mutation that changes the model's results in float64, as plain PyTorch computes them."""
    model = with_eager_attention(build(name, dtype))
    inputs = inputs_for(model)
    if (mutation := mutations.drawn(model, inputs, kind, seed)) is None:
        return None
    wide = copy.deepcopy(model).double()
    wide.config._experts_implementation = "eager"
    inputs = {key: each.double() if each.is_floating_point() else each for key, each in inputs.items()}
    try:
        plain, other = wide(**inputs), mutations.mutated(wide, mutation)(**inputs)
    except (RuntimeError, TypeError):
        return None
    pairs = [(a, b) for a, b in zip(plain.values(), other.values(), strict=True) if isinstance(a, torch.Tensor)]
    return mutation if any((a - b).abs().max() > 1e-9 for a, b in pairs) else None


def seeded_mutations(options):
    counts = {kind: Counter() for kind in mutations.KINDS}
    names, seeds = itertools.cycle(ARCHITECTURES), itertools.count(options.seed)
    for kind, _ in itertools.product(mutations.KINDS, range(options.count // len(mutations.KINDS))):
        while (mutation := _effective(name := next(names), kind, next(seeds), torch.bfloat16)) is None:
            pass
        for dtype in DTYPES if re.search(options.only, f"{name} {mutation}") else ():
            reference = build(name, dtype)
            inputs, sound = inputs_for(reference), with_eager_attention(reference)
            candidate = mutations.mutated(with_eager_attention(reference), mutation)

            def is_placed(report, mutation=mutation):
                path = (
                    (report.findings[0].module or "").partition(" ")[0].partition(".")[2] if report.findings else None
                )
                return report.verdict == "bug" and path == mutation.module

            is_right, report = compared(f"{name}, {dtype}, {mutation}", candidate, reference, inputs, is_placed)
            with torch.no_grad():
                lawful, got = (
                    (_first(each(**inputs)) - _first(reference(**inputs))).abs().max() for each in (sound, candidate)
                )
            counts[kind].update({"all": 1, ("found", dtype): report.verdict == "bug", ("placed", dtype): is_right})
            counts[kind].update({("alone", dtype): len(report.findings) == 1, ("close", dtype): not got <= lawful})
    counts["all"] = sum(counts.values(), Counter())
    columns = [(each, dtype) for dtype in DTYPES for each in ("found", "placed", "alone", "close")]
    titles = [
        f"{dtype}: {each}"
        for dtype in ("float32", "bfloat16")
        for each in ("`bug`", "right module", "one finding", "`assert_close`")
    ]
    return table(
        ["Mutations", "cases", *titles],
        [[kind, each["all"] // 2, *map(each.__getitem__, columns)] for kind, each in counts.items()],
    )


def _one_cost(name, tokens, case):
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    for each in reference.parameters():  # out of the mapped file, so that they count as resident from the start
        each.data = each.data.clone()
    candidate, ids = with_eager_attention(reference), torch.randint(1000, (1, tokens))
    with torch.no_grad():
        times = []
        for _ in range(4):
            started = time.perf_counter()
            candidate(ids), reference(ids)
            times.append(time.perf_counter() - started)
        if case == "one mistake":
            norm = candidate.get_submodule(PRETRAINED[name])
            setattr(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", 1e-6)
        if case == "bfloat16":
            candidate = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()
        Path("/proc/self/clear_refs").write_text("5")
        before, started = _resident("VmRSS"), time.perf_counter()
        report = ulprit.equivalent(candidate, reference, ids, quiet=True)
        seconds = time.perf_counter() - started
    return [report.verdict, seconds, statistics.median(times[1:]), _resident("VmHWM") - before]


def _resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def port_costs(options):
    """Each in a process of its own, so that it pays for ulprit's start."""
    rows = []
    for name, tokens, case in itertools.product(PRETRAINED, (128, 512), ("sound", "bfloat16", "one mistake")):
        if re.search(options.only, f"{name} {tokens} {case}"):
            command = [sys.executable, __file__, "--one-cost", json.dumps([name, tokens, case])]
            verdict, seconds, plain, memory = json.loads(subprocess.check_output(command).splitlines()[-1])
            rows.append(
                [
                    name.partition("/")[2],
                    tokens,
                    case,
                    f"`{verdict}`",
                    f"{seconds:.1f}",
                    f"{seconds / plain:.1f}",
                    f"{memory:.1f}",
                ]
            )
            print(*rows[-1], flush=True)
    return table(["Model", "tokens", "candidate", "verdict", "seconds", "times two passes", "further GiB"], rows)


PARTS = {each.__name__: each for each in (sound_pairs, real_mistakes, seeded_mutations, port_costs)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--only", default="", metavar="REGEX", help="these cases, without writing the table")
    parser.add_argument("--count", type=int, default=200, help="of mutations")
    parser.add_argument("--seed", type=int, default=10_000, help="the search was developed on lower ones")
    parser.add_argument("--one-cost", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    if options.one_cost:
        print(json.dumps(_one_cost(*options.one_cost)))
        return
    for name in options.parts or PARTS:
        print(text := PARTS[name](options), end="\n\n")
        if not options.only:
            write_section(DOCS / "scoreboard.md", name, text)


if __name__ == "__main__":
    main()
