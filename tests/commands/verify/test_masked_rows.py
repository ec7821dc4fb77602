"""Rows of which an additive mask hides most."""

import pytest
import torch

import ulprit


@pytest.mark.parametrize("low", [-1e4, -1e9, -1e30])
@pytest.mark.parametrize("last", [torch.clone, lambda x: x.log_softmax(-1)])
def test_the_live_scores_are_judged(low, last):
    def reference(x, mask):
        return last(x * 0.3 + mask)

    x, mask = torch.randn(8, 64), torch.where(torch.arange(64) < 24, 0, low)
    ulprit.assert_correct(reference(x.double(), mask.double()).float(), reference, (x, mask))
    ulprit.assert_correct(reference(x, mask), reference, (x, mask))
    with pytest.raises(AssertionError):
        ulprit.assert_correct(reference(x * 1.001, mask), reference, (x, mask))
