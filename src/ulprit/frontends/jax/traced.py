"""JAX's executables into the trace."""

from __future__ import annotations

import re
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from ulprit.frontends.jax.control import FLOWS
from ulprit.frontends.jax.equations import equations
from ulprit.frontends.jax.linalg import AUDITS
from ulprit.frontends.jax.probed import Probed
from ulprit.frontends.jax.values import device_of, is_key, name_of
from ulprit.numerics.formats import Array
from ulprit.report.source_lines import calling_line
from ulprit.session.trace.format import OUTSIDE, Role
from ulprit.session.trace.writer import Traced, Writer
from ulprit.verdicts import Judgement

_writers: dict[int, int] = {}  # by the identity of arrays that are alive
_code: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_DECISIONS = frozenset({"argmax", "argmin", "top_k"})
_MIXING = frozenset(
    {"dot_general", "conv_general_dilated", "reduce_sum", "reduce_prod", "reduce_window_sum", "select_and_scatter_add"}
    | {"cumsum", "cumprod", "cumlogsumexp", "scatter-add", "scatter-sub", "scatter-mul", "fft", *AUDITS}
)
# What jax.numpy puts around one op: promotion and layout.
_WRAPPING = frozenset({"convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "transpose"})


def _values(value: Any) -> Array:
    return np.array(jax.random.key_data(value) if is_key(value) else value)


def _code_of(jaxpr: Any, writer: Writer) -> str:
    """Two functions of one name may compute different things. Objects print with their addresses."""
    if jaxpr not in _code:
        constants = [writer.see(_values(each)).fingerprint[0] for each in jaxpr.consts]
        _code[jaxpr] = re.sub(r"0x[0-9a-f]+", "", str(jaxpr)) + str(constants)
    return _code[jaxpr]


def _role(jaxpr: Any) -> Role:
    names = [each.primitive.name for each in equations(jaxpr) if each.primitive.name not in _WRAPPING]
    if len(names) > 1 or FLOWS.keys() & names:
        return Role.OTHER if names == ["reduce_sum", "div"] else Role.FUSED  # the first is a mean
    if _DECISIONS.intersection(names):
        return Role.DECISION
    return Role.OTHER if _MIXING.intersection(names) else Role.ELEMENTWISE


class Tracing:
    """Made before the call, since its inputs may be donated."""

    def __init__(self, op: str, jaxpr: Any, args: Sequence[Any]) -> None:
        assert Writer.current is not None
        self._op, self._writer, self._jaxpr = op, Writer.current, jaxpr
        self._inputs = [self._writer.see(_values(each), _writers.get(id(each), OUTSIDE)) for each in args]

    def finish(self, results: Sequence[Any], judgement: Judgement) -> None:
        name, writer = name_of(device_of(results)), self._writer
        writer.note_device(name, partial(Probed, name))
        role = _role(self._jaxpr)
        outputs = list(map(_values, results))[:: -1 if role is Role.DECISION else 1]
        state = {"jax_default_matmul_precision": jax.config.jax_default_matmul_precision}  # type: ignore[attr-defined]
        where = calling_line(writer.root)
        code = _code_of(self._jaxpr, writer)
        number, _ = writer.add(Traced(self._op, name, where, None, role, self._inputs, outputs, judgement, state, code))
        for each in results:
            _writers[id(each)] = number
            weakref.finalize(each, _writers.pop, id(each), None)
