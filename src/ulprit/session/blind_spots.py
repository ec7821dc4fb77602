"""Work that happens where ulprit cannot look, and parts of the check that could not start. Both count as unchecked."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial, reduce, wraps
from pathlib import Path
from typing import Any

from ulprit.containment.failures import failure_of
from ulprit.containment.import_hook import after_import
from ulprit.errors import UsageError
from ulprit.report.diagnosis import Diagnosis
from ulprit.report.ledger import Ledger
from ulprit.report.recording import record
from ulprit.report.source_lines import calling_line
from ulprit.verdicts import Judgement, Kind

# By module: functions whose every call runs kernels past PyTorch's dispatcher and JAX's, or builds such kernels.
ENTRANCES = {
    "onnxruntime": [f"InferenceSession.run{way}" for way in ("", "_with_iobinding", "_with_ort_values", "_async")],
    "torch.cuda": ["CUDAGraph.replay"],
    "torch.utils.cpp_extension": ["load", "load_inline"],
    "torch.export.pt2_archive._package": ["AOTICompiledModel.__call__"],
    "jax.stages": ["Compiled.__call__"],
}
# Runtimes with no such function in Python. All that can be seen is that they are loaded.
RUNTIMES = (
    *("tensorflow", "tflite_runtime", "ai_edge_litert", "tensorrt", "openvino", "coremltools", "executorch", "tvm"),
    *("iree", "ctranslate2", "llama_cpp", "cupy", "pycuda", "pyopencl", "numba", "taichi", "warp", "mlx", "paddle"),
    *("mindspore", "tinygrad"),
)
ADVICE = "ulprit.verify and ulprit compare can judge its results"

_checks: list[tuple[Callable[[], Ledger], Path]] = []
_is_judged_as_a_whole = ContextVar("is_judged_as_a_whole", default=False)


@contextmanager
def listed_in(ledger: Callable[[], Ledger], root: Path) -> Iterator[None]:
    _watch()
    _checks.append(check := (ledger, root))
    try:
        yield
    finally:
        _checks.remove(check)


@contextmanager
def judged_as_a_whole() -> Iterator[None]:
    """For work whose results a check sees, though not its kernels."""
    token = _is_judged_as_a_whole.set(True)
    try:
        yield
    finally:
        _is_judged_as_a_whole.reset(token)


def note(what: str, judgement: Judgement) -> None:
    for ledger, root in list(_checks):
        with suppress(OSError):  # a journal that cannot be written tells that itself
            record(ledger(), (what, "", calling_line(root)), judgement, lambda _: Diagnosis())


@contextmanager
def on_failure_of(what: str) -> Iterator[None]:
    """The program goes on without this part of the check, and the report says so."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        note(what, failure_of(error))


def once_imported(module: str, action: Callable[[], None]) -> Callable[[], None]:
    """Like `after_import`, but the program's import succeeds whatever becomes of the action."""

    def contained() -> None:
        with on_failure_of(module):
            action()

    return after_import(module, contained)


@cache
def _watch() -> None:
    for module in ENTRANCES:
        once_imported(module, partial(_watch_entrances, module))
    for module in (each for each in RUNTIMES if each not in sys.modules):
        reason = f"the program loads {module}, and what that computes cannot be seen: {ADVICE}"
        once_imported(module, partial(note, module, Judgement.unchecked(Kind.NOT_OBSERVABLE, reason)))


def _watch_entrances(module: str) -> None:
    for name in ENTRANCES[module]:
        *path, last = name.split(".")
        with suppress(AttributeError):  # this release lacks it
            owner = reduce(getattr, path, sys.modules[module])
            shown = f"{module.partition('.')[0]}.{name.removesuffix('.__call__')}"
            setattr(owner, last, _noting(shown, getattr(owner, last)))


def _noting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    unseen = Judgement.unchecked(Kind.NOT_OBSERVABLE, f"its kernels cannot be seen: {ADVICE}")

    @wraps(function)
    def noting(*args: Any, **kwargs: Any) -> Any:
        if not _is_judged_as_a_whole.get():
            note(name, unseen)
        return function(*args, **kwargs)

    return noting
