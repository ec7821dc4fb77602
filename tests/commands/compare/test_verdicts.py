import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.signal
import scipy.special
import torch

import ulprit

PRODUCT = "--op", "matmul", "--input", "run.mat:A", "--input", "run.mat:B"


def factors(dtype, kind="random", inner=8192):
    draw = getattr(np.random.default_rng(0), kind)
    return draw((64, inner)).astype(dtype), draw((inner, 80)).astype(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["random", "standard_normal"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_lost_term_is_a_bug_and_another_order_is_not(compare, dtype, kind):
    a, b = factors(dtype, kind)
    row, half, reordered = a @ b, a @ b, sum(a[:, at::7] @ b[at::7] for at in range(7))
    row[32], half[:, 40:] = a[32, :-1] @ b[:-1], a[:, 1:] @ b[1:, 40:]
    results = {"C": reordered, "row": row, "half": half, "everywhere": a[:, 1:] @ b[1:]}
    scipy.io.savemat("run.mat", {"A": a, "B": b, **results})
    code, text, report = compare(*(f"run.mat:{name}" for name in results), *PRODUCT)
    assert code == 1 and list(report["subjects"].values()) == ["rounding", "bug", "bug", "bug"]
    assert [each["subject"] for each in report["findings"]] == ["run.mat:row", "run.mat:half", "run.mat:everywhere"]
    assert "row 32 of 64" in text and text.count("only the second half of the columns is wrong") == 1


@pytest.mark.slow
def test_half_a_wrong_row_of_a_large_product_stands_out_from_its_other_parts(compare):
    draws = np.random.default_rng(0)
    a, b = draws.random((300, 8192), np.float32), draws.random((8192, 2048), np.float32)
    a[150, -1], wrong = 0.5, a @ b
    wrong[150, 1024:] = a[150, :-1] @ b[:-1, 1024:]
    wrong[150, :1024] = a[150] @ b[:, :1024]
    scipy.io.savemat("run.mat", {"A": a, "B": b, "C": wrong})
    code, text, _ = compare("run.mat:C", *PRODUCT)
    assert code == 1 and "only the second half of the columns is wrong" in text


def test_cut_factors_are_imprecise(compare):
    a, b = factors(np.float32, inner=500)
    cut = [(each.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) for each in (a, b)]
    scipy.io.savemat("run.mat", {"A": a, "B": b, "C": cut[0] @ cut[1]})
    code, text, _ = compare("run.mat:C", *PRODUCT)
    assert code == 0 and "cut to TF32" in text and compare("run.mat:C", *PRODUCT, "--strict")[0] == 1


def test_the_middle_zone_gets_a_witness_that_decides_it(compare):
    x = np.random.default_rng(0).random((3, 50_000), np.float32)
    np.savez("run.npz", x=x, total=x.sum(1) + np.float32([2, -1.5, 0.1]))
    code, text, report = compare("run.npz:total", "--op", "sum", "--input", "run.npz:x")
    assert (code, report["verdict"]) == (2, "unchecked") and "--input ulprit-report/witness.npz:A" in text
    signs = np.load("ulprit-report/witness.npz")["A"]
    np.savez("again.npz", right=signs.sum(1), wrong=signs[:, 1:].sum(1))
    report = compare("again.npz:right", "again.npz:wrong", "--op", "sum", "--input", "ulprit-report/witness.npz:A")[2]
    assert list(report["subjects"].values()) == ["exact", "bug"]


def test_a_long_sequential_sum_of_a_constant_is_no_bug(compare):
    x = np.full(30_000, 0.1, np.float32)
    np.savez("run.npz", x=x, total=np.cumsum(x)[-1])
    assert compare("run.npz:total", "--op", "sum", "--input", "run.npz:x")[0] == 0


DRAWS = np.random.default_rng(1)
M, V = DRAWS.standard_normal((2, 24, 24), np.float32)
S = M @ M.T + np.eye(24, dtype=np.float32)
IMAGE, FILTERS = DRAWS.standard_normal((2, 4, 9, 9), np.float32), DRAWS.standard_normal((5, 4, 3, 3), np.float32)
OPS = [
    ("sum", [M], lambda x: x.sum(0)),
    ("mean", [M], lambda x: x.mean(1)),
    ("max", [M], lambda x: x.max(1)),
    ("norm", [M], np.linalg.norm),
    ("dot", [M[0], V[0]], np.dot),
    ("matmul", [M, V[0]], np.matmul),
    ("cumsum", [M], lambda x: x.cumsum(0)),
    ("softmax", [M], lambda x: scipy.special.softmax(x, -1)),
    ("exp", [M], np.exp),
    ("plus", [M, V[0]], np.add),
    ("div", [M, V], np.divide),
    ("fft", [M], np.fft.fft),
    ("ifft2", [M], np.fft.ifft2),
    ("conv", [M[0], V[0, :6]], np.convolve),
    ("conv", [M, V[:4, :3]], lambda x, k: scipy.signal.convolve2d(x, k, "same")),
    ("conv2d", [IMAGE, FILTERS], lambda x, w: torch.conv2d(torch.tensor(x), torch.tensor(w), None, 2, 1).numpy()),
    ("solve", [M, V[0]], scipy.linalg.solve),
    ("inv", [M], scipy.linalg.inv),
    ("chol", [S], scipy.linalg.cholesky),
    ("qr", [M], scipy.linalg.qr),
    ("lu", [M], lambda x: (*scipy.linalg.lu(x)[1:], scipy.linalg.lu(x)[0])),
    ("svd", [M], scipy.linalg.svd),
    ("svd", [M], scipy.linalg.svdvals),
    ("eigh", [S], scipy.linalg.eigh),
    ("eig", [M], scipy.linalg.eig),
]


@pytest.mark.parametrize(("op", "inputs", "function"), OPS, ids=[each[0] for each in OPS])
def test_each_op_both_ways(compare, op, inputs, function):
    results = function(*inputs)
    right = {f"r{at}": np.array(each) for at, each in enumerate(results if isinstance(results, tuple) else [results])}
    wrong = right["r0"].copy()
    wrong.flat[np.argmax(np.abs(wrong))] *= 1.05
    np.savez("run.npz", *inputs, **right, wrong=wrong)
    given = [each for at in range(len(inputs)) for each in ("--input", f"run.npz:arr_{at}")]
    names = "+".join(right)
    _, text, report = compare(f"run.npz:{names}", f"run.npz:{names.replace('r0', 'wrong')}", "--op", op, *given)
    assert report and [each == "bug" for each in report["subjects"].values()] == [False, True], text
    assert len(report["findings"]) == 1


def test_a_reference_covers_the_rest(compare):
    Path("my ref.py").write_text("import numpy as np\ndef f(x): return np.tanh(x).mean(1)")
    np.savez("run.npz", x=M, right=np.tanh(M).mean(1)[:, None], wrong=np.tanh(M)[:, 1:].mean(1))
    report = compare("run.npz:right", "run.npz:wrong", "--reference", "my ref.py:f", "--input", "run.npz:x")[2]
    assert list(report["subjects"].values()) == ["rounding", "bug"]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (np.nextafter(M, 9), "by 1 ULP as a rule"),
        (M.T, "a transposed copy"),
        (np.roll(M, 1, 1), "shifted by 1 along axis 1"),
        (np.where(np.arange(24) == 5, np.nan, M), "column 5 of 24"),
        (M, "equal in every element"),
    ],
)
def test_results_alone_are_described_and_get_no_verdict(compare, other, words):
    np.save("a.npy", M)
    np.save("b.npy", other.astype(np.float32))
    code, text, report = compare("a.npy", "b.npy")
    assert (code, report["verdict"]) == (0, "unchecked") and words in text and "--input" in text


def test_checkpoints_are_matched_by_name_worst_first(compare):
    torch.save({"model": {"a": torch.tensor(M), "b": torch.tensor(V), "c": torch.ones(2)}, "step": 3}, "one.pt")
    np.savez("two.npz", **{"model.a": M * 1.0001, "model.b": V * 2, "model.c": np.ones(2), "extra": M})
    code, text, report = compare("one.pt", "two.npz")
    assert code == 0 and [row[0] for row in report["sections"][0]["table"][1:]] == ["model.b", "model.a"]
    assert "1 of 3 arrays" in text and "Only in two.npz: extra" in text


@pytest.mark.slow
def test_it_needs_no_framework(tmp_path):
    np.savez(tmp_path / "run.npz", x=M, y=np.exp(M))
    for name in ("torch", "jax"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "ulprit", "compare", "run.npz:y", "--op", "exp", "--input", "run.npz:x"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0


OCTAVE = """
function C = faulty(A, B)
    C = A * B;
    if columns(A) >= 7, C(end, :) = A(end, 2:end) * B(2:end, :); end
end
A = single(rand(20)); B = single(rand(20));
report = ulprit_compare({A * B, @faulty, @mtimes}, 'matmul', {A, B}, "it's here");
disp(jsonencode(report))
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("octave"), reason="needs Octave")
def test_in_octave_a_function_yields_its_first_wrong_size(tmp_path, monkeypatch):
    monkeypatch.setenv("ULPRIT_COMMAND", f"{sys.executable} -m ulprit")
    folder = Path(ulprit.__file__).parent / "commands" / "compare" / "matlab"
    done = subprocess.run(
        ["octave", "-q", "-p", folder, "--eval", OCTAVE], cwd=tmp_path, capture_output=True, text=True
    )
    assert '"verdicts":["rounding","bug","rounding"],"first_wrong_size":[null,7,null]' in done.stdout, done
    assert (tmp_path / "it's here" / "report.html").exists()


@pytest.mark.parametrize("op", ["sum", "mean", "norm"])
def test_a_sum_beyond_the_band_passes_only_if_a_plain_order_gives_it(compare, op):
    finish = {"sum": lambda total: total, "mean": lambda total: total / np.float32(30_000), "norm": np.sqrt}[op]
    x = np.full(30_000, 0.1, np.float32)
    terms = x * x if op == "norm" else x
    results = {"sequence": np.cumsum(terms)[-1], "lanes": terms.reshape(-1, 2).cumsum(0)[-1].sum()}
    results["short"] = terms[:-5].sum()
    np.savez("run.npz", x=x, **{name: finish(each) for name, each in results.items()})
    report = compare(*(f"run.npz:{name}" for name in results), "--op", op, "--input", "run.npz:x")[2]
    *sound, short = report["subjects"].values()
    assert set(sound) <= {"rounding", "imprecise"} and short == "unchecked"


@pytest.mark.parametrize("mean", [0, 3])
def test_sums_that_all_lack_one_term_are_a_bug_and_a_wrong_divisor_is_no_rounding(compare, mean):
    x = np.random.default_rng(0).standard_normal((40, 5000), np.float32) + np.float32(mean)
    np.savez("run.npz", x=x, short=x[:, :-1].sum(1) / 5000, divided=x.sum(1) / 4999)
    _, text, report = compare("run.npz:short", "run.npz:divided", "--op", "mean", "--input", "run.npz:x")
    short, divided = report["subjects"].values()
    assert short == "bug" and divided in ("bug", "unchecked") and (not mean or "without term 4,999" in text)


def test_an_unstable_solve_is_not_blamed_on_a_narrow_format(compare):
    a, b = scipy.linalg.hilbert(8), np.ones(8)
    np.savez("run.npz", a=a, b=b, stable=scipy.linalg.solve(a, b), inverted=np.linalg.inv(a) @ b)
    _, text, report = compare(
        "run.npz:stable", "run.npz:inverted", "--op", "solve", "--input", "run.npz:a", "--input", "run.npz:b"
    )
    assert report["subjects"]["run.npz:stable"] == "rounding" and "float32" not in text


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("signal", [np.exp(-np.arange(1000) / 30), np.eye(1000)[400], np.arange(1000) // 700 * 3])
def test_a_convolution_by_fft_is_no_bug_and_hides_none(compare, dtype, signal):
    x, taps = signal.astype(dtype), np.random.default_rng(0).integers(-3, 4, 31).astype(dtype)
    sound = scipy.signal.fftconvolve(x, taps)
    np.savez("run.npz", x=x, taps=taps, sound=sound, wrong=sound + dtype(1e-3) * (np.arange(sound.size) == 600))
    _, _, report = compare(
        "run.npz:sound", "run.npz:wrong", "--op", "conv", "--input", "run.npz:x", "--input", "run.npz:taps"
    )
    assert list(report["subjects"].values()) in (["imprecise", "bug"], ["rounding", "bug"])


@pytest.mark.parametrize("length", [64, 1000, 2048])
@pytest.mark.parametrize("signal", ["noise", "tone", "constant"])
@pytest.mark.parametrize("op", ["fft", "ifft"])
def test_a_plain_dft_is_no_bug_and_hides_none(compare, op, signal, length):
    places = np.arange(length, dtype=np.float32)
    x = {
        "noise": np.random.default_rng(0).standard_normal(length, np.float32),
        "tone": np.sin(places * np.float32(0.7)),
        "constant": np.ones(length, np.float32),
    }[signal]
    sign, divisor = (-1, 1) if op == "fft" else (1, length)
    sound = np.exp(np.complex64(sign * 2j * np.pi / length) * np.outer(places, places)) @ x / divisor
    true = getattr(np.fft, op)(x).astype(np.complex64)  # NumPy 1 transforms in float64
    results = {
        "sound": sound,
        "lost": true - x[-1] * getattr(np.fft, op)(np.eye(length, dtype=np.float32)[-1]),
        "scaled": true * np.float32(1.004),
        "one_element": true + np.float32(1e-4) * np.abs(true).max() * (places == length - 1),
        "half": true.view(np.float32).astype(np.float16).astype(np.float32).view(np.complex64) * np.float32(1.001),
    }
    np.savez("run.npz", x=x, **results)
    _, _, report = compare(*(f"run.npz:{name}" for name in results), "--op", op, "--input", "run.npz:x")
    assert [each == "bug" for each in report["subjects"].values()] == [False, True, True, True, True]


def test_a_long_transform_is_not_excused_as_a_plain_dft(compare):
    x = np.random.default_rng(0).standard_normal(2**16, np.float32)
    np.savez("run.npz", x=x, y=np.fft.fft(x) * np.float32([1, 1.02]).repeat(2**15))
    assert compare("run.npz:y", "--op", "fft", "--input", "run.npz:x")[0] == 1


def test_one_wrong_element_among_exact_ones_is_no_fft(compare):
    x, taps = (np.random.default_rng(0).integers(-3, 4, size).astype(np.float32) for size in (1000, 31))
    x[100] = 2e6
    np.savez("run.npz", x=x, taps=taps, y=np.convolve(x, taps) + np.eye(1030, dtype=np.float32)[700])
    assert compare("run.npz:y", "--op", "conv", "--input", "run.npz:x", "--input", "run.npz:taps")[0] == 1


def test_an_error_beyond_the_worst_case_is_not_said_to_be_within_it(compare):
    a, b = factors(np.float32, "standard_normal", 512)
    np.savez("run.npz", A=a, B=b, C=(a * 32).round() @ (b * 32).round() / 1024)
    _, text, _ = compare("run.npz:C", "--op", "matmul", "--input", "run.npz:A", "--input", "run.npz:B")
    assert "errs by more than rounding" in text and "within what it can be" not in text


@pytest.mark.parametrize("were_cast", [True, False])
@pytest.mark.parametrize(("dtype", "share"), [(torch.bfloat16, 0.04), (torch.float16, 0.005)])
def test_a_mistake_in_a_widened_result_is_no_narrow_accumulator(compare, dtype, share, were_cast):
    draws = torch.manual_seed(0)
    a, b, bias = (torch.randn(shape, generator=draws) for shape in ((64, 512), (512, 48), (48,)))
    a, b = (each.to(dtype).float() if were_cast else each for each in (a, b / 512**0.5))
    results = {"sound": a @ b, "scaled": a @ b * (1 + share), "biased": a @ b + share * bias}
    np.savez("run.npz", A=a, B=b, **{name: each.to(dtype).float() for name, each in results.items()})
    inputs = "--op", "matmul", "--input", "run.npz:A", "--input", "run.npz:B"
    _, text, report = compare(*(f"run.npz:{name}" for name in results), *inputs)
    sound, *wrong = report["subjects"].values()
    assert sound == "imprecise" and set(wrong) <= {"bug", "unchecked"} and "accumulates" not in text


@pytest.mark.parametrize("parts", [2, 16])
@pytest.mark.parametrize(
    ("dtype", "saved"), [(torch.bfloat16, torch.float32), (torch.float16, torch.float32), (torch.float16,) * 2]
)
def test_partial_products_that_are_added_in_16_bits_are_no_bug(compare, dtype, saved, parts):
    draws = torch.manual_seed(0)
    a, b = (torch.randn(shape, generator=draws).to(dtype) for shape in ((64, 512), (512, 48)))
    result = sum(map(torch.matmul, a.chunk(parts, 1), b.chunk(parts)))
    np.savez("run.npz", A=a.to(saved), B=b.to(saved), C=result.to(saved))
    assert compare("run.npz:C", "--op", "matmul", "--input", "run.npz:A", "--input", "run.npz:B")[0] != 1


@pytest.mark.parametrize("spread", [0, 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_noise_of_partial_products_hides_no_lost_part(compare, dtype, spread):
    draws = torch.manual_seed(0)
    a, b, rows = (torch.randn(shape, generator=draws).to(dtype) for shape in ((64, 512), (512, 48), (64, 1)))
    a *= (spread * rows).exp()
    parts = list(map(torch.matmul, a.chunk(16, 1), b.chunk(16)))
    results = {"part": sum(parts[1:]), "tile": sum(parts), "term": sum(parts) - a[:, :1] @ b[:1]}
    results["tile"][-4:, -4:] -= parts[0][-4:, -4:]
    np.savez("run.npz", A=a.float(), B=b.float(), **{name: each.float() for name, each in results.items()})
    inputs = "--op", "matmul", "--input", "run.npz:A", "--input", "run.npz:B"
    assert set(compare(*(f"run.npz:{name}" for name in results), *inputs)[2]["subjects"].values()) == {"bug"}


@pytest.mark.parametrize("rows", [torch.logspace(-1, 1, 64), 1 + 9 * torch.eye(64)[0], torch.arange(64) < 10])
def test_partial_products_of_uneven_rows_are_no_bug(compare, rows):
    draws = torch.manual_seed(0)
    a, b = (torch.randn(shape, generator=draws) for shape in ((64, 1024), (1024, 48)))
    a, b = (a * rows[:, None]).half(), b.half()
    np.savez("run.npz", A=a, B=b, C=sum(map(torch.matmul, a.chunk(4, 1), b.chunk(4))))
    assert compare("run.npz:C", "--op", "matmul", "--input", "run.npz:A", "--input", "run.npz:B")[0] != 1


def test_a_cause_that_only_fits_is_marked_as_a_guess(compare):
    x = np.random.default_rng(0).random(20_000, np.float32)
    sums = np.cumsum(np.insert(x, 0, 0))
    np.savez("run.npz", x=x, mean=(sums[16:] - sums[:-16]) / 16, tanh=2 * scipy.special.expit(2 * x) - 1)
    Path("average.py").write_text("import numpy as np\nof = lambda x: np.convolve(x, np.ones(16, 'f') / 16, 'valid')")
    for name, how in ("mean", ("--reference", "average.py:of")), ("tanh", ("--op", "tanh")):
        text = compare(f"run.npz:{name}", *how, "--input", "run.npz:x")[1]
        assert text.count("because") == text.count("probably because") > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_rounding_of_one_large_row_is_no_lost_term(compare, dtype):
    draws = torch.manual_seed(0)
    a, b = (torch.randn(shape, generator=draws).to(dtype).float() for shape in ((64, 512), (512, 48)))
    a[3] *= 64
    results = {"sound": a @ b, "lost": a[:, 1:] @ b[1:]}
    np.savez("run.npz", A=a, B=b, **{name: each.to(dtype).float() for name, each in results.items()})
    inputs = "--op", "matmul", "--input", "run.npz:A", "--input", "run.npz:B"
    assert list(compare("run.npz:sound", "run.npz:lost", *inputs)[2]["subjects"].values()) == ["imprecise", "bug"]


def test_the_rounding_of_one_column_that_cancels_is_no_lost_term(compare):
    draws = torch.manual_seed(0)
    a, b = (torch.randn(shape, generator=draws) for shape in ((64, 1024), (1024, 48)))
    b[:, 0] = 1
    a, b = (a - a.mean(1, keepdim=True)).half(), b.half()
    sound = sum(map(torch.matmul, a.chunk(4, 1), b.chunk(4)))
    np.savez("run.npz", A=a, B=b, sound=sound, lost=a[:, 1:] @ b[1:])
    inputs = "--op", "matmul", "--input", "run.npz:A", "--input", "run.npz:B"
    verdicts = compare("run.npz:sound", "run.npz:lost", *inputs)[2]["subjects"].values()
    assert [each == "bug" for each in verdicts] == [False, True]


@pytest.mark.parametrize("op", ["sin", "cos"])
def test_a_narrow_step_has_to_show_in_a_saved_function(compare, op):
    x, function = np.linspace(0, 6, 500), getattr(np, op)
    np.savez("run.npz", x=x, mistyped=function(x * 3.14195 / np.pi), single=function(x.astype("f")).astype("d"))
    mistyped, single = compare("run.npz:mistyped", "run.npz:single", "--op", op, "--input", "run.npz:x")[2][
        "subjects"
    ].values()
    assert mistyped in ("bug", "unchecked") and single == "imprecise"


def test_a_pass_by_a_reference_says_what_it_could_miss(compare):
    x = np.random.default_rng(0).standard_normal((2000, 6), np.float32)
    np.savez("run.npz", x=x, y=x / x.std(0))
    Path("scale.py").write_text("of = lambda x: x / x.std(0)")
    assert "could miss an error of" in compare("run.npz:y", "--reference", "scale.py:of", "--input", "run.npz:x")[1]


def test_no_cause_is_named_for_errors_that_only_have_its_size(compare):
    a, b = factors(np.float32, "standard_normal", 64)
    scipy.io.savemat("run.mat", {"A": a, "B": b, "C": (a @ b).round(3), "S": np.sin(a + np.float32(1e-4))})
    for arguments in ("run.mat:C", *PRODUCT), ("run.mat:S", "--op", "sin", "--input", "run.mat:A"):
        assert list(compare(*arguments)[2]["subjects"].values()) in (["unchecked"], ["bug"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("are_cast", [False, True])
def test_a_narrow_result_in_a_wide_file_shows_no_narrow_sums(compare, dtype, are_cast):
    a, b = map(torch.from_numpy, factors(np.float32, "standard_normal", 512))
    cast = [each.to(dtype).float() for each in (a, b)]
    a, b = cast if are_cast else (a, b)
    scipy.io.savemat("run.mat", {"A": a.numpy(), "B": b.numpy(), "C": torch.mm(*cast).to(dtype).float().numpy()})
    text = compare("run.mat:C", *PRODUCT)[1]
    assert f"{'result is' if are_cast else 'inputs and result are'} rounded to {str(dtype)[6:]}" in text
