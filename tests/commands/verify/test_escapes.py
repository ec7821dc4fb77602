"""References that hand integers to NumPy or Python."""

import numpy as np
import pytest
import torch

import ulprit


def offsets(ids):
    counts = torch.zeros(8, dtype=torch.long)
    np.add.at(counts.numpy(), ids.numpy(), 1)
    return counts.cumsum_(0)


def test_a_write_through_numpy_counts_though_an_op_writes_there_later():
    ids = torch.randint(8, (100,))
    ulprit.assert_correct(offsets(ids), offsets, (ids,))
    with pytest.raises(AssertionError):
        ulprit.assert_correct(torch.zeros(8, dtype=torch.long), offsets, (ids,))


def test_listed_integers_that_an_op_writes_later_keep_the_references_steps():
    def first_rows(x, lengths):
        ends = lengths.clone()
        [count] = ends.tolist()
        return x[:count] * ends.add_(1)

    report = ulprit.verify(first_rows, first_rows, (torch.randn(8, 8), torch.tensor([3])), gradients=True, quiet=True)
    assert report.verdict in ("exact", "rounding"), str(report)


def test_a_write_through_numpy_counts_though_the_memory_is_reset():
    def histograms(ids):
        counts, out = torch.zeros(8, dtype=torch.long), torch.zeros(len(ids), 8, dtype=torch.long)
        for at, row in enumerate(ids):
            np.add.at(counts.numpy(), row.numpy(), 1)
            out[at] = counts
            counts.zero_()
        return out

    ids = torch.randint(8, (3, 100))
    ulprit.assert_correct(histograms(ids), histograms, (ids,))


def test_a_quantiser_whose_scale_leaves_the_reference_is_not_accused():
    def reference(x):
        return (x / (x.abs().max().item() / 127)).round().to(torch.int8)

    def kernel(x):
        return (x.float() * (127 / x.abs().max().float())).round().to(torch.int8)

    report = ulprit.verify(kernel, reference, (torch.randn(256, 256).half(),), quiet=True)
    assert report.verdict == "unchecked" and "near-tie" in str(report), str(report)
