"""Seeing into process groups and their work without changing either: the private interfaces of torch.distributed."""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch

from ulprit.session.blind_spots import once_imported

# Between the first and the second, collectives are only queued or only timed, and their results mean nothing yet.
_DEFERRING = (
    ("ProcessGroup", "_start_coalescing", "_end_coalescing"),
    ("ProcessGroupNCCL", "_group_start", "_group_end"),
    ("ProcessGroupNCCL", "_start_time_estimate", "_end_time_estimate"),
)
_PYTHON_FUNCTIONS = "torch.distributed.distributed_c10d"
_deferrals: list[str] = []
_inside: ContextVar[Any] = ContextVar("inside", default=None)


def _distributed() -> Any:
    return sys.modules["torch.distributed"]


def group_of(arguments: dict[str, Any]) -> Any:
    """None if the op names none."""
    if (group := arguments.get("process_group", arguments.get("group_name"))) is None:
        return None
    if isinstance(group, str):
        return _distributed().distributed_c10d._resolve_process_group(group)
    return _distributed().ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def backend_of(group: Any, device: torch.device) -> Any:
    """A group may have one for each kind of device, with a counter of its own. One written in Python is its own."""
    try:
        return group._get_backend(device)
    except RuntimeError:
        return group


def counter_of(backend: Any) -> int | None:
    """Of the calls so far. Gloo, NCCL, XCCL and UCC have one."""
    try:
        return int(backend._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None


def members_of(group: Any) -> list[int]:
    return list(_distributed().get_process_group_ranks(group))


def token_of(group: Any, name: str) -> str:
    """The first rank to ask makes it up, in a request to the store that waits for no other. Empty on failure."""
    key = f"ulprit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
    try:
        store = _distributed().distributed_c10d._get_process_group_store(group)
        return uuid.UUID(store.compare_set(key, "", uuid.uuid4().hex).decode()).hex
    except (KeyError, RuntimeError, ValueError):
        return ""


def reduction_of(op: Any) -> str | None:
    """Its name in lower case, or None if nothing tells."""
    if isinstance(op, str):
        return op
    if not isinstance(op, torch.ScriptObject):
        return str(op.op.name).lower()
    return _name_of_kind(op) if _tells_its_kind(op) else _callers_reduction()


def _name_of_kind(op: Any) -> str:
    return str(_distributed().ReduceOp.RedOpType(op.op()).name).lower()


def _tells_its_kind(op: Any) -> bool:
    return bool(op._has_method("op"))


def _callers_reduction() -> str | None:
    """In older releases. Python's functions have it in their options, and DDP's reducer only ever sums."""
    module, variables = _caller()
    if module == _PYTHON_FUNCTIONS:
        kinds = ("AllreduceOptions", "AllreduceCoalescedOptions", "ReduceOptions", "ReduceScatterOptions")
        options = [each for each in variables.values() if type(each).__name__ in kinds]
        return reduction_of(options[0].reduceOp) if len(options) == 1 else None
    node = torch._C._current_autograd_node()
    is_the_reducer = module in ("", "torch.autograd.graph") and node is not None and "AccumulateGrad" in node.name()
    return "sum" if is_the_reducer else None


def work_of(result: Any) -> Any:
    """As long as this object lives, it is also the one that the program gets. None if the backend gave no work."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return _distributed().Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None


def is_called_from_python() -> bool:
    """Whether the op that is being dispatched comes from a function like `torch.distributed.all_reduce`."""
    return _caller()[0] == _PYTHON_FUNCTIONS


def _caller() -> tuple[str, dict[str, Any]]:
    """The module of the innermost frame outside the checker, and if it is PyTorch's, that frame's variables."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("ulprit.", "torch._dynamo.")):
        frame = frame.f_back
    module = "" if frame is None else frame.f_globals.get("__name__", "?")
    return module, frame.f_locals if module == _PYTHON_FUNCTIONS else {}


def version_of(tensor: torch.Tensor) -> int | None:
    """It counts the writes to a tensor and its views, by compiled code too."""
    return None if tensor.is_inference() else int(tensor._version)


def is_alone(tensor: torch.Tensor, known: Sequence[torch.Tensor] = ()) -> bool:
    """Whether only `known` tensors and their bases share its storage. The storage's Python object is a user too."""
    storage, users = tensor.untyped_storage(), getattr(torch._C, "_storage_Use_Count", None)  # older releases lack it
    tensors = [tensor, *known, *(each._base for each in known if each._base is not None)]
    sharing = {each._cdata for each in tensors if each.untyped_storage()._cdata == storage._cdata}
    return users is not None and users(storage._cdata) == len(sharing) + 1


def is_destroyed(group: Any) -> bool:
    return group not in _distributed().distributed_c10d._world.pg_map


def name_of(group: Any, backend: Any) -> str:
    """Empty for a group that was not made by `torch.distributed`."""
    try:
        return f"{group.group_name}/{backend.name()}"
    except RuntimeError:
        return ""


def is_deferring() -> bool:
    return bool(_deferrals)


def is_inside(work: Any) -> bool:
    """Whether this thread is in one of its methods. Gloo's reduce-scatter writes its result there, with an op."""
    return work is not None and _inside.get() is work


def _follow(
    owner: Any, name: str, after: Callable[[Any, Any], object], failed: Callable[[Any], object] = lambda _: None
) -> None:
    """`after` gets the first argument and the result of each call that returns, and `failed` the first of any other."""
    original = getattr(owner, name)

    @wraps(original)
    def followed(*args: Any, **kwargs: Any) -> Any:
        token = _inside.set(first := args[0] if args else None)
        try:
            result = original(*args, **kwargs)
        except Exception:
            failed(first)
            raise
        finally:
            _inside.reset(token)
        after(first, result)
        return result

    _replace(owner, name, followed)


def _replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
    setattr(owner, name, function)
    once_imported("torch._dynamo", lambda: setattr(owner, name, torch.compiler.disable(function)))


def watch_deferrals() -> None:
    for owner, start, end in _DEFERRING:
        with suppress(AttributeError):  # this build lacks it
            _follow(getattr(_distributed(), owner), start, lambda *_: _deferrals.append(""))
            _follow(getattr(_distributed(), owner), end, lambda *_: _deferrals and _deferrals.pop())


def watch_destruction(destroyed: Callable[[], None]) -> None:
    """`destroy_process_group` ends in one of these, even if the program has imported it by name."""
    for name in ("_unregister_process_group", "_unregister_all_process_groups"):
        with suppress(AttributeError):  # then the next new group shows it
            _follow(_distributed().distributed_c10d, name, lambda *_: destroyed())


def watch_work(
    waited: Callable[[Any], None],
    polled: Callable[[Any], None],
    asked_for_future: Callable[[Any, Any], None],
    failed: Callable[[Any], None],
) -> None:
    """The ways in which Python code learns that a work has ended. None of them is an op."""
    work = _distributed().Work
    _follow(work, "wait", lambda each, has_ended: None if has_ended is False else waited(each), failed)
    _follow(work, "is_completed", lambda each, has_ended: polled(each) if has_ended else None)
    _follow(work, "get_future", asked_for_future)


def watch_futures(
    waited: Callable[[Any, Any], None],
    polled: Callable[[], None],
    first: Callable[[Any], Callable[[], None] | None],
    failed: Callable[[Any], None],
) -> None:
    """`waited` gets the future and its value. `first` gives what has to run at the start of its callbacks, if any."""
    _follow(torch.Future, "wait", waited, failed)
    _follow(torch.Future, "done", lambda *_: polled())
    for name in ("then", "add_done_callback"):
        _replace(torch.Future, name, _starting_with(first, getattr(torch.Future, name)))


def _starting_with(first: Callable[[Any], Callable[[], None] | None], original: Any) -> Callable[..., Any]:
    """A callback of our own would not do: on a device, each gets another stream."""

    @wraps(original)
    def adding(future: Any, callback: Callable[[Any], Any]) -> Any:
        if not callable(callback) or (start := first(future)) is None:
            return original(future, callback)

        def started(done: Any) -> Any:
            start()
            return callback(done)

        return original(future, started)

    return adding
