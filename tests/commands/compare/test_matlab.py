"""A .mat file is held to MATLAB's definitions, and any other to NumPy's."""

import shutil
import subprocess

import numpy as np
import pytest
import scipy.io
from numpy import inf, nan, pi

from ulprit.commands.compare.judging import by_its_op
from ulprit.commands.compare.operations import Given, operation_named

BIG = 2**53 + 1


def i8(*values):
    return np.array(values, np.int8)


def judged(op, inputs, result, is_from_matlab=True):
    given = Given([np.atleast_2d(each) for each in inputs], [np.atleast_2d(result)], None, is_from_matlab)
    return by_its_op(operation_named(op, len(inputs)), given, "it")


# An op, its inputs, MATLAB's result, and a wrong one.
CASES = [
    ("max", [[1, nan, 3, 2]], 3.0, nan),
    ("min", [[[1, nan], [nan, nan], [-2, nan]]], [-2, nan], [1, nan]),
    ("max", [[1 + 1j, -3, nan, 2j]], -3.0, 1 + 1j),
    ("sqrt", [[-4.0, 9]], [2j, 3], [-2j, 3]),
    ("sqrt", [[-4.0, 9]], [2j, 3], [nan, 3]),
    ("log", [[-1.0, 0]], [pi * 1j, -inf], [0, -inf]),
    ("acos", [[2.0, 1]], [np.arccosh(2) * 1j, 0], [1.3j, 0]),
    ("power", [[-8.0, 4], [1 / 3, 0.5]], [1 + 3**0.5 * 1j, 2], [-2.0, 2]),
    ("plus", [i8(100, 7), i8(100, 2)], i8(127, 9), i8(-56, 9)),
    ("minus", [np.uint8([10, 200]), 20.0], np.uint8([0, 180]), np.uint8([246, 180])),
    ("rdivide", [i8(7, -7, 5, 0), i8(2, 2, 0, 0)], i8(4, -4, 127, 0), i8(3, -3, 127, 0)),
    ("times", [i8(5, -5, 1), [0.5, 0.5, nan]], i8(3, -3, 0), i8(2, -2, 0)),
    ("mtimes", [i8(5, 100), 2.0], i8(10, 127), i8(10, -56)),
    ("plus", [[BIG, 2**63 - 1], 2.0], [BIG + 2, 2**63 - 1], [BIG + 1, 2**63 - 1]),
    ("abs", [i8(-128)], i8(127), i8(-128)),
    ("sum", [i8(100, 100, -100)], i8(100), i8(99)),
    ("sum", [np.uint8([200, 200])], np.uint8(255), np.uint8(144)),
    ("cumsum", [i8(100, 100, -100)], i8(100, 127, 27), i8(100, -56, 100)),
    ("mean", [i8(100, 101)], i8(101), i8(100)),
    ("round", [[0.5, -2.5, 0.5 - 2.0**-54]], [1.0, -3, 0], [0.0, -2, 0]),
    ("mod", [[5.0, -5, 0.3], [0, 3, 0.1]], [5.0, 1, 0], [5.0, -2, 0]),
    ("rem", [[5.0, -5, 0.3], [0, 3, 0.1]], [nan, -2, 0], [nan, 1, 0]),
    ("psi", [[0.0, -1]], [-inf, -inf], [-inf, 0]),
    ("norm", [[[3.0, 0], [0, 4]]], 4.0, 4.001),
    ("plus", [[[1.0], [2]], np.ones((2, 1, 2))], [[[2.0, 2]], [[3, 3]]], [[[2.0, 3]], [[2, 3]]]),
]


@pytest.mark.parametrize(("op", "inputs", "right", "wrong"), CASES, ids=[each[0] for each in CASES])
def test_each_definition_both_ways(op, inputs, right, wrong):
    assert not judged(op, inputs, right).judgement.problems
    assert judged(op, inputs, wrong).judgement.verdict == "bug"


def test_a_result_that_follows_the_other_language_is_told_so():
    for result, is_from_matlab, language in ((3.0, False, "MATLAB"), (nan, True, "NumPy")):
        found = judged("max", [[1, nan, 3]], result, is_from_matlab)
        assert found.judgement.verdict == "bug" and f"right as {language} defines" in found.evidence[0]
    assert judged("round", [[0.5, 2.5]], [0.0, 2], False).judgement.verdict == "exact"
    assert judged("sqrt", [[-4.0]], [2j], False).judgement.verdict != "bug"


OCTAVE = r"""
randn('seed', 1);
x = [3 * randn(5, 8); 0 -0 1 -1 0.5 -2.5 0.3 NaN; 2 -2 Inf -Inf 1e-9 -3 40 7];
y = [3 * randn(5, 8); 0 2 0 -1 0.1 0.5 0.1 1; -2 3 2 0 Inf 2 0.1 NaN];
unary = ['sqrt log log2 log10 log1p asin acos atan asinh acosh atanh exp expm1 sin cos tan sinh cosh tanh erf erfc ' ...
         'erfinv gammaln psi abs uminus floor ceil round fix max min sum mean prod cumsum cumprod norm'];
binary = 'plus minus times rdivide power mod rem atan2 hypot';
classes = {@double, @single, @(v) complex(v(1:5, :), round(v(1:5, end:-1:1))), @(v) int8(20 * v), ...
           @(v) uint8(40 * v), @(v) int32(v), @(v) int64(v) .* int64(2^60 + 2^10) + 1, ...
           @(v) uint64(1e9 * v), @(v) v > 0};
cases = {};
for convert = classes
    a = convert{1}(x); b = convert{1}(y);
    for op = strsplit(unary)
        own = a;
        if strcmp(op{1}, 'psi'), own(own == Inf) = 1; end  % Octave 7 takes Inf for a whole number
        try, cases{end + 1} = {op{1}, feval(op{1}, own), own}; end
    end
    for op = {'sum', 'prod'}
        if isinteger(a), cases{end + 1} = {op{1}, feval(op{1}, a, 'native'), a}; end
    end
    for op = strsplit(binary)
        for other = {b, 0.3}
            try, cases{end + 1} = {op{1}, feval(op{1}, a, other{1}), a, other{1}}; end
        end
    end
end
singular = [1 2; 2 4];
cases(end + (1:3)) = {{'inv', inv(singular), singular}, {'mldivide', singular \ [1; 1], singular, [1; 1]}, ...
                      {'chol', chol([2 1; 100 2]), [2 1; 100 2]}};
for k = 1:numel(cases)
    saved.ops{k} = cases{k}{1};
    for at = 2:numel(cases{k}), saved.(sprintf('case%d_%d', k, at)) = cases{k}{at}; end
end
save('-v6', 'run.mat', '-struct', 'saved');
"""


@pytest.mark.skipif(not shutil.which("octave"), reason="needs Octave")
def test_nothing_that_octave_computes_is_a_bug(tmp_path):
    subprocess.run(["octave", "-q", "--eval", OCTAVE], cwd=tmp_path, capture_output=True)
    saved = scipy.io.loadmat(tmp_path / "run.mat")
    accused = []
    for k, [op] in enumerate(saved["ops"][0], 1):
        result, *inputs = (saved[name] for at in (2, 3, 4) if (name := f"case{k}_{at}") in saved)
        problems = judged(str(op), inputs, result).judgement.problems
        accused += [
            (op, [each.dtype.name for each in inputs], each.example) for each in problems if each.verdict == "bug"
        ]
    assert k > 300 and not accused, "\n".join(map(str, accused))
