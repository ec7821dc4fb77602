"""Every private JAX interface that the checker relies on."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax._src import core, pjit
from jaxlib import _jax

_pjit: Any = pjit


def watch_executables(is_watching: Callable[[], bool], run: Callable[..., Any]) -> None:
    """`run(execute, jaxpr, name, args)` gets every eager primitive and jitted call, and returns what `execute` does.

    That is a tuple, which starts with the list of outputs.
    """
    call, fast_path = _pjit._pjit_call_impl_python, _pjit._get_fastpath_data

    def watched(*args: Any, **params: Any) -> Any:
        execute = partial(call, *args, **params)
        return run(execute, params["jaxpr"], params["name"], args) if is_watching() else execute()

    _pjit._pjit_call_impl_python = watched
    _pjit._get_fastpath_data = lambda *args, **kwargs: None if is_watching() else fast_path(*args, **kwargs)


def leave_the_fast_path() -> None:
    """A function that has run before is called from C++. Its compiled code stays cached."""
    _jax.PjitFunctionCache.clear_all()
    # These outlive the wrappers, and serve the next `jax.jit` of the same function.
    _pjit._cpp_pjit_cache_fun_only.clear()
    _pjit._cpp_pjit_cache_explicit_attributes.clear()


def is_literal(atom: object) -> bool:
    return isinstance(atom, core.Literal)


def is_tracer(value: object) -> bool:
    return isinstance(value, core.Tracer)


def as_function(closed: Any) -> Callable[..., Any]:
    return core.jaxpr_as_fun(closed)  # type: ignore[no-any-return]


def with_constants_as_arguments(closed: Any) -> Any:
    """They come first."""
    return jax.make_jaxpr(partial(_evaluated, closed.jaxpr))(closed.consts, closed.in_avals)


def _evaluated(jaxpr: Any, constants: Any, args: Any) -> Any:
    return core.eval_jaxpr(jaxpr, constants, *args)


def outside_of_traces() -> Any:
    return core.eval_context()


def lines_of(equation: Any) -> list[tuple[str, int]]:
    """The innermost first."""
    traceback = equation.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []
