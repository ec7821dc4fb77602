from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from ulprit.judging.graph import Graph, Op
from ulprit.judging.jitter.fit import CodeUnderTest
from ulprit.judging.judge import GraphRun, Judge
from ulprit.rules.call import named_outputs


def ran(kernel, *inputs, code=None, **liberties):
    result = kernel(*inputs)
    graph = replace(Graph.of_one(Op.named("mm"), inputs, [(result.shape, result.dtype)]), **liberties)
    return GraphRun(graph, inputs, named_outputs([result]), code or CodeUnderTest(), lambda own: [kernel(*own)])


def factors():
    draws = np.random.default_rng(0)
    return draws.standard_normal((9, 30), np.float32), draws.standard_normal((30, 7), np.float32)


def without_the_last_term(a, b):
    return a[:, :-1] @ b[:-1]


@pytest.mark.parametrize("row", [1.0, 1e-40])
def test_no_liberty_excuses_what_the_witness_has_shown(row):
    a, b = factors()
    a[0], a[:, -1] = row, 0
    code = CodeUnderTest(may_flush=True, may_simplify=True)
    assert Judge().of_graph(ran(without_the_last_term, a, b, code=code)).judgement.verdict == "bug"


@pytest.mark.parametrize(("eager", "verdict"), [(np.matmul, "bug"), (without_the_last_term, "unchecked")])
def test_a_compiler_is_blamed_only_if_the_eager_run_is_right(eager, verdict):
    compiled, plain = (ran(each, *factors(), may_decompose=True) for each in (without_the_last_term, eager))
    assert Judge().of_graph(replace(compiled, uncompiled=lambda name: plain)).judgement.verdict == verdict


def test_a_term_that_is_lost_in_16_bits_shows_again_in_float32():
    def kernel(a, b):
        product = np.matmul if np.isin(a, (-1, 0, 1)).all() else without_the_last_term  # the witness cannot see it
        return product(a.astype(np.float32), b.astype(np.float32)).astype(a.dtype)

    draws = np.random.default_rng(0)
    a, b = (draws.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in ((4, 4096), (4096, 4)))
    [problem] = Judge().of_graph(ran(kernel, a, b)).judgement.problems
    assert problem.verdict == "bug" and "repeated in float32" in problem.evidence[0]
