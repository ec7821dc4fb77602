"""Runs everything of ulprit's that needs a GPU, and writes one file of results. docs/gpu-kit.md has the details."""

import argparse
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))  # this clone's ulprit, installed or not

from kit import privacy, table
from kit.plan import PARTS
from kit.supervisor import Settings, Supervisor

MINUTES = 8.5  # chosen: a GPU is often lent for ten


def main():
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", metavar="D", help="by default the accelerator")
    parser.add_argument("--import", dest="plugins", action="append", default=[], metavar="MODULE", help="a plug-in")
    parser.add_argument("--out", type=Path, default=Path("ulprit-gpu-kit.json"), metavar="FILE")
    parser.add_argument("--minutes", type=float, default=MINUTES, metavar="M", help="the deadline: %(default)s")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names))
    parser.add_argument("--small", action="store_true", help="tiny models, for a rehearsal")
    options = parser.parse_args()
    if not 0 < options.minutes < float("inf"):
        parser.error("--minutes takes a number above 0")
    parts = [part for part in PARTS if part.name in options.only or part.is_needed]
    settings = Settings(options.device, options.plugins, options.small, 60 * options.minutes)
    supervisor = Supervisor(parts, settings, options.out)
    try:
        supervisor.save()
    except OSError as error:
        parser.error(f"cannot write {options.out}: {error.strerror}")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: supervisor.interrupt())
    results = supervisor.run()
    print(privacy.scrubbed(table.summary(results)))
    print(f"\nThe results are in {options.out}. Nothing was sent anywhere.")
    return table.exit_code(results)


if __name__ == "__main__":
    sys.exit(main())
