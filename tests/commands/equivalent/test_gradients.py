import pytest
import torch
from ported import compared
from torch import nn


@pytest.mark.parametrize(
    "wrap",
    [lambda m, x: {"y": m(x).T}, lambda m, x: {"y": m(x[2:6])}, lambda m, x: {"pooled": m(x).sum(0).exp(), "y": m(x)}],
)
def test_the_gradient_from_above_follows_the_pairing_of_the_results(wrap):
    layers = nn.Sequential(nn.Linear(32, 16), nn.GELU(), nn.Linear(16, 12))
    report = compared(lambda x: wrap(layers, x), lambda x: {"y": layers(x)}, torch.randn(8, 32), gradients=True)
    assert report.verdict == "rounding" and "with 5 gradients" in str(report), str(report)


def test_crossed_gradients_of_like_results():
    def crossed(x, y):
        return x.detach() + (y - y.detach()), y.detach() + (x - x.detach())

    x, y = torch.randn(2, 8, 4)
    assert compared(crossed, lambda x, y: (x * 1, y * 1), x, y, gradients=True).verdict == "bug"
