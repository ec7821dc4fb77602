"""Every private JAX interface that the checker relies on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from jax._src import array, core, pjit, source_info_util
from jaxlib import _jax

_pjit: Any = pjit
_NO_DEBUG_INFO = core.DebugInfo("ulprit", "equation", None, None)


def watch_executables(is_watching: Callable[[], bool], run: Callable[..., Any]) -> None:
    """`run(call, jaxpr, name, args, donated)` gets every eager primitive and jitted call. `call(*args)` runs it."""
    execute, fast_path = _pjit._pjit_call_impl_python, _pjit._get_fastpath_data

    def watched(*args: Any, **params: Any) -> Any:
        if not is_watching():
            return execute(*args, **params)
        rest: list[Any] = []

        def call(*own: Any) -> Any:
            outputs, *rest[:] = execute(*own, **params)
            return outputs

        return run(call, params["jaxpr"], params["name"], args, params["donated_invars"]), *rest

    _pjit._pjit_call_impl_python = watched
    _pjit._get_fastpath_data = lambda *args, **kwargs: None if is_watching() else fast_path(*args, **kwargs)


def telling_of_reads(tell: Callable[[Any], object]) -> AbstractContextManager[Any]:
    """Printing and `float` come this way. On a CPU, NumPy takes an array's memory without it."""
    kind: Any = array.ArrayImpl
    fetch = kind._value.fget

    def telling(own: Any) -> Any:
        tell(own)
        return fetch(own)

    return patch.object(kind, "_value", property(telling))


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


def is_tracing() -> bool:
    return not core.trace_state_clean()


def outside_of_traces() -> Any:
    return core.eval_context()


def scan_groups(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_carry" in params:  # before JAX 0.11
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def result_paths(closed: Any) -> Sequence[str | None]:
    """Like "result[0]['bias']", where that says more than a result's number. Not every jaxpr has them."""
    paths = closed.jaxpr.debug_info.result_paths
    own = paths if isinstance(paths, tuple) and len(paths) > 1 else ()
    return [None if path == f"result[{at}]" else path for at, path in enumerate(own)]


def may_not_end(equation: Any) -> bool:
    """Whether it is a while loop, or has one at any depth."""
    inner = (each for jaxpr in core.jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return equation.primitive.name == "while" or any(map(may_not_end, inner))


def lines_of(equation: Any) -> list[tuple[str, int]]:
    """The innermost first."""
    traceback = equation.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


def scope_of(equation: Any) -> str:
    """Flax and Equinox name their modules in it."""
    return ".".join(
        each.name for each in equation.source_info.name_stack.stack if isinstance(each, source_info_util.Scope)
    )


def bound(equation: Any, args: Sequence[Any]) -> list[Any]:
    """Its results on these arrays."""
    given = [core.Var(each.aval) for each in equation.invars]
    alone = core.Jaxpr((), given, equation.outvars, [equation.replace(invars=given)], equation.effects, _NO_DEBUG_INFO)
    return list(core.eval_jaxpr(alone, (), *args))
