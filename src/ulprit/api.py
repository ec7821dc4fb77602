"""The Python interface."""

from __future__ import annotations

import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ulprit.containment import signals
from ulprit.containment.failures import describe_failure
from ulprit.diagnosis.fresh_run import try_repros
from ulprit.frontends.installed import WATCHED, part_of, require_a_framework, require_pytorch
from ulprit.report.folder import Folder
from ulprit.report.ignore import KnownFindings
from ulprit.report.ledger import Ledger
from ulprit.report.live import Announcer
from ulprit.report.model import Report
from ulprit.report.publish import publish_into
from ulprit.report.text import printable, say
from ulprit.session import blind_spots
from ulprit.settings import DIAGNOSIS_SECONDS, Effort, Response, Selection
from ulprit.verdicts import Verdict


@contextmanager
def _watching(ledger: Ledger, selection: Selection, effort: Effort, response: Response, root: Path) -> Iterator[None]:
    """A framework is watched from when it is loaded. PyTorch is loaded here, since its hook is for this thread."""
    from ulprit.session.session import Session

    with ExitStack() as stack:
        stack.enter_context(blind_spots.listed_in(lambda: ledger, root))
        session = cache(partial(Session, ledger, selection, effort, response, root))

        def watch(framework: str) -> None:
            watching = ExitStack()
            stack.callback(end, watching)
            watching.enter_context(part_of(framework, "watcher").frontend().reporting_to(session()))

        def end(watching: ExitStack) -> None:
            with blind_spots.on_failure_of("ending the check"):
                watching.close()

        if importlib.util.find_spec("torch") is not None:
            with blind_spots.on_failure_of("torch"):
                importlib.import_module("torch")
        for framework in WATCHED:
            stack.callback(blind_spots.once_imported(framework, partial(watch, framework)))
        yield


def _claimed(out: str | os.PathLike[str] | None) -> AbstractContextManager[Folder | None]:
    return nullcontext() if out is None else Folder(Path(out))


@contextmanager
def check(
    depth: str = "auto",
    *,
    budget: float | None = None,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    heal: bool = False,
    diagnose: float = DIAGNOSIS_SECONDS,
    ignore: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Iterator[Report]:
    """Check every PyTorch or JAX op in the block, in this thread and in the threads that it starts.

    The report is current at any time, inside the block and after it. When the block ends, even by an
    exception, a summary goes to standard error unless `quiet`, and the report's files into the folder `out`
    if one is given. The other options are as on the command line. A finding raises nothing.
    """
    effort = Effort.named(depth, budget)
    require_a_framework()
    selection, response, root = Selection(_patterns(only), _patterns(skip)), Response(diagnose, heal), Path.cwd()
    known = KnownFindings.read(None if ignore is None else Path(ignore))
    ledger = Ledger()
    report = Report([ledger], known)
    if not quiet:
        announcer = Announcer(at_once=budget is not None)
        ledger.on_finding = lambda finding: announcer.note(replace(finding, ignored=known.covers(finding)))
        ledger.on_count = announcer.tick
    with _claimed(out) as folder:
        try:
            with _watching(ledger, selection, effort, response, root):
                yield report
        finally:
            with signals.Held():
                try:
                    with _told_if_it_fails("try the repros"), suppress(signals.Interrupted), signals.interruptible():
                        try_repros(report, root, lambda: sys.exc_info()[0] is not KeyboardInterrupt)
                finally:
                    _hand_over(report, folder, quiet)


@contextmanager
def _told_if_it_fails(work: str) -> Iterator[None]:
    """The program has its results and the report by now, and goes on."""
    try:
        yield
    except Exception as error:
        cause = describe_failure(error)
        say(printable(f"ulprit: cannot {work}: {getattr(error, 'strerror', None) or cause}."))


def _hand_over(report: Report, folder: Folder | None, quiet: bool) -> None:
    if folder is not None:
        with _told_if_it_fails(f"write the report into {folder.shown_as}"):
            publish_into(report, folder)
            report.folder = folder.shown_as
    if not quiet:
        with _told_if_it_fails("write the summary"):
            say(str(report))


def _patterns(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def register_reference(op: Any, reference: Callable[..., Any], *, scratch: str | Iterable[str] = ()) -> None:
    """Say what a custom op or a Triton kernel should compute, so that its calls are checked.

    `op` is what `torch.library.custom_op` returned, an entry of `torch.ops`, or a name like
    "mylib::rms_norm". `reference` takes the op's arguments and states the mathematics in plain PyTorch.
    It runs on float64 copies on the CPU, and the allowance is derived from the ops that it uses.

    For a kernel, `op` is the decorated function. Its reference runs on copies in their own dtypes, and writes into
    the arguments that the kernel writes. `scratch` names parameters whose contents afterwards are no result.
    """
    require_pytorch()
    from ulprit.frontends.torch.graphs.registered import register

    register(op, reference, _patterns(scratch))


def assert_correct(
    actual: Any,
    reference: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    strict: bool = False,
) -> None:
    """Raise AssertionError unless `actual` is what `reference(*args, **kwargs)` gives, but for rounding.

    `reference` states the mathematics in PyTorch, NumPy or JAX. It runs on copies, and the allowance is derived
    from its steps. A result that cannot be judged fails too. An imprecise one warns, or fails if `strict`.
    """
    __tracebackhide__ = True
    from ulprit.commands.verify.assertion import complaint
    from ulprit.frontends.arrays import keeping_state

    with keeping_state(reference):
        verdict, text = complaint(actual, reference, args, kwargs)
    if verdict in (Verdict.BUG, Verdict.UNCHECKED) or (strict and verdict is Verdict.IMPRECISE):
        raise AssertionError(text)
    if text:
        warnings.warn(text, stacklevel=2)


def batch_dependence(
    function: Callable[..., Any],
    args: Sequence[Any],
    *,
    row: int = 0,
    out: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Report:
    """Does this row's result depend on its batch? Calls `function` on the row alone, and then on `args`.

    The batch is the first axis of the first array, and of all others that have its length there. The report's
    `first_divergence` names the first op responsible, or is None. `out` and `quiet` are as for `check`.
    """
    from ulprit.commands.diff import batches

    with _claimed(out) as folder:
        report = batches.batch_dependence(function, args, row, lambda: check(quiet=True))
        _hand_over(report, folder, quiet)
    return report


def equivalent(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    quiet: bool = False,
    out: str | os.PathLike[str] | None = None,
    *,
    gradients: bool = False,
) -> Report:
    """Do these two compute the same function? Both are lifted to float64, and their tensors matched by value.

    They are modules or functions in PyTorch or JAX, in any dtype and on any device. Each finding is a place where they
    part. With `gradients`, their backward passes are compared too. `out` and `quiet` are as for `check`.
    """
    from ulprit.commands.equivalent import command

    with _claimed(out) as folder:
        inputs = command.as_inputs(args, kwargs)
        report = command.equivalent(candidate, reference, inputs, gradients, partial(check, quiet=True))
        _hand_over(report, folder, quiet)
    return report


def verify(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    outputs: Iterable[int | str] = (),
    inplace: Iterable[int | str] = (),
    ranges: Mapping[Any, tuple[float, float]] | None = None,
    gradients: bool = False,
    sizes: bool | Mapping[int, Sequence[int]] = False,
    layouts: bool = False,
    out: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Report:
    """Run `kernel` on copies of `args`, and on inputs of the same shape that make faults large, and judge it.

    `outputs` and `inplace` are the positions or keywords of arguments that it fills, or reads and writes. `ranges`
    gives the lowest and highest valid value by those. `sizes` maps the length of an axis to others to try, and
    True picks them. `out` and `quiet` are as for `check`. A finding raises nothing.
    """
    from ulprit.commands.verify.declared import Contract
    from ulprit.commands.verify.kernel import Kernel
    from ulprit.commands.verify.verification import Verification
    from ulprit.frontends.arrays import keeping_state

    with _claimed(out) as folder, keeping_state(kernel, reference):
        contract = Contract(outputs, inplace, ranges or {})
        report = Verification(Kernel(kernel, reference, args, contract, gradients, kwargs)).run(sizes, layouts)
        _hand_over(report, folder, quiet)
    return report
