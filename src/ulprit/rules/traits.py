"""What a graph's evaluators have to know of an op beyond its rule. Every frontend names its ops in these terms."""

# Floating-point results that jump. So does every op that makes integers or booleans of floating-point numbers.
JUMPING = frozenset(
    {"floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "heaviside", "floor_divide", "fmod", "remainder"}
    | {"threshold", "hardshrink"}
    | {f"{each}_backward" for each in ("threshold", "hardtanh", "leaky_relu", "hardswish", "hardsigmoid", "elu")}
    | {f"{each}_backward" for each in ("hardshrink", "softshrink", "_prelu_kernel")}
)
EQUALITIES = frozenset({"eq", "ne"})
COMPARISONS = EQUALITIES | {"lt", "le", "gt", "ge"}
# They give the places of chosen elements, and any of equal elements may be chosen.
PLACES = frozenset({"argmax", "argmin", "argsort"})
# Their values are the same whichever of equal elements they name.
VALUES_AND_PLACES = frozenset(
    {"max", "min", "sort", "topk", "kthvalue", "median", "nanmedian", "cummax", "cummin"}
    | {f"{each}_pool{rank}d" for each in ("adaptive_max", "fractional_max") for rank in (2, 3)}
    | {f"max_pool{rank}d_with_indices" for rank in (2, 3)}
)
# Factorisations that define their vectors only up to a sign. The last result of the first two has them in its rows.
FREE_ROWS = frozenset({"_linalg_svd", "linalg_qr"})
FREE_SIGNS = FREE_ROWS | {"_linalg_eigh", "linalg_eig"}
# They are easily taken for one another, or left out.
ACTIVATIONS = frozenset(
    {"gelu", "silu", "mish", "softplus", "elu", "hardswish", "sigmoid", "tanh", "erf", "erfc", "ndtr"}
)
SOFTMAXES, SOFTMAX_BACKWARD = frozenset({"_softmax", "_safe_softmax"}), "_softmax_backward_data"
# They round nothing if the format holds their result, or for the sums, if that is a whole number too.
ONE_ROUNDING = frozenset({"add", "sub", "rsub", "mul", "arange"})
SUMS = frozenset({"sum", "cumsum"})
# Among terms of −0, the sign of a zero result depends on where a sum starts, or on which of two zeros is picked.
CONTRACTIONS = frozenset({"mm", "matmul", "bmm", "addmm", "dot", "mv", "convolution"})
OPEN_ZEROS = frozenset(
    {"add", "sub", "rsub", "sum", "mean", "cumsum", *CONTRACTIONS}
    | {"maximum", "minimum", "amax", "amin", "max", "min", "clamp", "clamp_min", "clamp_max", "relu"}
)
BIT_CAST = "view"
LU = "lu"  # it has two ways: the first or the last of equal pivots wins


def is_steady(op: str) -> bool:
    """Whether it gives integers or booleans that no rounding of its inputs changes."""
    return op in ("isin", "isfinite", BIT_CAST) or op.endswith("_like") or op.startswith("new_")


def is_attention(op: str) -> bool:
    return "attention" in op
