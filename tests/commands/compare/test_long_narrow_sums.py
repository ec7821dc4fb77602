import subprocess

import numpy as np
import pytest
from running import ULPRIT

from ulprit.commands.compare.operations import Given, readings
from ulprit.judging.saved import judge_saved


@pytest.mark.parametrize(("error", "code"), [(0, 0), (400, 1)])
def test_a_long_sum_in_float16_is_recognised_by_adding_its_terms_anew(tmp_path, error, code):
    draws = np.random.default_rng(0)
    a, b = draws.random((8, 4096)).astype(np.float16), draws.random((4096, 8)).astype(np.float16)
    result = sum(np.outer(column, row) for column, row in zip(a.T, b, strict=True))
    result[3, 4] += error
    np.savez(tmp_path / "run.npz", A=a, B=b, C=result)
    command = [*ULPRIT, "compare", "run.npz:C", "--op", "matmul", "--input", "run.npz:A", "--input", "run.npz:B"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr


@pytest.mark.parametrize("block", [1, 2, 16])
def test_so_is_one_whose_products_are_not_rounded(block):
    draws = np.random.default_rng(1)
    a, b = (
        (0.2 * draws.random((8, 4096 * block))).astype(np.float16),
        draws.random((4096 * block, 8)).astype(np.float16),
    )
    result = np.zeros((8, 8), np.float16)
    for start in range(0, len(b), block):
        result = (result + a[:, start : start + block].astype(float) @ b[start : start + block]).astype(np.float16)
    [reading] = readings("matmul", Given([a, b], [result], None, False))
    assert judge_saved(reading.call, reading.rule, reading.doubt).verdict == "imprecise"


def test_an_element_that_errs_the_other_way_is_not_excused_with_the_rest():
    draws = np.random.default_rng(0)
    a, b = draws.random((32, 4096)).astype(np.float16), draws.random((4096, 16)).astype(np.float16)
    result = sum(np.outer(column, row) for column, row in zip(a.T, b, strict=True))
    result[3, 4] = 2 * (a[3].astype(float) @ b[:, 4]) - result[3, 4]
    [reading] = readings("matmul", Given([a, b], [result], None, False))
    assert judge_saved(reading.call, reading.rule, reading.doubt).verdict == "bug"
