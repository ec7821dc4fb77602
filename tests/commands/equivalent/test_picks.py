import pytest
import torch
from ported import compared
from torch import nn


def routed(x, is_sorted):
    values, places = x.topk(4, sorted=is_sorted)
    return torch.zeros_like(x).scatter(1, places, values)


@pytest.mark.parametrize(
    ("candidate", "reference"),
    [
        (lambda x: x.sort(descending=True).values, lambda x: x.sort().values.flip(1)),
        (lambda x: routed(x, False), lambda x: routed(x, True)),
        (lambda x: (x.argmax(1), (-x).argmax(1), x.exp())[::-1], lambda x: (x.exp(), (-x).argmax(1), x.argmax(1))),
        (nn.Sequential(nn.MaxPool1d(2), nn.ReLU()), nn.Sequential(nn.ReLU(), nn.MaxPool1d(2))),
    ],
)
def test_other_picks_are_not_forced_on_sound_code(candidate, reference):
    assert compared(candidate, reference, torch.randn(8, 32), gradients=True).verdict in ("exact", "rounding")


@pytest.mark.parametrize("candidate", [lambda x: (x * 1.01).topk(1).indices[:, 0], lambda x: x.softmax(1).argmax(1)])
def test_equal_integers_from_scores_that_cannot_be_paired_are_no_verdict(candidate):
    report = compared(candidate, lambda x: (x + 1).argmax(1), torch.randn(8, 32))
    assert report.verdict == "unchecked" and "Return the scores too" in str(report)
