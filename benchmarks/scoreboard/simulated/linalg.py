import torch

from scoreboard.catalogue import Mechanism, fault, normal, variation
from ulprit.simulator import faults, variations

FLOAT32 = (torch.float32,)
WIDE = (torch.float32, torch.float64)
ALL_WIDE = (*WIDE, torch.complex64)


def on_host(*shape, dtype):
    return torch.randn(*shape, dtype=dtype)


def positive_definite(n, dtype):
    a = on_host(n, 2 * n, dtype=dtype)
    return (a @ a.mH).to("sim")


def _is_lower(a, b, upper, left=True, unitriangular=False):
    return left and not (upper or unitriangular)


@fault(Mechanism.WRONG_FORMULA, lambda: {"_linalg_solve_ex": faults.scaled(1.001)}, WIDE)
def solution_off_by_a_thousandth(dtype):
    torch.linalg.solve(normal(500, 500, dtype=dtype), normal(500, 4, dtype=dtype))


@fault(Mechanism.WRONG_TAIL, lambda: {"linalg_inv_ex": faults.wrong_tail(3)}, WIDE)
def inverse_with_an_unwritten_tail(dtype):
    torch.linalg.inv(normal(3, 35, 35, dtype=dtype))


@fault(Mechanism.FLIPPED_BIT, lambda: {"linalg_cholesky_ex": faults.flipped_bit(9, 64 * 50 + 3)}, WIDE)
def flipped_bit_in_a_cholesky_factor(dtype):
    torch.linalg.cholesky(positive_definite(64, dtype))


def _diagonal_always_read(op, a, b, **options):
    return op(a, b, **{**options, "unitriangular": False})


@fault(Mechanism.DROPPED_FLAG, lambda: {"linalg_solve_triangular": _diagonal_always_read}, WIDE)
def unit_diagonal_ignored(dtype):
    torch.linalg.solve_triangular(normal(8, 8, dtype=dtype), normal(8, 3, dtype=dtype), upper=True, unitriangular=True)


@fault(Mechanism.IGNORED_STRIDES, lambda: {"_linalg_eigh": faults.with_arguments(lambda a, *rest: (a.mT, *rest))}, WIDE)
def eigh_reads_the_other_triangle(dtype):
    torch.linalg.eigh(normal(12, 12, dtype=dtype))


def _last_matrix_stale(op, a, *args, **options):
    return op(torch.cat([a[:-1], a[-2:-1]]), *args, **options)


@fault(Mechanism.STALE_DATA, lambda: {"_linalg_svd": _last_matrix_stale}, WIDE)
def svd_repeats_a_matrix_of_the_batch(dtype):
    torch.linalg.svd(normal(33, 6, 4, dtype=dtype))


def _pivots_in_a_byte(op, a, **options):
    packed, pivots, info = op(a, **options)
    return packed, (pivots - 1) % 256 + 1, info


@fault(Mechanism.WRAPPED_INDEX, lambda: {"linalg_lu_factor_ex": _pivots_in_a_byte}, FLOAT32)
def pivots_wrap(dtype):
    torch.linalg.lu_factor(torch.eye(260, 8, dtype=dtype).flip(0).to("sim"))


@fault(Mechanism.WRONG_FORMULA, lambda: {"_linalg_det": faults.spoiled(torch.Tensor.abs_)}, WIDE)
def determinant_without_its_sign(dtype):
    torch.linalg.det(normal(8, 5, 5, dtype=dtype))


def _swaps_in_reverse(op, packed, pivots, *flags):
    p, lower, upper = op(packed, pivots, *flags)
    return p.mT.contiguous(), lower, upper


@fault(Mechanism.WRONG_FORMULA, lambda: {"lu_unpack": _swaps_in_reverse})
def permutation_inverted(dtype):
    torch.lu_unpack(normal(3, 3, dtype=dtype), torch.tensor([2, 3, 3], dtype=torch.int32).to("sim"))


def _cubic_series(op, a):
    x = a / 8
    return torch.linalg.matrix_power(torch.eye(len(a), dtype=a.dtype) + x + x @ x / 2 + x @ x @ x / 6, 8)


@fault(Mechanism.WRONG_FORMULA, lambda: {"linalg_matrix_exp": _cubic_series}, WIDE)
def exponential_series_cut_short(dtype):
    torch.linalg.matrix_exp(normal(6, 6, dtype=dtype))


def _gram_schmidt(op, a, mode="reduced"):
    q, r = a.clone(), a.new_zeros(a.shape[1], a.shape[1])
    for k in range(a.shape[1]):
        r[:k, k] = q[:, :k].mH @ a[:, k]
        q[:, k] -= q[:, :k] @ r[:k, k]
        r[k, k] = q[:, k].norm()
        q[:, k] /= r[k, k]
    return q, r


@fault(Mechanism.WRONG_FORMULA, lambda: {"linalg_qr": _gram_schmidt}, FLOAT32)
def classical_gram_schmidt_loses_orthogonality(dtype):
    torch.linalg.qr(torch.vander(torch.linspace(0, 1, 40, dtype=dtype), 6).to("sim"))


@variation(lambda: {"linalg_qr": _gram_schmidt}, ALL_WIDE, applies=lambda a: torch.linalg.cond(a) < 3)
def other_signs_in_qr(dtype):
    torch.linalg.qr(on_host(80, 10, dtype=dtype).to("sim"))


def _one_sided_jacobi(op, a, *args, **options):
    """Rotates disjoint pairs of columns until all are orthogonal, as cuSOLVER's gesvdj does."""
    n = a.shape[1]
    both, order = torch.cat([a, torch.eye(n, dtype=a.dtype)]), torch.arange(n)
    for _ in range(10 * (n - 1)):
        p, q = order[: n // 2], order[n // 2 :].flip(0)
        x, y = both[:, p], both[:, q]
        xx, yy, xy = ((first[:-n] * second[:-n]).sum(0) for first, second in ((x, x), (y, y), (x, y)))
        zeta = (yy - xx) / (2 * xy)
        tangent = (zeta.sign() / (zeta.abs() + (1 + zeta**2).sqrt())).nan_to_num()
        cosine = (1 + tangent**2).rsqrt()
        both[:, p], both[:, q] = cosine * (x - tangent * y), cosine * (y + tangent * x)
        order = torch.cat([order[:1], order[1:].roll(1)])
    values, ranked = both[:-n].norm(dim=0).sort(descending=True)
    return both[:-n, ranked] / values, values, both[-n:, ranked].mT


@variation(lambda: {"_linalg_svd": _one_sided_jacobi}, WIDE)
def jacobi_svd(dtype):
    torch.linalg.svd(normal(100, 96, dtype=dtype), full_matrices=False)


def _by_blocks(solve_block, update=torch.matmul, block=32):
    def kernel(op, a, b, **options):
        x = b.clone()
        for start in range(0, len(a), block):
            span = slice(start, start + block)
            x[span] = solve_block(op, a[span, span], x[span])
            x[span.stop :] -= update(a[span.stop :, span], x[span])
        return x

    return {"linalg_solve_triangular": kernel}


def _substitute(op, a, b):
    return op(a, b, upper=False)


def _times_inverse(op, a, b):
    return op(a, torch.eye(len(a), dtype=a.dtype), upper=False) @ b


def _tf32_product(a, b):
    return variations.cut_operands(11)(torch.matmul, a, b)


def cholesky_substitution(dtype):
    factor = torch.linalg.cholesky(positive_definite(128, dtype))
    torch.linalg.solve_triangular(factor, on_host(128, 8, dtype=dtype).to("sim"), upper=False)


@variation(lambda: _by_blocks(_times_inverse), ALL_WIDE, applies=_is_lower)
def triangular_solve_with_inverted_blocks(dtype):
    cholesky_substitution(dtype)


@variation(lambda: _by_blocks(_times_inverse), FLOAT32, ("imprecise",), applies=_is_lower)
def inverted_blocks_that_are_ill_conditioned(dtype):
    a = on_host(24, 24, dtype=dtype).tril()
    torch.linalg.solve_triangular(a.to("sim"), (a @ on_host(24, 4, dtype=dtype)).to("sim"), upper=False)


@variation(lambda: _by_blocks(_substitute, _tf32_product), FLOAT32, ("imprecise",), applies=_is_lower)
def triangular_solve_with_tf32_updates(dtype):
    cholesky_substitution(dtype)


def _inverse_from_the_left(op, a, **options):
    """LAPACK's getri: invert U, then solve X·L = U⁻¹."""
    p, lower, upper = torch.linalg.lu(a)
    inverted = torch.linalg.solve_triangular(upper, torch.eye(len(a), dtype=a.dtype), upper=True, left=False)
    return torch.linalg.solve_triangular(lower, inverted, upper=False, left=False) @ p.mT, op(a)[1]


@variation(lambda: {"linalg_inv_ex": _inverse_from_the_left}, WIDE)
def inverse_with_a_small_left_residual(dtype):
    u, _, vh = torch.linalg.svd(on_host(40, 40, dtype=dtype))
    torch.linalg.inv((u * torch.logspace(0, -6, 40, dtype=dtype) @ vh).to("sim"))


def _transpose_factorised(op, a, b, **options):
    packed, pivots, info = torch.linalg.lu_factor_ex(a.mT)
    return torch.linalg.lu_solve(packed, pivots, b, adjoint=True), packed, pivots, info


@variation(lambda: {"_linalg_solve_ex": _transpose_factorised}, WIDE)
def solve_through_the_transpose(dtype):
    torch.linalg.solve(normal(30, 30, dtype=dtype), normal(30, 2, dtype=dtype))
