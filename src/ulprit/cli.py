"""The command line."""

import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from ulprit.commands.run.supervisor import Job, supervise
from ulprit.errors import UsageError
from ulprit.report.conclusion import conclude
from ulprit.report.folder import BusyError, Folder
from ulprit.report.gate import ExitCode, Gate
from ulprit.report.ignore import KnownFindings
from ulprit.report.ledger import Ledger
from ulprit.report.model import Report
from ulprit.report.storage import JUNIT_FILE, REPORT_FILE, SHADOW_FILES, TRACE_FILES, load, report_file
from ulprit.report.text import printable, say
from ulprit.settings import DIAGNOSIS_SECONDS, Depth, Effort, Response, Selection
from ulprit.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Out = Annotated[Path, typer.Option(metavar="DIR", help="Folder for the report and the repros.")]
Strict = Annotated[bool, typer.Option("--strict", help="Exit with 1 on imprecise results too.")]
Ignore = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Known findings: an earlier report.json, or a list of ops.")
]
MinCoverage = Annotated[
    float, typer.Option(metavar="PERCENT", help="Exit with 2 if fewer of the computing calls are checked.")
]
Plugins = Annotated[
    list[str] | None, typer.Option("--import", metavar="MODULE", help="Load a vendor's plug-in. Repeatable.")
]
Program = Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="The program and its arguments.")]
Module = Annotated[bool, typer.Option("-m", help="Take SCRIPT as a module name, like python -m.")]
DEFAULT_OUT = Path("ulprit-report")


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
    program: Program,
    module: Module = False,
    out: Out = DEFAULT_OUT,
    depth: Annotated[
        Depth,
        typer.Option(
            help="auto screens repeated calls on the device. full redoes all on the host. "
            "steps judges a lazy device's compiled steps, and not its single ops."
        ),
    ] = Depth.AUTO,
    budget: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="Check a sample of the calls, to add about this much time.")
    ] = None,
    strict: Strict = False,
    heal: Annotated[
        bool, typer.Option("--heal", help="Put right results in place of wrong ones, and restore overwritten inputs.")
    ] = False,
    diagnose: Annotated[
        float, typer.Option(metavar="SECONDS", help="Time for the experiments on each fault. 0 skips them.")
    ] = DIAGNOSIS_SECONDS,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Check only these ops, as in mm or '*conv*'. Repeatable."),
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Do not check these ops. Repeatable.")
    ] = None,
    ignore: Ignore = None,
    min_coverage: MinCoverage = 0,
    plugins: Plugins = None,
    trace: Annotated[bool, typer.Option("--trace", help="Also store a trace and a probe, for ulprit diff.")] = False,
    shadow: Annotated[
        bool,
        typer.Option("--shadow", help="With --trace: also store the ops, weights and inputs, for a diff in float64."),
    ] = False,
) -> None:
    """Check every op of an unmodified PyTorch or JAX program.

    Exit codes: 0 no bug; 1 a bug; 2 wrong usage or too little checked; 3 the program failed by itself.
    """
    gate, known = Gate(strict, min_coverage), KnownFindings.read(ignore)
    selection, response = Selection(only or [], skip or []), Response(diagnose, heal, plugins or [])
    job = Job(program, module, selection, Effort(depth, budget), response, trace, shadow)
    raise typer.Exit(supervise(job, out, known, gate))


@app.command()
def compare(
    results: Annotated[list[str], typer.Argument(metavar="GOT...", help="Saved results, each as FILE or FILE:NAME.")],
    op: Annotated[
        str | None, typer.Option(help="What was computed: matmul, sum, exp, fft, solve, qr and more.")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="FILE.py:FUNC", help="A function that states what was computed.")
    ] = None,
    inputs: Annotated[list[str] | None, typer.Option("--input", metavar="ARRAY", help="An input. Repeatable.")] = None,
    axis: Annotated[
        int | None, typer.Option(help="Of a sum, scan or FFT, from 0. By default the one that fits.")
    ] = None,
    out: Out = DEFAULT_OUT,
    strict: Strict = False,
) -> None:
    """Judge saved arrays: .mat, .npy, .npz, .safetensors, .pt, HDF5, or raw as FILE:float32,64x32.

    Without --op or --reference it describes how the results differ.
    """
    from ulprit.commands.compare import command

    with Folder(out, inputs=command.files_named([*results, *(inputs or [])], reference)) as folder:
        _conclude(command.compare(results, op, reference, inputs or [], axis, folder), folder, strict)


@app.command()
def matlab() -> None:
    """Print the folder that has ulprit_compare.m, for addpath in MATLAB or Octave."""
    print(Path(__file__).parent / "commands" / "compare" / "matlab")


@app.command()
def probe(
    device: Annotated[
        str | None, typer.Option(metavar="D", help="Like cuda:1, or jax:gpu for JAX. By default the accelerator.")
    ] = None,
    out: Out = DEFAULT_OUT,
    plugins: Plugins = None,
) -> None:
    """Measure how a device does arithmetic: rounding, precision, summation order, errors of functions."""
    from ulprit.commands.probe import command

    with Folder(out) as folder:
        ledger = command.probe(device, plugins or [])
        folder.remove([*TRACE_FILES, *SHADOW_FILES])  # or diff would take an earlier run's for this probe
        _conclude(ledger, folder, strict=False)


@app.command()
def diff(
    first: Annotated[Path, typer.Argument(metavar="DIR_A", help="The folder of a run with --trace, or of a probe.")],
    second: Annotated[Path, typer.Argument(metavar="DIR_B", help="The other one.")],
    out: Out = DEFAULT_OUT,
    strict: Strict = False,
) -> None:
    """Say where and why two traced runs, or two probes, differ. With shadows: are they the same function?

    Exit codes: 0 no bug; 1 a bug; 2 wrong usage, or the runs could not be compared to their end.
    """
    from ulprit.commands.diff import command

    if out.resolve() in ((each.parent if each.is_file() else each).resolve() for each in (first, second)):
        raise UsageError(f"the report would replace the one in {out}. Choose another folder with --out.")
    answer = command.diff(first, second)
    with Folder(out) as folder:
        raise typer.Exit(conclude(answer, folder, Gate(strict)))


@app.command(context_settings={"allow_interspersed_args": False})
def repeat(
    program: Program, module: Module = False, out: Out = DEFAULT_OUT, strict: Strict = False, plugins: Plugins = None
) -> None:
    """Does my program repeat? Runs it twice, and names the first op whose bits differ."""
    from ulprit.commands.diff import command

    job = Job(program, module, Selection(), Effort(), Response(plugins=plugins or []), is_traced=True)
    job.validate()
    with Folder(out) as folder:
        for side in "AB":
            if (code := supervise(job, out / f"run-{side}", KnownFindings(), Gate(), f"run {side}")) > ExitCode.BUG:
                raise typer.Exit(code)
        raise typer.Exit(conclude(command.diff(out / "run-A", out / "run-B", command.REPEAT), folder, Gate(strict)))


@app.command()
def qualify(
    devices: Annotated[
        list[str] | None, typer.Option("--device", metavar="D", help="By default the accelerator. Repeatable.")
    ] = None,
    minutes: Annotated[float, typer.Option(metavar="M", help="How long to search.")] = 2,
    calls_from: Annotated[
        Path | None, typer.Option("--from", metavar="DIR", help="Also replay and vary the calls of this ulprit run.")
    ] = None,
    earlier: Annotated[
        Path | None, typer.Option("--baseline", metavar="DIR", help="An earlier search: what is fixed, what broke?")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Another seed gives other cases. The default is 0.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Search only these ops, as in mm or 'conv*'.")
    ] = None,
    cases: Annotated[
        list[str] | None,
        typer.Option("--case", metavar="CASE", help="Run only this case of a finding, and diagnose it."),
    ] = None,
    out: Out = DEFAULT_OUT,
    strict: Strict = False,
    ignore: Ignore = None,
    plugins: Plugins = None,
) -> None:
    """Search PyTorch devices for faults. For a fleet: torchrun ... -m ulprit qualify.

    Exit codes: 0 no bug; 1 a bug; 2 wrong usage or nothing checked; 3 it was interrupted or a unit was lost.
    """
    from ulprit.commands.qualify import command

    request = command.Request(devices or [], minutes, seed, plugins or [], only or [], cases or [], calls_from, earlier)
    raise typer.Exit(command.qualify(request, out, KnownFindings.read(ignore), Gate(strict)))


def _conclude(ledger: Ledger, folder: Folder, strict: bool) -> NoReturn:
    raise typer.Exit(conclude(Report([ledger], KnownFindings()), folder, Gate(strict)))


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Report folders, or report.json files.")],
    out: Out = DEFAULT_OUT,
    strict: Strict = False,
    ignore: Ignore = None,
    min_coverage: MinCoverage = 0,
) -> None:
    """Show a saved report again, or merge several. The exit codes are those of run."""
    from ulprit.commands.qualify import command, results

    gate, known = Gate(strict, min_coverage), KnownFindings.read(ignore)
    files = {file.resolve(): file for file in map(report_file, folders)}
    reports = [load(file) for file in files.values()]
    are_searches = len(reports) > 1 and all(each.answer.search is not None for each in reports)
    merged = results.merged(reports, known) if are_searches else Report.merge(reports, known)
    if len(files) > 1 and (out / REPORT_FILE).resolve() in files:
        raise UsageError(f"the merged report would replace the one in {out}. Choose another folder with --out.")
    remark = f"Merged: {len(files)} reports." if len(files) > 1 else None
    try:
        folder = Folder(out, [JUNIT_FILE] * (merged.answer.search is not None))
    except BusyError:
        if list(files) != [(out / REPORT_FILE).resolve()]:
            raise
        raise typer.Exit(conclude(merged, None, gate, remark="The run is not over yet.")) from None
    with folder:
        raise typer.Exit(command.publish_search(merged, folder, gate, remark))


def main() -> None:
    try:
        app(prog_name="ulprit")
    except UsageError as error:
        say(f"ulprit: {printable(str(error))}")
        sys.exit(ExitCode.UNUSABLE)
