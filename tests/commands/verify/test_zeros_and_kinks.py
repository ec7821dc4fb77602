import pytest
import torch

import ulprit


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0]))


def test_a_lost_guard_is_not_excused_by_the_sign_of_a_zero():
    def scale(x):
        return 448 / x.abs().amax(1, keepdim=True)

    report = ulprit.verify(lambda x: x * scale(x), lambda x: x * scale(x).clamp(max=1e30), (normal(16, 8),), quiet=True)
    assert report.verdict == "bug"


def test_a_zero_that_no_negative_zero_went_into_has_its_sign():
    x = normal(64, 32)
    with pytest.raises(AssertionError, match=r"^bug"):
        ulprit.assert_correct(
            (1 / -x.relu()).clamp(-9, 9).where(x < 0, 0), lambda x: (1 / x.relu()).clamp(max=9).where(x < 0, 0), (x,)
        )


@pytest.mark.slow
@pytest.mark.parametrize(("slope", "verdict"), [(0.5, "rounding"), (-1, "bug")])
def test_a_small_element_has_its_subgradients_too(slope, verdict):
    def kernel(x, y):
        return torch.where(x == 0, slope * x, x.relu()) * y.softmax(-1)

    args = normal(16, 32).round(), 5 * normal(17, 32)[1:]
    assert (
        ulprit.verify(kernel, lambda x, y: x.clamp(min=0) * y.softmax(-1), args, gradients=True, quiet=True).verdict
        == verdict
    )


def test_a_kernel_on_integers_may_break_ties_among_floats_as_it_likes():
    def tally(votes):
        return torch.nn.functional.one_hot(votes, 5).float().sum(1)

    votes = torch.randint(5, (64, 7), generator=torch.Generator().manual_seed(0))
    ulprit.assert_correct(4 - tally(votes).flip(-1).argmax(-1), lambda own: tally(own).argmax(-1), (votes,))
    with pytest.raises(AssertionError):
        ulprit.assert_correct(tally(votes).argmin(-1), lambda own: tally(own).argmax(-1), (votes,))
