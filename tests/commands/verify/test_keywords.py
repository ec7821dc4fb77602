from collections import UserDict

import pytest
import torch

import ulprit
from ulprit.errors import UsageError


def scaled(x, *, extra, factor=1.0):
    return x * factor + extra["bias"]


def test_assert_correct_takes_keywords():
    x, kwargs = torch.randn(64), {"extra": UserDict(bias=torch.randn(64)), "factor": 0.3}
    ulprit.assert_correct(scaled(x, **kwargs), scaled, (x,), kwargs)
    with pytest.raises(AssertionError):
        ulprit.assert_correct(scaled(x, extra=kwargs["extra"]), scaled, (x,), kwargs)


@pytest.mark.parametrize(("error", "verdict"), [(1, "rounding"), (1.01, "bug")])
def test_verify_varies_and_guards_them(error, verdict):
    def kernel(x, *, extra, out):
        out.copy_(x * 0.3 + error * extra["bias"])

    kwargs = {"extra": {"bias": torch.zeros(64)}, "out": torch.empty(64)}
    report = ulprit.verify(
        kernel,
        lambda x, extra: x * 0.3 + extra["bias"],
        (torch.randn(64),),
        kwargs,
        outputs=["out"],
        ranges={"extra": (-1, 1)},
        quiet=True,
    )
    assert report.verdict == verdict, str(report)


def test_an_unknown_keyword_is_named():
    with pytest.raises(UsageError, match="'out' is not"):
        ulprit.verify(torch.exp, torch.exp, (torch.ones(2),), outputs=["out"])


def test_a_mapping_keeps_its_type():
    class Batch(UserDict):
        def doubled(self):
            return self["x"] * 2

    assert ulprit.verify(Batch.doubled, Batch.doubled, (Batch(x=torch.randn(8)),), quiet=True).verdict == "exact"
