import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ulprit.judging.shadow.likeness import Sums, agree, by_rows, hold_the_same, in_layout

SHAPES = st.lists(st.integers(1, 7), min_size=1, max_size=4)


@given(SHAPES, st.randoms(), st.booleans())
def test_any_order_of_axes_is_undone(shape, draws, joins):
    source = np.random.default_rng(0).standard_normal(shape)
    target = source.transpose(draws.sample(range(len(shape)), len(shape)))
    target = target.reshape(len(target), -1) if joins else target
    assert agree(in_layout(source, target).of(source, target), target) and Sums.of(source).are_like(Sums.of(target))


@given(st.integers(1, 300_000), st.floats(-30, 30), st.randoms())
def test_float64s_rounding_agrees_and_one_element_off_in_its_ninth_digit_does_not(size, power, draws):
    values = np.random.default_rng(size).uniform(0.5, 1, size) * 10**power
    other = values * (1 + 2.0**-46 * np.cos(np.arange(size)))
    assert agree(values, other)
    other[draws.randrange(size)] *= 1 + 1e-9
    assert not agree(values, other) and not hold_the_same(values, other[::-1])


def test_a_mask_hides_no_difference_beside_it():
    scores = np.where(np.tri(8) > 0, np.random.default_rng(0).random((8, 8)), -3e38)
    assert agree(scores, np.where(scores < 0, -np.inf, scores))
    assert not agree(scores, scores + 1e-9) and not Sums.of(scores).are_like(Sums.of(scores + 1e-9))


def test_rows_are_found_in_either_direction():
    text = np.random.default_rng(0).standard_normal((2, 9, 8))
    token = text[1:, 4:5] + 1e-3
    assert agree(by_rows(text, token).of(text, token), text[1:, 4:5])
    assert np.count_nonzero(by_rows(token, text).of(token, text) != text) == 8
