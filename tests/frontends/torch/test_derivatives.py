import pytest
import torch
from checking import accusations, checked
from torch.autograd import forward_ad

import ulprit


def cube(name, slope):
    @torch.library.custom_op(f"derivatives::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x**3

    op.register_autograd(
        lambda ctx, g: g * slope * ctx.x**2, setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0])
    )
    ulprit.register_reference(op, lambda x: x * x * x)
    return op


RIGHT_CUBE, WRONG_CUBE = cube("right", 3), cube("wrong", 3.01)


def differentiate(function, x):
    function(x.requires_grad_()).sum().backward()


def test_wrong_formula_is_blamed_on_the_forward_function():
    [finding] = checked(differentiate, WRONG_CUBE, torch.randn(50)).findings
    assert (finding.kind, finding.op, finding.where.code) == (
        "wrong-gradient",
        "derivatives.wrong.default",
        "function(x.requires_grad_()).sum().backward()",
    )
    assert not checked(differentiate, RIGHT_CUBE, torch.randn(50)).findings


def test_formula_that_never_runs_is_not_reported():
    def program(x):
        WRONG_CUBE(x)
        x.sum().backward()

    assert not checked(program, torch.randn(5, requires_grad=True)).findings


def ldexp(x):
    return torch.ldexp(x, torch.arange(-2, 2))


def dual_numbers(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


SLOPES = {
    "backward": lambda f, x: torch.autograd.grad(f(x.requires_grad_()).sum(), x)[0],
    "forward": dual_numbers,
    "func.grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "func.jvp": lambda f, x: torch.func.jvp(f, (x,), (torch.ones_like(x),))[1],
}


@pytest.mark.parametrize("slopes", SLOPES.values(), ids=SLOPES)
def test_ldexp_is_accused_exactly_where_pytorch_gets_it_wrong(slopes):
    is_wrong = slopes(ldexp, torch.randn(4)).tolist() != [0.25, 0.5, 1, 2]
    found = [(each.op, each.kind) for each in accusations(checked(slopes, ldexp, torch.randn(4)))]
    assert found == [("aten.ldexp.Tensor", "wrong-gradient")] * is_wrong


def positive_definite(x):
    return x.reshape(2, 3) @ x.reshape(2, 3).T + torch.eye(2)


@pytest.mark.parametrize(
    "function",
    [
        torch.relu,
        torch.abs,
        torch.sqrt,
        torch.floor,
        torch.prod,
        torch.max,
        lambda x: x.clamp(max=1).sort().values[4],
        lambda x: x.clamp(0, 1),
        lambda x: x.sort().values * torch.arange(6),
        lambda x: (x * 0).norm(),
        lambda x: torch.linalg.cholesky(positive_definite(x)),
        lambda x: torch.linalg.eigh(positive_definite(x)).eigenvalues.square(),
        lambda x: torch.nn.functional.ctc_loss(x.reshape(3, 1, 2).log_softmax(-1), torch.tensor([[1]]), [3], [1]),
        lambda x: torch.nn.functional.embedding(torch.tensor([0, 1, 1]), x.reshape(3, 2), padding_idx=0),
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_kinks_ties_and_conventions_are_not_accused(function):
    report = checked(differentiate, function, torch.tensor([0.0, 0.0, 1.0, 2.0, 2.0, 0.5]))
    assert not accusations(report), str(report)


def test_hermitian_pseudoinverse_of_a_matrix_with_another_upper_triangle():
    x = torch.randn(5, 5, dtype=torch.float64, requires_grad=True)
    report = checked(lambda: torch.linalg.pinv(x, hermitian=True).sum().backward())
    assert report.coverage.checked and not report.findings, str(report)


@pytest.mark.filterwarnings("ignore")
def test_faulty_backward_kernel_is_not_held_against_the_formula():
    library = torch.library.Library("aten", "IMPL")
    library.impl("tanh_backward", lambda gradient, y: gradient * (1 - y), "CPU")
    try:
        report = checked(lambda: torch.randn(9, requires_grad=True).tanh().sum().backward())
    finally:
        library._destroy()
    assert [finding.op for finding in report.findings] == ["aten.tanh_backward.default"]


@pytest.mark.parametrize("factorise", [torch.linalg.eigh, torch.linalg.svd, torch.linalg.qr])
def test_vectors_of_a_block_matrix_may_flip_their_signs(factorise):
    blocks = torch.randn(3, 4, 4)
    matrix = torch.block_diag(*(blocks @ blocks.mT + torch.eye(4))).requires_grad_()
    report = checked(lambda: sum(each.sum() for each in factorise(matrix)).backward())
    assert not report.findings, str(report)
