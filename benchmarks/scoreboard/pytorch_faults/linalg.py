import math

import torch
from scoreboard.catalogue import real_fault


@real_fault("bug", "linalg_matrix_exp", reported=196592)
def matrix_exp_of_degree_eight():
    """The result for one matrix is off by up to 500 ULP in float32 and a million in float64.

    At a 1-norm of 0.05 to 0.58 (float64: 0.0003 to 0.05), the series errs from its fifth power on. The same matrix in a
    batch is right.
    """
    return torch.linalg.matrix_exp(0.5625 * torch.eye(2))[0, 0].item(), math.exp(0.5625)


@real_fault("bug", "linalg_matrix_exp")
def matrix_exp_in_16_bits():
    """One float16 or bfloat16 matrix gives NaN, infinity or huge numbers."""
    return torch.linalg.matrix_exp(0.5 * torch.eye(2, dtype=torch.bfloat16))[0, 0].item(), math.exp(0.5)


@real_fault("bug", "linalg_matrix_exp")
def matrix_exp_of_a_batch_in_16_bits():
    """A batch of float16 or bfloat16 matrices can give NaN, infinity or huge numbers."""
    return torch.linalg.matrix_exp(torch.ones(2, 2, 2, dtype=torch.bfloat16))[0, 0, 0].item(), (math.exp(2) + 1) / 2


@real_fault("bug", "linalg_lstsq", reported=187411)
def lstsq_misjudges_the_rank():
    """A zero first column can give rank 0 and a zero solution, because the default CPU driver does not always pivot.

    In a batch this happens every time, and for one matrix on some runs.
    """
    a = torch.tensor([[0.0, 1.0], [0.0, 2.0], [0.0, 3.0]])
    return torch.linalg.lstsq(torch.stack([a.flip(1), a]), torch.ones(2, 3, 1)).rank.tolist(), [1, 1]


@real_fault("imprecise", "_linalg_det")
def determinant_overflows_on_the_way():
    """A determinant of one can come out as infinity or zero, because the pivots are multiplied without scaling."""
    return torch.linalg.det(torch.tensor([2.0**100, 2.0**100, 2.0**-100, 2.0**-100]).diag()).item(), 1.0


@real_fault("imprecise", "addbmm")
def batches_are_added_up_in_float16():
    """A float16 result overflows although the sum fits, because the running total is stored after each batch.

    Found by `qualify`.
    """
    a = torch.tensor([200.0, 200.0, -200.0], dtype=torch.float16).view(3, 1, 1)
    return torch.addbmm(torch.zeros(1, 1, dtype=torch.float16), a, a.abs()).item(), 40_000.0


@real_fault("bug", "triangular_solve", reported=196707)
def triangular_solve_in_forward_mode():
    """The forward-mode derivative is wrong. It includes the tangent of the triangle that the op does not read."""
    a, b, v = torch.eye(2).double(), torch.ones(2, 1).double(), torch.tensor([[0.0, 0], [1, 0]]).double()
    return torch.func.jvp(lambda a: torch.triangular_solve(b, a).solution, (a,), (v,))[1][1, 0].item(), 0.0
