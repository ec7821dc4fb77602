"""The simulated matrix units, and what the checker, `probe`, `diff` and `compare` make of them."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from checking import accusations, checked, checked_with
from hypothesis import given
from hypothesis import strategies as st

import ulprit
from ulprit import simulator
from ulprit.commands.diff import evidence
from ulprit.commands.probe import matrix_unit, sums
from ulprit.frontends.torch.probed import Probed
from ulprit.frontends.torch.runtime.tensors import numpy_dtype
from ulprit.judging.saved import judge_saved
from ulprit.rules import RULES
from ulprit.rules.call import Call, named_outputs
from ulprit.session.trace.probe import DeviceProbe, ProbedUnit
from ulprit.simulator import faults
from ulprit.simulator.gpus import Gpu
from ulprit.simulator.matrix_units import E4M3, E5M2, UNITS
from ulprit.simulator.variations import cut_to

PAIRS = [(name, dtype) for name, units in UNITS.items() for dtype in units]
OF_16_BITS = [pair for pair in PAIRS if pair[1].itemsize == 2]


@pytest.fixture
def on():
    yield lambda name, **options: simulator.build_on(Gpu(name, **options).kernels())
    simulator.build_on({})


def exponent(value, dtype):
    return max(math.frexp(value)[1], math.frexp(torch.finfo(dtype).smallest_normal)[1]) - 1 if value else -999


def truncated(value, exponent, bits):
    step = Fraction(2) ** (exponent - bits)
    return math.trunc(value / step) * step


def in_fractions(unit, a, b):
    total = Fraction(0)
    for start in range(0, len(a), unit.block):
        pairs = list(zip(*(each[start : start + unit.block].double().tolist() for each in (a, b)), strict=True))
        largest = max(exponent(total, torch.float32), *(exponent(x, a.dtype) + exponent(y, a.dtype) for x, y in pairs))
        terms = [total, *(Fraction(x) * Fraction(y) for x, y in pairs)]
        total = sum(truncated(each, largest, unit.fraction_bits) for each in terms)
        total = truncated(total, exponent(total, torch.float32), unit.result_bits)
    return float(total)


@given(
    st.sampled_from([pair for pair in PAIRS if pair[0] != "MI300" and UNITS[pair[0]][pair[1]].fraction_bits]),
    st.integers(1, 70),
    st.integers(0, 1000),
)
def test_a_unit_gives_the_bits_of_its_definition(pair, terms, seed):
    (name, dtype), draws = pair, torch.Generator().manual_seed(seed)
    a, b = (torch.randn(2, 3, terms, generator=draws) * 2 ** (-16 * torch.rand(2, 3, terms, generator=draws))).to(dtype)
    a, b, unit = cut_to(11, a), cut_to(11, b), UNITS[name][dtype]
    assert unit.multiply(a, b.T).tolist() == [[in_fractions(unit, row, column) for column in b] for row in a]


def test_mi300_rounds_its_running_sum_down_where_nvidias_units_cut_it():
    a, b = torch.tensor([[1.0, -1.0]]).half(), torch.ones(2, 2).half()
    start = torch.tensor([[2.0**-30, -(2.0**-30)]])
    assert UNITS["MI300"][torch.float16].multiply(a, b, start).tolist() == [[0, -(2.0**-24)]]
    assert UNITS["A100"][torch.float16].multiply(a, b, start).tolist() == [[0, 0]]


def test_special_values_pass_through():
    a, b = torch.randn(64, 512).half(), torch.randn(512, 64).half()
    a[0, 0], a[1, 1] = torch.inf, torch.nan
    result = UNITS["H100"][torch.float16].multiply(a, b)
    assert result[0].isinf().all() and result[1].isnan().all() and result[2:].isfinite().all()


def products(dtype):
    for fill in (torch.randn, torch.rand, lambda *shape: torch.randn(*shape).mul(2).exp() / 64):
        a, b = (fill(*shape).div(8).to("sim", dtype) for shape in ((24, 1024), (1024, 32)))
        a @ b
    torch.nn.functional.conv2d(*(torch.randn(*each).to("sim", dtype) for each in ((2, 32, 8, 8), (16, 32, 3, 3), [16])))


@pytest.mark.parametrize(("name", "dtype"), OF_16_BITS)
def test_a_unit_is_rounding_and_hides_no_lost_term(on, name, dtype):
    on(name)
    assert not checked(products, dtype).findings
    report = checked_with({"mm": faults.product_losing_a_term(1024)}, products, dtype)
    assert {(each.op, each.verdict) for each in accusations(report)} == {("aten.mm.default", "bug")}


@pytest.mark.parametrize("name", ["A100", "H100", "MI300"])
def test_tf32_on_a_unit_is_named(on, name):
    on(name, tf32=True)
    findings = checked(products, torch.float32).findings
    assert {(each.verdict, each.bits_lost) for each in findings} == {("imprecise", 13)}


@pytest.mark.parametrize("parts", [2, 8])
def test_split_k_is_named_and_hides_no_lost_term(on, parts):
    on("H100", split_k=parts)
    a = (torch.randn(24, 4096) * torch.randn(4096).mul(1.5).exp()).to("sim", torch.bfloat16)
    b = torch.randn(4096, 32).to("sim", torch.bfloat16)
    [finding] = checked(torch.mm, a, b).findings
    assert finding.verdict == "imprecise" and "split-K" in finding.summary
    assert checked_with({"mm": faults.product_losing_a_term(1024)}, torch.mm, a, b).verdict == "bug"


@pytest.mark.parametrize("parts", [2, 4, 16])
@pytest.mark.parametrize("kind", ["subnormal", "positive and subnormal", "halves that cancel"])
def test_split_k_is_no_bug_where_it_loses_most_bits(on, parts, kind):
    on("H100", split_k=parts)
    a, b = torch.randn(24, 512), torch.randn(512, 24)
    if kind == "halves that cancel":
        a, b, scales = torch.cat([a[:, :256] + 3, -a[:, :256] - 3], 1), b / 100 + 1, [1.0]
    else:
        a, b, scales = *((a.abs(), b.abs()) if "positive" in kind else (a, b)), [2.0**-15, 2.0**-14, 2.0**-13]
    for scale in scales:
        factors = [(each * scale).to("sim", torch.float16) for each in (a, b)]
        assert checked(torch.mm, *factors).verdict != "bug"
    for fault in faults.product_losing_a_term(512), faults.scaled(1.05):
        assert checked_with({"mm": fault}, torch.mm, *factors).verdict == "bug"


def test_split_k_does_not_explain_a_result_that_is_lost(on):
    on("H100", split_k=2)
    half = torch.randn(24, 256) + 3
    a, b = (each.to("sim", torch.float16) for each in (torch.cat([half, -half], 1), torch.randn(512, 24) / 100 + 1))
    clamping = {"mm": lambda op, a, b: op(a.clamp(-4, 4) if a.itemsize == 2 else a, b)}
    [finding] = checked_with(clamping, torch.mm, a, b).findings
    assert finding.verdict == "unchecked" and "split-K" in finding.summary


def test_split_k_does_not_explain_an_error_with_a_trend(on):
    on("H100", split_k=2)
    a, b = (torch.randn(shape).abs().to("sim", torch.float16) for shape in ((24, 512), (512, 24)))
    cutting = {"mm": lambda op, a, b: op(a, (b.view(torch.int16) & ~7).view(b.dtype) if b.itemsize == 2 else b)}
    assert checked_with(cutting, torch.mm, a, b).verdict == "unchecked"


def probed_unit(op, dtype):
    is_float8 = dtype.itemsize == 1
    return matrix_unit.measure(Probed("sim"), "float8_matmul" if is_float8 else op, numpy_dtype(dtype))


@pytest.mark.parametrize(("name", "dtype"), [pair for pair in PAIRS if pair[1] != E4M3])
def test_the_probe_recovers_each_unit(on, name, dtype):
    on(name, tf32=True)
    unit = UNITS[name][dtype]
    expected = ProbedUnit(unit.block, unit.fraction_bits) if unit.fraction_bits else ProbedUnit()
    assert probed_unit("matmul", dtype) == probed_unit("convolution", dtype) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_the_probe_sees_no_unit_in_a_cpu(dtype):
    assert probed_unit("matmul", dtype) == probed_unit("convolution", dtype) == ProbedUnit()


@pytest.mark.parametrize(
    ("other", "words"),
    [("H100", "blocks of 8, aligned to 24 bits in A; blocks of 16, aligned to 25 bits in B"), ("MI300", "rounds")],
)
def test_diff_names_the_unit(on, other, words):
    def probe(name):
        on(name)
        product = sums.product(Probed("sim"), "matmul", np.dtype(np.float16))
        units = {"float16": {"matmul": probed_unit("matmul", torch.float16)}}
        return DeviceProbe("sim", "nearest", False, matmul={"float16": product}, matrix_units=units)

    clue = next(evidence.of_sums([probe("A100"), probe(other)], "matmul", "float16"))
    assert clue.reason == "matrix-unit" and words in clue.text


def saved(a, b, result):
    arrays = tuple(each.float().numpy() for each in (a, b))
    call = Call("mm", arrays, tuple(named_outputs([result.numpy()])), is_saved=True)
    return judge_saved(call, RULES["mm"], lambda: None)


@pytest.mark.parametrize("terms", [32, 512])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("name", ["Ada", "H100"])
def test_a_saved_product_of_a_float8_unit_is_imprecise_and_a_lost_term_is_not(name, dtype, terms):
    a, b, unit = torch.randn(48, terms).to(dtype), torch.randn(terms, 48).to(dtype), UNITS[name][dtype]
    [problem] = saved(a, b, result := unit.multiply(a, b)).problems
    assert problem.verdict == "imprecise" and "float8" in problem.summary
    assert saved(a, b, unit.multiply(a[:, :-1], b[:-1])).verdict == "bug"
    wider = a.float() * (1 + 2**-10 * (torch.arange(terms) < 2))
    assert "float8" not in saved(wider, b, result).problems[0].summary


def test_verify_takes_a_kernel_in_tf32_for_imprecise():
    unit = UNITS["H100"][torch.float32]
    report = ulprit.verify(
        lambda a, b: unit.multiply(cut_to(11, a.contiguous()), cut_to(11, b.contiguous())).relu(),
        lambda a, b: (a @ b).relu(),
        [torch.randn(32, 64), torch.randn(64, 32)],
        quiet=True,
    )
    assert report.verdict == "imprecise", str(report)
