"""A product with its activation fused in."""

from __future__ import annotations

from ulprit.numerics.arithmetic import Sums, arithmetic, shortcut
from ulprit.numerics.ball import Ball, maximum
from ulprit.rules.elementwise.formulas import gelu
from ulprit.rules.products.dense import PRODUCT_WITH_ADDEND, product_with_addend
from ulprit.rules.rule import rule
from ulprit.verdicts import Cause


def may_approximate_gelu() -> bool:
    """cuBLASLt has only the tanh form, which is up to 4.7e-4 away."""
    return shortcut("gelu is replaced by its tanh approximation", Cause.APPROXIMATION)


@rule("_addmm_activation", witness=PRODUCT_WITH_ADDEND)
def activated_product(addend: Ball, a: Ball, b: Ball, *, beta: Ball, alpha: Ball, use_gelu: bool) -> Ball:
    x = product_with_addend(addend, a, b, beta=beta, alpha=alpha)
    if not use_gelu:
        return maximum(x, 0)
    either = may_approximate_gelu() or arithmetic().sums is Sums.WITNESS
    return gelu(x).or_else(gelu(x, "tanh")) if either else gelu(x)
