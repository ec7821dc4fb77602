"""Does a program do the same under the check? Rewrites the tables of docs/coverage.md. Name parts to run only those.

Under `torchrun --nproc-per-node 2`, the part `ranks` compares FSDP2 on gloo, and only prints.
"""

import argparse
import logging
import sys
import tempfile
from collections import Counter
from functools import partial
from itertools import chain, count, starmap
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist
from pages import DOCS, rows_of, table, write_section
from scoreboard.real_faults import is_known
from unchanged import modes, outcomes, programs, samples, suites

from ulprit.frontends.torch.screening import planner

PAGE = DOCS / "coverage.md"
FIRST_SEED = 100_000  # the checker was developed on lower seeds


def tally(title, named_programs):
    counts = Counter()
    for name, program in named_programs:
        comparison = outcomes.compared(program)
        alarms = [each for each in comparison.alarms if not is_known(each)]
        counts.update(all=1, raised=comparison.has_raised, vary=not comparison.repeats)
        counts.update(differ=bool(comparison.differences), accused=bool(alarms))
        if comparison.differences or alarms:
            print(name, list(comparison.differences), [(each.op, each.summary) for each in alarms], file=sys.stderr)
    return [title, *(f"{counts[each]:,}" for each in ("all", "raised", "vary", "differ", "accused"))]


def _generated(mode, seed):
    return f"{mode} {seed} {programs.steps_of(seed)}", lambda: modes.MODES[mode](*programs.generated(seed))


def generated(options):
    names = list(modes.MODES)
    seeds = range(options.seed, options.seed + options.rounds * len(names))
    return tally(f"Generated, in {len(names)} modes", (_generated(names[each % len(names)], each) for each in seeds))


def of_opinfo(options):
    return tally(f"OpInfo samples, in {len(samples.WAYS)} modes", samples.programs(most=2))


def screened(options):
    """Short programs end within the warm-up of `auto`, where nothing is screened."""

    def thrice(program):
        return lambda: [program() for _ in range(3)]

    modes_and_seeds = zip(modes.MODES, count(options.seed))
    named = chain(starmap(_generated, modes_and_seeds), samples.programs(most=1))
    with patch.multiple(planner, WARM_UP_ELEMENTS=0, AUDIT_SHARE=1e-9):
        return tally("Screened: some of both kinds, three times over", ((name, thrice(each)) for name, each in named))


def ranks(options):
    dist.init_process_group("gloo")
    print(tally("FSDP2", map(partial(_generated, "fsdp2"), range(options.seed, options.seed + options.rounds))))
    dist.destroy_process_group()


def others(options):
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for suite in suites.SUITES:
            plain, changed = suites.changes(suite, options.folder or Path(scratch))
            for name, (outcome, message) in changed.items():
                print(name, outcome, message.partition("\n")[0], file=sys.stderr)
            ran = sum(outcome != "skipped" for outcome, _ in plain.values())
            found = sum("ulprit: BUG" in message for _, message in changed.values())
            rows.append([f"{suite.package} {suite.version}", f"{ran:,}", found, len(changed) - found])
    write_section(PAGE, "suites", table(["suite", "tests", "fail with a `bug`", "change otherwise"], rows))


def main():
    parts = {"generated": generated, "opinfo": of_opinfo, "screened": screened, "suites": others, "ranks": ranks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=15, help="programs for each mode")
    parser.add_argument("--seed", type=int, default=FIRST_SEED)
    parser.add_argument("--folder", type=Path, help="keep the downloaded suites here")
    options = parser.parse_args()
    logging.disable(logging.CRITICAL)
    for name in options.parts or ["generated", "opinfo", "screened", "suites"]:
        if (row := parts[name](options)) is not None:
            header, _, *rows = rows_of(PAGE, "unchanged")
            rows = sorted([*(each for each in rows if each[0].split()[0] != row[0].split()[0]), row])
            write_section(PAGE, "unchanged", table(header, rows))


if __name__ == "__main__":
    main()
