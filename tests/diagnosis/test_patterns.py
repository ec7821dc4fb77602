"""What one wrong array shows: where, what it looks like, and its picture."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ulprit.diagnosis.experiments import rate_of
from ulprit.diagnosis.location import describe_location
from ulprit.diagnosis.picture import draw
from ulprit.diagnosis.signature import describe_values
from ulprit.numerics.comparison import Measure
from ulprit.report import charts

TRUTH = np.random.default_rng(0).standard_normal((64, 96))


def mask(shape, index):
    wrong = np.zeros(shape, bool)
    wrong[index] = True
    return wrong


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (mask((9, 9), np.s_[:]), "every element"),
        (mask((9, 9), np.s_[3, 4]), "one element, at [3, 4]"),
        (mask((8192, 64), np.s_[4096]), "row 4096 of 8192"),
        (mask((40, 64), np.s_[:, 7]), "column 7 of 64"),
        (mask((128, 128), np.s_[32:48, 64:80]), "a tile: rows 32 to 47 of 128, columns 64 to 79 of 128"),
        (mask((8, 67), np.s_[:, 64:]), "a tail: the last 3 columns of 67, from 64 on"),
        (mask(1000, np.s_[5::32]), "a period of 32: elements 5, 37, ... 997 of 1000"),
        (np.arange(1024) % 16 >= 12, "a period of 16: elements 12 to 15 of every 16"),
        (mask(70_000, np.s_[65_536:]), "every element from 65536 on, of 70000"),
        (np.arange(300 * 250).reshape(300, 250) >= 65_536, "everything from flat index 65536 on, which is [262, 36]"),
        (np.arange(900).reshape(30, 30) % 7 == 2, "a period of 7: flat indices 2, 9, ... 898 of 900"),
        (mask((4, 5, 6), np.s_[1]), "dim-0 slice 1 of 4"),
        (np.eye(6, k=1, dtype=bool), "the diagonal at offset 1"),
        (~mask((2, 9, 9), np.s_[:, 1:-1, 1:-1]), "the border"),
        (TRUTH > 1.5, "scattered over"),
    ],
)
def test_location(wrong, words):
    assert describe_location(wrong).startswith(words)


def test_row_with_chance_gaps_is_still_a_row():
    wrong = mask(TRUTH.shape, np.s_[20]) & (TRUTH > -1)
    assert describe_location(wrong).startswith("row 20 of 64 (")


def measure_of(got, before=None):
    got = got.astype(np.float32)
    with np.errstate(invalid="ignore"):
        error = np.nan_to_num(np.abs(got - TRUTH), nan=np.inf)
    return Measure("the result", got, TRUTH, error, 2.0**-22 * np.abs(TRUTH), before)


def with_row(values):
    return np.where(np.arange(64)[:, None] == 9, values, TRUTH)


def with_flipped_bit(bit):
    got = TRUTH.astype(np.float32)
    got.view(np.uint32)[5, 5] ^= 1 << bit
    return got


@pytest.mark.parametrize(
    ("got", "words"),
    [
        (with_row(0), "all zero"),
        (with_row(np.nan), "NaN where a number belongs"),
        (with_row(TRUTH * 0.125), "a constant factor of 0.125"),
        (with_row(TRUTH + 3), "a constant offset of 3"),
        (with_row(TRUTH[8]), "another position's value: the one 96 elements earlier"),
        (TRUTH.T.reshape(TRUTH.shape), "another position's value: the result is transposed"),
        (with_flipped_bit(18), "a single flipped bit: bit 18 of 32, in the significand"),
        (with_flipped_bit(25), "a single flipped bit: bit 25 of 32, in the exponent"),
    ],
)
def test_signature(got, words):
    assert describe_values(measure_of(got)).startswith(words)


def test_old_contents_are_recognised():
    assert describe_values(measure_of(with_row(7.0), np.full(TRUTH.shape, 7.0))).startswith("left unwritten")


@given(st.integers(0, 1000), st.integers(1, 96))
def test_noise_gets_no_signature(seed, count):
    got = TRUTH.copy()
    got[9, :count] += np.random.default_rng(seed).standard_normal(count)
    assert describe_values(measure_of(got)) is None


@given(st.sampled_from([(1, 5000), (8192, 3), (700, 900), (5, 5)]), st.integers(0, 10**6))
def test_one_wrong_element_survives_pooling_and_is_drawn_large_enough(shape, place):
    error = np.full(shape, 0.05)
    row, column = np.unravel_index(place % error.size, shape)
    error[row, column] = 50
    picture = draw(Measure("x", error, error, error, np.ones(shape)))
    for area in filter(None, (picture.whole, picture.zoom)):
        assert area.cells[(row - area.top) // area.block_rows][(column - area.left) // area.block_columns] == "5"
        [mark] = [box for box in charts.error_map(area).boxes if box.style == "l5"]
        assert min(mark.width, mark.height) >= charts.SMALLEST_MARK
    assert picture.histogram == [(-4, error.size - 1), (6, 1)]


@pytest.mark.parametrize(
    ("failures", "runs", "low", "high"), [(0, 100, 0, 0.0362), (5, 20, 0.0866, 0.4910), (20, 20, 0.8316, 1)]
)
def test_rate_has_the_exact_binomial_interval(failures, runs, low, high):
    rate = rate_of(failures, runs)
    assert (rate.low, rate.high) == pytest.approx((low, high), abs=1e-4)
