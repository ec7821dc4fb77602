import math

import pytest
import torch
from checking import assert_caught, assert_sound, checked, checked_with
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from ulprit.simulator import faults

aten = torch.ops.aten
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
FLOAT8 = torch.float8_e4m3fn


def random(*shape, dtype=torch.float32):
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=torch.complex128 if dtype.is_complex else torch.float64).to(dtype)
    return torch.randint(-100, 100, shape).to(dtype)


def both_ways(op, *args, factor=1.1, **options):
    """The CPU kernel passes, and a wrong last row does not."""
    assert_sound(getattr(aten, op), *args, **options)
    args = [each.to("sim") if isinstance(each, torch.Tensor) else each for each in args]
    spoil = faults.spoiled(lambda result: result[-1].copy_(result[-1].double() * factor))
    assert_caught({op: spoil}, getattr(aten, op), *args, **options)


@settings(max_examples=25)
@given(
    st.sampled_from([*FLOATS, torch.complex64, torch.int32, torch.int8]),
    st.tuples(*[st.integers(0, 9)] * 3, st.sampled_from([0, 1, 7, 70])),
    st.tuples(*[st.sampled_from([0, 1, 2, 0.6])] * 2),
    st.sampled_from([1, 1000]),
)
def test_products_with_addends_pass(dtype, sizes, factors, addend_size):
    torch.manual_seed(0)
    batches, rows, columns, terms = sizes
    a, b = random(batches, rows, terms, dtype=dtype), random(batches, columns, terms, dtype=dtype).mT
    addend = random(columns, dtype=dtype) * (addend_size if dtype.itemsize > 1 else 1)
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    options = dict(zip(("alpha", "beta"), map(int, factors) if is_whole else factors, strict=True))
    assert_sound(torch.addbmm, addend, a, b, **options)
    assert_sound(torch.baddbmm, addend, a, b, **options)
    assert_sound(torch.addr, addend, random(rows, dtype=dtype), random(columns, dtype=dtype), **options)


def test_zero_factors_leave_their_arguments_unread():
    missing, ones = torch.full((3, 3), math.nan), torch.ones(3, 3)
    assert_sound(torch.addmm, missing, ones, ones, beta=0)
    missing = missing.tril(-1)
    assert_sound(torch.addmm, ones, missing, ones, alpha=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("weight_shape", [(5, 40), (40,)])
def test_linear_and_matmul_as_a_vendors_own_kernels(dtype, weight_shape, monkeypatch):
    monkeypatch.setattr("ulprit.frontends.torch.watcher._is_composite", lambda op, device: False)
    x, weight = random(3, 2, 40, dtype=dtype).transpose(0, 1), random(*weight_shape, dtype=dtype)
    bias = random(5, dtype=dtype) if weight.ndim == 2 else None
    with torch.inference_mode():
        assert_sound(functional.linear, x, weight, bias)
        assert_sound(torch.matmul, weight, x.mT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_small_products(dtype):
    both_ways("linalg_cross", random(3, 20, dtype=dtype), random(3, 1, dtype=dtype), dim=0)
    for use_gelu in (False, True):
        args = random(20, dtype=dtype), random(4, 30, dtype=dtype), random(30, 20, dtype=dtype)
        both_ways("_addmm_activation", *args, use_gelu=use_gelu)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_quantised_weights(dtype):
    x = random(3, 128, dtype=dtype)
    both_ways("_weight_int8pack_mm", x, random(20, 128, dtype=torch.int8), random(20, dtype=dtype) / 64)
    packed = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (80, 128), dtype=torch.int32), 2)
    both_ways("_weight_int4pack_mm_for_cpu", x, packed, 32, random(4, 80, 2, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_trilinear(dtype):
    factors = random(6, 10, dtype=dtype), random(20, 10, 12, dtype=dtype), random(6, 12, dtype=dtype)
    args = *factors, [1, 3], [0], [1, 2], [2, 3]
    assert_sound(aten._trilinear, *args)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_trilinear", lambda a, b, c, *_: torch.einsum("ni,oij,nj->no", a[:, 1:], b[:, 1:], c), "CPU")
        assert checked(aten._trilinear, *args).verdict == "bug"


def test_integer_product():
    both_ways("_int_mm", random(20, 64, dtype=torch.int8), random(64, 8, dtype=torch.int8), factor=1.001)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, FLOAT8])
@pytest.mark.parametrize("scale_shapes", [((), ()), ((16, 1), (1, 32))])
def test_float8(dtype, scale_shapes):
    a, b, scales = random(16, 64, dtype=FLOAT8), random(32, 64, dtype=FLOAT8).T, map(torch.rand, scale_shapes)
    both_ways("_scaled_mm", a, b, *scales, random(32, dtype=torch.bfloat16), None, dtype, factor=1.5)


def verdict_on(op, kernel, *args):
    """For an op without a CPU kernel."""
    args = [each.to("sim") if isinstance(each, torch.Tensor) else each for each in args]
    return checked_with({op: lambda _, *given: kernel(*given)}, getattr(aten, op), *args).verdict


@pytest.mark.parametrize("is_sound", [True, False])
def test_float8_block_scales(is_sound):
    def kernel(a, b, a_scales, b_scales, *_):
        b_scales = (b_scales if is_sound else b_scales.T).repeat_interleave(128, 0).repeat_interleave(128, 1)
        return ((a.float() * a_scales.repeat_interleave(128, 1)) @ (b.float() * b_scales)).bfloat16()

    args = random(4, 256, dtype=FLOAT8), random(256, 256, dtype=FLOAT8), torch.rand(4, 2), torch.rand(2, 2)
    assert (verdict_on("_scaled_mm", kernel, *args, None, None, torch.bfloat16) in ("exact", "rounding")) == is_sound


@pytest.mark.parametrize("shapes", [((40, 16), (3, 16, 8)), ((3, 8, 16), (16, 40)), ((8, 40), (40, 8))])
def test_grouped_products(shapes):
    a, b = (random(*shape, dtype=torch.bfloat16) for shape in shapes)
    ends = torch.tensor([16, 16, 32], dtype=torch.int32)
    assert_sound(aten._grouped_mm, a, b, ends)

    def scaled(a, b, rows, columns, ends, *_):
        return aten._grouped_mm(a.bfloat16(), b.bfloat16(), ends) * rows.flatten()[0] * columns.flatten()[0]

    groups = 3 if a.ndim == b.ndim else 1
    rows, columns = a[..., 0].repeat(*[1] * (a.ndim - 2), groups), b[..., 0, :].repeat(*[1] * (b.ndim - 2), groups)
    args = a.to(FLOAT8), b.to(FLOAT8), torch.full(rows.shape, 2.0), torch.full(columns.shape, 0.25), ends
    assert verdict_on("_scaled_grouped_mm", scaled, *args) in ("exact", "rounding")
    assert verdict_on("_scaled_grouped_mm", lambda *given: scaled(*given[:4], ends + 8), *args) == "bug"


@pytest.mark.parametrize(("rows", "verdict"), [(6, "rounding"), (5, "bug")])
def test_linear_backward(rows, verdict):
    def kernel(x, g, weight, _):
        return g @ weight, g.flatten(0, 1).T @ x.flatten(0, 1), g.flatten(0, 1)[:rows].sum(0)

    assert verdict_on("linear_backward", kernel, random(2, 3, 9), random(2, 3, 4), random(4, 9), [True] * 3) == verdict
