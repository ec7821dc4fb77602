import math

from ulprit.session.limits import WINDOW, Limit
from ulprit.session.sizes import size_class


def test_one_cleared_reading_loosens_nothing_and_two_count_as_the_lower():
    limit = Limit(1e-6, most=0.1)
    for reading in (math.inf, 1.0, 1e-2):
        limit.clear(reading)
    assert not limit.admits(2e-6)
    limit.clear(1e-5)
    assert limit.admits(3e-5) and not limit.admits(5e-5)


def test_a_limit_that_has_risen_is_back_within_one_window():
    limit = Limit(1e-6, most=0.1)
    assert limit.admits(1e-7)
    limit.clear(1e-2, at_once=True)
    assert all(limit.admits(1e-7) for _ in range(WINDOW)) and not limit.admits(1e-6)


def test_a_limit_comes_back_down():
    limit = Limit(1e-2, most=0.1)
    assert all(limit.admits(1e-7) for _ in range(WINDOW)) and not limit.admits(1e-6)


def test_powers_of_two_and_edges_of_tiles_are_classes_of_their_own():
    assert [size_class(each) for each in (-1, 0, 7, 64, 65, 79, 80, 127, 128, 129)] == [
        *(-1, 0, 7, 64, 65, 65, 80, 113, 128, 129)
    ]
