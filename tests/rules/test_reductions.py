import math

import pytest
import torch
from checking import accusations, assert_caught, assert_sound, checked, checked_with
from hypothesis import given
from hypothesis import strategies as st

from ulprit.simulator import faults

DTYPES = [torch.float64, torch.float32, torch.bfloat16]
ORDERS = [0, 1, 2, 3, 0.5, -1, math.inf, -math.inf]


def reduce_every_way(x, dim):
    x.sum(dim), x.nansum(dim), x.mean(dim), x.cumsum(dim), x.var(dim), x.std(dim, correction=0)
    x.max(dim), x.argmin(dim), x.aminmax(dim=dim), x.cummax(dim), x.all(dim), x.count_nonzero(dim)
    for order in ORDERS:
        torch.linalg.vector_norm(x, order, dim)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("special", [0.0, 1e12, math.nan, math.inf, -math.inf])
def test_special_values_pass(dtype, special):
    x = torch.randn(19, 5).to(dtype)
    x[3, 1] = x[7, 2] = special
    assert_sound(reduce_every_way, x.T, 1)


@given(st.lists(st.integers(2, 6), min_size=1, max_size=3), st.integers(-1, 0), st.sampled_from([0, 1e3]))
def test_any_shape_and_offset_passes(shape, dim, offset):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) + offset
    assert_sound(lambda: (x.sum(dim), torch.var_mean(x, dim), x.prod(dim), x.norm(3, dim), x.min(dim)))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_arrays_larger_than_a_block_pass(dim):
    x = torch.randn(3, 300, 90)
    assert_sound(lambda: (x.sum(dim), x.cumsum(dim), x.var(dim), x.norm(math.inf, dim), x.mean()))


def test_empty_scalar_integer_and_complex_inputs_pass():
    empty, scalar, whole = torch.zeros(0, 3), torch.tensor(2.5), torch.randint(-9, 9, (4, 30))
    z = torch.randn(4, 9, dtype=torch.complex64)
    assert_sound(lambda: (empty.sum(0), empty.mean(0), empty.prod(0), empty.cumsum(0), empty.any(0)))
    assert_sound(lambda: (scalar.sum(0), scalar.cumprod(0), scalar.max(0), scalar.cummin(0), scalar.prod()))
    assert_sound(lambda: (whole.prod(1), whole.sum(1, dtype=torch.int8), whole.sum(dtype=torch.bool), whole.argmax(1)))
    assert_sound(lambda: (z.sum(1), z.cumprod(1), z.var(1), z.norm(dim=1)))


@pytest.mark.parametrize("dtype, size", [(torch.float32, 1e20), (torch.float32, 1e-30), (torch.float64, 1e200)])
def test_unscaled_norm_is_imprecise_and_scaled_norm_passes(dtype, size):
    x = torch.tensor([3 * size, 4 * size], dtype=dtype)
    assert checked(torch.linalg.vector_norm, x).verdict == "imprecise"
    scaled = {"linalg_vector_norm": lambda op, x, *rest: op(x / x.abs().max()) * x.abs().max()}
    assert not checked_with(scaled, torch.linalg.vector_norm, x.to("sim")).findings


def test_product_that_overflows_on_the_way_is_imprecise():
    assert checked(torch.prod, torch.tensor([1e200, 1e200, 1e-300], dtype=torch.float64)).verdict == "imprecise"


def test_argmax_must_give_the_first_of_a_tie_and_cummax_may_give_any():
    x = torch.tensor([1.0, 5.0, 5.0]).to("sim")
    assert_caught({"argmax": faults.spoiled(lambda place: place.fill_(2))}, torch.argmax, x)

    def places(*indices):
        return {"cummax": lambda op, x, dim: (op(x, dim)[0], torch.tensor(indices))}

    assert not checked_with(places(0, 1, 1), torch.cummax, x, 0).findings
    assert_caught(places(0, 2, 2), torch.cummax, x, 0)


@pytest.mark.parametrize("op", ["sum", "mean", "prod", "var", "std", "cumsum", "linalg_vector_norm"])
def test_error_of_one_part_in_ten_thousand_is_caught(op):
    x = torch.rand(16, 40).to("sim") + (-0.5 if op in ("var", "std") else 0.5)  # one pass could explain it off-centre
    run = torch.linalg.vector_norm if op == "linalg_vector_norm" else getattr(torch, op)
    assert_caught({op: faults.scaled(1.0001)}, run, x, dim=1)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, math.inf])
def test_distances_and_their_gradients_pass(p):
    a, b = torch.randn(2, 5, 4, requires_grad=True), torch.randn(6, 4, requires_grad=True)
    assert not accusations(checked(lambda: (torch.cdist(a, b, p).sum() + torch.pdist(b, p).sum()).backward()))


def test_distance_by_matrix_product_is_imprecise_only_for_close_points():
    a, b = torch.randn(30, 16), torch.randn(30, 16)
    assert checked(torch.cdist, a, b).verdict == "rounding"
    assert checked(torch.cdist, a, a).verdict == "imprecise"


def test_cancelling_distance_formula_is_not_taken_for_tf32():
    points = torch.randn(2, 30, 2)
    assert {each.cause for each in checked(torch.cdist, *points).findings} <= {"unstable-formula"}
