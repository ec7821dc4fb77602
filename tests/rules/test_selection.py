import math

import pytest
import torch
from checking import assert_caught, assert_sound, checked
from hypothesis import given
from hypothesis import strategies as st

from ulprit.simulator import NAME, faults

VALUES = st.sampled_from([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, 1.0, -2.5, 3e38, 1e-40])


@given(st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=20), st.sampled_from([torch.float32, torch.bfloat16]))
def test_ties_and_special_values_are_sound(rows, dtype):
    x, k = torch.tensor(rows, dtype=dtype), (len(rows) + 1) // 2

    def program():
        x.sort(0), x.sort(dim=0, descending=True, stable=True), x.topk(k, 0), x.topk(k, 0, False, False)
        x.kthvalue(k, 0, True), x.median(0), x.nanmedian(0), x.median(), x.nanmedian(), x.nan_to_num().mode(0)
        x.unique(return_inverse=True, return_counts=True), x.nan_to_num().unique(dim=0, return_inverse=True)
        x.unique_consecutive(return_counts=True, dim=0), x.nonzero(), torch.isin(x, x[0])
        torch.bucketize(x, torch.tensor([-2.5, 0, 0, 1]), right=True), torch.histc(x, 3, -2.5, 1)

    assert_sound(program)


@pytest.mark.parametrize("x", [torch.tensor(2.0), torch.zeros(0, 3)], ids=["scalar", "empty"])
def test_degenerate_shapes_are_sound(x):
    assert_sound(lambda: (x.sort(), x.topk(1), x.median(), x.median(-1), x.mode(), x.unique(), x.nonzero(), x.histc()))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_values_on_bin_edges_are_sound(dtype):
    x, weights = (torch.randint(-9, 50, (400,)) / 10).to(dtype), torch.rand(400, dtype=dtype)

    def program():
        torch.histc(x, 49, 0, 4.9), torch.histogram(x, 7, weight=weights, density=True)
        torch.histogramdd(x.view(-1, 2), [5, 3], range=[0.1, 0.6, 0, 3]), torch.bincount(x.long().abs(), weights)

    assert_sound(program)


def test_value_on_an_exact_edge_belongs_to_the_upper_bin():
    x = torch.tensor([1.0, 2.0, 2.5]).to(NAME)
    assert_caught({"histc": faults.with_arguments(lambda x, *rest: (x - 1e-6, *rest))}, torch.histc, x, 4, 0, 4)


def test_value_near_an_edge_is_still_counted_once():
    x = torch.tensor([0.1, 0.25]).to(NAME)
    assert_caught({"histc": faults.with_arguments(lambda x, *rest: (x[1:], *rest))}, torch.histc, x, 3, 0, 0.3)


def test_mode_has_to_be_most_frequent():
    assert_caught({"mode": lambda op, x: tuple(x.min(-1))}, torch.tensor([1.0, 2, 2]).to(NAME).mode)


def test_unique_has_to_merge_every_repeat():
    kernels = {"_unique2": lambda op, x, *rest: torch.ops.aten.unique_consecutive(x)}
    assert_caught(kernels, torch.tensor([1, 2, 1]).to(NAME).unique, sorted=False)


def test_unsorted_boundaries_are_not_blamed_on_the_kernel():
    assert checked(torch.bucketize, torch.randn(50), torch.randn(20)).verdict != "bug"


def test_histc_may_round_a_value_up_to_an_edge_but_not_down_from_it():
    x = torch.tensor([-1 - 2.0**-22, -1])
    assert_sound(torch.histc, x, 10, -10, 0)
    assert_caught({"histc": lambda op, x, *rest: op(x - 2.0**-20, *rest)}, torch.histc, x[1:].to("sim"), 10, -10, 0)
