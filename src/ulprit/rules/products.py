"""Matrix and vector products. `ulprit.core.sums.contract` gives the bound."""

from __future__ import annotations

import numpy as np

from ulprit.core.ball import Ball
from ulprit.core.rule import Witness, rule
from ulprit.core.sums import contract, matmul

PRODUCT = Witness(factors=(0, 1), matrix_unit=True)
PRODUCT_WITH_ADDEND = Witness(factors=(1, 2), addends=(0,), matrix_unit=True)


@rule("mm", "bmm", "mv", "dot", "matmul", witness=PRODUCT)
def product(a: Ball, b: Ball, out_dtype: object = None) -> Ball:
    return matmul(a, b)


@rule("vdot", witness=PRODUCT)
def conjugate_product(a: Ball, b: Ball) -> Ball:
    return matmul(a.conj(), b)


def scaled_sum(addend: Ball, term: Ball, beta: Ball, alpha: Ball) -> Ball:
    """beta·addend + alpha·term. As in BLAS, beta = 0 means that the addend is not read, NaN included."""
    term = term if alpha.value == 1 else alpha * term
    if beta.value == 0:
        return term
    return term + (addend if beta.value == 1 else beta * addend)


@rule("addmm", "baddbmm", "addmv", witness=PRODUCT_WITH_ADDEND)
def product_with_addend(addend: Ball, a: Ball, b: Ball, out_dtype: object = None, *, beta: Ball, alpha: Ball) -> Ball:
    return scaled_sum(addend, contract(np.matmul, a, b, a.shape[-1]), beta, alpha)
