import math

import numpy as np
import pytest
import torch
from checking import assert_caught, assert_sound, checked
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from ulprit import simulator
from ulprit.judging.judge import Judge
from ulprit.rules import RULES
from ulprit.rules.call import Call, Output
from ulprit.simulator import NAME, faults

aten = torch.ops.aten
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
TYPES = (*FLOATS, torch.complex64, torch.int64, torch.int8, torch.uint8, torch.bool)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
FLOAT8 += (torch.float8_e8m0fnu,) if hasattr(torch, "float8_e8m0fnu") else ()
SPECIAL = [math.nan, math.inf, -math.inf, -0.0, 1e300, 1e-310, 1e-40, 65519.9999999, 464, 1 + 2**-11 + 2**-40, 2.0**63]


def hostile(dtype):
    spread = torch.randn(48 - len(SPECIAL), dtype=torch.float64) * 2.0 ** torch.randint(-12, 12, (48 - len(SPECIAL),))
    return torch.cat([spread, torch.tensor(SPECIAL, dtype=torch.float64)])[torch.randperm(48)].to(dtype).view(8, 6).T


def on_device(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(dtype).to(NAME)


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("dtype", (*TYPES, *FLOAT8), ids=str)
def test_every_cast_is_sound(dtype):
    x = hostile(dtype)
    assert_sound(lambda: [x.to(other) for other in (*TYPES, *FLOAT8)])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_moving_hostile_values_is_exact(dtype):
    x, index, mask = hostile(dtype), torch.randint(6, (4, 8)), torch.rand(6, 8) < 0.5

    def program():
        torch.cat([x, x.new_empty(0), x]).roll((1, -2), (0, 1)).flip(0).triu(-1).repeat(2, 1, 1)
        functional.pad(x, (2, -1, -1, 1), value=1), x.masked_fill(mask, 1), x.masked_scatter(mask, x), x[mask]
        x.gather(0, index), x.scatter(0, index, x), x.index_copy(0, index[0, :6], x), x[index, index[0]]
        x.slice_scatter(x[:2], 0, -5, None, 3), x.diagonal_scatter(x[0, :5], -1), torch.diag_embed(x, 1, 2, 0)
        functional.pixel_unshuffle(functional.pixel_shuffle(x.reshape(8, 3, 2), 2), 2), torch.equal(x, x)
        torch.as_strided_copy(x[1:], (2, 2), (6, 1), 2), torch.as_strided_scatter(x, x[:2, :2], (2, 2), (1, 1), 3)
        x[0, 0].item(), x[0, 0].scatter(0, torch.tensor(0), x[1, 1]), x[:0].flip(1), x.clone().T[1:].copy_(x[:, 0])
        aten._foreach_copy_([torch.zeros(6, 8, dtype=torch.complex128)], [x]), aten._foreach_zero_([x.clone()])

    report = checked(program)
    assert report.verdict == "exact" and not report.findings, str(report)


@pytest.mark.parametrize("dtype", (*FLOATS, torch.int8), ids=str)
@pytest.mark.parametrize("how", ["sum", "mean", "prod", "amax", "amin"])
def test_reducing_hostile_values_is_sound(how, dtype):
    x, source, index = hostile(dtype), hostile(dtype), torch.randint(6, (6, 8))
    assert_sound(lambda: [x.scatter_reduce(0, index, source, how, include_self=each) for each in (True, False)])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_formula_factories_are_sound(dtype):
    windows = torch.hann_window, torch.blackman_window, torch.bartlett_window, torch.kaiser_window

    def program():
        torch.arange(-300, 3000, 0.7, dtype=dtype), torch.linspace(-1, 1, 999, dtype=dtype)
        torch.logspace(-3, 3, 99, dtype=dtype), torch.linspace(-3.5, 90, 50, dtype=torch.int32)
        torch.arange(2**62, 2**62 + 9, 2), torch.tril_indices(5, 3, -1), torch.triu_indices(2, 6, 1)
        torch.full((2,), 1 + 2**-11 + 2**-40, dtype=dtype)
        return [window(length, dtype=dtype) for window in windows for length in (1, 400)]

    assert_sound(program)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embeddings_are_sound(mode, dtype):
    table, words = torch.randn(12, 5).to(dtype).requires_grad_(), torch.randint(12, (30,))
    weights = torch.randn(30).to(dtype).requires_grad_() if mode == "sum" else None
    options = {"mode": mode, "per_sample_weights": weights, "padding_idx": 2, "include_last_offset": True}

    def program():
        bags = functional.embedding_bag(words, table, torch.tensor([0, 9, 9, 20, 30]), **options)
        rows = functional.embedding(words, table.clone(), max_norm=1.5, scale_grad_by_freq=True)
        torch.autograd.backward([bags, rows], [torch.randn_like(bags), torch.randn_like(rows)])

    assert_sound(program)


def _skips_row_seven(op, x, dim, index, source):
    return op(x, dim, index[index != 7], source[index != 7])


@pytest.mark.parametrize("kernel, row", [(_skips_row_seven, 7), (faults.flipped_bit(20, 64 * 1500), 1500)])
def test_fault_in_a_large_table_is_located(kernel, row):
    table, index, rows = on_device(2000, 64), torch.tensor([3, 7, 3]).to(NAME), on_device(3, 64)
    assert_sound(table.index_add, 0, index, rows)
    assert assert_caught({"index_add": kernel}, table.index_add, 0, index, rows).example.index[0] == row


def test_duplicates_do_not_excuse_the_old_value_or_a_sum():
    x, index, source = on_device(4), torch.tensor([1, 1]).to(NAME), on_device(2)
    assert_caught({"scatter": lambda op, x, *rest: x.clone()}, x.scatter, 0, index, source)
    assert_caught({"scatter": lambda op, x, *rest: x.scatter_add(*rest)}, x.scatter, 0, index, source)


def test_cast_of_a_representable_value_has_no_allowance():
    x = torch.tensor([1.0, 2.0]).to(NAME)
    assert_caught({"_to_copy": faults.flipped_bit(6)}, x.bfloat16)


def test_cast_to_integers_has_to_truncate():
    def rounds(op, x, **options):
        return op(x.round() if options["dtype"] == torch.int32 else x, **options)

    assert_caught({"_to_copy": rounds}, on_device(20).int)


def test_range_that_drifts_is_caught():
    def adds_steps_up(op, start, end, step, *, out):
        op(start, end, step, out=out)
        return out.copy_(torch.from_numpy(torch.full_like(out, step).numpy().cumsum()) - step)

    out = torch.zeros(10_000).to(NAME)
    assert_caught({"arange": adds_steps_up}, lambda: torch.arange(0, 1000, 0.1, out=out))


def test_wrong_shape_is_a_bug():
    assert_caught({"cat": lambda op, parts: op(parts)[1:]}, torch.cat, [on_device(3), on_device(2)])


def test_allclose_is_held_to_its_definition():
    x = torch.randn(9)
    assert_sound(lambda: [torch.allclose(x, x * (1 + gap)) for gap in (0, 1e-5, 1e-3, math.nan)])
    claim = Call("allclose", (x.numpy(), x.numpy() * 1.001, 1e-5, 1e-8, False), (Output("answer", np.asarray(True)),))
    assert Judge().of_call(claim, RULES["allclose"]).verdict == "bug"


@given(st.data())
def test_any_advanced_index_is_sound(data):
    shape = data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
    x = torch.randn(shape).to(data.draw(st.sampled_from((torch.float32, torch.bfloat16, torch.int32))))
    forms = st.sampled_from([None, (), (3,), (2, 1), (0, 1, 1)])
    listed = data.draw(
        st.lists(forms, min_size=len(shape), max_size=len(shape)).filter(lambda each: set(each) - {None})
    )
    key = [None if form is None else torch.randint(-size, size, form) for form, size in zip(listed, shape, strict=True)]
    values = (4 * torch.randn(aten.index(x, key).shape)).to(x.dtype)
    assert_sound(lambda: [aten.index(x, key), *(aten.index_put(x, key, values, adds) for adds in (False, True))])


@pytest.mark.parametrize("how", ["sum", "mean", "prod", "max", "min"])
def test_segments_and_their_gradients(how):
    data, lengths = torch.randn(2, 7, 3).round(), torch.tensor([[3, 0, 4], [1, 5, 1]])

    def program(device):
        x = data.to(device, copy=True).requires_grad_()
        torch.segment_reduce(x, how, lengths=lengths.to(device), axis=1, initial=1).sum().backward()

    assert_sound(program, "cpu")
    assert_caught({"_segment_reduce_backward": faults.scaled(1.01)}, program, NAME)


def test_sequences_are_packed_by_time_step():
    x = torch.randn(3, 5, 2)
    assert_sound(lambda: aten._pack_padded_sequence(x, torch.tensor([4, 2, 2]), True))


@pytest.mark.parametrize("count", [8, 12, 15])
def test_a_few_like_updates_that_all_round_away_are_imprecise(count):
    x, index = torch.linspace(1, 1.9, 64).bfloat16(), torch.arange(64).repeat_interleave(count)
    report = checked(lambda: x.index_add(0, index, torch.full(index.shape, 0.0035).bfloat16()))
    assert report.verdict == "imprecise" and "round one way" in report.findings[0].summary


@pytest.mark.parametrize("lost", [2, 4, 6])
@pytest.mark.parametrize("count", [100, 101, 102, 103])
def test_lost_updates_are_found_although_their_signs_may_cancel_in_one_witness(lost, count):
    def dropping(op, x, dim, index, source, **options):
        return op(x, dim, index[:-lost], source[:-lost], **options)

    x, index = torch.zeros(5).to(NAME), torch.arange(5).repeat_interleave(count).to(NAME)
    terms = (torch.rand(5 * count) + 1).to(NAME)
    with simulator.replaced({"index_add": dropping}):
        assert checked(lambda: x.index_add(0, index, terms)).verdict == "bug"
