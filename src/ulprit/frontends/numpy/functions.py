"""NumPy's and SciPy's functions as ops. What is not listed here counts as an op without a rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ulprit.judging.graph import Op
from ulprit.rules import RULES
from ulprit.rules.maps import EXACT

# Functions whose op has another name. A ufunc of the same name as an elementwise rule needs no line.
NAMES = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "power": "pow",
    "float_power": "pow",
    "expit": "sigmoid",
    "gammaln": "lgamma",
    "psi": "digamma",
    "arctan2": "atan2",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: f"special_{name}" for name in ("ndtri", "log_ndtr", "erfcx", "entr", "i0e", "i1", "i1e", "xlog1py")},
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
    "rint": "round",
    "around": "round",
    "signbit": "sign",
    "argpartition": "argsort",
    "svd": "_linalg_svd",
    "eigh": "_linalg_eigh",
    "eig": "linalg_eig",
    "qr": "linalg_qr",
}
EXACT_UFUNCS = frozenset(
    {"negative", "positive", "absolute", "fabs", "maximum", "minimum", "fmax", "fmin", "floor", "ceil", "trunc", "rint"}
    | {"sign", "copysign", "conjugate", "clip", "heaviside", "nextafter", "ldexp", "frexp", "modf", "divmod"}
)
PICKING = frozenset({"argmax", "argmin", "argsort", "argpartition"})
EXACT_FUNCTIONS = PICKING | frozenset(
    {"reshape", "ravel", "transpose", "swapaxes", "moveaxis", "squeeze", "expand_dims", "atleast_1d", "atleast_2d"}
    | {"broadcast_to", "broadcast_arrays", "concatenate", "stack", "hstack", "vstack", "split", "array_split", "tile"}
    | {"repeat", "flip", "roll", "pad", "take", "take_along_axis", "put_along_axis", "where", "select", "tril", "triu"}
    | {"diag", "diagonal", "fill_diagonal", "copy", "copyto", "append", "delete", "insert", "sliding_window_view"}
    | {"zeros_like", "ones_like", "full_like", "empty_like", "max", "min", "amax", "amin", "clip", "sort"}
    | {"real", "imag", "nan_to_num", "round", "around"}
)
SUMS = frozenset({"sum", "cumsum", "trace"})
PRODUCTS = frozenset({"dot", "vdot", "inner", "outer", "tensordot", "kron", "convolve", "correlate"})


def exact(name: str, function: Callable[..., Any]) -> Op:
    return Op.of_family(NAMES.get(name, name), EXACT, function)


def hidden(name: str, function: Callable[..., Any]) -> Op:
    return Op(NAMES.get(name, name), None, function)


def elementwise(name: str, function: Callable[..., Any]) -> Op:
    rule = RULES.get(NAMES.get(name, name))
    return Op(NAMES.get(name, name), rule if rule and rule.elementwise else None, function)
