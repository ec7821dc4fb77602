import math

import mpmath
import pytest
import torch
from checking import accusations, assert_caught, checked, checked_with
from hypothesis import given, settings
from hypothesis import strategies as st
from scoreboard.simulated import VARIATIONS
from torch import linalg

aten = torch.ops.aten
DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def gram(a):
    return a @ a.mH + a.abs().square().sum(-1).diag_embed() if a.numel() else a


def dominant(a):
    return a + 4 * a.shape[-1] ** 0.5 * torch.eye(a.shape[-1], dtype=a.dtype)


def tall(a):
    return a[..., : (a.shape[-1] + 1) // 2]


# Each op's positional arguments, from a square matrix and right-hand sides, and its options.
OPS = {
    "_linalg_solve_ex": (lambda a, b: (a, b), {}),
    "linalg_inv_ex": (lambda a, b: (a,), {}),
    "linalg_lu_factor_ex": (lambda a, b: (a,), {}),
    "linalg_lu": (lambda a, b: (tall(a),), {}),
    "linalg_lu_solve": (lambda a, b: (*linalg.lu_factor_ex(a)[:2], b.mT), {"left": False, "adjoint": True}),
    "_linalg_slogdet": (lambda a, b: (a,), {}),
    "linalg_solve_triangular": (lambda a, b: (dominant(a), b), {"upper": True}),
    "triangular_solve": (lambda a, b: (b, dominant(a), False, True), {}),
    "linalg_cholesky_ex": (lambda a, b: (gram(a),), {"upper": True}),
    "_cholesky_solve_helper": (lambda a, b: (b, dominant(a + a.mH).tril(), False), {}),
    "cholesky_inverse": (lambda a, b: (dominant(a + a.mH).tril(),), {}),
    "linalg_ldl_factor_ex": (lambda a, b: (a,), {}),
    "linalg_ldl_solve": (lambda a, b: (*linalg.ldl_factor_ex(a + a.mH, hermitian=True)[:2], b), {"hermitian": True}),
    "linalg_qr": (lambda a, b: (a,), {}),
    "geqrf": (lambda a, b: (tall(a),), {}),
    "linalg_householder_product": (lambda a, b: torch.geqrf(a), {}),
    "ormqr": (lambda a, b: (*torch.geqrf(tall(a)), b.mT, False, False), {}),
    "_linalg_eigh": (lambda a, b: (a, "U"), {}),
    "_linalg_svd": (lambda a, b: (tall(a).mT, True), {}),
    "linalg_eig": (lambda a, b: (a,), {}),
    "linalg_lstsq": (lambda a, b: (tall(a), b), {"driver": "gelsd"}),
    "linalg_matrix_exp": (lambda a, b: (torch.stack([a, -a]) / max(a.shape[-1], 1) ** 0.5,), {}),
}


def program(name, a, b, device="cpu"):
    """The op alone, with its arguments made beforehand."""
    make, options = OPS[name]
    args = [each.to(device) if isinstance(each, torch.Tensor) else each for each in make(a, b)]
    return lambda: getattr(aten, name)(*args, **options)


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def changing(position, change):
    def kernel(op, *args, **kwargs):
        result = op(*args, **kwargs)
        change(result[position] if isinstance(result, tuple) else result)
        return result

    return kernel


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_sound_kernels_are_rounding(name, dtype):
    report = checked(program(name, normal(2, 7, 7, dtype=dtype).mT, normal(2, 7, 3, dtype=dtype, seed=1)))
    assert report.verdict == "rounding" and not report.findings, str(report)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("shape", [(0, 3, 3), (0, 0), (1, 1)])
def test_empty_and_scalar_matrices(name, shape):
    report = checked(program(name, normal(*shape), normal(*shape[:-1], 2)))
    assert not report.findings, str(report)


def hostile(n):
    index, a = torch.arange(n), normal(n, n)
    scales = torch.logspace(-6, 6, n)
    return {
        "hilbert": 1 / (index[:, None] + index + 1.0),
        "constant": torch.full((n, n), 0.1) + 0.003 * torch.eye(n),
        "rank one": torch.ones(n, n),
        "zero": torch.zeros(n, n),
        "jordan": torch.eye(n) + torch.ones(n - 1).diag(1),
        "scaled rows": a * scales[:, None],
        "scaled columns": a * scales,
        "huge": a * 1e17,
        "tiny": a * 1e-25,
    }


@pytest.mark.parametrize("name", OPS)
def test_hostile_matrices_are_not_accused(name):
    for kind, a in hostile(20).items():
        report = checked(program(name, a, normal(20, 2, seed=1)))
        assert all(finding.kind == "inconclusive" for finding in report.findings), f"{kind}: {report}"


@settings(max_examples=80)
@given(st.sampled_from(sorted(OPS)), st.sampled_from(DTYPES), st.integers(1, 12), st.integers(0, 2**16), st.booleans())
def test_random_matrices_are_not_accused(name, dtype, n, seed, in_integers):
    a = normal(3, n, n, dtype=dtype, seed=seed)
    a = a.real.round().to(dtype) if in_integers else a * normal(n, seed=seed).exp()
    report = checked(program(name, a, normal(3, n, 2, dtype=dtype)))
    assert all(finding.kind == "inconclusive" for finding in report.findings), str(report)


@pytest.mark.parametrize("name", OPS)
def test_a_thousandth_is_caught_in_a_large_matrix(name):
    n = 150 if name in ("linalg_eig", "linalg_matrix_exp") else 500  # these two are slow to judge
    position = int(name in ("linalg_lu", "_linalg_slogdet", "_linalg_svd"))
    run = program(name, normal(n, n), normal(n, 8, seed=1), "sim")
    assert_caught({name: changing(position, lambda result: result.mul_(1.001))}, run)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_wild_element_does_not_excuse_itself(name, value):
    def spoil(result):
        result[(0,) * result.ndim] = value

    assert_caught({name: changing(0, spoil)}, program(name, normal(2, 6, 6), normal(2, 6, 2, seed=1), "sim"))


@pytest.mark.parametrize("kind", ["scaled rows", "scaled columns"])
@pytest.mark.parametrize("name", ["_linalg_solve_ex", "linalg_inv_ex", "linalg_lu_factor_ex"])
def test_bad_scaling_hides_no_fault(name, kind):
    def spoil(result):
        result[result.abs() == result.abs().min()] *= 2

    assert_caught({name: changing(0, spoil)}, program(name, hostile(6)[kind], normal(6, 1, seed=1), "sim"))


@pytest.mark.parametrize(
    ("name", "position", "change"),
    [
        ("linalg_inv_ex", 1, lambda info: info.fill_(1)),
        ("linalg_cholesky_ex", 1, lambda info: info.fill_(3)),
        ("linalg_lu_factor_ex", 2, lambda info: info.fill_(2)),
        ("linalg_lu_factor_ex", 1, lambda pivots: pivots.sub_(1)),
        ("linalg_ldl_factor_ex", 1, lambda pivots: pivots.zero_()),
        ("linalg_cholesky_ex", 0, lambda factor: factor.neg_()),
        ("linalg_qr", 1, lambda r: r[-1, 0].fill_(1e-12)),
        ("linalg_eig", 1, lambda vectors: vectors.mul_(2)),
        ("linalg_lstsq", 2, lambda rank: rank.sub_(1)),
        ("linalg_lstsq", 1, lambda squares: squares.sqrt_()),
    ],
)
def test_structure_is_checked(name, position, change):
    assert_caught({name: changing(position, change)}, program(name, normal(6, 6), normal(6, 2, seed=1), "sim"))


def test_a_repeated_eigenpair_is_caught():
    def kernel(op, a):
        values, vectors = op(a)
        return values[[0, 0, 3, 3]], vectors[:, [0, 0, 3, 3]]

    assert_caught({"linalg_eig": kernel}, linalg.eig, torch.arange(4.0).diag().to("sim"))


def test_a_missed_indefinite_matrix_is_caught():
    a = torch.tensor([[1.0, 2.0], [2.0, 1.0]])
    assert not checked(linalg.cholesky_ex, a).findings
    assert_caught({"linalg_cholesky_ex": changing(1, torch.Tensor.zero_)}, linalg.cholesky_ex, a.to("sim"))


@pytest.mark.parametrize(("a", "reason"), [(torch.ones(3, 3), "singular"), (torch.full((3, 3), math.nan), "NaN")])
def test_input_that_promises_nothing_is_unchecked(a, reason):
    (finding,) = checked(linalg.inv_ex, a).findings
    assert finding.verdict == "unchecked" and reason in finding.summary


def test_one_bad_matrix_does_not_shield_its_batch():
    batch = torch.stack([torch.full((3, 3), math.nan), torch.ones(3, 3), normal(3, 3)]).to("sim")
    assert not checked(linalg.inv_ex, batch).findings
    assert_caught({"linalg_inv_ex": changing(0, lambda x: x.mul_(1.001))}, linalg.inv_ex, batch)


def test_a_solve_without_residual_is_exact():
    a, b = torch.tensor([[2.0, 1.0], [0.0, 4.0]]), torch.tensor([4.0, 8.0])
    assert checked(linalg.solve, a, b).verdict == "exact"


@pytest.mark.parametrize("options", [{}, {"rtol": 0.3}, {"atol": 1.0}, {"hermitian": True}])
@pytest.mark.parametrize("rank", [3, 8])
def test_pseudo_inverse(options, rank):
    a = normal(8, rank) @ normal(rank, 8, seed=1)
    assert not checked(linalg.pinv, a, **options).findings
    wrong = {"_linalg_svd": changing(1, lambda s: s.mul_(1.01)), "_linalg_eigh": changing(0, lambda s: s.mul_(1.01))}
    assert [each.op for each in accusations(checked_with(wrong, linalg.pinv, a.to("sim"), **options))] == [
        "aten.linalg_pinv.atol_rtol_tensor"
    ]


def test_least_squares_must_have_the_least_norm():
    a, b = torch.tensor([[1.0, 1.0]]).to("sim"), torch.tensor([[2.0]]).to("sim")
    elsewhere = changing(0, lambda x: x.add_(torch.tensor([[0.01], [-0.01]])))
    assert_caught({"linalg_lstsq": elsewhere}, linalg.lstsq, a, b, driver="gels")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1e-8, 1e-4, 0.04, 0.5, 3, -3, -24, 60])
def test_the_true_exponential_passes_at_every_norm(size, dtype):
    def precise(op, a):
        with mpmath.workdps(60):
            return torch.tensor(mpmath.expm(mpmath.matrix(a.tolist())).apply(float).tolist(), dtype=a.dtype)

    for a in (normal(3, 3, dtype=dtype), torch.ones(3, 3, dtype=dtype)):
        a = a * size / linalg.matrix_norm(a, 1)
        assert not checked_with({"linalg_matrix_exp": precise}, linalg.matrix_exp, a.to("sim")).findings
        assert not checked(linalg.matrix_exp, a.expand(2, 3, 3)).findings


def test_a_16_bit_exponential_needs_some_digits():
    def in_float32(factor):
        return {"linalg_matrix_exp": lambda op, a: (factor * op(a.float())).to(a.dtype)}

    a = (3 * normal(5, 5)).bfloat16().to("sim")
    assert not checked_with(in_float32(1), linalg.matrix_exp, a).findings
    assert accusations(checked_with(in_float32(1.5), linalg.matrix_exp, a))


def test_an_exponential_without_a_sure_digit_is_unchecked():
    rotation = torch.tensor([[0.0, 4e6], [-4e6, 0.0]])
    assert checked(linalg.matrix_exp, rotation).verdict == "unchecked"


def test_tf32_updates_beside_a_dominant_diagonal_are_imprecise():
    a, b = (torch.randn(128, 128) / 128 + 2 * torch.eye(128)).to("sim"), torch.randn(128, 16).to("sim")
    kernels = next(each for each in VARIATIONS if each.name == "triangular_solve_with_tf32_updates").kernels()
    assert_caught(kernels, torch.linalg.solve_triangular, a, b, upper=False, verdict="imprecise")
