"""Every interface of Triton's that the checker relies on. Releases from 3.2 on share them.

Decorators like `autotune` and `heuristics` end in one of the two launchers that are wrapped here, with all arguments
chosen. Inductor has launchers of its own, and its graphs are judged as a whole.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial, wraps
from typing import Any, Protocol

import torch

from ulprit.frontends.torch.launches.launch import REMEMBERED_KERNELS, Launch, Order
from ulprit.session.blind_spots import once_imported

_INTERPRETER = "triton.runtime.interpreter"


class Listener(Protocol):
    def is_listening(self) -> bool: ...

    def launched(self, launch: Launch) -> Any:
        """Has to run it."""

    def launched_a_binary(self, name: str) -> None: ...

    def tuning(self, arguments: Any) -> AbstractContextManager[None]:
        """Around the launches that are timed for one configuration."""


def intercept(listener: Listener) -> None:
    wrappers = _Wrappers(listener)
    once_imported("torch._dynamo", wrappers.keep_dynamo_out)
    for module, owner, method, heard in (
        ("triton.runtime.jit", "JITFunction", "run", _run),
        ("triton.runtime.autotuner", "Autotuner", "_bench", _bench),
        ("triton.compiler.compiler", "CompiledKernel", "__getitem__", _binary_on_a_grid),
        (_INTERPRETER, "GridExecutor", "__call__", _interpret),
    ):
        once_imported(module, partial(wrappers.add, module, owner, method, heard))


class _Wrappers:
    """Dynamo imports Triton while it loads itself, so either may be ready first."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._has_dynamo = listener, False
        self._wrapped: list[tuple[Any, str]] = []

    def add(self, module: str, class_name: str, method: str, heard: Callable[..., Any]) -> None:
        """While it listens, `heard` gets the listener, the method and its arguments."""
        listener, owner = self._listener, getattr(sys.modules[module], class_name)
        original = getattr(owner, method)

        @wraps(original)
        def wrapping(*args: Any, **kwargs: Any) -> Any:
            return heard(listener, original, *args, **kwargs) if listener.is_listening() else original(*args, **kwargs)

        setattr(owner, method, torch.compiler.disable(wrapping) if self._has_dynamo else wrapping)
        self._wrapped.append((owner, method))

    def keep_dynamo_out(self) -> None:
        """After a graph break it would compile the checker."""
        self._has_dynamo = True
        for owner, method in self._wrapped:
            setattr(owner, method, torch.compiler.disable(getattr(owner, method)))


def _run(listener: Listener, original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("warmup", True) or "grid" not in kwargs:
        return original(kernel, *args, **kwargs)
    grid, _ = kwargs.pop("grid"), kwargs.pop("warmup")

    def start(args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, order: Order | None = None) -> Any:
        return original(kernel, *args, grid=grid, warmup=False, **kwargs)

    warm_up = partial(original, kernel, *args, grid=grid, warmup=True, **kwargs)
    has_hooks = bool(getattr(kernel, "pre_run_hooks", ()))
    return listener.launched(Launch(kernel.fn, args, kwargs, grid, start, False, has_hooks, warm_up))


def _bench(listener: Listener, original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    with listener.tuning([args, kwargs]):
        return original(tuner, *args, **kwargs)


def _binary_on_a_grid(listener: Listener, original: Any, binary: Any, grid: Any) -> Any:
    listener.launched_a_binary(f"triton.{getattr(binary, 'name', 'kernel')}")
    return original(binary, grid)


def _interpret(listener: Listener, original: Any, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("warmup"):  # 3.2 passes that on
        return original(executor, *args, **kwargs)
    own_grid = executor.grid

    def start(args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, order: Order | None = None) -> Any:
        executor.grid = grid
        try:
            with nullcontext() if order is None else _in(order):
                return original(executor, *args, **kwargs)
        finally:
            executor.grid = own_grid

    has_hooks = bool(getattr(executor, "pre_run_hooks", ()))
    return listener.launched(Launch(_as_written(executor.fn), args, kwargs, own_grid, start, True, has_hooks))


@lru_cache(REMEMBERED_KERNELS)
def _as_written(rewritten: Callable[..., Any]) -> Callable[..., Any]:
    pairs = getattr(sys.modules[_INTERPRETER].InterpretedFunction, "rewritten_fn", {}).items()
    return next((written for written, each in pairs if each is rewritten), rewritten)


@contextmanager
def _in(order: Order) -> Iterator[None]:
    builder = sys.modules[_INTERPRETER].interpreter_builder
    set_index, turns = builder.set_grid_idx, itertools.count()

    def before_a_program(*index: int) -> None:
        sizes = list(map(int, builder.grid_dim))
        if order.midway is not None and next(turns) == math.prod(sizes) // 2:
            order.midway()
        set_index(*(size - 1 - at if order.is_backwards else at for size, at in zip(sizes, index, strict=True)))

    builder.set_grid_idx = before_a_program
    try:
        yield
    finally:
        del builder.set_grid_idx
