"""The command line."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ulprit.errors import UsageError
from ulprit.launch.supervisor import Job, supervise
from ulprit.report.gate import ExitCode, Gate
from ulprit.report.ignore import KnownFindings
from ulprit.report.text import printable
from ulprit.settings import Depth, Selection
from ulprit.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"ulprit {__version__}")
        raise typer.Exit


@app.callback()
def ulprit(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Is it rounding or a bug, and in which op? No tolerance to choose."""


# As with python, everything after the script or module belongs to the program.
@app.command(context_settings={"allow_interspersed_args": False})
def run(
    program: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="The program and its arguments.")],
    module: Annotated[bool, typer.Option("-m", help="Take SCRIPT as a module name, like python -m.")] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Folder for report.json.")] = Path("ulprit-report"),
    depth: Annotated[Depth, typer.Option(help="Both depths check every element of every call.")] = Depth.AUTO,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on imprecise results too.")] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Check only these ops, as in mm or '*conv*'. Repeatable."),
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Do not check these ops. Repeatable.")
    ] = None,
    ignore: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Known findings: an earlier report.json, or a list of ops."),
    ] = None,
    min_coverage: Annotated[
        float,
        typer.Option(metavar="PERCENT", help="Exit with 2 if fewer of the computing calls are checked."),
    ] = 0,
    plugins: Annotated[
        list[str] | None,
        typer.Option("--import", metavar="MODULE", help="Load a vendor's plug-in. Repeatable."),
    ] = None,
) -> None:
    """Check every op of an unmodified PyTorch program.

    Exit codes: 0 no bug; 1 a bug; 2 wrong usage or too little checked; 3 the program failed by itself.
    """
    if not 0 <= min_coverage <= 100:
        raise UsageError(f"--min-coverage takes a percentage from 0 to 100, not {min_coverage:g}.")
    known = KnownFindings.read(ignore) if ignore is not None else KnownFindings()
    job = Job(program, module, Selection(only or [], skip or []), plugins or [])
    raise typer.Exit(supervise(job, out, known, Gate(strict, min_coverage)))


def main() -> None:
    try:
        app(prog_name="ulprit")
    except UsageError as error:
        print(f"ulprit: {printable(str(error))}", file=sys.stderr)
        sys.exit(ExitCode.UNUSABLE)
